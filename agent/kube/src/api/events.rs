//! Events on pods, on claims and on the Node. A repeat is counted rather than sent, and a flood is dropped.
//!
//! kube's own recorder is not used, since it has no rate limit.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{Event, PersistentVolumeClaim},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use mountwarden_core::{ObjectRef, PodInfo, PodUid};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior},
};

use super::{
    client::{Client, optional},
    path::Path,
};
use crate::{ApiError, task::Task, text::one_line};

const QUEUE: usize = 1024;
const MESSAGE_CHARS: usize = 1000;
/// How soon a repeat may make up for a write that failed or was over the pod's limit.
const RETRY_GAP: Duration = Duration::from_secs(2);
/// The size of a pod's token bucket, which gains one write in each `POD_REFILL`.
const POD_BURST: u32 = 10;
const POD_REFILL: Duration = Duration::from_secs(30);
/// The pause after each write, which bounds the whole node's rate.
const WRITE_GAP: Duration = Duration::from_millis(100);
/// How many Events are remembered. Past that, the half that was written longest ago is forgotten.
const MAX_SERIES: usize = 8192;
/// For how long an Event that nobody repeats is tried again.
const KEPT: Duration = Duration::from_secs(15 * 60);

#[derive(Clone)]
pub(crate) struct Events(mpsc::Sender<Report>);

/// The object that an Event is put on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Involved {
    /// A pod, by its name and its UID.
    Pod(ObjectRef, PodUid),
    /// A PersistentVolumeClaim. If it can't be read, the Node stands in.
    Claim(ObjectRef),
    /// This Node.
    Node,
}

impl From<Option<&PodInfo>> for Involved {
    fn from(pod: Option<&PodInfo>) -> Self {
        pod.map_or(Self::Node, |pod| Self::Pod(pod.name.clone(), pod.uid.clone()))
    }
}

struct Report {
    involved: Involved,
    kind: &'static str,
    reason: String,
    message: String,
    /// Nobody will report it again, so it is tried again until then.
    kept_until: Option<Instant>,
    time: Time,
    /// The labels and annotations of its Event.
    metadata: Value,
}

/// The object, the reason, the message and the labels, which all occurrences of one Event share.
type SeriesKey = (Involved, [String; 3]);

impl Report {
    fn key(&self) -> SeriesKey {
        (
            self.involved.clone(),
            [self.reason.clone(), self.message.clone(), self.metadata["labels"].to_string()],
        )
    }

    /// A finding's last Event says whether it stands, so a repeat is not merely counted.
    fn is_of_a_finding(&self) -> bool {
        self.metadata.get("labels").is_some()
    }
}

impl Events {
    pub(super) fn start(client: &Client, node: &str, period: Duration) -> (Self, Task) {
        let (queue, reports) = mpsc::channel(QUEUE);
        let (client, node) = (client.clone(), node.to_owned());
        let recorder = Recorder {
            client,
            node,
            period,
            series: BTreeMap::new(),
            full_at: BTreeMap::new(),
            unsent: VecDeque::new(),
        };
        (Self(queue), Task::spawn(recorder.run(reports)))
    }

    /// A failure that lasts is reported again, so one that is dropped is not lost for good.
    pub(crate) fn record(&self, involved: Involved, warning: bool, reason: &str, message: &str) {
        self.send(involved, warning, reason, message, None);
    }

    pub(crate) fn record_once(
        &self,
        involved: Involved,
        warning: bool,
        reason: &str,
        message: &str,
        metadata: Value,
    ) {
        self.send(involved, warning, reason, message, Some(metadata));
    }

    fn send(
        &self,
        involved: Involved,
        warning: bool,
        reason: &str,
        message: &str,
        once: Option<Value>,
    ) {
        let (message, kind) =
            (one_line(message, MESSAGE_CHARS), if warning { "Warning" } else { "Normal" });
        let (kept_until, time) =
            (once.as_ref().map(|_| Instant::now() + KEPT), Time(Timestamp::now()));
        let (reason, metadata) = (reason.into(), once.unwrap_or_else(|| json!({})));
        let _ =
            self.0.try_send(Report { involved, kind, reason, message, kept_until, time, metadata });
    }
}

struct Recorder {
    client: Client,
    node: String,
    /// How often a repeated Event's count is brought up to date.
    period: Duration,
    series: BTreeMap<SeriesKey, Series>,
    /// For each object, when its token bucket will be full again.
    full_at: BTreeMap<Involved, Instant>,
    /// The reports that are to be tried again, oldest first.
    unsent: VecDeque<Report>,
}

/// All occurrences of one Event.
struct Series {
    /// The Event's name, once it exists.
    name: Option<String>,
    count: i32,
    due: Instant,
    /// The object's namespace takes no new Event, so the Node stands in.
    is_on_node: bool,
}

