//! `mountwarden run`.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum, builder::BoolishValueParser};
use mountwarden_core::{self as core, DriverName, FindingKind, Remedy, RepairPolicy};
use mountwarden_host::ProcSnapshot;
use mountwarden_kube::Origin;
use mountwarden_mounts::ReportedCalls;
use mountwarden_report as report;
use mountwarden_runtime::{Config, Daemon, DaemonConfig};
use mountwarden_server as server;
use nix::sys::signal::{SigSet, Signal};
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
};

use crate::args::{
    ControlArgs, GateArgs, Mode, NodeArgs, address, duration, endpoint, named, opt_in, period,
};

const HEAL_AFTER: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(crate) struct RunArgs {
    /// What the agent may do.
    #[arg(long, env = "MOUNTWARDEN_MODE", default_value = "observe")]
    mode: Mode,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
    /// How often to probe FUSE and network mounts, and look for what no event tells. 0 turns it
    /// off.
    #[arg(long, env = "MOUNTWARDEN_PROBE_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "30s", value_parser = duration)]
    probe_interval: Duration,
    /// Let `manage` take over pods that another manager left in the root.
    #[arg(long, env = "MOUNTWARDEN_ADOPT", value_parser = BoolishValueParser::new())]
    adopt: bool,
    /// How long a state that may be passing lasts before it is reported, or a fault before it is
    /// repaired.
    #[arg(long, env = "MOUNTWARDEN_GRACE", value_name = "DURATION")]
    #[arg(default_value = "5m", value_parser = duration)]
    grace: Duration,
    /// The deadline of each CSI call.
    #[arg(long, env = "MOUNTWARDEN_CSI_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "2m", value_parser = period)]
    csi_timeout: Duration,
    /// A driver's controller, if it has a socket apart from the node's. It needs --manifests.
    /// Repeatable.
    #[arg(long, env = "MOUNTWARDEN_CSI_CONTROLLER_ENDPOINT", value_name = "unix:///PATH")]
    #[arg(value_delimiter = ',', value_parser = endpoint, requires = "manifests")]
    csi_controller_endpoint: Vec<PathBuf>,
    /// Delete a provisioned volume, with its data, once its claim has left the folder and its
    /// StorageClass says Delete.
    #[arg(long, env = "MOUNTWARDEN_DELETE_VOLUMES", value_parser = BoolishValueParser::new())]
    delete_volumes: bool,
    /// How often to publish again for a driver that requires it.
    #[arg(long, env = "MOUNTWARDEN_REPUBLISH_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "1m", value_parser = period)]
    republish_interval: Duration,
    /// About how often to ask the API server whether a volume in use has grown. At most 150 are
    /// asked about in this time.
    #[arg(long, env = "MOUNTWARDEN_RESIZE_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "5m", value_parser = period)]
    resize_interval: Duration,
    /// How often `manage` asks drivers for each volume's usage, when metrics are served.
    #[arg(long, env = "MOUNTWARDEN_STATS_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "1m", value_parser = period)]
    stats_interval: Duration,
    #[command(flatten)]
    control: ControlArgs,
    /// Serve /metrics, /healthz and /readyz here, as in 127.0.0.1:9090 or :9090.
    #[arg(long, env = "MOUNTWARDEN_HTTP_ADDR", value_name = "ADDR", value_parser = address)]
    http_addr: Option<SocketAddr>,
    /// What to log, as in `debug` or `info,mountwarden_kube=debug`.
    #[arg(long, env = "MOUNTWARDEN_LOG", value_name = "FILTER", default_value = "info")]
    log: String,
    /// The opt-in repairs to make too.
    #[arg(long, env = "MOUNTWARDEN_ALLOW", value_name = "REPAIR", value_delimiter = ',')]
    #[arg(value_parser = opt_in())]
    allow: Vec<Remedy>,
    /// How long a running pod's mount is lost or dead before `republish` or `heal` [default: 2s, or
    /// --grace if that is less]
    #[arg(long, env = "MOUNTWARDEN_HEAL_AFTER", value_name = "DURATION", value_parser = duration)]
    heal_after: Option<Duration>,
    /// The node's directory of FlexVolume drivers, as kubelet has it.
    #[arg(long, env = "MOUNTWARDEN_VOLUME_PLUGIN_DIR", value_name = "DIR")]
    #[arg(default_value = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec")]
    volume_plugin_dir: PathBuf,
    /// Repair only findings of these kinds.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_KINDS", value_name = "KIND", value_delimiter = ',')]
    #[arg(value_parser = named(FindingKind::ALL.to_vec(), FindingKind::name), hide_possible_values = true)]
    repair_kinds: Vec<FindingKind>,
    /// Repair only the volumes of these CSI drivers.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_DRIVERS", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = DriverName::new)]
    repair_drivers: Vec<DriverName>,
    /// Repair only what is known to belong to these namespaces.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_NAMESPACES", value_name = "NAME", value_delimiter = ',')]
    repair_namespaces: Vec<String>,
    /// The least time between two repairs that unmount or evict [default: a tenth of --grace]
    #[arg(long, env = "MOUNTWARDEN_REPAIR_PACE", value_name = "DURATION", value_parser = duration)]
    repair_pace: Option<Duration>,
    /// With more pods and stages than this due to be unmounted or evicted, none is.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_BURST", value_name = "COUNT", default_value_t = 10)]
    repair_burst: usize,
    #[command(flatten)]
    gate: GateArgs,
    /// The form of the log's lines.
    #[arg(long, env = "MOUNTWARDEN_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Keep the Node's condition VolumeProblem true while a finding is above `notice`.
    #[arg(long, env = "MOUNTWARDEN_NODE_CONDITION", value_parser = BoolishValueParser::new())]
    node_condition: bool,
    /// Write an Event for each finding above `notice`, on its pod, else its claim, else the Node.
    #[arg(long, env = "MOUNTWARDEN_EVENTS", value_parser = BoolishValueParser::new())]
    events: bool,
    /// How much disk the flight recorder may take, in `<state-dir>/trace`.
    #[arg(long, env = "MOUNTWARDEN_TRACE_MIB", value_name = "MIB", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    trace_mib: u32,
    /// How much of the reconciler's latest inputs to keep for `bundle`, before compression. 0 turns
    /// that off.
    #[arg(long, env = "MOUNTWARDEN_TAPE_MIB", value_name = "MIB", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=64))]
    tape_mib: u8,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    /// Lines for people.
    Text,
    /// One JSON object a line, with each finding whole.
    Json,
}

