//! Applies reports from the auditors, which see what records and the mount table do not show.

use std::collections::BTreeSet;

use super::Reconciler;
use crate::{
    AuditReport, Certainty, FindingKind, Location, Observation, Pod, PodUid, Stage, Time,
    VolumeDir, VolumeId,
    store::{Entry, Phase, Readiness},
    world::WorldState,
};

impl Reconciler {
    pub(super) fn observed(&mut self, now: Time, report: AuditReport) {
        for (kind, location) in self.node.observed.put(now, report) {
            match location {
                Location::VolumeDir(stage @ VolumeDir::Stage(_))
                    if WorldState::SIGNS_OF_DEATH.contains(&kind) =>
                {
                    self.mark_dirty(&stage);
                }
                Location::VolumeDir(dir) if kind == FindingKind::UnsafeStart => {
                    self.mark_dirty(&dir);
                }
                _ => {}
            }
        }
    }

    /// Each volume that no pod here wants and that is not mounted is `stuck-in-use`. A record that
    /// a pod has left is no use of it.
    pub(super) fn volumes_in_use_read(&mut self, now: Time, volumes: BTreeSet<VolumeId>) {
        let node = &self.node;
        let has_unread =
            |pod: &Pod| pod.needs_volumes() && pod.volumes.iter().any(|it| it.is_unread());
        let knows_all = node.lists_all_pods() && !node.desired.all().any(has_unread);
        let is_used = |id: &VolumeId| {
            let mut dirs = node.recorded.targets_of(id).chain(node.recorded.stages_of(id));
            node.desired.is_wanted(id) || dirs.any(|dir| node.mounted.occupies(dir))
        };
        let observe = |volume: &VolumeId| {
            let location = Location::VolumeDir(Stage::hashed(volume).into());
            let message = "it is in the Node's volumesInUse, and nothing here uses it".into();
            let seen =
                Observation::new(FindingKind::StuckInUse, location, Certainty::Passing, message);
            Observation { volume: Some(volume.clone()), ..seen }
        };
        let observations =
            volumes.iter().filter(|id| knows_all && !is_used(id)).map(observe).collect();
        self.observed(now, AuditReport { scope: "the Node's volumesInUse".into(), observations });
        self.node.in_use = volumes;
    }

    pub(super) fn processes(&mut self, uid: PodUid, live: bool) {
        self.dirty.dirs.extend(self.dirs_of_pod(&uid));
        self.node.processes.insert(uid, live);
    }

    /// Has a directory read from disk again. In `manage` nobody else writes the root, so this does
    /// nothing.
    pub(super) fn reread(&mut self, dir: VolumeDir) {
        if !self.node.manages() {
            self.skip_backoff(&dir);
            self.tasks.entry(dir).or_default().suspect = true;
        }
    }

    pub(super) fn stage_mounted(&mut self, stage: Stage) {
        let dir = VolumeDir::from(stage);
        let Some(id) = self.node.recorded.get(&dir).and_then(Entry::volume).cloned() else {
            return;
        };
        self.volume_mut(&id).stage_mounts = true;
        if !self.node.mounted.holds_volume(&dir)
            && let Some(entry) = self.node.recorded.get_mut(&dir)
        {
            (entry.phase, entry.readiness) = (Phase::Uncertain, Readiness::Missing);
            self.mark_dirty(&dir);
        }
    }
}
