//! Tells of findings as they come and go.

use mountwarden_core::Action;
use mountwarden_proto::control::Finding;

use super::{Agent, Scene, kernel::Changes};
use crate::args::RunArgs;

#[derive(clap::Args)]
pub(crate) struct AnnouncerFlags {}

pub(crate) enum Announcement {
    Raised(Finding),
    Cleared(Finding),
}

#[derive(Default)]
pub(crate) struct Announcer;

impl Announcer {
    pub(super) fn start(_args: &RunArgs, _scene: &Scene) -> Self {
        Self
    }

    /// The mount table has caught up. The reconciler has not heard of it yet.
    pub(super) fn kernel(&mut self, _scene: &Scene, _changes: &Changes) {}

    /// The reconciler has heard something, so its findings may have changed.
    pub(super) fn stir(&mut self) {}

    /// The reconciler has asked for this.
    pub(super) fn action(&mut self, _scene: &Scene, _action: &Action) {}

    /// Resolves when there is something to announce. It may be cancelled at any point.
    pub(super) async fn due(&mut self) {
        std::future::pending().await
    }
}

impl Agent {
    /// Called in each turn of the loop. Returns what has changed since it last looked.
    pub(super) fn announce(&mut self) -> Vec<Announcement> {
        Vec::new()
    }
}
