//! Decides when each health round comes, and how it looks for changes to mounts that have no event.

use std::time::Duration;

use mountwarden_mounts::Watcher;
use mountwarden_node::{MountChanges, MountWatcher, WatchError};
use mountwarden_pacing::{Pace, Throttle, cpu_timed};
use tokio::time::Instant;

/// For each so many mounts, one more health round passes without a resync, up to the longest cycle.
const MOUNTS_PER_ROUND: usize = 500;
const LONGEST_CYCLE: usize = 10;
/// A check holds up the main loop, and its cost can grow with the square of a stack of mounts. So
/// each kind gets 1% of a core after its first second, but runs at least hourly.
const CHECKS: Pace =
    Pace::new(100, Duration::ZERO, Duration::from_secs(3600)).with_burst(Duration::from_secs(100));

pub(crate) struct Rounds {
    last: Instant,
    since_resync: usize,
    resyncs: Throttle,
    /// Without the hooks or fanotify, a check of the filesystems costs as much as a resync.
    filesystems: Throttle,
}

impl Rounds {
    pub(crate) fn start() -> Self {
        let (resyncs, filesystems) = (Throttle::new(CHECKS), Throttle::new(CHECKS));
        Self { last: Instant::now(), since_resync: 0, resyncs, filesystems }
    }

    /// Returns when the next round is due. With an interval of zero there are none.
    pub(crate) fn next(&self, interval: Duration) -> Option<Instant> {
        (!interval.is_zero()).then(|| self.last + interval)
    }

    /// Begins a round. Each finds a filesystem that has gone read-only, and a large table is fetched
    /// whole less often.
    pub(crate) fn check(&mut self, mounts: &mut MountWatcher) -> Result<MountChanges, WatchError> {
        self.last = Instant::now();
        let (throttle, (changes, cost)) =
            match self.choose(self.last, mounts.watcher().table().len()) {
                Check::Resync => (&mut self.resyncs, cpu_timed(|| mounts.update(Watcher::resync))),
                Check::Filesystems => {
                    (&mut self.filesystems, cpu_timed(|| mounts.update(Watcher::check_filesystems)))
                }
                Check::Skip => return mounts.update(Watcher::catch_up),
            };
        throttle.charge(Instant::now(), cost);
        changes
    }

    fn choose(&mut self, now: Instant, mounts: usize) -> Check {
        self.since_resync += 1;
        let cycle = LONGEST_CYCLE.min(1 + mounts / MOUNTS_PER_ROUND);
        if self.since_resync >= cycle && self.resyncs.ready_at(now) <= now {
            self.since_resync = 0;
            Check::Resync
        } else if self.filesystems.ready_at(now) <= now {
            Check::Filesystems
        } else {
            Check::Skip
        }
    }
}

#[derive(Debug, PartialEq)]
enum Check {
    Resync,
    Filesystems,
    Skip,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_table_is_fetched_less_often() {
        for (mounts, resyncs) in [(100, 20), (600, 10), (50_000, 2)] {
            let (mut rounds, now) = (Rounds::start(), Instant::now());
            let chosen = (0..20).map(|_| rounds.choose(now, mounts));
            assert_eq!(chosen.filter(|it| *it == Check::Resync).count(), resyncs);
        }
    }

    #[test]
    fn a_slow_resync_is_followed_by_a_rest_of_at_most_an_hour() {
        let seconds = Duration::from_secs;
        for (cost, rest) in [(10, 900), (500, 3600)] {
            let (mut rounds, now) = (Rounds::start(), Instant::now());
            rounds.resyncs.charge(now, seconds(cost));
            assert_eq!(rounds.choose(now, 100), Check::Filesystems);
            rounds.filesystems.charge(now, seconds(cost));
            assert_eq!(rounds.choose(now + seconds(rest - 1), 100), Check::Skip);
            assert_eq!(rounds.choose(now + seconds(rest), 100), Check::Resync);
        }
    }
}
