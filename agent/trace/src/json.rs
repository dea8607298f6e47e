//! JSON that is safe to print: all that a terminal would act on is written as `\uXXXX`.

use std::io::{self, Write};

use mountwarden_core::steers_terminal;

use crate::Event;

/// JSON itself escapes every control character below this one.
const DELETE: u8 = 0x7f;

impl Event {
    /// Writes the event as one line of JSON, with a newline.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        let mut line = Vec::with_capacity(1024);
        serde_json::to_writer(&mut line, self)?;
        if !line.is_ascii() || line.contains(&DELETE) {
            line = inert_json(&String::from_utf8_lossy(&line)).into();
        }
        line.push(b'\n');
        out.write_all(&line)
    }
}

/// The same JSON, with an escape for each character that JSON allows and a terminal would act on.
pub fn inert_json(json: &str) -> String {
    let escape = |c: char| match c > ' ' && steers_terminal(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.into(),
    };
    if json.contains(|c| c > ' ' && steers_terminal(c)) {
        json.chars().map(escape).collect()
    } else {
        json.into()
    }
}

/// How much a JSON text holds. Two bytes can stand for an object of hundreds, so a limit on its
/// length alone does not bound the memory that parsing takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JsonSize {
    /// Its objects.
    pub objects: usize,
    /// The members of its objects and arrays. An empty one counts as having one.
    pub values: usize,
}

impl JsonSize {
    /// Counts in one pass, without parsing.
    pub fn of(json: &[u8]) -> Self {
        let (mut size, mut is_quoted, mut bytes) = (Self::default(), false, json.iter());
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => is_quoted = !is_quoted,
                b'\\' => _ = bytes.next(),
                b'{' | b'[' | b',' if !is_quoted => {
                    size.objects += usize::from(*byte == b'{');
                    size.values += 1;
                }
                _ => {}
            }
        }
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Escaped;

    #[test]
    fn what_a_string_holds_is_not_counted() {
        let json = br#"{"a":"{[,\",\\","b":[{},1]}"#;
        assert_eq!(JsonSize::of(json), JsonSize { objects: 2, values: 5 });
    }

    #[test]
    fn inert_json_has_the_same_value() {
        let value = serde_json::json!({"path": "é\\\u{9b}\u{7f}\u{202e}\n"});
        let inert = inert_json(&format!("{value:#}"));
        assert!(inert.contains(r"é\\\u009b\u007f\u202e\n"), "{inert}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&inert).unwrap(), value);
    }

    #[test]
    fn only_what_a_terminal_would_act_on_is_escaped_in_text() {
        let shown = Escaped("é \"x\"\n\u{1b}[2J\u{9b}\u{202e}").to_string();
        assert_eq!(shown, r#"é "x"\n\u{1b}[2J\u{9b}\u{202e}"#);
    }
}
