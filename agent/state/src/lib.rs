//! The state directory: the one writer of its files, and the formats of those that carry history.

#![forbid(unsafe_code)]

pub mod findings;
mod json;
pub mod repairs;
pub mod stages;
mod v1;
mod write;

pub use self::{
    json::boot_id,
    write::{tidy, write, write_synced},
};
