//! The Node's condition for its volumes. It is written only when it changes, and by a patch that
//! leaves kubelet's conditions alone.

use std::time::Duration;

use k8s_openapi::{
    List,
    api::core::v1::{self as k8s, Node},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{
    backoff::Backoff,
    client::{Client, optional},
    path::Path,
};
use crate::{ApiError, Error, problems::Problems, task::Task};

const TYPE: &str = "VolumeProblem";
/// The least time between two writes, however findings flap.
const GAP: Duration = Duration::from_secs(2);
/// A condition that keeps changing is written less and less often, down to once in this time.
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// Keeps the Node's condition `VolumeProblem`, for as long as it lives.
pub struct NodeCondition {
    wanted: watch::Sender<Option<State>>,
    _task: Task,
}

#[derive(Clone, PartialEq, Eq)]
struct State {
    status: String,
    reason: Option<String>,
    message: Option<String>,
}

impl NodeCondition {
    pub(super) fn start(client: &Client, node: &str, problems: &Problems) -> Self {
        let (wanted, changes) = watch::channel(None);
        let node = Path::global::<Node>(node);
        let writer = Writer { client: client.clone(), node, problems: problems.clone() };
        Self { wanted, _task: Task::spawn(writer.run(changes)) }
    }

    /// Has the Node say this soon, unless it does already. It never blocks.
    pub fn set(&self, problem: bool, reason: &str, message: &str) {
        let status = if problem { "True" } else { "False" }.into();
        let new =
            Some(State { status, reason: Some(reason.into()), message: Some(message.into()) });
        self.wanted.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
    }
}

/// Takes the condition off every Node, and returns how many had it.
pub async fn remove_conditions(kubeconfig: Option<&std::path::Path>) -> Result<usize, Error> {
    let (client, first) =
        (Client::new(kubeconfig).await?, Path::collection::<Node>(None).with("limit", 100));
    let patch = json!({"status": {"conditions": [{"type": TYPE, "$patch": "delete"}]}});
    let (mut path, mut count) = (first.clone(), 0);
    loop {
        let page: List<Node> = client.get(&path).await?;
        for Node { metadata, status, .. } in page.items {
            if status.and_then(|it| it.conditions).into_iter().flatten().any(|it| it.type_ == TYPE)
            {
                let node = Path::global::<Node>(&metadata.name.unwrap_or_default());
                optional(client.patch_strategic(&node.subresource("status"), &patch).await)?;
                count += 1;
            }
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => path = first.clone().with("continue", token),
            None => return Ok(count),
        }
    }
}

struct Writer {
    client: Client,
    node: Path,
    problems: Problems,
}

impl Writer {
    async fn run(self, mut changes: watch::Receiver<Option<State>>) {
        let (mut backoff, mut gap) = (Backoff::default(), GAP);
        while changes.changed().await.is_ok() {
            let Some(wanted) = changes.borrow_and_update().clone() else { continue };
            if let Err(error) = self.write(wanted).await {
                self.problems.raise(TYPE, format_args!("the condition {TYPE} is stale: {error}"));
                backoff.wait(Some(&error)).await;
                changes.mark_changed();
                continue;
            }
            self.problems.clear(TYPE);
            backoff = Backoff::default();
            sleep(gap).await;
            let flaps = changes.has_changed().unwrap_or(false);
            gap = if flaps { LONGEST_GAP.min(2 * gap) } else { GAP };
        }
    }

    /// Reading first spares a restarted agent the write, and keeps the time of the transition.
    async fn write(&self, wanted: State) -> Result<(), ApiError> {
        let node: Node = self.client.get(&self.node).await?;
        let mut conditions = node.status.into_iter().flat_map(|status| status.conditions).flatten();
        let old = conditions.find(|condition| condition.type_ == TYPE).unwrap_or_default();
        let State { status, reason, message } = wanted;
        if (&old.status, &old.reason, &old.message) == (&status, &reason, &message) {
            return Ok(());
        }
        let now = Time(Timestamp::now());
        let since = old.last_transition_time.filter(|_| old.status == status);
        let new = k8s::NodeCondition {
            type_: TYPE.into(),
            status,
            reason,
            message,
            last_transition_time: since.or(Some(now.clone())),
            last_heartbeat_time: Some(now),
        };
        let (path, patch) = (self.node.clone(), json!({"status": {"conditions": [new]}}));
        self.client.patch_strategic(&path.subresource("status"), &patch).await.map(drop)
    }
}
