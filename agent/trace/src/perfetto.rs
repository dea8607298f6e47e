//! Writes the Trace Event Format, which Perfetto opens, with a track for each volume.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io::{self, Write},
};

use serde_json::{Value, json};

use crate::{Escaped, Event, Kind, inert_json};

/// How many volumes get a track. Later ones share one, so that memory stays bounded.
const TRACKS: usize = 10_000;

/// One file that is being written.
#[derive(Debug, Default)]
pub struct Perfetto {
    /// By the hash of each one's key, which can be as long as a line.
    tracks: BTreeMap<u64, usize>,
    hasher: RandomState,
    begun: bool,
}

impl Perfetto {
    /// Adds an event.
    pub fn write(&mut self, event: &Event, out: &mut impl Write) -> io::Result<()> {
        let (key, mut name) = event.lane();
        let mut key = self.hasher.hash_one(key);
        if self.tracks.len() >= TRACKS && !self.tracks.contains_key(&key) {
            (key, name) = (0, "other volumes".into());
        }
        let next = self.tracks.len() + 1;
        let tid = *self.tracks.entry(key).or_insert(next);
        if tid == next {
            let args = json!({"name": Escaped(name).to_string()});
            self.entry(
                out,
                &json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": args}),
            )?;
        }
        let (name, end) = (Escaped(event.title()).to_string(), event.time.micros());
        let mut entry =
            json!({"name": name, "cat": event.kind, "pid": 1, "tid": tid, "args": event});
        // Slices of one track must nest. A volume's CSI calls never overlap, and other calls may.
        (entry["ph"], entry["ts"]) = match event.duration_micros.filter(|_| event.kind == Kind::Csi)
        {
            Some(span) => {
                entry["dur"] = span.into();
                ("X".into(), end.saturating_sub(span).into())
            }
            None => {
                entry["s"] = "t".into();
                ("i".into(), end.into())
            }
        };
        self.entry(out, &entry)
    }

    /// Ends the file.
    pub fn finish(mut self, out: &mut impl Write) -> io::Result<()> {
        let args = json!({"name": "mountwarden"});
        self.entry(out, &json!({"ph": "M", "name": "process_name", "pid": 1, "args": args}))?;
        writeln!(out, "\n]}}")
    }

    fn entry(&mut self, out: &mut impl Write, entry: &Value) -> io::Result<()> {
        let before =
            if std::mem::replace(&mut self.begun, true) { "," } else { r#"{"traceEvents":["# };
        write!(out, "{before}\n{}", inert_json(&entry.to_string()))
    }
}
