//! JSON that is safe to print: all that a terminal would act on is written as `\uXXXX`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Serializer, ser::Formatter};

use crate::{Event, text::is_active};

impl Event {
    /// Writes it as one line of JSON, with the line's end.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        write(&mut out, self)?;
        out.write_all(b"\n")
    }
}

pub(crate) fn write(out: impl Write, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(out, Inert))?)
}

/// serde_json itself escapes only the characters below a space.
struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let mut written = 0;
        for (at, c) in text.char_indices().filter(|&(_, c)| is_active(c)) {
            write!(out, "{}\\u{:04x}", &text[written..at], u32::from(c))?;
            written = at + c.len_utf8();
        }
        out.write_all(&text.as_bytes()[written..])
    }
}
