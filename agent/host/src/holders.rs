//! Finds the processes, mounts and devices that keep a filesystem busy.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use mountwarden_core::Content;
use mountwarden_mounts::Mount;

use crate::{
    BlockDevice, Namespace, ProcSnapshot, Process, block, content,
    process::{entry, field, numbered},
    shows,
    snapshot::without,
};

/// How a filesystem is held. Each path is as the holder sees it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// A process has this file open.
    File(PathBuf),
    /// A process has this working directory.
    Cwd(PathBuf),
    /// A process has this root directory.
    Root(PathBuf),
    /// A process runs this program.
    Exe(PathBuf),
    /// A process has this file mapped into memory.
    Mapping(PathBuf),
    /// Another namespace has a mount at this path.
    Mount(PathBuf),
    /// The loop device of this name has its backing file on the filesystem.
    Loop(String),
    /// The device of this name, such as device-mapper's, is stacked on the filesystem's device.
    Device(String),
}

/// A process or device that holds a filesystem.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    /// How it holds the filesystem. Only a process's first hold through each mount is reported.
    pub hold: Hold,
    /// The process, or the first process of a namespace. A device has none.
    pub process: Option<Process>,
    /// The id of the mount that the hold goes through. The unmount of any copy of it fails with
    /// EBUSY.
    pub mount: Option<u64>,
}

impl Namespace {
    /// Each process of this namespace that holds one of its mounts, with its first hold.
    pub fn holders_of(&self, mount: &Mount) -> Vec<Holder> {
        let (content, ids) = (content(mount), BTreeSet::from([mount.id]));
        let holder = |process: &Process| {
            let (hold, id) =
                holds(process.pid, self, &content, &ids).find(|(_, id)| *id == mount.id)?;
            Some(Holder { hold, process: Some(process.clone()), mount: Some(id) })
        };
        self.processes().iter().filter_map(holder).collect()
    }
}

impl ProcSnapshot {
    /// The holders of `content` or a part of it, other than the mounts of the namespace `host`.
    ///
    /// It reads the descriptors and mappings of each process that has such a mount in its
    /// namespace, and if none of them holds it, the descriptors of all others. Reading mappings
    /// waits for a process that is stuck in a page fault.
    pub fn holders(&self, content: &Content, host: u64) -> Vec<Holder> {
        let mounts = self.namespaces().flat_map(|namespace| namespace.mounts_of(content));
        let ids: BTreeSet<_> = mounts.map(|mount| mount.id).collect();
        let mut holders = Vec::new();
        for namespace in self.namespaces() {
            let Some(mount) = namespace.mounts_of(content).next() else { continue };
            for process in namespace.processes() {
                let mut told = BTreeSet::new();
                let holds = holds(process.pid, namespace, content, &ids);
                holders.extend(holds.filter(|(_, id)| told.insert(*id)).map(|(hold, id)| Holder {
                    hold,
                    process: Some(process.clone()),
                    mount: Some(id),
                }));
            }
            if namespace.id() == host {
                holders.extend(block::loops().filter_map(|(name, file)| {
                    let mount = Some(through(namespace, &file, content)?);
                    Some(Holder { hold: Hold::Loop(name), process: None, mount })
                }));
            } else {
                let (hold, process) = (Hold::Mount(mount.target.clone()), namespace.processes());
                holders.push(Holder {
                    hold,
                    process: process.first().cloned(),
                    mount: Some(mount.id),
                });
            }
        }
        // A descriptor outlasts a change of namespace, and can be sent to another.
        if holders.iter().all(|holder| matches!(holder.hold, Hold::Mount(_))) {
            let others = self.namespaces().filter(|it| it.mounts_of(content).next().is_none());
            holders.extend(others.flat_map(Namespace::processes).filter_map(|it| opener(it, &ids)));
        }
        let stacked = BlockDevice::of(content.device).map(|device| device.stacked());
        holders.extend(stacked.into_iter().flatten().map(|name| Holder {
            hold: Hold::Device(name),
            process: None,
            mount: None,
        }));
        holders.sort();
        holders
    }

    /// The holders of a mount's files, each with whether it would make this mount's unmount fail.
    /// Those come first. A stage shows the same files as its binds, and blocks none of them.
    pub fn holders_of_mount(&self, mount: &Mount, host: u64) -> Vec<(Holder, bool)> {
        let copies = self.copies_of(mount);
        let mut holders = self.holders(&content(mount), host);
        // A copy that propagation takes away with this one is in nobody's way.
        holders.retain(|holder| !matches!(holder.hold, Hold::Mount(_)));
        let judge = |holder: Holder| {
            let is_direct = holder.mount.is_some_and(|id| copies.contains(&id));
            (holder, is_direct)
        };
        let mut holders = Vec::from_iter(holders.into_iter().map(judge));
        holders.sort_by_key(|(_, is_direct)| !is_direct);
        holders
    }

