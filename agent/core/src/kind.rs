//! The kinds of finding. Each has one entry here, a detector, and a section in `docs/findings.md`.

use serde::{Deserialize, Serialize};

/// How grave a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Severity {
    /// Worth knowing. It fails no check, and never pages.
    Notice,
    /// It wastes something, holds something up, or will do harm later.
    Warning,
    /// A running pod is losing data, or can't reach it.
    Critical,
}

impl Severity {
    /// Its name in JSON and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Notice => "notice",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// Where the agent looks for the cause of a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CauseKind {
    /// The process that last mounted at the finding's path.
    Mount,
    /// The process that last unmounted there, or that covered the path with another mount.
    Unmount,
    /// The process that remounted it read-only.
    RemountReadOnly,
    /// A process or another mount namespace that holds the mount.
    Holder,
    /// kubelet's Events for the pod, and the VolumeAttachment's error.
    InKubeletEvents,
    /// The agent looks for none.
    Unknown,
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal, $severity:ident, cause: $cause:ident,
        has_remedy: $remedy:literal, state: $state:literal, advice: $advice:literal;)*) => {
        /// What is wrong.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum FindingKind {
            $($(#[$doc])* $kind,)*
        }

        impl FindingKind {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// Its name in flags, JSON and metrics.
            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }

            /// How grave it usually is. An auditor may judge one finding otherwise.
            pub fn severity(self) -> Severity {
                match self { $(Self::$kind => Severity::$severity,)* }
            }

            /// Where to look for its cause.
            pub fn cause(self) -> CauseKind {
                match self { $(Self::$kind => CauseKind::$cause,)* }
            }

            /// Whether some findings of this kind can be repaired.
            pub fn has_remedy(self) -> bool {
                match self { $(Self::$kind => $remedy,)* }
            }

            /// The words that follow the subject in its message, unless its detector gives others.
            pub fn state(self) -> &'static str {
                match self { $(Self::$kind => $state,)* }
            }

            /// What a person should do about it.
            pub fn advice(self) -> &'static str {
                match self { $(Self::$kind => $advice,)* }
            }
        }
    };
}

