//! Follows the mount table with no agent, and writes nothing but the output.

use std::{path::Path, time::Duration};

use anyhow::Result;
use mountwarden_disk::{Cgroups, Layout};
use mountwarden_mounts::{ReportedCalls, Watcher};
use mountwarden_node::MountWatcher;
use mountwarden_output::trace::Printer;
use mountwarden_report::{CallJoiner, Names};
use mountwarden_trace::Event;
use tokio::{select, time::interval};

use crate::args::KernelFlags;

/// How often calls that have not returned are looked for.
const TICK: Duration = Duration::from_secs(1);

pub(super) async fn follow(
    flags: &KernelFlags,
    root: &Path,
    all_namespaces: bool,
    printer: &mut Printer,
) -> Result<()> {
    let reported = if all_namespaces { ReportedCalls::All } else { ReportedCalls::Preparations };
    let mut mounts = MountWatcher::new(Watcher::open_lazily(flags.options(reported)))?;
    let layout = Layout::new(root, root.canonicalize().unwrap_or(root.into()));
    let names = Names { layout: &layout, reconciler: None };
    let mut joiner =
        CallJoiner::new(Cgroups::new(None), layout.resolved_root()).keeping_all(all_namespaces);
    let watcher = mounts.watcher();
    eprintln!(
        "mountwarden: following {} mounts through {}",
        watcher.table().len(),
        watcher.source()
    );
    let (mut ticks, mut numbers) = (interval(TICK), 1..);
    loop {
        let mut events = select! {
            woken = mounts.changed() => woken.map(|()| Vec::new())?,
            _ = ticks.tick() => joiner.in_flight(mounts.watcher()),
        };
        let changes = mounts.update(Watcher::catch_up)?;
        events.extend(joiner.join(mounts.watcher(), &changes));
        for (event, seq) in events.into_iter().zip(&mut numbers) {
            printer.print(&Event { seq, ..names.complete(event) })?;
        }
        printer.flush()?;
    }
}
