//! One walk of `/proc`: the mount namespaces that have processes, and what each has mounted.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use mountwarden_core::Content;
use mountwarden_mounts::{Mount, mountinfo};

use crate::{
    Process,
    process::{entry, numbered},
};

/// The inode number that the kernel reserves for the first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// If one of these processes is visible, so are its pods, even if the node is itself a container.
const KUBELETS: [&str; 5] = ["kubelet", "kubelite", "k3s", "k3s-agent", "k3s-server"];

/// Why some of the host's processes can't be seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HiddenProcesses {
    /// The host's processes are in another PID namespace.
    #[error("the host's processes are not visible; run in the host's PID namespace (hostPID)")]
    OwnPidNamespace,
    /// The kernel denies access to the host's processes.
    #[error(
        "the host's processes may not be inspected; that takes CAP_SYS_PTRACE and \
         CAP_DAC_READ_SEARCH, and no AppArmor or SELinux rule against it"
    )]
    Denied,
}

/// A mount namespace. Its processes and mounts are read when they are first asked for.
#[derive(Debug)]
pub struct Namespace {
    id: u64,
    pids: Vec<u32>,
    processes: OnceCell<Vec<Process>>,
    mounts: OnceCell<Vec<Mount>>,
}

impl Namespace {
    /// The namespace's inode number, which the kernel reuses.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The number of a process's mount namespace.
    pub fn id_of(pid: u32) -> io::Result<u64> {
        inode(&entry(pid, "ns/mnt"))
    }

    /// The namespace's processes, by ascending pid.
    pub fn processes(&self) -> &[Process] {
        self.processes.get_or_init(|| self.pids.iter().copied().filter_map(Process::of).collect())
    }

    /// The namespace's mounts, or none if its processes have left since the snapshot.
    pub fn mounts(&self) -> &[Mount] {
        self.mounts.get_or_init(|| {
            // A process in a chroot lists only the mounts below that, and by shorter paths.
            let root = |pid| fs::read_link(entry(pid, "root")).ok();
            let rooted = || self.pids.iter().filter_map(|&pid| Some((pid, root(pid)?)));
            let widest = rooted().filter(|(_, root)| root == Path::new("/")).chain(rooted());
            widest.into_iter().find_map(|(pid, root)| self.read(pid, &root)).unwrap_or_default()
        })
    }

    fn read(&self, pid: u32, root: &Path) -> Option<Vec<Mount>> {
        let mut mounts = mountinfo::parse(&fs::read(entry(pid, "mountinfo")).ok()?).ok()?;
        if root != Path::new("/") {
            for mount in &mut mounts {
                mount.target = root.components().chain(mount.target.components().skip(1)).collect();
            }
        }
        (Self::id_of(pid).ok()? == self.id).then_some(mounts)
    }

    /// The mounts that show `content`, or a part of it.
    pub fn mounts_of<'a>(&'a self, content: &'a Content) -> impl Iterator<Item = &'a Mount> {
        self.mounts().iter().filter(|mount| shows(mount, content))
    }

    /// The mounts that are stacked on a path, from the top down. None if it is no mount point.
    pub fn mounts_at(&self, path: &Path) -> Vec<&Mount> {
        let mounts = self.mounts();
        let here = mounts.iter().filter(|mount| mount.target == path);
        let by_id: BTreeMap<_, _> = here.map(|mount| (mount.id, mount)).collect();
        let parent = |m: &&Mount| by_id.get(&m.parent_id).copied().filter(|up| up.id != m.id);
        let downwards = std::iter::successors(self.mount_for(path), parent).take(by_id.len());
        downwards.take_while(|mount| mount.target == path).collect()
    }

    /// The mount that a path leads to, going by the table alone.
    pub fn mount_for(&self, path: &Path) -> Option<&Mount> {
        mount_for(self.mounts(), path)
    }
}

/// The one of these mounts that a path leads to.
pub fn mount_for<'a>(
    mounts: impl IntoIterator<Item = &'a Mount>,
    path: &Path,
) -> Option<&'a Mount> {
    let above: Vec<_> = mounts.into_iter().filter(|m| path.starts_with(&m.target)).collect();
    let ids: BTreeSet<_> = above.iter().map(|mount| mount.id).collect();
    // Those with no parent among them are under `None`.
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for &mount in &above {
        let parent = Some(mount.parent_id).filter(|id| *id != mount.id && ids.contains(id));
        children.entry(parent).or_default().push(mount);
    }
    // Of two mounts on one parent, a lookup meets the one nearer the root, and never the other.
    let child = |parent| {
        children.get(&parent)?.iter().copied().min_by_key(|mount| mount.target.as_os_str().len())
    };
    std::iter::successors(child(None), |mount| child(Some(mount.id))).take(above.len()).last()
}

