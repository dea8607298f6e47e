//! Keeps the reconciler's inputs, so that a bundle can replay them.

use mountwarden_core::{Action, Input, Reconciler, Time};

use super::Scene;
use crate::args::RunArgs;

#[derive(clap::Args)]
pub(crate) struct TapeFlags {}

pub(crate) struct Tape;

impl Tape {
    /// The reconciler in `scene` has had boot's mounts and records, and has not been polled.
    pub(super) fn start(_args: &RunArgs, _scene: &Scene) -> Self {
        Self
    }

    /// The reconciler is about to hear this.
    pub(super) fn input(&mut self, _now: Time, _input: &Input) {}

    /// The reconciler has just been polled.
    pub(super) fn polled(&mut self, _now: Time, _actions: &[Action], _reconciler: &Reconciler) {}
}
