//! `mountwarden exec`.

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use mountwarden_mounter::exec::{Volume, enter_namespace_of, join_pod, mount_volumes};
use mountwarden_proto::control::{
    ContainerVolume, DescribeContainerRequest, containers_client::ContainersClient,
};
use mountwarden_trace::Escaped;
use tokio::net::UnixStream;

use super::wait::find_pod;
use crate::{
    args::{ControlArgs, NamespaceArg, duration},
    client::{PATIENCE, answer, channel},
};

#[derive(Args)]
pub(crate) struct ExecArgs {
    /// The pod, as NS/POD, or as pod/NAME or NAME with -n.
    #[arg(value_name = "NS/POD")]
    pod: String,
    #[command(flatten)]
    namespace: NamespaceArg,
    /// The container whose volumes to have [default: the pod's first]
    #[arg(short, long)]
    container: Option<String>,
    /// How long to wait for the pod to be ready.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    control: ControlArgs,
    /// The host's program, and its arguments.
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Becomes the command, and returns only if that fails.
pub(crate) async fn exec(args: ExecArgs) -> Result<ExitCode> {
    let (socket, pod) =
        (&args.control.socket, find_pod(&args.pod, &args.namespace, &args.control).await?);
    let mut agent = ContainersClient::new(channel(socket).await?);
    let request = DescribeContainerRequest {
        namespace: pod.namespace,
        pod: pod.name,
        container: args.container.unwrap_or_default(),
        timeout_millis: args.timeout.as_millis().try_into()?,
    };
    let first = answer(agent.describe(request.clone()), args.timeout + PATIENCE).await?;
    let pid = UnixStream::connect(socket).await?.peer_cred()?.pid().filter(|&pid| pid > 0);
    enter_namespace_of(pid.context("the agent's process can't be seen from this PID namespace")?)?;
    join_pod(first.pod_cgroup.as_ref(), &first.container)?;
    // If the pod is still ready, any teardown is yet to look into its cgroup, and will find this.
    let now =
        answer(agent.describe(DescribeContainerRequest { timeout_millis: 0, ..request }), PATIENCE)
            .await?;
    ensure!(now.pod_cgroup == first.pod_cgroup, "the pod has just been replaced; try again");
    now.left_out.iter().for_each(|note| eprintln!("mountwarden: {}", Escaped(note)));
    mount_volumes(now.root.as_ref(), now.volumes.into_iter().map(volume).collect())?;

    let error = Command::new(&args.command[0]).args(&args.command[1..]).exec();
    eprintln!("mountwarden: can't run {:?}: {error}", args.command[0]);
    // These are a shell's codes.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

fn volume(it: ContainerVolume) -> Volume {
    let [source, destination, sub_path] = [it.source, it.destination, it.sub_path].map(Into::into);
    Volume {
        source,
        destination,
        sub_path,
        read_only: it.read_only,
        follows_host: it.follows_host,
        is_mount: it.is_mount,
    }
}
