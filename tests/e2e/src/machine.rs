//! The cluster: a control plane here, and its one node in a guest.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::{panicking, sleep},
    time::{Duration, Instant},
};

use mountwarden_test_cluster::{Cluster, free_ports};
use mountwarden_test_rig::{
    Process, binary,
    guest::{Guest, Running},
    tools,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Options;

/// The API server finds kubelet by the Node's name, and the guest's port is forwarded from there.
pub(crate) const NODE: &str = "localhost";
pub(crate) const DRIVER: &str = "mountwarden-dev-driver --data-dir /var/lib/driver";
/// Everything is slow under emulation.
const PATIENCE: Duration = Duration::from_secs(600);
const END: &str = "the script ended with ";
const CONTAINERD: &str = r#"version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "localhost/busybox:e2e"
[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["/usr/local/bin"]
conf_dir = "/etc/cni"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = true}
"#;
const OLD_CONTAINERD: &str = r#"version = 2
[plugins."io.containerd.nri.v1.nri"]
disable = false
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:e2e"
cni = {bin_dir = "/usr/local/bin", conf_dir = "/etc/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = true}
"#;
const SERVERS: [&str; 4] =
    ["usr/bin/bindfs", "usr/sbin/exportfs", "usr/sbin/rpc.mountd", "usr/sbin/rpc.nfsd"];

pub(crate) struct Machine {
    pub(crate) dir: TempDir,
    cluster: Cluster,
    guest: Guest,
    running: Option<Running>,
    shell_port: u16,
    _controllers: [Process; 2],
}

/// Polls until `look` gives a value, or for at most `patience`.
pub(crate) fn within<T>(patience: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < patience => sleep(Duration::from_secs(1)),
            seen => return seen,
        }
    }
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let held = within(PATIENCE, || holds().then_some(()));
    assert!(held.is_some(), "waited {PATIENCE:?} in vain for: {what}");
}

impl Machine {
    pub(crate) fn start(options: &Options) -> Self {
        let (cluster, dir) = (Cluster::for_real_pods().unwrap(), TempDir::new().unwrap());
        let ([shell_port, kubelet_port], disk) = (free_ports(), dir.path().join("disk"));
        fs::File::create(&disk).unwrap().set_len(8 << 30).unwrap();
        let mkfs = tools::find("mkfs.ext4").unwrap();
        assert!(Command::new(&mkfs).arg("-qF").arg(&disk).status().unwrap().success());
        std::os::unix::fs::symlink(&options.binary, dir.path().join("kubectl-mountwarden"))
            .unwrap();

        let forwards = [(shell_port, 23), (kubelet_port, kubelet_port)]
            .map(|(here, there)| format!("hostfwd=tcp:127.0.0.1:{here}-10.96.0.15:{there}"));
        let guest = Guest::new(options.kernel).systemd().cpus(2).memory_mib(6144).disk(disk);
        let guest = cluster.serve(guest, NODE, &forwards);
        let guest = ["ext4", "loop", "overlay", "veth", "fuse", "nfsd", "nfsv4"]
            .into_iter()
            .fold(guest, Guest::module);
        let guest = guest.unpacked(&options.servers, SERVERS);
        let containerd = ["containerd", "containerd-shim-runc-v2", "ctr"]
            .map(|name| options.containerd.join("usr/bin").join(name));
        let runtime = ["sbin/runc", "lib/cni/ptp", "lib/cni/host-local", "lib/cni/loopback"]
            .map(|path| options.runtime.join("usr").join(path));
        let programs = containerd.into_iter().chain(runtime);
        let own = ["mountwarden-dev-driver", "mountwarden-test-fuse"].map(binary);
        let others = [tools::find("kubelet").unwrap(), mkfs, options.binary.clone()];
        let guest = programs.chain(own).chain(others).fold(guest, Guest::binary);
        let guest = options.image.iter().enumerate().fold(guest, |guest, (index, image)| {
            guest.file(format!("/images/{index}.tar"), fs::read(image).unwrap())
        });
        let guest = configure(guest, kubelet_port).file(
            "/etc/containerd.toml",
            if options.old_containerd { OLD_CONTAINERD } else { CONTAINERD },
        );

        let controller = |name: &str, flags: &[String]| {
            let mut command = Command::new(tools::find(name).unwrap());
            command.arg("--kubeconfig").arg(cluster.admin_kubeconfig()).args(flags);
            Process::spawn(
                command.args(["--leader-elect=false", "--secure-port=0"]),
                &dir.path().join(name),
            )
        };
        let flags = [
            format!("--root-ca-file={}", cluster.certificate().display()),
            // kubelet is stopped on purpose, and its pods are to stay.
            "--controllers=*,-node-lifecycle-controller".into(),
        ];
        let _controllers =
            [controller("kube-controller-manager", &flags), controller("kube-scheduler", &[])];
        let mut machine = Self { dir, cluster, guest, running: None, shell_port, _controllers };
        machine.boot();
        machine.apply(&crate::objects::basics());
        machine.start_driver();
        machine.start_kubelet();
        until("the Node registers", || machine.get("/api/v1/nodes/localhost").is_some());
        machine.kubectl(&format!("taint node {NODE} node.kubernetes.io/not-ready-"));
        machine
    }

