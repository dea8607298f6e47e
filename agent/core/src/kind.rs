//! The kinds of finding, with their fixed names.

use serde::{Deserialize, Serialize};

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal,)*) => {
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
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }
    };
}

kinds! {
    /// A pod's volume is not mounted, so its writes would land on the node's disk.
    MissingMount = "missing-mount",
    /// A volume in use has lost its global mount.
    MissingStage = "missing-stage",
    /// A pod's mount is a bind of the bare staging directory.
    WrongDevice = "wrong-device",
    /// A probe gets an error that means that the mount's server or daemon has dropped it.
    DeadMount = "dead-mount",
    /// A probe gets no answer in time.
    HungMount = "hung-mount",
    /// The filesystem went read-only under a pod that writes.
    ReadOnly = "read-only",
    /// Mounts are piled on one path.
    StackedMount = "stacked-mount",
    /// The namespace is heading for `fs.mount-max`.
    MountLimit = "mount-limit",
    /// A running container holds another mount than the host has for its volume.
    StaleContainer = "stale-container",
    /// Another namespace still holds a volume that the host released.
    PinnedMount = "pinned-mount",
    /// A released volume's block device is still held.
    DeviceBusy = "device-busy",
    /// A mounted volume's block device has been detached.
    DeviceGone = "device-gone",
    /// A subPath bind points at a deleted or replaced source.
    StaleSubpath = "stale-subpath",
    /// A volume is still mounted for a pod that is gone.
    OrphanMount = "orphan-mount",
    /// A record or directory is left for a pod that is gone.
    OrphanRecord = "orphan-record",
    /// A volume is staged, and no pod wants it.
    OrphanStage = "orphan-stage",
    /// A record is missing, empty or corrupt.
    BadRecord = "bad-record",
    /// Files lie in an unmounted target.
    StrayData = "stray-data",
    /// A pod has long waited for a volume.
    StuckVolume = "stuck-volume",
    /// A volume that its pod no longer needs won't go.
    StuckTeardown = "stuck-teardown",
    /// The Node lists a volume as in use, and nothing here uses it.
    StuckInUse = "stuck-in-use",
    /// Work waits for a driver that is not registered.
    DriverMissing = "driver-missing",
}
