//! `mountwarden mounts`.

use std::process::ExitCode;

use anyhow::Result;

use mountwarden_proto::control::{ListMountsRequest, Mount};

use crate::{
    args::ShowArgs,
    client::{PATIENCE, answer, connect},
};

pub(crate) async fn mounts(args: &ShowArgs) -> Result<ExitCode> {
    let mut agent = connect(&args.control.socket).await?;
    let mut mounts = answer(agent.list_mounts(ListMountsRequest {}), PATIENCE).await?.mounts;
    mounts.sort_by(|a, b| (&a.target, a.id).cmp(&(&b.target, b.id)));
    let header = ["ID", "PARENT", "TYPE", "SOURCE", "OPTIONS", "TARGET"];
    args.output
        .print(&mounts, |screen, mounts| screen.table(header, mounts.iter().cloned().map(row)))
}

fn row(mount: Mount) -> [String; 6] {
    let source = match mount.root.as_str() {
        "/" => mount.source,
        root => format!("{}[{root}]", mount.source),
    };
    let (id, parent) = (mount.id.to_string(), mount.parent_id.to_string());
    [id, parent, mount.fstype, source, mount.options, mount.target]
}
