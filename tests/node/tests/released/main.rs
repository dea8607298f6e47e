//! Holds this build to what has been released: names that scripts use, and files on people's nodes.
//!
//! `tests/node/samples/released` has a list for each kind of name, and files that the released
//! binary wrote. New names may be added, and none may go. `docs/testing.md` says how a release
//! records both.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod chart;
mod flags;
mod grpc;
mod http;
mod json;
mod mounts_crate;
mod record;
mod stored;
mod support;
