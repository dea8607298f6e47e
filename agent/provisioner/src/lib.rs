//! Does for a folder of manifests what a cluster's volume controllers and CSI sidecars would do.
//!
//! The main loop owns a [`Provisioner`], which binds claims and has drivers create, attach, detach
//! and delete volumes. Each such call is first put in a record under the root, so that a later run
//! repeats a call whose end was not seen. Others reach it through a [`Handle`].

#![forbid(unsafe_code)]

mod attachments;
mod calls;
mod claims;
mod format;
mod handle;
mod provisioner;
mod record;
mod store;

pub use calls::ControllerCall;
pub use handle::{ClaimReport, ClaimState, Handle, Report};
pub use provisioner::{Config, Provisioner};
pub use store::stored_bindings;
