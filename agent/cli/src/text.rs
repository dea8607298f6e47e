//! Keeps other people's text from acting on a terminal or a log.

use std::fmt::{self, Display, Write};

/// Displays its content with control and direction characters escaped.
pub(crate) struct Text<T>(pub(crate) T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_unicode().fmt(f),
            _ if c.is_control() => c.escape_default().fmt(f),
            _ => f.write_char(c),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Text;

    #[test]
    fn only_what_a_terminal_would_act_on_is_escaped() {
        let shown = Text("é \"x\"\n\u{1b}[2J\u{9b}\u{202e}").to_string();
        assert_eq!(shown, r#"é "x"\n\u{1b}[2J\u{9b}\u{202e}"#);
    }
}
