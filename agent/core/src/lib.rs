//! The reconciler: a synchronous state machine with no I/O, clock or lock.

#![forbid(unsafe_code)]

mod identity;
mod input;
mod pod;
mod site;
mod step;

pub use identity::*;
pub use input::*;
pub use pod::*;
pub use site::*;
pub use step::*;
