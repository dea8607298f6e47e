//! The trace, and the commands that tell who did what: `trace`, `explain`, `bundle` and `replay`.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod bundles;
mod calls;
mod events;
mod explaining;
mod files;
mod fleet;
mod limits;
mod plugin;
mod support;
mod terminal;
mod timeline;
