//! The agent's two servers: gRPC on the control socket, and HTTP. They hold no state, and convert
//! between the wire's types and those of the runtime's handle.

#![forbid(unsafe_code)]

mod control;
mod http;
mod manager;
mod repair;
mod service;
mod socket;
mod thread;
mod trace;

pub use http::serve_http;
pub use socket::{Socket, await_predecessor, listen};
