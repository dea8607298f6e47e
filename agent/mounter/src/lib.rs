//! Mounts in-tree volumes, unmounts dead ones, and replaces mounts inside containers.
//!
//! All of that can hang on a volume, or means entering another namespace. So each job runs in a
//! disposable process, which is this binary under another name. A [`Mounter`] plans the jobs.
//! [`exec`] is apart from that: it changes the process that calls it.

mod container;
mod dead;
mod error;
pub mod exec;
mod helper;
mod job;
mod journal;
mod mounter;
mod plugin;

pub use error::Error;
pub use job::run_as_helper;
pub use mounter::Mounter;
