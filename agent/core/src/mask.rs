//! Masks passwords and keys in text that the agent did not write.
//!
//! This is the only definition of what a secret looks like. Call it where the text enters the
//! agent, and before the text is cut short, so that no log, Event, file or reply has to do so
//! again.
//!
//! A secret is known by its place: the value of a key such as `password` or `secret`, what follows
//! `%` in a CIFS user name, the credentials of a URL, and a JSON web token. In doubt, more is
//! masked.

use std::{
    ffi::{OsStr, OsString},
    ops::Range,
};

/// What stands in a secret's place.
pub const MASK: &str = "***";

/// A key with one of these in its name holds a secret.
const PARTS: [&str; 8] = ["pass", "pwd", "secret", "token", "key", "cred", "signature", "auth"];
/// So does a key with one of these as a whole word of its name.
const WORDS: [&str; 4] = ["sig", "sas", "pw", "psk"];
/// A key that ends in one of these only says where a secret is or of which kind, and an error about
/// the secret has to tell that.
const REFERENCES: [&str; 8] = ["name", "namespace", "path", "file", "dir", "ref", "type", "method"];
/// CIFS takes `user%password` for a key that ends in one of these.
const USERS: [&str; 3] = ["user", "username", "-u"];
/// The most of a message that is kept. At worst, the search takes time by the square of this.
const MESSAGE_BYTES: usize = 8 * 1024;

/// What ends a value that is not quoted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// A mount's source or options, where only a comma does.
    Options,
    /// A message, where white space does too.
    Message,
}

/// Masks a list of options, which are divided by commas.
pub fn options(list: &str) -> String {
    String::from_utf8_lossy(&masked(list.as_bytes(), Syntax::Options)).into()
}

/// Masks a single option, as `fsconfig` takes it. A comma does not end its value.
pub fn option(option: &str) -> String {
    match secrets(option.as_bytes(), Syntax::Options).first() {
        Some(secret) => format!("{}{MASK}", &option[..secret.start]),
        None => option.into(),
    }
}

/// Masks a mount's source, keeping every other byte.
pub fn source(source: &OsStr) -> OsString {
    crate::path_bytes::os_string(masked(source.as_encoded_bytes(), Syntax::Options))
}

/// Masks a message that may quote options, sources or a command line. A very long one is cut short
/// between two words, since a cut inside a word could hide what marks a secret as one.
pub fn text(message: &str) -> String {
    let (kept, cut) = match message.as_bytes().get(..=MESSAGE_BYTES) {
        None => (message.as_bytes(), ""),
        Some(start) => {
            (&start[..start.iter().rposition(u8::is_ascii_whitespace).unwrap_or(0)], "…")
        }
    };
    String::from_utf8_lossy(&masked(kept, Syntax::Message)).into_owned() + cut
}

/// Whether an option or an attribute of this name holds a secret.
pub fn is_secret_key(key: &str) -> bool {
    let key = key.trim().to_ascii_lowercase();
    let named = PARTS.iter().any(|part| key.contains(part))
        || key.split(['_', '-', '.', '/']).any(|word| WORDS.contains(&word));
    named && !REFERENCES.iter().any(|word| key.ends_with(word))
}

/// Where the secrets lie in `text`, in order and apart from each other. Each begins and ends next
/// to an ASCII character or an end of the text.
pub fn secrets(text: &[u8], syntax: Syntax) -> Vec<Range<usize>> {
    let mut found = values(text, syntax);
    let mut start = 0;
    for word in text.split(|byte| syntax == Syntax::Message && byte.is_ascii_whitespace()) {
        let inside = credentials(word).into_iter().chain(web_tokens(word));
        found.extend(inside.map(|range| start + range.start..start + range.end));
        start += word.len() + 1;
    }
    found.retain(|range| !range.is_empty());
    found.sort_by_key(|range| range.start);
    found.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    found
}

fn masked(text: &[u8], syntax: Syntax) -> Vec<u8> {
    let (mut shown, mut done) = (Vec::with_capacity(text.len()), 0);
    for secret in secrets(text, syntax) {
        shown.extend(&text[done..secret.start]);
        shown.extend(MASK.as_bytes());
        done = secret.end;
    }
    shown.extend(&text[done..]);
    shown
}

