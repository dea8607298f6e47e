//! Keeps the reconciler's inputs and decisions, so that a bundle can rerun them.

use mountwarden_replay::Recorder;

use super::Scene;
use crate::args::RunArgs;

#[derive(clap::Args)]
pub(crate) struct TapeFlags {
    /// How much of the reconciler's latest inputs to keep for `bundle`, before compression. 0 turns
    /// that off.
    #[arg(long, env = "MOUNTWARDEN_TAPE_MIB", value_name = "MIB", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=64))]
    tape_mib: u8,
}

/// The reconciler in `scene` has had boot's mounts and records, and has not been polled.
pub(super) fn start(args: &RunArgs, scene: &Scene) -> Option<Recorder> {
    let size = Some(usize::from(args.tape.tape_mib) << 20).filter(|&size| size > 0)?;
    let recorder = Recorder::start(&scene.reconciler, size);
    recorder.inspect_err(|error| tracing::warn!("bundles will have no tape: {error}")).ok()
}
