//! Follows a collection with kube's watcher: a consistent list, then a watch, and a list again
//! after any failure.
//!
//! The watcher's requests go through [`Client`], which adds deadlines and `Retry-After`.

use std::{convert::Infallible, fmt::Debug, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use kube::{
    Api, Resource,
    client::Body,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, timeout},
};
use tracing::{Dispatch, instrument::WithSubscriber};

use super::{
    backoff::{Backoff, jittered},
    client::{Client, MAX_BODY, Status},
    path::Path,
};
use crate::error::ApiError;

const PAGE: u32 = 250;
/// About how long the server is asked to keep each watch open.
const WATCH_FOR: Duration = Duration::from_secs(480);
/// The backoff starts again after a watch that has lasted this long.
const HEALTHY_AFTER: Duration = Duration::from_secs(20);

/// What happened to a collection, or to the watch on it.
pub(super) enum Change<K> {
    Event(Event<K>),
    /// The watch is open, so that changes come as they happen.
    Connected,
    /// Changes are being missed. A new list will follow.
    Failed(ApiError),
}

/// Takes a collection's changes, in order.
pub(super) trait Handler<K>: Send {
    fn handle(&mut self, change: Change<K>) -> impl Future<Output = ()> + Send;
}

/// Follows the objects that match a field selector, for ever. A watch that says nothing for
/// `silence` has probably lost its connection, and is resumed.
pub(super) async fn follow<K>(
    client: Client,
    fields: Option<String>,
    silence: Duration,
    mut handler: impl Handler<K>,
) where
    K: Resource<DynamicType = ()> + k8s_openapi::Resource + Clone + Debug + DeserializeOwned,
    K: Send + 'static,
{
    let (path, backoff) = (Path::collection::<K>(None), Arc::<Mutex<Backoff>>::default());
    loop {
        let (client, opened) = (client.clone(), Arc::new(Notify::new()));
        let service = Service {
            client,
            path: path.clone(),
            silence,
            backoff: backoff.clone(),
            opened: opened.clone(),
        };
        let service = tower::service_fn(move |request| service.clone().call(request));
        let mut config = watcher::Config::default().page_size(PAGE);
        config.timeout = jittered(WATCH_FOR).as_secs().try_into().ok();
        config.field_selector = fields.clone();
        let mut events = watcher(Api::<K>::all(kube::Client::new(service, "")), config).boxed();
        let error = loop {
            let change = tokio::select! {
                () = opened.notified() => Change::Connected,
                // kube would log each failure, and the whole of an answer that it can't decode.
                Some(event) = events.next().with_subscriber(Dispatch::none()) => match event {
                    Ok(event) => Change::Event(event),
                    Err(error) => break describe(error, &path),
                },
            };
            handler.handle(change).await;
        };
        drop(events);
        // An expired resource version is routine, and the next list makes up for it.
        if error.code != Some(410) {
            handler.handle(Change::Failed(error.clone())).await;
        }
        backoff.lock().await.wait(Some(&error)).await;
    }
}

/// The HTTP service under the watcher.
#[derive(Clone)]
struct Service {
    client: Client,
    path: Path,
    silence: Duration,
    backoff: Arc<Mutex<Backoff>>,
    opened: Arc<Notify>,
}

impl Service {
    async fn call(
        self,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, ApiError> {
        let path = Path { url: request.uri().to_string(), ..self.path.clone() };
        if !path.url.contains("watch=true") {
            return Ok(Response::new(
                Full::new(self.client.get_bytes(&path).await?).boxed_unsync(),
            ));
        }
        let body = Limited::new(self.client.stream(&path).await?, MAX_BODY);
        let start = Instant::now();
        self.opened.notify_one();
        // A quiet server sends no bookmarks either, and then all nodes would come back together.
        let silence = self.silence.mul_f64(1.0 + fastrand::f64() / 2.0);
        // The watcher resumes at once when a body ends, so the end is held back for the backoff.
        let frames = stream::unfold((body, self.backoff), move |(mut body, backoff)| async move {
            let frame = timeout(silence, body.frame()).await;
            if start.elapsed() > HEALTHY_AFTER {
                *backoff.lock().await = Backoff::default();
            }
            if let Ok(Some(Ok(frame))) = frame {
                return Some((Ok(frame), (body, backoff)));
            }
            backoff.lock().await.wait(None).await;
            None
        });
        Ok(Response::new(StreamBody::new(frames.fuse()).boxed_unsync()))
    }
}

/// kube's own messages are not repeated, since they can quote an object.
fn describe(error: watcher::Error, path: &Path) -> ApiError {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Service(cause))
        | WatchStartFailed(kube::Error::Service(cause)) => match cause.downcast() {
            Ok(error) => *error,
            Err(_) => ApiError::new("read", path, "the request was dropped"),
        },
        WatchError(status) => {
            let status = Status { code: status.code, message: status.message, ..Status::default() };
            ApiError::refused("watch", path, &status)
        }
        InitialListFailed(_) | NoResourceVersion => ApiError::new("read", path, "it is no list"),
        _ => ApiError::new("watch", path, "an event can't be understood"),
    }
}