/// Runs until a signal comes, or until it is unsafe to go on.
pub(crate) async fn run(args: &RunArgs) -> Result<ExitCode> {
    let daemon = args.daemon_config();
    report::start_log(&args.log, daemon.log_format)?;
    if args.allow.contains(&Remedy::Heal) && args.mode != Mode::Manage && !args.gate.refuses() {
        tracing::warn!(
            "without --start-gate refuse, a container that starts in the middle of a heal gets the \
             bare directory"
        );
    }
    let stopped = stop_signal()?;
    exit_soon_after_a_signal().context("can't start the thread that takes signals")?;
    select! {
        Err(error) = serve(args, daemon) => return Err(error),
        () = stopped => {}
    }
    tracing::info!("stopped, with every mount left in place");
    Ok(ExitCode::SUCCESS)
}

/// Ends the process if a signal does not. The main thread can be stuck in a filesystem that hangs,
/// and any step is safe to abandon.
fn exit_soon_after_a_signal() -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(3);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let stopped = {
        let _entered = runtime.enter();
        stop_signal()?
    };
    thread::Builder::new().name("exit".into()).spawn(move || {
        runtime.block_on(stopped);
        thread::sleep(PATIENCE);
        std::process::exit(0)
    })?;
    // The kernel prefers the main thread for a signal, where a stuck call would put its handler
    // off.
    Ok(SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).thread_block()?)
}

