//! What auditors see that the three stores don't show. The core times it, names it and repairs it
//! as it does its own findings.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{FindingKind, ObjectRef, PodUid, Site, VolumeId};

/// What a finding is about. Together with its kind, this is its identity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Place {
    /// One of the reconciler's sites, which gives the pod, claim and volume.
    Site(Site),
    /// Any other mount point, file or directory.
    Path(#[serde(with = "crate::path_bytes")] PathBuf),
}

impl Place {
    /// The site, if it is one.
    pub fn site(&self) -> Option<&Site> {
        match self {
            Self::Site(site) => Some(site),
            Self::Path(_) => None,
        }
    }
}

/// How much one look shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Weight {
    /// A healthy node is never in this state, so it is a finding at once.
    Certain,
    /// Set-up or teardown passes through this state, so it is a finding once it outlasts the grace.
    Passing,
    /// No finding in itself. It adds its message to the finding of the same kind and place.
    Remark,
}

/// One thing that an auditor saw.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Observation {
    /// What is wrong.
    pub kind: FindingKind,
    /// Where.
    pub place: Place,
    /// How much it shows.
    pub weight: Weight,
    /// A whole sentence, with no full stop. It holds no secret.
    pub message: String,
    /// The pod, where the place does not give it.
    pub pod: Option<PodUid>,
    /// The claim, where the place does not give it.
    pub claim: Option<ObjectRef>,
    /// The CSI volume, where the place does not give it.
    pub volume: Option<VolumeId>,
    /// The plugin of a volume that is not CSI's, such as `kubernetes.io/nfs`.
    pub plugin: Option<String>,
    /// The server behind a network filesystem.
    pub server: Option<String>,
    /// For an orphan's mount with no driver to ask: one plain unmount releases it, and loses no
    /// file.
    pub unmountable: bool,
    /// The id of the top mount at its place, if there is one.
    #[serde(default)]
    pub mount: Option<u64>,
    /// It names something that makes an unmount there fail.
    #[serde(default)]
    pub holds_mount: bool,
}

impl Observation {
    /// One that names nothing but its place.
    pub fn new(kind: FindingKind, place: Place, weight: Weight, message: String) -> Self {
        Self {
            kind,
            place,
            weight,
            message,
            pod: None,
            claim: None,
            volume: None,
            plugin: None,
            server: None,
            unmountable: false,
            mount: None,
            holds_mount: false,
        }
    }
}

/// All that an auditor now sees in one field of view. It replaces the last account of that field.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Account {
    /// The auditor's name for the field, such as `probes` or `plugins/<pod>`.
    pub field: String,
    /// Empty if all is well there.
    pub observations: Vec<Observation>,
}
