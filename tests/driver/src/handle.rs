//! Starts, steers and questions the driver's process. Like the rig, it panics on any error.

use std::{
    fs,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::Command,
    time::SystemTime,
};

use mountwarden_test_rig::{Process, Signal, binary, eventually, until};
use tonic::Code;

use crate::{Call, DEFAULT_NAME, Fault, FaultId, FaultStore, Journal, Method, Misdeed};

/// How to run a driver. Each method stands for the flag of the same name.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    root: PathBuf,
    data_dir: PathBuf,
    name: String,
    endpoint: Option<PathBuf>,
    registers: bool,
    flags: Vec<String>,
}

impl Options {
    /// Its name.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Its socket, in place of `<root>/plugins/<name>/csi.sock`.
    pub fn endpoint(self, socket: impl Into<PathBuf>) -> Self {
        Self { endpoint: Some(socket.into()), ..self }
    }

    /// It has no registration socket.
    pub fn no_registration(self) -> Self {
        Self { registers: false, ..self }.flag("--no-registration")
    }

    /// It does not stage.
    pub fn no_staging(self) -> Self {
        self.flag("--staging=off")
    }

    /// It stages below the staging path, with a file beside the mount, as Ceph RBD does.
    pub fn staging_below(self) -> Self {
        self.flag("--staging=below")
    }

    /// It asks for staging, and mounts nothing then.
    pub fn staging_mounts_nothing(self) -> Self {
        self.flag("--staging=nothing")
    }

    /// Publishing makes the target, and mounts nothing.
    pub fn no_host_mount(self) -> Self {
        self.flag("--no-host-mount")
    }

    /// Exactly these of `stats`, `expand`, `condition`, `multi-writer` and `mount-group`. The
    /// default is all but the last.
    pub fn capabilities(self, names: &[&str]) -> Self {
        self.flag(format!("--capabilities={}", names.join(",")))
    }

    /// Its id for the node.
    pub fn node_id(self, id: &str) -> Self {
        self.flag(format!("--node-id={id}"))
    }

    /// One more topology label.
    pub fn topology(self, key: &str, value: &str) -> Self {
        self.flag(format!("--topology={key}={value}"))
    }

    /// The limit that it reports.
    pub fn max_volumes(self, limit: u32) -> Self {
        self.flag(format!("--max-volumes={limit}"))
    }

    /// Any other flag.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Starts it in the calling thread's namespaces, and waits until it serves.
    #[track_caller]
    pub fn start(self) -> DevDriver {
        let mut driver = self.stopped();
        driver.restart();
        driver
    }

    /// A driver that does not run until [`DevDriver::restart`]. It takes faults meanwhile.
    #[track_caller]
    pub fn stopped(self) -> DevDriver {
        fs::create_dir_all(&self.data_dir).expect("the data directory can be made");
        let faults = FaultStore::new(&self.data_dir);
        DevDriver { options: self, faults, process: None, started: SystemTime::now() }
    }
}

/// A dev driver. Its process is killed on drop; its mounts stay, as a real driver's do.
#[derive(Debug)]
pub struct DevDriver {
    options: Options,
    faults: FaultStore,
    process: Option<Process>,
    started: SystemTime,
}

impl DevDriver {
    /// Starts a driver with the default options. `root` must lie on a shared mount, and `data_dir`
    /// outside it. Both are made if they are missing.
    #[track_caller]
    pub fn start(root: impl Into<PathBuf>, data_dir: impl Into<PathBuf>) -> Self {
        Self::options(root, data_dir).start()
    }

    /// The default options, to vary.
    pub fn options(root: impl Into<PathBuf>, data_dir: impl Into<PathBuf>) -> Options {
        let (root, data_dir, name) = (root.into(), data_dir.into(), DEFAULT_NAME.into());
        Options { root, data_dir, name, endpoint: None, registers: true, flags: Vec::new() }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.options.name
    }

    /// Its socket.
    pub fn endpoint(&self) -> PathBuf {
        let usual = || self.options.root.join("plugins").join(self.name()).join("csi.sock");
        self.options.endpoint.clone().unwrap_or_else(usual)
    }

    /// Its registration socket.
    pub fn registration_socket(&self) -> PathBuf {
        self.options.root.join(format!("plugins_registry/{}@reg.sock", self.name()))
    }

