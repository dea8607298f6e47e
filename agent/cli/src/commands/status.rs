//! `mountwarden status`.

use std::process::ExitCode;

use anyhow::Result;
use mountwarden_output::status;
use mountwarden_proto::control::GetStatusRequest;

use crate::{
    args::ShowArgs,
    client::{PATIENCE, answer, connect},
};

pub(crate) async fn status(args: &ShowArgs) -> Result<ExitCode> {
    let mut agent = connect(&args.control.socket).await?;
    let status = answer(agent.get_status(GetStatusRequest {}), PATIENCE).await?;
    args.output.print(&status, status::text)
}
