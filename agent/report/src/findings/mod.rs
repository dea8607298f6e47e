//! Follows findings as they come and go, and puts them in words.

mod causes;
mod file;
mod log;
mod origins;
mod tracker;
mod wording;

pub(crate) use self::{
    causes::is_read_only,
    origins::path_of,
    wording::{message, view},
};
pub use self::{log::FindingLog, origins::Origins, tracker::FindingTracker};
