//! Masks the secrets that were sent to a driver in the driver's error messages.
//!
//! [`mountwarden_core::mask`] says what looks like a secret. This module also masks the values that
//! were sent, wherever they stand and however they are encoded.

mod decode;
mod ledger;
mod scrub;
mod sent_secrets;

pub(crate) use ledger::Ledger;
pub(crate) use scrub::Scrubber;
pub(crate) use sent_secrets::SentSecrets;

/// Cleans a message of one secret, for fuzzing.
pub fn scrub_message(secret: &str, message: &str) -> String {
    Scrubber::default().with([secret.into()]).clean(message)
}
