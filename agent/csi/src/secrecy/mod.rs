//! Keeps what a driver was told in confidence out of what it says back.

mod decode;
mod ledger;
mod memory;
mod scrub;

pub(crate) use ledger::Ledger;
pub(crate) use memory::Memory;
pub(crate) use scrub::Scrubber;

/// Cleans a message of one secret, for fuzzing.
pub fn scrub_message(secret: &str, message: &str) -> String {
    Scrubber::default().with([secret.into()]).clean(message)
}

/// Whether an option or attribute of this name is likely to hold a credential.
fn is_sensitive(key: &str) -> bool {
    const CREDENTIALS: [&str; 7] = ["pass", "pwd", "secret", "token", "key", "cred", "signature"];
    // These say where a credential is, which is what an error about it has to tell.
    const REFERENCES: [&str; 6] = ["name", "namespace", "path", "file", "dir", "ref"];
    let key = key.trim().to_ascii_lowercase();
    let credential = CREDENTIALS.iter().any(|word| key.contains(word))
        || ["auth", "sas", "sig", "pw"].contains(&key.as_str());
    credential && !REFERENCES.iter().any(|word| key.ends_with(word))
}
