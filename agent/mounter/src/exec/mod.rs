//! Makes the calling thread one of a pod's containers, for `mountwarden exec`.
//!
//! It gets a cgroup of the pod's, and a mount namespace that has the host's files and the
//! container's volumes. Nothing is made on the host's filesystems but a volume's `subPath`.

mod mount_points;

use std::{
    env,
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::OwnedFd,
    path::{Component, Path, PathBuf},
};

use mountwarden_core::Container;
use mountwarden_mounts::mountinfo;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags},
    io::Errno,
    mount::{
        MountPropagationFlags, MoveMountFlags, UnmountFlags, mount_bind, mount_change, move_mount,
        unmount,
    },
};

use self::mount_points::{MountPoints, copy_of, make_read_only};
use crate::error::{Doing, Result, refuse};

/// Where a container has a volume.
pub struct Volume {
    /// The path on the host.
    pub source: PathBuf,
    /// The path in the container.
    pub destination: PathBuf,
    /// The part of the volume that the container has, or nothing.
    pub sub_path: PathBuf,
    /// Whether the container may not write to it.
    pub read_only: bool,
    /// Whether it gets the mounts that the host makes inside it later.
    pub follows_host: bool,
    /// Whether `source` must be a mount point.
    pub is_mount: bool,
}

/// Enters the mount namespace of the agent, in which its paths hold.
pub fn enter_namespace_of(pid: i32) -> Result<()> {
    let (cwd, path) = (env::current_dir(), format!("/proc/{pid}/ns/mnt"));
    if fs::read_link(&path).ok() == fs::read_link("/proc/self/ns/mnt").ok() {
        return Ok(());
    }
    let namespace = File::open(path).doing("open the agent's mount namespace")?;
    let enter =
        unshare(CloneFlags::CLONE_FS).and_then(|()| setns(namespace, CloneFlags::CLONE_NEWNS));
    enter.doing("enter the agent's mount namespace")?;
    _ = cwd.and_then(env::set_current_dir);
    Ok(())
}

/// Moves the process to a new cgroup below its pod's, and removes those of earlier commands.
pub fn join_pod(pod_cgroup: &Path, container: &str) -> Result<()> {
    for earlier in fs::read_dir(pod_cgroup).into_iter().flatten().flatten() {
        _ = fs::remove_dir(earlier.path());
    }
    let id = format!("{}{:032x}", Container::exec_prefix(container), fastrand::u128(..));
    let own = pod_cgroup.join(id);
    let join = || fs::create_dir_all(&own).and_then(|()| fs::write(own.join("cgroup.procs"), "0"));
    // Another command, or the agent, may remove the cgroup while it is still empty.
    let is_lost =
        |it: &io::Error| matches!(Errno::from_io_error(it), Some(Errno::NOENT | Errno::NODEV));
    let attempts =
        std::iter::repeat_with(join).take(100).find(|it| !it.as_ref().is_err_and(is_lost));
    let joined = attempts.unwrap_or_else(|| Err(ErrorKind::NotFound.into()));
    joined.doing(format!("join the cgroup {own:?}, which keeps the pod's volumes"))
}

/// Gives the thread a namespace of its own with these volumes, and with no other mount of `root`.
pub fn mount_volumes(root: &Path, mut volumes: Vec<Volume>) -> Result<()> {
    let cwd = env::current_dir();
    unshare(CloneFlags::CLONE_NEWNS).doing("make a mount namespace")?;
    let downstream = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", downstream).doing("keep the command's mounts from the host")?;
    volumes.sort_by_key(|volume| volume.destination.components().count());
    let copies = volumes.iter().map(copy_volume).collect::<Result<Vec<_>>>()?;
    drop_mounts_below(root)?;

    let (mut points, mut read_only) = (MountPoints::default(), Vec::new());
    for (volume, copy) in volumes.iter().zip(copies) {
        let mut place = || {
            let kind = FileType::from_raw_mode(rustix::fs::fstat(&copy)?.st_mode);
            let at = points.make(&volume.destination, kind.is_dir())?;
            move_mount(&copy, "", CWD, &at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            if !volume.follows_host {
                mount_change(&at, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            }
            read_only.extend(volume.read_only.then_some(at));
            io::Result::Ok(())
        };
        place().doing(format!("mount a volume at {:?}", volume.destination))?;
    }
    // A mount point inside a read-only volume had to be made first.
    for path in read_only.iter().chain(points.stand_ins()) {
        make_read_only(path).doing(format!("make {path:?} read-only"))?;
    }
    _ = cwd.and_then(env::set_current_dir);
    Ok(())
}

/// A detached copy of the volume's mount, or of the part that its `subPath` names.
fn copy_volume(Volume { source, sub_path, is_mount, .. }: &Volume) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let top = rustix::fs::open(source, flags, Mode::empty()).doing(format!("open {source:?}"))?;
    let found = rustix::fs::statx(&top, "", AtFlags::EMPTY_PATH, StatxFlags::MODE);
    let found = found.doing(format!("look at {source:?}"))?;
    if *is_mount && !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return refuse(format!(
            "{source:?} is not mounted, so the command would write to the node's disk"
        ));
    }
    if sub_path.components().any(|it| !matches!(it, Component::Normal(_) | Component::CurDir)) {
        return refuse(format!("the subPath {sub_path:?} must be relative, and have no `..`"));
    }
    let open =
        |path: &Path| rustix::fs::openat2(&top, path, flags, Mode::empty(), ResolveFlags::BENEATH);
    // As kubelet does, it gives a missing directory the mode of the volume's own.
    let descend = |(path, dir): (PathBuf, OwnedFd), name: &std::ffi::OsStr| {
        let path = path.join(name);
        if matches!(open(&path), Err(Errno::NOENT)) {
            rustix::fs::mkdirat(&dir, name, Mode::from_raw_mode(found.stx_mode.into()))?;
        }
        open(&path).map(|part| (path, part))
    };
    let start = (PathBuf::new(), top.try_clone().doing("copy a descriptor")?);
    let (_, part) = sub_path
        .iter()
        .try_fold(start, descend)
        .doing(format!("open the subPath {sub_path:?} within its volume"))?;
    copy_of(&part, "".as_ref()).doing(format!("bind {source:?}"))
}

/// The command must keep no other pod's volume alive. These unmounts do not reach the host.
fn drop_mounts_below(root: &Path) -> Result<()> {
    let table = fs::read("/proc/thread-self/mountinfo").doing("read mountinfo")?;
    let table = mountinfo::parse(&table).doing("read mountinfo")?;
    for mount in table.iter().rev().filter(|it| it.target.starts_with(root) && it.target != root) {
        // It may have gone with its parent, or on the host.
        _ = unmount(&mount.target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    // A volume's path on the host now leads to its bare directory, where a file would lie hidden.
    for dir in ["pods", "plugins"].map(|it| root.join(it)).iter().filter(|it| it.exists()) {
        let private = || {
            mount_bind(dir, dir).and_then(|()| mount_change(dir, MountPropagationFlags::PRIVATE))
        };
        private()
            .map_err(Into::into)
            .and_then(|()| make_read_only(dir))
            .doing(format!("make {dir:?} read-only"))?;
    }
    Ok(())
}
