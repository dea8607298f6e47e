//! Repairs that a person asks for, on the control socket.

use mountwarden_core::{Mode, Remedy, RepairState};
use mountwarden_proto::control::{RepairReport, RunRepairRequest, repairs_server::Repairs};
use mountwarden_runtime::{RepairAnswer, RepairDecision, RepairRequest, Stopped};
use tonic::{Request, Response, Result, Status};

use crate::service::{Service, unavailable};

#[tonic::async_trait]
impl Repairs for Service {
    async fn run(&self, request: Request<RunRepairRequest>) -> Result<Response<RepairReport>> {
        let RunRepairRequest { finding: id, dry_run, allow } = request.into_inner();
        let is_allowed = |remedy: &Remedy| allow.iter().any(|name| name == remedy.name());
        let allow = Remedy::ALL.iter().copied().filter(is_allowed).collect();
        let answer = self.0.repair(RepairRequest { id: id.clone(), allow, dry_run }).await;
        let (finding, repair, (result, message)) = match answer.map_err(unavailable)? {
            RepairAnswer::NotFound => {
                return Err(Status::not_found(format!(
                    "no finding has the id {id:?}; see `status`"
                )));
            }
            RepairAnswer::Ambiguous => {
                let why = format!("several findings' ids begin with {id:?}");
                return Err(Status::invalid_argument(why));
            }
            RepairAnswer::NoRemedy(tracked) => {
                let kind = tracked.finding.kind;
                let why = match self.look(|it| it.state.mode).await? {
                    Mode::Manage => "manage does by itself all that can be done".into(),
                    _ => format!("this {} has no repair: {}", kind.name(), kind.advice()),
                };
                (tracked.id, None, ("refused", why))
            }
            RepairAnswer::Decided(tracked, remedy, decision) => {
                let (kind, path) = (tracked.finding.kind.name(), tracked.path.display());
                let deed = format!("{} ({kind} at {path})", remedy.deed());
                (tracked.id, Some(remedy.name().into()), outcome(decision, deed).await?)
            }
        };
        Ok(Response::new(RepairReport { finding, repair, result: result.into(), message }))
    }
}

/// Waits for a repair that has started, and returns the report's result and message.
async fn outcome(decision: RepairDecision, deed: String) -> Result<(&'static str, String)> {
    Ok(match decision {
        RepairDecision::Held(hold) => ("refused", format!("won't {deed}: {hold}")),
        RepairDecision::Planned => ("planned", format!("would {deed}")),
        RepairDecision::Started(end) => match end.await.map_err(|_| unavailable(Stopped))? {
            RepairState::Failed(why) => ("failed", format!("did not {deed}: {why}")),
            RepairState::Applied => {
                ("done", format!("{deed}; `status` will show whether that helps"))
            }
            RepairState::Started | RepairState::Done => ("done", deed),
        },
    })
}
