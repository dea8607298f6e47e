//! The live mount table, as the reconciler's inputs.

use anyhow::{Context, Result};
use mountwarden_core::{Content, Input, Reconciler};
use mountwarden_disk::Layout;
use mountwarden_mounts::{Change, Mount, Options, Source, Watcher};
use tokio::io::{Interest, unix::AsyncFd};

use super::journal;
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

    /// The mounts under the root, as the table has them now.
    pub(super) fn snapshot(&self, layout: &Layout) -> impl Iterator<Item = Input> {
        self.watcher().table().iter().filter_map(|mount| locate(layout, mount)).map(Input::Mounted)
    }

    /// Resolves when there may be something to catch up with. The caller must then do so.
    pub(super) async fn changed(&self) -> Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// What has changed under the root, up to every mount operation that has returned.
    ///
    /// An error ends the agent: with a table that may be stale, no decision is safe.
    pub(super) fn catch_up(&mut self, layout: &Layout, names: &Reconciler) -> Result<Vec<Input>> {
        let updates = self.0.get_mut().catch_up().context("lost track of the mount table")?;
        let mut inputs = Vec::new();
        for update in updates {
            let (old, new) = match &update.change {
                Change::Added(new) => (None, Some(new)),
                Change::Removed(old) => (Some(old), None),
                Change::Changed { old, new } => (Some(old), Some(new)),
            };
            let [old, new] = [old, new].map(|mount| locate(layout, mount?));
            let cause = update.cause.as_ref();
            match (old, new) {
                (old, Some(new)) => {
                    journal::mount(
                        if old.is_some() { "changed" } else { "mounted" },
                        &new,
                        cause,
                        names,
                    );
                    inputs.push(Input::Mounted(new));
                }
                (Some(old), None) => {
                    journal::mount("unmounted", &old, cause, names);
                    inputs.push(Input::Unmounted(old.id));
                }
                (None, None) => {}
            }
        }
        Ok(inputs)
    }
}

fn locate(layout: &Layout, mount: &Mount) -> Option<mountwarden_core::Mount> {
    let (site, position) = layout.locate(&mount.target)?;
    Some(mountwarden_core::Mount {
        id: mount.id,
        parent: mount.parent_id,
        site,
        position,
        path: mount.target.clone(),
        content: Content { device: mount.device, root: mount.root.clone() },
        bare_stage: layout.bare_stage(&mount.root),
    })
}
