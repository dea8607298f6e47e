//! The driver's own mount namespace, as a pod with a bidirectional mount of the root has.

use std::{
    fs::{self, File},
    io,
    path::Path,
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    fs::CWD,
    mount::{
        MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change,
        move_mount, open_tree,
    },
    thread::{UnshareFlags, unshare_unsafe},
};

use crate::mounts;

/// Moves the process, which must still have one thread, into its namespace.
///
/// Mounts under `root` reach the host. All else only follows the host, so that a volume which the
/// host unmounts is not pinned here.
pub(crate) fn enter(root: &Path, workbench: &Path) -> Result<()> {
    unshare().context("can't make a mount namespace, which takes root")?;
    ensure!(
        mounts::holder_of(root)?.shared,
        "{0} is not on a shared mount, so no volume would reach the host: \
         run `mount --bind {0} {0} && mount --make-rshared {0}`",
        root.display()
    );
    // The copy stays a peer of the host's mount when the original stops being one.
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, root, copy | OpenTreeFlags::OPEN_TREE_CLOEXEC)
        .context("can't copy the root's mounts")?;
    only_follow()?;
    move_mount(tree, "", CWD, root, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .context("can't mount the root")?;
    fs::create_dir_all(workbench)?;
    mount("workbench", workbench, "tmpfs", MountFlags::empty(), c"mode=0700")
        .context("can't mount a tmpfs")
}

/// Does `work` in a namespace from which nothing reaches the host. It lasts as long as the file.
pub(crate) fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> Result<(T, File)> {
    let work = || {
        unshare()?;
        only_follow()?;
        Ok((work(), File::open("/proc/thread-self/ns/mnt")?))
    };
    thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("the work panicked"))?
}

fn only_follow() -> io::Result<()> {
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

#[expect(unsafe_code, reason = "rustix has no safe form of unshare")]
fn unshare() -> io::Result<()> {
    // SAFETY: only unsharing the table of file descriptors is unsound, and this does not.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?)
}
