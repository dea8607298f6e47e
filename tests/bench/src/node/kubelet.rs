//! A real kubelet and containerd beside the stand, only to be timed.
//!
//! A kubelet changes its whole machine. So the two get mount, PID, cgroup, UTS and IPC namespaces
//! of their own inside the stand's network, cgroups of their own, and plain files in place of the
//! sysctls that kubelet sets. No pod is privileged. All of it ends with the namespace's first
//! process.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_mounts::mountinfo;
use mountwarden_test_rig::{Process, eventually, tools};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::stand::Stand;

const RECONSTRUCTED: &str = "Reconciler: start to sync state";
const PATIENCE: Duration = Duration::from_secs(1200);

const CONTAINERD: &str = r#"version = 2
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs", "io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:e2e"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/run/cni", conf_dir = "/run/cni"}
"#;

pub(super) struct Kubelet {
    node: Process,
    dir: PathBuf,
    _cgroups: Cgroups,
}

impl Kubelet {
    pub(super) fn start(stand: &Stand, runtime: &Path, image: &Path) -> Self {
        let (dir, cgroups) = (stand.dir().join("kubelet"), Cgroups::create());
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "enableServer": false,
            "healthzPort": 0,
            "maxPods": 300,
            "oomScoreAdj": 0,
            "failSwapOn": false,
            "cgroupDriver": "cgroupfs",
            "makeIPTablesUtilChains": false,
            "localStorageCapacityIsolation": false,
            "evictionHard": {"memory.available": "1Mi"},
            "volumePluginDir": "/var/lib/flexvolume",
        });
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("kubelet.json"), config.to_string()).unwrap();
        fs::write(dir.join("containerd.toml"), CONTAINERD).unwrap();
        fs::write(dir.join("enter.sh"), include_str!("kubelet-enter.sh")).unwrap();
        fs::write(dir.join("kubelet.sh"), include_str!("kubelet.sh")).unwrap();
        let programs =
            ["usr/bin", "usr/sbin"].map(|it| runtime.join(it).display().to_string()).join(":");
        let mut command = Command::new("sh");
        command.args(["-eu", "enter.sh"]).current_dir(&dir).env_clear();
        command
            .env("PATH", format!("{programs}:/usr/sbin:/usr/bin:/sbin:/bin"))
            .env("CGROUPS", cgroups.list());
        command
            .env("KUBELET", tools::find("kubelet").unwrap())
            .env("UNSHARE", tools::find("unshare").unwrap())
            .env("IMAGE", image)
            .env("ROOT", &stand.root);
        command
            .env("KUBECONFIG", &stand.control.kubeconfig)
            .env("NODE", &stand.control.node)
            .env("HIERARCHIES", cgroups.pairs());
        let mut kubelet =
            Self { node: Process::spawn(&mut command, &dir.join("log")), dir, _cgroups: cgroups };
        kubelet.await_log(RECONSTRUCTED, 1);
        kubelet.await_log("Register new plugin with name", 1);
        kubelet
    }

    /// Its id outside its namespace.
    pub(super) fn pid(&self) -> u32 {
        let children = |pid: u32| {
            let list =
                fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
            Vec::from_iter(list.split_whitespace().map(|child| child.parse::<u32>().unwrap()))
        };
        let is_kubelet =
            |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"kubelet\n");
        eventually("kubelet runs", || {
            children(self.node.pid()).into_iter().flat_map(children).find(is_kubelet)
        })
    }

    /// Kills it, and returns the seconds from its next start until it has reconstructed its
    /// volumes.
    pub(super) fn restart(&mut self) -> f64 {
        kill(Pid::from_raw(self.pid().cast_signed()), Signal::SIGKILL).unwrap();
        self.await_log("kubelet is starting", 2);
        let began = Instant::now();
        self.await_log(RECONSTRUCTED, 2);
        began.elapsed().as_secs_f64()
    }

    pub(super) fn await_running(&self, stand: &Stand, count: usize) {
        let (began, path) = (
            Instant::now(),
            stand.control.collection("pods") + "?fieldSelector=status.phase%3DRunning",
        );
        let running = || {
            stand.control.runtime.block_on(stand.control.admin.call("GET", &path, None)).unwrap()["items"]
                .as_array()
                .unwrap()
                .len()
        };
        while running() < count {
            assert!(began.elapsed() < PATIENCE, "the pods do not run; see {:?}", self.dir);
            sleep(Duration::from_millis(50 + 10 * count as u64));
        }
    }

    fn await_log(&mut self, line: &str, times: usize) {
        let began = Instant::now();
        while self.node.log().matches(line).count() < times {
            assert!(
                self.node.exited().is_none() && began.elapsed() < PATIENCE / 4,
                "kubelet never said {line:?}"
            );
            sleep(Duration::from_millis(20));
        }
    }
}

/// A new cgroup in each hierarchy, with the place where that hierarchy is mounted.
struct Cgroups(Vec<(PathBuf, PathBuf)>);

impl Cgroups {
    /// In version 1 each lies below this process's own, and so within its limits.
    fn create() -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let mut made = Self(Vec::new());
        for mount in mountinfo::parse(&fs::read("/proc/thread-self/mountinfo").unwrap()).unwrap() {
            if !mount.target.starts_with("/sys/fs/cgroup")
                || !mount.fstype.as_encoded_bytes().starts_with(b"cgroup")
            {
                continue;
            }
            let options = mount.super_options.to_string_lossy();
            let mut lines = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            let below = lines.find(|(names, _)| {
                options.split(',').any(|it| names.split(',').next() == Some(it))
            });
            let parent = mount.target.join(below.map_or("", |(_, path)| path));
            let cgroup = parent.join(format!("mountwarden-bench-{}", std::process::id()));
            fs::create_dir(&cgroup).unwrap();
            for file in ["cpuset.cpus", "cpuset.mems"] {
                let _ = fs::read(parent.join(file))
                    .and_then(|value| fs::write(cgroup.join(file), value));
            }
            made.0.push((cgroup, mount.target));
        }
        made
    }

    fn list(&self) -> String {
        self.0.iter().map(|(cgroup, _)| format!("{} ", cgroup.display())).collect()
    }

    fn pairs(&self) -> String {
        self.0
            .iter()
            .map(|(cgroup, top)| format!("{} {}\n", cgroup.display(), top.display()))
            .collect()
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        fn remove(cgroup: &Path) -> bool {
            let below = fs::read_dir(cgroup).into_iter().flatten().flatten().map(|it| it.path());
            below.filter(|it| it.is_dir()).for_each(|it| _ = remove(&it));
            fs::remove_dir(cgroup).is_ok()
        }
        // A cgroup goes only once its processes have.
        for _ in 0..600 {
            self.0.retain(|(cgroup, _)| !remove(cgroup));
            sleep(Duration::from_millis(if self.0.is_empty() { 0 } else { 100 }));
        }
        self.0.iter().for_each(|(cgroup, _)| eprintln!("warning: can't remove {cgroup:?}"));
    }
}
