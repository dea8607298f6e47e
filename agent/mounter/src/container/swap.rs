//! Enters a container's mount namespace, and exchanges one of its mounts.
//!
//! From Linux 6.5 the new mount goes beneath the old, which is then detached. Before that the pod is
//! frozen while the old is detached and the new attached. Either way no lookup sees the directory
//! under them, so no write lands in the container's root filesystem.

use std::{
    fs::{self, File},
    io::Read,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use mountwarden_host::Owner;
use mountwarden_mounts::mountinfo;
use nix::sched::{CloneFlags, setns};
use rustix::{
    fs::{
        AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat, openat2, statx,
    },
    io::Errno,
    mount::{MoveMountFlags, UnmountFlags, move_mount, unmount},
    process::fchdir,
};

use super::{freezer::Freezer, replacement::Replacement, tree};
use crate::{
    dead::{is_mount_point, open, probe, proves_death},
    error::{Doing, Result, refuse},
};

/// A deeper tree of empty directories counts as somebody's work.
const DEEPEST: usize = 16;

/// Returns whether the container's mount needed replacing.
pub(crate) fn replace(replacement: &Replacement) -> Result<bool> {
    // The process of an agent that was killed may still be at work on this pod.
    let lock = File::open(&replacement.pod_dir).doing("open the pod's directory")?;
    lock.lock().doing("lock the pod's directory")?;
    let container = Container::open(replacement)?;
    let freezer = replacement.freezer.as_deref().and_then(|path| Freezer::open(path).ok());
    let is_beneath = replacement.is_resumed && container.has_fresh_beneath(replacement)?;
    rebind_subpath(replacement)?;

    let fresh = tree::build(&replacement.binds, &replacement.pod_dir, container.user.as_ref())?;
    setns(&container.mounts, CloneFlags::CLONE_NEWNS).doing("enter the container")?;
    let place = Place::enter(replacement.destination())?;
    let old = match place.open() {
        Ok(old) if container.mount_id(&old)? == replacement.old => old,
        // The pod has been frozen since its old mount was detached.
        _ if replacement.is_resumed
            && !place.is_mounted()
            && freezer.as_ref().is_some_and(Freezer::is_requested) =>
        {
            return place
                .attach(&fresh, MoveMountFlags::empty())
                .doing("attach the fresh mount")
                .map(|()| true);
        }
        _ if replacement.is_resumed => return Ok(false),
        Ok(_) => return refuse("another mount is there by now"),
        Err(errno) => return Err(errno).doing("look at the old mount"),
    };
    match probe(&old) {
        Err(errno) if proves_death(errno) => {}
        _ if replacement.is_bare => {}
        Ok(()) if identity(&old).is_some() && identity(&old) == identity(&fresh) => {
            return Ok(false);
        }
        Ok(()) => {
            return refuse(
                "its mount still works, and may hold the only copy of what it has written",
            );
        }
        Err(errno) => return Err(errno).doing("prove that its mount is dead"),
    }
    let is_directory = |file| tree::kind(file).map(|kind| kind == FileType::Directory);
    if is_directory(&old).zip(is_directory(&fresh)).is_some_and(|(old, fresh)| old != fresh) {
        return refuse("one of the two mounts is a file and the other a directory");
    }

    // While the pod is frozen, it can't write to a bare directory between the look and the exchange.
    let frozen = freezer.as_ref().filter(|_| replacement.is_bare);
    frozen.map(Freezer::freeze).transpose()?;
    let thaw = || freezer.iter().for_each(Freezer::thaw);
    let beneath = match replacement.is_bare && has_files(&old, DEEPEST) {
        true => refuse("it has written to the bare directory, and would lose sight of those files"),
        false if is_beneath => Ok(Ok(())),
        false => Ok(place.attach(&fresh, MoveMountFlags::MOVE_MOUNT_BENEATH)),
    };
    let exchanged = beneath.and_then(|beneath| match (beneath, &freezer) {
        (Ok(()), _) => place.detach().map(|()| Ok(())),
        (Err(Errno::INVAL), Some(freezer)) => {
            freezer.freeze()?;
            place.detach()?;
            Ok(place.attach(&fresh, MoveMountFlags::empty()))
        }
        (Err(Errno::INVAL), None) => refuse(
            "before Linux 6.5 the pod must be frozen for this, which takes its cgroup and the state directory",
        ),
        (Err(errno), _) => Err(errno).doing("attach the fresh mount"),
    });
    match exchanged {
        // The container has no mount, and must stay frozen until the agent has seen to that.
        Ok(Err(errno)) => Err(errno).doing("attach the fresh mount"),
        other => {
            thaw();
            other.map(|_| true)
        }
    }
}

/// Handles on a container, which are taken while the host's `/proc` is in sight.
struct Container {
    mounts: File,
    /// Its user namespace, unless that is the agent's.
    user: Option<File>,
    own_descriptors: File,
}

impl Container {
    fn open(Replacement { pid, namespace, pod_uid, .. }: &Replacement) -> Result<Self> {
        let open = |path: String| File::open(&path).doing(format_args!("open {path}"));
        let number = |file: &File| file.metadata().map(|it| it.ino()).ok();
        let (user, mounts) =
            (open(format!("/proc/{pid}/ns/user"))?, open(format!("/proc/{pid}/ns/mnt"))?);
        let pod = Owner::of_pid(*pid).and_then(|owner| owner.pod);
        if number(&mounts) != Some(*namespace) || pod.is_none_or(|uid| uid.as_str() != pod_uid) {
            return refuse("the container has ended");
        }
        let is_own = number(&user) == number(&open("/proc/self/ns/user".into())?);
        Ok(Self {
            mounts,
            user: (!is_own).then_some(user),
            own_descriptors: open("/proc/self/fdinfo".into())?,
        })
    }

    fn has_fresh_beneath(&self, replacement: &Replacement) -> Result<bool> {
        let table =
            fs::read(format!("/proc/{}/mountinfo", replacement.pid)).doing("read its mounts")?;
        let table = mountinfo::parse(&table).doing("read its mounts")?;
        let find =
            |id| table.iter().find(|it| it.id == id && it.target == replacement.destination());
        let beneath = find(replacement.old).and_then(|old| find(old.parent_id));
        Ok(beneath.is_some_and(|it| Some(it.device) == replacement.binds[0].device))
    }

    fn mount_id(&self, file: &OwnedFd) -> Result<u64> {
        let (name, mut text) = (file.as_raw_fd().to_string(), String::new());
        let info = openat(&self.own_descriptors, name, OFlags::CLOEXEC, Mode::empty());
        File::from(info.doing("read a mount's id")?)
            .read_to_string(&mut text)
            .doing("read a mount's id")?;
        let id = text.lines().find_map(|line| line.strip_prefix("mnt_id:"));
        id.unwrap_or_default().trim().parse().doing("read a mount's id")
    }
}

/// A mount point in the container. Its parent is the working directory, so no later rename matters.
struct Place<'a>(&'a Path);

