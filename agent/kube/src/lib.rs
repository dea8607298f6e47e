//! The populator, and all else that the agent reads from or writes to Kubernetes.
//!
//! A [`Source`] follows an API server or a folder of manifests, and sends the core's
//! [`Update`](mountwarden_core::Update)s. Both origins reduce their objects to the fields that
//! matter here (`request`, `objects`, `migration`), and one pure function (`resolve`) turns those
//! into volumes.

#![forbid(unsafe_code)]

mod api;
mod call_data;
pub mod claims;
mod container;
mod error;
mod manifests;
mod migration;
mod objects;
mod options;
mod other_source;
mod pod_details;
mod problems;
mod quantity;
mod request;
mod resolve;
mod source;
mod task;
mod text;

pub use api::events::Involved;
pub use api::{LiveLease, NodeCondition, NodeStatus, remove_conditions};
pub use error::{ApiError, Error};
#[doc(hidden)]
pub use manifests::check_manifest;
pub use options::{Options, Origin};
#[doc(hidden)]
pub use quantity::{format as format_quantity, parse as parse_quantity};
pub use source::Source;
