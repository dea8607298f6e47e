//! A plugin for the container runtime's Node Resource Interface (NRI).
//!
//! [`serve`] registers with the runtime, and passes each request to create a container to a
//! [`Plugin`]. The messages declare only the fields that are used, so a container's environment and
//! arguments, which may hold secrets, are never decoded.

#![forbid(unsafe_code)]

pub mod api;
mod connection;
pub mod frame;

pub use connection::{Error, Plugin, serve};
pub use prost::DecodeError;
