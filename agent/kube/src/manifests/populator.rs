//! Scans the folder whenever it changes, and tells the core the difference.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use mountwarden_core::{ObjectRef, Pod, PodUid, PodVolume, Resolution, Update};
use tokio::{
    io::unix::AsyncFd,
    sync::{mpsc, watch},
    task::spawn_blocking,
};

use super::{
    binder,
    catalog::{Catalog, merge},
    debounce::{DELAY, Debounce},
    folder::{Folder, View},
    parse::{Key, Object},
};
use crate::{
    Options,
    claims::{Bindings, Claims},
    problems::Problems,
    request::PodRequest,
    resolve::Resolver,
};

/// How long the events of one save, or of one copy of many files, get to gather.
const BATCH: Duration = Duration::from_millis(10);

pub(super) struct Populator {
    node: String,
    resolver: Resolver,
    problems: Problems,
    updates: mpsc::Sender<Update>,
    catalog: watch::Sender<Arc<Catalog>>,
    pub(super) claims: watch::Sender<Arc<Claims>>,
    bindings: watch::Receiver<Arc<Bindings>>,
    /// What makes the names of provisioned volumes this agent's own.
    seed: String,
    objects: Debounce<Key, Arc<Object>>,
    pods: Debounce<PodUid, Resolved>,
    sent: BTreeMap<PodUid, Pod>,
    sizes: BTreeMap<ObjectRef, u64>,
    list: List,
}

struct Resolved {
    request: Arc<PodRequest>,
    pod: Pod,
}

/// What the core has been told of the list of pods.
#[derive(PartialEq)]
enum List {
    Incomplete(String),
    /// No file is bad. But a pod that is on disk and was never sent could be in a file that
    /// is being saved, so it gets the same delay as the others.
    CompleteAt(Instant),
    Complete,
}

impl Populator {
    pub(super) fn new(
        options: &Options,
        problems: &Problems,
        updates: &mpsc::Sender<Update>,
        catalog: watch::Sender<Arc<Catalog>>,
        bindings: watch::Receiver<Arc<Bindings>>,
    ) -> Self {
        Self {
            node: options.node.clone(),
            resolver: Resolver { selinux: options.selinux },
            problems: problems.clone(),
            updates: updates.clone(),
            catalog,
            claims: watch::Sender::default(),
            bindings,
            seed: format!("{} {}", options.node, options.root_dir.display()),
            objects: Debounce::default(),
            pods: Debounce::default(),
            sent: BTreeMap::new(),
            sizes: BTreeMap::new(),
            list: List::CompleteAt(Instant::now() + DELAY),
        }
    }

