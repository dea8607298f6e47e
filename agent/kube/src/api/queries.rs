//! Direct requests to the API server, for audits and for a repair's last checks. None of them uses
//! the populator's watch, which can be behind without knowing it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    List,
    api::core::v1::{Event, Node, Pod},
};
use mountwarden_core::{ListedPod, PodInfo, PodUid, VolumeId, mask};
use serde_json::{Value, json};

use super::{client::Client, in_use::volume_id, path::Path};
use crate::{ApiError, request::PodRequest, text::one_line};

const PAGE: usize = 250;
/// The reasons that kubelet and the attach/detach controller give for a volume's trouble.
const VOLUME_WARNINGS: [&str; 3] = ["FailedMount", "FailedAttachVolume", "FailedMapVolume"];

/// The parts of a Node's status that repairs check.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The boot id of the kernel that its kubelet runs on, if one has ever reported.
    pub boot_id: Option<String>,
    /// The CSI volumes in `volumesInUse`.
    pub in_use: BTreeSet<VolumeId>,
}

impl Client {
    pub(crate) async fn read_node(&self, name: &str) -> Result<Option<NodeStatus>, ApiError> {
        let node: Option<Node> = self.find(&Path::global::<Node>(name)).await?;
        Ok(node.map(|node| {
            let status = node.status.unwrap_or_default();
            let names = status.volumes_in_use.unwrap_or_default();
            NodeStatus {
                boot_id: status.node_info.map(|info| info.boot_id).filter(|id| !id.is_empty()),
                in_use: names.iter().filter_map(|name| volume_id(name)).collect(),
            }
        }))
    }

    pub(crate) async fn read_pods(
        &self,
        node: &str,
    ) -> Result<BTreeMap<PodUid, ListedPod>, ApiError> {
        let selector = format!("spec.nodeName={node}");
        let first =
            Path::collection::<Pod>(None).with("fieldSelector", selector).with("limit", PAGE);
        let (mut path, mut pods) = (first.clone(), BTreeMap::new());
        loop {
            let List::<Pod> { items, metadata } = self.get(&path).await?;
            metadata
                .resource_version
                .ok_or_else(|| ApiError::new("read", &path, "it is no list"))?;
            let named = items.into_iter().flat_map(PodRequest::new);
            pods.extend(named.map(|pod| {
                let (life, running, opts_out) = (pod.life, pod.running, pod.details.opts_out);
                (pod.info.uid.clone(), ListedPod { life, running, opts_out })
            }));
            match metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => path = first.clone().with("continue", token),
                None => return Ok(pods),
            }
        }
    }

    pub(crate) async fn read_volume_warning(
        &self,
        pod: &PodInfo,
    ) -> Result<Option<String>, ApiError> {
        let path = Path::collection::<Event>(Some(&pod.name.namespace))
            .with("fieldSelector", format_args!("involvedObject.uid={},type=Warning", pod.uid));
        let events: List<Event> = self.get(&path).await?;
        let theirs = events.items.into_iter().filter(|event| {
            event.reason.as_deref().is_some_and(|reason| VOLUME_WARNINGS.contains(&reason))
                && event.reporting_component.as_deref() != Some("mountwarden")
        });
        let newest = theirs.max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0));
        // After this line, a failed mount's message quotes its whole command, options and all.
        let without_command = |message: String| {
            let (head, tail) = message.split_once("Mounting command:").unwrap_or((&message, ""));
            let output = tail.rsplit_once("\nOutput:").map_or("", |(_, output)| output);
            one_line(&mask::text(&format!("{}{output}", head.trim_end())), 512)
        };
        Ok(newest.and_then(|event| event.message).map(without_command))
    }

    pub(crate) async fn evict(&self, pod: &PodInfo) -> Result<(), ApiError> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.name.namespace, "name": pod.name.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let path = Path::namespaced::<Pod>(&pod.name).subresource("eviction");
        self.create::<Value>(&path, &eviction).await.map(drop)
    }
}
