//! The command line.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{
    Args, Parser, Subcommand, ValueEnum,
    builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser},
};
use mountwarden_core::{DriverName, ObjectRef};

use crate::{
    agent::{announcer, health, kernel, repairs, tape, tracer},
    commands::{bundle, check, doctor, explain, manual, repair, replay, trace, wait},
};

/// Longer than anyone means, and short enough to add to any clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// Keeps a Kubernetes node's volumes true to the kernel.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the agent until SIGTERM or SIGINT. It leaves every mount in place.
    Run(Box<RunArgs>),
    /// Show pods, volumes and findings.
    Status(ShowArgs),
    /// Wait until volumes are ready or released. Exits 1 on time-out, with the reason.
    Wait(wait::WaitArgs),
    /// Show the agent's mount table.
    Mounts(ShowArgs),
    /// Audit the node once, with no agent running. Exits 1 if a finding is above `notice`.
    Check(Box<check::CheckArgs>),
    /// Say whether this machine has what the agent needs, and what to do if not. Exits 1 if it does
    /// not.
    Doctor(Box<doctor::DoctorArgs>),
    /// Run the repair of one finding. Exits 1 if it is refused or fails.
    Repair(repair::RepairArgs),
    /// Say how a pod, claim, volume or path stands, how it got there, and what to do.
    Explain(explain::ExplainArgs),
    /// Show what has happened to mounts and volumes, or follow it live.
    Trace(Box<trace::TraceArgs>),
    /// Save the node's state and history in one file, for a bug report.
    Bundle(bundle::BundleArgs),
    /// Read a bundle, and run its inputs through the reconciler. It needs no root.
    Replay(replay::ReplayArgs),
    /// Print the script that completes commands and flags in a shell.
    Completions(manual::CompletionsArgs),
    /// Write a manual page for each command.
    Man(manual::ManArgs),
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// What the agent may do.
    #[arg(long, env = "MOUNTWARDEN_MODE", default_value = "observe")]
    pub(crate) mode: Mode,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
    /// How often to probe FUSE and network mounts, and look for what no event tells. 0 turns it
    /// off.
    #[arg(long, env = "MOUNTWARDEN_PROBE_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "30s", value_parser = duration)]
    pub(crate) probe_interval: Duration,
    /// Let `manage` take over pods that another manager left in the root.
    #[arg(long, env = "MOUNTWARDEN_ADOPT", value_parser = BoolishValueParser::new())]
    pub(crate) adopt: bool,
    /// How long a state that may be passing lasts before it is reported, or a fault before it is
    /// repaired.
    #[arg(long, env = "MOUNTWARDEN_GRACE", value_name = "DURATION")]
    #[arg(default_value = "5m", value_parser = duration)]
    pub(crate) grace: Duration,
    /// The deadline of each CSI call.
    #[arg(long, env = "MOUNTWARDEN_CSI_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "2m", value_parser = period)]
    pub(crate) csi_timeout: Duration,
    /// How often to publish again for a driver that requires it.
    #[arg(long, env = "MOUNTWARDEN_REPUBLISH_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "1m", value_parser = period)]
    pub(crate) republish_interval: Duration,
    /// About how often to ask the API server whether a volume in use has grown. At most 150 are
    /// asked about in this time.
    #[arg(long, env = "MOUNTWARDEN_RESIZE_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "5m", value_parser = period)]
    pub(crate) resize_interval: Duration,
    /// How often `manage` asks drivers for each volume's usage, when metrics are served.
    #[arg(long, env = "MOUNTWARDEN_STATS_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "1m", value_parser = period)]
    pub(crate) stats_interval: Duration,
    #[command(flatten)]
    pub(crate) control: ControlArgs,
    /// Serve /metrics, /healthz and /readyz here, as in 127.0.0.1:9090 or :9090.
    #[arg(long, env = "MOUNTWARDEN_HTTP_ADDR", value_name = "ADDR", value_parser = address)]
    pub(crate) http_addr: Option<SocketAddr>,
    /// What to log, as in `debug` or `info,mountwarden_kube=debug`.
    #[arg(long, env = "MOUNTWARDEN_LOG", value_name = "FILTER", default_value = "info")]
    pub(crate) log: String,
    #[command(flatten)]
    pub(crate) repairs: repairs::RepairFlags,
    #[command(flatten)]
    pub(crate) announcer: announcer::AnnouncerFlags,
    #[command(flatten)]
    pub(crate) tracer: tracer::TracerFlags,
    #[command(flatten)]
    pub(crate) tape: tape::TapeFlags,
}