    /// Ends only when nobody reads the updates, or the runtime shuts down.
    pub(super) async fn run(
        mut self,
        mut folder: Folder,
        signal: AsyncFd<OwnedFd>,
        mut sizes: mpsc::UnboundedReceiver<(ObjectRef, u64)>,
    ) -> Option<()> {
        let quiet;
        (folder, quiet) = scan(folder).await?;
        self.list = List::CompleteAt(Instant::now() + DELAY.saturating_sub(quiet));
        let node = Update::Node { in_use: BTreeSet::new(), attached: BTreeSet::new() };
        self.updates.send(node).await.ok()?;
        loop {
            for update in self.sync(folder.view(), Instant::now()) {
                self.updates.send(update).await.ok()?;
            }
            let deadline = self.deadline().into_iter().chain(folder.deadline()).min();
            tokio::select! {
                () = changed(&mut folder, &signal) => {}
                () = sleep_until(deadline) => {}
                Ok(()) = self.bindings.changed() => {}
                Some((claim, bytes)) = sizes.recv() => {
                    self.sizes.entry(claim).and_modify(|size| *size = bytes.max(*size));
                }
            }
            tokio::time::sleep(BATCH).await;
            if folder.drain_events() {
                (folder, _) = scan(folder).await?;
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let complete = if let List::CompleteAt(due) = self.list { Some(due) } else { None };
        [complete, self.objects.deadline(), self.pods.deadline()].into_iter().flatten().min()
    }

    fn sync(&mut self, mut view: View<'_>, now: Instant) -> Vec<Update> {
        let before = self.catalog.borrow().clone();
        let present = merge(&mut view, &self.node, &before.objects);
        self.problems.replace(&view.problems);
        // A missing object may be in a file that can't be read, so no removal falls due.
        let clock = view.incomplete.is_none().then_some(now);

        self.objects.follow(present.clone(), clock, |_, _| false);
        let bindings = self.bindings.borrow_and_update().clone();
        let catalog =
            Arc::new(Catalog::new(self.objects.current.clone(), bindings, &view, &self.node));
        self.catalog.send_replace(catalog.clone());
        self.sizes.retain(|claim, _| catalog.objects.contains_key(&Key::Claim(claim.clone())));
        let requests = present.values().filter_map(|object| match &**object {
            Object::Pod { request, .. } => Some(request),
            _ => None,
        });
        let pods =
            requests.map(|pod| (pod.info.uid.clone(), self.resolve(&catalog, pod))).collect();
        self.pods.follow(pods, clock, |old, new| loses_a_volume(&old.pod, &new.pod));

        let mut updates = self.differences();
        let dependency_changed =
            !before.secrets_and_attachments().eq(catalog.secrets_and_attachments());
        if dependency_changed {
            updates.push(Update::DependencyChanged);
        }
        match (view.incomplete, &self.list) {
            (Some(why), List::Incomplete(said)) if why == *said => {}
            (Some(why), _) => {
                self.list = List::Incomplete(why.clone());
                updates.insert(0, Update::Incomplete(why));
            }
            (None, List::Incomplete(_)) => self.list = List::CompleteAt(now + DELAY),
            (None, List::CompleteAt(due)) if *due <= now => {
                self.list = List::Complete;
                updates.push(Update::Complete);
            }
            (None, _) => {}
        }
        // These come first, so that no volume is deleted for a claim that a pod is about to use.
        let held = self.pods.current.values().flat_map(|Resolved { pod, .. }| {
            pod.volumes.iter().filter(|it| it.spec().is_some()).filter_map(|it| pod.claim_of(it))
        });
        let claims =
            binder::claims(&catalog, &held.collect(), self.list == List::Complete, &self.seed);
        if dependency_changed || **self.claims.borrow() != claims {
            self.claims.send_replace(Arc::new(claims));
        }
        updates
    }

    /// A volume that the pod asks for as before stays resolved, whatever becomes of its claim.
    fn resolve(&mut self, catalog: &Catalog, request: &Arc<PodRequest>) -> Resolved {
        let earlier = self.pods.current.get(&request.info.uid);
        let pod = request.to_pod(|volume| {
            let new = catalog.resolve(self.resolver, (request, volume), &mut self.sizes);
            let old = earlier.and_then(|old| {
                let mut volumes = old.request.volumes.iter().zip(&old.pod.volumes);
                volumes
                    .find(|(asked, _)| asked.name == volume.name && asked.backing == volume.backing)
            });
            match (old.map(|(_, old)| &old.resolution), new) {
                (Some(old @ Resolution::Csi(_)), Resolution::Blocked(_)) => old.clone(),
                (_, new) => new,
            }
        });
        Resolved { request: request.clone(), pod }
    }

    fn differences(&mut self) -> Vec<Update> {
        let mut updates = Vec::new();
        for (uid, Resolved { pod, .. }) in &self.pods.current {
            if self.sent.get(uid) != Some(pod) {
                self.sent.insert(uid.clone(), pod.clone());
                updates.push(Update::Pod(pod.clone()));
            }
        }
        let gone = self.sent.extract_if(.., |uid, _| !self.pods.current.contains_key(uid));
        updates.extend(gone.map(|(uid, _)| Update::PodGone(uid)));
        updates
    }
}

/// A volume that is not resolved may be mounted all the same, from before a restart.
fn loses_a_volume(old: &Pod, new: &Pod) -> bool {
    let same = |old: &PodVolume, new: &PodVolume| match (&old.resolution, &new.resolution) {
        (Resolution::Csi(a), Resolution::Csi(b)) => {
            (&a.id, &a.dir, a.mode) == (&b.id, &b.dir, b.mode)
        }
        (Resolution::Csi(_), _) => false,
        _ => old.name == new.name,
    };
    !old.volumes.iter().all(|old| new.volumes.iter().any(|new| same(old, new)))
}

/// Also says how long the folder's entries have been as they are.
async fn scan(mut folder: Folder) -> Option<(Folder, Duration)> {
    let work = spawn_blocking(|| {
        folder.scan();
        let quiet = folder.unmodified_for().unwrap_or_default();
        (folder, quiet)
    });
    work.await.ok()
}

/// Waits for an event that matters.
async fn changed(folder: &mut Folder, signal: &AsyncFd<OwnedFd>) {
    while let Ok(mut ready) = signal.readable().await {
        ready.clear_ready();
        if folder.drain_events() {
            return;
        }
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
