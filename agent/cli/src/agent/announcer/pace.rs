//! When to compare all findings with those announced.
//!
//! That takes time in proportion to the node, so each sweep is followed by a rest in proportion to
//! what it took. On a healthy node the rest is too short to notice.

use std::time::Duration;

use tokio::time::Instant;

/// The rest before a sweep: so many times the last one's cost, within these bounds.
#[derive(Clone, Copy)]
struct Rest(u32, Duration, Duration);

const ROUTINE: Rest = Rest(200, Duration::from_millis(50), Duration::from_secs(5));
const URGENT: Rest = Rest(5, Duration::ZERO, Duration::from_millis(200));

#[derive(Default)]
pub(super) struct Pace {
    /// When the last sweep ended, and what it cost. A pace that has none is never due.
    last: Option<(Instant, Duration)>,
    /// There has been news since.
    stirred: Option<Rest>,
    /// When time alone next makes a finding.
    ripens: Option<Instant>,
}

impl Pace {
    /// Findings may have changed.
    pub(super) fn stir(&mut self) {
        self.stirred.get_or_insert(ROUTINE);
    }

    /// A running pod may have lost a volume.
    pub(super) fn hurry(&mut self) {
        self.stirred = Some(URGENT);
    }

    pub(super) fn swept(&mut self, cost: Duration, ripens: Option<Instant>) {
        *self = Self { last: Some((Instant::now(), cost)), stirred: None, ripens };
    }

    /// When the next sweep is due. `None` means never, unless there is news.
    pub(super) fn due(&self) -> Option<Instant> {
        let (ended, cost) = self.last?;
        let after = |Rest(times, least, most)| ended + (cost * times).clamp(least, most);
        let ripe = self.ripens.map(|ripens| ripens.max(after(ROUTINE)));
        self.stirred.map(after).into_iter().chain(ripe).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rest(pace: &Pace) -> Option<u128> {
        Some((pace.due()? - pace.last?.0).as_millis())
    }

    #[test]
    fn nothing_is_due_without_news() {
        let mut pace = Pace::default();
        pace.swept(Duration::from_millis(10), None);
        assert_eq!(rest(&pace), None);
    }

    #[test]
    fn a_costly_sweep_delays_routine_news_and_hardly_a_lost_mount() {
        let mut pace = Pace::default();
        pace.swept(Duration::from_millis(10), None);
        pace.stir();
        assert_eq!(rest(&pace), Some(2_000));
        pace.hurry();
        pace.stir();
        assert_eq!(rest(&pace), Some(50));
        pace.swept(Duration::from_secs(1), None);
        pace.hurry();
        assert_eq!(rest(&pace), Some(200));
    }

    #[test]
    fn findings_that_ripen_one_after_another_are_taken_in_batches() {
        let mut pace = Pace::default();
        pace.swept(Duration::from_millis(10), Some(Instant::now()));
        assert_eq!(rest(&pace), Some(2_000));
    }
}
