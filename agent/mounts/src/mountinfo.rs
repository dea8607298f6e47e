//! The parser of `/proc/<pid>/mountinfo`.
//!
//! It works on bytes, since paths need not be UTF-8. Fields are parted by exactly one space,
//! so an empty source is an empty field. The last field runs to the end of the line, because
//! some filesystems leave spaces in their options unescaped.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::str::FromStr;

use crate::{Mount, Propagation};

/// A line that is not mountinfo.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} has no valid {field}")]
#[non_exhaustive]
pub struct ParseError {
    /// The line's number, from 1.
    pub line: usize,
    /// The field that is missing or malformed.
    pub field: &'static str,
}

/// Parses a whole table, keeping its order.
///
/// A table that changed while it was read may hold an id twice; the later line is the newer.
///
/// # Errors
///
/// Names the first line and field that can't be understood. No line is ever skipped, since a
/// mount that is left out would pass for unmounted.
pub fn parse(text: &[u8]) -> Result<Vec<Mount>, ParseError> {
    (1..)
        .zip(text.split(|&byte| byte == b'\n'))
        .filter(|(_, text)| !text.is_empty())
        .map(|(line, text)| parse_line(text).map_err(|field| ParseError { line, field }))
        .collect()
}

fn parse_line(line: &[u8]) -> Result<Mount, &'static str> {
    let mut fields = Fields(Some(line));
    Ok(Mount {
        id: fields.next().and_then(number).ok_or("mount id")?,
        parent_id: fields.next().and_then(number).ok_or("parent id")?,
        device: fields.next().and_then(device).ok_or("device number")?,
        root: fields.next().map(unescape).ok_or("root")?.into(),
        target: fields.next().map(unescape).ok_or("mount point")?.into(),
        options: fields.next().and_then(|text| str::from_utf8(text).ok()).ok_or("options")?.into(),
        propagation: propagation(&mut fields)?,
        fstype: fields.next().map(unescape).ok_or("filesystem type")?,
        source: fields.next().map(unescape).ok_or("source")?,
        super_options: fields.0.map(unescape).ok_or("filesystem options")?,
    })
}

/// What is left of a line.
struct Fields<'a>(Option<&'a [u8]>);

impl<'a> Iterator for Fields<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let rest = self.0.take()?;
        let Some((field, rest)) = split_once(rest, b' ') else { return Some(rest) };
        self.0 = Some(rest);
        Some(field)
    }
}

/// Takes the optional fields and the `-` that ends them. Unknown ones are passed over.
fn propagation(fields: &mut Fields<'_>) -> Result<Propagation, &'static str> {
    let mut found = Propagation::default();
    for field in fields {
        match split_once(field, b':').unwrap_or((field, b"")) {
            (b"-", _) => return Ok(found),
            (b"shared", group) => found.shared = Some(number(group).ok_or("peer group")?),
            (b"master", group) => found.master = Some(number(group).ok_or("master group")?),
            (b"unbindable", _) => found.unbindable = true,
            _ => {}
        }
    }
    Err("separator")
}

fn device(text: &[u8]) -> Option<(u32, u32)> {
    let (major, minor) = split_once(text, b':')?;
    Some((number(major)?, number(minor)?))
}

fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

/// Undoes the kernel's `\ooo` escapes. Any other backslash stands for itself.
pub(crate) fn unescape(mut text: &[u8]) -> OsString {
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        let byte;
        (byte, text) = match text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                (((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes),
        };
        bytes.push(byte);
    }
}
