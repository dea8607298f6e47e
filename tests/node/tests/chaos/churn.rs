//! Pods that come and go, the workloads in them, and what must hold of both.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use fastrand::Rng;
use mountwarden_test_node::{Node, Pod, Value, Volume, json, tree, until};

use crate::{data, kernel};

/// The claims, each named for its kind. Pods share them.
const CLAIMS: [&str; 8] =
    ["dir-a", "dir-b", "dir-c", "ext4-a", "ext4-b", "ext4-c", "block-a", "block-b"];
const PODS: usize = 5;

/// All that a later boot needs to carry on. A pod's spec follows from the seed and its number.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    pods: Vec<u64>,
    next: u64,
    /// How many blocks were synced to each claim, and to each inline volume of these pods.
    blocks: BTreeMap<String, u64>,
}

impl Ledger {
    pub(crate) fn parse(json: &str) -> Self {
        let (pods, next, blocks) = serde_json::from_str(json).unwrap();
        Self { pods, next, blocks }
    }

    pub(crate) fn to_json(&self) -> String {
        json!([self.pods, self.next, self.blocks]).to_string()
    }
}

struct Workload {
    pod: Pod,
    volumes: Vec<Use>,
    /// The mounts that it started with, once it runs.
    mounts: Option<Vec<u64>>,
}

/// A volume, as one pod has it.
struct Use {
    /// Its name in the ledger.
    key: String,
    path: PathBuf,
}

pub(crate) struct Churn {
    pub(crate) node: Node,
    pub(crate) rng: Rng,
    /// How many blocks have been read back.
    pub(crate) verified: u64,
    seed: u64,
    claims: Vec<Volume>,
    /// In the order of the ledger's pods.
    workloads: Vec<Workload>,
    ledger: Ledger,
    /// Hears of each write once it is synced, and of each deletion before it is made.
    witness: fn(&Ledger),
}

impl Churn {
    /// Creates the claims, and the ledger's pods.
    pub(crate) fn new(node: Node, seed: u64, ledger: Ledger, witness: fn(&Ledger)) -> Self {
        let claim = |name: &str| match name.split('-').next() {
            Some("dir") => node.claim(name),
            Some("ext4") => node.ext4_claim(name),
            _ => node.claim_with(name, json!({"spec": {"volumeMode": "Block"}}), json!({})),
        };
        let (claims, rng) = (CLAIMS.map(claim).into(), Rng::with_seed(seed ^ (ledger.next << 32)));
        let mut churn =
            Self { node, rng, verified: 0, seed, claims, workloads: Vec::new(), ledger, witness };
        churn.workloads = churn.ledger.pods.iter().map(|&number| churn.create(number)).collect();
        churn
    }

    /// How many pods there have been.
    pub(crate) fn pods_created(&self) -> u64 {
        self.ledger.next
    }

    /// Deletes a pod, and adds at least one.
    pub(crate) fn stir(&mut self) {
        if let count @ 1.. = self.workloads.len() {
            // The young go sooner: many before they are ready, while a few outlast many crashes.
            let index = self.rng.usize(..count).max(self.rng.usize(..count));
            self.delete(index);
        }
        while self.workloads.len() < PODS {
            self.workloads.push(self.create(self.ledger.next));
            self.ledger.pods.push(self.ledger.next);
            self.ledger.next += 1;
        }
    }

    fn create(&self, number: u64) -> Workload {
        let mut rng = Rng::with_seed(self.seed.rotate_left(32) ^ number);
        let count = rng.usize(1..=2);
        let mut volumes = rng.choose_multiple(self.claims.iter().cloned(), count);
        if rng.bool() {
            volumes.push(self.node.inline("inline", ["dir", "dir", "loop"][rng.usize(..3)]));
        }
        self.create_with(&format!("pod-{number}"), &volumes, (rng.u8(..4) == 0).then_some(2000))
    }

    fn create_with(&self, name: &str, volumes: &[Volume], group: Option<u32>) -> Workload {
        let is_block = |volume: &Volume| volume.name.starts_with("block");
        let entries = |block: bool, key: &str| {
            let entry = |it: &Volume| json!({"name": it.name, key: format!("/mnt/{}", it.name)});
            Value::from_iter(volumes.iter().filter(|it| is_block(it) == block).map(entry))
        };
        let mut pod = self.node.pod(name, &Vec::from_iter(volumes));
        pod["metadata"]["uid"] = name.into();
        pod["spec"]["securityContext"] = json!({"fsGroup": group});
        pod["spec"]["containers"][0]["volumeMounts"] = entries(false, "mountPath");
        pod["spec"]["containers"][0]["volumeDevices"] = entries(true, "devicePath");
        let pod = self.node.create_pod(pod);

        let devices = self.node.pod_dir(&pod).join("volumeDevices/kubernetes.io~csi");
        let used = |it: &Volume| Use {
            key: if it.handle.is_empty() { name.into() } else { it.name.clone() },
            path: if is_block(it) { devices.join(&it.dir) } else { self.node.target(&pod, it) },
        };
        Workload { volumes: volumes.iter().map(used).collect(), pod, mounts: None }
    }

