//! Draws the latest events as one page, with a lane for each volume. It loads nothing, and its
//! script only adds the zoom, the filter and the details.

mod spans;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::{self, Display, Formatter},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

use self::spans::Span;
use crate::{Escaped, Event, Kind, State, Timestamp};

/// How many events a page holds.
const SHOWN: usize = 5_000;
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const TICKS: u64 = 4;
/// Each class of mark, and what it stands for.
const KEY: [(&str, &str); 7] = [
    ("mount", "mount"),
    ("umount", "unmount"),
    ("csi", "CSI call"),
    ("finding", "finding, gap or call in flight"),
    ("repair", "repair"),
    ("failed", "failure"),
    ("other", "decision or other event"),
];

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
        let place = |from: u64, to: u64| {
            format!(
                "left:{:.6}%;width:{:.6}%",
                percent(from - first),
                percent(to.saturating_sub(from))
            )
        };
        write!(f, r#"<section id="lanes" data-first="{first}" data-length="{span}">"#)?;
        write!(f, r#"<div class="axis"><span></span><div>"#)?;
        for tick in 0..=TICKS {
            write!(f, "<time>{:.3}</time>", Timestamp::from_micros(first + span / TICKS * tick))?;
        }
        writeln!(f, "</div></div>")?;
        let mut lanes = Vec::from_iter(lanes.into_values());
        lanes.sort_by(|a, b| a.0.cmp(&b.0));
        for (name, events) in lanes {
            let spans = spans::of(&events, first, first + span);
            let rows = spans.iter().map(|span| span.row + 1).max().unwrap_or(0);
            write!(f, r#"<div class="lane"><span title="{0}">{0}</span>"#, Html(name))?;
            write!(f, r#"<div style="--rows:{rows}"><div class="track">"#)?;
            for (index, event) in events {
                let hint = Html(format!("{}: {}", event.title(), event.summary()));
                let (class, style) = (class(event), place(start(event), event.time.micros()));
                writeln!(
                    f,
                    r##"<a class="{class}" href="#e{index}" style="{style}" title="{hint}"></a>"##
                )?;
            }
            for Span { class, label, event, from, to, row } in spans {
                let (label, style) = (Html(label), place(from, to));
                write!(f, r##"<a href="#e{event}" class="span {class}" title="{label}" "##)?;
                writeln!(f, r#"style="{style};--row:{row}"><b>{label}</b></a>"#)?;
            }
            writeln!(f, "</div></div></div>")?;
        }
        writeln!(f, "</section>")
    }

    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "<table><thead><tr><th>Time<th>Kind<th>Result<th>Pod<th>What<tbody>")?;
        for (index, event) in self.events.iter().enumerate() {
            let pod = Html(event.pod.as_ref().map(ToString::to_string).unwrap_or_default());
            write!(
                f,
                r#"<tr id="e{index}" data-at="{}" data-event="{}"><td>{:.3}<td><i class="{}"></i>"#,
                event.time.micros(),
                Html(crate::inert_json(&serde_json::to_string(event).map_err(|_| fmt::Error)?)),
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
        let (title, digest) = (Html(&self.title), STANDARD.encode(Sha256::digest(SCRIPT)));
        let policy =
            format!("default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'");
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
        for (class, name) in KEY {
            write!(f, r#"<label><input type="checkbox" value="{class}" checked hidden>"#)?;
            write!(f, r#"<i class="{class}"></i>{name}</label> "#)?;
        }
        writeln!(f, "</p>{}", include_str!("controls.html"))?;
        self.lanes(f)?;
        self.table(f)?;
        writeln!(f, "<script>{SCRIPT}</script>")
    }
}
