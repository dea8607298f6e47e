//! The disk crate against real mounts, loop devices and cgroups.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod block;
mod census;
mod claim;
mod layout;
mod node;
mod notes;
mod ownership;
mod parsers;
mod records;
mod removal;
mod survey;
