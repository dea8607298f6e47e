//! Turns what the main loop sees into the trace.

use mountwarden_core::{Action, Input};
use mountwarden_trace::{History, Recorder};

use super::{Scene, announcer::Announcement, kernel::Changes};
use crate::args::RunArgs;

#[derive(clap::Args)]
pub(crate) struct TracerFlags {}

pub(crate) struct Tracer {
    recorder: Recorder,
}

impl Tracer {
    pub(super) fn start(args: &RunArgs, _scene: &Scene) -> Self {
        Self { recorder: Recorder::start(args.node.state_dir.join("trace"), 64 << 20) }
    }

    /// The recorded events, for a thread that may block.
    pub(crate) fn history(&self) -> History {
        self.recorder.history()
    }

    /// The mount table has caught up. The reconciler has not heard of it yet.
    pub(super) fn kernel(&mut self, _scene: &Scene, _changes: &Changes) {}

    /// The reconciler is about to hear this.
    pub(super) fn input(&mut self, _scene: &Scene, _input: &Input) {}

    /// The reconciler has asked for this.
    pub(super) fn action(&mut self, _scene: &Scene, _action: &Action) {}

    pub(super) fn finding(&mut self, _scene: &Scene, _announcement: &Announcement) {}

    pub(super) fn problem(&self) -> Option<String> {
        self.recorder.problem()
    }
}
