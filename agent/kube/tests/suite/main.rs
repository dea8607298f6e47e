//! The crate's claims, against real folders and a real API server.

#![allow(clippy::unwrap_used, reason = "a helper's panic is its test's failure")]

mod folder;
mod harness;
mod migration;
mod outages;
mod parsing;
mod pods;
mod resolution;
mod writes;
