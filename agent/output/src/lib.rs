//! What the command line and the kubectl plugin both print, save and read. It does not need Linux.

#![forbid(unsafe_code)]

pub mod bundle;
mod print;
pub mod replay;
pub mod status;

pub use print::{FAILED, Output, complain, json, print, table};
