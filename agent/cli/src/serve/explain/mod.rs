//! Explanations, on the control socket. The main loop gives the state; a thread that may block adds
//! the history, the containers and the holders.

mod outside;
mod state;
mod story;
mod subject;

use mountwarden_proto::control::{
    ExplainRequest, Explanation,
    explainer_server::{Explainer, ExplainerServer},
};
use tokio::task::spawn_blocking;
use tonic::{Request, Response, Status, service::Routes};

pub(crate) use self::story::who;
use self::{state::Draft, subject::Subject};
use super::{Asker, respond};

pub(super) fn add(routes: Routes, asker: Asker) -> Routes {
    routes.add_service(ExplainerServer::new(asker))
}

#[tonic::async_trait]
impl Explainer for Asker {
    async fn explain(
        &self,
        request: Request<ExplainRequest>,
    ) -> tonic::Result<Response<Explanation>> {
        let ExplainRequest { subject, history: length } = request.into_inner();
        let (history, asked) =
            (self.history().await?, String::from_utf8_lossy(&subject).into_owned());
        let draft = self.ask(move |agent| Draft::of(agent, Subject::find(agent, &subject))).await;
        let mut draft = respond(draft)?.into_inner();
        let finished = spawn_blocking(move || {
            story::tell(&mut draft, &history, length as usize);
            outside::look(&mut draft);
            let known = !draft.explanation.volumes.is_empty() || draft.subject.known;
            known.then(|| story::sum_up(draft))
        });
        let unknown = || {
            format!("this node has no pod, claim, volume or mount {asked:?}, and no history of one")
        };
        respond(finished.await.ok())?
            .into_inner()
            .map(Response::new)
            .ok_or_else(|| Status::not_found(unknown()))
    }
}