/// The flags that describe the node, which `run`, `check` and `doctor` share.
#[derive(Args)]
pub(crate) struct NodeArgs {
    /// The directory in kubelet's layout. `manage` creates it.
    #[arg(long, env = "MOUNTWARDEN_ROOT_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/kubelet")]
    pub(crate) root_dir: PathBuf,
    /// The agent's own files.
    #[arg(long, env = "MOUNTWARDEN_STATE_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/mountwarden")]
    pub(crate) state_dir: PathBuf,
    /// This node's name [default: the host name]
    #[arg(long, env = "MOUNTWARDEN_NODE_NAME", value_name = "NAME", value_parser = node_name)]
    pub(crate) node_name: Option<String>,
    /// Read pods from this API server [default: in-cluster, else kubectl's rules]
    #[arg(long, env = "MOUNTWARDEN_KUBECONFIG", value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// Read pods from the manifests in this folder instead.
    #[arg(long, env = "MOUNTWARDEN_MANIFESTS", value_name = "DIR", conflicts_with = "kubeconfig")]
    pub(crate) manifests: Option<PathBuf>,
    /// A driver that has no registrar. Repeatable.
    #[arg(long, env = "MOUNTWARDEN_CSI_ENDPOINT", value_name = "unix:///PATH")]
    #[arg(value_delimiter = ',', value_parser = endpoint)]
    pub(crate) csi_endpoint: Vec<PathBuf>,
    /// A driver that publishes with no mount on the host. Repeatable.
    #[arg(long, env = "MOUNTWARDEN_NO_MOUNT_DRIVER", value_name = "NAME")]
    #[arg(value_delimiter = ',', value_parser = DriverName::new)]
    pub(crate) no_mount_driver: Vec<DriverName>,
    /// A directory that holds every pod's cgroup [default: /sys/fs/cgroup, if it is the host's]
    #[arg(long, env = "MOUNTWARDEN_CGROUP_ROOT", value_name = "DIR")]
    pub(crate) cgroup_root: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) kernel: kernel::KernelFlags,
    #[command(flatten)]
    pub(crate) health: health::HealthFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Mode {
    /// Report, and change nothing.
    Observe,
    /// Also make the repairs that can't fight kubelet.
    Repair,
    /// Be the volume manager of the root.
    Manage,
}

#[derive(Args)]
pub(crate) struct ControlArgs {
    /// The agent's control socket.
    #[arg(long, env = "MOUNTWARDEN_SOCKET", value_name = "PATH")]
    #[arg(default_value = "/run/mountwarden/agent.sock")]
    pub(crate) socket: PathBuf,
}

#[derive(Args)]
pub(crate) struct ShowArgs {
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    pub(crate) output: Output,
    #[command(flatten)]
    pub(crate) control: ControlArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err("it is longer than ten years"),
        Err(_) => Err("write a number and a unit, as in 500ms, 2s or 5m"),
    }
}

pub(crate) fn period(text: &str) -> Result<Duration, &'static str> {
    duration(text).and_then(|d| if d.is_zero() { Err("it must be more than zero") } else { Ok(d) })
}

/// Takes any of these values by its name.
pub(crate) fn named<T: Copy + Send + Sync + 'static>(
    values: Vec<T>,
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(Vec::from_iter(values.iter().map(|&value| name(value)))).try_map(
        move |text| {
            values.iter().copied().find(|&value| name(value) == text).ok_or("it is unknown")
        },
    )
}

fn endpoint(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text.strip_prefix("unix://").unwrap_or(text));
    if path.is_absolute() { Ok(path) } else { Err("write a Unix socket as unix:///PATH") }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let whole = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.into(),
    };
    whole.parse().map_err(|_| "write an IP address and a port, as in 127.0.0.1:9090")
}

pub(crate) fn pod(text: &str) -> Result<ObjectRef, &'static str> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] if !namespace.is_empty() && !name.is_empty() => {
            Ok(ObjectRef { namespace: namespace.into(), name: name.into() })
        }
        _ => Err("write a namespace and a name, as in default/db"),
    }
}

pub(crate) fn node_name(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    let valid = text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(allowed);
    valid.then(|| text.into()).ok_or("a node's name is 1 to 253 letters, digits, '-' and '.'")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_of_run_reads_its_own_variable() {
        let cli = Cli::command();
        for flag in cli.find_subcommand("run").unwrap().get_arguments() {
            let name = flag.get_long().unwrap().to_uppercase().replace('-', "_");
            assert_eq!(flag.get_env().unwrap().to_str().unwrap(), format!("MOUNTWARDEN_{name}"));
        }
    }

    #[test]
    fn durations_take_a_unit_unless_they_are_zero() {
        assert_eq!(duration("500ms"), Ok(Duration::from_millis(500)));
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        for bad in ["5", "-1s", "", "soon", "99999999999y"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
        assert!(period("0s").is_err());
    }

    #[test]
    fn an_endpoint_is_an_absolute_unix_path() {
        assert_eq!(endpoint("unix:///run/csi.sock"), Ok("/run/csi.sock".into()));
        assert!(endpoint("tcp://127.0.0.1:1").is_err());
        assert!(endpoint("unix://csi.sock").is_err());
    }
}