/// Catches SIGTERM and SIGINT from now on, and returns a future that resolves at the first.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("can't catch SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("can't catch SIGINT")?;
    Ok(async move {
        select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

async fn serve(args: &RunArgs, daemon: DaemonConfig) -> Result<Infallible> {
    let (config, path) = (args.config()?, &args.control.socket);
    server::await_predecessor(path).await;
    let (daemon, handle) = Daemon::prepare(config, daemon).await?;
    // The socket is removed after the daemon has stopped, since a successor waits for that.
    let socket = server::listen(path, handle.clone(), stop_signal()?);
    let _socket = socket.with_context(|| format!("can't listen on --socket {path:?}"))?;
    if let Some(address) = args.http_addr {
        let served = server::serve_http(address, handle).await;
        served.with_context(|| format!("can't listen on --http-addr {address}"))?;
    }
    // This marks the root, so it comes after every other refusal.
    Ok(daemon.run().await?)
}

impl RunArgs {
    fn config(&self) -> Result<Config> {
        let mode = match self.mode {
            Mode::Observe => core::Mode::Observe,
            Mode::Repair => core::Mode::Repair,
            Mode::Manage => core::Mode::Manage,
        };
        let mut config = self.node.config(mode, Origin::Infer)?;
        // To a manager, a folder of manifests covers the whole root. With --adopt, the user says
        // that the API server's list does.
        let whole_root = self.mode == Mode::Manage && (self.node.manifests.is_some() || self.adopt);
        config.reconciler = core::Config {
            node: config.reconciler.node.filter(|_| !whole_root),
            grace: self.grace,
            republish_every: self.republish_interval,
            measure_every: self.http_addr.map(|_| self.stats_interval),
            jitter: Some(RandomState::new().hash_one(&config.node)),
            repairs: self.repair_policy(),
            ..config.reconciler
        };
        Ok(config)
    }

    fn repair_policy(&self) -> RepairPolicy {
        // With --cgroup-root, the user has said where the pods' processes show.
        let hidden =
            self.node.cgroup_root.is_none().then(|| ProcSnapshot::take().hidden_processes());
        let included = self.allow.contains(&Remedy::Heal).then_some(Remedy::Republish);
        RepairPolicy {
            allow: self.allow.iter().copied().chain(included).collect(),
            heal_after: Some(self.heal_after.unwrap_or(self.grace.min(HEAL_AFTER))),
            kinds: self.repair_kinds.iter().copied().collect(),
            drivers: self.repair_drivers.iter().cloned().collect(),
            namespaces: self.repair_namespaces.iter().cloned().collect(),
            pace: self.repair_pace.unwrap_or(self.grace / 10),
            burst: self.repair_burst,
            blind: hidden.flatten().map(|why| why.to_string()),
        }
    }

    fn daemon_config(&self) -> DaemonConfig {
        DaemonConfig {
            mounts: self.node.kernel.options(ReportedCalls::Preparations),
            adopt: self.adopt,
            csi_timeout: self.csi_timeout,
            controller_endpoints: self.csi_controller_endpoint.clone(),
            delete_volumes: self.delete_volumes,
            volume_plugin_dir: self.volume_plugin_dir.clone(),
            probe_interval: self.probe_interval,
            resize_interval: self.resize_interval,
            node_condition: self.node_condition,
            events: self.events,
            start_gate: self.gate.config(),
            log_format: match self.log_format {
                LogFormat::Text => report::LogFormat::Text,
                LogFormat::Json => report::LogFormat::Json,
            },
            trace_bytes: u64::from(self.trace_mib) << 20,
            replay_log_bytes: usize::from(self.tape_mib) << 20,
        }
    }
}
