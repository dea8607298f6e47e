//! Who last changed each mount point, so that a finding there can name them.

use std::{collections::HashMap, mem, path::Path, time::SystemTime};

use mountwarden_core::{Finding, FindingKind, Location, Position, VolumeDir};
use mountwarden_host::Owner;
use mountwarden_mounts::{Cause, Change, Mount, Update};
use mountwarden_proto::control::FindingCause;

use crate::{
    agent::{Scene, callers::Callers},
    serve::findings::pod_name,
};

/// Between this many places and twice as many are remembered.
const GENERATION: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Deed {
    Mounted,
    Unmounted,
    MadeReadOnly,
}

struct Event {
    deed: Deed,
    time: SystemTime,
    /// Kept as `None` too, so that an older event is not blamed for a newer one.
    by: Option<(Cause, Owner)>,
}

#[derive(Default)]
pub(super) struct Causes {
    callers: Option<Callers>,
    recent: HashMap<Location, Event>,
    older: HashMap<Location, Event>,
    /// How many recent places the last sweep left.
    swept: usize,
}

impl Causes {
    pub(super) fn note(&mut self, scene: &Scene, Update { change, cause, .. }: &Update) {
        let mut note = |mount: &Mount, deed| {
            // Its owner can only be read while its cgroup lasts, and only matters under the root.
            let near = mount.target.starts_with(scene.layout.resolved_root());
            let callers = self.callers.get_or_insert_with(|| Callers::new(scene.cgroups.clone()));
            let mut owner = |cause| if near { callers.owner(cause) } else { Owner::default() };
            let by = cause.as_ref().map(|cause| (cause.clone(), owner(cause)));
            self.put(location(scene, &mount.target), Event { deed, time: SystemTime::now(), by });
        };
        match change {
            Change::Added(mount) => note(mount, Deed::Mounted),
            Change::Removed(mount) => note(mount, Deed::Unmounted),
            Change::Changed { old, new } if old.target != new.target => {
                note(old, Deed::Unmounted);
                note(new, Deed::Mounted);
            }
            Change::Changed { old, new } if is_read_only(new) && !is_read_only(old) => {
                note(new, Deed::MadeReadOnly);
            }
            Change::Changed { .. } => {}
        }
    }

    /// Forgets the directories that are gone, once there may be as many of them as of the others.
    pub(super) fn sweep(&mut self, Scene { reconciler, .. }: &Scene) {
        if self.recent.len() > 2 * self.swept {
            let lasts = |volume_dir: &VolumeDir| {
                reconciler.volume_at(volume_dir).is_some()
                    || reconciler.mounts_at(volume_dir, Position::At).next().is_some()
                    || volume_dir.pod().is_some_and(|uid| reconciler.listed_pod(uid).is_some())
            };
            self.recent.retain(|location, _| location.dir().is_none_or(lasts));
            self.swept = self.recent.len();
        }
    }

    fn put(&mut self, location: Location, event: Event) {
        if self.recent.len() >= GENERATION {
            (self.older, self.swept) = (mem::take(&mut self.recent), 0);
        }
        self.recent.insert(location, event);
    }

    /// The last event at a place, if it did this.
    fn last(&self, location: &Location, deed: Deed) -> Option<&Event> {
        self.recent
            .get(location)
            .or_else(|| self.older.get(location))
            .filter(|event| event.deed == deed)
    }

    /// The event that brought a finding about, if one did and its process is known.
    pub(super) fn of(&self, scene: &Scene, finding: &Finding) -> Option<FindingCause> {
        use FindingKind::*;
        let (deed, action) = match finding.kind {
            MissingMount | MissingStage | StrayData => (Deed::Unmounted, "unmounted"),
            WrongDevice | StackedMount | StaleContainer => (Deed::Mounted, "mounted"),
            ReadOnly => (Deed::MadeReadOnly, "made read-only"),
            _ => return None,
        };
        let location = match &finding.location {
            Location::Path(path) => location(scene, &scene.layout.resolve(path)),
            volume_dir => volume_dir.clone(),
        };
        let direct = self.last(&location, deed).map(|event| (event, action));
        let cover = || self.cover(scene, &location).filter(|_| deed == Deed::Unmounted);
        let (event, action) = direct.or_else(|| Some((cover()?, "covered")))?;
        let (cause, owner) = event.by.as_ref()?;
        let pod = owner.pod.as_ref().and_then(|uid| scene.reconciler.listed_pod(uid));
        let mut containers = pod.iter().flat_map(|pod| &pod.details.containers);
        let named = containers.find(|one| one.id.is_some() && one.id == owner.container);
        Some(FindingCause {
            action: action.into(),
            time: humantime::format_rfc3339_millis(event.time).to_string(),
            comm: cause.comm.to_string_lossy().into(),
            pid: cause.pid,
            pod: owner.pod.as_ref().map(|uid| pod_name(uid, pod.map(|pod| &*pod.info))),
            container: named.map(|one| one.name.clone()).or_else(|| owner.container.clone()),
        })
    }

    /// The newest mount on a directory above a directory whose own mount is hidden.
    fn cover(&self, scene: &Scene, location: &Location) -> Option<&Event> {
        let Location::VolumeDir(volume_dir) = location else { return None };
        let above =
            scene.reconciler.mounts_at(volume_dir, Position::Hidden).next()?.path.ancestors();
        let events = above.filter_map(|dir| self.last(&Location::Path(dir.into()), Deed::Mounted));
        events.max_by_key(|event| event.time)
    }
}

/// The directory whose volume a mount point holds, or else the mount point.
fn location(scene: &Scene, mount_point: &Path) -> Location {
    match scene.layout.locate(mount_point) {
        Some((volume_dir, Position::At | Position::DeviceMap))
        | Some((volume_dir @ VolumeDir::Stage(_), Position::Below)) => {
            Location::VolumeDir(volume_dir)
        }
        _ => Location::Path(mount_point.into()),
    }
}

fn is_read_only(mount: &Mount) -> bool {
    let options = [mount.options.as_bytes(), mount.super_options.as_encoded_bytes()];
    options.iter().any(|options| options.split(|&byte| byte == b',').next() == Some(b"ro"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_places_are_remembered_and_no_more() {
        let (mut causes, location) =
            (Causes::default(), |n| Location::Path(format!("/{n}").into()));
        for n in 0..5 * GENERATION {
            causes
                .put(location(n), Event { deed: Deed::Mounted, time: SystemTime::now(), by: None });
        }
        assert!(causes.recent.len() + causes.older.len() <= 2 * GENERATION);
        assert!(causes.last(&location(4 * GENERATION - 1), Deed::Mounted).is_some());
        assert!(causes.last(&location(0), Deed::Mounted).is_none());
    }
}
