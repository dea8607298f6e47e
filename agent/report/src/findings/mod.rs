//! Follows findings as they come and go, and puts them in words.

mod causes;
mod events;
mod file;
mod log;
mod origins;
mod tracker;
mod view;

pub(crate) use self::{
    causes::is_read_only,
    origins::path_of,
    view::{message, view},
};
pub use self::{events::FindingEvents, log::FindingLog, origins::Origins, tracker::FindingTracker};
