//! Holds a loss back for half a second, so that an editor's save takes nothing away.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

pub(super) const DELAY: Duration = Duration::from_millis(500);

/// A map that follows another: at once where that gains, and late where it loses.
pub(super) struct Linger<K, V> {
    pub(super) current: BTreeMap<K, V>,
    due: BTreeMap<K, Instant>,
}

impl<K, V> Default for Linger<K, V> {
    fn default() -> Self {
        Self { current: BTreeMap::new(), due: BTreeMap::new() }
    }
}

impl<K: Ord + Clone, V> Linger<K, V> {
    /// An entry that `next` lacks, or for which `loses(old, new)`, stays as it was until that has
    /// lasted. With no `now`, time stands still, and every wait starts afresh later.
    pub(super) fn follow(
        &mut self,
        mut next: BTreeMap<K, V>,
        now: Option<Instant>,
        loses: impl Fn(&V, &V) -> bool,
    ) {
        let waiting = std::mem::take(&mut self.due);
        for (key, old) in std::mem::take(&mut self.current) {
            if next.get(&key).is_some_and(|new| !loses(&old, new)) {
                continue;
            }
            if let Some(now) = now {
                let due = waiting.get(&key).copied().unwrap_or(now + DELAY);
                if due <= now {
                    continue;
                }
                self.due.insert(key.clone(), due);
            }
            next.insert(key, old);
        }
        self.current = next;
    }

    /// When to call [`follow`](Self::follow) again, if nothing else happens.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due.values().min().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(linger: &mut Linger<u8, u8>, next: Option<u8>, now: Option<Instant>) -> Option<u8> {
        linger
            .follow(next.map(|value| (0, value)).into_iter().collect(), now, |old, new| new < old);
        linger.current.get(&0).copied()
    }

    #[test]
    fn a_gain_is_immediate_and_a_loss_must_last() {
        let (mut linger, start) = (Linger::default(), Instant::now());
        let at = |ms| Some(start + Duration::from_millis(ms));
        assert_eq!(step(&mut linger, Some(2), at(0)), Some(2));
        assert_eq!(step(&mut linger, None, at(0)), Some(2));
        assert_eq!(step(&mut linger, Some(2), at(400)), Some(2));
        assert_eq!(step(&mut linger, Some(1), at(600)), Some(2));
        assert_eq!(step(&mut linger, Some(1), at(1099)), Some(2));
        assert_eq!(step(&mut linger, Some(1), at(1100)), Some(1));
        assert_eq!(linger.deadline(), None);
    }

    #[test]
    fn a_standstill_restarts_the_wait() {
        let (mut linger, start) = (Linger::default(), Instant::now());
        step(&mut linger, Some(2), Some(start));
        step(&mut linger, None, Some(start));
        assert_eq!(step(&mut linger, None, None), Some(2));
        assert_eq!(step(&mut linger, None, Some(start + 9 * DELAY)), Some(2));
        assert_eq!(step(&mut linger, None, Some(start + 10 * DELAY)), None);
    }
}
