//! What `manage` does for a pod's NFS, local, FC, iSCSI and FlexVolume volumes. They have no record
//! and no driver to wait for, so their steps run one after another at the pod's own directory.

use super::{Plan, Planner, Verified};
use crate::{PluginMount, PodUid, Step};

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
        let mount = PluginMount { has_namesake, ..PluginMount::new(pod, spec, None, had) };
        Some(Plan::Do(Step::MountPlugin(Box::new(mount)), Verified::None))
    }

    /// The step that comes before a pod's directory is removed.
    pub(super) fn unmount_plugins(&self) -> Option<Plan> {
        let is_due = self.node.manages()
            && self.dir.mode().is_none()
            && self.verified == Verified::CgroupEmpty;
        let pods = self.node.desired.all().filter(|pod| pod.needs_volumes());
        let wanted = pods.flat_map(|pod| self.node.managed_plugins(pod)).cloned();
        is_due.then(|| Plan::Do(Step::UnmountPlugins(wanted.collect()), Verified::Unmapped))
    }
}
