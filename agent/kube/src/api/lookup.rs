//! Reads the objects behind one volume of one pod, again and again until they give an answer.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::{CSIDriver, CSINode},
};
use mountwarden_core::{Life, Resolution};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, mpsc};

use super::{
    backoff::Backoff, client::Client, drivers::Drivers, events::Events, message::Message,
    path::Path,
};
use crate::{
    ApiError,
    request::{PodRequest, VolumeRequest},
    resolve::{Need, Read, Resolver, VolumeObjects},
    task::lock,
    text::quoted,
};

/// How many reads may be in flight, not counting the slow ones.
const FAST_READS: usize = 16;
/// How many may be in flight in all.
const ALL_READS: usize = 128;
const SLOW_AFTER: Duration = Duration::from_secs(1);
/// How many attempts a pod gets that was first seen terminating.
const TERMINATING_ATTEMPTS: u32 = 3;
/// The Node authorizer learns of a new pod a moment after the node does, and refuses until then.
const QUIET_FAILURES: u32 = 4;

/// The pauses before such a refusal counts as a failure at all.
const AUTHORIZER_LAGS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(15)];

/// What the lookups share.
pub(super) struct Lookups {
    pub(super) drivers: Drivers,
    pub(super) resolver: Resolver,
    pub(super) messages: mpsc::Sender<Message>,
    /// Only one check for expansion runs at a time.
    pub(super) checking: tokio::sync::Mutex<()>,
    client: Client,
    node: String,
    events: Option<Events>,
    fast: Semaphore,
    all: Semaphore,
    /// One read at a time of each object, so that a stuck one that many pods share takes one slot.
    object_locks: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Lookups {
    pub(super) fn new(
        client: &Client,
        node: &str,
        drivers: Drivers,
        resolver: Resolver,
        events: Option<Events>,
        messages: &mpsc::Sender<Message>,
    ) -> Arc<Self> {
        Arc::new(Self {
            drivers,
            resolver,
            messages: messages.clone(),
            checking: Default::default(),
            client: client.clone(),
            node: node.to_owned(),
            events,
            fast: Semaphore::new(FAST_READS),
            all: Semaphore::new(ALL_READS),
            object_locks: Mutex::default(),
        })
    }

    /// Reports each attempt, and ends with the first that finds the storage.
    pub(super) async fn run(self: Arc<Self>, pod: Arc<PodRequest>, request: VolumeRequest) {
        let mut backoff = Backoff::default();
        let attempts = if pod.life == Life::Terminating { TERMINATING_ATTEMPTS } else { u32::MAX };
        for attempt in 1..=attempts {
            let (objects, failure, error) =
                match self.attempt_with_retries(&pod, &request, attempt == 1).await {
                    Ok((objects, Resolution::Blocked(why))) => (Ok(objects), Some(why), None),
                    Ok((objects, _)) => (Ok(objects), None, None),
                    Err(error) => (Err(error.to_string()), Some(error.to_string()), Some(error)),
                };
            let message =
                Message::LookupDone(pod.info.uid.clone(), request.name.clone(), Box::new(objects));
            let (Ok(()), Some(failure)) = (self.messages.send(message).await, failure) else {
                return;
            };
            let lasting = error.is_none() || attempt > QUIET_FAILURES;
            if let Some(events) =
                self.events.as_ref().filter(|_| lasting && pod.life == Life::Active)
            {
                let message = format!("volume {}: {failure}", quoted(&request.name));
                events.record(Some(&*pod.info).into(), true, "FailedMount", &message);
            }
            backoff.wait(error.as_ref()).await;
        }
    }

    /// For a `new` pod, a refusal mostly means that the Node authorizer does not know the pod yet.
    async fn attempt_with_retries(
        &self,
        pod: &PodRequest,
        request: &VolumeRequest,
        new: bool,
    ) -> Result<(VolumeObjects, Resolution), ApiError> {
        for pause in AUTHORIZER_LAGS.into_iter().filter(|_| new) {
            match self.attempt(pod, request).await {
                Err(error) if error.code == Some(403) => tokio::time::sleep(pause).await,
                outcome => return outcome,
            }
        }
        self.attempt(pod, request).await
    }

    async fn attempt(
        &self,
        pod: &PodRequest,
        request: &VolumeRequest,
    ) -> Result<(VolumeObjects, Resolution), ApiError> {
        let mut objects = VolumeObjects::default();
        loop {
            match self.resolver.resolve(pod, request, &objects) {
                Ok(resolution) => return Ok((objects, resolution)),
                Err(Need::Claim(name)) => {
                    let path = Path::namespaced::<PersistentVolumeClaim>(&name);
                    objects.claim = self.read::<PersistentVolumeClaim, _>(&path).await?;
                }
                Err(Need::Volume(name)) => {
                    let path = Path::global::<PersistentVolume>(&name);
                    objects.volume = self.read::<PersistentVolume, _>(&path).await?;
                }
                Err(Need::CsiNode) => {
                    let path = Path::global::<CSINode>(&self.node);
                    objects.csi_node = self.read::<CSINode, _>(&path).await?;
                }
                Err(Need::Driver(name)) => {
                    self.drivers.first_list().await;
                    let path = Path::global::<CSIDriver>(name.as_str());
                    objects.driver = match self.drivers.cached(name.as_str()) {
                        Read::Unread => self.read::<CSIDriver, _>(&path).await?,
                        known => known,
                    };
                }
            }
        }
    }

    /// One GET, within the bounds on reads in flight.
    pub(super) async fn read<K, T>(&self, path: &Path) -> Result<Read<T>, ApiError>
    where
        K: DeserializeOwned + Into<T>,
    {
        let mutex = self.object_lock(path);
        let _guard = mutex.lock().await;
        let _slot = self.all.acquire().await;
        let fast = self.fast.acquire().await;
        // Boxed, since each volume's task would otherwise keep room for a request for all its life.
        let mut request = Box::pin(self.client.find::<K>(path));
        let early = tokio::time::timeout(SLOW_AFTER, &mut request).await;
        drop(fast);
        let object = match early {
            Ok(answer) => answer?,
            Err(_) => request.await?,
        };
        Ok(object.map(Into::into).into())
    }

    fn object_lock(&self, path: &Path) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = lock(&self.object_locks);
        if locks.len().is_power_of_two() {
            locks.retain(|_, mutex| mutex.strong_count() > 0);
        }
        locks.get(&path.url).and_then(Weak::upgrade).unwrap_or_else(|| {
            let mutex = Arc::default();
            locks.insert(path.url.clone(), Arc::downgrade(&mutex));
            mutex
        })
    }
}
