//! A CSI driver of the careless kind: it may bind a bare staging directory, and to unpublish it
//! unmounts once and removes all that is left.

use mountwarden_core::{
    Call, Capabilities, Content, Effect, Outcome, Position, Setup, Stage, VolumeDir, VolumeId,
};

use super::{
    Cast, Fault, Violation, World,
    agent::failed,
    cast::{NODE_DISK, Staging},
    require,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Driver {
    pub(crate) up: bool,
    /// Calls that live on after their deadline, or their caller.
    pub(crate) abandoned: Vec<(VolumeDir, Call)>,
}

pub(crate) fn capabilities(cast: &Cast) -> Capabilities {
    Capabilities { stage: cast.staging != Staging::None, expand: true, ..Capabilities::default() }
}

fn stage_position(cast: &Cast) -> Position {
    if cast.staging == Staging::BelowPath { Position::Below } else { Position::At }
}

impl World {
    pub(crate) fn call(
        &mut self,
        cast: &Cast,
        volume_dir: &VolumeDir,
        call: &Call,
        fault: Option<Fault>,
    ) -> Result<Outcome, Violation> {
        Ok(match fault {
            _ if !self.driver.up => failed(Effect::None, "the driver is away"),
            Some(Fault::Unsent) => failed(Effect::None, "the secret can't be read"),
            _ if self.is_locked(cast, call.volume()) => failed(Effect::Unknown, "ABORTED"),
            Some(Fault::ErrorBefore) => failed(Effect::Ended, "INTERNAL"),
            Some(Fault::Lie) => Outcome::Done,
            Some(Fault::Timeout) => {
                self.abandon(cast, volume_dir, call);
                failed(Effect::Unknown, "DEADLINE_EXCEEDED")
            }
            _ => match self.serve(cast, volume_dir, call, fault == Some(Fault::MountTwice))? {
                true if fault != Some(Fault::ErrorAfter) => Outcome::Done,
                _ => failed(Effect::Ended, "INTERNAL"),
            },
        })
    }

    pub(crate) fn abandon(&mut self, cast: &Cast, volume_dir: &VolumeDir, call: &Call) {
        if self.driver.up && !self.is_locked(cast, call.volume()) {
            self.driver.abandoned.push((volume_dir.clone(), call.clone()));
        }
    }

    /// Even a driver without locks does not let an undo overtake a later call: no caller could be
    /// safe from one that did.
    fn is_locked(&self, cast: &Cast, volume: &VolumeId) -> bool {
        let undoes = |call: &Call| matches!(call, Call::Unpublish(_) | Call::Unstage(_));
        let mut calls = self.driver.abandoned.iter().map(|(_, call)| call);
        calls.any(|call| call.volume() == volume && (cast.locks || undoes(call)))
    }

    /// Does a call's work. False if it could not.
    pub(crate) fn serve(
        &mut self,
        cast: &Cast,
        volume_dir: &VolumeDir,
        call: &Call,
        again: bool,
    ) -> Result<bool, Violation> {
        match call {
            Call::Stage(setup) => self.stage(cast, volume_dir, setup),
            Call::Publish(setup, stage) => {
                return Ok(self.publish(cast, volume_dir, setup, stage.as_ref(), again));
            }
            Call::Expand(..) => {}
            Call::Unstage(_) => {
                return Ok(self.kernel.unmount_top(volume_dir, stage_position(cast)));
            }
            Call::Unpublish(_) => return self.unpublish(cast, volume_dir),
        }
        Ok(true)
    }

    fn stage(&mut self, cast: &Cast, volume_dir: &VolumeDir, setup: &Setup) {
        self.disk.mkdir(volume_dir);
        if cast.stage_mounts(&setup.spec) && self.kernel.at(volume_dir).next().is_none() {
            self.kernel.mount(volume_dir, stage_position(cast), cast.content(&setup.spec.id));
        }
    }

    fn publish(
        &mut self,
        cast: &Cast,
        volume_dir: &VolumeDir,
        setup: &Setup,
        stage: Option<&Stage>,
        again: bool,
    ) -> bool {
        self.disk.mkdir(volume_dir);
        if !again && self.kernel.top(volume_dir, Position::At).is_some() {
            return true;
        }
        let unstaged = |stage: &&Stage| self.kernel.at(&(*stage).clone().into()).next().is_none();
        let bare = stage.filter(|_| cast.stage_mounts(&setup.spec)).filter(unstaged).cloned();
        if bare.is_some() && cast.checks_stage {
            return false;
        }
        let content = match bare {
            Some(_) => {
                Content { device: NODE_DISK, root: format!("bare {}", setup.spec.id).into() }
            }
            None => cast.content(&setup.spec.id),
        };
        // Only a second mount of the very same thing can be peeled off without a person.
        if self
            .kernel
            .at(volume_dir)
            .all(|m| m.position == Position::SubPath || m.content == content)
        {
            self.kernel.attach(volume_dir, Position::At, content, bare);
        }
        true
    }

    fn unpublish(&mut self, cast: &Cast, volume_dir: &VolumeDir) -> Result<bool, Violation> {
        let running = cast.pod_at(volume_dir).is_some_and(|pod| self.pods[pod].processes);
        require(!running, "a volume was unpublished under a running pod")?;
        if !self.kernel.unmount_top(volume_dir, Position::At) {
            return Ok(false);
        }
        let mounted = self
            .kernel
            .at(volume_dir)
            .any(|m| matches!(m.position, Position::At | Position::Below));
        require(!mounted, "the driver removed the files of a mount that was left")?;
        let stray = self.disk.dirs.get(volume_dir).is_some_and(|dir| dir.stray);
        require(!stray, "the driver removed files that lay in the target")?;
        Ok(true)
    }
}
