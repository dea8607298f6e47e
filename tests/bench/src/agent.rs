//! The agent's process, and the questions that the benchmarks ask it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_node::{Outcome, mountwarden};
use mountwarden_test_rig::{PATIENCE, Process, Signal};
use serde_json::Value;

use crate::meter;

pub(crate) struct Agent {
    process: Process,
    pub(crate) socket: PathBuf,
    /// The seconds from its start until it was ready.
    pub(crate) boot: f64,
}

impl Agent {
    /// Starts it with its files in `dir`, and waits until it is ready. Flags are divided by spaces.
    pub(crate) fn start(dir: &Path, flags: &str) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let serial = SERIAL.fetch_add(1, Relaxed);
        let [socket, log, state] =
            ["sock", "log", "state"].map(|it| dir.join(format!("{serial}.{it}")));
        let mut command = mountwarden();
        command.arg("run").arg("--socket").arg(&socket).arg("--state-dir").arg(state);
        let began = Instant::now();
        let mut process = Process::spawn(command.args(flags.split_whitespace()), &log);
        while !process.log().contains("ready: ") {
            assert!(
                process.exited().is_none() && began.elapsed() < 10 * PATIENCE,
                "it did not start"
            );
            sleep(Duration::from_millis(1));
        }
        Self { boot: began.elapsed().as_secs_f64(), process, socket }
    }

    /// An observer of `<dir>/root`, with no pods, once it has come to rest.
    pub(crate) fn alone(dir: &Path, flags: &str) -> Self {
        ["root", "none"].iter().for_each(|name| fs::create_dir_all(dir.join(name)).unwrap());
        let at = dir.display();
        let agent =
            Self::start(dir, &format!("--root-dir {at}/root --manifests {at}/none {flags}"));
        meter::await_quiet(agent.pid());
        agent
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub(crate) fn cpu(&self) -> f64 {
        meter::cpu(self.pid())
    }

    pub(crate) fn log(&self) -> String {
        self.process.log()
    }

    /// What one of its commands prints with `-o json`.
    pub(crate) fn ask(&self, command: &str) -> Value {
        self.command(command).json()
    }

    pub(crate) fn command(&self, command: &str) -> Outcome {
        Outcome::of(
            mountwarden()
                .args(command.split(' '))
                .args(["-o", "json", "--socket"])
                .arg(&self.socket),
        )
    }

    /// Ends it, and waits until its probes are off the machine.
    pub(crate) fn stop(mut self) {
        self.process.signal(Signal::SIGTERM);
        assert!(self.process.wait().success());
    }
}
