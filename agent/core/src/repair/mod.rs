//! Repairs: the few things that may be done beside kubelet.

mod remedy;

pub use remedy::*;
