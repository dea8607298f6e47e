//! Keeps the node's pods, starts the reads that they call for, and tells the core what changed.
//!
//! One task owns all of this state. The watches and lookups only send it a [`Message`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use mountwarden_core::{Life, ObjectRef, Pod, PodUid, Resolution, Update};
use mountwarden_pacing::sleep_until_some;
use tokio::{
    select,
    sync::mpsc::{self, error::SendError},
    time::Instant,
};

use super::{
    expansion,
    lookup::Lookups,
    message::{Binding, Message},
    progress::Progress,
    tokens::Tokens,
};
use crate::{
    Options,
    request::{PodRequest, VolumeRequest},
    resolve::{Read, VolumeObjects},
    task::Task,
};

/// Each update of a pod costs in proportion to its volumes. So a pod with more than this many is
/// not sent for each of its claims, but once for all that are read in a while.
const FEW_VOLUMES: usize = 16;
/// That while, for each of its volumes.
const GATHER: Duration = Duration::from_micros(250);

pub(super) struct Populator {
    lookups: Arc<Lookups>,
    tokens: Tokens,
    updates: mpsc::Sender<Update>,
    /// Whether the agent is the only one that sets pods up on this node.
    manager: bool,
    expansion_period: Duration,
    pods: BTreeMap<PodUid, Entry>,
    /// The pods that the list under way has yet to name.
    unlisted: BTreeSet<PodUid>,
    complete: bool,
    /// One check for each claim, held by the pods that use it.
    checks: BTreeMap<Binding, Weak<Task>>,
    /// How many pods have gone since the checks that nobody holds were swept out.
    removals: usize,
    /// The pods whose claims are being gathered, each with the time at which it is to be sent.
    gathering: BTreeMap<PodUid, Instant>,
}

struct Entry {
    request: Arc<PodRequest>,
    /// Boxed, since a map takes room for eleven at a time.
    volumes: BTreeMap<String, Box<Progress>>,
    sent: Option<Pod>,
}

/// Sending fails only once nobody reads the updates.
type SendResult = Result<(), SendError<Update>>;