    /// The ids of a mount and of its copies in every namespace. An unmount propagates to them all,
    /// and fails if any is held. An agent in a pod has a copy itself, and never the host's id.
    fn copies_of(&self, mount: &Mount) -> BTreeSet<u64> {
        /// A namespace may have the root anywhere, and so many names tell any two volumes apart.
        const NAMES: usize = 5;
        let end = |mount: &Mount| {
            Vec::from_iter(mount.target.iter().rev().take(NAMES).map(OsStr::to_owned))
        };
        let (shown, own_end) = (content(mount), end(mount));
        let mounts = self.namespaces().flat_map(|namespace| {
            namespace.mounts_of(&shown).filter(|copy| receives_propagation(namespace, copy))
        });
        mounts.filter(|it| end(it) == own_end).map(|it| it.id).chain([mount.id]).collect()
    }

    /// The processes that have a file open through one of these lazily unmounted mounts.
    pub fn holders_of_detached(&self, ids: &BTreeSet<u64>) -> Vec<Holder> {
        let mut ids = ids.clone();
        for mount in self.namespaces().flat_map(Namespace::mounts) {
            // The kernel has given this id to another mount, so the old one is free.
            ids.remove(&mount.id);
        }
        let processes = self.namespaces().flat_map(Namespace::processes);
        processes.filter_map(|process| opener(process, &ids)).collect()
    }
}

/// Whether an unmount elsewhere can reach a mount. It can't if the mount's parent is private.
fn receives_propagation(namespace: &Namespace, mount: &Mount) -> bool {
    let parent = namespace.mounts().iter().find(|it| it.id == mount.parent_id);
    parent.is_none_or(|it| it.propagation.shared.or(it.propagation.master).is_some())
}

/// The process, if it has a file open on one of these mounts.
fn opener(process: &Process, ids: &BTreeSet<u64>) -> Option<Holder> {
    let (hold, id) = files(process.pid, ids).next()?;
    Some(Holder { hold, process: Some(process.clone()), mount: Some(id) })
}

/// A process's holds on `content`, each with the id of its mount.
fn holds<'a>(
    pid: u32,
    namespace: &'a Namespace,
    content: &'a Content,
    ids: &'a BTreeSet<u64>,
) -> impl Iterator<Item = (Hold, u64)> {
    let link = move |name: &str| fs::read_link(entry(pid, name)).ok();
    let links = [("cwd", Hold::Cwd as fn(_) -> _), ("root", Hold::Root), ("exe", Hold::Exe)];
    let links = links.into_iter().filter_map(move |(name, hold)| {
        let path = link(name)?;
        through(namespace, &path, content).map(|id| (hold(path), id))
    });
    let mapped = mappings(pid, content.device)
        .into_iter()
        .filter_map(|path| through(namespace, &path, content).map(|id| (Hold::Mapping(path), id)));
    files(pid, ids).chain(links).chain(mapped)
}

/// A process's open files on these mounts.
fn files(pid: u32, ids: &BTreeSet<u64>) -> impl Iterator<Item = (Hold, u64)> {
    numbered(entry(pid, "fd")).filter_map(move |fd| {
        let path =
            fs::read_link(entry(pid, &format!("fd/{fd}"))).ok().filter(|it| it.is_absolute())?;
        let info = fs::read_to_string(entry(pid, &format!("fdinfo/{fd}"))).ok()?;
        let id = field(&info, "mnt_id")?.parse().ok().filter(|id| ids.contains(id))?;
        Some((Hold::File(path), id))
    })
}

/// The id of the mount that a link's text leads to, if that shows `content`.
fn through(namespace: &Namespace, path: &Path, content: &Content) -> Option<u64> {
    let mount = namespace.mount_for(without(path, b" (deleted)"))?;
    shows(mount, content).then_some(mount.id)
}

/// The files of one device that a process has mapped.
fn mappings(pid: u32, (major, minor): (u32, u32)) -> BTreeSet<PathBuf> {
    let device = format!("{major:02x}:{minor:02x}");
    let maps = fs::read(entry(pid, "maps")).unwrap_or_default();
    let file = |line: &[u8]| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        fields.nth(3).filter(|&found| found == device.as_bytes())?;
        Some(OsStr::from_bytes(fields.nth(1)?.trim_ascii_start()).into())
    };
    maps.split(|&byte| byte == b'\n').filter_map(file).collect()
}

/// What follows the holder's name in a sentence.
impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "has {} open", path.display()),
            Self::Cwd(path) => write!(f, "has {} as its working directory", path.display()),
            Self::Root(path) => write!(f, "has {} as its root", path.display()),
            Self::Exe(path) => write!(f, "runs {}", path.display()),
            Self::Mapping(path) => write!(f, "has {} mapped", path.display()),
            Self::Mount(path) => write!(f, "has it mounted at {}", path.display()),
            Self::Loop(name) => write!(f, "the loop device {name} has its file there"),
            Self::Device(name) => write!(f, "the device {name} is built on it"),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.process {
            Some(process) => write!(f, "{process} {}", self.hold),
            None => self.hold.fmt(f),
        }
    }
}