impl<'a> Place<'a> {
    fn enter(path: &'a Path) -> Result<Self> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return refuse("it is the container's root");
        };
        let what = format!("open {parent:?}, which must have no symlink in it");
        open(CWD, parent, ResolveFlags::empty()).and_then(fchdir).doing(what)?;
        Ok(Self(name.as_ref()))
    }

    fn open(&self) -> rustix::io::Result<OwnedFd> {
        open(CWD, self.0, ResolveFlags::empty())
    }

    fn is_mounted(&self) -> bool {
        open(CWD, self.0, ResolveFlags::NO_XDEV).err() == Some(Errno::XDEV)
    }

    fn attach(&self, tree: &OwnedFd, how: MoveMountFlags) -> rustix::io::Result<()> {
        move_mount(tree, "", CWD, self.0, how | MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
    }

    /// It is lazy, since the container's processes may hold the old mount for as long as they live.
    fn detach(&self) -> Result<()> {
        unmount(self.0, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).doing("detach the old mount")
    }
}

/// kubelet would give the next container its old bind of the subPath, or fail on it.
fn rebind_subpath(Replacement { subpath_bind, binds, is_resumed, .. }: &Replacement) -> Result<()> {
    let Some(path) = subpath_bind.as_deref().filter(|path| !(*is_resumed && is_mount_point(path)))
    else {
        return Ok(());
    };
    let (fresh, what) = (tree::clone_source(&binds[0])?, format!("bind the subPath at {path:?}"));
    if is_mount_point(path) {
        unmount(path, UnmountFlags::NOFOLLOW).doing(&what)?;
    }
    match open(CWD, path, ResolveFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        place => place.and_then(|place| tree::attach(&fresh, &place)).doing(&what),
    }
}

fn identity(file: &OwnedFd) -> Option<(u32, u32, u64)> {
    let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::INO).ok()?;
    Some((status.stx_dev_major, status.stx_dev_minor, status.stx_ino))
}

/// Whether a directory of the node's disk holds more than empty directories. In doubt, it does.
fn has_files(dir: &OwnedFd, depth: usize) -> bool {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let entries = match openat(dir, ".", flags, Mode::empty()).and_then(Dir::new) {
        Ok(entries) if depth > 0 => entries,
        // It has been removed, which only an empty one can be.
        Err(Errno::NOENT) => return false,
        _ => return true,
    };
    entries.into_iter().any(|entry| {
        let Ok(entry) = entry else { return true };
        let name = entry.file_name();
        match openat2(dir, name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
            _ if name == c"." || name == c".." => false,
            Ok(inner) => has_files(&inner, depth - 1),
            // Another volume is mounted there, and is not entered.
            Err(errno) => errno != Errno::XDEV,
        }
    })
}
