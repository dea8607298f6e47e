//! `mountwarden mounts`.

use std::process::ExitCode;

use anyhow::Result;
use mountwarden_proto::control::ListMountsRequest;

use super::{PATIENCE, answer, connect, json, print, table};
use crate::args::{Output, ShowArgs};

pub(crate) async fn mounts(args: &ShowArgs) -> Result<ExitCode> {
    let mut agent = connect(&args.control.socket).await?;
    let mut mounts = answer(agent.list_mounts(ListMountsRequest {}), PATIENCE).await?.mounts;
    mounts.sort_by(|a, b| (&a.target, a.id).cmp(&(&b.target, b.id)));
    print(&match args.output {
        Output::Json => json(&mounts)?,
        Output::Text => table(
            ["ID", "PARENT", "TYPE", "SOURCE", "OPTIONS", "TARGET"],
            mounts.into_iter().map(|mount| {
                let source = match mount.root.as_str() {
                    "/" => mount.source,
                    root => format!("{}[{root}]", mount.source),
                };
                let (id, parent) = (mount.id.to_string(), mount.parent_id.to_string());
                [id, parent, mount.fstype, source, mount.options, mount.target]
            }),
        ),
    })
}
