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
use nix::errno::Errno;

use crate::agent::Scene;

pub(super) type Device = (u32, u32);

#[derive(Default)]
pub(super) struct Verdicts {
    pub(super) hung: BTreeSet<Device>,
    dead: BTreeMap<Content, Errno>,
    /// Those that have answered well. Some filesystems refuse root from the start.
    worked: BTreeSet<Content>,
    pub(super) changed: bool,
}

impl Verdicts {
    /// The kernel gives a dead filesystem's device number to the next, so a verdict goes with the
    /// last of the mounts that it was for.
    pub(super) fn mounts_changed(&mut self, scene: &Scene, updates: &[Update]) {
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
        let old = scene.kernel.watcher().table().iter().filter(|mount| !added.contains(&mount.id));
        let old: BTreeSet<_> = old.map(|mount| mount.device).collect();
        hung.retain(|device| old.contains(device));
        dead.retain(|content, _| old.contains(&content.device));
        worked.retain(|content| old.contains(&content.device));
    }

    pub(super) fn take_in(&mut self, content: Content, errno: Errno) {
        self.changed |= self.hung.remove(&content.device);
        let dead = matches!(
            errno,
            Errno::ENOTCONN | Errno::ECONNABORTED | Errno::ESTALE | Errno::EIO | Errno::EHOSTDOWN
        ) || errno == Errno::EACCES && self.worked.contains(&content);
        if dead {
            self.changed |= self.dead.insert(content, errno) != Some(errno);
        } else if errno != Errno::ENOENT {
            self.changed |= self.dead.remove(&content).is_some();
            self.worked.extend((errno == Errno::UnknownErrno).then_some(content));
        }
    }

    /// A stage's is only a remark, by which the reconciler knows not to bind it.
    pub(super) fn observe(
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
