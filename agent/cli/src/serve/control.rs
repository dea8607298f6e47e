//! Status, mounts and waits, on the control socket.

use std::time::Duration;

use mountwarden_core::ObjectRef;
use mountwarden_proto::control::{
    GetStatusRequest, ListMountsRequest, MountList, Status, WaitRequest, WaitResponse,
    control_server::{Control, ControlServer},
    wait_request::Condition,
};
use tonic::{Request, Response, service::Routes};

use super::{Asker, drain, respond, views};
use crate::agent::Agent;

pub(super) fn add(routes: Routes, asker: Asker) -> Routes {
    routes.add_service(ControlServer::new(asker))
}

#[tonic::async_trait]
impl Control for Asker {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> tonic::Result<Response<Status>> {
        respond(self.ask(views::status).await)
    }

    async fn list_mounts(
        &self,
        _: Request<ListMountsRequest>,
    ) -> tonic::Result<Response<MountList>> {
        respond(self.ask(views::mounts).await)
    }

    async fn wait(&self, request: Request<WaitRequest>) -> tonic::Result<Response<WaitResponse>> {
        let request = request.into_inner();
        let check = match request.condition() {
            Condition::Ready => mountwarden_core::Reconciler::pod_ready,
            Condition::Released => mountwarden_core::Reconciler::pod_released,
            Condition::Unspecified => return Err(tonic::Status::invalid_argument("no condition")),
        };
        let pod = ObjectRef { namespace: request.namespace, name: request.name };
        let asked = std::time::Instant::now();
        let check = move |agent: &Agent| match request.node {
            true => drain::released(agent, asked),
            false => check(&agent.scene.reconciler, &pod),
        };
        let holds = check.clone();
        // Just after boot a pod can be ready a moment before the first list has a verdict. Waiting
        // for that too means that a status taken next agrees.
        let met = self.act_until(move |agent| {
            if request.node {
                agent.audit.watch_node(&agent.scene, asked);
            }
            let listed = agent.scene.reconciler.is_ready() || !agent.problems().is_empty();
            holds(agent).ok().filter(|()| listed)
        });
        let unmet =
            match tokio::time::timeout(Duration::from_millis(request.timeout_millis), met).await {
                Ok(met) => met.map(|()| None),
                Err(_) => {
                    self.ask(move |agent| check(agent).err().map(|why| explain(agent, why))).await
                }
            };
        respond(unmet.map(|unmet| WaitResponse { unmet }))
    }
}

/// A pod that the agent has not seen may be in a manifest that it can't read.
fn explain(agent: &Agent, why: String) -> String {
    match agent.scene.source.problems().first() {
        Some(problem) if !why.contains(problem) => format!("{why}; also, {problem}"),
        _ => why,
    }
}
