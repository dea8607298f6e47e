//! The one rule for which characters of other people's text are escaped before it is shown.

/// Whether a character moves the cursor, starts a command, or reorders the text around it.
pub fn steers_terminal(c: char) -> bool {
    let marks = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    c.is_control() || marks || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
