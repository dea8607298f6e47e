//! Runs the audits and the probes at their pace, and gives what they see to the reconciler.

#![forbid(unsafe_code)]

mod api_server;
mod device_events;
mod fuse_daemons;
mod health;
mod monitor;
mod mounted_stages;
mod probe_calls;
mod probe_queue;
mod probe_results;
mod probe_worker;
mod root_scan;

pub use monitor::Monitor;
pub use probe_worker::run_as_probe_worker;
