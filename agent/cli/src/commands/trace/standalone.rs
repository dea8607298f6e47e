//! Follows the mount table with no agent, and writes nothing but the output.

use std::time::Duration;

use anyhow::Result;
use mountwarden_disk::{Cgroups, Layout};
use mountwarden_trace::Event;
use tokio::{select, time::interval};

use super::{Printer, TraceArgs};
use crate::agent::{
    kernel::Kernel,
    tracer::{calls::Joiner, names::Names},
};

/// How often calls that have not returned are looked for.
const TICK: Duration = Duration::from_secs(1);

pub(super) async fn follow(args: &TraceArgs, printer: &mut Printer) -> Result<()> {
    let mut kernel = Kernel::open(args.kernel.options())?;
    let layout =
        Layout::new(&args.root_dir, args.root_dir.canonicalize().unwrap_or(args.root_dir.clone()));
    let names = Names { layout: &layout, reconciler: None };
    let mut joiner = Joiner::new(Cgroups::new(None), layout.resolved_root());
    let watcher = kernel.watcher();
    eprintln!(
        "mountwarden: following {} mounts through {}",
        watcher.table().len(),
        watcher.source()
    );
    let (mut ticks, mut numbers) = (interval(TICK), 1..);
    loop {
        let mut events = select! {
            woken = kernel.changed() => woken.map(|()| Vec::new())?,
            _ = ticks.tick() => joiner.in_flight(kernel.watcher()),
        };
        let changes = kernel.catch_up()?;
        events.extend(joiner.join(kernel.watcher(), &changes));
        for (event, seq) in events.into_iter().zip(&mut numbers) {
            printer.print(&Event { seq, ..names.complete(event) })?;
        }
        printer.flush()?;
    }
}
