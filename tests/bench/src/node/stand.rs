//! One node: the dev driver and a root, beside an API server.

use std::{
    cell::RefCell,
    fs,
    path::{Path, PathBuf},
};

use mountwarden_test_driver::DevDriver;
use mountwarden_test_node::mount;
use mountwarden_test_rig::{Scratch, isolate, tools};
use tempfile::TempDir;

use super::{calls::Calls, control::Control};
use crate::agent::Agent;

pub(super) struct Stand {
    pub(super) control: Control,
    pub(super) driver: DevDriver,
    pub(super) calls: RefCell<Calls>,
    pub(super) root: PathBuf,
    scratch: Scratch,
    /// What the root and the agents' files lie on, so that an fsync is a real one.
    _disk: TempDir,
}

impl Stand {
    pub(super) fn new() -> Self {
        Self::on(&tools::dir(), Control::new)
    }

    /// A guest's root lies in its memory.
    pub(super) fn in_guest() -> Self {
        Self::on("/tmp".as_ref(), Control::outside)
    }

    fn on(disk: &Path, control: fn() -> Control) -> Self {
        let (disk, scratch) = (TempDir::new_in(disk).unwrap(), isolate().unwrap());
        // Its threads do the floor's work on the root, so they must start in this mount namespace.
        let control = control();
        let root = scratch.path().join("root");
        mount::bind(&disk.path().join("root"), &root);
        mount::bind(&disk.path().join("agents"), &scratch.path().join("agents"));
        fs::create_dir(scratch.path().join("cgroups")).unwrap();
        let driver = DevDriver::start(&root, scratch.path().join("driver"));
        let calls = Calls::new(driver.data_dir()).into();
        Self { control, driver, calls, root, scratch, _disk: disk }
    }

    pub(super) fn dir(&self) -> &Path {
        self.scratch.path()
    }

    pub(super) fn agent(&self, flags: &str) -> Agent {
        self.agent_with(&self.control.kubeconfig, flags)
    }

    pub(super) fn agent_with(&self, kubeconfig: &Path, flags: &str) -> Agent {
        let (root, file, node) = (self.root.display(), kubeconfig.display(), &self.control.node);
        let flags = format!("--root-dir {root} --kubeconfig {file} --node-name {node} {flags}");
        Agent::start(&self.dir().join("agents"), &flags)
    }

    /// No runtime starts its pods, so none has a cgroup.
    pub(super) fn managing(&self) -> String {
        format!("--mode manage --cgroup-root {}/cgroups", self.dir().display())
    }
}
