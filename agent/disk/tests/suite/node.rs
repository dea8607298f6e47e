//! A managed root in a namespace of its own, and words for what tests do to it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_core::*;
use mountwarden_disk::{Access, Disk};
use mountwarden_test_rig::{Scratch, isolate};

pub(crate) const ALL: Removal = Removal::Everything { late: None };
pub(crate) const MANAGE: Access = Access::Manage { adopt: false };

pub(crate) struct Node {
    pub(crate) disk: Disk,
    pub(crate) root: PathBuf,
    pub(crate) scratch: Scratch,
}

impl Node {
    pub(crate) fn new() -> Option<Self> {
        let scratch = isolate()?;
        let root = scratch.path().join("root");
        tmpfs(&root);
        let disk = Disk::open(&root, scratch.path().join("state"), "node", MANAGE).unwrap();
        Some(Self { disk, root, scratch })
    }

    /// Restores a directory, and returns the driver's path.
    pub(crate) fn restored(&self, volume_dir: &VolumeDir) -> PathBuf {
        self.disk.restore(volume_dir, &record()).unwrap();
        self.disk.layout().path(volume_dir)
    }

    pub(crate) fn volume_dirs(&self) -> Vec<VolumeDir> {
        self.disk.scan().volume_dirs.into_iter().map(|(volume_dir, _)| volume_dir).collect()
    }

    pub(crate) fn is_bare(&self) -> bool {
        let is_empty = |dir| fs::read_dir(self.root.join(dir)).unwrap().count() == 0;
        is_empty("pods") && is_empty("plugins/kubernetes.io/csi")
    }
}

pub(crate) fn record() -> Record {
    let volume = VolumeId {
        driver: DriverName::new("d.io").unwrap(),
        handle: VolumeHandle::new("h").unwrap(),
    };
    Record { volume, lifecycle: Lifecycle::Persistent, selinux_label: None }
}

pub(crate) fn target(pod: &str, dir: &str, mode: VolumeMode) -> Target {
    Target { pod: PodUid::new(pod).unwrap(), dir: DirName::new(dir).unwrap(), mode }
}

pub(crate) fn volume_dir(pod: &str) -> VolumeDir {
    target(pod, "pv", VolumeMode::Filesystem).into()
}

pub(crate) fn stage() -> VolumeDir {
    Stage::hashed(&record().volume).into()
}

pub(crate) fn run(program: &str, args: &[&str], path: &Path) -> String {
    let output = Command::new(program).args(args).arg(path).output().unwrap();
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn tmpfs(path: &Path) {
    fs::create_dir_all(path).unwrap();
    run("mount", &["-t", "tmpfs", "-o", "size=4m,mode=755", "volume"], path);
}

pub(crate) fn write(path: impl AsRef<Path>, text: &str) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

pub(crate) fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}
