//! The provisioner's state, its tasks and their retries.

use std::{
    collections::BTreeMap,
    mem,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mountwarden_core::{DriverName, Failure, ObjectRef, Reconciler, VolumeId};
use mountwarden_csi::{Controller, Driver};
use mountwarden_kube::{Source, claims::Claims};
use mountwarden_pacing::{Backoff, sleep_until_some};
use mountwarden_trace::Escaped;
use tokio::{
    select,
    sync::{mpsc, watch},
    task::{JoinError, JoinSet},
    time::Instant,
};

use crate::{
    calls::{ControllerCall, Task, Tools},
    handle::{Handle, Report, Request},
    record::{Attachment, Record, Step},
    store::{Key, Records, Store},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(32);
/// How many tasks run at once.
const WORKERS: usize = 64;

/// The provisioner's settings.
pub struct Config {
    /// The sockets of the controllers that are apart from their drivers' node services.
    pub endpoints: Vec<PathBuf>,
    /// Whether a volume is deleted once its claim has gone, if its class says so.
    pub deletes: bool,
    /// The deadline of each call.
    pub deadline: Duration,
}

/// Binds claims, and keeps their volumes. It decides in the main loop, so that what it knows of the
/// node's mounts is never stale.
pub struct Provisioner {
    pub(crate) tools: Arc<Tools>,
    pub(crate) deletes: bool,
    pub(crate) claims: watch::Receiver<Arc<Claims>>,
    pub(crate) records: Records,
    pub(crate) failures: BTreeMap<Key, Retry>,
    /// The task of each key that has one, with its step if it is a claim's.
    pub(crate) running: BTreeMap<Key, Option<Step>>,
    drivers: BTreeMap<DriverName, Driver>,
    controllers: BTreeMap<DriverName, Controller>,
    tasks: JoinSet<Finished>,
    inbox: mpsc::UnboundedReceiver<Request>,
    /// The requests that have been received, and wait for their turn.
    open: Vec<Request>,
    calls: mpsc::UnboundedReceiver<ControllerCall>,
    report: watch::Sender<Arc<Report>>,
    /// Something has happened since the last report.
    is_changed: bool,
}

/// A task's last failure, and when to try again. With no time, that is at once.
pub(crate) struct Retry {
    pub(crate) failure: Failure,
    at: Option<Instant>,
    pauses: Backoff,
}

/// What a task has left.
pub(crate) enum Finished {
    Claim(ObjectRef, Option<Record>, Result<(), Failure>),
    Attachment(VolumeId, Option<Attachment>, Result<(), Failure>),
    Controller(DriverName, Option<Controller>),
}

impl Provisioner {
    /// `None` unless pods come from a folder. The caller must hold the root's lock.
    pub fn start(source: &Source, root: &Path, config: Config) -> Option<(Self, Handle)> {
        let (claims, store) = (source.claims()?, Store::new(root));
        let records = store.load();
        records.unreadable.iter().for_each(|problem| tracing::warn!("{}", Escaped(problem)));
        let ((requests, inbox), (sent, calls)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let Config { endpoints, deletes, deadline } = config;
        let provisioner = Self {
            tools: Arc::new(Tools {
                source: source.clone(),
                store,
                endpoints,
                deadline,
                calls: sent,
            }),
            deletes,
            claims,
            records,
            failures: BTreeMap::new(),
            running: BTreeMap::new(),
            drivers: BTreeMap::new(),
            controllers: BTreeMap::new(),
            tasks: JoinSet::new(),
            inbox,
            open: Vec::new(),
            calls,
            report: watch::Sender::default(),
            is_changed: true,
        };
        let report = provisioner.report.subscribe();
        Some((provisioner, Handle { requests, report }))
    }

    /// Uses this driver for later tasks, and tries those again that have failed.
    pub fn add_driver(&mut self, driver: Driver) {
        let name = driver.name().clone();
        self.drivers.insert(name.clone(), driver);
        let task = self.task(&name);
        self.tasks.spawn(async move {
            Finished::Controller(name, task.find_controller().await.ok().flatten())
        });
        self.skip_pauses();
    }

    /// Forgets a driver's socket on the node.
    pub fn remove_driver(&mut self, name: &DriverName) {
        self.drivers.remove(name);
    }

    /// Waits until a poll is due, or a call has ended. It is cancel safe. An error means that a
    /// task panicked.
    pub async fn wait(&mut self) -> Result<Option<ControllerCall>, JoinError> {
        let retry = self.failures.values().filter_map(|retry| retry.at).min();
        select! {
            Some(call) = self.calls.recv() => return Ok(Some(call)),
            Some(finished) = self.tasks.join_next() => self.conclude(finished?),
            Some(request) = self.inbox.recv() => self.open.push(request),
            Ok(()) = self.claims.changed() => self.skip_pauses(),
            () = sleep_until_some(retry) => {
                self.failures.values_mut().for_each(|it| _ = it.at.take_if(|at| Some(*at) <= retry));
            }
        }
        self.is_changed = true;
        Ok(None)
    }

    /// Starts what is due, and tells the source what each claim is bound to.
    pub fn poll(&mut self, node: &Reconciler) {
        for request in mem::take(&mut self.open) {
            match request {
                Request::Attach(it)
                    if self.running.contains_key(&Key::Attachment(it.spec.id.clone())) =>
                {
                    self.open.push(Request::Attach(it));
                }
                Request::Attach(request) => self.attach(request),
                Request::Delete(volume, reply) => self.delete_on_request(node, &volume, reply),
            }
        }
        let claims = self.claims.borrow().clone();
        self.detach_unused(node);
        self.poll_claims(node, &claims);
        if mem::take(&mut self.is_changed) {
            let (bindings, claims) = self.describe_claims(&claims);
            self.tools.source.bind(bindings);
            let held = |problem| {
                format!(
                    "{problem} (no claim is bound anew, and no volume is deleted, until it is \
                     mended or removed and the agent restarts)"
                )
            };
            let problems =
                self.records.unreadable.iter().map(held).chain(self.detach_problems()).collect();
            self.report.send_replace(Arc::new(Report {
                claims,
                controllers: self.controllers.clone(),
                problems,
            }));
        }
    }

    pub(crate) fn task(&self, name: &DriverName) -> Task {
        Task {
            tools: self.tools.clone(),
            name: name.clone(),
            driver: self.drivers.get(name).cloned(),
        }
    }

    /// Whether a task may start for this key.
    pub(crate) fn is_due(&self, key: &Key) -> bool {
        self.running.len() < WORKERS
            && !self.running.contains_key(key)
            && self.failures.get(key).is_none_or(|retry| retry.at.is_none())
    }

    pub(crate) fn spawn(
        &mut self,
        key: Key,
        step: Option<Step>,
        task: impl Future<Output = Finished> + Send + 'static,
    ) {
        self.running.insert(key, step);
        self.tasks.spawn(task);
        self.is_changed = true;
    }

    fn skip_pauses(&mut self) {
        self.failures.values_mut().for_each(|retry| retry.at = None);
    }

    fn conclude(&mut self, finished: Finished) {
        let (key, result) = match finished {
            Finished::Controller(name, found) => return set(&mut self.controllers, name, found),
            Finished::Claim(claim, record, result) => {
                set(&mut self.records.claims, claim.clone(), record);
                (Key::Claim(claim), result)
            }
            Finished::Attachment(volume, record, result) => {
                set(&mut self.records.attachments, volume.clone(), record);
                (Key::Attachment(volume), result)
            }
        };
        self.running.remove(&key);
        let earlier = self.failures.remove(&key);
        let Err(failure) = result else { return };
        if earlier.as_ref().is_none_or(|earlier| earlier.failure != failure) {
            match &key {
                Key::Claim(claim) => tracing::warn!("claim {claim}: {}", Escaped(&failure)),
                Key::Attachment(volume) => {
                    tracing::warn!("volume {}: {}", Escaped(volume), Escaped(&failure))
                }
            }
        }
        let mut pauses =
            earlier.map_or(Backoff::new(Duration::from_millis(500), LONGEST_PAUSE), |it| it.pauses);
        let at = Some(Instant::now() + pauses.next().unwrap_or(LONGEST_PAUSE));
        self.failures.insert(key, Retry { failure, at, pauses });
    }
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}
