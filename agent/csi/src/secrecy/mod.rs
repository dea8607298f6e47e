//! Keeps what a driver was told in confidence out of what it says back.
//!
//! [`mountwarden_core::mask`] says what looks like a secret. This module adds the very values that
//! were sent, which it finds wherever they stand and however they are encoded.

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
