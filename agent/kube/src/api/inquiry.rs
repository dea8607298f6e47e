//! Single questions to the API server, for audits and for a repair's last checks. None of them goes
//! by the populator's watch, which can be behind without knowing it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    List,
    api::core::v1::{Event, Node, Pod},
};
use mountwarden_core::{ListedPod, PodInfo, PodUid, VolumeId, mask};
use serde_json::{Value, json};

use super::{Api, in_use::volume_id, path::Path};
use crate::{ApiError, Error, Source, request::PodRequest, text::one_line};

const PAGE: usize = 250;
/// The reasons that kubelet and the attach/detach controller give for a volume's trouble.
const COMPLAINTS: [&str; 3] = ["FailedMount", "FailedAttachVolume", "FailedMapVolume"];

/// What the Node says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeFacts {
    /// The boot id of the kernel that its kubelet runs on, if one has ever reported.
    pub boot_id: Option<String>,
    /// The CSI volumes in `volumesInUse`.
    pub in_use: BTreeSet<VolumeId>,
}

impl Source {
    /// Whether pods come from an API server.
    pub fn has_api(&self) -> bool {
        self.api().is_some()
    }

    /// The Node, if it exists.
    pub async fn read_node(&self) -> Result<Option<NodeFacts>, Error> {
        let node: Option<Node> =
            self.server()?.client.find(&Path::global::<Node>(self.node())).await?;
        Ok(node.map(|node| {
            let status = node.status.unwrap_or_default();
            let names = status.volumes_in_use.unwrap_or_default();
            NodeFacts {
                boot_id: status.node_info.map(|info| info.boot_id).filter(|id| !id.is_empty()),
                in_use: names.iter().filter_map(|name| volume_id(name)).collect(),
            }
        }))
    }

    /// The node's pods at this very moment.
    pub async fn read_pods(&self) -> Result<BTreeMap<PodUid, ListedPod>, Error> {
        let selector = format!("spec.nodeName={}", self.node());
        let first =
            Path::collection::<Pod>(None).with("fieldSelector", selector).with("limit", PAGE);
        let (mut path, mut pods) = (first.clone(), BTreeMap::new());
        loop {
            let List::<Pod> { items, metadata } = self.server()?.client.get(&path).await?;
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

    /// The newest of kubelet's Events about a pod's volumes, if there is one.
    pub async fn read_complaint(&self, pod: &PodInfo) -> Result<Option<String>, Error> {
        let path = Path::collection::<Event>(Some(&pod.name.namespace))
            .with("fieldSelector", format_args!("involvedObject.uid={},type=Warning", pod.uid));
        let events: List<Event> = self.server()?.client.get(&path).await?;
        let theirs = events.items.into_iter().filter(|event| {
            event.reason.as_deref().is_some_and(|reason| COMPLAINTS.contains(&reason))
                && event.reporting_component.as_deref() != Some("mountwarden")
        });
        let newest = theirs.max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0));
        // After this line, a failed mount's message quotes its whole command, options and all.
        let brief = |message: String| {
            let (head, tail) = message.split_once("Mounting command:").unwrap_or((&message, ""));
            let output = tail.rsplit_once("\nOutput:").map_or("", |(_, output)| output);
            one_line(&mask::text(&format!("{}{output}", head.trim_end())), 512)
        };
        Ok(newest.and_then(|event| event.message).map(brief))
    }

    /// Evicts this very pod, and no other of its name. A PodDisruptionBudget can refuse that.
    pub async fn evict(&self, pod: &PodInfo) -> Result<(), Error> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.name.namespace, "name": pod.name.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let path = Path::namespaced::<Pod>(&pod.name).subresource("eviction");
        Ok(self.server()?.client.create::<Value>(&path, &eviction).await.map(drop)?)
    }

    fn server(&self) -> Result<&Api, Error> {
        self.api().ok_or(Error::NoServer)
    }
}
