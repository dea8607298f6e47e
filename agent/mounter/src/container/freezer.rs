//! Freezes a pod through its cgroup, of either version.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use crate::error::{Doing, Result, refuse};

/// A task that waits for a hung filesystem never freezes, and the rest must not wait for it.
const PATIENCE: Duration = Duration::from_secs(2);

/// Its files are open, so it works from any mount namespace.
pub(super) struct Freezer {
    control: File,
    /// Version 2's `cgroup.events`. Version 1 shows its state in the control file.
    events: Option<File>,
}

impl Freezer {
    /// Takes `cgroup.freeze` or `freezer.state`.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let control = File::options().read(true).write(true).open(path);
        let events = path
            .ends_with("cgroup.freeze")
            .then(|| File::open(path.with_file_name("cgroup.events")));
        let what = format!("open {path:?}");
        Ok(Self { control: control.doing(&what)?, events: events.transpose().doing(&what)? })
    }

    /// Whether anybody has asked for the pod to be frozen.
    pub(super) fn is_requested(&self) -> bool {
        !matches!(text(&self.control).trim(), "0" | "THAWED")
    }

    /// Returns once every task is frozen. If that fails, none is left frozen.
    pub(super) fn freeze(&self) -> Result<()> {
        self.write("1", "FROZEN").doing("freeze the pod")?;
        let began = Instant::now();
        let state = || text(self.events.as_ref().unwrap_or(&self.control));
        while !state().lines().any(|line| line == "frozen 1" || line == "FROZEN") {
            if began.elapsed() > PATIENCE {
                self.thaw();
                return refuse(
                    "the pod does not freeze, so one of its tasks is stuck in the kernel",
                );
            }
            sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// It fails only if the cgroup has gone.
    pub(super) fn thaw(&self) {
        let _ = self.write("0", "THAWED");
    }

    fn write(&self, version_2: &str, version_1: &str) -> std::io::Result<()> {
        let word = if self.events.is_some() { version_2 } else { version_1 };
        self.control.write_all_at(word.as_bytes(), 0)
    }
}

fn text(file: &File) -> String {
    let mut bytes = [0; 128];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length]).into()
}
