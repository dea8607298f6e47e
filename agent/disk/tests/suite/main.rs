//! The disk crate against real mounts, loop devices and cgroups.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod block;
mod cgroups;
mod layout;
mod mount_points;
mod node;
mod notes;
mod ownership;
mod parsers;
mod records;
mod removal;
mod root_lock;
