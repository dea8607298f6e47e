//! Makes other people's text safe to repeat in a message.

use mountwarden_core::steers_terminal;

/// `text` in quotes, escaped and cut short.
pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", one_line(text, 253))
}

/// At most `limit` characters of `text`, with control and direction characters escaped.
pub(crate) fn one_line(text: &str, limit: usize) -> String {
    let mut line = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == limit => return line + "…",
            _ if steers_terminal(c) => line.extend(c.escape_default()),
            _ => line.push(c),
        }
    }
    line
}
