//! The start gate: no container starts on a volume that is missing, wrong or dead.
//!
//! A thread of its own answers the runtime. It asks the kernel whether each volume is mounted, and
//! the main loop whether that mount is the right one and lives. If the loop is slow, the kernel's
//! answer has to do. [`Gate`] is the loop's side, which also keeps the findings.

#![forbid(unsafe_code)]

mod findings;
mod gate;
mod message;
mod plugin;
mod spread;
mod wording;

pub use gate::{Gate, GateConfig};
pub use message::{Message, Question};
