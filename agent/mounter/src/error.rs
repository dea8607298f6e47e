//! Why a job fails.

use std::{fmt::Display, time::Duration};

/// Why a mount was not made, taken away or replaced.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It would be unsafe, or a call has failed. The text says which, and holds no secret.
    #[error("{0}")]
    Failed(String),
    /// A check of the node's disk has failed.
    #[error(transparent)]
    Disk(#[from] mountwarden_disk::Error),
    /// The process that does the job has not answered.
    #[error("the volume did not answer in {0:?}")]
    TimedOut(Duration),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::Failed(why.into()))
}

/// Says what was being done when a call failed.
pub(crate) trait Doing<T> {
    /// `what` follows "can't".
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.or_else(|error| refuse(format!("can't {what}: {error}")))
    }
}
