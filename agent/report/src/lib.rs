//! Tells people what the agent sees.
//!
//! The subscribers run in the main loop, and write the log, the trace and Kubernetes Events.
//! Status, metrics and explanations are computed outside the loop, from a [`Snapshot`].

#![forbid(unsafe_code)]

mod callers;
mod container;
mod counters;
mod events;
mod explain;
mod findings;
mod json_log;
mod log;
mod metrics;
mod names;
mod snapshot;
mod status;
mod stderr;
mod tracer;

pub use counters::Counters;
pub use events::EventRecorder;
pub use explain::explain;
pub use findings::{FindingEvents, FindingLog, FindingTracker, Origins};
pub use log::{LogError, LogFormat, VolumeLog, start_log};
pub use names::Names;
pub use snapshot::Snapshot;
pub use status::mount_list;
pub use tracer::{CallJoiner, Tracer};
