//! Makes a peer's message safe to show: no secret, no control character, and a bounded length.

use std::{collections::HashSet, ops::Range, sync::Arc};

use mountwarden_core::{
    mask::{self, MASK, Syntax},
    steers_terminal,
};

use super::decode::Reading;

/// The most that is shown of a message.
const SHOWN_BYTES: usize = 1024;
/// What is shown comes from this much of the message. Masks can make that much short enough.
const SOURCE_BYTES: usize = 6 * 1024;
/// The search goes further, so that a secret is known even where the source ends inside it.
const SEARCHED_BYTES: usize = 8 * 1024;
/// This many bytes in a row of a secret are masked, wherever they are from and however they are
/// cut.
const FRAGMENT: usize = 12;
/// A shorter secret would match inside many words, so it has to stand alone.
const WORD: usize = 4;
/// How many encodings may be laid over each other.
const LAYERS: usize = 3;
/// Error strings of the system, which may be shown from a message that is otherwise withheld.
const CAUSES: [&str; 10] = [
    "target is busy",
    "device or resource busy",
    "directory not empty",
    "input/output error",
    "no such file or directory",
    "operation not permitted",
    "permission denied",
    "stale file handle",
    "timed out",
    "transport endpoint is not connected",
];

/// The secrets to look for.
#[derive(Default)]
pub(crate) struct Scrubber {
    secrets: Vec<Arc<str>>,
    /// The driver was also sent secrets that this run does not know.
    incomplete: bool,
}

impl Scrubber {
    pub(super) fn with(mut self, secrets: impl IntoIterator<Item = Arc<str>>) -> Self {
        self.secrets.extend(secrets);
        self
    }

    pub(super) fn incomplete(self, incomplete: bool) -> Self {
        Self { incomplete, ..self }
    }

    /// As [`Self::clean`], for a message that the driver wrote. It may be withheld.
    pub(crate) fn quote(&self, message: &str) -> String {
        if !self.incomplete || message.is_empty() {
            return self.clean(message);
        }
        let lower = message.to_ascii_lowercase();
        let cause = CAUSES.iter().find(|cause| lower.contains(**cause));
        format!(
            "{}[the driver's words are withheld, as they may quote a secret from before the \
             agent's restart: see its log]",
            cause.map_or(String::new(), |cause| format!("{cause} "))
        )
    }

    pub(crate) fn clean(&self, message: &str) -> String {
        let searched = &message[..message.floor_char_boundary(SEARCHED_BYTES)];
        let mut masked = vec![false; searched.len()];
        let mut mask = |range: Range<usize>| masked[range].fill(true);
        mask::secrets(searched.as_bytes(), Syntax::Message).into_iter().for_each(&mut mask);
        if !self.secrets.is_empty() {
            let secrets: Vec<_> =
                self.secrets.iter().map(|secret| fold(secret.as_bytes())).collect();
            let literal = Reading::literal(searched.as_bytes());
            Needles::new(&secrets).search(&literal, LAYERS, &mut mask);
        }
        render(message, &masked)
    }
}

/// A URL's query writes a space as a plus, so the search takes the two as one.
fn fold(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect()
}

/// Each short secret, and each fragment of a long one, by length.
struct Needles<'a>([HashSet<&'a [u8]>; FRAGMENT + 1]);

impl<'a> Needles<'a> {
    fn new(secrets: &'a [Vec<u8>]) -> Self {
        let mut needles = Self(Default::default());
        for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
            let length = secret.len().min(FRAGMENT);
            needles.0[length].extend(secret.windows(length));
        }
        needles
    }

    fn search(&self, reading: &Reading, layers: usize, mask: &mut impl FnMut(Range<usize>)) {
        self.find(reading, mask);
        let Some(layers) = layers.checked_sub(1) else { return };
        for unescaped in reading.unescaped() {
            self.search(&unescaped, layers, mask);
        }
        for unpacked in reading.unpacked() {
            // Most of these are noise, and unpacking noise again and again only costs time.
            self.search(&unpacked, layers.min(1), mask);
        }
    }

    fn find(&self, reading: &Reading, mask: &mut impl FnMut(Range<usize>)) {
        let bytes = fold(&reading.bytes);
        let is_gap = |at: Option<usize>| {
            let byte = at.and_then(|at| bytes.get(at));
            byte.is_none_or(|byte| byte.is_ascii_punctuation() || byte.is_ascii_whitespace())
        };
        for (length, needles) in self.0.iter().enumerate().filter(|(_, set)| !set.is_empty()) {
            for (at, window) in bytes.windows(length).enumerate() {
                let counts =
                    length >= WORD || is_gap(at.checked_sub(1)) && is_gap(Some(at + length));
                if counts && needles.contains(window) {
                    mask(reading.origin(at..at + length));
                }
            }
        }
    }
}

