//! A node for one test: a root, a runtime, and blocking forms of the calls.

use std::{
    fs, future,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mountwarden_core::{
    Call, DirName, DriverName, Failure, Lifecycle, ObjectRef, PodInfo, PodUid, Setup, VolumeHandle,
    VolumeId, VolumeSpec,
};
use mountwarden_csi::{Credentials, Driver, DriverEvent, Options, Paths, Registry, Usage};
use mountwarden_test_driver::{self as dev, DEFAULT_NAME, DevDriver};
use mountwarden_test_rig::{PATIENCE, Scratch, eventually, isolate};
use tokio::{runtime::Runtime, sync::mpsc};

pub(crate) struct Node {
    pub(crate) runtime: Runtime,
    pub(crate) root: PathBuf,
    scratch: Scratch,
}

impl Node {
    pub(crate) fn new() -> Option<Self> {
        let scratch = isolate()?;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Some(Self { runtime: runtime.unwrap(), root: scratch.path().join("root"), scratch })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub(crate) fn driver(&self) -> dev::Options {
        DevDriver::options(&self.root, self.path("data"))
    }

    pub(crate) fn options(&self) -> Options {
        Options {
            registry_dir: self.root.join("plugins_registry"),
            endpoints: vec![],
            notify: true,
            state_dir: None,
        }
    }

    pub(crate) fn watch(&self, options: Options) -> Watch {
        self.watch_with(options, |_| Ok(()))
    }

    pub(crate) fn watch_with(
        &self,
        options: Options,
        hook: impl Fn(&Driver) -> Result<(), String> + Send + Sync + 'static,
    ) -> Watch {
        let _runtime = self.runtime.enter();
        let (registry, events) =
            Registry::start(options, move |driver| future::ready(hook(driver))).unwrap();
        Watch { registry, events }
    }

    /// Starts a driver and waits for it to register.
    pub(crate) fn serve(&self, options: dev::Options) -> (DevDriver, Client<'_>) {
        let dev = options.start();
        let mut watch = self.watch(self.options());
        let driver = watch.up();
        (dev, Client::new(self, driver, watch))
    }
}

pub(crate) struct Watch {
    pub(crate) registry: Registry,
    pub(crate) events: mpsc::Receiver<DriverEvent>,
}

impl Watch {
    /// The next `Up` or `Down`.
    #[track_caller]
    pub(crate) fn next(&mut self) -> DriverEvent {
        eventually("news of a driver", || {
            self.events.try_recv().ok().filter(|event| !matches!(event, DriverEvent::Withdrawn(_)))
        })
    }

    #[track_caller]
    pub(crate) fn up(&mut self) -> Driver {
        match self.next() {
            DriverEvent::Up(driver) => driver,
            other => panic!("expected a driver to come up, got {other:?}"),
        }
    }

    #[track_caller]
    pub(crate) fn down(&mut self) -> DriverName {
        match self.next() {
            DriverEvent::Down(name) => name,
            other => panic!("expected a driver to go down, got {other:?}"),
        }
    }
}

pub(crate) struct Client<'a> {
    node: &'a Node,
    pub(crate) driver: Driver,
    pub(crate) watch: Watch,
    pub(crate) credentials: Credentials,
    pub(crate) deadline: Duration,
}

impl<'a> Client<'a> {
    pub(crate) fn new(node: &'a Node, driver: Driver, watch: Watch) -> Self {
        Self { node, driver, watch, credentials: Credentials::default(), deadline: PATIENCE }
    }

    pub(crate) fn staging(&self, spec: &VolumeSpec) -> PathBuf {
        self.node.root.join("staging").join(spec.dir.as_str())
    }

    pub(crate) fn target(&self, spec: &VolumeSpec, pod: &str) -> PathBuf {
        self.node.root.join("pods").join(pod).join(spec.dir.as_str())
    }

    pub(crate) fn paths(&self, spec: &VolumeSpec, pod: &str) -> Paths {
        let staged = self.driver.capabilities().stage && spec.lifecycle == Lifecycle::Persistent;
        Paths { target: Some(self.target(spec, pod)), staging: staged.then(|| self.staging(spec)) }
    }

    pub(crate) fn call(&self, call: &Call, paths: &Paths) -> Result<(), Failure> {
        self.node.runtime.block_on(self.driver.call(call, paths, &self.credentials, self.deadline))
    }

    pub(crate) fn stage(&self, spec: &VolumeSpec) -> Result<(), Failure> {
        fs::create_dir_all(self.staging(spec)).unwrap();
        self.call(&Call::Stage(setup(spec, "a")), &self.paths(spec, "a"))
    }

    pub(crate) fn publish(&self, spec: &VolumeSpec, pod: &str) -> Result<PathBuf, Failure> {
        self.call(&Call::Publish(setup(spec, pod), None), &self.paths(spec, pod))?;
        Ok(self.target(spec, pod))
    }

    /// Stages if the driver does, and publishes.
    pub(crate) fn set_up(&self, spec: &VolumeSpec, pod: &str) -> PathBuf {
        if self.driver.capabilities().stage {
            self.stage(spec).unwrap();
        }
        self.publish(spec, pod).unwrap()
    }

    pub(crate) fn expand(&self, spec: &VolumeSpec, size: u64) -> Result<(), Failure> {
        let spec = VolumeSpec { grow_to: Some(size), ..spec.clone() };
        self.call(&Call::Expand(setup(&spec, "a"), None), &self.paths(&spec, "a"))
    }

    pub(crate) fn unpublish(&self, spec: &VolumeSpec, pod: &str) -> Result<(), Failure> {
        self.call(&Call::Unpublish(spec.id.clone()), &self.paths(spec, pod))
    }

    pub(crate) fn unstage(&self, spec: &VolumeSpec) -> Result<(), Failure> {
        self.call(&Call::Unstage(spec.id.clone()), &self.paths(spec, "a"))
    }

    pub(crate) fn stats(&self, spec: &VolumeSpec, path: &Path) -> Result<Usage, Failure> {
        self.node.runtime.block_on(self.driver.stats(&spec.id, path, self.deadline))
    }
}

/// A loop-backed volume.
pub(crate) fn ext4(handle: &str) -> VolumeSpec {
    let driver = DriverName::new(DEFAULT_NAME).unwrap();
    let id = VolumeId { driver, handle: VolumeHandle::new(handle).unwrap() };
    VolumeSpec::new(id, DirName::new(handle).unwrap())
}

/// A volume that is a plain directory.
pub(crate) fn dir(handle: &str) -> VolumeSpec {
    VolumeSpec { attributes: map([("backing", "dir")]), ..ext4(handle) }
}

pub(crate) fn setup(spec: &VolumeSpec, pod: &str) -> Setup {
    let name = ObjectRef { namespace: "shop".into(), name: format!("pod-{pod}") };
    let pod = PodInfo { uid: PodUid::new(pod).unwrap(), name, service_account: "clerk".into() };
    let publish_context = map([("lun", "7")]);
    Setup { pod: Arc::new(pod), spec: Arc::new(spec.clone()), publish_context }
}

pub(crate) fn map<V: for<'a> From<&'a str>, const N: usize>(
    pairs: [(&str, &str); N],
) -> std::collections::BTreeMap<String, V> {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}
