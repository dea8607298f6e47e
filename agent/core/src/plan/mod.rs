//! The planner: from what is known of one directory, the one thing to do there next. It changes
//! nothing.

mod plugins;
mod proof;
mod setup;
mod teardown;
mod wait;

pub(crate) use proof::Unwanted;
pub(crate) use wait::Wait;

use serde::{Deserialize, Serialize};

use crate::{Capabilities, Step, Time, VolumeDir, VolumeId, world::WorldState};

pub(crate) enum Plan {
    /// The directory is as it should be, and will be until this time, if one is given.
    Rest(Option<Time>),
    /// Do this step. If it succeeds, the next decision may take this as verified.
    Do(Step, Verified),
}

/// What the steps just before have established.
///
/// It holds for the next decision only, so that no step relies on an old check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Verified {
    #[default]
    None,
    /// The disk has been read.
    Inspected,
    /// A repair's own check has passed too.
    Checked,
    /// The record is durable, for a call that sets up.
    ToSetUp,
    /// The pod has no processes.
    #[serde(rename = "Vacant")]
    CgroupEmpty,
    /// The pod has no processes, and what the agent itself has mapped or mounted for it is gone.
    Unmapped,
    /// The pod has no processes or mapped device, the record is durable, and the driver can find no
    /// file to remove.
    ToTearDown,
}

/// One decision about one directory.
struct Planner<'a> {
    node: &'a WorldState,
    dir: &'a VolumeDir,
    verified: Verified,
    now: Time,
}

pub(crate) fn plan(
    node: &WorldState,
    dir: &VolumeDir,
    verified: Verified,
    now: Time,
) -> Result<Plan, Wait> {
    let planner = Planner { node, dir, verified, now };
    let entry = node.recorded.get(dir);
    if entry.is_none() && node.mounted.occupies(dir) {
        return Ok(Plan::Do(Step::Inspect, Verified::Inspected));
    }
    if let VolumeDir::Pod(uid) = dir
        && let Some(plan) = planner.mount_plugin(uid)
    {
        return Ok(plan);
    }
    match (node.want_at(dir), entry, dir) {
        (Some(want), _, VolumeDir::Stage(_)) => planner.stage(want),
        (Some(want), ..) => planner.publish(want),
        (None, Some(entry), VolumeDir::Stage(_)) => planner.unstage(entry),
        (None, Some(entry), _) => planner.release(entry),
        (None, None, _) => Ok(Plan::Rest(None)),
    }
}

impl Planner<'_> {
    fn driver(&self, volume: &VolumeId) -> Result<Capabilities, Wait> {
        let driver = self.node.drivers.get(&volume.driver).filter(|driver| driver.present);
        driver.map(|driver| driver.can).ok_or_else(|| Wait::Driver(volume.driver.clone()))
    }
}
