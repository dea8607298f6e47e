//! Builds the new mount, with those inside it, in a mount namespace that nobody else sees.
//!
//! That needs no call that Linux 5.10 lacks, and the container gets the whole tree in one step.

use std::{
    fs::{self, File},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{
        AtFlags, CWD, FileType, ResolveFlags, StatVfsMountFlags, StatxAttributes, StatxFlags,
        fstatvfs, statx,
    },
    mount::{
        MountFlags, MountPropagationFlags as Propagation, MoveMountFlags, OpenTreeFlags, mount,
        mount_change, mount_remount, move_mount, open_tree,
    },
};

use super::replacement::Bind;
use crate::{
    dead::{open, probe},
    error::{Doing, Result, refuse},
};

/// Within a volume, a lookup stays in it. [`open`] follows no symlink either.
const INSIDE: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_XDEV);
const BY_DESCRIPTORS: MoveMountFlags =
    MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);
const NAME: &str = "volume";

/// A detached mount of a bind's source. The source must still be mounted, and live.
pub(super) fn clone_source(bind: &Bind) -> Result<OwnedFd> {
    let Bind { source, part, .. } = bind;

    let mut file =
        open(CWD, source, ResolveFlags::empty()).doing(format_args!("open {source:?}"))?;
    if bind.device.is_some() {
        let status =
            statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        if !status.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return refuse(format!("{source:?} is not mounted any more"));
        }
    }
    if part != Path::new("") {
        let what = format!("open the subPath {part:?}, which must exist and have no symlink in it");
        file = open(&file, part, INSIDE).doing(what)?;
    }
    if kind(&file) == Some(FileType::Symlink) {
        return refuse(format!("the subPath {part:?} is a symlink"));
    }
    probe(&file).doing(format_args!("use the host's mount at {source:?}"))?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(&file, "", flags | OpenTreeFlags::AT_EMPTY_PATH)
        .doing(format_args!("clone {source:?}"))
}

/// A file's type, from the kernel's cache.
pub(super) fn kind(file: impl AsFd) -> Option<FileType> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(file, "", flags, StatxFlags::TYPE).ok()?;
    Some(FileType::from_raw_mode(status.stx_mode.into())).filter(|kind| *kind != FileType::Unknown)
}

pub(super) fn attach(tree: &OwnedFd, at: &OwnedFd) -> rustix::io::Result<()> {
    move_mount(tree, "", at, "", BY_DESCRIPTORS)
}

/// Returns the detached tree. The process is left in a namespace of its own, and in `user_namespace`
/// if one is given. `workbench` is any directory of the host.
pub(super) fn build(
    binds: &[Bind],
    workbench: &Path,
    user_namespace: Option<&File>,
) -> Result<OwnedFd> {
    // A clone of the host's own mount would join its peer group, and leak what is mounted in it.
    unshare(CloneFlags::CLONE_NEWNS).doing("make a mount namespace")?;
    mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)
        .doing("make its mounts slaves")?;
    let clones = binds.iter().map(clone_source).collect::<Result<Vec<_>>>()?;
    let (Some(outer), Some(top)) = (binds.first(), clones.first()) else {
        return refuse("there is nothing to mount");
    };

    mount("none", workbench, "tmpfs", MountFlags::empty(), None).doing("mount a tmpfs")?;
    std::env::set_current_dir(workbench).doing("enter that tmpfs")?;
    let is_directory = kind(top) == Some(FileType::Directory);
    if is_directory { fs::create_dir(NAME) } else { fs::write(NAME, "") }
        .doing("make a mount point")?;
    for (index, (bind, clone)) in binds.iter().zip(&clones).enumerate() {
        let place = match bind.destination.strip_prefix(&outer.destination) {
            Ok(inside) if index > 0 => open(top, inside, ResolveFlags::BENEATH),
            _ => open(CWD, NAME.as_ref(), ResolveFlags::empty()),
        };
        let what = format!("mount {:?} in the fresh volume", bind.destination);
        let place = place.doing(&what)?;
        if kind(&place) == Some(FileType::Symlink) {
            return refuse(format!("{:?} is a symlink in the fresh volume", bind.destination));
        }
        if bind.options.split(',').any(|option| option == "idmapped") {
            map_ids(clone, user_namespace)?;
        }
        attach(clone, &place).and_then(|()| restrict(clone, bind)).doing(&what)?;
    }

    // The kernel locks a mount's flags when it copies the mount for a less privileged owner. Without
    // that, the container's root could make a read-only volume writable.
    if let Some(user_namespace) = user_namespace {
        setns(user_namespace, CloneFlags::CLONE_NEWUSER).doing("enter the pod's user namespace")?;
        unshare(CloneFlags::CLONE_NEWNS).doing("make a mount namespace there")?;
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(CWD, NAME, flags | OpenTreeFlags::AT_RECURSIVE).doing("clone the fresh mount")
}

/// Gives an attached mount every restriction that the host's or the container's has.
fn restrict(mount: &OwnedFd, bind: &Bind) -> rustix::io::Result<()> {
    let (host, path) = (fstatvfs(mount)?.f_flag, format!("/proc/self/fd/{}", mount.as_raw_fd()));
    let mut flags = MountFlags::BIND;
    for (flag, of_host, option) in [
        (MountFlags::RDONLY, StatVfsMountFlags::RDONLY, "ro"),
        (MountFlags::NOSUID, StatVfsMountFlags::NOSUID, "nosuid"),
        (MountFlags::NODEV, StatVfsMountFlags::NODEV, "nodev"),
        (MountFlags::NOEXEC, StatVfsMountFlags::NOEXEC, "noexec"),
        (MountFlags::NOSYMFOLLOW, StatVfsMountFlags::empty(), "nosymfollow"),
        (MountFlags::NOATIME, StatVfsMountFlags::empty(), "noatime"),
        (MountFlags::NODIRATIME, StatVfsMountFlags::empty(), "nodiratime"),
    ] {
        flags.set(flag, host.intersects(of_host) || bind.options.split(',').any(|it| it == option));
    }
    mount_remount(&path, flags, "")?;
    if bind.follows_host { Ok(()) } else { mount_change(&path, Propagation::PRIVATE) }
}

/// Maps a detached mount's ids as the pod's user namespace does.
fn map_ids(mount: &OwnedFd, user_namespace: Option<&File>) -> Result<()> {
    const MOUNT_ATTR_IDMAP: u64 = 0x0010_0000;
    let Some(user_namespace) = user_namespace else {
        return refuse("its ids are mapped, and it has no user namespace that tells how");
    };
    // The kernel's `struct mount_attr`: flags to set, flags to clear, propagation, and namespace.
    let attributes = [MOUNT_ATTR_IDMAP, 0, 0, user_namespace.as_raw_fd().unsigned_abs().into()];
    #[allow(unsafe_code, reason = "no crate that the agent uses wraps this call")]
    // SAFETY: the name ends with a zero, and `attributes` has the size that is given. The kernel only
    // reads them, and both outlive the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    };
    nix::errno::Errno::result(result).map(drop).doing("map the fresh mount's ids")
}
