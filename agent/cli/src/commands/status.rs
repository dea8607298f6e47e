//! `mountwarden status`.

use std::process::ExitCode;

use anyhow::Result;
use mountwarden_output::status;
use mountwarden_proto::control::GetStatusRequest;

use crate::{
    args::{NamespaceArg, ShowArgs},
    client::{PATIENCE, answer, connect},
};

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    namespace: NamespaceArg,
    #[command(flatten)]
    show: ShowArgs,
}

pub(crate) async fn status(StatusArgs { namespace, show: args }: &StatusArgs) -> Result<ExitCode> {
    let mut agent = connect(&args.control.socket).await?;
    let status = answer(agent.get_status(GetStatusRequest {}), PATIENCE).await?;
    status::print(status, namespace.get(), args.output)
}
