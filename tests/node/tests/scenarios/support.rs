//! States and checks that several scenarios share.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
};

use mountwarden_test_node::{Method, Node, Pod, Volume, mount};

/// A pod with one volume.
pub(crate) struct Tenant {
    pub(crate) pod: Pod,
    pub(crate) volume: Volume,
    pub(crate) target: PathBuf,
    pub(crate) stage: PathBuf,
}

impl Tenant {
    /// A new pod with this volume.
    pub(crate) fn of(node: &Node, name: &str, volume: Volume) -> Self {
        let pod = node.run_pod(name, &[&volume]);
        Self { target: node.target(&pod, &volume), stage: node.stage(&volume), pod, volume }
    }

    /// A new pod with a new claim of the same name.
    pub(crate) fn new(node: &Node, name: &str) -> Self {
        Self::of(node, name, node.claim(name))
    }

    /// Waits until it is ready, and writes to its volume.
    pub(crate) fn settled(self, node: &Node) -> Self {
        node.wait_ready(&self.pod);
        fs::write(self.target.join("table"), &self.volume.name).unwrap();
        self
    }

    /// Its changes that the driver has answered with OK.
    pub(crate) fn successes(&self, node: &Node) -> Vec<Method> {
        node.driver.successes(&self.volume.handle_in(&self.pod))
    }

    /// The ids of its mounts.
    pub(crate) fn mounts(&self) -> [Vec<u64>; 2] {
        [mount::ids(&self.stage), mount::ids(&self.target)]
    }

    /// Checks that its target shows what [`Self::settled`] wrote.
    #[track_caller]
    pub(crate) fn assert_has_data(&self) {
        assert_eq!(read(&self.target.join("table")), self.volume.name);
    }

    /// Checks that a new pod finds what [`Self::settled`] wrote, and deletes that pod.
    #[track_caller]
    pub(crate) fn assert_data_survived(&self, node: &Node) {
        let heir = Self::of(node, &format!("heir-of-{}", self.pod.name), self.volume.clone());
        node.wait_ready(&heir.pod);
        heir.assert_has_data();
        node.delete_pod(&heir.pod);
    }
}

#[track_caller]
pub(crate) fn read(file: &Path) -> String {
    match fs::read_to_string(file) {
        Ok(text) => text,
        Err(error) => panic!("{file:?}: {error}"),
    }
}

/// Has the agent serve a new pod, which shows that it has had its chance to act on all older news.
pub(crate) fn serve_a_bystander(node: &Node) -> Pod {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let name = format!("bystander-{}", SERIAL.fetch_add(1, Ordering::Relaxed));
    let pod = node.run_pod(&name, &[&node.inline("scratch", "dir")]);
    node.wait_ready(&pod);
    pod
}

/// Kills the agent, and takes its state directory away.
pub(crate) fn kill_and_forget(node: &mut Node) {
    node.kill();
    mount::tmpfs(&node.state_dir());
}

/// The findings of one kind.
pub(crate) fn findings_of(node: &Node, kind: &str) -> Vec<mountwarden_test_node::Value> {
    node.findings().into_iter().filter(|finding| finding["kind"] == kind).collect()
}
