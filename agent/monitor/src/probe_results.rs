//! What the probes have shown of each filesystem.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use mountwarden_audit::{MountedVolume, server_of};
use mountwarden_core::{Certainty, Content, FindingKind, Observation};
use mountwarden_host::content;
use mountwarden_mounts::{Change, Update};
use mountwarden_node::NodeState;
use nix::errno::Errno;

use crate::probe_worker::Device;

#[derive(Default)]
pub(crate) struct ProbeResults {
    pub(crate) hung: BTreeSet<Device>,
    dead: BTreeMap<Content, Errno>,
    /// The directories that have answered well. Some filesystems refuse root from the start.
    worked: BTreeSet<Content>,
    pub(crate) changed: bool,
}

impl ProbeResults {
    /// The kernel gives a dead filesystem's device number to the next, so a result goes with the
    /// last of the mounts that it was for.
    pub(crate) fn mounts_changed(&mut self, state: &NodeState, updates: &[Update]) {
        let Self { hung, dead, worked, changed } = self;
        *changed |= !hung.is_empty() || !dead.is_empty();
        let judged = |device: Device| {
            let from = Content { device, root: PathBuf::new() };
            let next = [dead.range(&from..).next().map(|it| it.0), worked.range(&from..).next()];
            hung.contains(&device) || next.into_iter().flatten().any(|it| it.device == device)
        };
        if !updates.iter().any(|update| judged(update.change.mount().device)) {
            return;
        }
        let added = updates.iter().filter(|update| matches!(update.change, Change::Added(_)));
        let added: BTreeSet<_> = added.map(|update| update.change.mount().id).collect();
        let old = state.mounts.watcher().table().iter().filter(|mount| !added.contains(&mount.id));
        let old: BTreeSet<_> = old.map(|mount| mount.device).collect();
        hung.retain(|device| old.contains(device));
        dead.retain(|content, _| old.contains(&content.device));
        worked.retain(|content| old.contains(&content.device));
    }

    pub(crate) fn record(&mut self, content: Content, errno: Errno) {
        self.changed |= self.hung.remove(&content.device);
        let dead = matches!(
            errno,
            Errno::ENOTCONN | Errno::ECONNABORTED | Errno::ESTALE | Errno::EIO | Errno::EHOSTDOWN
        ) || errno == Errno::EACCES && self.worked.contains(&content);
        if dead {
            self.changed |= self.dead.insert(content, errno) != Some(errno);
        } else if errno != Errno::ENOENT {
            self.changed |= self.dead.remove(&content).is_some();
            if errno == Errno::UnknownErrno {
                self.worked.insert(content);
            }
        }
    }

    /// For a stage the observation is only a remark, which tells the reconciler not to bind it.
    pub(crate) fn observe(
        &self,
        volume: &MountedVolume,
        deadline: Duration,
    ) -> Option<Observation> {
        let (kind, message) = if self.hung.contains(&volume.mount.device) {
            let deadline = humantime::format_duration(deadline);
            (FindingKind::HungMount, format!("a probe got no answer in {deadline}"))
        } else {
            let errno = self.dead.get(&content(&volume.mount))?;
            (FindingKind::DeadMount, format!("it is mounted, and a probe gets {errno}"))
        };
        let certainty =
            if volume.role.pod().is_some() { Certainty::Certain } else { Certainty::Remark };
        Some(Observation {
            server: server_of(&volume.mount),
            ..volume.observe(kind, certainty, message)
        })
    }
}
