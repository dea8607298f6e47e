//! One mount of one container that is to be replaced. `heals.json` stores these types as they are.

use std::path::PathBuf;

use mountwarden_host::{Namespace, ProcSnapshot};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::freezer::Freezer;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Replacement {
    pub(super) pod_uid: String,
    pub(super) pod_dir: PathBuf,
    /// A process of the container.
    pub(super) pid: u32,
    /// The number of the container's mount namespace.
    pub(super) namespace: u64,
    /// The id of the mount to replace.
    pub(super) old: u64,
    /// That mount shows the volume's bare directory.
    pub(super) is_bare: bool,
    /// The new mount, and then those that lie inside it, outermost first.
    pub(super) binds: Vec<Bind>,
    /// kubelet's bind for a subPath, if that is to be made anew too.
    pub(super) subpath_bind: Option<PathBuf>,
    /// The file that freezes the pod.
    pub(crate) freezer: Option<PathBuf>,
    /// An earlier attempt may have been cut short.
    #[serde(default)]
    pub(crate) is_resumed: bool,
}

/// One mount of a container, as its runtime made it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Bind {
    /// The volume's path on the host.
    pub(super) source: PathBuf,
    /// The device that the host has mounted there, if the volume is a mount.
    pub(super) device: Option<(u32, u32)>,
    /// The subPath, or empty.
    pub(super) part: PathBuf,
    /// The path in the container.
    pub(super) destination: PathBuf,
    /// The mount's own options, as mountinfo spells them.
    pub(super) options: String,
    /// It receives the host's later mounts.
    pub(super) follows_host: bool,
}

impl Replacement {
    pub(super) fn destination(&self) -> &std::path::Path {
        self.binds.first().map_or("".as_ref(), |bind| &bind.destination)
    }

    /// The container's namespace, if a process of the pod is still in it. The kernel reuses numbers.
    fn namespace_in<'a>(&self, snapshot: &'a ProcSnapshot) -> Option<&'a Namespace> {
        let namespace = snapshot.namespaces().find(|it| it.id() == self.namespace)?;
        let pods = namespace.processes().iter().filter_map(|it| it.owner.pod.as_ref());
        pods.into_iter().any(|uid| uid.as_str() == self.pod_uid).then_some(namespace)
    }

    /// Whether the old mount has gone and no new one has come, or both are there.
    pub(crate) fn is_half_done(&self) -> bool {
        let snapshot = ProcSnapshot::take();
        let Some(namespace) = self.namespace_in(&snapshot) else { return false };
        match namespace.mounts_at(self.destination())[..] {
            [] => true,
            [top, beneath, ..] => {
                top.id == self.old && Some(beneath.device) == self.binds[0].device
            }
            [_] => false,
        }
    }

    /// Thaws the pod after a job that did not end well. A container that was left with no mount
    /// would write into its own root filesystem, so that is killed first, and kubelet restarts it.
    pub(crate) fn make_safe(&self) {
        let Some(freezer) = self.freezer.as_deref().and_then(|it| Freezer::open(it).ok()) else {
            return;
        };
        if !freezer.is_requested() {
            return;
        }
        let snapshot = ProcSnapshot::take();
        let bare =
            self.namespace_in(&snapshot).filter(|it| it.mounts_at(self.destination()).is_empty());
        for process in bare.into_iter().flat_map(Namespace::processes) {
            let is_its = process.owner.pod.as_ref().is_some_and(|uid| uid.as_str() == self.pod_uid);
            if let Some(pid) =
                process.pid.try_into().ok().and_then(Pid::from_raw).filter(|_| is_its)
            {
                tracing::warn!("killing {process:?}, since a heal has left it without its volume");
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        freezer.thaw();
    }
}
