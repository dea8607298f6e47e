//! Draws the latest events as one page, with a lane for each volume. It has no script, and loads
//! nothing.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::{self, Display, Formatter},
};

use crate::{Escaped, Event, Kind, State, Timestamp};

/// How many events a page holds.
const SHOWN: usize = 5_000;
const STYLE: &str = include_str!("timeline.css");
const TICKS: u64 = 4;

/// A page that events are added to. `Display` writes its HTML.
#[derive(Debug)]
pub struct Timeline {
    /// The page's title.
    pub title: String,
    /// Lines to show under the title.
    pub notes: Vec<String>,
    events: VecDeque<Event>,
    dropped: usize,
}

/// Untrusted text, escaped for an element or a quoted attribute.
struct Html<T>(T);

impl<T: Display> Display for Html<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Escaped(&self.0).to_string().chars().try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            c => c.fmt(f),
        })
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self { title: "mountwarden".into(), notes: Vec::new(), events: VecDeque::new(), dropped: 0 }
    }
}

impl Timeline {
    /// Adds an event. Past the limit, the oldest is dropped.
    pub fn push(&mut self, event: Event) {
        if self.events.len() == SHOWN {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.events.push_back(event);
    }

    fn lanes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let start = |it: &Event| it.time.micros().saturating_sub(it.duration_micros.unwrap_or(0));
        let first = self.events.iter().map(start).min().unwrap_or(0);
        let span = self.events.iter().map(|it| it.time.micros() - first).max().unwrap_or(0).max(1);
        let percent = |micros: u64| micros as f64 * 100.0 / span as f64;
        let mut lanes: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
        for (index, event) in self.events.iter().enumerate() {
            let (key, name) = event.lane();
            let lane = lanes.entry(key).or_insert((name.clone(), Vec::new()));
            if event.claim.is_some() {
                lane.0 = name;
            }
            lane.1.push((index, event));
        }
        write!(f, r#"<section id="lanes"><div class="axis"><span></span><div>"#)?;
        for tick in 0..=TICKS {
            write!(f, "<time>{:.3}</time>", Timestamp::from_micros(first + span / TICKS * tick))?;
        }
        writeln!(f, "</div></div>")?;
        let mut lanes = Vec::from_iter(lanes.into_values());
        lanes.sort_by(|a, b| a.0.cmp(&b.0));
        for (name, events) in lanes {
            write!(f, r#"<div class="lane"><span title="{0}">{0}</span><div>"#, Html(name))?;
            for (index, event) in events {
                let (left, width) =
                    (percent(start(event) - first), percent(event.time.micros() - start(event)));
                let hint = Html(format!("{}: {}", event.title(), event.summary()));
                let (class, style) = (class(event), format!("left:{left:.3}%;width:{width:.3}%"));
                writeln!(
                    f,
                    r##"<a class="{class}" href="#e{index}" style="{style}" title="{hint}"></a>"##
                )?;
            }
            writeln!(f, "</div></div>")?;
        }
        writeln!(f, "</section>")
    }

    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "<table><thead><tr><th>Time<th>Kind<th>Result<th>Pod<th>What<tbody>")?;
        for (index, event) in self.events.iter().enumerate() {
            let pod = Html(event.pod.as_ref().map(ToString::to_string).unwrap_or_default());
            write!(
                f,
                r#"<tr id="e{index}"><td>{:.3}<td><i class="{}"></i>"#,
                event.time,
                class(event)
            )?;
            writeln!(
                f,
                "{}<td>{}<td>{pod}<td>{}",
                event.kind.name(),
                Html(event.result()),
                Html(event.summary())
            )?;
        }
        writeln!(f, "</table>")
    }
}

fn class(event: &Event) -> &'static str {
    match event.kind {
        _ if event.failed() => "failed",
        Kind::Finding if event.state == Some(State::Raised) => "finding",
        Kind::Gap | Kind::InFlight => "finding",
        Kind::Umount => "umount",
        Kind::Mount | Kind::Remount | Kind::Move => "mount",
        Kind::Csi => "csi",
        Kind::Repair => "repair",
        _ => "other",
    }
}

impl Display for Timeline {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (title, policy) = (Html(&self.title), "default-src 'none'; style-src 'unsafe-inline'");
        writeln!(
            f,
            r#"<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>"#
        )?;
        writeln!(f, r#"<meta http-equiv="Content-Security-Policy" content="{policy}">"#)?;
        writeln!(f, "<style>{STYLE}</style><h1>{title}</h1>")?;
        let dropped =
            (self.dropped > 0).then(|| format!("{} earlier events are left out.", self.dropped));
        self.notes
            .iter()
            .chain(&dropped)
            .try_for_each(|note| writeln!(f, "<p>{}</p>", Html(note)))?;
        write!(f, r#"<p class="key">"#)?;
        let key = [
            ("mount", "mount"),
            ("umount", "unmount"),
            ("csi", "CSI call"),
            ("finding", "finding, gap or call in flight"),
            ("repair", "repair"),
            ("failed", "failure"),
            ("other", "decision or other event"),
        ];
        key.iter().try_for_each(|(class, name)| write!(f, r#"<i class="{class}"></i>{name} "#))?;
        writeln!(f, "</p>")?;
        self.lanes(f)?;
        self.table(f)
    }
}
