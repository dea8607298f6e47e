//! `mountwarden wait`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use mountwarden_core::ObjectRef;
use mountwarden_output::{name, print};
use mountwarden_proto::control::{GetStatusRequest, WaitRequest, WaitResponse, wait_request};
use mountwarden_trace::Escaped;
use tokio::time::{Instant, sleep};

use crate::{
    args::{ControlArgs, NamespaceArg, duration, pod},
    client::{PATIENCE, answer, connect},
};

/// How long an agent that was started just before this command may take to listen.
const STARTUP: Duration = Duration::from_secs(3);
const RECONNECT: Duration = Duration::from_millis(25);

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// The pod, as NS/POD, or as pod/NAME or NAME with -n.
    #[arg(value_name = "NS/POD", required_unless_present = "node")]
    pod: Option<String>,
    #[command(flatten)]
    namespace: NamespaceArg,
    /// Wait for the whole node instead, as after a drain. It goes with `--for released`.
    #[arg(long, conflicts_with = "pod")]
    pub(crate) node: bool,
    /// What to wait for.
    #[arg(long = "for")]
    pub(crate) condition: Condition,
    /// How long to wait.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) control: ControlArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Condition {
    /// All its volumes are mounted, with their ownership set.
    Ready,
    /// All its volumes are gone from under its directory.
    Released,
}

pub(crate) async fn wait(args: &WaitArgs) -> Result<ExitCode> {
    let (condition, word) = match args.condition {
        Condition::Ready => (wait_request::Condition::Ready, "ready"),
        Condition::Released => (wait_request::Condition::Released, "released"),
    };
    ensure!(!args.node || word == "released", "--node goes with --for released");
    let pod = match &args.pod {
        Some(word) => Some(find_pod(word, &args.namespace, &args.control).await?),
        None => None,
    };
    let subject = Escaped(pod.as_ref().map_or("the node".into(), ToString::to_string));
    let WaitResponse { unmet, unknown_pod } = ask(args, pod.as_ref(), condition).await?;
    if unknown_pod && pod.is_some() {
        eprintln!("the agent knows no pod {subject}, which has gone or was never on this node");
    }
    let Some(reason) = unmet else {
        return print(&format!("{subject} is {word}\n"));
    };
    let timeout = humantime::format_duration(args.timeout);
    eprintln!("{subject} is not {word} after {timeout}: {}", Escaped(reason));
    Ok(ExitCode::FAILURE)
}

/// `pod/db` is in the namespace `default`, unless the node has pods of a namespace named `pod`.
pub(crate) async fn find_pod(
    word: &str,
    namespace: &NamespaceArg,
    control: &ControlArgs,
) -> Result<ObjectRef> {
    let is_of_a_volume = name::kind_of(word).is_some_and(|(kind, _)| kind != "pod");
    ensure!(
        !is_of_a_volume || namespace.get().is_none(),
        "{word:?} is no pod; name a pod that uses it"
    );
    let first = &name::meanings(word, namespace.get())[0];
    let given = pod(first).map_err(|rule| anyhow!("{word:?} is no NS/POD: {rule}, or give -n"))?;
    if namespace.get().is_some() || name::kind_of(word).is_none_or(|(kind, _)| kind != "pod") {
        return Ok(given);
    }
    let status = async {
        answer(connect(&control.socket).await?.get_status(GetStatusRequest {}), PATIENCE).await
    };
    let is_namespace =
        status.await.is_ok_and(|it| it.pods.iter().any(|it| it.namespace == given.namespace));
    Ok(if is_namespace { given } else { ObjectRef { namespace: "default".into(), ..given } })
}

/// Asks until there is an answer, so that a wait outlasts a restart of the agent.
async fn ask(
    args: &WaitArgs,
    pod: Option<&ObjectRef>,
    condition: wait_request::Condition,
) -> Result<WaitResponse> {
    let deadline = Instant::now() + args.timeout;
    let mut give_up = deadline.min(Instant::now() + STARTUP);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let request = WaitRequest {
            namespace: pod.iter().map(|pod| pod.namespace.as_str()).collect(),
            name: pod.iter().map(|pod| pod.name.as_str()).collect(),
            node: args.node,
            condition: condition.into(),
            timeout_millis: left.as_millis().try_into()?,
        };
        let response = async {
            let mut agent = connect(&args.control.socket).await?;
            give_up = deadline;
            answer(agent.wait(request), left + PATIENCE).await
        };
        match response.await {
            Ok(response) => return Ok(response),
            Err(error) if Instant::now() >= give_up => return Err(error),
            Err(_) => sleep(RECONNECT).await,
        }
    }
}
