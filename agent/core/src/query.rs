//! Plain looks at the stores, for those who audit and trace beside the reconciler.

use crate::{
    Content, DriverName, FindingKind, Found, Location, Mount, ObjectRef, Observation, Pod, PodUid,
    Position, Reconciler, VolumeDir, VolumeId, VolumeSpec, plan::Unwanted,
};

impl Reconciler {
    /// Whether every pod of the node is known at this moment.
    pub fn knows_all_pods(&self) -> bool {
        self.node.lists_all_pods()
    }

    /// Whether no pod wants a volume, and nothing of it is or may be left on the node.
    pub fn is_clear_of(&self, volume: &VolumeId) -> bool {
        let node = &self.node;
        let is_unnamed =
            |dir: &VolumeDir| !matches!(dir, VolumeDir::Pod(_)) && node.volume_at(dir).is_none();
        node.lists_all_pods()
            && !node.volumes.contains_key(volume)
            && !node.mounted.dirs().any(is_unnamed)
    }

    /// The pods that are in the source.
    pub fn listed_pods(&self) -> impl Iterator<Item = &Pod> {
        self.node.desired.all()
    }

    /// The pod of this UID, if it is in the source.
    pub fn listed_pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.node.desired.pod(uid)
    }

    /// Whether a pod of this name is in the source, or has left volumes behind.
    pub fn knows_name(&self, name: &ObjectRef) -> bool {
        self.node.desired.named(name).next().is_some()
    }

    /// Whether a pod has processes: by its cgroup, and failing that by its status.
    pub fn runs(&self, pod: &Pod) -> bool {
        self.node.runs(pod)
    }

    /// The drivers that are declared to publish with no mount on the host.
    pub fn no_mount_drivers(&self) -> impl Iterator<Item = &DriverName> {
        self.node.config.no_mount_drivers.iter()
    }

    /// The CSI volumes that kubelet lists in the Node's `volumesInUse`, as last read.
    pub fn volumes_in_use(&self) -> impl Iterator<Item = &VolumeId> {
        self.node.in_use.iter()
    }

    /// All that auditors see, whether or not it has lasted.
    pub fn observed_now(&self) -> impl Iterator<Item = &Observation> {
        let observed = &self.node.observed;
        observed.keys().filter_map(|key| observed.get(key)).map(|(seen, _)| seen)
    }

    /// What auditors see of one kind at one place, whether or not it has lasted.
    pub fn observed_at(&self, kind: FindingKind, location: &Location) -> Option<&Observation> {
        self.node.observed.get(&(kind, location.clone())).map(|(seen, _)| seen)
    }

    /// Every directory that is on disk, as far as the reconciler knows.
    pub fn dirs(&self) -> impl Iterator<Item = &VolumeDir> {
        self.node.recorded.dirs()
    }

    /// The kernel's mounts at one position of a directory.
    pub fn mounts_at(&self, dir: &VolumeDir, position: Position) -> impl Iterator<Item = &Mount> {
        self.node.mounted.at(dir, position)
    }

    /// Whether a volume's driver is declared to publish with no mount on the host.
    pub fn mounts_nothing(&self, volume: &VolumeId) -> bool {
        self.node.mounts_nothing(volume)
    }

    /// Whether staging a volume is known to mount something. Not every driver's does.
    pub fn stage_mounts(&self, volume: &VolumeId) -> bool {
        self.node.volumes.get(volume).is_some_and(|volume| volume.stage_mounts)
    }

    /// What each pod that needs a volume asks of it.
    pub fn specs_of<'a>(&'a self, volume: &'a VolumeId) -> impl Iterator<Item = &'a VolumeSpec> {
        self.node.desired.wants_of(volume).map(|want| &**want.spec)
    }

    /// The directories that have a mount with exactly this content.
    pub fn dirs_showing(&self, content: &Content) -> impl Iterator<Item = &VolumeDir> {
        self.node.mounted.showing(content)
    }

    /// The directories in which a volume is staged.
    pub fn stages_of(&self, volume: &VolumeId) -> impl Iterator<Item = &VolumeDir> {
        self.node.recorded.stages_of(volume)
    }

    /// The last claim that was seen to stand for a volume.
    pub fn claim_of(&self, volume: &VolumeId) -> Option<&ObjectRef> {
        self.node.volumes.get(volume)?.claim.as_ref()
    }

    /// Whether a look at the disk shows what the reconciler holds. If not, tell it
    /// [`Input::Suspect`](crate::Input::Suspect).
    pub fn agrees(&self, dir: &VolumeDir, found: &Found) -> bool {
        let entry = self.node.recorded.get(dir).filter(|it| it.is_symlink == found.is_symlink);
        entry.is_some_and(|entry| match &found.record {
            Ok(record) => entry.fault.is_none() && entry.identity() == Some(record),
            Err(fault) => entry.fault.as_ref() == Some(fault),
        })
    }

    /// Why the reconciler works on a directory, in a few words.
    pub fn motive(&self, dir: &VolumeDir) -> String {
        let node = &self.node;
        let pod = dir.pod().map(|uid| node.desired.pod(uid));
        match (node.want_at(dir), node.recorded.get(dir), pod) {
            (Some(want), ..) => format!("pod {} needs it", want.pod.info.name),
            (None, None, _) => "it is not known yet".into(),
            (None, Some(entry), pod) => match (Unwanted::prove(node, dir, entry), pod) {
                (Err(wait), _) => wait.to_string(),
                (Ok(_), Some(Some(_))) => "its pod no longer needs it".into(),
                (Ok(_), Some(None)) => "its pod is gone".into(),
                (Ok(_), None) => "no pod needs it".into(),
            },
        }
    }
}
