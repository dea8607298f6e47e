//! How grave each kind of finding is, what it means, and what to do. `docs/findings.md` says more.

use mountwarden_core::FindingKind::{self, *};

pub(super) const PASSING: &str =
    "set-up or teardown passes through this state, so look again in a few minutes";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    /// Worth knowing. It fails no check, and never pages.
    Notice,
    /// It wastes something, holds something up, or will do harm later.
    Warning,
    /// A running pod is losing data, or can't reach it.
    Critical,
}

impl Severity {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Notice => "notice",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

pub(crate) fn severity(kind: FindingKind) -> Severity {
    match kind {
        MissingMount | WrongDevice | DeadMount | HungMount | ReadOnly | StaleContainer
        | DeviceGone => Severity::Critical,
        MissingStage | StackedMount | MountLimit | PinnedMount | DeviceBusy | OrphanMount
        | OrphanRecord | OrphanStage | BadRecord | StrayData | StuckVolume | StuckTeardown
        | StuckInUse | DriverMissing => Severity::Warning,
        StaleSubpath => Severity::Notice,
    }
}

/// What follows a finding's subject, where no auditor has put it in words.
pub(super) fn state(kind: FindingKind) -> &'static str {
    match kind {
        MissingMount => "is not mounted, so writes to it land on the node's disk",
        MissingStage => "has lost its global mount",
        WrongDevice => {
            "is a bind of the bare staging directory, so writes to it land on the node's disk"
        }
        DeadMount => "answers with an error",
        HungMount => "does not answer",
        ReadOnly => "has gone read-only",
        StackedMount => "has mounts piled on one path",
        MountLimit => "is heading for fs.mount-max",
        StaleContainer => "is another mount in a container than on the host",
        PinnedMount => "is released, and another namespace still holds it",
        DeviceBusy => "is released, and its device is still held",
        DeviceGone => "is mounted, and its device has been detached",
        StaleSubpath => "has a subPath whose source was deleted or replaced",
        OrphanMount => "is still mounted, and the pod is gone",
        OrphanRecord => "is left on disk, and the pod is gone",
        OrphanStage => "is staged, and no pod here wants it",
        BadRecord => "has no usable vol_data.json",
        StrayData => "is not mounted, and files lie in its place",
        StuckVolume => "has long been waited for",
        StuckTeardown => "is no longer needed, and won't go",
        StuckInUse => "is in the Node's volumesInUse, and nothing here uses it",
        DriverMissing => "is not registered, and work waits for it",
    }
}

pub(super) fn advice(kind: FindingKind) -> &'static str {
    match kind {
        MissingMount => {
            "Copy out any files that lie at the path. Then replace the pod, or restart its \
             containers once the volume is mounted again. If the driver answers OK and nothing \
             appears, give it this root directory with Bidirectional mount propagation, or name it \
             in --no-mount-driver if it mounts nothing by design."
        }
        MissingStage => {
            "Pods keep the mounts that they have, but a new one may get the bare directory. Start \
             none on this volume until it is staged again, as it is after its last pod here has gone."
        }
        WrongDevice => {
            "Stop the pod, and look in the staging directory, or in the root's `rescued`, for what \
             it wrote. Then find out why the driver staged nothing."
        }
        DeadMount => {
            "Bring back the server or the FUSE daemon. The old mount seldom recovers, so then \
             replace every pod on this node that uses the volume."
        }
        HungMount => {
            "Check the server and the network to it: a hard mount goes on when they return. Do not \
             force an unmount, which drops unwritten data, and keep df and ls away from the path."
        }
        ReadOnly => {
            "Look in the kernel's log for the I/O error, and mend its cause. Then stop every pod \
             that uses the volume, so that it is checked and mounted afresh. Do not remount it \
             writable."
        }
        StackedMount => {
            "Find what mounts there, often a container that restarts with Bidirectional \
             propagation. Stop that, and then unmount the upper ones when nothing uses them."
        }
        MountLimit => {
            "At the limit no container can start. Find what leaks mounts, starting with any \
             stacked-mount finding. Raising fs.mount-max only buys time."
        }
        StaleContainer => {
            "Restart the containers named, or replace the pod. With HostToContainer mount \
             propagation, a container follows the host's later mounts."
        }
        PinnedMount => {
            "Restart the holder, and do not detach the volume before. A pod that mounts kubelet's \
             root, or a directory above it, needs HostToContainer mount propagation."
        }
        DeviceBusy => {
            "Do not detach the volume or use it on another node yet. Stop the holder, or take down \
             the device that is built on it."
        }
        DeviceGone => {
            "Nothing that the pod writes is saved. Stop it, find out who detached the volume, and \
             check the filesystem before it is used again."
        }
        StaleSubpath => {
            "The container still sees the old file. Replace the pod to pick up the new one, or \
             mount the whole volume, which follows updates."
        }
        OrphanMount => {
            "Use `mountwarden repair`, which checks first that the unmount takes nothing from \
             another pod or from kubelet. Do not delete the directory: it holds the volume's files."
        }
        OrphanRecord => {
            "Use `mountwarden repair`. Do not delete vol_data.json by hand: if kubelet still needs \
             it, the volume can't be unmounted or detached until kubelet restarts."
        }
        OrphanStage => "Do not detach the volume until its driver has unstaged it.",
        BadRecord => {
            "Write its driverName and volumeHandle there, so that the driver can release it. If \
             nothing is mounted and the volume can't be known, delete the file."
        }
        StrayData => {
            "These files are on the node's disk, and not in the volume. Move them to a safe place \
             before the pod is deleted, since a driver's unpublish may erase them. Files beneath a \
             mount show in a plain `mount --bind` of the directory above."
        }
        StuckVolume => "Mend what the message names. Set-up is tried again without help.",
        StuckTeardown => {
            "Mend what the message names. Teardown is tried again without help. Do not force-delete \
             the pod: that leaves the volume mounted."
        }
        StuckInUse => {
            "The volume can't be detached while it is listed. Restart kubelet, which builds the \
             list afresh and leaves containers running."
        }
        DriverMissing => {
            "Start the driver's node plugin, and check that it registers in this root's \
             plugins_registry."
        }
    }
}
