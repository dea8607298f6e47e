//! What `manage` does for a pod's NFS, local, FC, iSCSI and FlexVolume volumes. They have no record
//! and no driver to wait for, so their steps run one after another at the pod's own directory.

use super::{Plan, Planner, Verified};
use crate::{PluginMount, PluginSpec, Pod, PodUid, Step};

impl Planner<'_> {
    /// Mounts the first volume that the pod needs and lacks, if there is one.
    pub(super) fn mount_plugin(&self, uid: &PodUid) -> Option<Plan> {
        let node = self.node;
        let pod = node.desired.pod(uid).filter(|pod| pod.needs_volumes())?;
        let spec =
            node.managed_plugins(pod).find(|it| node.mounted.volume_of(uid, &it.dir).is_none())?;
        let had = node.lost_mounts.get(uid).and_then(|lost| lost.get(&spec.dir)).cloned();
        let mut others = node.desired.all_known().flat_map(|pod| node.managed_plugins(pod));
        let has_namesake =
            others.any(|it| it.dir == spec.dir && it.kind == spec.kind && it.source != spec.source);
        let has_sharer = node.desired.all_known().any(|other| {
            node.managed_plugins(other).any(|it| {
                (&it.dir, &it.source) == (&spec.dir, &spec.source) && self.has_had(other, it)
            })
        });
        let mount =
            PluginMount { has_namesake, has_sharer, ..PluginMount::new(pod, spec, None, had) };
        Some(Plan::Do(Step::MountPlugin(Box::new(mount)), Verified::None))
    }

    /// Whether a pod has a volume, or has only lost its own mount of it.
    fn has_had(&self, pod: &Pod, spec: &PluginSpec) -> bool {
        let (node, uid) = (self.node, &pod.info.uid);
        node.mounted.volume_of(uid, &spec.dir).is_some()
            || node.lost_mounts.get(uid).is_some_and(|lost| lost.contains_key(&spec.dir))
    }

    /// The step that comes before a pod's directory is removed.
    pub(super) fn unmount_plugins(&self) -> Option<Plan> {
        let is_due = self.node.manages()
            && self.dir.mode().is_none()
            && self.verified == Verified::CgroupEmpty;
        let pods = self.node.desired.all().filter(|pod| pod.needs_volumes());
        let wanted = pods
            .flat_map(|pod| self.node.managed_plugins(pod).filter(|it| self.has_had(pod, it)))
            .cloned();
        is_due.then(|| Plan::Do(Step::UnmountPlugins(wanted.collect()), Verified::Unmapped))
    }
}
