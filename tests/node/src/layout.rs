//! kubelet's paths and records, and what is left under the root.

use std::{
    fs,
    path::{Path, PathBuf},
};

use mountwarden_test_rig::{mounts, until};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Node, Pod, Volume};

const CSI: &str = "plugins/kubernetes.io/csi";

/// The digest of a text, in lower-case hex.
pub fn sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// The record beside a target or a staging path.
pub fn record_of(mount_point: &Path) -> PathBuf {
    mount_point.with_file_name("vol_data.json")
}

/// Writes a file, and makes the directories on the way to it.
#[track_caller]
pub fn write_file(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().expect("a file has a parent")).expect("its parent is made");
    fs::write(path, content).expect("the file is written");
}

/// All that lies below a directory, sorted. It follows no symlink and enters no mount, so it never
/// makes one busy.
pub fn tree(dir: &Path) -> Vec<PathBuf> {
    let (mounted, mut found, mut todo) = (mounts(), Vec::new(), vec![dir.to_owned()]);
    while let Some(dir) = todo.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) && !mounted.contains(&entry.path())
            {
                todo.push(entry.path());
            }
            found.push(entry.path());
        }
    }
    found.sort();
    found
}

impl Node {
    /// A pod's directory.
    pub fn pod_dir(&self, pod: &Pod) -> PathBuf {
        self.root.join("pods").join(&pod.uid)
    }

    /// Where a volume is published for a pod.
    pub fn target(&self, pod: &Pod, volume: &Volume) -> PathBuf {
        self.pod_dir(pod).join("volumes/kubernetes.io~csi").join(&volume.dir).join("mount")
    }

    /// Where a volume is staged.
    pub fn stage(&self, volume: &Volume) -> PathBuf {
        self.root
            .join(CSI)
            .join(self.driver.name())
            .join(sha256(&volume.handle))
            .join("globalmount")
    }

    /// Where kubelet staged a volume before 1.24.
    pub fn legacy_stage(&self, volume: &Volume) -> PathBuf {
        self.root.join(CSI).join("pv").join(&volume.dir).join("globalmount")
    }

    /// A volume's name in the Node's `volumesInUse`.
    pub fn unique_name(&self, volume: &Volume) -> String {
        format!("kubernetes.io/csi/{}^{}", self.driver.name(), volume.handle)
    }

    /// Writes the record beside a pod's target as kubelet does. It does not make the target.
    #[track_caller]
    pub fn write_pod_record(&self, pod: &Pod, volume: &Volume) {
        let (driver, handle, node) = (self.driver.name(), volume.handle_in(pod), self.name());
        let record = json!({
            "attachmentID": format!("csi-{}", sha256(&format!("{handle}{driver}{node}"))),
            "driverName": driver,
            "nodeName": node,
            "specVolID": volume.dir,
            "volumeHandle": handle,
            "volumeLifecycleMode": if volume.handle.is_empty() { "Ephemeral" } else { "Persistent" },
        });
        write_file(record_of(&self.target(pod, volume)), format!("{record}\n"));
    }

    /// Makes a staging directory and writes its record, as kubelet does.
    #[track_caller]
    pub fn write_stage_record(&self, stage: &Path, volume: &Volume) {
        let record = json!({"driverName": self.driver.name(), "volumeHandle": volume.handle});
        write_file(record_of(stage), format!("{record}\n"));
        fs::create_dir_all(stage).expect("the staging directory is made");
    }

    /// The mount points below the root, once for each mount.
    pub fn root_mounts(&self) -> Vec<PathBuf> {
        let below = |path: &PathBuf| path.starts_with(&self.root) && *path != self.root;
        mounts().into_iter().filter(below).collect()
    }

    /// Every mount below the root, and every entry that belongs to a pod or a volume. The
    /// directories that all volumes share don't count.
    pub fn leftovers(&self) -> Vec<PathBuf> {
        let csi = self.root.join(CSI);
        let shared = |path: &PathBuf| {
            let parent = path.parent().unwrap_or(path);
            let of_devices = parent == csi.join("volumeDevices")
                && (path.ends_with("staging") || path.ends_with("publish"));
            (parent == csi || of_devices) && path.is_dir()
        };
        let mut left = [self.root_mounts(), tree(&self.root.join("pods")), tree(&csi)].concat();
        left.retain(|path| !shared(path));
        left
    }

    /// Waits until there are no [`leftovers`](Self::leftovers).
    #[track_caller]
    pub fn wait_clean(&self) {
        until("nothing is left under the root", || self.leftovers().is_empty());
    }

    /// The contents of the files that the agent has rescued, sorted.
    pub fn rescued(&self) -> Vec<String> {
        let files = tree(&self.root.join("rescued"));
        let mut contents = Vec::from_iter(files.iter().flat_map(fs::read_to_string));
        contents.sort();
        contents
    }
}
