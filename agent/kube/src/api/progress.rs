//! One volume of one pod, on its way from unread to resolved.

use std::sync::Arc;

use mountwarden_core::{Life, Resolution};

use super::{lookup::Lookups, message::Binding};
use crate::{
    request::{PodRequest, VolumeRequest},
    resolve::{Need, Read, VolumeObjects},
    task::Task,
};

/// How far one volume of one pod has got.
pub(super) struct Progress {
    pub(super) objects: VolumeObjects,
    pub(super) resolution: Resolution,
    pub(super) lookup: Option<Task>,
    pub(super) check: Option<Arc<Task>>,
}

impl Progress {
    pub(super) fn begin(
        lookups: &Arc<Lookups>,
        pod: &Arc<PodRequest>,
        request: &VolumeRequest,
        may_read: bool,
    ) -> Self {
        let objects = VolumeObjects::default();
        let resolution = lookups.resolver.resolve(pod, request, &objects).unwrap_or_else(|need| {
            let object = match need {
                Need::Claim(_) | Need::Volume(_) => "claim",
                Need::Driver(_) => "CSIDriver",
                Need::CsiNode => "node's CSINode",
            };
            Resolution::Unknown(format!("its {object} has not been read"))
        });
        let mut progress = Self { objects, resolution, lookup: None, check: None };
        if may_read && !progress.is_resolved() {
            progress.lookup = Some(Task::spawn(lookups.clone().run(pod.clone(), request.clone())));
        }
        progress
    }

    pub(super) fn is_resolved(&self) -> bool {
        !matches!(self.resolution, Resolution::Blocked(_) | Resolution::Unknown(_))
    }

    /// Works from the objects at hand and the newest CSIDriver. A resolved volume stays resolved.
    pub(super) fn resolve(&mut self, lookups: &Lookups, pod: &PodRequest, request: &VolumeRequest) {
        let resolver = lookups.resolver;
        let known = std::mem::take(&mut self.objects.driver);
        let newest = match resolver.resolve(pod, request, &self.objects) {
            Err(Need::Driver(name)) => lookups.drivers.cached(name.as_str()),
            _ => Read::Unread,
        };
        // While a driver is being reinstalled, its last CSIDriver still applies.
        self.objects.driver = if matches!(newest, Read::Found(_)) { newest } else { known };
        match resolver.resolve(pod, request, &self.objects) {
            Ok(resolution @ Resolution::Csi(_)) => self.resolution = resolution,
            Ok(resolution) if !self.is_resolved() => self.resolution = resolution,
            Ok(_) | Err(_) => {}
        }
    }

    /// The claim to check for expansion, and the size that it shows.
    pub(super) fn expandable(
        &self,
        pod: &PodRequest,
        request: &VolumeRequest,
    ) -> Option<(Binding, u64)> {
        let (Resolution::Csi(spec), Read::Found(claim)) = (&self.resolution, &self.objects.claim)
        else {
            return None;
        };
        let binding = (pod.object_ref(request.claim()?), spec.dir.clone());
        Some((binding, claim.capacity?)).filter(|_| pod.life == Life::Active && !spec.read_only)
    }
}
