//! Joins the two ends of whatever lasts: a mount, a finding or a repair.

use std::collections::BTreeMap;

use crate::{Effect, Event, Kind, State};

/// Spans that overlap get rows of their own, up to this many.
const ROWS: usize = 8;

pub(super) struct Span {
    pub(super) class: &'static str,
    pub(super) label: String,
    /// The index of the event that began it, or else of the one that ended it.
    pub(super) event: usize,
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) row: usize,
}

/// The start or the end of a span.
struct End {
    class: &'static str,
    /// It is the same at both ends.
    key: String,
    label: String,
    begins: bool,
}

fn ends(event: &Event) -> Vec<End> {
    let of_finding = |class, begins| {
        let kind = event.finding.as_ref().map(|finding| finding.kind.as_str()).unwrap_or_default();
        let label = event.call.as_ref().map_or(kind.into(), |repair| format!("{repair} {kind}"));
        vec![End { class, key: format!("{label} {:?}", event.target), label, begins }]
    };
    match (event.kind, event.state) {
        (Kind::Finding, state) => of_finding("finding", state == Some(State::Raised)),
        (Kind::Repair, Some(State::Started)) => of_finding("repair", true),
        (Kind::Repair, Some(State::Done | State::Failed)) => of_finding("repair", false),
        _ => {
            let changes = event.changes.iter();
            let lasting = changes.filter(|it| matches!(it.effect, Effect::Added | Effect::Removed));
            let end = |change: &crate::Change| End {
                class: "mount",
                key: change.id.to_string(),
                label: change
                    .pod
                    .as_ref()
                    .map_or(change.target.clone(), |pod| format!("mounted for {pod}")),
                begins: change.effect == Effect::Added,
            };
            lasting.take(ROWS).map(end).collect()
        }
    }
}

/// The spans of one lane. One whose start or end the trace lacks reaches `first` or `last`.
pub(super) fn of(events: &[(usize, &Event)], first: u64, last: u64) -> Vec<Span> {
    let (mut spans, mut open) = (Vec::<Span>::new(), BTreeMap::new());
    for &(event, happening) in events {
        let at = happening.time.micros();
        for End { class, key, label, begins } in ends(happening) {
            match (begins, open.get(&(class, key.clone()))) {
                // An agent that restarts raises each finding again.
                (true, Some(_)) => {}
                (true, None) => {
                    open.insert((class, key), spans.len());
                    spans.push(Span { class, label, event, from: at, to: last, row: 0 });
                }
                (false, Some(&index)) => {
                    spans[index].to = at;
                    open.remove(&(class, key));
                }
                (false, None) => {
                    spans.push(Span { class, label, event, from: first, to: at, row: 0 })
                }
            }
        }
    }
    spans.sort_by_key(|span| span.from);
    let mut busy_until = [0; ROWS];
    for span in &mut spans {
        span.row = busy_until.iter().position(|&until| until <= span.from).unwrap_or(ROWS - 1);
        busy_until[span.row] = span.to.max(busy_until[span.row]);
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Change, Timestamp};

    #[test]
    fn a_mount_lasts_until_its_unmount_and_one_from_before_the_trace_begins_with_it() {
        let event = |(at, id, effect)| Event {
            time: Timestamp::from_micros(at),
            changes: vec![Change { id, effect, ..Change::default() }],
            ..Event::new(Kind::Mount)
        };
        let events = [
            (20, 1, Effect::Added),
            (30, 2, Effect::Removed),
            (40, 1, Effect::Removed),
            (50, 1, Effect::Added),
        ];
        let events = events.map(event);
        let spans = of(&Vec::from_iter(events.iter().enumerate()), 10, 90);
        let places = Vec::from_iter(spans.iter().map(|it| (it.from, it.to, it.row)));
        assert_eq!(places, [(10, 30, 0), (20, 40, 1), (50, 90, 0)]);
    }
}
