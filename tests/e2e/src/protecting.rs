//! The start gate and `heal`, with a real container runtime, FUSE daemon and NFS server.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    machine::{DRIVER, Machine, until, within},
    objects::{claim, claimed, pod},
};

/// A pod with one volume, and that volume's path on the node.
struct Tenant {
    name: &'static str,
    path: String,
}

impl Machine {
    /// Exports `/export`, unless that is done.
    fn serve_nfs(&self) {
        self.sh("test -e /export && exit; mkdir -p /export /var/lib/nfs; touch /var/lib/nfs/etab
             mount -t tmpfs none /export; mount -t nfsd nfsd /proc/fs/nfsd
             exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check,insecure 127.0.0.1:/export
             rpc.mountd --no-nfs-version 3 >/dev/null 2>&1
             rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 10 2");
    }

    /// Creates a claim of this name. `backing` is the dev driver's, or `nfs` for the in-tree plugin.
    fn create_claim(&self, name: &str, backing: &str) {
        let [mut volume, claim] = claim(name, backing);
        if backing == "nfs" {
            self.serve_nfs();
            self.sh(&format!("mkdir /export/{name}"));
            let spec = volume["spec"].as_object_mut().unwrap();
            spec.remove("csi");
            spec.insert("nfs".into(), json!({"server": "127.0.0.1", "path": format!("/{name}")}));
            spec.insert("mountOptions".into(), json!(["vers=4.2", "addr=127.0.0.1"]));
        }
        self.apply(&[volume, claim]);
    }

    /// Runs pods, each with its claim at `/mnt/data`, that run `script` and then stay.
    fn run_tenants<const N: usize>(
        &self,
        pods: [(&'static str, &str, &str); N],
        script: &str,
    ) -> [Tenant; N] {
        self.apply(&pods.map(|(name, claim, part)| {
            let mut pod = pod(name, &[claimed(claim)]);
            let container = &mut pod["spec"]["containers"][0];
            container["command"][2] =
                format!("name={name}; {script} & trap exit TERM; sleep 1000d & wait").into();
            container["volumeMounts"] =
                json!([{"name": claim, "mountPath": "/mnt/data", "subPath": part}]);
            pod
        }));
        pods.map(|(name, claim, _)| {
            until(&format!("{name} runs"), || self.is_running(name));
            let uid = self.pod(name).unwrap()["metadata"]["uid"].take();
            let path = self.sh(&format!(
                "echo /var/lib/kubelet/pods/{}/volumes/*/{claim}",
                uid.as_str().unwrap()
            ));
            let inner = if path.contains("~csi") { "/mount" } else { "" };
            Tenant { name, path: format!("{}{inner}", path.trim()) }
        })
    }

    fn container_status(&self, name: &str) -> Value {
        self.pod(name).unwrap()["status"]["containerStatuses"][0].take()
    }

    /// Returns the script that kills a pod's container, and leaves its sandbox.
    fn container_killer(&self, name: &str) -> String {
        let id = self.container_status(name)["containerID"].take();
        let id = id.as_str().unwrap().trim_start_matches("containerd://");
        format!("echo 1 >$(echo /sys/fs/cgroup/kubepods.slice/*/*/*{id}*)/cgroup.kill")
    }

    fn kill_fuse_daemon(&self, claim: &str) -> String {
        let digest = self.sh(&format!("printf {claim} | sha256sum | cut -c-64"));
        format!(
            "for it in $(pidof bindfs); do if grep -q {} /proc/$it/cmdline; then kill -9 $it; fi; done",
            digest.trim()
        )
    }

    fn await_gate(&self) {
        until("the runtime asks the gate", || self.status()["startGate"]["connected"] == true);
    }
}

/// Each pod loses its volume in another way, and its container is killed: first beside `heal`, and
/// then beside the gate alone. The gate is open while the agent is replaced, so that happens only
/// while no container is held back.
pub(crate) fn start_gate(machine: &mut Machine) {
    machine.install("protect", "5m");
    machine.await_gate();
    let claims = [
        ("plain", "loop"),
        ("part", "dir"),
        ("export", "nfs"),
        ("staged", "dir"),
        ("fuse", "fuse"),
    ];
    claims.iter().for_each(|(name, backing)| machine.create_claim(name, backing));
    let pods = claims.map(|(name, _)| (name, name, if name == "part" { "part" } else { "" }));
    let tenants = machine.run_tenants(pods, "echo start >>/mnt/data/starts");
    let starts = |machine: &Machine, it: &Tenant| {
        machine.try_sh(&format!("find {} -name starts | xargs cat", it.path)).unwrap_or_default()
    };
    until("each has written", || tenants.iter().all(|it| starts(machine, it) == "start\n"));

    let digest = machine.sh("printf staged | sha256sum | cut -c-64");
    let stage =
        format!("/var/lib/kubelet/plugins/kubernetes.io/csi/*/{}/globalmount", digest.trim());
    let harm = |machine: &Machine| {
        for Tenant { name, path } in &tenants {
            let harm = match *name {
                "fuse" => machine.kill_fuse_daemon(name),
                // This is what a node is left with if a driver publishes after a reboot without staging.
                "staged" => format!("umount {path}; umount {stage}; mount --bind {stage} {path}"),
                _ => format!("umount {path}"),
            };
            machine.sh(&format!("{harm}; {}", machine.container_killer(name)));
        }
    };
    harm(machine);
    until("each starts on its own data", || {
        tenants
            .iter()
            .all(|it| starts(machine, it) == "start\nstart\n" && machine.is_running(it.name))
    });
    until("no finding is left", || machine.findings("/").is_empty());
    println!("each pod is back on its own data: {}", machine.status()["startGate"]);

    machine.install_chart("startGate.mode=refuse,flags.probe-interval=2s", "5m");
    machine.await_gate();
    harm(machine);
    for Tenant { name, path } in &tenants {
        let waiting = || machine.container_status(name)["state"]["waiting"].take();
        until(&format!("{name} is held back"), || {
            waiting()["reason"].as_str().is_some_and(|it| it.starts_with("CreateContainer"))
        });
        let events = machine.kubectl(&format!("describe pod {name}"));
        let failure = events.lines().rfind(|line| line.contains(" Failed ")).unwrap_or_default();
        println!(
            "{name}: {}",
            failure.split_once("Error: ").map_or(&*waiting().to_string(), |it| it.1)
        );
        // The runtime itself fails on a dead mount, before it asks any plugin.
        if *name != "fuse" {
            until("its Events say why", || {
                machine.kubectl(&format!("describe pod {name}")).contains("mountwarden refuses")
            });
        }
        let bare = format!(
            "unshare -m --propagation private sh -c 'umount -l {path} 2>/dev/null; find {path} -type f'"
        );
        assert_eq!(machine.sh(&bare), "", "{name} wrote to the node's disk");
    }
    println!("no byte reached the node's disk: {}", machine.status()["startGate"]);

    machine.kubectl(&format!("delete pod --wait=false {}", claims.map(|(name, _)| name).join(" ")));
    until("nothing is left of them", || {
        // kubelet has made the subPath's directory in the bare target, where it blocks the teardown.
        machine.sh(&format!("rmdir {}/part || true", tenants[1].path));
        machine.holds("test -z \"$(ls -d /var/lib/kubelet/pods/*/volumes/*~csi/* /var/lib/kubelet/pods/*/volumes/*~nfs/* 2>/dev/null)\"")
    });
}

/// After a power cut the driver says that the volume is still staged, and binds the bare directory.
pub(crate) fn reboot(machine: &mut Machine) {
    machine.install("protect", "5m");
    machine.create_claim("kept", "loop");
    let [tenant] = machine.run_tenants([("kept", "kept", "")], "echo start >>/mnt/data/starts");
    let starts = |machine: &Machine| machine.try_sh(&format!("cat {}/starts", tenant.path));
    until("it has written", || starts(machine).is_ok());
    machine.sh(&format!(
        r#"{DRIVER} --inject '{{"method": "stage", "do": "pretend", "times": 1}}'; sync"#
    ));
    machine.boot();
    machine.start_kubelet();
    // The gate is open until the agent is back. A driver's own pod takes about as long.
    machine.await_gate();
    machine.daemon("driver", &format!("{DRIVER} --root-dir /var/lib/kubelet --trust-stage"));
    until("it starts on its own data", || starts(machine).is_ok_and(|it| it == "start\nstart\n"));
    let gate = machine.status()["startGate"].take();
    assert!(gate["refused"].as_u64() > Some(0), "the reboot left no bare stage: {gate}");
    println!("{}", machine.sh("mountwarden trace --since 10m --kind finding,repair"));
    until("no finding is left", || machine.findings("/").is_empty());
    machine.delete_pod("kept");
    // A file in the bare staging directory would keep kubelet from removing it.
    until("nothing is left of its stage", || {
        machine.holds("! ls -d /var/lib/kubelet/plugins/kubernetes.io/csi/*/*/globalmount")
    });
    println!("the pod was held back from the bare stage, and is back on its own data: {gate}");
}

/// Two replicas share a volume, and read and write in a loop while it dies.
pub(crate) fn heal(machine: &mut Machine) {
    machine.install("protect", "5m");
    machine.await_gate();
    let script =
        "while sleep 0.5; do read -r last </mnt/data/$name; echo . >>/mnt/data/$name; done";
    for (claim, backing, names) in
        [("bucket", "fuse", ["b1", "b2"]), ("share", "nfs", ["s1", "s2"])]
    {
        machine.create_claim(claim, backing);
        let tenants = machine.run_tenants(names.map(|name| (name, claim, "")), script);
        let files = tenants.each_ref().map(|it| format!("{}/{}", it.path, it.name)).join(" ");
        until("both write", || machine.holds(&format!("cat {files}")));
        let (since, began) = (machine.now(), Instant::now());
        machine.sh(&match backing {
            "fuse" => {
                format!("{}; rm /var/lib/driver/volumes/*/*/b[12]", machine.kill_fuse_daemon(claim))
            }
            _ => "until rm -r /export/share; do :; done; mkdir /export/share".into(),
        });
        let healed = within(Duration::from_secs(120), || {
            machine.holds(&format!("cat {files}")).then(|| began.elapsed())
        });
        println!(
            "{}",
            machine.sh(&format!("mountwarden trace --since {since} --kind finding,repair"))
        );
        println!(
            "{backing}: both replicas wrote again after {:.1?}",
            healed.expect("they were not healed")
        );
        until("no finding is left", || machine.findings("/").is_empty());
        assert!(names.iter().all(|name| machine.container_status(name)["restartCount"] == 0));
        machine.kubectl(&format!("delete pod {} --timeout 10m", names.join(" ")));
    }
}
