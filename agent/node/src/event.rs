//! The one way to follow what the main loop does.

use std::path::PathBuf;

use mountwarden_core::{Action, Finding, Input, Time, VolumeDir};
use mountwarden_csi::Exchange;
use mountwarden_provisioner::ControllerCall;
use mountwarden_state::findings::Origin;
use tokio::time::Instant;

use crate::{
    clock::Clock, mount_watcher::MountChanges, start_gate::StartDecision, state::NodeState,
};

/// Something that happens in the main loop.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// The mount table has caught up, as it does in every turn. The reconciler gets the changes
    /// next.
    Mounts(&'a MountChanges),
    /// The reconciler is about to handle this input.
    Input(Time, &'a Input),
    /// The reconciler has been polled, as it is in every turn. Its actions have not started yet.
    Polled(Time, &'a [Action]),
    /// This was sent and answered in the call whose outcome the reconciler gets next.
    Exchanged(&'a VolumeDir, &'a Exchange),
    /// A call to a driver's controller has ended.
    ControllerCalled(&'a ControllerCall),
    /// A finding is new.
    Raised(&'a TrackedFinding),
    /// A finding has become more severe.
    Worsened(&'a TrackedFinding),
    /// A finding has gone.
    Cleared(&'a TrackedFinding),
    /// The start gate has met a volume that is not sound.
    Start(&'a StartDecision),
    /// A health round has begun, in which to look for changes that come with no event.
    Round,
}

/// Gets every [`Event`]. It can change only itself, so the order of subscribers does not matter.
pub trait Subscriber {
    /// Handles one event. It must not block.
    fn on_event(&mut self, state: &NodeState, event: Event<'_>);

    /// When the loop must take a turn for this subscriber, even if nothing happens.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

impl<S: Subscriber> Subscriber for Option<S> {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        if let Some(subscriber) = self {
            subscriber.on_event(state, event);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.as_ref()?.deadline()
    }
}

/// A finding, with what the agent adds to the reconciler's account of it.
#[derive(Clone)]
pub struct TrackedFinding {
    /// The reconciler's account.
    pub finding: Finding,
    /// Its id, which is the same in every run and release.
    pub id: String,
    /// The mount point, file or directory concerned.
    pub path: PathBuf,
    /// When it began, and who caused it.
    pub origin: Origin,
    /// The same start by the agent's own clock, unless the finding is from an earlier run.
    pub began: Option<Time>,
}

impl TrackedFinding {
    /// Its origin by the wall clock as that is set now, which may have been stepped since.
    pub fn redated(&self, clock: &Clock) -> Origin {
        let since = self.began.map_or(self.origin.since, |began| clock.date(began));
        Origin { since, cause: self.origin.cause.clone() }
    }
}
