//! Describes one directory as it is desired, recorded and mounted.

use std::collections::BTreeSet;

use crate::{
    Mount, Pod, PodUid, PodVolume, Position, Reconciler, RecordFault, VolumeDir, VolumeId,
    store::{Entry, Phase, Progress, Readiness},
};

/// How a directory stands, for a person to compare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// Whether a pod needs it.
    pub wanted: bool,
    /// The desired store's view, in a few words.
    pub desired: String,
    /// The recorded store's view, in a few words.
    pub recorded: String,
    /// The kernel's mounts at every position.
    pub mounts: Vec<Mount>,
    /// It is wanted, and lacks a mount that it is known to need.
    pub lacking: bool,
    /// What it waits for, or fails at.
    pub obstacle: Option<String>,
}

impl Reconciler {
    /// Every pod in the source, and each that has left it and still has volumes.
    pub fn known_pods(&self) -> impl Iterator<Item = &Pod> {
        self.node.desired.all_known()
    }

    /// The pod of this UID among those.
    pub fn known_pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.node.desired.known(uid)
    }

    /// The entries of such a pod's `volumes` that have a directory of this name.
    pub fn volumes_in<'a>(
        &'a self,
        uid: &PodUid,
        dir: &str,
    ) -> impl Iterator<Item = &'a PodVolume> + use<'a> {
        self.node.desired.indexed(uid).map(|pod| pod.volumes_in(dir)).into_iter().flatten()
    }

    /// The directories that a volume has or is to have.
    pub fn dirs_of_volume(&self, volume: &VolumeId) -> BTreeSet<VolumeDir> {
        let (node, recorded) = (&self.node, &self.node.recorded);
        let mut dirs: BTreeSet<_> =
            recorded.stages_of(volume).chain(recorded.targets_of(volume)).cloned().collect();
        for want in node.desired.wants_of(volume) {
            dirs.insert(want.spec.target(&want.pod.info.uid).into());
            dirs.extend(node.missing_stage(want.spec).map(VolumeDir::from));
        }
        dirs
    }

    /// The directories under a pod's directory, and those that its spec names.
    pub fn dirs_of_pod(&self, uid: &PodUid) -> BTreeSet<VolumeDir> {
        let specs = self.known_pod(uid).into_iter().flat_map(Pod::specs);
        let named = specs.map(|spec| spec.target(uid).into());
        self.node.recorded.of_pod(uid).cloned().chain(named).collect()
    }

    /// Any directory can be described, even one of which nothing is known.
    pub fn describe(&self, dir: &VolumeDir) -> Description {
        use Position::*;
        let (node, want) = (&self.node, self.node.want_at(dir));
        let desired = match (want, node.recorded.get(dir)) {
            (Some(want), _) if want.spec.read_only && dir.pod().is_some() => {
                "yes, read-only".into()
            }
            (Some(_), _) => "yes".into(),
            (None, None) => "no".into(),
            (None, Some(_)) => format!("no: {}", self.motive(dir)),
        };
        let lacking = want.is_some_and(|want| match dir {
            VolumeDir::Stage(_) => {
                node.missing_stage(want.spec).is_some() && !node.mounted.holds_volume(dir)
            }
            _ => !node.shows(dir, want.spec) && node.bare_bind(dir).is_none(),
        });
        let mounts = [At, Below, DeviceMap, Hidden, SubPath].map(|at| node.mounted.at(dir, at));
        Description {
            wanted: want.is_some(),
            desired,
            recorded: node.recorded.get(dir).map_or("no".into(), |entry| recorded(dir, entry)),
            mounts: mounts.into_iter().flatten().cloned().collect(),
            lacking,
            obstacle: self.obstacle(dir),
        }
    }
}

fn recorded(dir: &VolumeDir, entry: &Entry) -> String {
    let state = match (entry.phase, entry.readiness) {
        (Phase::Up(Progress::Settled(_)), _) => "set up",
        (Phase::Up(_), _) => "being set up",
        (_, Readiness::Missing) => "mount lost",
        (Phase::Unasked, _) => "driver not called yet",
        (Phase::Inherited, _) => "found on disk",
        (Phase::Uncertain, _) => "outcome uncertain",
        (Phase::Down, _) => "torn down",
    };
    match (&entry.fault, dir) {
        (_, VolumeDir::Pod(_)) => "a directory".into(),
        (None, _) => format!("yes, {state}"),
        (Some(RecordFault::Missing), _) => "a directory with no record".into(),
        (Some(fault), _) => format!("a bad record: {fault}"),
    }
}
