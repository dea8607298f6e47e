//! Reads a saved trace in constant memory, however long or damaged it is.

use std::io::{self, BufRead, Read};

use serde::Deserialize;

use crate::{Event, JsonSize, Timestamp, VERSION};

/// The longest line that is read. The agent writes none of half this length.
pub(crate) const LONGEST_LINE: u64 = 16 << 20;
/// The most values that a line may have. The agent writes none with half as many.
const MOST_VALUES: usize = 100_000;
/// How many lines may come before the first event, as a banner does or the end of a cut line.
const LEADING_LINES: u64 = 100;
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
    /// The file has no event near its start.
    #[error("it is not a trace as `mountwarden trace -o json` writes one: {0}")]
    NotATrace(String),
    /// A line is past the limit.
    #[error("line {0} is longer than 16 MiB, so it is no event")]
    TooLong(u64),
    /// A line holds more than the limit.
    #[error("line {0} has more than {MOST_VALUES} values, so it is no event")]
    TooFull(u64),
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
    /// The first event, while the gap before it is being returned.
    held: Option<Event>,
    cut: bool,
    failed: bool,
}

impl<R: BufRead> Reader<R> {
    /// Reads from the start of `input`.
    pub fn new(input: R) -> Self {
        Self {
            input,
            line: Vec::new(),
            number: 0,
            location: None,
            held: None,
            cut: false,
            failed: false,
        }
    }

    /// Whether the trace has ended in the middle of a line.
    pub fn was_cut(&self) -> bool {
        self.cut
    }

    /// Reads on past lines before the first event. They give one gap, which takes its time.
    fn read(&mut self) -> Result<Option<Event>, ReadError> {
        let mut refusal = None;
        loop {
            match (self.read_line(), refusal) {
                (Err(error @ ReadError::NotATrace(_)), first) if self.number < LEADING_LINES => {
                    refusal = first.or(Some(error));
                }
                (Ok(Some(event)), Some(_)) => {
                    let gap = Event::gap(
                        None,
                        format!("the lines before line {} are no events", self.number),
                    );
                    let (seq, time) = (event.seq.saturating_sub(1), event.time);
                    self.held = Some(event);
                    return Ok(Some(Event { seq, time, ..gap }));
                }
                (Ok(None) | Err(ReadError::NotATrace(_)), Some(first)) => return Err(first),
                (read, _) => return read,
            }
        }
    }

    fn read_line(&mut self) -> Result<Option<Event>, ReadError> {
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
        if text.len() > MOST_VALUES && JsonSize::of(text).values > MOST_VALUES {
            return Err(ReadError::TooFull(self.number));
        }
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
        self.held
            .take()
            .map(Ok)
            .or_else(|| self.read().inspect_err(|_| self.failed = true).transpose())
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
