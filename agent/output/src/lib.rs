//! What the command line and the kubectl plugin both print, save and read. It does not need Linux.

#![forbid(unsafe_code)]

pub mod bundle;
pub mod explanation;
pub mod name;
mod print;
pub mod replay;
mod screen;
pub mod status;
pub mod trace;

pub use print::{FAILED, Output, complain, json, print};
pub use screen::Screen;
