//! A bundle: a gzipped tar file with a node's state, its history and its replay log.
//!
//! Only the replay log is in the core's types. The rest is JSON to which fields are only ever
//! added, so a release whose core has changed still reads it. Unknown members are skipped.

mod format;
mod read;
mod write;

pub use self::{
    format::{Bundle, HISTORY_LIMIT, Manifest, VERSION},
    read::{BundleError, is_gzip, read},
    write::History,
};
