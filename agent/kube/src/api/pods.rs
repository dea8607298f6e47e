//! The watch on this node's pods, which cuts each down before the populator sees it.

use k8s_openapi::api::core::v1 as k8s;
use kube::runtime::watcher::Event;
use tokio::sync::mpsc;

use super::{
    client::Client,
    message::Message,
    watch::{Change, Handler, follow},
};
use crate::{Options, problems::Problems, request::PodRequest};

/// Sends the populator the pods of `node`, for ever.
pub(super) fn follow_pods(
    client: Client,
    options: &Options,
    problems: Problems,
    messages: mpsc::Sender<Message>,
) -> impl Future<Output = ()> + use<> {
    let fields = format!("spec.nodeName={}", options.node);
    follow(client, Some(fields), options.watch_silence, PodHandler { problems, messages })
}

struct PodHandler {
    problems: Problems,
    messages: mpsc::Sender<Message>,
}

impl Handler<k8s::Pod> for PodHandler {
    async fn handle(&mut self, change: Change<k8s::Pod>) {
        let event = match change {
            Change::Event(Event::Init) => Ok(Message::PodListStarted),
            Change::Event(Event::InitApply(pod) | Event::Apply(pod)) => {
                PodRequest::new(pod).map(Message::PodApplied)
            }
            Change::Event(Event::Delete(pod)) => PodRequest::new(pod).map(Message::PodDeleted),
            Change::Event(Event::InitDone) => Ok(Message::PodListDone),
            Change::Connected => return self.problems.clear("pods"),
            Change::Failed(error) => {
                self.problems.raise("pods", &error);
                Ok(Message::PodWatchFailed(error))
            }
        };
        match event {
            Ok(event) => drop(self.messages.send(event).await),
            Err(error) => tracing::debug!("skipping a pod that can have no directory: {error}"),
        }
    }
}
