//! Repairs that a person asks for, on the control socket.

use mountwarden_core::{Input, Mode, ProposedRepair, RepairState};
use mountwarden_proto::control::{
    RepairReport, RunRepairRequest,
    repairs_server::{Repairs, RepairsServer},
};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, service::Routes};

use super::{Asker, findings, respond};
use crate::agent::Agent;

type Begun = (RepairReport, Option<oneshot::Receiver<RepairState>>);

pub(super) fn add(routes: Routes, asker: Asker) -> Routes {
    routes.add_service(RepairsServer::new(asker))
}

#[tonic::async_trait]
impl Repairs for Asker {
    async fn run(
        &self,
        request: Request<RunRepairRequest>,
    ) -> tonic::Result<Response<RepairReport>> {
        let request = request.into_inner();
        let begun = self.act_until(move |agent| Some(begin(agent, &request))).await;
        let (mut report, end) = respond(begun)?.into_inner()?;
        if let Some(end) = end {
            (report.result, report.message) = match respond(end.await.ok())?.into_inner() {
                RepairState::Failed(why) => {
                    ("failed".into(), format!("did not {}: {why}", report.message))
                }
                RepairState::Applied => (
                    "done".into(),
                    format!("{}; `status` will show whether that helps", report.message),
                ),
                RepairState::Started | RepairState::Done => ("done".into(), report.message),
            };
        }
        Ok(Response::new(report))
    }
}

fn begin(agent: &mut Agent, request: &RunRepairRequest) -> tonic::Result<Begun> {
    let (scene, wanted) = (&agent.scene, &request.finding);
    let now = scene.clock.now();
    let mut found = scene.reconciler.findings(now);
    found.retain(|finding| !wanted.is_empty() && findings::id(finding).starts_with(wanted));
    let finding = match &found[..] {
        [finding] => finding,
        [] => {
            return Err(Status::not_found(format!(
                "no finding has the id {wanted:?}; see `status`"
            )));
        }
        _ => {
            return Err(Status::invalid_argument(format!(
                "several findings' ids begin with {wanted:?}"
            )));
        }
    };
    let key = (finding.kind, finding.location.clone());
    let report = |repair: Option<&str>, result: &str, message| RepairReport {
        finding: findings::id(finding),
        repair: repair.map(Into::into),
        result: result.into(),
        message,
    };
    let allowed = finding
        .repair
        .as_ref()
        .is_some_and(|it| request.allow.iter().any(|name| name == it.remedy.name()));
    let Some(ProposedRepair { remedy, hold }) =
        scene.reconciler.propose_on_request(now, &key, allowed)
    else {
        let why = match scene.mode {
            Mode::Manage => "manage does by itself all that can be done".into(),
            _ => format!(
                "this {} has no repair: {}",
                key.0.name(),
                findings::view(agent, finding).advice
            ),
        };
        return Ok((report(None, "refused", why), None));
    };
    let (name, path) = (Some(remedy.name()), findings::place_path(scene, key.0, &key.1));
    let deed = format!("{} ({} at {})", remedy.deed(), key.0.name(), path.display());
    Ok(match hold {
        Some(hold) => (report(name, "refused", format!("won't {deed}: {hold}")), None),
        None if request.dry_run => (report(name, "planned", format!("would {deed}")), None),
        None => {
            agent.tell(Input::Repair(key.0, key.1.clone()));
            (report(name, "started", deed), Some(agent.repairs.await_end(key)))
        }
    })
}