    fn delete(&mut self, index: usize) {
        let workload = self.workloads.remove(index);
        if workload.mounts.is_some() {
            self.verify(&workload, |key| key == workload.pod.name);
        }
        self.ledger.pods.remove(index);
        self.ledger.blocks.remove(&workload.pod.name);
        (self.witness)(&self.ledger);
        self.node.delete_pod(&workload.pod);
    }

    fn verify(&mut self, workload: &Workload, wanted: impl Fn(&str) -> bool) {
        for Use { key, path } in workload.volumes.iter().filter(|it| wanted(&it.key)) {
            let count = self.ledger.blocks.get(key).copied().unwrap_or(0);
            self.verified += data::verify(path, key, count);
        }
    }

    /// Waits, as a runtime would, until the agent says that each pod is ready, and starts it.
    pub(crate) fn start_pods(&mut self) {
        let mut workloads = std::mem::take(&mut self.workloads);
        for workload in workloads.iter_mut().filter(|workload| workload.mounts.is_none()) {
            self.node.wait_ready(&workload.pod);
            let (mounts, bare) = (workload.mount_ids(), kernel::mount_id(&self.node.root).unwrap());
            assert!(!mounts.contains(&bare), "{} is ready without a mount", workload.pod.name);
            workload.mounts = Some(mounts);
            self.verify(workload, |key| key == workload.pod.name);
            self.node.set_running(&workload.pod, true);
        }
        self.workloads = workloads;
    }

    /// Each running pod must have the very mounts that it started with. It writes to one of them.
    pub(crate) fn work(&mut self) {
        for workload in &self.workloads {
            let Some(mounts) = &workload.mounts else { continue };
            assert_eq!(*mounts, workload.mount_ids(), "the mounts of {}", workload.pod.name);
            let Use { key, path } = self.rng.choice(&workload.volumes).unwrap();
            let count = self.ledger.blocks.entry(key.clone()).or_default();
            data::write(path, key, *count);
            *count += 1;
            (self.witness)(&self.ledger);
        }
    }

    /// Whether the pods that have directories are exactly those that exist.
    pub(crate) fn has_only_its_pods(&self) -> bool {
        let dirs = fs::read_dir(self.node.root.join("pods")).into_iter().flatten().flatten();
        let dirs = Vec::from_iter(dirs.map(|dir| dir.path()));
        dirs.len() == self.workloads.len()
            && self.workloads.iter().all(|it| dirs.contains(&self.node.pod_dir(&it.pod)))
    }

    /// Waits until the running agent has served every pod, and released those that are gone.
    pub(crate) fn converge(&mut self) {
        self.start_pods();
        until("the deleted pods' directories go", || self.has_only_its_pods());
    }

    /// Deletes every pod, reads each claim back through a new one, and demands a spotless node.
    pub(crate) fn finish(&mut self) {
        self.converge();
        self.work();
        while !self.workloads.is_empty() {
            self.delete(0);
        }
        self.assert_spotless();

        let auditor = self.create_with("auditor", &self.claims, None);
        self.node.wait_ready(&auditor.pod);
        assert!(!kernel::loop_devices(&self.node).is_empty(), "a leak would go unseen");
        self.verify(&auditor, |_| true);
        self.node.delete_pod(&auditor.pod);
        self.assert_spotless();
    }

    fn assert_spotless(&self) {
        let node = &self.node;
        node.wait_clean();
        until("no loop device is left", || kernel::loop_devices(node).is_empty());
        until("no call is noted as pending", || {
            !tree(&node.state_dir()).iter().any(|it| it.extension() == Some("pending".as_ref()))
        });
        node.wait_status("nothing is known, or wrong", |status| {
            ["pods", "volumes", "findings", "problems"].iter().all(|list| status[list] == json!([]))
        });
        assert_eq!(tree(&node.root.join("rescued")), Vec::<PathBuf>::new());
        for kept in fs::read_dir(node.driver.data_dir().join("volumes")).unwrap() {
            let handle = kept.unwrap().file_name().into_string().unwrap();
            assert!(handle.starts_with("vol-"), "the inline volume {handle} was never unpublished");
        }
    }
}

/// The agent's loop devices would outlast a failed test and its namespace.
impl Drop for Churn {
    fn drop(&mut self) {
        for device in kernel::loop_devices(&self.node) {
            let _ = Command::new("losetup").arg("--detach").arg(device).status();
        }
    }
}

impl Workload {
    fn mount_ids(&self) -> Vec<u64> {
        let id = |Use { path, .. }: &Use| {
            kernel::mount_id(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
        };
        self.volumes.iter().map(id).collect()
    }
}