/// Finds `scheme://this@host`, `//user:this@host` and `user:this@host`. People don't escape their
/// passwords, so one runs to the last `@`.
fn credentials(word: &[u8]) -> Vec<Range<usize>> {
    let Some(end) = word.iter().rposition(|&byte| byte == b'@') else { return Vec::new() };
    let mut found = Vec::from_iter(bare_password(&word[..end]).map(|start| start..end));
    for user in (2..=end).filter(|&at| word[..at].ends_with(b"//")) {
        let authority = word[user..=end].split(|&byte| byte == b'/').next().unwrap_or_default();
        if let Some(at) = authority.iter().position(|byte| b":%".contains(byte)) {
            found.push(user + at + 1..end);
        } else if word[..user].ends_with(b"://") {
            // A lone name before the host may be a token.
            found
                .extend(authority.iter().rposition(|&byte| byte == b'@').map(|at| user..user + at));
        }
    }
    found
}

/// Where the password begins in a `user:password` that has no `//` before it.
fn bare_password(before_host: &[u8]) -> Option<usize> {
    let at = before_host.iter().position(|byte| b":%".contains(byte))?;
    let (before, password) = (&before_host[..at], &before_host[at + 1..]);
    let user = before.rsplit(|&byte| byte == b'=').next()?;
    // An NFS export and a Lustre address have a colon and an `@` too, and so can two options.
    let is_address = password.starts_with(b"/") || user.iter().any(|byte| b"/@".contains(byte));
    let spans_options = before.contains(&b'=') && password.contains(&b'=');
    (!is_address && !spans_options).then_some(at + 1)
}

/// A JSON web token's header and payload each begin with `{"` in base64.
fn web_tokens(word: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let find = |text: &[u8], part: &[u8]| text.windows(part.len()).position(|it| it == part);
    let mut next = 0;
    word.split(|byte| !in_key(byte)).filter_map(move |run| {
        let start = next;
        next += run.len() + 1;
        let header = find(run, b"eyJ")?;
        find(&run[header..], b".eyJ").map(|_| start + header..start + run.len())
    })
}

/// Finds the values of secret keys, and the password in `user=name%password`. The search goes on
/// inside each value, since a stray quote makes one seem to hold the next key.
fn values(text: &[u8], syntax: Syntax) -> Vec<Range<usize>> {
    let (mut found, mut at) = (Vec::new(), 0);
    while let Some(skipped) = text[at..].iter().position(in_key) {
        let start = at + skipped;
        at = start + text[start..].iter().take_while(|byte| in_key(byte)).count();
        let key = String::from_utf8_lossy(&text[start..at]).to_ascii_lowercase();
        let Some(gap) = separator(&key, &text[at..], syntax) else { continue };
        let is_secret = is_secret_key(&key);
        if is_secret || USERS.iter().any(|user| key.ends_with(user)) {
            let value = at + gap;
            let end = value + value_length(&text[value..], syntax);
            let password = || text[value..end].iter().position(|&byte| byte == b'%');
            let shown = if is_secret { Some(0) } else { password().map(|percent| percent + 1) };
            found.extend(shown.map(|shown| value + shown..end));
        }
    }
    found
}

/// The length of what joins a key to its value, in `key=value`, `"key": "value"` or `--key value`.
fn separator(key: &str, rest: &[u8], syntax: Syntax) -> Option<usize> {
    let is_flag = syntax == Syntax::Message && key.starts_with("--");
    match rest {
        [b'=', ..] => Some(1),
        [b'"', b':', b'"', ..] => Some(2),
        [b'"', b':', b' ', b'"', ..] | [b'\\', b'"', b':', b'\\', b'"', ..] => Some(3),
        // Go prints a map as `map[password:this]`, and YAML as `password: this`. A sentence that
        // ends in "token" or "key" is followed by its cause, which is no secret.
        [b':', b' ', ..] if syntax == Syntax::Message && is_password(key) => Some(2),
        [b':', next, ..] if syntax == Syntax::Message && !b" /".contains(next) => Some(1),
        [b' ', ..] if key == "-u" => Some(1),
        [b' ', next, ..] if is_flag && *next != b'-' => Some(1),
        _ => None,
    }
}

fn is_password(key: &str) -> bool {
    ["password", "passwd", "passphrase"].iter().any(|word| key.ends_with(word))
}

fn in_key(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(byte)
}

