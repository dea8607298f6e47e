//! Runs a script in a QEMU guest, on one of Debian's kernels, under software emulation.
//!
//! The guest has busybox, the host binaries that it is given, and a tmpfs for its root. It needs
//! neither root nor KVM, and by default has no network but its loopback.
//!
//! ```no_run
//! use mountwarden_test_rig::guest::{Guest, Kernel};
//!
//! let mut guest = Guest::new(Kernel::Latest).module("loop").boot("uname -r")?;
//! assert_eq!(guest.wait()?, 0);
//! # anyhow::Ok(())
//! ```

mod cpio;
mod debian;
mod initramfs;
mod kernel;
mod qemu;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
pub use kernel::Kernel;
use tempfile::TempDir;

use self::initramfs::{Contents, EXIT_MARK};
use crate::Process;

/// How long a guest may print nothing before it counts as hung.
const SILENCE: Duration = Duration::from_secs(600);
/// The program that [`Guest::systemd`] carries.
pub const SYSTEMD: &str = "/lib/systemd/systemd";

/// Whether this test runs in a guest, and so has a machine to itself.
pub fn is_in_guest() -> bool {
    env::var_os("MOUNTWARDEN_IN_GUEST").is_some()
}

/// Unpacks packages of a Debian suite into `dir`, unless that is there.
pub fn unpack(dir: &Path, suite: &str, packages: &[&str]) -> Result<()> {
    debian::unpack(dir, suite, |_| Ok(packages.iter().map(|&name| name.into()).collect()))
}

/// A guest that is yet to boot. It can boot more than once, as after a power cut.
#[derive(Clone, Debug)]
#[must_use]
pub struct Guest {
    kernel: Kernel,
    contents: Contents,
    disk: Option<PathBuf>,
    cpus: u32,
    memory_mib: u32,
    network: Option<String>,
    counts_instructions: bool,
}

impl Guest {
    /// Whether QEMU and busybox are installed. If not, this calls [`lacks`](crate::lacks).
    #[track_caller]
    pub fn is_available() -> bool {
        crate::tools::find(qemu::PROGRAM).and(crate::tools::find("busybox")).is_some()
    }

    /// A guest with one CPU and nothing but busybox.
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            contents: Contents::default(),
            disk: None,
            cpus: 1,
            memory_mib: 2048,
            network: None,
            counts_instructions: false,
        }
    }

    /// Carries a host program, with its shared libraries. It is first on `PATH`, under its name.
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.contents.binaries.push(path.into());
        self
    }

    /// Carries programs of Debian packages that were unpacked into `dir`, with the libraries that
    /// came with them.
    pub fn unpacked<'a>(mut self, dir: &Path, programs: impl IntoIterator<Item = &'a str>) -> Self {
        self.contents.binaries.extend(programs.into_iter().map(|path| dir.join(path)));
        let libraries = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"];
        self.contents.library_dirs.extend(libraries.map(|path| dir.join(path)));
        self
    }

    /// Carries a file with this content, at an absolute path.
    pub fn file(mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        self.contents.files.push((path.into(), content.into()));
        self
    }

    /// Loads a kernel module, such as `loop` or `ext4`, unless this kernel has it built in.
    pub fn module(mut self, name: &str) -> Self {
        self.contents.modules.push(name.to_owned());
        self
    }

    /// Loads a module that only some kernels have.
    pub fn module_if_any(mut self, name: &str) -> Self {
        self.contents.optional_modules.push(name.to_owned());
        self
    }

    /// Attaches a raw disk image as `/dev/vda`.
    pub fn disk(mut self, image: impl Into<PathBuf>) -> Self {
        self.disk = Some(image.into());
        self.module("virtio_pci").module("virtio_blk")
    }

    /// Makes the machine's systemd its init process, with no units. The script runs beside that.
    pub fn systemd(mut self) -> Self {
        self.contents.systemd = true;
        self.binary(SYSTEMD).file("/etc/systemd/system/default.target", "[Unit]\n")
    }

    /// Sets the number of CPUs. For several, a later QEMU is fetched if the machine's is unsound.
    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Makes its clock advance by one nanosecond for each instruction. It must have one CPU.
    pub fn counting_instructions(self) -> Self {
        Self { counts_instructions: true, ..self }
    }

    /// Sets the size of its memory.
    pub fn memory_mib(self, memory_mib: u32) -> Self {
        Self { memory_mib, ..self }
    }

    /// Gives it an `eth0` that reaches nothing but what these options of QEMU's user network
    /// forward.
    pub fn network(mut self, options: &str) -> Self {
        self.network = Some(format!("user,restrict=on,model=virtio-net-pci,{options}"));
        self.module("virtio_pci").module("virtio_net")
    }

    /// Downloads what it needs, ahead of the first boot.
    pub fn install(&self) -> Result<()> {
        self.kernel.install()?;
        qemu::for_cpus(self.cpus).map(drop)
    }

    /// Boots, fetching what it needs the first time, and runs `script` with `sh -e`, as root.
    pub fn boot(&self, script: &str) -> Result<Running> {
        let kernel = self.kernel.fetch()?;
        let dir = TempDir::new()?;
        let initramfs = dir.path().join("initramfs");
        fs::write(&initramfs, self.contents.pack(&kernel, script)?)?;

        let mut qemu = Command::new(qemu::for_cpus(self.cpus)?);
        qemu.args([
            "-accel",
            "tcg",
            "-m",
            &self.memory_mib.to_string(),
            "-smp",
            &self.cpus.to_string(),
        ])
        .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
        // The kernel's check of its timer panics if QEMU gets no CPU for a moment.
        .args(["-append", "console=ttyS0 quiet panic=-1 oops=panic mitigations=off no_timer_check"])
        .args([Path::new("-kernel"), &kernel.image()?, Path::new("-initrd"), &initramfs]);
        qemu.args(self.network.iter().flat_map(|network| ["-nic", network]));
        if self.counts_instructions {
            qemu.args(["-icount", "shift=0"]);
        }
        if let Some(disk) = &self.disk {
            let path = disk.to_str().context("the disk's path is not UTF-8")?.replace(',', ",,");
            qemu.args(["-drive", &format!("file={path},format=raw,if=virtio")]);
        }
        let qemu = Process::spawn(&mut qemu, &dir.path().join("console"));
        Ok(Running { qemu, shown: 0, _dir: dir })
    }
}

