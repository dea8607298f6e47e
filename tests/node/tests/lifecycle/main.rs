//! The agent's main job, and its command line, as a user meets them.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod commands;
mod drivers;
mod events;
mod exec;
mod folder;
mod manifests;
mod manual;
mod observing;
mod privileges;
mod provisioning;
mod restarts;
mod roots;
mod sharing;
mod workloads;
