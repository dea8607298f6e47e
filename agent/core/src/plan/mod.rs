//! The planner: from what is known of one site, the one thing to do there next. It changes nothing.

mod proof;
mod setup;
mod teardown;
mod wait;

pub(crate) use proof::Unwanted;
pub(crate) use wait::Wait;

use serde::{Deserialize, Serialize};

use crate::{Capabilities, Site, Step, Time, VolumeId, node::Node};

pub(crate) enum Plan {
    /// The site is as it should be, and will be until this time, if one is given.
    Rest(Option<Time>),
    /// Do this step. If it succeeds, the next decision has this clearance.
    Do(Step, Clearance),
}

/// What the steps just before have established.
///
/// It is good for the very next decision and no later one, so that no step rests on an old look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Clearance {
    #[default]
    None,
    /// The disk has been read.
    Inspected,
    /// A repair's own check has passed too.
    Checked,
    /// The record is durable, for a call that sets up.
    ToSetUp,
    /// None of the pod's processes lives.
    Vacant,
    /// That, and its device is not mapped.
    Unmapped,
    /// All of that, the record is durable, and the driver can find no file to remove.
    ToTearDown,
}

/// One decision about one site.
struct Planner<'a> {
    node: &'a Node,
    site: &'a Site,
    clearance: Clearance,
    now: Time,
}

pub(crate) fn plan(
    node: &Node,
    site: &Site,
    clearance: Clearance,
    now: Time,
) -> Result<Plan, Wait> {
    let planner = Planner { node, site, clearance, now };
    let entry = node.recorded.get(site);
    if entry.is_none() && node.mounted.occupies(site) {
        return Ok(Plan::Do(Step::Inspect, Clearance::Inspected));
    }
    match (node.want_at(site), entry, site) {
        (Some(want), _, Site::Stage(_)) => planner.stage(want),
        (Some(want), ..) => planner.publish(want),
        (None, Some(entry), Site::Stage(_)) => planner.unstage(entry),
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
