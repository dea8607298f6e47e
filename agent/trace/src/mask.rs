//! Masks passwords and keys in mount options, sources and messages.
//!
//! A secret is known by its place: the value of a key such as `password` or `secret`, what follows
//! `%` in a CIFS user name, and the credentials of a URL. In doubt, more is masked.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStringExt,
};

/// What stands in a secret's place.
pub const MASK: &str = "***";

/// A key with one of these in its name holds a secret.
const PARTS: [&str; 8] =
    ["pass", "pwd", "secret", "token", "key", "credential", "signature", "auth"];
/// So does a key with one of these as a whole word of its name.
const WORDS: [&str; 5] = ["sig", "sas", "pw", "psk", "cred"];
/// CIFS takes `user%password` for these.
const USERS: [&str; 2] = ["user", "username"];

/// Masks a list of options, which are divided by commas.
pub fn options(list: &str) -> String {
    String::from_utf8_lossy(&masked(list.as_bytes(), |byte| byte == b',')).into()
}

/// Masks a mount's source, or its options, keeping every other byte.
pub fn source(source: &OsStr) -> OsString {
    OsString::from_vec(masked(source.as_encoded_bytes(), |byte| byte == b','))
}

/// Masks a message that may quote options, sources or a command line.
pub fn text(message: &str) -> String {
    let ends = |byte: u8| byte == b',' || byte.is_ascii_whitespace();
    String::from_utf8_lossy(&masked(message.as_bytes(), ends)).into()
}

fn masked(text: &[u8], ends: fn(u8) -> bool) -> Vec<u8> {
    let words = text.split_inclusive(u8::is_ascii_whitespace);
    let text: Vec<u8> = match ends(b' ') {
        true => words.flat_map(without_credentials).collect(),
        false => without_credentials(text),
    };
    without_values(&text, ends)
}

/// Masks `scheme://this@host`, `//user:this@host` and `user:this@host`. People don't escape their
/// passwords, so one runs to the last `@`.
fn without_credentials(text: &[u8]) -> Vec<u8> {
    let find = |text: &[u8], wanted: &[u8]| text.windows(wanted.len()).position(|w| w == wanted);
    let Some(end) = text.iter().rposition(|&byte| byte == b'@') else { return text.into() };
    let authority = find(&text[..end], b"//").map(|at| at + 2);
    let user = authority.unwrap_or(0);
    let password = find(&text[user..end], b":").or_else(|| find(&text[user..end], b"%"));
    let is_name =
        |name: &[u8]| !name.contains(&b'/') && (authority.is_some() || !name.contains(&b'='));
    let start = match password.map(|at| user + at) {
        // An NFS export or a Lustre address can have both characters too.
        Some(at) if authority.is_none() && (text[at + 1] == b'/' || text[..at].contains(&b'@')) => {
            None
        }
        Some(at) if is_name(&text[user..at]) => Some(at + 1),
        // A lone name before the host may be a token.
        _ => {
            authority.filter(|_| find(&text[..end], b"://").is_some() && is_name(&text[user..end]))
        }
    };
    match start {
        Some(start) if start < end => [&text[..start], MASK.as_bytes(), &text[end..]].concat(),
        _ => text.into(),
    }
}

fn without_values(mut rest: &[u8], ends: fn(u8) -> bool) -> Vec<u8> {
    let mut kept = Vec::with_capacity(rest.len());
    while let Some(equals) = rest.iter().position(|&byte| byte == b'=') {
        let in_key = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        let key = rest[..equals].rsplit(|byte| !in_key(byte)).next().unwrap_or_default();
        let key = String::from_utf8_lossy(key).to_ascii_lowercase();
        kept.extend(&rest[..=equals]);
        rest = &rest[equals + 1..];
        if is_secret(&key) || USERS.contains(&key.as_str()) {
            let value;
            (value, rest) = rest.split_at(value_length(rest, ends));
            let percent = value.iter().position(|&byte| byte == b'%');
            let shown = if is_secret(&key) { 0 } else { percent.map_or(value.len(), |at| at + 1) };
            kept.extend(&value[..shown]);
            kept.extend(if shown < value.len() { MASK.as_bytes() } else { b"" });
        }
    }
    [&kept, rest].concat()
}

/// Whether a key of this name holds a secret.
fn is_secret(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    PARTS.iter().any(|part| key.contains(part))
        || key.split(['_', '-', '.', '/']).any(|word| WORDS.contains(&word))
}

/// A value may be quoted, and CIFS doubles a comma that belongs to it.
fn value_length(text: &[u8], ends: fn(u8) -> bool) -> usize {
    let mut at = match text {
        [quote @ (b'"' | b'\''), inner @ ..] => {
            inner.iter().position(|byte| byte == quote).map_or(text.len(), |close| close + 2)
        }
        _ => 0,
    };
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
    fn each_way_of_writing_a_secret_is_masked() {
        for (plain, masked) in [
            ("rw,username=bob,password=a,,b,vers=3", "rw,username=bob,password=***,vers=3"),
            ("user=bob%pw,pass=\"a,b\",ro", "user=bob%***,pass=***,ro"),
            ("name=admin,secret=AQB+/x==,mds=a", "name=admin,secret=***,mds=a"),
            ("//bob:p@ss@server/share", "//bob:***@server/share"),
            ("https://token@host/path?sig=abc", "https://***@host/path?sig=***"),
        ] {
            assert_eq!(options(plain), masked);
        }
        assert_eq!(text("mount -o PASSWD=x failed"), "mount -o PASSWD=*** failed");
    }

    #[test]
    fn ordinary_sources_and_options_stay_as_they_are() {
        for plain in
            ["/dev/sdb", "filer:/export/a@b", "bob@host:/home", "10.0.0.1@tcp:/fs", "rw,size=1m"]
        {
            assert_eq!(source(plain.as_ref()), plain);
        }
    }

    proptest::proptest! {
        #[test]
        fn no_text_breaks_it_or_shows_a_password(before in "[a-z:/@%=,\" é]{0,20}", after in "[a-z:/%=, ]{0,9}") {
            let whole = format!("{before} password=SECRET,{after}");
            proptest::prop_assert!(!text(&whole).contains("SECRET") && !options(&whole).contains("SECRET"));
        }
    }
}
