//! One site as each of the three stores has it.

use std::collections::BTreeSet;

use crate::{
    Mount, Pod, PodUid, Position, Reconciler, RecordFault, Site, VolumeId,
    store::{Entry, Phase, Progress, Standing},
};

/// How a site stands, for a person to compare.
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

    /// The sites that a volume has or is to have.
    pub fn sites_of_volume(&self, volume: &VolumeId) -> BTreeSet<Site> {
        let (node, recorded) = (&self.node, &self.node.recorded);
        let mut sites: BTreeSet<_> =
            recorded.stages_of(volume).chain(recorded.targets_of(volume)).cloned().collect();
        for want in node.desired.wants_of(volume) {
            sites.insert(want.spec.target(&want.pod.info.uid).into());
            sites.extend(node.missing_stage(want.spec).map(Site::from));
        }
        sites
    }

    /// The sites under a pod's directory, and those that its spec names.
    pub fn sites_of_pod(&self, uid: &PodUid) -> BTreeSet<Site> {
        let specs = self.known_pod(uid).into_iter().flat_map(Pod::specs);
        let named = specs.map(|spec| spec.target(uid).into());
        self.node.recorded.of_pod(uid).cloned().chain(named).collect()
    }

    /// Any site can be described, even one of which nothing is known.
    pub fn describe(&self, site: &Site) -> Description {
        use Position::*;
        let (node, want) = (&self.node, self.node.want_at(site));
        let desired = match (want, node.recorded.get(site)) {
            (Some(want), _) if want.spec.read_only && site.pod().is_some() => {
                "yes, read-only".into()
            }
            (Some(_), _) => "yes".into(),
            (None, None) => "no".into(),
            (None, Some(_)) => format!("no: {}", self.motive(site)),
        };
        let lacking = want.is_some_and(|want| match site {
            Site::Stage(_) => {
                node.missing_stage(want.spec).is_some() && !node.mounted.holds_volume(site)
            }
            _ => !node.shows(site, want.spec) && node.bare_bind(site).is_none(),
        });
        let mounts = [At, Below, DeviceMap, Hidden, SubPath].map(|at| node.mounted.at(site, at));
        Description {
            wanted: want.is_some(),
            desired,
            recorded: node.recorded.get(site).map_or("no".into(), |entry| recorded(site, entry)),
            mounts: mounts.into_iter().flatten().cloned().collect(),
            lacking,
            obstacle: self.obstacle(site),
        }
    }
}

fn recorded(site: &Site, entry: &Entry) -> String {
    let state = match (entry.phase, entry.standing) {
        (Phase::Up(Progress::Settled(_)), _) => "set up",
        (Phase::Up(_), _) => "being set up",
        (_, Standing::Missing) => "mount lost",
        (Phase::Unasked, _) => "driver not called yet",
        (Phase::Inherited, _) => "found on disk",
        (Phase::Uncertain, _) => "outcome uncertain",
        (Phase::Down, _) => "torn down",
    };
    match (&entry.fault, site) {
        (_, Site::Pod(_)) => "a directory".into(),
        (None, _) => format!("yes, {state}"),
        (Some(RecordFault::Missing), _) => "a directory with no record".into(),
        (Some(fault), _) => format!("a bad record: {fault}"),
    }
}
