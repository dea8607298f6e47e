//! Makes other people's text safe to repeat in a message.

/// `text` in quotes, escaped and cut short.
pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", one_line(text, 253))
}

/// At most `limit` characters of `text`, with control characters escaped.
pub(crate) fn one_line(text: &str, limit: usize) -> String {
    let mut line = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == limit => return line + "…",
            _ if c.is_control() => line.extend(c.escape_default()),
            _ => line.push(c),
        }
    }
    line
}