/// A guest that was booted. Dropping it cuts its power.
///
/// While a method waits, the console is copied to the test's standard error.
#[derive(Debug)]
pub struct Running {
    qemu: Process,
    /// How many of the console's lines were copied.
    shown: usize,
    _dir: TempDir,
}

impl Running {
    /// All that the serial console has printed.
    pub fn console(&self) -> String {
        self.qemu.log().replace('\r', "")
    }

    /// Waits until the console has printed `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<()> {
        let console = self.follow(|console| console.contains(text))?;
        ensure!(console.contains(text), "the guest stopped before it printed {text:?}");
        Ok(())
    }

    /// Waits until the guest has shut down, and returns the script's exit status.
    pub fn wait(&mut self) -> Result<i32> {
        let console = self.follow(|_| false)?;
        let status = console.lines().rev().find_map(|line| line.strip_prefix(EXIT_MARK));
        Ok(status.context("the guest stopped before its script ended")?.trim().parse()?)
    }

    /// Cuts the power: what the guest has not yet sent to its disk is lost.
    pub fn power_off(&mut self) {
        self.qemu.kill();
    }

    /// Returns the console once it is `enough`, or the guest has stopped.
    fn follow(&mut self, enough: impl Fn(&str) -> bool) -> Result<String> {
        let mut heard = (0, Instant::now());
        loop {
            let stopped = self.qemu.exited().is_some();
            let console = self.console();
            let lines = console.split_inclusive('\n').skip(self.shown);
            for line in lines.filter(|line| line.ends_with('\n')) {
                eprint!("guest: {line}");
                self.shown += 1;
            }
            if stopped || enough(&console) {
                return Ok(console);
            }
            if console.len() > heard.0 {
                heard = (console.len(), Instant::now());
            } else if heard.1.elapsed() > SILENCE {
                bail!("the guest printed nothing for {SILENCE:?}");
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}

/// Runs a host program, and returns its standard output.
fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("can't start {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}): {errors}", output.status);
    Ok(output.stdout)
}

/// [`output`], as text.
fn text(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(output(command)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_synced_to_the_disk_survives_a_power_cut() {
        if !Guest::is_available() {
            return;
        }
        let disk = tempfile::NamedTempFile::new().unwrap();
        disk.as_file().set_len(32 << 20).unwrap();
        let guest = Guest::new(Kernel::Latest).disk(disk.path()).module("loop").module("ext4");
        let write = "mke2fs /dev/vda; mount -t ext4 /dev/vda /mnt; test -e /dev/loop-control
            echo kept >/mnt/kept; sync; echo written; sleep 1000";
        let mut first = guest.boot(write).unwrap();
        first.wait_for("written\n").unwrap();
        first.power_off();

        let read = "mount -t ext4 /dev/vda /mnt; grep kept /mnt/kept; exit 7";
        assert_eq!(guest.boot(read).unwrap().wait().unwrap(), 7);
    }
}
