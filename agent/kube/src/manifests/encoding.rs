//! From a file's bytes to text that a YAML parser takes.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::error::ParseError;

/// UTF-8, or UTF-16 with a byte-order mark, as PowerShell writes it.
pub(super) fn decode(content: &[u8]) -> Result<String, ParseError> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(content);
    let line_of = |c| text.split_once(c).map(|(before, _)| 1 + before.matches('\n').count());
    if malformed {
        let line = line_of(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        return Err(ParseError::new(line, format!("it is not {}", encoding.name())));
    }
    // A crash can leave a file's tail as zeros, which must not pass for its end.
    if let Some(line) = line_of('\0') {
        return Err(ParseError::new(line, "it has a NUL character"));
    }
    // Files that were concatenated bring their byte-order marks along.
    Ok(text.replace("\n\u{feff}", "\n"))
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