fn render(message: &str, masked: &[bool]) -> String {
    let (mut shown, mut masking) = (String::new(), false);
    for (at, c) in message.trim_end().char_indices() {
        if at >= SOURCE_BYTES || shown.len() >= SHOWN_BYTES {
            shown.push('…');
            break;
        }
        let hidden = masked[at..at + c.len_utf8()].contains(&true);
        match c {
            _ if hidden && masking => {}
            _ if hidden => shown.push_str(MASK),
            '\n' | '\r' | '\t' => shown.push(' '),
            _ if steers_terminal(c) => shown.extend(c.escape_unicode()),
            _ => shown.push(c),
        }
        masking = hidden;
    }
    shown
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;
    use proptest::prelude::*;

    use super::*;

    fn clean(secret: &str, message: &str) -> String {
        Scrubber::default().with([secret.into()]).clean(message)
    }

    fn each_byte(secret: &str, write: impl Fn(u8) -> String) -> String {
        secret.bytes().map(write).collect()
    }

    fn query(secret: &str) -> String {
        each_byte(secret, |byte| match byte {
            b' ' => "+".into(),
            _ if byte.is_ascii_alphanumeric() => char::from(byte).into(),
            _ => format!("%{byte:02X}"),
        })
    }

    fn json(text: &str) -> String {
        serde_json::to_string(text).unwrap()
    }

    fn spellings(secret: &str) -> Vec<String> {
        vec![
            secret.into(),
            json(secret),
            json(&json(secret)),
            format!("{secret:?}"),
            format!("{:?}", secret.as_bytes()),
            secret.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect(),
            secret.chars().map(|c| format!("\\U{:08x}", u32::from(c))).collect(),
            each_byte(secret, |byte| format!("\\x{byte:02x}")),
            each_byte(secret, |byte| format!("\\{byte:03o}")),
            each_byte(secret, |byte| format!("{byte} ")),
            each_byte(secret, |byte| format!("{byte:#x}, ")),
            hex::encode(secret),
            query(secret),
            query(&BASE64_STANDARD.encode(secret)),
            BASE64_STANDARD.encode(secret),
            BASE64_URL_SAFE_NO_PAD.encode(secret),
            BASE64_STANDARD.encode(json(secret)),
        ]
    }

    /// What still shows of a spelling. Masking may take the closing bracket along.
    fn left_of(secret: &str, spelling: &str) -> String {
        let shown = clean(secret, &format!("denied <{spelling}> today"));
        let inner = shown.strip_prefix("denied <").and_then(|rest| rest.strip_suffix(" today"));
        inner.unwrap_or(&shown).trim_end_matches('>').replace(MASK, "")
    }

    #[test]
    fn base64_that_reads_like_a_key_option_is_masked_whole() {
        let secret = "gg0😀Aé a a  A\téaAA  \u{7}Aa \n{ 😀\u{7}a0g";
        let spelling = BASE64_STANDARD.encode(secret);
        assert!(spelling.contains("Key") && spelling.ends_with("=="));
        assert_eq!(left_of(secret, &spelling), "=");
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn no_spelling_of_a_secret_survives(secret in "[g-z]{2}[ -~\n\t\u{7}é€😀]{4,40}[g-z]") {
            for spelling in spellings(&secret) {
                let left = left_of(&secret, &spelling);
                // Quotes, brackets and padding may stay.
                prop_assert!(left.len() <= 7, "{spelling} left {left}");
            }
        }

        #[test]
        fn any_message_comes_out_short_and_on_one_line(
            secret in "\\PC{1,20}",
            message in "(?s)(.|[\\\\%uUx{}0-9a-f=]){0,1500}",
        ) {
            let shown = clean(&secret, &message);
            prop_assert!(shown.len() <= SHOWN_BYTES + 16 && !shown.contains(char::is_control));
        }
    }

    #[test]
    fn a_secret_inside_other_base64_is_masked_at_each_alignment() {
        for user in ["a:", "ab:", "abc:"] {
            let header = BASE64_STANDARD.encode(format!("{user}correct horse"));
            let shown = clean("correct horse", &format!("Basic {header}"));
            assert!(shown.replace(MASK, "").len() <= "Basic ".len() + 7, "{shown}");
        }
    }

    #[test]
    fn no_cut_shows_the_start_of_a_secret() {
        let (secret, filler) = ("ZYXWVUTSRQPONMLK", "z".repeat(FRAGMENT));
        let scrubber = Scrubber::default().with([secret.into(), filler.into()]);
        for (pad, cut) in [(".", SHOWN_BYTES), ("z", SOURCE_BYTES), ("z", SEARCHED_BYTES)] {
            let shown = scrubber.clean(&format!("{}{secret}", pad.repeat(cut - 5)));
            assert!(!shown.contains('Z'), "{shown}");
        }
    }

    #[test]
    fn the_words_around_a_secret_stay() {
        let long = "0123456789abcdefghij".repeat(60);
        assert_eq!(clean(&long, &format!("{long} expired")), "*** expired");
        assert_eq!(clean(&long, &format!("{}... expired", &long[..20])), "***... expired");
        assert_eq!(clean("ou", "mount as 'ou' failed"), "mount as '***' failed");
    }

    #[test]
    fn credentials_that_were_never_sent_are_masked_by_their_look() {
        assert_eq!(
            Scrubber::default()
                .clean("-o vers=3,password=x1,ro\nBearer eyJhbG.eyJzdW.c2ln \x1b[2J"),
            "-o vers=3,password=***,ro Bearer *** \\u{1b}[2J"
        );
    }
}