    /// Cuts the power, if the guest runs, and boots it. Neither kubelet nor the driver is started.
    pub(crate) fn boot(&mut self) {
        self.running = None;
        let running = self.running.insert(self.guest.boot(include_str!("guest.sh")).unwrap());
        running.wait_for("the node is up").unwrap();
    }

    /// Says how to reach the cluster and its node, and returns when the user presses Enter.
    pub(crate) fn hold(&self) {
        let path = std::env::join_paths(self.path()).unwrap();
        println!("The node is up until you press Enter. In another terminal:");
        println!("  export KUBECONFIG={}", self.cluster.admin_kubeconfig().display());
        println!("  export PATH={}:$PATH", path.display());
        println!("  kubectl apply -f deploy/manifests/repair.yaml");
        println!("  busybox nc 127.0.0.1 {}    # a root shell on the node", self.shell_port);
        // With no terminal, only a signal ends it.
        while std::io::stdin().read_line(&mut String::new()).unwrap_or(0) == 0 {
            sleep(PATIENCE);
        }
    }

    /// Where kubectl, Helm and the plugin are.
    fn path(&self) -> [PathBuf; 2] {
        [self.dir.path().into(), tools::dir().join("conda/bin")]
    }

    pub(crate) fn start_driver(&self) {
        self.daemon("driver", &format!("{DRIVER} --root-dir /var/lib/kubelet"));
    }

    pub(crate) fn start_kubelet(&self) {
        let flags = format!("--config /etc/kubelet.json --kubeconfig {}", Cluster::NODE_IN_GUEST);
        self.daemon("kubelet", &format!("kubelet {flags}"));
    }

    pub(crate) fn daemon(&self, name: &str, command: &str) {
        self.sh(&format!(
            "setsid {command} >>/var/log/{name} 2>&1 </dev/null & echo $! >/run/{name}.pid"
        ));
    }

    /// Kills what [`Self::daemon`] started.
    pub(crate) fn kill(&self, name: &str) {
        self.sh(&format!("kill -9 $(cat /run/{name}.pid); sleep 2"));
    }

    /// Runs a script in the guest, and returns its output if it succeeds.
    pub(crate) fn try_sh(&self, script: &str) -> Result<String, String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.shell_port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        writeln!(stream, "(set -e\n{script}\n) 2>&1 </dev/null; echo \"{END}$?\"; exit").unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        match answer.rsplit_once(END) {
            Some((output, "0\n")) => Ok(output.into()),
            _ => Err(answer),
        }
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|output| panic!("`{script}` failed: {output}"))
    }

    pub(crate) fn holds(&self, test: &str) -> bool {
        self.try_sh(test).is_ok()
    }

    pub(crate) fn is_mounted(&self, path: &str) -> bool {
        self.holds(&format!("grep -qF ' {path} ' /proc/1/mountinfo"))
    }

    pub(crate) fn get(&self, path: &str) -> Option<Value> {
        Some(self.cluster.request("GET", path, None))
            .filter(|(code, _)| *code == 200)
            .map(|(_, it)| it)
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(tools::find(program).unwrap());
        command.env("KUBECONFIG", self.cluster.admin_kubeconfig()).env("HOME", self.dir.path());
        command.env("PATH", std::env::join_paths(self.path()).unwrap());
        command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
        command
    }

    /// Runs a tool at the top of the repository, with arguments that are divided by spaces.
    #[track_caller]
    pub(crate) fn tool(&self, program: &str, args: &str) -> String {
        let output = self.command(program).args(args.split(' ')).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{program} {args}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub(crate) fn kubectl(&self, args: &str) -> String {
        self.tool("kubectl", args)
    }

    pub(crate) fn apply(&self, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
        // The controllers make a namespace's service account a moment after they start.
        until("the objects are accepted", || {
            let mut kubectl = self.command("kubectl");
            kubectl
                .args(["apply", "--validate=false", "-f", "-"])
                .stdin(Stdio::piped())
                .stdout(Stdio::null());
            let mut kubectl = kubectl.spawn().unwrap();
            kubectl.stdin.take().unwrap().write_all(list.as_bytes()).unwrap();
            kubectl.wait().unwrap().success()
        });
    }
}

fn configure(guest: Guest, port: u16) -> Guest {
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "port": port,
        "staticPodPath": "/etc/kubernetes/manifests",
        "cgroupDriver": "systemd",
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "1Mi"},
    });
    let addresses =
        json!({"type": "host-local", "subnet": "10.96.0.128/25", "routes": [{"dst": "0.0.0.0/0"}]});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "type": "ptp", "ipam": addresses});
    (guest.file("/etc/kubelet.json", kubelet.to_string()))
        .file("/etc/machine-id", "0123456789abcdef0123456789abcdef\n")
        .file("/etc/services", "nfs 2049/tcp\nnfs 2049/udp\n")
        .file("/etc/cni/pods.conf", network.to_string())
}

impl Drop for Machine {
    fn drop(&mut self) {
        if panicking() && TcpStream::connect(("127.0.0.1", self.shell_port)).is_ok() {
            let logs =
                "tail -n 25 /var/log/kubelet /var/log/driver /var/log/containers/mountwarden*";
            let (Ok(seen) | Err(seen)) =
                self.try_sh(&format!("{logs} || true; mountwarden status"));
            eprintln!("{seen}");
        }
    }
}
