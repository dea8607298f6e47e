//! The pod, claim and volume that a path or a directory belongs to, as the trace names them.

use std::path::Path;

use mountwarden_core::{PodUid, Reconciler, VolumeDir, VolumeId};
use mountwarden_disk::{KubeletPath, Layout};
use mountwarden_trace::{Event, Pod, Volume, name};

/// Without a reconciler, only what a path itself says is known.
#[derive(Clone, Copy)]
pub(crate) struct Names<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) reconciler: Option<&'a Reconciler>,
}

type Affected = (Option<Pod>, Option<String>, Option<Volume>);

impl Names<'_> {
    pub(super) fn pod(self, uid: &PodUid) -> Pod {
        let known = self.reconciler.and_then(|all| all.pod(uid)).map(|pod| pod.name.clone());
        let (namespace, name) = known.map(|known| (known.namespace, known.name)).unzip();
        Pod { uid: uid.to_string(), namespace, name }
    }

    /// Adds all that is known of a mount event's paths and its process.
    pub(crate) fn complete(self, mut event: Event) -> Event {
        (event.pod, event.claim, event.volume) =
            self.of_path(event.target.as_deref().unwrap_or_default());
        for change in &mut event.changes {
            (change.pod, change.claim, change.volume) = self.of_path(&change.target);
        }
        if let Some(process) = &mut event.process
            && let Some(uid) = process.pod.as_ref().and_then(|pod| PodUid::new(&pod.uid).ok())
        {
            let pod = self.reconciler.and_then(|all| all.known_pod(&uid));
            let mut containers = pod.iter().flat_map(|pod| &pod.details.containers);
            let own = containers.find(|it| it.id.is_some() && it.id == process.container);
            (process.pod, process.container_name) =
                (Some(self.pod(&uid)), own.map(|it| it.name.clone()));
        }
        event
    }

    /// An event about a directory.
    pub(super) fn about(self, dir: &VolumeDir, event: Event) -> Event {
        let ((target, _), (pod, claim, volume)) = (name(self.layout.path(dir)), self.of_dir(dir));
        Event { target: Some(target), pod, claim, volume, ..event }
    }

    pub(super) fn of_path(self, path: &str) -> Affected {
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
            let pod = self.reconciler.and_then(|all| all.known_pod(&target.pod));
            let mut entries = pod.iter().flat_map(|pod| &pod.volumes);
            let entry = entries.find(|it| it.spec().is_some_and(|spec| spec.dir == target.dir));
            let volume = volume.get_or_insert_default();
            (volume.name, volume.spec_name) =
                (Some(target.dir.to_string()), entry.map(|it| it.name.clone()));
        }
        (dir.pod().map(|uid| self.pod(uid)), claim.map(ToString::to_string), volume)
    }
}

pub(super) fn volume(VolumeId { driver, handle }: &VolumeId) -> Volume {
    Volume {
        driver: Some(driver.to_string()),
        handle: Some(handle.to_string()),
        ..Volume::default()
    }
}
