//! Undoes the encodings in which programs print bytes, keeping track of where each byte came from.
//!
//! A message is prose with encoded parts at unknown places, so no decoder here can fail: each one
//! decodes whatever looks like its encoding.

use std::ops::Range;

/// One reading of a message.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) bytes: Vec<u8>,
    /// For each byte, the part of the message that it stands for.
    origins: Vec<Range<usize>>,
}

/// What the start of some text decodes to, and how much of the text that takes.
type Token = Option<(Vec<u8>, usize)>;

impl Reading {
    pub(super) fn literal(message: &[u8]) -> Self {
        Self { bytes: message.into(), origins: (0..message.len()).map(|at| at..at + 1).collect() }
    }

    /// The part of the message that some of these bytes, at least one, stand for.
    pub(super) fn origin(&self, bytes: Range<usize>) -> Range<usize> {
        self.origins[bytes.start].start..self.origins[bytes.end - 1].end
    }

    /// Each way to take off one layer of escapes.
    pub(super) fn unescaped(&self) -> impl Iterator<Item = Self> {
        [backslash, percent]
            .into_iter()
            .map(|token| self.replace(token))
            .filter(|reading| reading.bytes != self.bytes)
    }

    /// Each way to read parts of it as binary data. Encoded data can start anywhere in a word.
    pub(super) fn unpacked(&self) -> impl Iterator<Item = Self> {
        let base64 = (0..4).map(|skip| self.unpack(base64_digit, 6, skip));
        let hex = (0..2).map(|skip| self.unpack(hex_digit, 4, skip));
        let lists = [10, 16].into_iter().map(|radix| self.numbers(radix));
        base64.chain(hex).chain(lists).filter(|reading| !reading.bytes.is_empty())
    }

    fn push(&mut self, byte: u8, origin: Range<usize>) {
        self.bytes.push(byte);
        self.origins.push(origin);
    }

    fn replace(&self, token: fn(&[u8]) -> Token) -> Self {
        let (mut out, mut at) = (Self::default(), 0);
        while at < self.bytes.len() {
            if let Some((bytes, taken)) = token(&self.bytes[at..]) {
                for byte in bytes {
                    out.push(byte, self.origin(at..at + taken));
                }
                at += taken;
            } else {
                out.push(self.bytes[at], self.origin(at..at + 1));
                at += 1;
            }
        }
        out
    }

    fn runs(&self, belongs: impl Fn(u8) -> bool) -> impl Iterator<Item = Range<usize>> {
        let mut next = 0;
        self.bytes.split(move |&byte| !belongs(byte)).filter_map(move |run| {
            let start = next;
            next += run.len() + 1;
            (!run.is_empty()).then_some(start..start + run.len())
        })
    }

    /// Reads each run of digits, less its first `skip`, as `width` bits to a digit.
    fn unpack(&self, digit: fn(u8) -> Option<u8>, width: u32, skip: usize) -> Self {
        let mut out = Self::default();
        for run in self.runs(|byte| digit(byte).is_some()).filter(|run| run.len() >= skip + 4) {
            let (mut bits, mut count) = (0u16, 0);
            for at in run.start + skip..run.end {
                bits = bits << width | u16::from(digit(self.bytes[at]).unwrap_or(0));
                count += width;
                if count >= 8 {
                    count -= 8;
                    out.push((bits >> count) as u8, self.origin(at - 1..at + 1));
                }
            }
            out.push(b'\n', self.origin(run.end - 1..run.end));
        }
        out
    }

    /// Reads lists such as `[104 105]`, `{0x68, 0x69}` and `68:69`.
    fn numbers(&self, radix: u32) -> Self {
        let mut out = Self::default();
        for run in self.runs(|byte| byte.is_ascii_alphanumeric()) {
            let word = &self.bytes[run.clone()];
            let value = number(word.strip_prefix(b"0x").unwrap_or(word), radix);
            out.push(value.and_then(|n| n.try_into().ok()).unwrap_or(b'\n'), self.origin(run));
        }
        out
    }
}

fn base64_digit(byte: u8) -> Option<u8> {
    match byte {
        b'A'..=b'Z' => Some(byte - b'A'),
        b'a'..=b'z' => Some(byte - b'a' + 26),
        b'0'..=b'9' => Some(byte - b'0' + 52),
        b'+' | b'-' => Some(62),
        b'/' | b'_' => Some(63),
        _ => None,
    }
}

fn hex_digit(byte: u8) -> Option<u8> {
    char::from(byte).to_digit(16).map(|digit| digit as u8)
}

fn number(digits: &[u8], radix: u32) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn percent(text: &[u8]) -> Token {
    let digits = text.strip_prefix(b"%")?.get(..2)?;
    Some((vec![number(digits, 16)?.try_into().ok()?], 3))
}

/// The escapes of JSON, Go, Rust, C and protobuf's text format.
fn backslash(text: &[u8]) -> Token {
    let byte = |value: u32, taken| Some((vec![value.try_into().ok()?], taken));
    let utf8 = |value: u32, taken| Some((char::from_u32(value)?.to_string().into(), taken));
    match text.strip_prefix(b"\\")? {
        [b'x', rest @ ..] => byte(number(rest.get(..2)?, 16)?, 4),
        [b'U', rest @ ..] => utf8(number(rest.get(..8)?, 16)?, 10),
        [b'u', b'{', rest @ ..] => {
            let digits = rest.iter().take(7).position(|&byte| byte == b'}')?;
            utf8(number(&rest[..digits], 16)?, digits + 4)
        }
        [b'u', rest @ ..] => match number(rest.get(..4)?, 16)? {
            high @ 0xd800..0xdc00 => {
                let low = number(rest.get(4..10)?.strip_prefix(b"\\u")?, 16)?;
                utf8(0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff), 12)
            }
            unit => utf8(unit, 6),
        },
        rest @ [b'0'..=b'3', b'0'..=b'7', b'0'..=b'7', ..] => byte(number(&rest[..3], 8)?, 4),
        [letter, ..] => {
            let control = b"0abtnvfr".iter().zip([0, 7, 8, 9, 10, 11, 12, 13]);
            let named = control.filter(|(name, _)| *name == letter).map(|(_, byte)| byte).next();
            Some((vec![named.unwrap_or(*letter)], 2))
        }
        [] => None,
    }
}
