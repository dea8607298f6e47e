//! What is fixed for one history: the pods that can exist, their volumes, and the driver's ways.

use std::sync::Arc;

use fastrand::Rng;
use mountwarden_core::{
    Content, DirName, DriverName, Life, Lifecycle, ObjectRef, OwnershipPolicy, Pod, PodInfo,
    PodUid, PodVolume, Resolution, VolumeDir, VolumeHandle, VolumeId, VolumeMode, VolumeSpec,
};

/// The device of the node's own disk, which a bind from it shares.
pub(crate) const NODE_DISK: (u32, u32) = (8, 0);

/// The pods and the driver of one history.
#[derive(Clone, Debug)]
pub struct Cast {
    pub(crate) pods: Vec<Pod>,
    pub(crate) driver: DriverName,
    pub(crate) staging: Staging,
    /// The driver refuses a call while another for the volume runs, as CSI advises.
    pub(crate) locks: bool,
    /// The driver refuses to publish from a stage that is not mounted.
    pub(crate) checks_stage: bool,
    /// Volumes are binds from the node's own disk.
    pub(crate) same_disk: bool,
    /// Containers use subPaths.
    pub(crate) subpaths: bool,
    pub(crate) start: Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Staging {
    None,
    AtPath,
    BelowPath,
    MountsNothing,
}

/// What the root holds before the agent first runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    Empty,
    /// The first pod runs, set up by a kubelet that did not sync its records.
    Kubelet,
    /// The same, by a kubelet from before 1.24.
    OldKubelet,
}

#[allow(clippy::unwrap_used, reason = "the names are literals")]
impl Cast {
    /// Two pods that share one attachable, staged volume.
    pub fn two_pods_one_volume() -> Self {
        let mut cast = Self::without_pods(Staging::AtPath);
        let mut spec = cast.claim(0);
        spec.policy.attach_required = true;
        let volume = volume("data", spec);
        cast.pods = (0..2).map(|n| pod(n, vec![volume.clone()])).collect();
        cast
    }

    pub(crate) fn random(rng: &mut Rng) -> Self {
        use Staging::*;
        let staging = [None, AtPath, AtPath, AtPath, BelowPath, MountsNothing][rng.usize(..6)];
        let starts = [Start::Empty, Start::Empty, Start::Kubelet, Start::OldKubelet];
        let mut cast = Self {
            locks: rng.bool(),
            checks_stage: rng.bool(),
            same_disk: rng.bool(),
            subpaths: rng.u8(..4) == 0,
            start: starts[rng.usize(..4)],
            ..Self::without_pods(staging)
        };
        let claims: Vec<_> = (0..rng.usize(1..=2)).map(|n| cast.random_claim(n, rng)).collect();
        for n in 0..rng.usize(2..=3) {
            let mut volumes = vec![volume("data", claims[rng.usize(..claims.len())].clone())];
            match rng.u8(..6) {
                0 => volumes.push(volume("more", claims[rng.usize(..claims.len())].clone())),
                1 => volumes.push(volume("scratch", cast.inline(n))),
                2 => volumes = vec![volume("scratch", cast.inline(n))],
                _ => {}
            }
            cast.pods.push(pod(n, volumes));
        }
        cast
    }

    fn without_pods(staging: Staging) -> Self {
        Self {
            pods: Vec::new(),
            driver: DriverName::new("sim").unwrap(),
            staging,
            locks: true,
            checks_stage: false,
            same_disk: false,
            subpaths: false,
            start: Start::Empty,
        }
    }

    fn claim(&self, n: usize) -> VolumeSpec {
        let handle = VolumeHandle::new(&format!("vol{n}")).unwrap();
        let dir = DirName::new(&format!("pv{n}")).unwrap();
        VolumeSpec::new(VolumeId { driver: self.driver.clone(), handle }, dir)
    }

    fn random_claim(&self, n: usize, rng: &mut Rng) -> VolumeSpec {
        let mut spec = self.claim(n);
        spec.policy.attach_required = rng.bool();
        spec.policy.republish = rng.u8(..10) == 0;
        spec.grow_to = (rng.u8(..8) == 0).then_some(1 << 30);
        match rng.u8(..6) {
            0 => spec.mode = VolumeMode::Block,
            1 => (spec.fs_group, spec.ownership) = (Some(2000), Some(OwnershipPolicy::Always)),
            _ => {}
        }
        spec
    }

    fn inline(&self, pod: usize) -> VolumeSpec {
        let dir = DirName::new("scratch").unwrap();
        let id = VolumeId::inline(self.driver.clone(), &uid(pod), &dir);
        VolumeSpec { lifecycle: Lifecycle::Ephemeral, ..VolumeSpec::new(id, dir) }
    }

    /// Each of a pod's volumes, with its target.
    pub(crate) fn volumes(
        &self,
        pod: usize,
    ) -> impl Iterator<Item = (VolumeDir, &Arc<VolumeSpec>)> {
        let pod = &self.pods[pod];
        pod.volumes.iter().filter_map(|volume| match &volume.resolution {
            Resolution::Csi(spec) => Some((spec.target(&pod.info.uid).into(), spec)),
            _ => None,
        })
    }

    pub(crate) fn pod_at(&self, volume_dir: &VolumeDir) -> Option<usize> {
        self.pods.iter().position(|pod| volume_dir.pod() == Some(&pod.info.uid))
    }

    /// What a mount of the volume shows.
    pub(crate) fn content(&self, volume: &VolumeId) -> Content {
        let device = if self.same_disk { NODE_DISK } else { (7, 0) };
        Content { device, root: volume.handle.as_str().into() }
    }

    /// Whether staging this volume is meant to leave a mount.
    pub(crate) fn stage_mounts(&self, spec: &VolumeSpec) -> bool {
        matches!(self.staging, Staging::AtPath | Staging::BelowPath)
            && (spec.mode, spec.lifecycle) == (VolumeMode::Filesystem, Lifecycle::Persistent)
    }
}

#[allow(clippy::unwrap_used, reason = "the name is a literal")]
fn uid(pod: usize) -> PodUid {
    PodUid::new(&format!("p{pod}")).unwrap()
}

fn pod(n: usize, volumes: Vec<PodVolume>) -> Pod {
    let name = ObjectRef { namespace: "ns".into(), name: format!("p{n}") };
    let info = Arc::new(PodInfo { uid: uid(n), name, service_account: String::new() });
    Pod { info, life: Life::Active, running: false, volumes, details: Arc::default() }
}

fn volume(name: &str, spec: VolumeSpec) -> PodVolume {
    let claim = (spec.lifecycle == Lifecycle::Persistent).then(|| format!("claim-{}", spec.dir));
    PodVolume { name: name.into(), claim, resolution: Resolution::Csi(Arc::new(spec)) }
}