impl Recorder {
    async fn run(mut self, mut reports: mpsc::Receiver<Report>) {
        let mut retries = tokio::time::interval(RETRY_GAP);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                report = reports.recv() => match report {
                    Some(report) => _ = self.deliver(report, 1).await,
                    None => return,
                },
                _ = retries.tick(), if !self.unsent.is_empty() => {
                    // A server that refuses one write would refuse the rest, so a round ends there.
                    for _ in 0..self.unsent.len() {
                        let Some(report) = self.unsent.pop_front() else { break };
                        if self.deliver(report, 0).await.is_err() {
                            retries.reset_after(POD_REFILL / 3);
                            break;
                        }
                    }
                }
            }
        }
    }

    /// Counts `occurrences` more of an Event, and writes it if that is due.
    async fn deliver(&mut self, report: Report, occurrences: i32) -> Result<(), ApiError> {
        let key = report.key();
        let first = Series { name: None, count: 0, due: Instant::now(), is_on_node: false };
        let mut series = self.series.remove(&key).unwrap_or(first);
        series.count = series.count.saturating_add(occurrences).max(1);
        let (mut outcome, mut is_written) = (Ok(()), false);
        if series.due <= Instant::now() && self.take_token(&report.involved) {
            outcome = self.write(&report, &mut series).await;
            if !series.is_on_node && outcome.as_ref().is_err_and(is_namespace_going) {
                (series.is_on_node, series.name) = (true, None);
                outcome = self.write(&report, &mut series).await;
            }
            is_written = outcome.is_ok();
            let gap = if is_written && !report.is_of_a_finding() { self.period } else { RETRY_GAP };
            series.due = Instant::now() + gap;
            let error = outcome.as_ref().inspect_err(|error| tracing::debug!("{error}")).err();
            tokio::time::sleep(error.and_then(|error| error.retry_after).unwrap_or(WRITE_GAP))
                .await;
        }
        self.unsent.retain(|it| it.involved != report.involved || it.key() != key);
        let is_told = if report.is_of_a_finding() { is_written } else { series.name.is_some() };
        let is_owed = !is_told && report.kept_until > Some(Instant::now());
        if is_owed && self.unsent.len() < QUEUE {
            self.unsent.push_back(report);
        }
        self.series.insert(key, series);
        self.forget_the_oldest();
        outcome
    }

    fn take_token(&mut self, involved: &Involved) -> bool {
        let now = Instant::now();
        let full = self.full_at.get(involved).map_or(now, |full| now.max(*full)) + POD_REFILL;
        let allowed = full - now <= POD_REFILL * POD_BURST;
        if allowed {
            self.full_at.retain(|_, full| *full > now);
            self.full_at.insert(involved.clone(), full);
        }
        allowed
    }

    fn forget_the_oldest(&mut self) {
        if self.series.len() > MAX_SERIES {
            let mut dues: Vec<_> = self.series.values().map(|series| series.due).collect();
            let median = *dues.select_nth_unstable(MAX_SERIES / 2).1;
            self.series.retain(|_, series| series.due > median);
        }
    }

    /// The object's name, and the reference by which `kubectl describe` finds its Events.
    async fn reference(&self, involved: &Involved) -> (ObjectRef, Value) {
        let namespaced = |kind, object: &ObjectRef, uid: Value| {
            let ObjectRef { namespace, name } = object;
            let reference = json!({"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid});
            (object.clone(), reference)
        };
        match involved {
            Involved::Pod(name, uid) => return namespaced("Pod", name, json!(uid)),
            Involved::Claim(name) => {
                let path = Path::namespaced::<PersistentVolumeClaim>(name);
                if let Ok(mut claim) = self.client.get::<Value>(&path).await {
                    return namespaced(
                        "PersistentVolumeClaim",
                        name,
                        claim["metadata"]["uid"].take(),
                    );
                }
            }
            Involved::Node => {}
        }
        // kubectl finds a Node's Events by its name in place of its UID, as kubelet writes them.
        let node = json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node});
        (ObjectRef { namespace: "default".into(), name: self.node.clone() }, node)
    }

    async fn write(&self, report: &Report, series: &mut Series) -> Result<(), ApiError> {
        let involved = if series.is_on_node { &Involved::Node } else { &report.involved };
        let (now, (object, involved)) = (&report.time, self.reference(involved).await);
        if let Some(name) = series.name.clone() {
            let path = Path::namespaced::<Event>(&ObjectRef { name, ..object.clone() });
            let patch =
                json!({"count": series.count, "lastTimestamp": now, "metadata": report.metadata});
            // The server drops an Event after an hour.
            if optional(self.client.patch(&path, &patch).await)?.is_some() {
                return Ok(());
            }
        }
        let stem: String = object.name.chars().take(200).collect();
        let name =
            format!("{}.{:x}", stem.trim_end_matches(['-', '.']), Timestamp::now().as_nanosecond());
        let mut metadata = report.metadata.clone();
        metadata["name"] = name.clone().into();
        let subject = match &report.involved {
            Involved::Pod(pod, _) if series.is_on_node => format!("pod {pod}: "),
            Involved::Claim(claim) if series.is_on_node => format!("claim {claim}: "),
            _ => String::new(),
        };
        let event = json!({
            "metadata": metadata,
            "involvedObject": involved,
            "type": report.kind,
            "reason": report.reason,
            "message": subject + &report.message,
            "source": {"component": "mountwarden", "host": self.node},
            "reportingComponent": "mountwarden",
            "reportingInstance": self.node,
            "count": series.count,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        let events = Path::collection::<Event>(Some(&object.namespace));
        self.client.create::<Value>(&events, &event).await?;
        series.name = Some(name);
        Ok(())
    }
}

/// Whether an Event was refused because its namespace is being deleted, or is gone.
fn is_namespace_going(error: &ApiError) -> bool {
    error.code == Some(404) || error.code == Some(403) && error.why.contains("is being terminated")
}
