//! The least that a volume manager could do: the reads, durable records and CSI calls, made
//! directly.
//!
//! It keeps no mount table, trace or log, and checks nothing. It is as parallel as the agent.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::join_all;
use mountwarden_proto::csi::{
    self, VolumeCapability,
    node_client::NodeClient,
    volume_capability::{AccessMode, AccessType, access_mode::Mode},
};
use mountwarden_test_node::sha256;
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, mpsc},
    task::{JoinHandle, spawn_blocking},
};
use tonic::transport::Channel;

use super::{api::Api, stand::Stand};

const PARALLEL: usize = 16;

pub(super) struct Floor {
    /// When each pod's volumes were ready, and when they were released.
    pub(super) done: mpsc::UnboundedReceiver<SystemTime>,
    watch: JoinHandle<()>,
}

struct Hands {
    api: Api,
    driver: NodeClient<Channel>,
    claims: String,
    root: PathBuf,
    reads: Semaphore,
    writes: Semaphore,
    done: mpsc::UnboundedSender<SystemTime>,
}

impl Floor {
    pub(super) fn start(stand: &Stand) -> Self {
        stand.control.runtime.block_on(async {
            let (done, heard) = mpsc::unbounded_channel();
            let endpoint = format!("unix://{}", stand.driver.endpoint().display());
            let hands = Arc::new(Hands {
                api: Api::new(&stand.control.kubeconfig).await,
                driver: NodeClient::connect(endpoint).await.unwrap(),
                claims: stand.control.collection("persistentvolumeclaims"),
                root: stand.root.clone(),
                reads: Semaphore::new(PARALLEL),
                writes: Semaphore::new(PARALLEL),
                done,
            });
            let pods = format!(
                "/api/v1/pods?watch=true&resourceVersion=0&fieldSelector=spec.nodeName%3D{}",
                stand.control.node
            );
            let api = hands.api.clone();
            let watch =
                api.watch(&pods, move |event| drop(tokio::spawn(hands.clone().serve(event)))).await;
            Self { done: heard, watch: tokio::spawn(watch) }
        })
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        self.watch.abort();
    }
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().into()
}

impl Hands {
    async fn serve(self: Arc<Self>, event: Value) {
        let pod = &event["object"];
        assert_eq!(pod["kind"], "Pod", "the watch has failed: {pod}");
        let dir = self.root.join("pods").join(pod["metadata"]["uid"].as_str().unwrap());
        let names = pod["spec"]["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].as_str().unwrap());
        if event["type"] == "ADDED" {
            join_all(names.map(|name| self.set_up(&dir, name))).await;
            let _ = self.done.send(SystemTime::now());
        } else if event["type"] == "DELETED" {
            join_all(names.clone().map(|name| self.unpublish(&dir, name))).await;
            let _ = self.done.send(SystemTime::now());
            join_all(names.map(|name| self.unstage(name))).await;
        }
    }

    /// The Node authorizer learns of a new pod a moment late, and refuses until then.
    async fn read(&self, path: String) -> Value {
        loop {
            let turn = self.reads.acquire().await;
            if let Ok(object) = self.api.call("GET", &path, None).await {
                return object;
            }
            drop(turn);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    async fn on_disk(&self, work: impl FnOnce() + Send + 'static) {
        let _turn = self.writes.acquire().await;
        spawn_blocking(work).await.unwrap();
    }

    fn staging(&self, handle: &str) -> PathBuf {
        self.root.join(format!(
            "plugins/kubernetes.io/csi/dev.csi.example/{}/globalmount",
            sha256(handle)
        ))
    }

    async fn set_up(&self, pod: &Path, claim: &str) {
        let claim = self.read(format!("{}/{claim}", self.claims)).await;
        let name = claim["spec"]["volumeName"].as_str().unwrap();
        let mut volume = self.read(format!("/api/v1/persistentvolumes/{name}")).await;
        let (volume_id, csi) = (name.to_owned(), volume["spec"]["csi"].take());
        let volume_context = serde_json::from_value(csi["volumeAttributes"].clone()).unwrap();
        let volume_capability = Some(VolumeCapability {
            access_type: Some(AccessType::Mount(Default::default())),
            access_mode: Some(AccessMode { mode: Mode::SingleNodeMultiWriter.into() }),
        });
        let (staging, target) = (self.staging(name), target(pod, name));
        let record = json!({"driverName": csi["driver"], "volumeHandle": name}).to_string();
        let write = |deepest: &Path, beside: &Path| {
            let (root, deepest, record) = (self.root.clone(), deepest.to_owned(), record.clone());
            let dir = beside.parent().unwrap().to_owned();
            self.on_disk(move || write_record(&root, &deepest, &dir, &record))
        };
        write(&staging, &staging).await;
        let stage = csi::NodeStageVolumeRequest {
            staging_target_path: text(&staging),
            volume_id,
            volume_capability,
            volume_context,
            ..Default::default()
        };
        self.driver.clone().node_stage_volume(stage.clone()).await.unwrap();
        write(target.parent().unwrap(), &target).await;
        let publish = csi::NodePublishVolumeRequest {
            target_path: text(&target),
            staging_target_path: stage.staging_target_path,
            volume_id: stage.volume_id,
            volume_capability: stage.volume_capability,
            volume_context: stage.volume_context,
            ..Default::default()
        };
        self.driver.clone().node_publish_volume(publish).await.unwrap();
    }

    async fn unpublish(&self, pod: &Path, name: &str) {
        let target = target(pod, name);
        let request =
            csi::NodeUnpublishVolumeRequest { volume_id: name.into(), target_path: text(&target) };
        self.driver.clone().node_unpublish_volume(request).await.unwrap();
        self.on_disk(move || remove(&target, 5)).await;
    }

    async fn unstage(&self, name: &str) {
        let staging = self.staging(name);
        let request = csi::NodeUnstageVolumeRequest {
            volume_id: name.into(),
            staging_target_path: text(&staging),
        };
        self.driver.clone().node_unstage_volume(request).await.unwrap();
        self.on_disk(move || remove(&staging, 2)).await;
    }
}

fn target(pod: &Path, volume: &str) -> PathBuf {
    pod.join("volumes/kubernetes.io~csi").join(volume).join("mount")
}

/// Makes the directories down to `deepest`, and a record in `dir`, and syncs the way to that.
fn write_record(root: &Path, deepest: &Path, dir: &Path, record: &str) {
    fs::create_dir_all(deepest).unwrap();
    let mut draft = File::create(dir.join("draft")).unwrap();
    draft.write_all(record.as_bytes()).and_then(|()| draft.sync_all()).unwrap();
    fs::rename(dir.join("draft"), dir.join("vol_data.json")).unwrap();
    for dir in dir.ancestors().take_while(|dir| dir.starts_with(root)) {
        File::open(dir).unwrap().sync_all().unwrap();
    }
}

/// Removes the record beside a mount point, and so many directories from there up, if they are
/// empty.
fn remove(mount_point: &Path, levels: usize) {
    fs::remove_file(mount_point.with_file_name("vol_data.json")).unwrap();
    mount_point.ancestors().take(levels).for_each(|dir| _ = fs::remove_dir(dir));
}
