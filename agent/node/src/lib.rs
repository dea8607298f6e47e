//! What the main loop knows of the node, and the events that it sends to its subscribers.

mod clock;
mod event;
mod label;
mod mount_watcher;
mod start_gate;
mod state;

pub use clock::Clock;
pub use event::{Event, Subscriber, TrackedFinding};
pub use label::Label;
pub use mount_watcher::{MountChanges, MountStats, MountWatcher, WatchError};
pub use start_gate::{GateMode, GateStatus, StartDecision, StartResult};
pub use state::NodeState;
