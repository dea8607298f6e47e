//! A running source, seen as the core would see it.

use std::{
    collections::BTreeMap,
    io::Write,
    path::Path,
    sync::{Arc, Mutex, Once},
};

use mountwarden_core::{
    DriverName, ObjectRef, Pod, Resolution, Update, VolumeHandle, VolumeId, VolumeSpec,
};
use mountwarden_kube::{Options, Origin, Source};
use mountwarden_test_cluster::{Identity, Sandbox};
use mountwarden_test_rig::{eventually, until};
use tokio::runtime::{Builder, Runtime};

/// No test gives it a CSIDriver.
pub(crate) const DRIVER: &str = "dev.csi.example";
pub(crate) const APP: &str = include_str!("../samples/app.yaml");

pub(crate) struct Agent {
    pub(crate) source: Source,
    updates: Arc<Mutex<Vec<Update>>>,
    runtime: Runtime,
    /// The name of its threads, which marks its lines in the log.
    mark: String,
}

/// What all agents have logged, at the level that users see.
static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(crate) fn runtime() -> Runtime {
    builder().build().unwrap()
}

fn builder() -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).enable_all();
    builder
}

pub(crate) fn volume(handle: &str) -> VolumeId {
    VolumeId {
        driver: DriverName::new(DRIVER).unwrap(),
        handle: VolumeHandle::new(handle).unwrap(),
    }
}

pub(crate) fn named(namespace: &str, name: &str) -> ObjectRef {
    ObjectRef { namespace: namespace.to_owned(), name: name.to_owned() }
}

/// A manager's options.
pub(crate) fn options(kube: &Sandbox, identity: &Identity) -> Options {
    let mut options = Options::new(Origin::Kubeconfig(kube.kubeconfig(identity)), kube.node());
    options.write_status = true;
    options
}

impl Agent {
    pub(crate) fn start(options: Options) -> Self {
        static LOGGING: Once = Once::new();
        LOGGING.call_once(|| {
            tracing_subscriber::fmt().with_thread_names(true).with_writer(|| LogWriter).init()
        });
        let mark = format!("<{}>", options.node);
        let runtime = builder().thread_name(&mark).build().unwrap();
        let (source, mut receiver) = runtime.block_on(Source::start(options)).unwrap();
        let updates = Arc::<Mutex<Vec<_>>>::default();
        let log = updates.clone();
        runtime.spawn(async move {
            while let Some(update) = receiver.recv().await {
                log.lock().unwrap().push(update);
            }
        });
        Self { source, updates, runtime, mark }
    }

    /// A manager with the node's own credentials.
    pub(crate) fn on(kube: &Sandbox) -> Self {
        Self::start(options(kube, &Identity::Node))
    }

    pub(crate) fn watching(folder: &Path) -> Self {
        let mut options = Options::new(Origin::Manifests(folder.to_owned()), "here");
        options.selinux = true;
        Self::start(options)
    }

    pub(crate) fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    pub(crate) fn log(&self) -> Vec<String> {
        LOG.lock().unwrap().iter().filter(|line| line.contains(&self.mark)).cloned().collect()
    }

    pub(crate) fn updates(&self) -> Vec<Update> {
        self.updates.lock().unwrap().clone()
    }

    /// The pods that are desired now, by name.
    pub(crate) fn pods(&self) -> BTreeMap<String, Pod> {
        let mut pods = BTreeMap::new();
        for update in self.updates() {
            match update {
                Update::Pod(pod) => drop(pods.insert(pod.info.uid.clone(), pod)),
                Update::PodGone(uid) => assert!(pods.remove(&uid).is_some(), "{uid} was not there"),
                _ => {}
            }
        }
        pods.into_values().map(|pod| (pod.info.name.name.clone(), pod)).collect()
    }

    /// Each version of a pod that was sent.
    pub(crate) fn history(&self, name: &str) -> Vec<Pod> {
        let pods = self.updates().into_iter().filter_map(|update| match update {
            Update::Pod(pod) if pod.info.name.name == name => Some(pod),
            _ => None,
        });
        pods.collect()
    }

    /// `Ok` if the list of pods is complete, or else why not.
    pub(crate) fn list(&self) -> Result<(), String> {
        let last = self.updates().into_iter().rev().find_map(|update| match update {
            Update::Complete => Some(Ok(())),
            Update::Incomplete(why) => Some(Err(why)),
            _ => None,
        });
        last.unwrap_or_else(|| Err(String::new()))
    }

    pub(crate) fn departures(&self) -> usize {
        self.updates().iter().filter(|update| matches!(update, Update::PodGone(_))).count()
    }

    #[track_caller]
    pub(crate) fn await_complete(&self) {
        until("a complete list", || self.list().is_ok());
    }

    #[track_caller]
    pub(crate) fn await_incomplete(&self, part: &str) {
        until(&format!("a gap: {part}"), || self.list().is_err_and(|why| why.contains(part)));
    }

    #[track_caller]
    pub(crate) fn await_pod(&self, name: &str, holds: impl Fn(&Pod) -> bool) -> Pod {
        eventually(&format!("news of the pod {name}"), || self.pods().remove(name).filter(&holds))
    }

    #[track_caller]
    pub(crate) fn await_gone(&self, name: &str) {
        until(&format!("the pod {name} to go"), || !self.pods().contains_key(name));
    }

    /// Waits for a pod's first volume to be a CSI volume of which `holds` is true.
    #[track_caller]
    pub(crate) fn await_spec(&self, pod: &str, holds: impl Fn(&VolumeSpec) -> bool) -> VolumeSpec {
        eventually(&format!("the volume of {pod} to resolve"), || match self.first(pod)? {
            Resolution::Csi(spec) if holds(&spec) => Some((*spec).clone()),
            _ => None,
        })
    }

    #[track_caller]
    pub(crate) fn await_csi(&self, pod: &str) -> VolumeSpec {
        self.await_spec(pod, |_| true)
    }

    #[track_caller]
    pub(crate) fn await_blocked(&self, pod: &str, part: &str) {
        until(
            &format!("{pod} to be blocked: {part}"),
            || matches!(self.first(pod), Some(Resolution::Blocked(why)) if why.contains(part)),
        );
    }

    #[track_caller]
    pub(crate) fn await_unknown(&self, pod: &str, part: &str) {
        until(
            &format!("{pod} to be unknown: {part}"),
            || matches!(self.first(pod), Some(Resolution::Unknown(why)) if why.contains(part)),
        );
    }

    #[track_caller]
    pub(crate) fn await_problem(&self, part: &str) -> String {
        eventually(&format!("a problem: {part}"), || {
            self.source.problems().into_iter().find(|problem| problem.contains(part))
        })
    }

    #[track_caller]
    pub(crate) fn await_no_problems(&self) {
        until("the problems to clear", || self.source.problems().is_empty());
    }

    pub(crate) fn first(&self, pod: &str) -> Option<Resolution> {
        Some(self.pods().remove(pod)?.volumes.into_iter().next()?.resolution)
    }
}
