//! The terms in which the table describes a driver.

/// The handle of every shape's volume.
pub(super) const HANDLE: &str = "vol-data";

/// What one driver, in one of its modes, does on a node. kubelet's own work is not listed.
pub(super) struct Shape {
    pub(super) source: Source,
    /// Whether the driver has the capability `STAGE_UNSTAGE_VOLUME`.
    pub(super) stages: bool,
    pub(super) stage: &'static [Step],
    pub(super) publish: &'static [Step],
    /// What happens after the pod's init container has run, and before its other containers do.
    pub(super) boot: &'static [Step],
    /// What happens to a healthy volume under a running pod, such as an expansion.
    pub(super) upkeep: &'static [Step],
    /// A breakage, and the driver's way out of it.
    pub(super) recovery: &'static [Step],
    /// The findings that are true between the breakage and the last step of the recovery.
    pub(super) outage: &'static [&'static str],
    pub(super) unpublish: &'static [Step],
    pub(super) unstage: &'static [Step],
}

impl Shape {
    /// The mounts that staging leaves at or below the staging path, from the bottom up.
    pub(super) fn stage_mounts(&self) -> Vec<Place> {
        let mounted = self.stage.iter().filter_map(|step| match *step {
            Step::Mount(_, at) | Step::MountReadOnly(_, at) => Some(at),
            Step::Bind(_, at) | Step::BindReadOnly(_, at) => Some(at),
            _ => None,
        });
        mounted.filter(|at| matches!(at, Place::Stage | Place::InStage(_))).collect()
    }
}

/// How the pod asks for the volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// A claim with this access mode, which the pod mounts for writing.
    Claim(&'static str),
    /// A `ReadWriteMany` claim whose PersistentVolume has this mount option.
    Option(&'static str),
    /// The same, with the option in the volume attribute `mountOptions`, which only drivers read.
    Attribute(&'static str),
    /// A read-only inline volume.
    Inline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// `globalmount`.
    Stage,
    InStage(&'static str),
    BesideStage(&'static str),
    Target,
    InTarget(&'static str),
    /// In the pod's directory.
    InPod(&'static str),
    /// In kubelet's root.
    InRoot(&'static str),
    /// Outside the root.
    OnHost(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Filesystem {
    /// ext4 on a loop device, which is the same device at each mount.
    Disk,
    /// The same, with its image at this place.
    Image(Place),
    Fuse,
    /// A FUSE mount that no daemon serves until [`Step::StartDaemon`].
    UnservedFuse,
    /// NFS, SMB or CephFS. FUSE stands in for it, so that it is probed as they are.
    Share,
    /// A real tmpfs, or the stand-in for a share that has to hold files.
    Tmpfs,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Mount(Filesystem, Place),
    /// The filesystem itself is read-only, from its first moment.
    MountReadOnly(Filesystem, Place),
    Bind(Place, Place),
    /// A bind, and then a remount that makes only the bind read-only.
    BindReadOnly(Place, Place),
    Unmount(Place),
    /// A lazy unmount.
    Detach(Place),
    Write(Place),
    /// Removes a file or an empty directory.
    Remove(Place),
    StartDaemon(Place),
    KillDaemon(Place),
    /// The share that was mounted here answers ESTALE from now on.
    GoStale(Place),
    /// The claim and its PersistentVolume grow, which changes no mount.
    Grow,
}
