//! `mountwarden trace`.

mod saved;
mod standalone;

use std::{
    path::{self, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Args;
use mountwarden_output::{
    name,
    trace::{Form, Printer, exit_code},
};
use mountwarden_proto::control::{ReadTraceRequest, tracing_client::TracingClient};
use mountwarden_trace::{Filter, Kind, Reader, Timestamp};
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
};
use tonic::transport::Channel;

use crate::{
    args::{ControlArgs, KernelFlags, NamespaceArg, duration, named},
    client::{PATIENCE, answer, channel},
};

#[derive(Args)]
pub(crate) struct TraceArgs {
    /// Go on with new events until interrupted.
    #[arg(short, long, conflicts_with = "file")]
    follow: bool,
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    output: Form,
    /// Read this saved trace, a bundle, or a flight recorder's folder. `-` is standard input.
    #[arg(long, value_name = "TRACE")]
    file: Option<PathBuf>,
    /// Follow this machine's mounts live, with no agent.
    #[arg(long, conflicts_with = "file")]
    pub(crate) standalone: bool,
    /// With --standalone, show every call of every mount namespace, containers' own too.
    #[arg(long, requires = "standalone")]
    all_namespaces: bool,
    #[command(flatten)]
    filter: FilterArgs,
    /// Where the flight recorder is read if no agent answers.
    #[arg(long, env = "MOUNTWARDEN_STATE_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/mountwarden")]
    state_dir: PathBuf,
    /// With --standalone, kubelet's directory, by which paths name their pods.
    #[arg(
        long,
        env = "MOUNTWARDEN_ROOT_DIR",
        value_name = "DIR",
        default_value = "/var/lib/kubelet"
    )]
    root_dir: PathBuf,
    #[command(flatten)]
    pub(crate) kernel: KernelFlags,
    #[command(flatten)]
    control: ControlArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Filters (each repeatable one takes any of its values)")]
struct FilterArgs {
    /// Only since this long ago, or since this RFC 3339 time.
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only until then.
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<Timestamp>,
    #[command(flatten)]
    namespace: NamespaceArg,
    /// A pod, as NS/POD, pod/NAME, a name or a UID.
    #[arg(long)]
    pod: Vec<String>,
    /// A volume, by its name, handle or claim.
    #[arg(long)]
    volume: Vec<String>,
    /// What happened at or under this path.
    #[arg(long)]
    path: Vec<PathBuf>,
    /// A caller, by pid, command, container or pod, or by its parent's pid or command.
    #[arg(long)]
    process: Vec<String>,
    /// A kind of event.
    #[arg(long, value_delimiter = ',', value_parser = named(Kind::ALL.to_vec(), Kind::name))]
    kind: Vec<Kind>,
    /// Only what failed.
    #[arg(long)]
    failed: bool,
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = duration(text).map(|span| Timestamp::now().before(span));
    ago.or_else(|_| text.parse())
        .map_err(|_| "write a span such as 10m, or a time such as 2026-01-31T12:00:00Z")
}

impl FilterArgs {
    fn filter(&self) -> Result<Filter> {
        let namespace = self.namespace.get();
        let meanings = |words: &[String], namespace| {
            words.iter().flat_map(|it| name::meanings(it, namespace)).collect()
        };
        Ok(Filter {
            namespace: namespace.map(Into::into),
            since: self.since,
            until: self.until,
            pods: meanings(&self.pod, namespace),
            volumes: meanings(&self.volume, None),
            paths: self
                .path
                .iter()
                .map(path::absolute)
                .collect::<Result<_, _>>()
                .context("bad --path")?,
            processes: self.process.clone(),
            kinds: self.kind.clone(),
            failed: self.failed,
        })
    }
}

pub(crate) async fn trace(args: TraceArgs) -> Result<ExitCode> {
    let mut printer = Printer::new(args.output, args.filter.filter()?);
    let printed = match &args.file {
        Some(file) => saved::read(file, &mut printer),
        None if args.standalone => {
            until_signal(standalone::follow(
                &args.kernel,
                &args.root_dir,
                args.all_namespaces,
                &mut printer,
            ))
            .await
        }
        None => match (channel(&args.control.socket).await, args.state_dir.join("trace")) {
            (Ok(agent), _) => until_signal(stream(agent, &args, &mut printer)).await,
            (Err(_), folder) if !args.follow && folder.is_dir() => {
                eprintln!("mountwarden: no agent answers, so this is read from {folder:?}");
                saved::read(&folder, &mut printer)
            }
            (Err(error), _) => Err(error),
        },
    };
    exit_code(printed.and_then(|()| printer.finish()))
}

/// So that the output is whole when a person has seen enough.
async fn until_signal(work: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    select! {
        ended = work => ended,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

async fn stream(agent: Channel, args: &TraceArgs, printer: &mut Printer) -> Result<()> {
    let since_micros = args.filter.since.map_or(0, Timestamp::micros);
    let request = ReadTraceRequest { since_micros, follow: args.follow };
    let mut agent = TracingClient::new(agent).max_decoding_message_size(usize::MAX);
    let mut chunks = answer(agent.read(request), PATIENCE).await?;
    while let Some(chunk) = chunks.message().await.ok().context("the agent has stopped")? {
        for event in Reader::new(&chunk.lines[..]) {
            printer.print(&event.context("can't read the agent's trace")?)?;
        }
        printer.flush()?;
    }
    Ok(())
}
