//! Restarts, reboots and races, against the real binary: kubelet's five failures in every variant,
//! then reconstruction, drivers that misbehave, and files that must not be lost.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod late_claim;
mod rebooted;
mod second_unstage;
mod stuck_record;
mod unseen_bind;

mod bad_drivers;
mod keeping_data;
mod reconstruction;
mod support;
