//! What the watches, lookups and expansion checks send to the populator.

use mountwarden_core::{DirName, ObjectRef, PodUid};

use crate::{ApiError, request::PodRequest, resolve::VolumeObjects};

/// A claim, and the volume that it is bound to.
pub(super) type Binding = (ObjectRef, DirName);

pub(super) enum Message {
    /// A list of pods begins. A pod that is not applied again before `PodListDone` is gone.
    PodListStarted,
    PodApplied(PodRequest),
    PodDeleted(PodRequest),
    PodListDone,
    /// Changes to pods are being missed. A new list will follow.
    PodWatchFailed(ApiError),
    /// An attempt to read the objects behind a pod's volume has ended.
    LookupDone(PodUid, String, Box<Result<VolumeObjects, String>>),
    /// A CSIDriver is new or has changed.
    DriversChanged,
    /// A volume is larger than its claim was known to show.
    VolumeGrew {
        binding: Binding,
        volume: u64,
        claim: u64,
    },
    /// This node has expanded a claim's volume.
    Resized(ObjectRef, u64),
}
