//! Time as an argument, and the delays between attempts.

use std::{ops::Add, time::Duration};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Removal, Step, VolumeDir};

/// A moment, as the time since the reconciler was made.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(pub Duration);

impl Time {
    pub(crate) fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, delay: Duration) -> Self {
        Self(self.0.saturating_add(delay))
    }
}

/// kubelet's first and longest delays between attempts.
const FIRST: Duration = Duration::from_millis(500);
pub(crate) const LONGEST_BACKOFF: Duration = Duration::from_secs(122);

/// How long to wait after `step` has failed for the `attempts`th time in a row.
///
/// With a seed, up to a fifth is taken off, so that nodes which failed together don't retry
/// together.
pub(crate) fn backoff(step: &Step, attempts: u32, dir: &VolumeDir, seed: Option<u64>) -> Duration {
    let longest = match step {
        // No event tells of a process's exit, or of an attachment, so these two are polls.
        Step::CheckCgroupEmpty => Duration::from_secs(2),
        Step::Attach(_) => Duration::from_secs(5),
        Step::Call(_) | Step::Inspect | Step::Remove(Removal::EmptyDirectories) => LONGEST_BACKOFF,
        _ => Duration::from_secs(15),
    };
    let delay = FIRST.saturating_mul(1 << attempts.saturating_sub(1).min(16)).min(longest);
    let Some(seed) = seed else { return delay };
    let noise = Sha256::digest(format!("{seed} {attempts} {dir}"))[0];
    delay - delay / 5 * u32::from(noise) / 255
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PodUid;

    fn delay(attempts: u32, seed: Option<u64>) -> Duration {
        backoff(&Step::Inspect, attempts, &VolumeDir::Pod(PodUid::new("p").unwrap()), seed)
    }

    #[test]
    fn delays_double_from_half_a_second_to_just_over_two_minutes() {
        let millis = [1, 2, 3, 8, 9, u32::MAX].map(|attempts| delay(attempts, None).as_millis());
        assert_eq!(millis, [500, 1_000, 2_000, 64_000, 122_000, 122_000]);
    }

    #[test]
    fn jitter_spreads_nodes_over_the_last_fifth() {
        let delays: Vec<_> = (0..200).map(|seed| delay(2, Some(seed)).as_millis()).collect();
        assert!(delays.iter().all(|millis| (800..=1_000).contains(millis)));
        assert!(delays.iter().any(|&millis| millis < 820));
        assert!(delays.iter().any(|&millis| millis > 980));
    }
}