    /// Where it keeps its volumes, journal and log. The journal holds secrets.
    pub fn data_dir(&self) -> &Path {
        &self.options.data_dir
    }

    /// The id of its process, if it runs.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Process::pid)
    }

    /// What it has printed, in all its runs.
    pub fn log(&self) -> String {
        fs::read_to_string(self.data_dir().join("driver.log")).unwrap_or_default()
    }

    /// Kills it with SIGKILL, which leaves its sockets behind.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Stops it with SIGTERM, upon which it removes its sockets.
    #[track_caller]
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal(Signal::SIGTERM);
            assert!(process.wait().success(), "the driver stops cleanly");
        }
    }

    /// Kills it if it runs, starts it, and waits until it serves. Faults stay in force.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.started = SystemTime::now();
        let Options { root, data_dir, name, registers, flags, .. } = &self.options;
        let mut command = Command::new(binary("mountwarden-dev-driver"));
        command.arg("--root-dir").arg(root).arg("--data-dir").arg(data_dir);
        command.arg("--endpoint").arg(self.endpoint()).args(["--name", name]).args(flags);
        let mut process = Process::spawn(&mut command, &data_dir.join("driver.log"));
        let listens = |socket| UnixStream::connect(socket).is_ok();
        until("the dev driver serves", || {
            assert!(process.exited().is_none(), "the dev driver exited:\n{}", process.log());
            listens(self.endpoint()) && (!registers || listens(self.registration_socket()))
        });
        self.process = Some(process);
    }

    /// Puts a fault in force, from the next call on.
    #[track_caller]
    pub fn inject(&self, fault: Fault) -> FaultId {
        self.faults.inject(fault).expect("the faults can be written")
    }

    /// Removes one fault, and releases the calls that it holds.
    #[track_caller]
    pub fn lift(&self, fault: FaultId) {
        self.faults.remove(|id, _| id == fault).expect("the faults can be written");
    }

    /// Removes every fault, and releases the calls that they hold.
    #[track_caller]
    pub fn clear(&self) {
        self.faults.remove(|_, _| true).expect("the faults can be written");
    }

    /// Removes every hang, and waits until the calls that they held have ended.
    #[track_caller]
    pub fn release(&self) {
        let hangs = |_, misdeed| matches!(misdeed, Misdeed::Hang { .. });
        self.faults.remove(hangs).expect("the faults can be written");
        until("the released calls end", || !self.all_calls().iter().any(|call| self.holds(call)));
    }

    /// Every call so far, across restarts, in order.
    #[track_caller]
    pub fn all_calls(&self) -> Vec<Call> {
        Journal::read(self.data_dir()).expect("the journal can be read")
    }

    /// The calls that change a volume: not stats, and not questions about the driver.
    #[track_caller]
    pub fn calls(&self) -> Vec<Call> {
        self.all_calls().into_iter().filter(|call| call.method.changes()).collect()
    }

    /// The calls of one method.
    #[track_caller]
    pub fn calls_of(&self, method: Method) -> Vec<Call> {
        self.all_calls().into_iter().filter(|call| call.method == method).collect()
    }

    /// The changes to one volume that were answered with OK.
    #[track_caller]
    pub fn successes(&self, handle: &str) -> Vec<Method> {
        let succeeded = |call: &Call| call.request.volume == handle && call.code == Some(Code::Ok);
        self.calls().into_iter().filter(succeeded).map(|call| call.method).collect()
    }

    /// Waits until `count` calls of a method have ended, in any way, and returns all that have.
    #[track_caller]
    pub fn wait_ended(&self, method: Method, count: usize) -> Vec<Call> {
        eventually(&format!("{count} {method:?} calls end"), || {
            let mut calls = self.calls_of(method);
            calls.retain(|call| call.code.is_some());
            (calls.len() >= count).then_some(calls)
        })
    }

    /// Waits until a call of a method hangs, and returns it.
    #[track_caller]
    pub fn wait_held(&self, method: Method) -> Call {
        eventually(&format!("a {method:?} call hangs"), || {
            self.calls_of(method).into_iter().rfind(|call| self.holds(call))
        })
    }

    /// Whether the volume exists: it has been used, and not erased.
    pub fn has_volume(&self, handle: &str) -> bool {
        crate::volume_dir(self.data_dir(), handle).exists()
    }

    fn holds(&self, call: &Call) -> bool {
        self.process.is_some() && call.held && call.code.is_none() && call.started >= self.started
    }
}
