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
    mount_events: MountEvents,
    /// Where eBPF meets the mount calls.
    #[arg(long, env = "MOUNTWARDEN_CALL_PROBES", default_value = "tracepoints")]
    call_probes: CallProbes,
    /// The size of the buffer between the kernel and the agent.
    #[arg(long, env = "MOUNTWARDEN_RING_KIB", value_name = "KIB", default_value_t = 1024)]
    #[arg(value_parser = clap::value_parser!(u32).range(4..=65_536))]
    ring_kib: u32,
    /// Enter the mount namespace of this process, or of this file, and look up every path there.
    #[arg(long, env = "MOUNTWARDEN_MOUNT_NAMESPACE", value_name = "PID|FILE")]
    pub(crate) mount_namespace: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum MountEvents {
    /// eBPF if it can be had, and else mountinfo.
    Auto,
    /// eBPF, or fail.
    Ebpf,
    /// Read mountinfo again whenever the kernel says that it has changed.
    Mountinfo,
}

#[derive(Clone, Copy, ValueEnum)]
enum CallProbes {
    /// At their tracepoints, which adds a little to every system call on the node.
    Tracepoints,
    /// At their own functions, which adds nothing to other calls. Not every kernel allows it.
    Fentry,
}

impl KernelFlags {
    pub(crate) fn options(&self) -> Options {
        let source = match self.mount_events {
            MountEvents::Auto => Source::Auto,
            MountEvents::Ebpf => Source::Ebpf,
            MountEvents::Mountinfo => Source::Mountinfo,
        };
        let calls = match self.call_probes {
            CallProbes::Tracepoints => mountwarden_mounts::CallProbes::Tracepoints,
            CallProbes::Fentry => mountwarden_mounts::CallProbes::Fentry,
        };
        Options { source, calls, ring_bytes: self.ring_kib << 10, ..Options::default() }
    }
}

/// What one catch-up has met.
pub(crate) struct Changes {
    pub(crate) updates: Vec<Update>,
    pub(crate) calls: Vec<Call>,
}

/// For each so many mounts, one more round passes without a resync, up to the longest cycle.
const MOUNTS_PER_ROUND: usize = 500;
const LONGEST_CYCLE: usize = 10;

pub(crate) struct Kernel {
    watcher: AsyncFd<Watcher>,
    /// The rounds since the last that resynced.
    rounds: usize,
}

impl Kernel {
    pub(crate) fn open(options: Options) -> Result<Self> {
        let watcher = Watcher::open(options).context("can't follow the mount table")?;
        tracing::info!("following {} mounts through {}", watcher.table().len(), watcher.source());
        #[allow(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
        // SAFETY: the watcher owns its descriptor and never replaces it, and is itself never
        // replaced.
        let registered = unsafe { AsyncFd::register_with_interest(watcher, Interest::READABLE) };
        Ok(Self { watcher: registered.map_err(std::io::Error::from)?, rounds: 0 })
    }

    pub(crate) fn watcher(&self) -> &Watcher {
        self.watcher.get_ref()
    }

    /// Resolves when there may be something to catch up with. The caller must then do so.
    pub(crate) async fn changed(&self) -> Result<()> {
        self.watcher.readable().await?.clear_ready();
        Ok(())
    }

    /// What has changed, up to every mount operation that has returned.
    ///
    /// An error ends the agent: with a table that may be stale, no decision is safe.
    pub(crate) fn catch_up(&mut self) -> Result<Changes> {
        self.take(Watcher::catch_up)
    }

    /// As [`Self::catch_up`], and it also looks for the changes that no event tells of: in each
    /// round for a filesystem gone read-only, and for the rest less often in a large table.
    pub(super) fn round(&mut self) -> Result<Changes> {
        let cycle = (1 + self.watcher().table().len() / MOUNTS_PER_ROUND).min(LONGEST_CYCLE);
        self.rounds = if self.rounds + 1 < cycle { self.rounds + 1 } else { 0 };
        self.take(if self.rounds == 0 { Watcher::resync } else { Watcher::check_filesystems })
    }

    fn take(&mut self, how: fn(&mut Watcher) -> Result<Vec<Update>, Error>) -> Result<Changes> {
        let watcher = self.watcher.get_mut();
        let updates = how(watcher).context("lost track of the mount table")?;
        Ok(Changes { updates, calls: watcher.take_calls() })
    }
}
