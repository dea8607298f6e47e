//! Repairs: the few things that may be done beside kubelet.
//!
//! A finding gives a [`Case`], which runs once no [`Hold`] stands against it. The reconciler then
//! grants its site a warrant, under which the planner's own steps are let through.

mod case;
mod hold;
mod policy;
mod premise;
mod remedy;

pub(crate) use case::Case;
pub(crate) use hold::Hold;
pub use policy::RepairPolicy;
pub use premise::*;
pub use remedy::*;
