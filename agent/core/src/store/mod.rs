//! The stores, which are compared and never merged: what pods ask for, what was ever attempted
//! here, what the kernel shows, what the auditors see, and which pods opt out of repairs.

mod desired;
mod index;
mod indexed_pod;
mod mounted;
mod observed;
mod opt_outs;
mod recorded;

pub(crate) use desired::{Desired, DesiredVolume, Listing};
pub(crate) use mounted::Mounted;
pub(crate) use observed::{Key, Observed};
pub(crate) use opt_outs::OptOuts;
pub(crate) use recorded::{Entry, Phase, Progress, Readiness, Recorded};
