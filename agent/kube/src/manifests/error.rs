//! What is wrong with a file, and where. An error never quotes a value, which could be a secret.

use std::fmt;

use serde::de::{Expected, Unexpected};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ParseError {
    /// From 1, or 0 for the file as a whole.
    line: usize,
    /// The path to the field, such as `spec.volumes[0].name`.
    field: String,
    message: String,
}

impl ParseError {
    pub(super) fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, field: String::new(), message: message.into() }
    }

    pub(super) fn of_file(message: impl Into<String>) -> Self {
        Self::new(0, message)
    }

    pub(super) fn or_at(self, line: usize) -> Self {
        Self { line: if self.line == 0 { line } else { self.line }, ..self }
    }

    pub(super) fn in_key(self, key: &str) -> Self {
        // A misplaced colon turns `password: secret` into one long key.
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
        self.inside(if key.len() <= 128 && key.chars().all(plain) { key } else { "<key>" })
    }

    pub(super) fn in_item(self, index: usize) -> Self {
        self.inside(&format!("[{index}]"))
    }

    pub(super) fn inside(self, outer: &str) -> Self {
        let dot = if self.field.is_empty() || self.field.starts_with('[') { "" } else { "." };
        Self { field: format!("{outer}{dot}{}", self.field), ..self }
    }
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line > 0 {
            write!(f, "line {}: ", self.line)?;
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ParseError {}

impl serde::de::Error for ParseError {
    /// Only base64 and timestamps fail this way, and their messages quote the input.
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self::of_file("the value is malformed")
    }

    fn invalid_type(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::of_file(format!("expected {expected}"))
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::of_file(format!("expected {expected}"))
    }
}
