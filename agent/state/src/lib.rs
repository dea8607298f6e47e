//! The state directory: the one writer of its files, and the formats of those that carry history.

#![forbid(unsafe_code)]

mod deadline;
pub mod findings;
mod json;
pub mod repairs;
pub mod stages;
mod v1;
mod write;

pub use self::{
    deadline::{is_hung, with_deadline},
    json::{boot_id, read as read_json},
    write::{remove, tidy, write, write_synced},
};