kinds! {
    /// A pod's volume is not mounted, so its writes would land on the node's disk.
    MissingMount = "missing-mount", Critical, cause: Unmount, has_remedy: true,
        state: "is not mounted on the host, so a container that starts now writes to the node's \
            disk",
        advice: "Copy out any files that lie at the path. Then replace the pod, or restart its \
            containers once the volume is mounted again. If the driver answers OK and nothing \
            appears, give it this root directory with Bidirectional mount propagation, or name it \
            in --no-mount-driver if it mounts nothing by design.";
    /// A volume in use has lost its global mount.
    MissingStage = "missing-stage", Warning, cause: Unmount, has_remedy: true,
        state: "has lost its global mount",
        advice: "Pods keep the mounts that they have, but a new one may get the bare directory. \
            Start none on this volume until it is staged again, as it is after its last pod here \
            has gone.";
    /// A pod's mount is a bind of the bare staging directory.
    WrongDevice = "wrong-device", Critical, cause: Mount, has_remedy: true,
        state: "is a bind of the bare staging directory, so writes to it land on the node's \
            disk",
        advice: "Pause the pod's writes and copy out what it wrote before you stop it, since the \
            unstage may erase that. Reach the files through `mount --bind --make-private` of the \
            directory above the staging directory, because that path shows the volume whenever it \
            is staged. Then find out why the driver staged nothing.";
    /// A probe gets an error that means that the mount's server or daemon has dropped it.
    DeadMount = "dead-mount", Critical, cause: Unknown, has_remedy: true,
        state: "answers with an error",
        advice: "Bring back the server or the FUSE daemon. The old mount seldom recovers, so then \
            replace every pod on this node that uses the volume.";
    /// A probe gets no answer in time.
    HungMount = "hung-mount", Critical, cause: Unknown, has_remedy: true,
        state: "does not answer",
        advice: "Check the server and the network to it: a hard mount goes on when they return. \
            Do not force an unmount, which drops unwritten data, and keep df and ls away from the \
            path.";
    /// The filesystem went read-only under a pod that writes.
    ReadOnly = "read-only", Critical, cause: RemountReadOnly, has_remedy: false,
        state: "has gone read-only",
        advice: "Look in the kernel's log for the I/O error, and fix its cause. Then stop every \
            pod that uses the volume, so that it is checked and mounted afresh. Do not remount it \
            writable.";
    /// Mounts are stacked on one path.
    StackedMount = "stacked-mount", Warning, cause: Mount, has_remedy: false,
        state: "has mounts stacked on one path",
        advice: "Find what mounts there, often a container that restarts with Bidirectional \
            propagation, and stop that. Unmount nothing by hand: the top mount may be the only one \
            that works, and an unmount can propagate to other pods.";
    /// The namespace is heading for `fs.mount-max`.
    MountLimit = "mount-limit", Warning, cause: Unknown, has_remedy: false,
        state: "is heading for fs.mount-max",
        advice: "At the limit no container can start. Find what leaks mounts, starting with any \
            stacked-mount finding. Raising fs.mount-max only buys time.";
    /// A running container holds another mount than the host has for its volume.
    StaleContainer = "stale-container", Critical, cause: Mount, has_remedy: true,
        state: "is another mount in a container than on the host",
        advice: "If a container holds the bare directory, pause its writes and copy out what it \
            wrote there, through the container. Then restart the containers named, or replace the \
            pod. With HostToContainer mount propagation, a container follows the host's later \
            mounts.";
    /// Another namespace still holds a volume that the host released.
    PinnedMount = "pinned-mount", Warning, cause: Unknown, has_remedy: false,
        state: "is released, and another namespace still holds it",
        advice: "Restart the holder, and do not detach the volume before. Unmount a path only if \
            the message names no holder: a holder's path is in its own namespace, and may lead to \
            another mount on the host. A pod that mounts kubelet's root, or a directory above it, \
            needs HostToContainer mount propagation.";
    /// A released volume's block device is still held.
    DeviceBusy = "device-busy", Warning, cause: Unknown, has_remedy: false,
        state: "is released, and its device is still held",
        advice: "Do not detach the volume or use it on another node yet. Stop the holder, or take \
            down the device that is built on it.";
    /// A mounted volume's block device has been detached.
    DeviceGone = "device-gone", Critical, cause: Unknown, has_remedy: false,
        state: "is mounted, and its device has been detached",
        advice: "Nothing that the pod writes is saved. Stop it, find out who detached the volume, \
            and check the filesystem before it is used again.";
    /// A subPath bind points at a deleted or replaced source.
    StaleSubpath = "stale-subpath", Notice, cause: Unknown, has_remedy: false,
        state: "has a subPath whose source was deleted or replaced",
        advice: "The container still sees the old file. If it writes there, copy the file out \
            through the container, which has the only copy. Then replace the pod to pick up the \
            new one, or mount the whole volume, which follows updates.";
    /// A volume is still mounted for a pod that is gone.
    OrphanMount = "orphan-mount", Warning, cause: Holder, has_remedy: true,
        state: "is still mounted, and the pod is gone",
        advice: "Use `mountwarden repair`, which checks first that the unmount takes nothing from \
            another pod or from kubelet. Do not delete the directory: it holds the volume's \
            files.";
    /// A record or directory is left for a pod that is gone.
    OrphanRecord = "orphan-record", Warning, cause: Unknown, has_remedy: true,
        state: "is left on disk, and the pod is gone",
        advice: "Use `mountwarden repair`. Do not delete vol_data.json by hand: if kubelet still \
            needs it, the volume can't be unmounted or detached until kubelet restarts.";
    /// A volume is staged, and no pod wants it.
    OrphanStage = "orphan-stage", Warning, cause: Unknown, has_remedy: true,
        state: "is staged, and no pod here wants it",
        advice: "Do not detach the volume until its driver has unstaged it.";
    /// A record is missing, empty or corrupt.
    BadRecord = "bad-record", Warning, cause: Unknown, has_remedy: true,
        state: "has no usable vol_data.json",
        advice: "Write its driverName and volumeHandle there, so that the driver can release it. \
            If nothing is mounted and the volume can't be known, delete the file.";
    /// Files lie in an unmounted target.
    StrayData = "stray-data", Warning, cause: Unmount, has_remedy: true,
        state: "is not mounted, and files lie in its place",
        advice: "These files are on the node's disk, and not in the volume. Move them to a safe \
            place before the pod is deleted, since a driver's unpublish may erase them. Reach them \
            through `mount --bind --make-private` of the directory above, because the path itself, \
            like a bind that is not private, shows the volume's own files once it is mounted.";
    /// A pod has long waited for a volume.
    StuckVolume = "stuck-volume", Warning, cause: InKubeletEvents, has_remedy: false,
        state: "has long been waited for",
        advice: "Remove the obstacle that the message gives: start the driver, create the missing \
            claim or Secret, or fix the attachment. Set-up is then tried again without help.";
    /// A volume that its pod no longer needs won't go.
    StuckTeardown = "stuck-teardown", Warning, cause: Holder, has_remedy: true,
        state: "is no longer needed, and won't go",
        advice: "Remove the obstacle that the message gives: stop the process that holds the \
            mount, or start the driver. Teardown is then tried again without help. Do not \
            force-delete the pod: that leaves the volume mounted.";
    /// The Node lists a volume as in use, and nothing here uses it.
    StuckInUse = "stuck-in-use", Warning, cause: Unknown, has_remedy: false,
        state: "is in the Node's volumesInUse, and nothing here uses it",
        advice: "The volume can't be detached while it is listed. Restart kubelet, which builds \
            the list afresh and leaves containers running.";
    /// Work waits for a driver that is not registered.
    DriverMissing = "driver-missing", Warning, cause: Unknown, has_remedy: false,
        state: "is not registered, and work waits for it",
        advice: "Look in `mountwarden status` for a registration that has failed, and fix its \
            cause. If there is none, start the driver's node plugin, and check that it registers \
            in this root's plugins_registry.";
    /// A pod's mount shows another volume's storage, or has been replaced by something else.
    WrongVolume = "wrong-volume", Critical, cause: Mount, has_remedy: false,
        state: "shows other storage than was asked for",
        advice: "Stop the pods that write there, and delete no file and no claim: what they see may \
            be another volume's. Then find out why the driver, or the process named, mounted it.";
    /// PersistentVolumes have one handle and different attributes.
    DuplicateHandle = "duplicate-handle", Warning, cause: Unknown, has_remedy: false,
        state: "shares its volumeHandle with another PersistentVolume",
        advice: "Give each PersistentVolume a volumeHandle of its own. Set the reclaim policy to \
            Retain before you delete one to make it again, and check where its pods have written.";
    /// A volume that was asked for read-only is mounted writable.
    WrongMode = "wrong-mode", Warning, cause: Mount, has_remedy: false,
        state: "is asked for read-only, and is mounted writable",
        advice: "Set readOnly on each container's volumeMount, which the runtime enforces. Do not \
            remount the volume, which other pods may be writing to.";
    /// A filesystem is much smaller than its volume and its device.
    WrongSize = "wrong-size", Notice, cause: Unknown, has_remedy: false,
        state: "has a filesystem that is smaller than the volume",
        advice: "The filesystem was not grown after an expansion, a clone or a restore. Raise the \
            claim's request a little, so that the driver grows it.";
    /// ext4 has met an error since it was mounted.
    FilesystemError = "filesystem-error", Critical, cause: Unknown, has_remedy: false,
        state: "has met a filesystem error",
        advice: "Look in the kernel's log for the error, and fix its cause. Then stop every pod \
            that uses the volume, so that it is checked and mounted afresh. Never run fsck on it \
            while it is mounted.";
    /// A filesystem has stayed frozen, so that its writers wait.
    FrozenFilesystem = "frozen-filesystem", Warning, cause: Unknown, has_remedy: false,
        state: "is frozen",
        advice: "Check that no backup or snapshot of the volume is still being taken. Then thaw it \
            with `fsfreeze --unfreeze` on the path, and do not trust a backup that was cut short.";
    /// A filesystem has free bytes and no free inode.
    OutOfInodes = "out-of-inodes", Warning, cause: Unknown, has_remedy: false,
        state: "has no free inode",
        advice: "Expand the claim, which adds inodes, or have the application remove the small \
            files that it no longer needs.";
    /// The runtime was asked to create a container on a volume that is missing, wrong or dead.
    UnsafeStart = "unsafe-start", Critical, cause: Unmount, has_remedy: false,
        state: "is missing, wrong or dead, and a container was to start on it",
        advice: "If the container was refused, nothing is lost: bring the volume back or replace \
            the pod, and kubelet starts it by itself. If it was started, pause its writes, and \
            copy out through the container what it wrote there.";
}