/// A value may be quoted, and CIFS doubles a comma that belongs to it.
fn value_length(text: &[u8], syntax: Syntax) -> usize {
    let ends = |byte: u8| byte == b',' || syntax == Syntax::Message && byte.is_ascii_whitespace();
    let quote = [&b"\""[..], b"'", b"\\\""].into_iter().find(|quote| text.starts_with(quote));
    let mut at = quote.map_or(0, |quote| {
        let closes = |&end: &usize| {
            text[..end].strip_suffix(quote).is_some_and(|inside| !inside.ends_with(b"\\"))
        };
        (2 * quote.len()..text.len()).find(closes).unwrap_or(text.len())
    });
    loop {
        match text[at..] {
            [b',', b',', ..] => at += 2,
            [byte, ..] if !ends(byte) => at += 1,
            _ => return at,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_after_a_colon_or_a_short_flag_is_masked_and_a_cause_is_not() {
        for (plain, masked) in [
            ("map[password:hunter2 user:bob]", "map[password:*** user:bob]"),
            ("password: hunter2", "password: ***"),
            ("secretKey:\"a b\" left", "secretKey:*** left"),
            ("smbclient -U bob%hunter2 //server", "smbclient -U bob%*** //server"),
            ("can't fetch the token: timed out", "can't fetch the token: timed out"),
        ] {
            assert_eq!(text(plain), masked);
        }
    }

    #[test]
    fn each_way_of_writing_a_secret_is_masked() {
        for (plain, masked) in [
            ("rw,username=bob,password=a,,b,vers=3", "rw,username=bob,password=***,vers=3"),
            ("user=bob%pw,pass=\"a,b\",ro", "user=bob%***,pass=***,ro"),
            ("name=admin,secret=AQB+/x==,mds=a", "name=admin,secret=***,mds=a"),
            ("//bob:p@ss@server/share", "//bob:***@server/share"),
            ("//bob%p:ss@server/share", "//bob%***@server/share"),
            ("url=https://a/b,unc=//bob:pw@server", "url=https://a/b,unc=//bob:***@server"),
            ("source=bob:pw@server", "source=bob:***@server"),
            ("https://token@host/path?sig=abc", "https://***@host/path?sig=***"),
        ] {
            assert_eq!(options(plain), masked);
            assert_eq!(text(&format!("mount {plain} failed")), format!("mount {masked} failed"));
            assert_eq!(options(masked), masked);
        }
    }

    #[test]
    fn a_message_may_quote_a_command_line_json_or_a_token() {
        for (plain, masked) in [
            ("mount -o PASSWD=x failed", "mount -o PASSWD=*** failed"),
            ("rclone --password x --user=bob%y -v", "rclone --password *** --user=bob%*** -v"),
            (r#"{"accountKey": "a \" b", "size": "1"}"#, r#"{"accountKey": ***, "size": "1"}"#),
            (r#"args "pass=\"a b\" ro""#, r#"args "pass=*** ro""#),
            ("Bearer eyJhbG.eyJzdW.c2ln expired", "Bearer *** expired"),
        ] {
            assert_eq!(text(plain), masked);
        }
    }

    #[test]
    fn ordinary_sources_options_and_messages_stay_as_they_are() {
        for plain in [
            "/dev/sdb",
            "filer:/export/a@b",
            "bob@host:/home",
            "10.0.0.1@tcp:10.0.0.2@tcp:/fs",
            "rw,size=1m,secretfile=/etc/ceph/key,authType=kerberos",
            "context=system_u:object_r:nfs_t,user=bob@corp",
            "can't read the secret \"db-key\": not found",
        ] {
            assert_eq!(source(plain.as_ref()), plain);
            assert_eq!(text(plain), plain);
        }
    }

    #[test]
    fn no_cut_of_a_long_message_shows_the_start_of_a_password() {
        let words = "a ".repeat(MESSAGE_BYTES / 2 - 5);
        assert_eq!(text(&format!("{words}//bob:SECRET@host")), format!("{}…", words.trim_end()));
    }

    proptest::proptest! {
        #[test]
        fn no_text_breaks_it_or_shows_a_password(
            before in "([a-z:/@%=,\"' \\\\é-]|user=|key=){0,20}",
            secret in "password=SECRET|username=bob%SECRET|//bob:SECRET@host",
            after in "[a-z:/%=, ]{0,9}",
        ) {
            let whole = format!("{before} {secret},{after}");
            proptest::prop_assert!(!text(&whole).contains("SECRET"), "{whole}");
            proptest::prop_assert!(!options(&whole).contains("SECRET"), "{whole}");
        }
    }
}
