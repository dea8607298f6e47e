//! Delays each removal by half a second, so that an editor's save releases no volume.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

pub(super) const DELAY: Duration = Duration::from_millis(500);

/// A copy of a map, in which additions show at once and removals after [`DELAY`].
pub(super) struct Debounce<K, V> {
    pub(super) current: BTreeMap<K, V>,
    due: BTreeMap<K, Instant>,
}

impl<K, V> Default for Debounce<K, V> {
    fn default() -> Self {
        Self { current: BTreeMap::new(), due: BTreeMap::new() }
    }
}

impl<K: Ord + Clone, V> Debounce<K, V> {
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

    fn step(debounce: &mut Debounce<u8, u8>, next: Option<u8>, now: Option<Instant>) -> Option<u8> {
        debounce
            .follow(next.map(|value| (0, value)).into_iter().collect(), now, |old, new| new < old);
        debounce.current.get(&0).copied()
    }

    #[test]
    fn a_gain_is_immediate_and_a_loss_must_last() {
        let (mut debounce, start) = (Debounce::default(), Instant::now());
        let at = |ms| Some(start + Duration::from_millis(ms));
        assert_eq!(step(&mut debounce, Some(2), at(0)), Some(2));
        assert_eq!(step(&mut debounce, None, at(0)), Some(2));
        assert_eq!(step(&mut debounce, Some(2), at(400)), Some(2));
        assert_eq!(step(&mut debounce, Some(1), at(600)), Some(2));
        assert_eq!(step(&mut debounce, Some(1), at(1099)), Some(2));
        assert_eq!(step(&mut debounce, Some(1), at(1100)), Some(1));
        assert_eq!(debounce.deadline(), None);
    }

    #[test]
    fn a_standstill_restarts_the_wait() {
        let (mut debounce, start) = (Debounce::default(), Instant::now());
        step(&mut debounce, Some(2), Some(start));
        step(&mut debounce, None, Some(start));
        assert_eq!(step(&mut debounce, None, None), Some(2));
        assert_eq!(step(&mut debounce, None, Some(start + 9 * DELAY)), Some(2));
        assert_eq!(step(&mut debounce, None, Some(start + 10 * DELAY)), None);
    }
}
