//! Reads a saved trace in constant memory, however long or damaged it is.

use std::io::{self, BufRead, Read};

use serde::Deserialize;

use crate::{Event, Timestamp, VERSION};

/// The longest line that is read. The agent writes none of half this length.
const LONGEST_LINE: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Why a trace can't be read any further. The caller adds the trace's name.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A later release wrote the line.
    #[error(
        "line {line} is in trace format version {version}, and this mountwarden reads up to \
         version {VERSION}: upgrade to a newer mountwarden"
    )]
    Newer {
        /// The line's number, from 1.
        line: u64,
        /// The version that it states.
        version: u64,
    },
    /// The file does not begin with an event.
    #[error("it is not a trace as `mountwarden trace -o json` writes one: {0}")]
    NotATrace(String),
    /// A line is past the limit.
    #[error("line {0} is longer than 16 MiB, so it is no event")]
    TooLong(u64),
}

/// The events of JSON Lines. A damaged line reads as a gap, and a cut last line as the end.
/// Nothing follows an error.
#[derive(Debug)]
pub struct Reader<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    /// The `seq` and time of the last event, by which a damaged line is placed.
    location: Option<(u64, Timestamp)>,
    cut: bool,
    failed: bool,
}

impl<R: BufRead> Reader<R> {
    /// Reads from the start of `input`.
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0, location: None, cut: false, failed: false }
    }

    /// Whether the trace has ended in the middle of a line.
    pub fn was_cut(&self) -> bool {
        self.cut
    }

    fn read(&mut self) -> Result<Option<Event>, ReadError> {
        let text = loop {
            self.line.clear();
            self.number += 1;
            match self.input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut self.line)? as u64 {
                0 => return Ok(None),
                LONGEST_LINE => return Err(ReadError::TooLong(self.number)),
                _ if self.text().is_empty() => {}
                _ => break self.text(),
            }
        };
        let parsed = serde_json::from_slice::<Event>(text);
        let version = parsed.as_ref().map_or_else(|_| stated_version(text), |e| e.version.into());
        let unfinished = !self.line.ends_with(b"\n");
        match (parsed, self.location) {
            _ if version > VERSION.into() => Err(ReadError::Newer { line: self.number, version }),
            (Ok(event), _) => {
                self.location = Some((event.seq, event.time));
                Ok(Some(event))
            }
            (Err(error), location)
                if unfinished && (location.is_some() || error.is_eof() && text[0] == b'{') =>
            {
                self.cut = true;
                Ok(None)
            }
            (Err(_), Some((seq, time))) => {
                let gap = Event::gap(None, format!("line {} is damaged", self.number));
                Ok(Some(Event { seq, time, ..gap }))
            }
            // The parser's own message can quote the line, which may be anything.
            (Err(_), None) => {
                Err(ReadError::NotATrace(format!("line {} is no event", self.number)))
            }
        }
    }

    fn text(&self) -> &[u8] {
        self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii()
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Event, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed {
            return None;
        }
        self.read().inspect_err(|_| self.failed = true).transpose()
    }
}

/// The version of a line that is no event of this one, or 0.
fn stated_version(line: &[u8]) -> u64 {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    serde_json::from_slice(line).map_or(0, |Versioned { version }| version)
}
