//! Follows a collection: a consistent list, then a watch, and a list again after any failure.

use std::{marker::PhantomData, time::Duration};

use http_body_util::BodyExt;
use k8s_openapi::{
    List, ListableResource, Metadata,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, WatchEvent},
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{
    backoff::{Backoff, jittered},
    client::{Client, MAX_BODY, Status, within},
    path::Path,
};
use crate::ApiError;

const PAGE: usize = 250;
/// About how long the server is asked to keep each watch open.
const WATCH_FOR: Duration = Duration::from_secs(480);
/// A watch that lasts this long has ended whatever trouble there was.
const HEALTHY_AFTER: Duration = Duration::from_secs(20);

/// News of a collection.
pub(super) enum Change<K> {
    /// A list begins. Whatever is not put again before `Listed` is gone.
    Listing,
    Put(K),
    Deleted(K),
    Listed,
    /// The watch is open, so that changes come as they happen.
    Live,
    /// Changes are being missed. A new list will follow.
    Failed(ApiError),
}

/// Takes a collection's news, in order.
pub(super) trait Follower<K>: Send {
    fn take(&mut self, change: Change<K>) -> impl Future<Output = ()> + Send;
}

/// Runs for ever. A watch that says nothing for `silence` has probably lost its connection.
pub(super) async fn follow<K>(
    client: Client,
    path: Path,
    silence: Duration,
    follower: impl Follower<K>,
) where
    K: ListableResource + Metadata<Ty = ObjectMeta> + DeserializeOwned + Send,
{
    let backoff = Backoff::default();
    let mut watch = Watch { client, path, silence, follower, backoff, kind: PhantomData };
    loop {
        let Err(error) = watch.list_and_watch().await;
        // An expired version is routine, and a list mends it.
        if error.code != Some(410) {
            watch.follower.take(Change::Failed(error.clone())).await;
        }
        watch.backoff.wait(Some(&error)).await;
    }
}

struct Watch<K, F> {
    client: Client,
    path: Path,
    silence: Duration,
    follower: F,
    backoff: Backoff,
    kind: PhantomData<fn() -> K>,
}

impl<K, F: Follower<K>> Watch<K, F>
where
    K: ListableResource + Metadata<Ty = ObjectMeta> + DeserializeOwned + Send,
{
    async fn list_and_watch(&mut self) -> Result<std::convert::Infallible, ApiError> {
        let mut version = self.list().await?;
        loop {
            let opened = Instant::now();
            let outcome = self.watch(&mut version).await;
            if opened.elapsed() > HEALTHY_AFTER {
                self.backoff = Backoff::default();
            }
            outcome?;
            self.backoff.wait(None).await;
        }
    }

    /// It names no version, since only then is the answer sure to be up to date.
    async fn list(&mut self) -> Result<String, ApiError> {
        self.follower.take(Change::Listing).await;
        let first = self.path.clone().with("limit", PAGE);
        let mut path = first.clone();
        loop {
            let List::<K> { items, metadata } = self.client.get(&path).await?;
            // Any JSON object decodes as an empty list, and an empty list releases every volume.
            let version = metadata.resource_version;
            let version = version.ok_or_else(|| ApiError::new("read", &path, "it is no list"))?;
            for item in items {
                self.follower.take(Change::Put(item)).await;
            }
            match metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => path = first.clone().with("continue", token),
                None => {
                    self.follower.take(Change::Listed).await;
                    return Ok(version);
                }
            }
        }
    }

    /// `Ok` when the stream ends or breaks in a way that lets it be resumed from `version`.
    async fn watch(&mut self, version: &mut String) -> Result<(), ApiError> {
        let path = (self.path.clone().with("watch", true))
            .with("allowWatchBookmarks", true)
            .with("resourceVersion", &*version)
            .with("timeoutSeconds", jittered(WATCH_FOR).as_secs());
        let mut body = self.client.stream(&path).await?;
        self.follower.take(Change::Live).await;
        let mut line = Vec::new();
        // A quiet server sends no bookmarks either, and then all nodes would come back together.
        let silence = self.silence.mul_f64(1.0 + fastrand::f64() / 2.0);
        while let Ok(Some(Ok(frame))) = within(silence, body.frame()).await {
            let data = frame.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") || line.len() > MAX_BODY {
                    self.apply(&std::mem::take(&mut line), version).await?;
                }
            }
        }
        Ok(())
    }

    async fn apply(&mut self, line: &[u8], version: &mut String) -> Result<(), ApiError> {
        let garbled = || ApiError::new("watch", &self.path, "an event can't be understood");
        let (object, change): (K, fn(K) -> Change<K>) =
            match serde_json::from_slice(line).map_err(|_| garbled())? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Change::Put),
                WatchEvent::Deleted(object) => (object, Change::Deleted),
                WatchEvent::Bookmark { resource_version, .. } => {
                    *version = resource_version;
                    return Ok(());
                }
                WatchEvent::ErrorStatus(status) => {
                    let code = status.code.and_then(|code| code.try_into().ok()).unwrap_or(500);
                    let message = status.message.unwrap_or_default();
                    let status = Status { code, message, ..Status::default() };
                    return Err(ApiError::refused("watch", &self.path, &status));
                }
                WatchEvent::ErrorOther(_) => return Err(garbled()),
            };
        *version = object.metadata().resource_version.clone().ok_or_else(garbled)?;
        self.follower.take(change(object)).await;
        Ok(())
    }
}
