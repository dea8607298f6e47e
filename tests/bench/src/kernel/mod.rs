//! The parts that need a mount table, and no pod.

pub(crate) mod events;
mod followers;
pub(crate) mod guest;
pub(crate) mod mountsnoop;
pub(crate) mod pile;
pub(crate) mod storm;
pub(crate) mod tax;

use std::{
    fs,
    path::{Path, PathBuf},
};

use mountwarden_test_node::mount;
use mountwarden_test_rig::{is_mounted, mounts};
use nix::mount::MsFlags;

/// Adds mounts under `<dir>/others` until the table has `size`. Their paths are as long as a
/// runtime's.
pub(crate) fn fill(dir: &Path, size: usize) {
    // The kernel's own unmount takes longer the more siblings a mount has, so these get another
    // parent.
    let (dir, source) = (dir.join("others"), dir.join("others/sources"));
    if !is_mounted(&dir) {
        mount::tmpfs(&dir);
    }
    for index in mounts().len()..size {
        let name = format!("{index:064x}");
        mount::bind(&source.join(&name), &dir.join(format!("run/containerd/k8s.io/{name}/rootfs")));
    }
}

/// A directory that can be bound on another, as cheaply as a mount can be made.
struct Bind {
    source: PathBuf,
    target: PathBuf,
}

impl Bind {
    fn new(dir: &Path, target: &str) -> Self {
        let this = Self { source: dir.join("source"), target: dir.join(target) };
        [&this.source, &this.target].iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
        this
    }

    fn mount(&self) {
        let none = None::<&str>;
        nix::mount::mount(Some(&self.source), &self.target, none, MsFlags::MS_BIND, none).unwrap();
    }

    fn unmount(&self) {
        nix::mount::umount(&self.target).unwrap();
    }
}
