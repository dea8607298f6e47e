//! The pod, claim and volume that a path or a directory belongs to, as the trace names them.

use std::path::Path;

use mountwarden_core::{self as core, PodInfo, PodUid, Reconciler, VolumeDir, VolumeId};
use mountwarden_disk::{KubeletPath, Layout};
use mountwarden_proto::control::PodName;
use mountwarden_trace::{Event, Pod, Volume, name};

/// Looks up the names for a trace's events.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    /// The paths under the root.
    pub layout: &'a Layout,
    /// Without it, only what a path itself says is known.
    pub reconciler: Option<&'a Reconciler>,
}

type Affected = (Option<Pod>, Option<String>, Option<Volume>);

impl Names<'_> {
    pub(crate) fn pod(self, uid: &PodUid) -> Pod {
        trace_pod(uid, self.reconciler.and_then(|all| all.pod(uid)))
    }

    /// Adds all that is known of a mount event's paths and its process.
    pub fn complete(self, mut event: Event) -> Event {
        (event.pod, event.claim, event.volume) =
            self.of_path(event.target.as_deref().unwrap_or_default());
        for change in &mut event.changes {
            (change.pod, change.claim, change.volume) = self.of_path(&change.target);
        }
        if let Some(process) = &mut event.process
            && let Some(uid) = process.pod.as_ref().and_then(|pod| PodUid::new(&pod.uid).ok())
        {
            let pod = self.reconciler.and_then(|all| all.known_pod(&uid));
            process.container_name = container_name(pod, &process.container);
            process.pod = Some(self.pod(&uid));
        }
        event
    }

    /// Adds the path and the names of a directory to an event.
    pub(crate) fn about(self, dir: &VolumeDir, event: Event) -> Event {
        let ((target, _), (pod, claim, volume)) = (name(self.layout.path(dir)), self.of_dir(dir));
        Event { target: Some(target), pod, claim, volume, ..event }
    }

    pub(crate) fn of_path(self, path: &str) -> Affected {
        let (layout, path) = (self.layout, Path::new(path));
        match (layout.locate(&layout.resolve(path)), layout.volume_of(path)) {
            (Some((dir, _)), _) => self.of_dir(&dir),
            (None, Some(KubeletPath::Volume(uid, plugin, name))) => {
                let volume =
                    Volume { name: Some(name), driver: Some(plugin.name()), ..Volume::default() };
                (Some(self.pod(&uid)), None, Some(volume))
            }
            (None, _) => (layout.pod_of(path).map(|uid| self.pod(&uid)), None, None),
        }
    }

    fn of_dir(self, dir: &VolumeDir) -> Affected {
        let id = self.reconciler.and_then(|all| all.volume_at(dir));
        let claim = self.reconciler.and_then(|all| all.claim_of(id?));
        let mut volume = id.map(volume);
        if let VolumeDir::Target(target) = dir {
            let entry = self.reconciler.and_then(|all| {
                all.volumes_in(&target.pod, target.dir.as_str()).find(|it| it.spec().is_some())
            });
            let volume = volume.get_or_insert_default();
            (volume.name, volume.spec_name) =
                (Some(target.dir.to_string()), entry.map(|it| it.name.clone()));
        }
        (dir.pod().map(|uid| self.pod(uid)), claim.map(ToString::to_string), volume)
    }
}

pub(crate) fn volume(VolumeId { driver, handle }: &VolumeId) -> Volume {
    Volume {
        driver: Some(driver.to_string()),
        handle: Some(handle.to_string()),
        ..Volume::default()
    }
}

pub(crate) fn trace_pod(uid: &PodUid, info: Option<&PodInfo>) -> Pod {
    let (namespace, name) =
        info.map(|it| (it.name.namespace.clone(), it.name.name.clone())).unzip();
    Pod { uid: uid.to_string(), namespace, name }
}

pub(crate) fn pod_name(uid: &PodUid, info: Option<&PodInfo>) -> PodName {
    let Pod { uid, namespace, name } = trace_pod(uid, info);
    PodName { uid, namespace, name }
}

/// The name of the pod's container that has this id.
pub(crate) fn container_name(pod: Option<&core::Pod>, id: &Option<String>) -> Option<String> {
    let mut containers = pod?.details.containers.iter();
    containers.find(|it| it.id.is_some() && it.id == *id).map(|it| it.name.clone())
}
