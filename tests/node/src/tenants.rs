//! Other people's processes: containers, and a FUSE daemon.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_rig::{Process, Signal, binary, is_mounted, until};
use nix::{
    mount::{MsFlags, mount},
    sys::signal::kill,
    unistd::Pid,
};
use serde_json::json;

use crate::{Node, Pod, Volume, sha256};

/// A process with a mount namespace of its own, in a real cgroup as kubelet names it.
pub struct Container {
    process: Process,
    cgroup: PathBuf,
    /// The runtime's id for it.
    pub id: String,
}

impl Container {
    /// Its process's id.
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// A path in its namespace.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.pid()).into()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // Its process may have started others.
        for pid in fs::read_to_string(self.cgroup.join("cgroup.procs")).unwrap_or_default().lines()
        {
            pid.parse().into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
        }
        self.process.kill();
        // The cgroups are the machine's, so they go even after a failure.
        for _ in 0..500 {
            if fs::remove_dir(&self.cgroup).is_ok() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        self.cgroup.parent().into_iter().for_each(|pod| _ = fs::remove_dir(pod));
    }
}

impl Node {
    /// Runs `script` as the container `main` of a pod, and then leaves it sleeping. Its namespace
    /// begins as a copy of the node's, with this propagation.
    #[track_caller]
    pub fn container(&self, pod: &Pod, propagation: &str, script: &str) -> Container {
        let (top, id) = (self.cgroup_root(), sha256(&pod.uid));
        if !is_mounted(&top) {
            mount(Some("none"), &top, Some("cgroup2"), MsFlags::empty(), None::<&str>)
                .expect("cgroup2 mounts");
        }
        let cgroup = top.join(format!("pod{}", pod.uid)).join(&id);
        fs::create_dir_all(&cgroup).expect("a cgroup is made");
        let state = json!([{"name": "main", "image": "pause", "containerID": format!("containerd://{id}"), "state": {"running": {}}}]);
        let status = json!({"phase": "Running", "containerStatuses": state});
        let script = format!(
            "echo $$ >{}/cgroup.procs; {script}; echo started; exec sleep 1000",
            cgroup.display()
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "--propagation", propagation, "sh", "-ec", &script]);
        let log = self.path(format!("container-{}.log", pod.name));
        let _ = fs::remove_file(&log);
        let mut process = Process::spawn(&mut command, &log);
        until("the container starts", || {
            assert!(process.exited().is_none(), "{}", process.log());
            process.log().contains("started")
        });
        self.apply(json!({"kind": "Pod", "metadata": {"name": pod.name}, "status": status}));
        Container { process, cgroup, id }
    }

    /// A container with a private bind of a volume's target at its `mountPath`, as a runtime makes
    /// it.
    #[track_caller]
    pub fn container_with(&self, pod: &Pod, volume: &Volume) -> Container {
        let (target, at) = (self.target(pod, volume), format!("/mnt/{}", volume.name));
        let bind = format!("mount --bind {} {at}; mount --make-private {at}", target.display());
        self.container(pod, "slave", &format!("mount -t tmpfs none /mnt; mkdir {at}; {bind}"))
    }

    /// Mounts a FUSE filesystem that answers as [`Self::set_mood`] says.
    #[track_caller]
    pub fn fuse(&self, at: &Path) -> Process {
        fs::create_dir_all(at).expect("the mount point is made");
        let mut command = Command::new(binary("mountwarden-test-fuse"));
        let daemon = Process::spawn(command.arg(at).arg(self.path("mood")), &self.path("fuse.log"));
        until("the FUSE filesystem is mounted", || is_mounted(at));
        daemon
    }

    /// The same, where every call waits and can be killed. A daemon that is merely stopped may have
    /// read a request just before, and the kernel lets nothing end the caller of that one.
    pub fn unstarted_fuse(&self, at: &Path) -> Process {
        self.set_mood("unstarted");
        self.fuse(at)
    }

    /// An error number, `hang`, `unstarted`, or nothing.
    pub fn set_mood(&self, mood: impl ToString) {
        fs::write(self.path("mood"), mood.to_string()).expect("the mood is written");
    }
}
