//! The command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use mountwarden_test_driver::{DEFAULT_NAME, Fault};

/// A CSI driver for development, with loop-backed volumes and faults on request.
#[derive(Parser)]
#[command(name = "mountwarden-dev-driver", version, args_override_self = true)]
pub(crate) struct Config {
    /// The volume manager's root. It must lie on a shared mount.
    #[arg(long, value_name = "DIR", required_unless_present_any = ["inject", "clear"])]
    #[arg(default_value = "/nonexistent", hide_default_value = true)]
    pub(crate) root_dir: PathBuf,
    /// Where volumes, faults and the journal are kept.
    #[arg(long, value_name = "DIR")]
    pub(crate) data_dir: PathBuf,
    /// The driver's name.
    #[arg(long, default_value = DEFAULT_NAME, value_parser = name)]
    pub(crate) name: String,
    /// Its socket [default: <root>/plugins/<name>/csi.sock]
    #[arg(long, value_name = "PATH", value_parser = socket)]
    pub(crate) endpoint: Option<PathBuf>,
    /// Have no socket in <root>/plugins_registry.
    #[arg(long)]
    pub(crate) no_registration: bool,
    /// What staging does.
    #[arg(long, default_value = "at")]
    pub(crate) staging: Staging,
    /// Publish by making the target, with no mount.
    #[arg(long)]
    pub(crate) no_host_mount: bool,
    /// Publish whatever the staging path holds, even its bare directory, as most drivers do.
    #[arg(long)]
    pub(crate) trust_stage: bool,
    /// What it offers besides staging.
    #[arg(long, value_delimiter = ',', default_value = "stats,expand,condition,multi-writer")]
    capabilities: Vec<Capability>,
    /// Its id for this node.
    #[arg(long, default_value = "dev-node")]
    pub(crate) node_id: String,
    /// A topology label; repeatable.
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    pub(crate) topology: Vec<(String, String)>,
    /// The limit on volumes that it reports; 0 is none.
    #[arg(long, default_value = "0")]
    pub(crate) max_volumes: u32,
    /// Give the driver of --data-dir a fault, and exit.
    #[arg(long, value_name = "JSON", value_parser = fault)]
    pub(crate) inject: Option<Fault>,
    /// Take all faults from the driver of --data-dir, and exit.
    #[arg(long)]
    pub(crate) clear: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Staging {
    /// Mount on the staging path.
    At,
    /// Mount below it, and keep a file beside the mount.
    Below,
    /// Ask for staging, and mount nothing.
    Nothing,
    /// Do not ask for staging.
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Capability {
    Stats,
    Expand,
    Condition,
    MultiWriter,
    MountGroup,
    Attach,
    #[value(alias = "")]
    None,
}

impl Config {
    pub(crate) fn offers(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    pub(crate) fn endpoint(&self) -> PathBuf {
        let usual = || self.root_dir.join("plugins").join(&self.name).join("csi.sock");
        self.endpoint.clone().unwrap_or_else(usual)
    }

    pub(crate) fn registration_socket(&self) -> PathBuf {
        // kubelet sends this path, percent-encoded, as the HTTP authority. tonic takes a `%` there
        // only before an `@`.
        self.root_dir.join(format!("plugins_registry/{}@reg.sock", self.name))
    }

    /// Where mounts are put together, out of the host's sight.
    pub(crate) fn workbench(&self) -> PathBuf {
        self.data_dir.join("workbench")
    }
}

fn name(text: &str) -> Result<String, &'static str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    let valid =
        text.starts_with(char::is_alphanumeric) && text.len() < 64 && text.chars().all(plain);
    valid.then(|| text.into()).ok_or("a name is up to 63 letters, digits, '-', '_' and '.'")
}

fn socket(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text.strip_prefix("unix://").unwrap_or(text));
    if path.file_name().is_some() { Ok(path) } else { Err("it names no file") }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no '='")
}

fn fault(json: &str) -> serde_json::Result<Fault> {
    serde_json::from_str(json)
}
