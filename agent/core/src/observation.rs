//! What auditors see that pods, records and the mount table don't show. The core times it, names it
//! and repairs it as it does its own findings.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Content, FindingKind, ObjectRef, PodUid, Severity, VolumeDir, VolumeId};

/// What a finding is about. Together with its kind, this is its identity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Location {
    /// One of the reconciler's directories, which gives the pod, claim and volume.
    #[serde(rename = "Site")]
    VolumeDir(VolumeDir),
    /// Any other mount point, file or directory.
    Path(#[serde(with = "crate::path_bytes")] PathBuf),
}

impl Location {
    /// The directory, if it is one.
    pub fn dir(&self) -> Option<&VolumeDir> {
        match self {
            Self::VolumeDir(dir) => Some(dir),
            Self::Path(_) => None,
        }
    }
}

/// Whether one observation is enough for a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Certainty {
    /// A healthy node is never in this state, so it is a finding at once.
    Certain,
    /// Set-up or teardown passes through this state, so it is a finding once it outlasts the grace.
    Passing,
    /// No finding in itself. It adds its message to the finding of the same kind and location.
    Remark,
}

/// One thing that an auditor saw.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Observation {
    /// What is wrong.
    pub kind: FindingKind,
    /// Where.
    #[serde(rename = "place")]
    pub location: Location,
    /// Whether it is enough for a finding.
    #[serde(rename = "weight")]
    pub certainty: Certainty,
    /// A whole sentence, with no full stop. It holds no secret.
    pub message: String,
    /// The pod, where the location does not give it.
    pub pod: Option<PodUid>,
    /// The claim, where the location does not give it.
    pub claim: Option<ObjectRef>,
    /// The CSI volume, where the location does not give it.
    pub volume: Option<VolumeId>,
    /// The plugin of a volume that is not CSI's, such as `kubernetes.io/nfs`.
    pub plugin: Option<String>,
    /// The server behind a network filesystem.
    pub server: Option<String>,
    /// For an orphan's mount with no driver to ask: one plain unmount releases it, and loses no
    /// file.
    pub unmountable: bool,
    /// The id of the top mount at its location, if there is one.
    #[serde(default)]
    pub mount: Option<u64>,
    /// It names something that makes an unmount there fail.
    #[serde(default)]
    pub holds_mount: bool,
    /// The finding's severity, if the harm here differs from what is usual for its kind.
    #[serde(default)]
    pub severity: Option<Severity>,
    /// For a missing mount of a plugin that is not CSI: what it takes to mount it again.
    #[serde(default)]
    pub lost: Option<Box<LostMount>>,
}

/// A lost mount of an in-tree or FlexVolume volume, whether a pod's or the global one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LostMount {
    /// A pod whose spec describes the volume.
    pub pod: PodUid,
    /// The name of the volume's directory under that pod's.
    pub dir: String,
    /// What the pod had mounted, if that was seen.
    pub had: Option<Content>,
}

impl Observation {
    /// One that names nothing but its location.
    pub fn new(
        kind: FindingKind,
        location: Location,
        certainty: Certainty,
        message: String,
    ) -> Self {
        Self {
            kind,
            location,
            certainty,
            message,
            pod: None,
            claim: None,
            volume: None,
            plugin: None,
            server: None,
            unmountable: false,
            mount: None,
            holds_mount: false,
            severity: None,
            lost: None,
        }
    }

    /// The same observation, for a finding of this severity.
    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity: Some(severity), ..self }
    }
}

/// All that an auditor now sees in one scope. It replaces the last report for that scope.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AuditReport {
    /// The auditor's name for the scope, such as `probes` or `plugins/<pod>`.
    #[serde(rename = "field")]
    pub scope: String,
    /// Empty if all is well there.
    pub observations: Vec<Observation>,
}
