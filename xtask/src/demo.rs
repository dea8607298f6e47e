//! The demo: the agent and the dev driver on the example pods.
//!
//! All but the manifests lives on a tmpfs in a private mount namespace. However the demo ends, the
//! kernel takes its mounts, loop devices and files away with its last process.

use std::{
    env, fs,
    os::unix::{fs::chown, net::UnixStream, process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, mkdtemp},
};

use crate::{
    run::binary,
    shell::{self, quote},
};

const DEFAULT_SOCKET: &str = "/run/mountwarden/agent.sock";
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(50);
const NONE: Option<&str> = None;

/// Runs until Ctrl-C or SIGTERM.
pub(crate) fn run() -> Result<()> {
    let stops = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    stops.thread_block()?;
    let stops = SignalFd::with_flags(&stops, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;

    let demo = Demo::create()?;
    let mut driver = Service::start(&mut demo.driver()?)?;
    let mut agent = Service::start(&mut demo.agent()?)?;
    let mut advised = false;
    let start = Instant::now();
    while stops.read_signal()?.is_none() {
        driver.check("the dev driver")?;
        agent.check("the agent")?;
        if !advised && (demo.is_ready() || start.elapsed() > PATIENCE) {
            demo.advise()?;
            advised = true;
        }
        thread::sleep(PAUSE);
    }
    eprintln!("\nReleasing the volumes.");
    demo.remove_manifests();
    let released = within_patience(|| demo.mounts().is_empty());
    drop((agent, driver, demo));
    if released {
        eprintln!("Nothing of the demo is left.");
    } else {
        eprintln!("Some volumes are still in use. They go when the last process leaves them.");
    }
    Ok(())
}

/// The demo's directory.
struct Demo {
    dir: PathBuf,
    /// `None` for the default.
    socket: Option<PathBuf>,
    /// The default socket's directory, if that is not there yet.
    socket_dir: Option<&'static Path>,
}

impl Demo {
    fn create() -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNS)
            .context("can't make a mount namespace: the demo needs root, with CAP_SYS_ADMIN")?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
            .context("can't make the demo's mounts private")?;
        let dir =
            mkdtemp("/tmp/mountwarden-XXXXXX").context("can't write to /tmp")?.canonicalize()?;
        let socket = UnixStream::connect(DEFAULT_SOCKET).is_ok().then(|| dir.join("agent.sock"));
        let socket_dir = Path::new(DEFAULT_SOCKET).parent().filter(|dir| !dir.exists());
        let demo = Self { dir, socket, socket_dir };
        demo.furnish().with_context(|| format!("can't set up {}", demo.dir.display()))?;
        Ok(demo)
    }

    fn furnish(&self) -> Result<()> {
        let (node, manifests) = (self.dir.join("node"), self.dir.join("manifests"));
        fs::create_dir(&node)?;
        mount(Some("demo"), &node, Some("tmpfs"), MsFlags::empty(), Some("mode=0755"))?;
        mount(NONE, &node, NONE, MsFlags::MS_SHARED, NONE)?;
        fs::create_dir(self.root())?;
        fs::create_dir(node.join("cgroups"))?;
        // The manifests are for the user to edit, who may reach them but not replace `node`.
        fs::set_permissions(&self.dir, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        let id = |name| env::var(name).ok()?.parse().ok();
        let give = |path: &Path| chown(path, id("SUDO_UID"), id("SUDO_GID"));
        fs::create_dir(&manifests)?;
        for example in fs::read_dir(shell::root().join("deploy/examples"))? {
            let example = example?;
            let copy = manifests.join(example.file_name());
            if copy.extension().is_some_and(|extension| extension == "yaml") {
                fs::copy(example.path(), &copy)?;
                give(&copy)?;
            }
        }
        Ok(give(&manifests)?)
    }

    fn root(&self) -> PathBuf {
        self.dir.join("node/root")
    }

    fn driver(&self) -> Result<Command> {
        let mut driver = Command::new(binary("mountwarden-dev-driver")?);
        driver.arg("--root-dir").arg(self.root()).arg("--data-dir").arg(self.dir.join("node/data"));
        // It would repeat each call that the agent tells of.
        driver.stdout(Stdio::null());
        Ok(driver)
    }

    fn agent(&self) -> Result<Command> {
        let mut agent = Command::new(binary("mountwarden")?);
        agent.args(["run", "--mode", "manage", "--root-dir"]).arg(self.root());
        agent.arg("--state-dir").arg(self.dir.join("node/state"));
        agent.arg("--manifests").arg(self.dir.join("manifests"));
        agent.arg("--socket").arg(self.socket.as_deref().unwrap_or(DEFAULT_SOCKET.as_ref()));
        // No runtime starts the example pods, so they have no cgroups but those of `exec`. Saying so
        // lets the agent release them even in a container, where it can't see the host's cgroups.
        agent.arg("--cgroup-root").arg(self.dir.join("node/cgroups"));
        Ok(agent)
    }

    fn target(&self, pod: &str, volume: &str) -> PathBuf {
        self.root().join(format!("pods/{pod}/volumes/kubernetes.io~csi/{volume}/mount"))
    }

    fn mounts(&self) -> Vec<PathBuf> {
        let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
        let table = String::from_utf8_lossy(&table);
        let points = table.lines().filter_map(|line| line.split(' ').nth(4)).map(PathBuf::from);
        points.filter(|point| point.starts_with(self.root())).collect()
    }

    fn is_ready(&self) -> bool {
        let mounts = self.mounts();
        let pods = [("writer", "shared"), ("reader", "shared"), ("scratch", "data")];
        let is_provisioned = |it: &PathBuf| it.to_string_lossy().contains("~csi/pvc-");
        pods.iter().all(|(pod, volume)| mounts.contains(&self.target(pod, volume)))
            && mounts.iter().any(is_provisioned)
    }

    fn advise(&self) -> Result<()> {
        let sudo = if env::var_os("SUDO_UID").is_some() { "sudo " } else { "" };
        let cli = format!("{sudo}{}", quote(binary("mountwarden")?));
        let socket = self.socket.as_ref().map(|path| format!(" --socket {}", quote(path)));
        let socket = socket.unwrap_or_default();
        let on_node = format!("{sudo}umount --namespace {}", process::id());
        let writer = self.target("writer", "shared");
        let (writer, dir) = (writer.display(), self.dir.display());
        let advice = format!(
            "
Try these in another terminal, and watch this one. Ctrl-C releases the volumes and cleans up.

  # See the pods and their volumes, and the agent's mount table.
  {cli} status{socket}
  {cli} mounts{socket}

  # Write through one pod, and read through the other.
  echo hello | {cli} exec{socket} default/writer -- tee /data/hello
  {cli} exec{socket} default/reader -- cat /data/hello

  # See what the driver was sent, from CreateVolume on, and use the volume that it made.
  {cli} trace{socket} --kind csi -o wide
  {cli} exec{socket} default/web-0 -- df -h /data

  # Unmount a volume behind the agent's back. It is mounted again at once.
  {on_node} {writer}

  # Delete a pod. Edit or add manifests in the same folder.
  rm {dir}/manifests/reader.yaml

"
        );
        eprint!("{advice}");
        Ok(())
    }

    fn remove_manifests(&self) {
        for entry in fs::read_dir(self.dir.join("manifests")).into_iter().flatten().flatten() {
            let _ = fs::remove_file(entry.path());
        }
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        self.remove_manifests();
        let _ = umount2(&self.dir.join("node"), MntFlags::MNT_DETACH);
        let _ = fs::remove_file(self.dir.join("agent.sock"));
        let _ = self.socket_dir.map(fs::remove_dir);
        for dir in [self.dir.join("node"), self.dir.join("manifests"), self.dir.clone()] {
            if let Err(error) = fs::remove_dir(&dir) {
                eprintln!("warning: can't remove {}: {error}", dir.display());
            }
        }
    }
}

/// A program that outlasts Ctrl-C, to release the volumes, but never the demo.
struct Service(Child);

impl Service {
    #[expect(unsafe_code, reason = "only the child can ask for its parent-death signal")]
    fn start(command: &mut Command) -> Result<Self> {
        let prepare = || {
            SigSet::empty().thread_set_mask()?;
            Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: between fork and exec, `prepare` makes two system calls and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        let child = command.stdin(Stdio::null()).process_group(0).spawn();
        child.map(Self).with_context(|| format!("can't start {}", command.get_program().display()))
    }

    fn check(&mut self, name: &str) -> Result<()> {
        match self.0.try_wait()? {
            Some(status) => bail!("{name} ended ({status}); its last lines above say why"),
            None => Ok(()),
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM);
            within_patience(|| !matches!(self.0.try_wait(), Ok(None)));
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
}

fn within_patience(mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(PAUSE);
    }
    true
}
