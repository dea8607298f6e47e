//! The fixture itself, and the life of its agent.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
};

use mountwarden_test_cluster::{Identity, Sandbox, sandbox};
use mountwarden_test_driver::{DEFAULT_NAME, DevDriver, Options};
use mountwarden_test_rig::{Process, Scratch, Signal, isolate, until};
use serde_json::json;

use crate::mountwarden;

/// Where a node's pods come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A folder.
    Manifests,
    /// A real API server, behind a proxy, with the node's own credentials.
    Cluster,
}

/// One node. It belongs to the thread that made it, whose mount namespace it lives in.
pub struct Node {
    agent: Option<Process>,
    /// It runs from the start. With a cluster its name is unique, and it needs no attaching.
    pub driver: DevDriver,
    /// The agent's root, free of symlinks.
    pub root: PathBuf,
    /// The agent's credentials, with a cluster.
    pub kubeconfig: Option<PathBuf>,
    pub(crate) sandbox: Option<Sandbox>,
    scratch: Scratch,
}

impl Node {
    /// A node whose driver runs and whose agent does not. `None` if the machine lacks something.
    pub fn new(source: Source) -> Option<Self> {
        // A cluster outlives this test, so it must not start in this test's namespace.
        let sandbox = if source == Source::Cluster { Some(sandbox()?) } else { None };
        let scratch = isolate()?;
        let (root, data) = (scratch.path().join("root"), scratch.path().join("driver"));
        fs::create_dir(scratch.path().join("manifests")).expect("a folder for manifests");
        fs::create_dir(scratch.path().join("cgroup")).expect("a folder for cgroups");
        let name = sandbox.as_ref().map_or(DEFAULT_NAME.into(), |kube| kube.unique("csi"));
        if let Some(kube) = &sandbox {
            let modes = ["Persistent", "Ephemeral"];
            kube.csi_driver(&name, json!({"attachRequired": false, "volumeLifecycleModes": modes}));
        }
        let driver = DevDriver::options(&root, data).name(&name).start();
        let kubeconfig = sandbox.as_ref().map(|kube| kube.kubeconfig(&Identity::Node));
        Some(Self { agent: None, driver, root, kubeconfig, sandbox, scratch })
    }

    /// A node with a folder of manifests.
    pub fn with_manifests() -> Option<Self> {
        Self::new(Source::Manifests)
    }

    /// A node in a real cluster.
    pub fn with_cluster() -> Option<Self> {
        Self::new(Source::Cluster)
    }

    /// Stops the driver, and starts one with the same name, volumes and journal, and other options.
    pub fn change_driver(&mut self, change: impl FnOnce(Options) -> Options) {
        self.driver.stop();
        let usual = DevDriver::options(&self.root, self.driver.data_dir()).name(self.driver.name());
        self.driver = change(usual).start();
    }

    /// Its share of the cluster.
    #[track_caller]
    pub fn kube(&self) -> &Sandbox {
        self.sandbox.as_ref().expect("the node has a cluster")
    }

    /// The node's name.
    pub fn name(&self) -> &str {
        self.sandbox.as_ref().map_or("node", Sandbox::node)
    }

    /// The namespace of its pods.
    pub fn namespace(&self) -> &str {
        self.sandbox.as_ref().map_or("default", Sandbox::namespace)
    }

    /// A path beside the root, on the same shared tmpfs.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// The agent's state directory.
    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    /// The agent's control socket.
    pub fn socket(&self) -> PathBuf {
        self.path("agent.sock")
    }

    /// The folder of manifests.
    pub fn manifests(&self) -> PathBuf {
        self.path("manifests")
    }

    /// The directory in which the agent looks for pods' cgroups.
    pub fn cgroup_root(&self) -> PathBuf {
        self.path("cgroup")
    }

    /// `mountwarden run`, set to manage this node through eBPF. Those settings are in its
    /// environment, so `flags` override them.
    pub fn run_command(&self, flags: &[&str]) -> Command {
        let mut command = mountwarden();
        command.arg("run").args(flags);
        command.env("MOUNTWARDEN_MODE", "manage").env("MOUNTWARDEN_MOUNT_EVENTS", "ebpf");
        command.env("MOUNTWARDEN_ROOT_DIR", &self.root).env("MOUNTWARDEN_NODE_NAME", self.name());
        command.env("MOUNTWARDEN_STATE_DIR", self.state_dir());
        command.env("MOUNTWARDEN_SOCKET", self.socket());
        command.env("MOUNTWARDEN_CGROUP_ROOT", self.cgroup_root());
        match &self.kubeconfig {
            Some(file) => command.env("MOUNTWARDEN_KUBECONFIG", file),
            None => command.env("MOUNTWARDEN_MANIFESTS", self.manifests()),
        };
        command
    }

    /// Kills any agent with SIGKILL, and starts `command` as the agent, without waiting for it.
    pub fn launch(&mut self, command: &mut Command) {
        self.kill();
        self.agent = Some(Process::spawn(command, &self.path("agent.log")));
    }

    /// Launches the agent, and waits until it answers. Its list of pods may still be incomplete.
    #[track_caller]
    pub fn start_unready(&mut self, flags: &[&str]) {
        self.launch(&mut self.run_command(flags));
        self.wait_serving();
    }

    /// Launches the agent, and waits until it is ready. On a running agent, that is `kill -9` and
    /// a restart.
    #[track_caller]
    pub fn start(&mut self, flags: &[&str]) {
        self.start_unready(flags);
        self.wait_status("the agent is ready", |status| status["ready"] == true);
    }

    /// Waits until the agent answers on its socket, and panics if it exits instead.
    #[track_caller]
    pub fn wait_serving(&mut self) {
        until("the agent answers", || {
            let exited = self.agent().exited();
            assert!(exited.is_none(), "the agent ended with {exited:?}");
            self.socket().exists() && self.cli(&["status"]).code == 0
        });
    }

    /// The agent's process.
    #[track_caller]
    pub fn agent(&mut self) -> &mut Process {
        self.agent.as_mut().expect("the agent has been started")
    }

    /// Stops the agent with SIGTERM.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.agent().signal(Signal::SIGTERM);
        self.agent().wait()
    }

    /// Kills the agent with SIGKILL, if it runs.
    pub fn kill(&mut self) {
        self.agent = None;
    }

    /// What the agent has logged, in all its runs.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("agent.log")).unwrap_or_default()).into_owned()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() && self.agent.is_some() {
            let status = mountwarden().arg("status").arg("--socket").arg(self.socket()).output();
            let status = status.map(|output| output.stdout).unwrap_or_default();
            eprintln!("---- status ----\n{}", String::from_utf8_lossy(&status));
            eprintln!("---- under the root ----\n{:#?}", self.leftovers());
        }
    }
}
