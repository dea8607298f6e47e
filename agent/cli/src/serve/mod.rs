//! The agent's two servers. They hold no state: each request is a question to the main loop.

mod bundle;
pub(crate) mod control;
mod drain;
pub(crate) mod explain;
pub(crate) mod findings;
pub(crate) mod http;
mod metrics;
mod repair;
mod socket;
mod trace;
pub(crate) mod views;

use tokio::sync::{mpsc, oneshot};

pub(crate) use self::socket::{Socket, await_predecessor, listen};
use crate::agent::Agent;

/// Runs in the main loop after each turn, until it returns true.
pub(crate) type Question = Box<dyn FnMut(&mut Agent) -> bool + Send>;

/// How many questions may wait for the main loop before askers do.
const BACKLOG: usize = 64;

#[derive(Clone)]
pub(crate) struct Asker(mpsc::Sender<Question>);

impl Asker {
    pub(crate) fn new() -> (Self, mpsc::Receiver<Question>) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        (Self(sender), receiver)
    }

    /// `None` if the agent is stopping.
    async fn ask<T: Send + 'static>(
        &self,
        look: impl Fn(&Agent) -> T + Send + 'static,
    ) -> Option<T> {
        self.ask_until(move |agent| Some(look(agent))).await
    }

    /// Waits for the first turn of the loop after which `look` finds something.
    async fn ask_until<T: Send + 'static>(
        &self,
        look: impl Fn(&Agent) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        self.act_until(move |agent| look(agent)).await
    }

    /// As [`Self::ask_until`], for what changes the agent.
    async fn act_until<T: Send + 'static>(
        &self,
        mut look: impl FnMut(&mut Agent) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = oneshot::channel();
        let mut sender = Some(sender);
        let question = move |agent: &mut Agent| {
            let Some(open) = sender.take().filter(|open| !open.is_closed()) else { return true };
            match look(agent) {
                Some(answer) => _ = open.send(answer),
                None => sender = Some(open),
            }
            sender.is_none()
        };
        self.0.send(Box::new(question)).await.ok()?;
        receiver.await.ok()
    }
}

fn respond<T>(answer: Option<T>) -> tonic::Result<tonic::Response<T>> {
    answer.map(tonic::Response::new).ok_or_else(|| tonic::Status::unavailable("it is stopping"))
}
