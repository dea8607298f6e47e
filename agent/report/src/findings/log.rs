//! A line in the log for each finding that is raised or cleared, and one for all of a flood.

use std::{collections::BTreeMap, time::Duration};

use mountwarden_core::{FindingKind, Severity};
use mountwarden_node::{Event, NodeState, Subscriber, TrackedFinding};
use mountwarden_trace::Escaped;
use serde_json::json;
use tokio::time::Instant;
use tracing::{error, info, warn};

use super::view::view;
use crate::log::LogFormat;

/// So many findings of one kind get a line each in one window. The rest are summed up at its end.
const LINES: usize = 10;
const WINDOW: Duration = Duration::from_secs(5);

/// Logs the findings that are raised and cleared.
pub struct FindingLog {
    format: LogFormat,
    limit: RateLimit<(Transition, FindingKind), TrackedFinding>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Transition {
    Cleared,
    Raised,
}

impl FindingLog {
    /// In JSON, each line carries its finding whole.
    pub fn new(format: LogFormat) -> Self {
        Self { format, limit: RateLimit(BTreeMap::new()) }
    }

    /// Writes the line of one finding, or the summary of `more` findings that end with this one.
    fn write(
        &self,
        state: &NodeState,
        transition: Transition,
        tracked: &TrackedFinding,
        more: Option<usize>,
    ) {
        let event = if transition == Transition::Raised { "raised" } else { "cleared" };
        let finding = view(state, tracked);
        let (kind, id, message) = (&finding.kind, &finding.id, &finding.message);
        let text = Escaped(match more {
            None => format!("{event} {kind} {id}: {message}"),
            Some(count) => format!("{event} {count} more {kind}; the last: {message}"),
        });
        let fields = || json!({"event": event, "count": more.unwrap_or(1), "finding": finding});
        let json = (self.format == LogFormat::Json).then(|| fields().to_string());
        let json = json.as_deref();
        match (transition, tracked.finding.severity) {
            (Transition::Raised, Severity::Critical) => error!(json, "{text}"),
            (Transition::Raised, Severity::Warning) => warn!(json, "{text}"),
            _ => info!(json, "{text}"),
        }
    }
}

impl Subscriber for FindingLog {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        let (transition, tracked) = match event {
            Event::Raised(tracked) => (Transition::Raised, tracked),
            Event::Cleared(tracked) => (Transition::Cleared, tracked),
            Event::Polled(..) => {
                for ((transition, _), count, last) in self.limit.summaries(Instant::now()) {
                    self.write(state, transition, &last, Some(count));
                }
                return;
            }
            _ => return,
        };
        if self.limit.admits(Instant::now(), (transition, tracked.finding.kind), tracked) {
            self.write(state, transition, tracked, None);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.limit.due()
    }
}

/// Has a window for each key that has had an item lately.
struct RateLimit<K, T>(BTreeMap<K, Window<T>>);

struct Window<T> {
    ends: Instant,
    lines_left: usize,
    /// How many items have had no line, and the last of them.
    suppressed: Option<(usize, T)>,
}

impl<K: Copy + Ord, T: Clone> RateLimit<K, T> {
    /// Whether an item gets a line of its own. If not, it counts in its window's summary.
    fn admits(&mut self, now: Instant, key: K, item: &T) -> bool {
        let fresh = Window { ends: now + WINDOW, lines_left: LINES, suppressed: None };
        let window = self.0.entry(key).or_insert(fresh);
        if window.lines_left > 0 {
            window.lines_left -= 1;
            return true;
        }
        let count = window.suppressed.take().map_or(0, |(count, _)| count);
        window.suppressed = Some((count + 1, item.clone()));
        false
    }

    /// Closes the windows that have ended, and returns the count and last item of each flood.
    fn summaries(&mut self, now: Instant) -> Vec<(K, usize, T)> {
        let mut summaries = Vec::new();
        self.0.retain(|&key, window| {
            if now < window.ends {
                return true;
            }
            let Some((count, last)) = window.suppressed.take() else { return false };
            summaries.push((key, count, last));
            // A flood that goes on gets summaries only.
            window.ends = now + WINDOW;
            true
        });
        summaries
    }

    fn due(&self) -> Option<Instant> {
        self.0.values().filter(|it| it.suppressed.is_some()).map(|it| it.ends).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(limit: &mut RateLimit<char, usize>, now: Instant, key: char, count: usize) -> usize {
        (0..count).filter(|item| limit.admits(now, key, item)).count()
    }

    #[test]
    fn a_flood_gets_ten_lines_and_then_one_summary_a_window_and_hides_no_other_kind() {
        let (mut limit, start) = (RateLimit(BTreeMap::new()), Instant::now());
        assert_eq!(lines(&mut limit, start, 'a', 8_500), LINES);
        assert_eq!(lines(&mut limit, start, 'b', 1), 1);
        assert_eq!(limit.due(), Some(start + WINDOW));
        assert_eq!(limit.summaries(start + WINDOW), [('a', 8_490, 8_499)]);
        assert_eq!(lines(&mut limit, start + WINDOW, 'a', 20), 0);
        assert_eq!(limit.summaries(start + 2 * WINDOW), [('a', 20, 19)]);
        assert_eq!((limit.due(), limit.summaries(start + 3 * WINDOW)), (None, vec![]));
        assert_eq!(lines(&mut limit, start + 3 * WINDOW, 'a', 1), 1);
    }
}