/// The host's mount namespaces at one moment.
#[derive(Debug)]
pub struct ProcSnapshot {
    namespaces: BTreeMap<u64, Namespace>,
    hidden_processes: Option<HiddenProcesses>,
}

impl ProcSnapshot {
    /// Walks `/proc`, at the cost of one `readlink` for each process.
    pub fn take() -> Self {
        let (mut pids, mut seen, mut denied) = (BTreeMap::<_, Vec<_>>::new(), 0, 0);
        for pid in numbered("/proc") {
            match Namespace::id_of(pid) {
                Ok(id) => {
                    seen += 1;
                    pids.entry(id).or_default().push(pid);
                }
                Err(error) => {
                    denied += usize::from(error.kind() == io::ErrorKind::PermissionDenied)
                }
            }
        }
        let namespace = |(id, pids)| {
            (id, Namespace { id, pids, processes: OnceCell::new(), mounts: OnceCell::new() })
        };
        let mut snapshot =
            Self { namespaces: pids.into_iter().map(namespace).collect(), hidden_processes: None };
        let kubelet = |process: &Process| KUBELETS.contains(&process.comm.as_str());
        // A process that is just ending is refused too, so a few refusals show nothing.
        if denied > seen {
            snapshot.hidden_processes = Some(HiddenProcesses::Denied);
        } else if inode("/proc/self/ns/pid".as_ref()).ok() != Some(HOST_PID_NAMESPACE)
            && !snapshot.namespaces().flat_map(Namespace::processes).any(kubelet)
        {
            snapshot.hidden_processes = Some(HiddenProcesses::OwnPidNamespace);
        }
        snapshot
    }

    /// Why the snapshot may lack some processes. Those that it has are still correct.
    pub fn hidden_processes(&self) -> Option<HiddenProcesses> {
        self.hidden_processes
    }

    /// Every mount namespace that has a process.
    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.namespaces.values()
    }
}

/// The number in a link such as `mnt:[4026531841]`.
fn inode(link: &Path) -> io::Result<u64> {
    let text = fs::read_link(link)?;
    let number = text.to_str().and_then(|text| text.split(['[', ']']).nth(1)?.parse().ok());
    number.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// What a mount shows, whether or not that has since been deleted.
pub fn content(mount: &Mount) -> Content {
    Content { device: mount.device, root: root(mount).into() }
}

/// The directory that a path leads to, given the mount that it lies on.
pub fn content_at(under: &Mount, path: &Path) -> Option<Content> {
    let root = under.root.join(path.strip_prefix(&under.target).ok()?);
    Some(Content { device: under.device, root })
}

/// Whether a mount shows `content`, or a part of it.
pub fn shows(mount: &Mount, content: &Content) -> bool {
    mount.device == content.device && root(mount).starts_with(&content.root)
}

fn root(mount: &Mount) -> &Path {
    without(&mount.root, b"//deleted")
}

pub(crate) fn without<'a>(path: &'a Path, suffix: &[u8]) -> &'a Path {
    let bytes = path.as_os_str().as_bytes();
    std::ffi::OsStr::from_bytes(bytes.strip_suffix(suffix).unwrap_or(bytes)).as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_leads_to_the_top_of_a_stack_unless_a_mount_above_hides_it() {
        let line = |id: u32, parent: u32, path| {
            format!("{id} {parent} 0:{id} / {path} rw - tmpfs none rw\n")
        };
        let stack = (2..32_770).map(|id| line(id, id - 1, "/a/b"));
        let stacked = line(1, 1, "/") + &String::from_iter(stack);
        let found = |text: &str, path: &str| {
            let mounts = mountinfo::parse(text.as_bytes()).unwrap();
            mount_for(&mounts, path.as_ref()).map(|mount| mount.id)
        };
        assert_eq!(found(&stacked, "/a/b/file"), Some(32_769));
        assert_eq!(found(&stacked, "/a/c"), Some(1));
        assert_eq!(found(&(stacked + &line(40_000, 1, "/a")), "/a/b/file"), Some(40_000));
    }
}
