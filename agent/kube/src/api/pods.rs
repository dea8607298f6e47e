//! The watch on this node's pods, which cuts each down before the populator sees it.

use k8s_openapi::api::core::v1 as k8s;
use tokio::sync::mpsc;

use super::{
    client::Client,
    path::Path,
    populator::News,
    watch::{Change, Follower, follow},
};
use crate::{Options, problems::Problems, request::PodRequest};

/// Sends the populator the pods of `node`, for ever.
pub(super) fn follow_pods(
    client: Client,
    options: &Options,
    problems: Problems,
    news: mpsc::Sender<News>,
) -> impl Future<Output = ()> + use<> {
    let path = Path::collection::<k8s::Pod>(None);
    let path = path.with("fieldSelector", format_args!("spec.nodeName={}", options.node));
    follow(client, path, options.watch_silence, PodFollower { problems, news })
}

struct PodFollower {
    problems: Problems,
    news: mpsc::Sender<News>,
}

impl Follower<k8s::Pod> for PodFollower {
    async fn take(&mut self, change: Change<k8s::Pod>) {
        let change = match change {
            Change::Listing => Ok(Change::Listing),
            Change::Put(pod) => PodRequest::new(pod).map(Change::Put),
            Change::Deleted(pod) => PodRequest::new(pod).map(Change::Deleted),
            Change::Listed => Ok(Change::Listed),
            Change::Live => return self.problems.clear("pods"),
            Change::Failed(error) => {
                self.problems.raise("pods", &error);
                Ok(Change::Failed(error))
            }
        };
        match change {
            Ok(change) => drop(self.news.send(News::Pods(change)).await),
            Err(error) => tracing::debug!("skipping a pod that can have no directory: {error}"),
        }
    }
}
