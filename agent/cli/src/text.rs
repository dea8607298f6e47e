//! Keeps other people's text from acting on a terminal or a log.

pub(crate) use mountwarden_trace::{Escaped as Text, inert_json};
