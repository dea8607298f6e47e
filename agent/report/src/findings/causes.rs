//! Remembers which process last changed each mount point, so that a finding there can name it.

use std::{collections::HashMap, mem, path::Path, time::SystemTime};

use mountwarden_core::{CauseKind, Finding, Location, Position, Reconciler, VolumeDir};
use mountwarden_disk::Layout;
use mountwarden_host::Owner;
use mountwarden_mounts::{Cause, Change, Mount, Update};
use mountwarden_node::NodeState;
use mountwarden_state::findings::{self as stored, CausePod};
use mountwarden_trace::Pod;

use crate::{
    callers::Callers,
    names::{container_name, trace_pod},
};

/// Between this many places and twice as many are remembered.
const GENERATION: usize = 4096;

#[derive(Clone)]
struct MountEvent {
    kind: CauseKind,
    time: SystemTime,
    /// An event with no known process is kept too, so that an older event is not blamed for a newer
    /// one.
    by: Option<(Cause, Owner)>,
}

#[derive(Clone, Default)]
pub(super) struct Causes {
    recent: HashMap<Location, MountEvent>,
    older: HashMap<Location, MountEvent>,
    /// How many recent places the last sweep left.
    swept: usize,
}

impl Causes {
    pub(super) fn note(
        &mut self,
        layout: &Layout,
        callers: &mut Callers,
        Update { change, cause, .. }: &Update,
    ) {
        let mut note = |mount: &Mount, kind| {
            // Its owner can only be read while its cgroup lasts, and only matters under the root.
            let near = layout.in_root(&mount.target).is_some();
            let mut owner = |cause| if near { callers.owner(cause) } else { Owner::default() };
            let by = cause.as_ref().map(|cause| (cause.clone(), owner(cause)));
            self.put(
                location(layout, &mount.target),
                MountEvent { kind, time: SystemTime::now(), by },
            );
        };
        match change {
            Change::Added(mount) => note(mount, CauseKind::Mount),
            Change::Removed(mount) => note(mount, CauseKind::Unmount),
            Change::Changed { old, new } if old.target != new.target => {
                note(old, CauseKind::Unmount);
                note(new, CauseKind::Mount);
            }
            Change::Changed { old, new } if is_read_only(new) && !is_read_only(old) => {
                note(new, CauseKind::RemountReadOnly);
            }
            Change::Changed { .. } => {}
        }
    }

    /// Forgets the directories that are gone, once there may be as many of them as of the others.
    pub(super) fn sweep(&mut self, reconciler: &Reconciler) {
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

    fn put(&mut self, location: Location, event: MountEvent) {
        if self.recent.len() >= GENERATION {
            (self.older, self.swept) = (mem::take(&mut self.recent), 0);
        }
        self.recent.insert(location, event);
    }

    /// The last event at a place, if it did this.
    fn last(&self, location: &Location, kind: CauseKind) -> Option<&MountEvent> {
        self.recent
            .get(location)
            .or_else(|| self.older.get(location))
            .filter(|event| event.kind == kind)
    }

    /// The event that brought a finding about, if one did and its process is known.
    pub(super) fn of<M>(&self, state: &NodeState<M>, finding: &Finding) -> Option<stored::Cause> {
        let kind = finding.kind.cause();
        let action = match kind {
            CauseKind::Unmount => "unmounted",
            CauseKind::Mount => "mounted",
            CauseKind::RemountReadOnly => "made read-only",
            CauseKind::Holder | CauseKind::InKubeletEvents | CauseKind::Unknown => return None,
        };
        let location = match &finding.location {
            Location::Path(path) => location(&state.layout, &state.layout.resolve(path)),
            volume_dir => volume_dir.clone(),
        };
        let direct = self.last(&location, kind).map(|event| (event, action));
        let cover =
            || self.cover(&state.reconciler, &location).filter(|_| kind == CauseKind::Unmount);
        let (event, action) = direct.or_else(|| Some((cover()?, "covered")))?;
        let (cause, owner) = event.by.as_ref()?;
        let pod = owner.pod.as_ref().and_then(|uid| state.reconciler.listed_pod(uid));
        let named = owner.pod.as_ref().map(|uid| trace_pod(uid, pod.map(|pod| &*pod.info)));
        Some(stored::Cause {
            action: action.into(),
            time: humantime::format_rfc3339_millis(event.time).to_string(),
            comm: cause.comm.to_string_lossy().into(),
            pid: cause.pid,
            pod: named.map(|Pod { uid, namespace, name }| CausePod { uid, namespace, name }),
            container: container_name(pod, &owner.container).or_else(|| owner.container.clone()),
        })
    }

    /// The newest mount above a volume whose own mount is hidden.
    fn cover(&self, reconciler: &Reconciler, location: &Location) -> Option<&MountEvent> {
        let Location::VolumeDir(volume_dir) = location else { return None };
        let above = reconciler.mounts_at(volume_dir, Position::Hidden).next()?.path.ancestors();
        let events =
            above.filter_map(|dir| self.last(&Location::Path(dir.into()), CauseKind::Mount));
        events.max_by_key(|event| event.time)
    }
}

/// The directory whose volume a mount point holds, or else the mount point.
fn location(layout: &Layout, mount_point: &Path) -> Location {
    match layout.locate(mount_point) {
        Some((volume_dir, Position::At | Position::DeviceMap))
        | Some((volume_dir @ VolumeDir::Stage(_), Position::Below)) => {
            Location::VolumeDir(volume_dir)
        }
        _ => Location::Path(mount_point.into()),
    }
}

pub(crate) fn is_read_only(mount: &Mount) -> bool {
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
            causes.put(
                location(n),
                MountEvent { kind: CauseKind::Mount, time: SystemTime::now(), by: None },
            );
        }
        assert!(causes.recent.len() + causes.older.len() <= 2 * GENERATION);
        assert!(causes.last(&location(4 * GENERATION - 1), CauseKind::Mount).is_some());
        assert!(causes.last(&location(0), CauseKind::Mount).is_none());
    }
}
