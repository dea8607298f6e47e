//! The three stores, which are compared and never merged: what pods ask for, what was ever
//! attempted here, and what the kernel shows.

mod desired;
mod index;
mod mounted;
mod observed;
mod opt_outs;
mod recorded;

pub(crate) use desired::{Desired, Listing, Want};
pub(crate) use mounted::Mounted;
pub(crate) use observed::{Key, Observed};
pub(crate) use opt_outs::OptOuts;
pub(crate) use recorded::{Entry, Phase, Progress, Recorded, Standing};
