//! Runs the audits of the mount table, the root and the Node.

use mountwarden_core::Input;
use mountwarden_mounts::Update;

use super::Scene;
use crate::args::{NodeArgs, RunArgs};

pub(crate) struct Audit;

impl Audit {
    /// The mount table and the records are in `scene` already; pods are not. `run` is `None` for
    /// `check`, which may write nothing.
    pub(super) fn start(_args: &NodeArgs, _scene: &Scene, _run: Option<&RunArgs>) -> Self {
        Self
    }

    /// The mount table has changed so.
    pub(super) fn mounts_changed(&mut self, _scene: &Scene, _updates: &[Update]) {}

    /// The reconciler is about to hear this.
    pub(super) fn hear(&mut self, _scene: &Scene, _input: &Input) {}

    /// Time to look at all that no event tells of.
    pub(super) fn round(&mut self) {}

    /// Called in each turn of the loop. It starts what is due, and returns what has been learnt.
    pub(super) fn poll(&mut self, _scene: &Scene) -> Vec<Input> {
        Vec::new()
    }

    /// Resolves when there is something to poll for. It may be cancelled at any point.
    pub(super) async fn due(&mut self) {
        std::future::pending().await
    }

    /// Whether the last round, and all that was started since, has been answered for.
    pub(super) fn is_settled(&self) -> bool {
        true
    }

    /// What it is unable to look at, and why.
    pub(super) fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}
