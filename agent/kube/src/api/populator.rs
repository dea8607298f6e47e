//! Keeps the node's pods, starts the reads that they call for, and tells the core what changed.
//!
//! One task owns all of this state. The watches and lookups only send it [`News`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use mountwarden_core::{Life, ObjectRef, Pod, PodUid, Resolution, Update};
use tokio::sync::mpsc::{self, error::SendError};

use super::{
    expansion::{self, Binding},
    lookup::Lookups,
    progress::Progress,
    tokens::Tokens,
};
use crate::{
    ApiError, Options,
    request::{PodRequest, VolumeRequest},
    resolve::{Facts, Read},
    task::Task,
};

/// What the populator can be told.
pub(super) enum News {
    /// A list of pods begins. A pod that is not applied again before `PodListDone` is gone.
    PodListStarted,
    PodApplied(PodRequest),
    PodDeleted(PodRequest),
    PodListDone,
    /// Changes to pods are being missed. A new list will follow.
    PodWatchFailed(ApiError),
    /// An attempt to read the objects behind a pod's volume has ended.
    Looked(PodUid, String, Box<Result<Facts, String>>),
    /// A CSIDriver is new or has changed.
    Drivers,
    /// A volume is larger than its claim was known to show.
    Sizes {
        binding: Binding,
        volume: u64,
        claim: u64,
    },
    /// This node has expanded a claim's volume.
    Resized(ObjectRef, u64),
}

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
}

struct Entry {
    request: Arc<PodRequest>,
    /// Boxed, since a map takes room for eleven at a time.
    volumes: BTreeMap<String, Box<Progress>>,
    sent: Option<Pod>,
}

/// It fails only once nobody reads the updates.
type Sent = Result<(), SendError<Update>>;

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
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::Receiver<News>) -> Sent {
        while let Some(news) = inbox.recv().await {
            self.handle(news).await?;
        }
        Ok(())
    }

    async fn handle(&mut self, news: News) -> Sent {
        match news {
            News::PodListStarted => self.unlisted = self.pods.keys().cloned().collect(),
            News::PodApplied(pod) => self.put(Arc::new(pod)).await?,
            News::PodDeleted(pod) => {
                let known = self.pods.get(&pod.info.uid);
                if known.is_some_and(|known| known.request.object_uid == pod.object_uid) {
                    self.remove(pod.info.uid.clone()).await?;
                }
            }
            News::PodListDone => {
                for uid in std::mem::take(&mut self.unlisted) {
                    self.remove(uid).await?;
                }
                if !std::mem::replace(&mut self.complete, true) {
                    self.updates.send(Update::Complete).await?;
                }
            }
            // A manager set up every pod that is on disk, so for it a stale list is still whole,
            // and teardown goes on. Beside kubelet, pods may be starting that it has not heard of.
            News::PodWatchFailed(error) if self.complete && !self.manager => {
                self.complete = false;
                self.updates.send(Update::Incomplete(error.to_string())).await?;
            }
            News::PodWatchFailed(_) => {}
            News::Looked(pod, volume, facts) => self.looked(&pod, &volume, *facts).await?,
            News::Drivers => self.revise(|_, _, _| true).await?,
            News::Sizes { binding, volume, claim } => {
                self.set_sizes(&binding.0, Some((binding.1.as_str(), volume)), claim).await?;
            }
            News::Resized(claim, bytes) => self.set_sizes(&claim, None, bytes).await?,
        }
        Ok(())
    }

    async fn put(&mut self, pod: Arc<PodRequest>) -> Sent {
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
                entry.volumes.values_mut().for_each(|volume| volume.lookup = None);
            }
            entry.volumes.values_mut().for_each(|volume| volume.check = None);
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

    async fn remove(&mut self, uid: PodUid) -> Sent {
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

    async fn looked(&mut self, uid: &PodUid, name: &str, facts: Result<Facts, String>) -> Sent {
        let Some(entry) = self.pods.get_mut(uid) else { return Ok(()) };
        let pod = &entry.request;
        let request = pod.volumes.iter().find(|volume| volume.name == name);
        let Some((request, progress)) = request.zip(entry.volumes.get_mut(name)) else {
            return Ok(());
        };
        match facts {
            _ if progress.settled() => return Ok(()),
            Ok(facts) => {
                progress.facts = facts;
                progress.resolve(&self.lookups, pod, request);
                if progress.settled() {
                    progress.lookup = None;
                }
            }
            Err(why) => {
                (progress.facts, progress.resolution) =
                    (Facts::default(), Resolution::Unknown(why));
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
        entry.publish(&self.updates).await
    }

    /// Notes what a claim shows, and what its volume does if that was read too.
    async fn set_sizes(
        &mut self,
        name: &ObjectRef,
        grown: Option<(&str, u64)>,
        shown: u64,
    ) -> Sent {
        self.revise(|pod, request, facts| {
            let (Read::Found(claim), Read::Found(volume)) = (&mut facts.claim, &mut facts.volume)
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

    /// Resolves again, with no reads, each volume for which `amend` says so.
    async fn revise(
        &mut self,
        amend: impl Fn(&PodRequest, &VolumeRequest, &mut Facts) -> bool,
    ) -> Sent {
        for entry in self.pods.values_mut() {
            let mut touched = false;
            for request in &entry.request.volumes {
                if let Some(progress) = entry.volumes.get_mut(&request.name)
                    && amend(&entry.request, request, &mut progress.facts)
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
    async fn publish(&mut self, updates: &mpsc::Sender<Update>) -> Sent {
        let pod = self.request.to_pod(|request| self.volumes[&request.name].resolution.clone());
        if self.sent.as_ref() == Some(&pod) {
            return Ok(());
        }
        self.sent = Some(pod.clone());
        updates.send(Update::Pod(pod)).await
    }
}
