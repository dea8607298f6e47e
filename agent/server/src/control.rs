//! Status, mounts, waits, explanations and bundles, on the control socket.

use std::{fs, time::Duration};

use humantime::{format_rfc3339_millis, format_rfc3339_nanos};
use mountwarden_core::{ObjectRef, Time};
use mountwarden_pacing::on_own_thread;
use mountwarden_proto::control::{
    self, ExplainRequest, Explanation, GetSnapshotRequest, GetStatusRequest, ListMountsRequest,
    MountList, WaitRequest, WaitResponse, bundler_server::Bundler, control_server::Control,
    explainer_server::Explainer, wait_request,
};
use mountwarden_report::{Snapshot, explain, mount_list};
use mountwarden_runtime::Condition;
use tokio::select;
use tonic::{Request, Response, Result, Status};

use crate::service::{Service, unavailable};

#[tonic::async_trait]
impl Control for Service {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<control::Status>> {
        Ok(Response::new(select! {
            status = self.look(Snapshot::status) => status?,
            behind = self.0.long_catch_up() => behind.status(),
        }))
    }

    async fn list_mounts(&self, _: Request<ListMountsRequest>) -> Result<Response<MountList>> {
        let (_, table) = self.0.inspect().await.map_err(unavailable)?;
        Ok(Response::new(mount_list(&table)))
    }

    async fn wait(&self, request: Request<WaitRequest>) -> Result<Response<WaitResponse>> {
        let request = request.into_inner();
        let (wanted, timeout) =
            (request.condition(), Duration::from_millis(request.timeout_millis));
        let pod = ObjectRef { namespace: request.namespace, name: request.name };
        let name = pod.clone();
        let is_unknown = async || Ok::<_, Status>(!request.node && !self.knows_pod(&name).await?);
        let was_unknown = is_unknown().await?;
        let condition = match wanted {
            wait_request::Condition::Unspecified => {
                return Err(Status::invalid_argument("no condition"));
            }
            _ if request.node => Condition::NodeReleased,
            wait_request::Condition::Ready => Condition::PodReady(pod),
            wait_request::Condition::Released => Condition::PodReleased(pod),
        };
        let unmet = self.0.wait(condition, timeout).await.map_err(unavailable)?.err();
        Ok(Response::new(WaitResponse { unmet, unknown_pod: was_unknown && is_unknown().await? }))
    }
}

#[tonic::async_trait]
impl Explainer for Service {
    async fn explain(&self, request: Request<ExplainRequest>) -> Result<Response<Explanation>> {
        let ExplainRequest { subject, history: length } = request.into_inner();
        let asked = String::from_utf8_lossy(&subject);
        let unknown = format!(
            "this node has no pod, claim, volume or mount {asked:?}, and no history of one"
        );
        let trace = self.0.trace().await.map_err(unavailable)?;
        let (snapshot, table) = self.0.inspect().await.map_err(unavailable)?;
        let work = move || explain(&snapshot, &table, &trace, &subject, length as usize);
        let found = on_own_thread("explain", work).await?;
        found.map(Response::new).ok_or_else(|| Status::not_found(unknown))
    }
}

#[tonic::async_trait]
impl Bundler for Service {
    async fn get_snapshot(
        &self,
        _: Request<GetSnapshotRequest>,
    ) -> Result<Response<control::Snapshot>> {
        let ((snapshot, table), replay_log) = self.0.bundle().await.map_err(unavailable)?;
        let clock = snapshot.state.clock;
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let mut message = control::Snapshot {
            node: snapshot.state.node.clone(),
            release: env!("CARGO_PKG_VERSION").into(),
            kernel: kernel.trim().into(),
            started: format_rfc3339_nanos(clock.date(Time::default())).to_string(),
            taken: format_rfc3339_millis(clock.date(clock.now())).to_string(),
            status: Some(snapshot.status()),
            mounts: Some(mount_list(&table)),
            ..Default::default()
        };
        match replay_log {
            Ok(log) => (message.checkpoint, message.entries) = (log.checkpoint, log.entries),
            Err(why) => message.no_tape = Some(why),
        }
        Ok(Response::new(message))
    }
}
