//! `mountwarden remove-conditions`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Args;
use mountwarden_output::print;

#[derive(Args)]
pub(crate) struct ConditionsArgs {
    /// The API server [default: in-cluster, else kubectl's rules]
    #[arg(long, env = "MOUNTWARDEN_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub(crate) async fn remove(args: ConditionsArgs) -> Result<ExitCode> {
    let count = mountwarden_kube::remove_conditions(args.kubeconfig.as_deref()).await?;
    print(&format!("Nodes that have lost the condition: {count}\n"))
}
