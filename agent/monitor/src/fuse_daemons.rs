//! Notices the end of a FUSE daemon.
//!
//! The kernel tells nobody that a FUSE connection has ended, but it tells of a process's end. So
//! each process that has `/dev/fuse` open is watched, and its end sets off a probe.

use std::{future::pending, os::fd::OwnedFd, time::Duration};

use futures::future::select_all;
use mountwarden_mounts::{Change, Update};
use mountwarden_pacing::{BackgroundTask, Pace, Throttle, cpu_timed};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::{net::unix::pipe::Receiver, select, time::Instant};

/// A daemon may be handed its descriptor a moment after the mount, and one search serves a burst.
const AFTER_MOUNT: Duration = Duration::from_millis(100);
/// Each takes a descriptor.
const MOST: usize = 512;

pub(crate) struct FuseDaemons {
    search: BackgroundTask<(Vec<OwnedFd>, Duration)>,
    pace: Throttle,
    watched: Vec<Receiver>,
}

impl FuseDaemons {
    pub(crate) fn start(now: Instant) -> Self {
        let mut search = BackgroundTask::default();
        search.request(now);
        Self { search, pace: Throttle::new(Pace::SCAN), watched: Vec::new() }
    }

    pub(crate) fn mounts_changed(&mut self, updates: &[Update], now: Instant) {
        let is_fuse = |update: &Update| matches!(&update.change, Change::Added(it) if it.fstype.as_encoded_bytes().starts_with(b"fuse"));
        if updates.iter().any(is_fuse) {
            self.search_soon(now);
        }
    }

    fn search_soon(&mut self, now: Instant) {
        self.search.request(self.pace.ready_at(now) + AFTER_MOUNT);
    }

    /// Returns whether a search has just ended. A daemon may have ended before it was found.
    pub(crate) fn poll(&mut self, now: Instant) -> bool {
        let found = self.search.take().map(|(found, took)| {
            self.pace.charge(now, took);
            // tokio has no safe way to wait on any descriptor. A pidfd is polled as a pipe's end is.
            let watch = |pidfd| Receiver::from_owned_fd_unchecked(pidfd).ok();
            self.watched = found.into_iter().filter_map(watch).collect();
        });
        if self.search.is_due(now) {
            let open = |pid: u32| {
                pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
            };
            let search = move || {
                mountwarden_host::fuse_daemons().into_iter().filter_map(open).take(MOST).collect()
            };
            self.search.start_blocking(now, move || cpu_timed(search));
        }
        found.is_some()
    }

    /// Resolves with whether a daemon has ended, or else when a search needs a turn. It is cancel
    /// safe.
    pub(crate) async fn wake(&mut self) -> bool {
        let ended = async {
            if self.watched.is_empty() {
                return pending().await;
            }
            select_all(self.watched.iter().map(|pidfd| Box::pin(pidfd.readable()))).await.1
        };
        select! {
            index = ended => {
                self.watched.swap_remove(index);
                // Its successor may have taken its connection over.
                self.search_soon(Instant::now());
                true
            }
            () = self.search.wake() => false,
        }
    }
}
