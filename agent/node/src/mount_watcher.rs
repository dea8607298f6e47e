//! The live mount table, in the main loop.

use std::io;

use mountwarden_mounts::{ActiveSource, Call, Counters, Error, Update, Watcher};
use tokio::io::{Interest, unix::AsyncFd};

/// The mount table can't be followed. That ends the agent: no decision is safe on a stale table.
#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    /// The first read failed.
    #[error("can't follow the mount table")]
    Open(#[source] Error),
    /// A later read failed.
    #[error("lost track of the mount table")]
    Lost(#[source] Error),
    /// The watcher's descriptor can't be waited on.
    #[error(transparent)]
    Poll(#[from] io::Error),
}

/// What has happened since the last catch-up.
pub struct MountChanges {
    /// The changes to the table.
    pub updates: Vec<Update>,
    /// The mount calls that have returned.
    pub calls: Vec<Call>,
}

/// The size of the mount table, and how it is followed.
#[derive(Clone)]
pub struct MountStats {
    /// The number of mounts.
    pub count: usize,
    /// Where the events come from.
    pub source: ActiveSource,
    /// What following the table has cost.
    pub counters: Counters,
}

/// A [`Watcher`] that an async task can wait on.
pub struct MountWatcher(AsyncFd<Watcher>);

impl MountWatcher {
    /// Takes over a watcher that has just been opened, or the error of that.
    pub fn new(opened: Result<Watcher, Error>) -> Result<Self, WatchError> {
        let watcher = opened.map_err(WatchError::Open)?;
        tracing::info!("following {} mounts through {}", watcher.table().len(), watcher.source());
        #[allow(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
        // SAFETY: the watcher owns its descriptor and never replaces it, and is itself never
        // replaced.
        let registered = unsafe { AsyncFd::register_with_interest(watcher, Interest::READABLE) };
        Ok(Self(registered.map_err(io::Error::from)?))
    }

    /// The table as of the last catch-up, and its counters.
    pub fn watcher(&self) -> &Watcher {
        self.0.get_ref()
    }

    /// Resolves when the table may have changed. The caller must then catch up.
    pub async fn changed(&self) -> Result<(), WatchError> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// Brings the table up to date with [`Watcher::catch_up`], or with a more thorough method.
    pub fn update(
        &mut self,
        method: fn(&mut Watcher) -> Result<Vec<Update>, Error>,
    ) -> Result<MountChanges, WatchError> {
        let watcher = self.0.get_mut();
        let updates = method(watcher).map_err(WatchError::Lost)?;
        Ok(MountChanges { updates, calls: watcher.take_calls() })
    }
}
