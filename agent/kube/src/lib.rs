//! The populator, and all else that the agent reads from or writes to Kubernetes.
//!
//! A [`Source`] follows an API server or a folder of manifests, and sends the core's
//! [`Update`](mountwarden_core::Update)s. Both origins reduce their objects to the same few facts
//! (`request`, `objects`), and one pure function (`resolve`) turns those into volumes.

#![forbid(unsafe_code)]

mod api;
mod details;
mod error;
mod manifests;
mod migration;
mod objects;
mod problems;
mod quantity;
mod request;
mod resolve;
mod source;
mod supplies;
mod task;
mod text;

pub use api::{LiveLease, condition::NodeCondition, inquiry::NodeFacts};
pub use error::{ApiError, Error};
#[doc(hidden)]
pub use manifests::check_manifest;
#[doc(hidden)]
pub use quantity::{format as format_quantity, parse as parse_quantity};
pub use source::{Options, Origin, Source};
