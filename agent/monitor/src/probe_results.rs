//! What the probes have shown of each filesystem.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_audit::{Auditor, MountedVolume, Usage, server_of};
use mountwarden_core::{Certainty, Content, FindingKind, Observation, Severity};
use mountwarden_host::content;
use mountwarden_mounts::{Change, Mount, Table, Update};
use mountwarden_node::NodeState;
use nix::errno::Errno;

use crate::probe_calls::{Answer, Device};

/// Why a probe has not ended in time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stall {
    Hung,
    /// A FUSE filesystem is mounted, and no daemon has taken it up yet.
    Starting,
    Frozen,
}

/// The answers for one directory.
#[derive(Clone, Copy, Default)]
struct History {
    /// The last good answer.
    usage: Option<Usage>,
    had_free_inodes: bool,
    /// The error of the last answer, and whether the one before had an error too.
    error: Option<(Errno, bool)>,
}

impl History {
    /// The error, if it is a fault, and how sure that is.
    fn fault(&self) -> Option<(Errno, Certainty)> {
        use Errno::*;
        let (errno, repeated) = self.error?;
        match errno {
            ENOTCONN | ECONNABORTED | ESTALE | EIO | EHOSTDOWN => Some((errno, Certainty::Certain)),
            // Some filesystems refuse root, or lack one of the calls, from their start.
            EACCES | EPERM | ENOSYS | EOPNOTSUPP if self.usage.is_none() => None,
            _ if repeated || errno == EACCES => Some((errno, Certainty::Certain)),
            _ => Some((errno, Certainty::Passing)),
        }
    }

    /// All that an observation depends on.
    fn summary(&self) -> impl PartialEq + use<> {
        (self.fault(), self.usage.map(|usage| (usage.bytes, usage.lacks_inodes())))
    }
}

#[derive(Default)]
pub(crate) struct ProbeResults {
    pub(crate) stalled: BTreeMap<Device, Stall>,
    answers: BTreeMap<Content, History>,
    pub(crate) changed: bool,
    /// The last report had observations, which a change to any volume's mounts may outdate.
    pub(crate) has_observations: bool,
}

/// What one probe stands for. A server can fail for one directory, and a local filesystem can't.
pub(crate) fn probed_content(mount: &Mount) -> Content {
    let root = match server_of(mount) {
        // NFS shows a bind's directory in its source, and not in its root.
        Some(_) => {
            [mount.source.as_os_str(), content(mount).root.as_os_str()].join(OsStr::new("")).into()
        }
        None if mount.root == Path::new("/") => mount.root.clone(),
        None => PathBuf::new(),
    };
    Content { device: mount.device, root }
}

impl ProbeResults {
    /// The kernel gives a dead filesystem's device number to the next, so a result goes with the
    /// last of the mounts that it was for.
    pub(crate) fn mounts_changed(&mut self, table: &Table, auditor: &Auditor, updates: &[Update]) {
        if self.answers.is_empty() && self.stalled.is_empty() {
            return;
        }
        let added = updates.iter().filter(|update| matches!(update.change, Change::Added(_)));
        let added = BTreeSet::from_iter(added.map(|update| update.change.mount().id));
        for Update { change, .. } in updates {
            let (Change::Removed(gone) | Change::Changed { old: gone, .. }) = change else {
                continue;
            };
            let left = || auditor.mounts_of(gone.device).filter(|id| !added.contains(id));
            let probed = probed_content(gone);
            let shows_it = |id| table.get(id).is_some_and(|it| probed_content(it) == probed);
            if self.answers.contains_key(&probed) && !left().any(shows_it) {
                self.answers.remove(&probed);
            }
            if left().next().is_none() {
                self.stalled.remove(&gone.device);
            }
        }
    }

    pub(crate) fn stall(&mut self, device: Device, stall: Stall) {
        self.changed |= self.stalled.insert(device, stall) != Some(stall);
    }

    pub(crate) fn record(&mut self, content: Content, answer: Answer) {
        self.changed |= self.stalled.remove(&content.device).is_some();
        let device = content.device;
        let history = self.answers.entry(content).or_default();
        let before = history.summary();
        match answer {
            Answer::Working(found, usage) if found == device => {
                (history.usage, history.error) = (Some(usage), None);
                history.had_free_inodes |= usage.free_inodes > 0;
            }
            Answer::Failed(errno) => {
                history.error = Some((Errno::from_raw(errno), history.error.is_some()));
            }
            // Another filesystem is at the path by now, or nothing is.
            Answer::Working(..) | Answer::Absent => {}
        }
        self.changed |= history.summary() != before;
    }

    /// For a stage the observation is only a remark, which tells the reconciler not to bind it.
    pub(crate) fn observe(
        &self,
        state: &NodeState,
        volume: &MountedVolume,
        deadline: Duration,
    ) -> Option<Observation> {
        let server = server_of(&volume.mount);
        let deadline = humantime::format_duration(deadline);
        let seen = match self.stalled.get(&volume.mount.device) {
            Some(Stall::Hung) => {
                let message = format!("a probe got no answer in {deadline}");
                volume.observe(FindingKind::HungMount, Certainty::Certain, message)
            }
            Some(Stall::Starting) => {
                let message = "it is mounted, and no FUSE daemon has started to serve it".into();
                let seen = volume.observe(FindingKind::HungMount, Certainty::Passing, message);
                // One look can't tell that from a sidecar whose image is still being pulled.
                if state.is_daemon { seen } else { seen.with_severity(Severity::Notice) }
            }
            Some(Stall::Frozen) => {
                let message = "its filesystem is frozen, so every write waits".into();
                volume.observe(FindingKind::FrozenFilesystem, Certainty::Passing, message)
            }
            None => {
                let history = self.answers.get(&probed_content(&volume.mount))?;
                let Some((errno, certainty)) = history.fault() else {
                    return judge_usage(volume, history, server.is_some());
                };
                let message = format!("it is mounted, and a probe gets {errno}");
                volume.observe(FindingKind::DeadMount, certainty, message)
            }
        };
        let certainty = volume.role.pod().map_or(Certainty::Remark, |_| seen.certainty);
        Some(Observation { server, certainty, ..seen })
    }
}

fn judge_usage(volume: &MountedVolume, history: &History, is_remote: bool) -> Option<Observation> {
    let usage = history.usage.filter(|_| volume.role.pod().and(volume.role.plugin()).is_some())?;
    // Some servers and daemons always say that no inode is free. A part of a local filesystem may
    // have a quota of its own, and only one part is probed.
    let is_exact =
        if is_remote { history.had_free_inodes } else { volume.mount.root == Path::new("/") };
    is_exact.then(|| volume.out_of_inodes(usage).or_else(|| volume.undersized(usage)))?
}
