//! A line in the log for each finding that is raised or cleared, and one for all of a flood.

use std::{collections::BTreeMap, time::Duration};

use mountwarden_proto::control::Finding;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::{error, info, warn};

use super::{Announcement, LogFormat};
use crate::text::Text;

/// So many findings of one kind get a line each in one window. The rest are summed up at its end.
const LINES: usize = 10;
const WINDOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Log {
    format: LogFormat,
    /// By event and kind.
    windows: BTreeMap<(&'static str, String), Window>,
}

struct Window {
    ends: Instant,
    lines_left: usize,
    /// How many have had no line, and the last of them.
    untold: Option<(usize, Finding)>,
}

/// One finding, or the last of several.
#[derive(Debug, PartialEq)]
struct Line {
    event: &'static str,
    finding: Finding,
    more: Option<usize>,
}

impl Log {
    pub(super) fn new(format: LogFormat) -> Self {
        Self { format, windows: BTreeMap::new() }
    }

    /// When a summary is next due.
    pub(super) fn due(&self) -> Option<Instant> {
        self.windows.values().filter(|window| window.untold.is_some()).map(|w| w.ends).min()
    }

    /// Logs these, and the summaries that are due.
    pub(super) fn write(&mut self, news: &[Announcement]) {
        self.lines(Instant::now(), news).iter().for_each(|line| line.write(self.format));
    }

    fn lines(&mut self, now: Instant, news: &[Announcement]) -> Vec<Line> {
        let mut lines = Vec::new();
        self.windows.retain(|(event, _), window| {
            if now < window.ends {
                return true;
            }
            let Some((count, finding)) = window.untold.take() else { return false };
            lines.push(Line { event, finding, more: Some(count) });
            // A flood that goes on gets summaries only.
            window.ends = now + WINDOW;
            true
        });
        for announcement in news {
            let (event, finding) = match announcement {
                Announcement::Raised(finding) => ("raised", finding.clone()),
                Announcement::Cleared(finding) => ("cleared", finding.clone()),
            };
            let fresh = Window { ends: now + WINDOW, lines_left: LINES, untold: None };
            let window = self.windows.entry((event, finding.kind.clone())).or_insert(fresh);
            if window.lines_left > 0 {
                window.lines_left -= 1;
                lines.push(Line { event, finding, more: None });
            } else {
                let count = window.untold.take().map_or(0, |(count, _)| count);
                window.untold = Some((count + 1, finding));
            }
        }
        lines
    }
}

impl Line {
    fn write(&self, format: LogFormat) {
        let Self { event, finding: Finding { kind, id, message, severity, .. }, more } = self;
        let text = Text(match more {
            None => format!("{event} {kind} {id}: {message}"),
            Some(count) => format!("{event} {count} more {kind}; the last: {message}"),
        });
        let json = (format == LogFormat::Json).then(|| self.fields().to_string());
        let json = json.as_deref();
        match (*event, severity.as_str()) {
            ("raised", "critical") => error!(json, "{text}"),
            ("raised", "warning") => warn!(json, "{text}"),
            _ => info!(json, "{text}"),
        }
    }

    fn fields(&self) -> Value {
        json!({"event": self.event, "count": self.more.unwrap_or(1), "finding": self.finding})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raised(kind: &str, count: usize) -> Vec<Announcement> {
        let one = |_| Announcement::Raised(Finding { kind: kind.into(), ..Finding::default() });
        (0..count).map(one).collect()
    }

    fn counts(lines: Vec<Line>) -> Vec<Option<usize>> {
        lines.into_iter().map(|line| line.more).collect()
    }

    #[test]
    fn a_flood_gets_ten_lines_and_then_one_summary_a_window() {
        let (mut log, start) = (Log::default(), Instant::now());
        assert_eq!(counts(log.lines(start, &raised("a", 8_000))), [None; LINES]);
        assert_eq!(counts(log.lines(start, &raised("a", 500))), []);
        assert_eq!(log.due(), Some(start + WINDOW));
        assert_eq!(counts(log.lines(start + WINDOW, &raised("a", 20))), [Some(8_490)]);
        assert_eq!(counts(log.lines(start + 2 * WINDOW, &[])), [Some(20)]);
        assert_eq!(log.due(), None);
        assert_eq!(counts(log.lines(start + 3 * WINDOW, &raised("a", 1))), [None]);
    }

    #[test]
    fn a_flood_of_one_kind_hides_no_other() {
        let (mut log, now) = (Log::default(), Instant::now());
        log.lines(now, &raised("a", 100));
        assert_eq!(counts(log.lines(now, &raised("b", 1))), [None]);
    }
}
