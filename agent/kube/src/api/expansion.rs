//! Detects that a volume has grown, and records in its claim that the node has expanded it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use mountwarden_core::ObjectRef;
use serde_json::json;

use super::{
    backoff::jittered,
    client::Client,
    lookup::Lookups,
    message::{Binding, Message},
    path::Path,
};
use crate::{
    ApiError,
    objects::{Claim, Volume, storage},
    quantity,
    resolve::Read,
};

/// The conditions that a finished expansion ends.
const RESIZE_CONDITIONS: [&str; 4] =
    ["Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"];
const CONFLICT_RETRIES: u32 = 3;
/// With more volumes than this each is checked less often, so an idle node's requests have a bound.
const CHECKS_PER_PERIOD: u32 = 150;

/// Reads the volume once in a while, and its claim too if that showed a smaller size. `first` is
/// what the claim showed when the volume came to this node.
pub(super) async fn check(lookups: Arc<Lookups>, period: Duration, binding: Binding, first: u64) {
    let claim_path = Path::namespaced::<PersistentVolumeClaim>(&binding.0);
    let volume_path = Path::global::<PersistentVolume>(binding.1.as_str());
    let mut shown = first;
    loop {
        tokio::time::sleep(jittered(period)).await;
        let turn = lookups.checking.lock().await;
        tokio::time::sleep(period / CHECKS_PER_PERIOD).await;
        drop(turn);
        let volume = lookups.read::<PersistentVolume, Volume>(&volume_path).await;
        let Ok(Read::Found(Volume { capacity: Some(size), .. })) = volume else { continue };
        if size <= shown {
            continue;
        }
        let claim = lookups.read::<PersistentVolumeClaim, Claim>(&claim_path).await;
        let Ok(Read::Found(claim @ Claim { capacity: Some(now), .. })) = claim else { continue };
        let here = if claim.grows_on_each_node { first } else { now };
        shown = now;
        let message = Message::VolumeGrew { binding: binding.clone(), volume: size, claim: here };
        if lookups.messages.send(message).await.is_err() {
            return;
        }
    }
}

/// Writes the claim's new size, and ends its resize conditions.
pub(super) async fn record(client: &Client, claim: &ObjectRef, bytes: u64) -> Result<(), ApiError> {
    let path = Path::namespaced::<PersistentVolumeClaim>(claim);
    for _ in 0..CONFLICT_RETRIES {
        match try_record(client, &path, bytes).await {
            Err(error) if error.code == Some(409) => {}
            outcome => return outcome,
        }
    }
    try_record(client, &path, bytes).await
}

async fn try_record(client: &Client, path: &Path, bytes: u64) -> Result<(), ApiError> {
    let claim: PersistentVolumeClaim = client.get(path).await?;
    let status = claim.status.unwrap_or_default();
    // Another node or pod got there first, and any conditions now are of a later expansion.
    if storage(status.capacity.as_ref()) >= Some(bytes) {
        return Ok(());
    }
    let mut conditions = status.conditions.unwrap_or_default();
    conditions.retain(|condition| !RESIZE_CONDITIONS.contains(&condition.type_.as_str()));
    let patch = json!({
        "metadata": {"resourceVersion": claim.metadata.resource_version},
        "status": {
            "capacity": {"storage": quantity::format(bytes)},
            "conditions": conditions,
            "allocatedResourceStatuses": {"storage": null},
        },
    });
    client.patch(&path.clone().subresource("status"), &patch).await.map(drop)
}
