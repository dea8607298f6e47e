//! Repairs: the few things that may be done beside kubelet.
//!
//! A finding gives a [`Candidate`]. Once no [`Hold`] has stood against it for a grace, the
//! reconciler starts an operation that takes the repair's steps. The repair is done when its
//! [`Verdict`] is that the fault has gone.
//!
//! Each repair is a module that implements [`Repair`], and has one line in `remedy.rs`.

mod candidate;
mod checks;
mod history;
mod hold;
mod policy;
mod precondition;
mod remedy;
mod report;

mod clear;
mod evict;
mod heal;
mod republish;
mod rescue;
mod restore;
mod unmount;
mod unpublish;
mod unstage;

pub(crate) use candidate::Candidate;
pub use history::*;
pub(crate) use hold::Hold;
pub use policy::RepairPolicy;
pub use precondition::*;
pub use remedy::Remedy;
pub use report::*;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    PodUid, Step, Time,
    plan::{Plan, Verified, Wait, plan},
    store::Key,
    world::WorldState,
};

/// What every repair must state. No method has a default, so none can be left out.
pub(crate) trait Repair {
    /// Its name, whether it is opt-in, and how it is paced.
    fn terms(&self) -> Terms;

    /// What the API server must confirm just before the first change.
    fn expects(&self, node: &WorldState, candidate: &Candidate) -> Expected;

    /// What makes it unsafe or useless, whoever asks. The grace starts when this first passes, and
    /// it is asked again before each step.
    fn check(&self, node: &WorldState, candidate: &Candidate, now: Time) -> Result<(), Hold>;

    /// Its next step.
    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold>;

    /// Whether it has helped, once its steps are taken.
    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict;
}

/// The fixed facts of one repair.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// Its name in flags, JSON and metrics.
    pub(crate) name: &'static str,
    /// What it does, in words that follow "would".
    pub(crate) deed: &'static str,
    /// It runs only when `--allow` names it.
    pub(crate) opt_in: bool,
    pub(crate) pacing: Pacing,
    /// It does a part of kubelet's teardown. So it needs a view of the host's processes, and what
    /// made it fail will have put kubelet in backoff too: a failure starts the grace again.
    pub(crate) tears_down: bool,
    /// It goes by its directory's record, which is therefore read again first.
    pub(crate) reads_record: bool,
    /// It gives a pod its volume back, which kubelet never does, so it need not wait for kubelet's
    /// turn.
    pub(crate) is_prompt: bool,
}

/// How many of a repair may start at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pacing {
    /// Hundreds, since it takes no mount and no pod away.
    Batched,
    /// One for each `--repair-pace`, and none while the breaker is tripped.
    OneAtATime,
}

/// What a repair goes by when it chooses a step.
pub(crate) struct Turn<'a> {
    pub(crate) node: &'a WorldState,
    pub(crate) candidate: &'a Candidate,
    /// What the steps just before have established.
    pub(crate) verified: Verified,
    /// This operation has already started a step that changes something.
    pub(crate) acted: bool,
    /// A person asked for it.
    pub(crate) manual: bool,
    pub(crate) now: Time,
}

impl Turn<'_> {
    /// What `manage` would do next in the candidate's directory.
    fn planned(&self) -> Result<Option<(Step, Verified)>, Wait> {
        Ok(match plan(self.node, &self.candidate.dir, self.verified, self.now)? {
            Plan::Do(step, grants) => Some((step, grants)),
            Plan::Rest(_) => None,
        })
    }
}

/// What a repair does next.
pub(crate) enum Next {
    /// Take this step. If it succeeds, the next turn may take this as verified.
    Step(Step, Verified),
    /// It has no more steps.
    End,
}

/// A repair whose steps are taken, and whose fault has not been seen to go yet.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub(crate) candidate: Candidate,
    #[serde(rename = "news")]
    pub(crate) event: RepairEvent,
    pub(crate) at: Time,
    /// When its pod was first seen to have left the node.
    pub(crate) pod_left: Option<Time>,
    pub(crate) before: Before,
}

/// How things stood before an eviction, by which the pod's replacement is told. It is empty for
/// other repairs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Before {
    pods: Vec<PodUid>,
    /// What the eviction counts against.
    workloads: Vec<Workload>,
}

impl Before {
    pub(crate) fn of(node: &WorldState, candidate: &Candidate) -> Self {
        if candidate.remedy != Remedy::Evict {
            return Self::default();
        }
        let pods = node.desired.all().map(|pod| pod.info.uid.clone()).collect();
        Self { pods, workloads: Workload::of(node, candidate) }
    }
}

/// The moment at which a verdict is asked for.
pub(crate) struct Present<'a> {
    pub(crate) now: Time,
    /// Every fault, whether or not it has lasted, and since when it has stood.
    pub(crate) faults: &'a [(Key, Time)],
}

/// Whether a repair has helped.
pub(crate) enum Verdict {
    /// The fault is seen to be gone.
    Cured,
    /// It has not helped, for this reason.
    Failed(String),
    /// It is too early to tell. Ask again after any input, and at this time if one is given.
    Pending(Option<Time>),
    /// It has a second half, which runs when it is due again.
    Unfinished,
}

impl Applied {
    /// For a repair that has helped if its finding goes within a grace.
    fn awaits_finding(&self, node: &WorldState, now: Time) -> Verdict {
        self.awaits_finding_for(node, now, node.config.grace)
    }

    fn awaits_finding_for(&self, node: &WorldState, now: Time, patience: Duration) -> Verdict {
        /// The auditors need a moment, however short the grace is.
        const LEAST: Duration = Duration::from_secs(5);
        let deadline = self.at + patience.max(LEAST);
        if !node.lists_all_pods() {
            Verdict::Pending(None)
        } else if !node.has_fault(&self.candidate.key) {
            Verdict::Cured
        } else if now < deadline {
            Verdict::Pending(Some(deadline))
        } else {
            Verdict::Failed("the fault is still there".into())
        }
    }
}
