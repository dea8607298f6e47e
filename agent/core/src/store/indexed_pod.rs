//! A pod whose volumes are found by their directory, at a cost that does not grow with their number.

use std::{ops::Deref, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};

use crate::{Pod, PodVolume, Target, VolumeSpec};

/// It is stored as the pod alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Pod")]
pub(crate) struct IndexedPod {
    pod: Pod,
    /// The positions of its volumes, in the order of their directories and then of the spec.
    by_dir: Box<[usize]>,
}

impl IndexedPod {
    /// The entries of its `volumes` that have a directory of this name.
    pub(crate) fn volumes_in<'a>(
        &'a self,
        dir: &str,
    ) -> impl Iterator<Item = &'a PodVolume> + use<'a> {
        let volume = |at: &usize| &self.pod.volumes[*at];
        let from = &self.by_dir[self.by_dir.partition_point(|at| volume(at).dir() < Some(dir))..];
        from[..from.partition_point(|at| volume(at).dir() == Some(dir))].iter().map(volume)
    }

    /// One publication serves a claim that is named twice, so it is writable if either name is.
    pub(crate) fn spec_at(&self, target: &Target) -> Option<&Arc<VolumeSpec>> {
        let specs = self.volumes_in(target.dir.as_str()).filter_map(PodVolume::spec);
        specs.filter(|spec| spec.mode == target.mode).min_by_key(|spec| spec.read_only)
    }
}

impl From<Pod> for IndexedPod {
    fn from(pod: Pod) -> Self {
        let mut by_dir = Box::from_iter(0..pod.volumes.len());
        by_dir.sort_by_key(|&at| pod.volumes[at].dir());
        Self { pod, by_dir }
    }
}

impl Deref for IndexedPod {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}

impl Serialize for IndexedPod {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.pod.serialize(serializer)
    }
}
