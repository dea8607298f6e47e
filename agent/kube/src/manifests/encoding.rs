//! From a file's bytes to text that a YAML parser takes.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::fault::Fault;

const JOINED_MARK: &str = "\n\u{feff}";

/// UTF-8, or UTF-16 with a byte-order mark, as PowerShell writes it.
pub(super) fn decode(content: &[u8]) -> Result<Cow<'_, str>, Fault> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
        let text = text.ok().filter(|_| odd.is_empty());
        text.map(Cow::Owned).ok_or_else(|| Fault::of_file("it is not valid UTF-16"))
    };
    let at = |before: &[u8]| 1 + before.iter().filter(|byte| **byte == b'\n').count();
    let text = match content {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest)
            .map_err(|error| Fault::new(at(&rest[..error.valid_up_to()]), "it is not UTF-8"))?
            .into(),
    };
    // A crash can leave a file's tail as zeros, which must not pass for its end.
    match text.find('\0') {
        Some(index) => Err(Fault::new(at(&text.as_bytes()[..index]), "it has a NUL character")),
        // Files that were joined bring their marks along.
        None if text.contains(JOINED_MARK) => Ok(text.replace(JOINED_MARK, "\n").into()),
        None => Ok(text),
    }
}

/// Smooths over where JSON is not YAML: kubectl takes objects back to back, and prints strings
/// with characters that YAML wants escaped. Other text is passed on whole.
pub(super) fn split_json(mut text: &str) -> impl Iterator<Item = Cow<'_, str>> {
    std::iter::from_fn(move || {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        let is_object = |text: &str| text.trim_start().starts_with('{');
        if is_object(text) && matches!(values.next(), Some(Ok(_))) {
            let (first, rest) = text.split_at(values.byte_offset());
            if is_object(rest) || rest.trim().is_empty() {
                text = rest.trim_start_matches([' ', '\t']);
                return Some(escape_unprintable(first));
            }
        }
        Some(Cow::Borrowed(std::mem::take(&mut text))).filter(|rest| !rest.trim().is_empty())
    })
}

/// In valid JSON these characters can only be inside strings.
fn escape_unprintable(json: &str) -> Cow<'_, str> {
    let unprintable = |c| matches!(c, '\u{7f}'..='\u{9f}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    if !json.contains(unprintable) {
        return json.into();
    }
    let escape = |mut text: String, c| {
        match unprintable(c) {
            true => text.push_str(&format!("\\u{:04x}", u32::from(c))),
            false => text.push(c),
        }
        text
    };
    json.chars().fold(String::new(), escape).into()
}
