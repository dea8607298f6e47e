//! The flags that several commands share, and the parsers of their values.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use clap::{
    Args, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use mountwarden_core::{self as core, DriverName, ObjectRef, Remedy};
use mountwarden_kube::Origin;
use mountwarden_mounts as mounts;
use mountwarden_output::Output;
use mountwarden_runtime::{Config, GateConfig, GateMode};

use crate::namespace;

/// Longer than anyone means, and short enough to add to any clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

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
    pub(crate) kernel: KernelFlags,
    /// How long a probe waits for a filesystem before that counts as hung.
    #[arg(long, env = "MOUNTWARDEN_PROBE_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "10s", value_parser = period)]
    probe_timeout: Duration,
}

impl NodeArgs {
    pub(crate) fn node_name(&self) -> anyhow::Result<String> {
        if let Some(name) = &self.node_name {
            return Ok(name.clone());
        }
        let host =
            nix::unistd::gethostname().context("can't read the host name; give --node-name")?;
        // kubelet names its Node in lower case.
        node_name(&host.to_string_lossy().trim().to_lowercase())
            .map_err(|rule| anyhow!("the host name is {host:?}, but {rule}; give --node-name"))
    }

    /// The source of pods that the flags name, or else the cluster that this runs in.
    pub(crate) fn origin(&self) -> Option<Origin> {
        let manifests = self.manifests.clone().map(Origin::Manifests);
        let in_cluster = std::env::var_os("KUBERNETES_SERVICE_HOST")
            .map(|_| namespace::service_account().map_or(Origin::Infer, Origin::ServiceAccount));
        manifests.or_else(|| self.kubeconfig.clone().map(Origin::Kubeconfig)).or(in_cluster)
    }

    /// Pods come from `fallback` if there is no [`Self::origin`].
    pub(crate) fn config(&self, mode: core::Mode, fallback: Origin) -> anyhow::Result<Config> {
        let node = self.node_name()?;
        Ok(Config {
            reconciler: core::Config {
                node: Some(node.clone()),
                no_mount_drivers: self.no_mount_driver.iter().cloned().collect(),
                ..core::Config::new(mode)
            },
            node,
            root_dir: self.root_dir.clone(),
            state_dir: self.state_dir.clone(),
            origin: self.origin().unwrap_or(fallback),
            csi_endpoints: self.csi_endpoint.clone(),
            cgroup_root: self.cgroup_root.clone(),
            probe_timeout: self.probe_timeout,
        })
    }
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

/// The flags of the start gate, which `run` and `doctor` share.
#[derive(Args)]
pub(crate) struct GateArgs {
    /// What to do when a container is to start on a volume that is missing, wrong or dead.
    #[arg(long, env = "MOUNTWARDEN_START_GATE", default_value = "off")]
    start_gate: StartGate,
    /// The container runtime's NRI socket. It may appear late, or never.
    #[arg(long, env = "MOUNTWARDEN_NRI_SOCKET", value_name = "PATH")]
    #[arg(default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum StartGate {
    /// Do not connect to the runtime.
    Off,
    /// Report it.
    Warn,
    /// Report it, and fail the container's creation. kubelet tries again.
    Refuse,
}

impl GateArgs {
    pub(crate) fn refuses(&self) -> bool {
        matches!(self.start_gate, StartGate::Refuse)
    }

    pub(crate) fn config(&self) -> Option<GateConfig> {
        let mode = match self.start_gate {
            StartGate::Off => return None,
            StartGate::Warn => GateMode::Warn,
            StartGate::Refuse => GateMode::Refuse,
        };
        Some(GateConfig { mode, socket: self.nri_socket.clone() })
    }
}

#[derive(Args)]
pub(crate) struct ControlArgs {
    /// The agent's control socket.
    #[arg(long, env = "MOUNTWARDEN_SOCKET", value_name = "PATH")]
    #[arg(default_value = "/run/mountwarden/agent.sock")]
    pub(crate) socket: PathBuf,
}

#[derive(Args)]
pub(crate) struct NamespaceArg {
    /// The namespace of the pods and claims, as for kubectl.
    #[arg(short, long)]
    namespace: Option<String>,
}

impl NamespaceArg {
    pub(crate) fn get(&self) -> Option<&str> {
        self.namespace.as_deref()
    }
}

#[derive(Args)]
pub(crate) struct ShowArgs {
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    pub(crate) output: Output,
    #[command(flatten)]
    pub(crate) control: ControlArgs,
}

#[derive(Args)]
pub(crate) struct KernelFlags {
    /// How to follow the mount table.
    #[arg(long, env = "MOUNTWARDEN_MOUNT_EVENTS", default_value = "auto")]
    mount_events: MountEvents,
    /// Where eBPF meets the mount calls.
    #[arg(long, env = "MOUNTWARDEN_CALL_PROBES", default_value = "tracepoints")]
    call_probes: CallProbes,
    /// The size of the buffer between the kernel and the agent.
    #[arg(long, env = "MOUNTWARDEN_RING_KIB", value_name = "KIB", default_value_t = 1024)]
    #[arg(value_parser = clap::value_parser!(u32).range(4..=65_536))]
    ring_kib: u32,
    /// Enter the mount namespace of this process, or of this file, and look up every path there.
    #[arg(long, env = "MOUNTWARDEN_MOUNT_NAMESPACE", value_name = "PID|FILE")]
    pub(crate) mount_namespace: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum MountEvents {
    /// eBPF if it can be had, and else mountinfo.
    Auto,
    /// eBPF, or fail.
    Ebpf,
    /// Read mountinfo again whenever the kernel says that it has changed.
    Mountinfo,
}

#[derive(Clone, Copy, ValueEnum)]
enum CallProbes {
    /// At their tracepoints, which adds a little to every system call on the node.
    Tracepoints,
    /// At their own functions, which adds nothing to other calls. Where the kernel refuses that, at
    /// the tracepoints.
    Fentry,
    /// With fentry, else with kprobes, else at the tracepoints.
    Auto,
}

impl KernelFlags {
    pub(crate) fn options(&self, reported: mounts::ReportedCalls) -> mounts::Options {
        let source = match self.mount_events {
            MountEvents::Auto => mounts::Source::Auto,
            MountEvents::Ebpf => mounts::Source::Ebpf,
            MountEvents::Mountinfo => mounts::Source::Mountinfo,
        };
        let calls = match self.call_probes {
            CallProbes::Tracepoints => mounts::CallProbes::Tracepoints,
            CallProbes::Fentry => mounts::CallProbes::Fentry,
            CallProbes::Auto => mounts::CallProbes::Auto,
        };
        mounts::Options {
            source,
            calls,
            reported,
            ring_bytes: self.ring_kib << 10,
            ..mounts::Options::default()
        }
    }
}

pub(crate) fn opt_in() -> impl TypedValueParser<Value = Remedy> {
    named(Remedy::ALL.iter().copied().filter(|remedy| remedy.is_opt_in()).collect(), Remedy::name)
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

pub(crate) fn endpoint(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text.strip_prefix("unix://").unwrap_or(text));
    if path.is_absolute() { Ok(path) } else { Err("write a Unix socket as unix:///PATH") }
}

pub(crate) fn address(text: &str) -> Result<SocketAddr, &'static str> {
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

fn node_name(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    let valid = text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(allowed);
    valid.then(|| text.into()).ok_or("a node's name is 1 to 253 letters, digits, '-' and '.'")
}

#[cfg(test)]
mod tests {
    use super::*;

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
