//! The live mount table, in the main loop.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use mountwarden_mounts::{Call, Error, Options, Source, Update, Watcher};
use tokio::io::{Interest, unix::AsyncFd};

#[derive(Args)]
pub(crate) struct KernelFlags {
    /// How to follow the mount table.
    #[arg(long, env = "MOUNTWARDEN_MOUNT_EVENTS", default_value = "auto")]
    pub(crate) mount_events: MountEvents,
    /// Enter the mount namespace of this process, or of this file, and look up every path there.
    #[arg(long, env = "MOUNTWARDEN_MOUNT_NAMESPACE", value_name = "PID|FILE")]
    pub(crate) mount_namespace: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum MountEvents {
    /// eBPF if it can be had, and else mountinfo.
    Auto,
    /// eBPF, or fail.
    Ebpf,
    /// Read mountinfo again whenever the kernel says that it has changed.
    Mountinfo,
}

/// What one catch-up has met.
pub(crate) struct Changes {
    pub(crate) updates: Vec<Update>,
    pub(crate) calls: Vec<Call>,
}

pub(crate) struct Kernel(AsyncFd<Watcher>);

impl Kernel {
    pub(crate) fn open(events: MountEvents) -> Result<Self> {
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

    /// Resolves when there may be something to catch up with. The caller must then do so.
    pub(crate) async fn changed(&self) -> Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// What has changed, up to every mount operation that has returned.
    ///
    /// An error ends the agent: with a table that may be stale, no decision is safe.
    pub(crate) fn catch_up(&mut self) -> Result<Changes> {
        self.take(Watcher::catch_up)
    }

    /// As [`Self::catch_up`], and it also finds the changes that no event tells of.
    pub(super) fn resync(&mut self) -> Result<Changes> {
        self.take(Watcher::resync)
    }

    fn take(&mut self, how: fn(&mut Watcher) -> Result<Vec<Update>, Error>) -> Result<Changes> {
        let watcher = self.0.get_mut();
        let updates = how(watcher).context("lost track of the mount table")?;
        Ok(Changes { updates, calls: watcher.take_calls() })
    }
}