impl Populator {
    pub(super) fn new(
        lookups: Arc<Lookups>,
        options: &Options,
        tokens: &Tokens,
        updates: &mpsc::Sender<Update>,
    ) -> Self {
        Self {
            lookups,
            tokens: tokens.clone(),
            updates: updates.clone(),
            manager: options.write_status,
            expansion_period: options.expansion_period,
            pods: BTreeMap::new(),
            unlisted: BTreeSet::new(),
            complete: false,
            checks: BTreeMap::new(),
            removals: 0,
            gathering: BTreeMap::new(),
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::Receiver<Message>) -> SendResult {
        loop {
            select! {
                message = inbox.recv() => match message {
                    Some(message) => self.handle(message).await?,
                    None => return Ok(()),
                },
                () = sleep_until_some(self.gathering.values().min().copied()) => {
                    self.publish_gathered().await?;
                }
            }
        }
    }

    async fn publish_gathered(&mut self) -> SendResult {
        let now = Instant::now();
        for (uid, _) in Vec::from_iter(self.gathering.extract_if(.., |_, due| *due <= now)) {
            if let Some(entry) = self.pods.get_mut(&uid) {
                entry.publish(&self.updates).await?;
            }
        }
        Ok(())
    }

    async fn handle(&mut self, message: Message) -> SendResult {
        match message {
            Message::PodListStarted => self.unlisted = self.pods.keys().cloned().collect(),
            Message::PodApplied(pod) => self.put(Arc::new(pod)).await?,
            Message::PodDeleted(pod) => {
                let known = self.pods.get(&pod.info.uid);
                if known.is_some_and(|known| known.request.object_uid == pod.object_uid) {
                    self.remove(pod.info.uid.clone()).await?;
                }
            }
            Message::PodListDone => {
                for uid in std::mem::take(&mut self.unlisted) {
                    self.remove(uid).await?;
                }
                if !std::mem::replace(&mut self.complete, true) {
                    self.updates.send(Update::Complete).await?;
                }
            }
            // A manager set up every pod that is on disk, so for it a stale list is still whole,
            // and teardown goes on. Beside kubelet, pods may be starting that it has not seen.
            Message::PodWatchFailed(error) if self.complete && !self.manager => {
                self.complete = false;
                self.updates.send(Update::Incomplete(error.to_string())).await?;
            }
            Message::PodWatchFailed(_) => {}
            Message::LookupDone(pod, volume, objects) => {
                self.lookup_done(&pod, &volume, *objects).await?
            }
            Message::DriversChanged => self.resolve_again(|_, _, _| true).await?,
            Message::VolumeGrew { binding, volume, claim } => {
                self.set_sizes(&binding.0, Some((binding.1.as_str(), volume)), claim).await?;
            }
            Message::Resized(claim, bytes) => self.set_sizes(&claim, None, bytes).await?,
        }
        Ok(())
    }

    async fn put(&mut self, pod: Arc<PodRequest>) -> SendResult {
        let uid = pod.info.uid.clone();
        let blank = || Entry { request: pod.clone(), volumes: BTreeMap::new(), sent: None };
        let entry = self.pods.entry(uid.clone()).or_insert_with(blank);
        // Anyone who may create a pod can annotate it as the mirror of another.
        match (entry.request.life == Life::Static, pod.life == Life::Static) {
            (false, true) => return Ok(()),
            (true, false) => entry.volumes.clear(),
            _ if entry.request.object_uid != pod.object_uid => entry.volumes.clear(),
            _ => {}
        }
        self.unlisted.remove(&uid);
        entry.request = pod.clone();
        if matches!(pod.life, Life::Terminating | Life::Finished) {
            // A lookup that began on a terminating pod ends by itself, after a few tries.
            if entry.sent.as_ref().is_some_and(|sent| sent.life != pod.life) {
                for volume in entry.volumes.values_mut() {
                    volume.lookup = None;
                }
            }
            for volume in entry.volumes.values_mut() {
                volume.check = None;
            }
        }
        let may_read = match pod.life {
            Life::Active | Life::Static => true,
            Life::Terminating => entry.sent.is_none(),
            Life::Finished => false,
        };
        for request in &pod.volumes {
            let begin = || Box::new(Progress::begin(&self.lookups, &pod, request, may_read));
            entry.volumes.entry(request.name.clone()).or_insert_with(begin);
        }
        entry.publish(&self.updates).await
    }

    async fn remove(&mut self, uid: PodUid) -> SendResult {
        self.pods.remove(&uid);
        // A sweep takes as long as there are checks, so it waits for many pods to go.
        self.removals += 1;
        if self.removals * 8 > self.checks.len() {
            self.checks.retain(|_, check| check.strong_count() > 0);
            self.removals = 0;
        }
        self.tokens.forget(&uid);
        self.updates.send(Update::PodGone(uid)).await
    }

    async fn lookup_done(
        &mut self,
        uid: &PodUid,
        name: &str,
        objects: Result<VolumeObjects, String>,
    ) -> SendResult {
        let Some(entry) = self.pods.get_mut(uid) else { return Ok(()) };
        let pod = &entry.request;
        let request = pod.volumes.iter().find(|volume| volume.name == name);
        let Some((request, progress)) = request.zip(entry.volumes.get_mut(name)) else {
            return Ok(());
        };
        match objects {
            _ if progress.is_resolved() => return Ok(()),
            Ok(objects) => {
                progress.objects = objects;
                progress.resolve(&self.lookups, pod, request);
                if progress.is_resolved() {
                    progress.lookup = None;
                }
            }
            Err(why) => {
                (progress.objects, progress.resolution) =
                    (VolumeObjects::default(), Resolution::Unknown(why));
            }
        }
        if let Some((binding, shown)) = progress.expandable(pod, request).filter(|_| self.manager) {
            let shared = self.checks.entry(binding.clone()).or_default();
            let check = shared.upgrade().unwrap_or_else(|| {
                let (lookups, period) = (self.lookups.clone(), self.expansion_period);
                Arc::new(Task::spawn(expansion::check(lookups, period, binding, shown)))
            });
            *shared = Arc::downgrade(&check);
            progress.check = Some(check);
        }
        if pod.volumes.len() <= FEW_VOLUMES {
            return entry.publish(&self.updates).await;
        }
        let pause = GATHER.saturating_mul(pod.volumes.len().try_into().unwrap_or(u32::MAX));
        self.gathering.entry(uid.clone()).or_insert(Instant::now() + pause);
        Ok(())
    }

    /// Notes what a claim shows, and what its volume does if that was read too.
    async fn set_sizes(
        &mut self,
        name: &ObjectRef,
        grown: Option<(&str, u64)>,
        shown: u64,
    ) -> SendResult {
        self.resolve_again(|pod, request, objects| {
            let (Read::Found(claim), Read::Found(volume)) =
                (&mut objects.claim, &mut objects.volume)
            else {
                return false;
            };
            let concerned = pod.info.name.namespace == name.namespace
                && request.claim() == Some(&name.name)
                && grown.is_none_or(|(volume, _)| claim.volume.as_deref() == Some(volume));
            if concerned {
                // Sizes only grow, so the order in which they are learnt does not matter.
                claim.capacity = claim.capacity.max(Some(shown));
                volume.capacity = volume.capacity.max(grown.map(|(_, size)| size));
            }
            concerned
        })
        .await
    }

    /// Resolves again, with no reads, each volume for which `update` returns true.
    async fn resolve_again(
        &mut self,
        update: impl Fn(&PodRequest, &VolumeRequest, &mut VolumeObjects) -> bool,
    ) -> SendResult {
        for entry in self.pods.values_mut() {
            let mut touched = false;
            for request in &entry.request.volumes {
                if let Some(progress) = entry.volumes.get_mut(&request.name)
                    && update(&entry.request, request, &mut progress.objects)
                {
                    progress.resolve(&self.lookups, &entry.request, request);
                    touched = true;
                }
            }
            if touched {
                entry.publish(&self.updates).await?;
            }
        }
        Ok(())
    }
}

impl Entry {
    async fn publish(&mut self, updates: &mpsc::Sender<Update>) -> SendResult {
        let pod = self.request.to_pod(|request| self.volumes[&request.name].resolution.clone());
        if self.sent.as_ref() == Some(&pod) {
            return Ok(());
        }
        self.sent = Some(pod.clone());
        updates.send(Update::Pod(pod)).await
    }
}
