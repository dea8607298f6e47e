//! The live mount table, as the reconciler's inputs.

use anyhow::{Context, Result};
use mountwarden_core::{Input, Reconciler};
use mountwarden_mounts::{Change, Options, Source, Update, Watcher};
use tokio::io::{Interest, unix::AsyncFd};

use super::{journal, locator::Locator};
use crate::args::MountEvents;

pub(crate) struct Kernel(AsyncFd<Watcher>);

impl Kernel {
    pub(super) fn open(events: MountEvents) -> Result<Self> {
        let source = match events {
            MountEvents::Auto => Source::Auto,
            MountEvents::Ebpf => Source::Ebpf,
            MountEvents::Mountinfo => Source::Mountinfo,
        };
        let watcher = Watcher::open(Options { source, ..Options::default() })
            .context("can't follow the mount table")?;
        tracing::info!("following {} mounts through {}", watcher.table().len(), watcher.source());
        #[allow(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
        // SAFETY: the watcher owns its descriptor and never replaces it, and is itself never replaced.
        let registered = unsafe { AsyncFd::register_with_interest(watcher, Interest::READABLE) };
        Ok(Self(registered.map_err(std::io::Error::from)?))
    }

    pub(crate) fn watcher(&self) -> &Watcher {
        self.0.get_ref()
    }

    /// Every mount, as the table has it now.
    pub(super) fn snapshot(&self, locator: &mut Locator) -> Vec<Input> {
        locator.survey(self.watcher().table())
    }

    /// Resolves when there may be something to catch up with. The caller must then do so.
    pub(super) async fn changed(&self) -> Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// What has changed, up to every mount operation that has returned.
    ///
    /// An error ends the agent: with a table that may be stale, no decision is safe.
    pub(super) fn catch_up(
        &mut self,
        locator: &mut Locator,
        names: &Reconciler,
    ) -> Result<Vec<Input>> {
        let updates = self.0.get_mut().catch_up().context("lost track of the mount table")?;
        let table = self.watcher().table();
        let (mut inputs, mut covers_changed) = (Vec::new(), false);
        for Update { change, cause, .. } in &updates {
            let (verb, old, new) = match change {
                Change::Added(new) => ("mounted", None, Some(new)),
                Change::Removed(old) => ("unmounted", Some(old), None),
                Change::Changed { old, new } => ("changed", Some(old), Some(new)),
            };
            if let Some(located) = new.into_iter().chain(old).find_map(|m| locator.locate(m)) {
                journal::mount(verb, &located, cause.as_ref(), names);
            }
            covers_changed |= old.into_iter().chain(new).any(|mount| locator.may_cover(mount));
            let gone = Input::Unmounted(change.mount().id);
            inputs.push(new.map_or(gone, |new| locator.input(table, new)));
        }
        if covers_changed {
            inputs.extend(locator.survey(table));
        }
        Ok(inputs)
    }
}
