//! Gives each finding its id, its path, its start and its cause.

use std::{collections::BTreeMap, path::PathBuf};

use mountwarden_core::{Finding, FindingKind, Location, Time, VolumeDir};
use mountwarden_disk::Layout;
use mountwarden_node::{NodeState, TrackedFinding};
use mountwarden_state::findings::{self as stored, Origin};
use sha2::{Digest, Sha256};

use super::causes::Causes;

/// Tells findings apart as their ids do, at less cost.
pub(super) type Key = (FindingKind, Location);

/// What the agent knows of how findings began.
#[derive(Clone, Default)]
pub struct Origins {
    /// The findings that subscribers have been told of.
    pub(super) raised: BTreeMap<Key, TrackedFinding>,
    pub(super) causes: Causes,
    /// The last run's findings that this run has not raised yet.
    pub(super) earlier: stored::Origins,
    /// A finding that is first seen after this time is new, even if the last run had it too.
    pub(super) horizon: Option<Time>,
}

impl Origins {
    pub(crate) fn track<M>(&self, state: &NodeState<M>, finding: Finding) -> TrackedFinding {
        let (id, path) = (id(&finding), path_of(&state.layout, finding.kind, &finding.location));
        let (origin, began) = self.origin(state, &finding, &id);
        TrackedFinding { origin, began, finding, id, path }
    }

    fn origin<M>(
        &self,
        state: &NodeState<M>,
        finding: &Finding,
        id: &str,
    ) -> (Origin, Option<Time>) {
        if let Some(raised) = self.raised.get(&key(finding)) {
            return (raised.redated(&state.clock), raised.began);
        }
        let cause = self.causes.of(state, finding);
        let in_time = self.horizon.is_none_or(|horizon| finding.since <= horizon);
        match self.earlier.get(id) {
            // A finding with a cause in this run is not the same fault as before.
            Some((_, earlier)) if in_time && cause.is_none() => (earlier.clone(), None),
            _ => (Origin { since: state.clock.date(finding.since), cause }, Some(finding.since)),
        }
    }
}

pub(super) fn key(finding: &Finding) -> Key {
    match (finding.kind, &finding.volume) {
        // Its place is whichever of the waiting directories comes first.
        (FindingKind::DriverMissing, Some(volume)) => {
            (finding.kind, Location::Path(volume.driver.as_str().into()))
        }
        _ => (finding.kind, finding.location.clone()),
    }
}

/// A finding's id, which is the same in every run and release.
fn id(finding: &Finding) -> String {
    let key = match (finding.kind, &finding.volume, &finding.location) {
        (FindingKind::DriverMissing, Some(volume), _) => volume.driver.to_string(),
        (.., Location::VolumeDir(volume_dir)) => volume_dir.to_string(),
        (.., Location::Path(path)) => format!("{path:?}"),
    };
    hex::encode(&Sha256::digest(format!("{} {key}", finding.kind.name()))[..8])
}

/// The path of a finding.
pub(crate) fn path_of(layout: &Layout, kind: FindingKind, location: &Location) -> PathBuf {
    match (kind, location) {
        (_, Location::Path(path)) => path.clone(),
        (FindingKind::DriverMissing, _) => layout.registry(),
        (FindingKind::BadRecord, Location::VolumeDir(volume_dir)) => layout.record_path(volume_dir),
        (
            FindingKind::OrphanRecord,
            Location::VolumeDir(volume_dir @ (VolumeDir::Target(_) | VolumeDir::Stage(_))),
        ) => {
            let mut dir = layout.record_path(volume_dir);
            dir.pop();
            dir
        }
        (_, Location::VolumeDir(volume_dir)) => layout.path(volume_dir),
    }
}
