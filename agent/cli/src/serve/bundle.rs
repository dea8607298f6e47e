//! The node's part of a bundle, on the control socket.

use std::fs;

use humantime::{format_rfc3339_millis, format_rfc3339_nanos};
use mountwarden_core::Time;
use mountwarden_proto::control::{
    GetSnapshotRequest, Snapshot,
    bundler_server::{Bundler, BundlerServer},
};
use mountwarden_replay::ReplayLog;
use tokio::sync::oneshot;
use tonic::{Request, Response, service::Routes};

use super::{Asker, respond, views};
use crate::agent::Agent;

pub(super) fn add(routes: Routes, asker: Asker) -> Routes {
    routes.add_service(BundlerServer::new(asker))
}

#[tonic::async_trait]
impl Bundler for Asker {
    async fn get_snapshot(
        &self,
        _: Request<GetSnapshotRequest>,
    ) -> tonic::Result<Response<Snapshot>> {
        let taken = self.act_until(|agent| Some((snapshot(agent), cut(agent)))).await;
        let (mut snapshot, tape) = respond(taken)?.into_inner();
        match tape.await.unwrap_or_else(|_| Err("the tape's recorder has stopped".into())) {
            Ok(tape) => (snapshot.checkpoint, snapshot.entries) = (tape.checkpoint, tape.entries),
            Err(why) => snapshot.no_tape = Some(why),
        }
        Ok(Response::new(snapshot))
    }
}

fn snapshot(agent: &Agent) -> Snapshot {
    let clock = &agent.scene.clock;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    Snapshot {
        node: agent.scene.node.clone(),
        release: env!("CARGO_PKG_VERSION").into(),
        kernel: kernel.trim().into(),
        started: format_rfc3339_nanos(clock.date(Time::default())).to_string(),
        taken: format_rfc3339_millis(clock.date(clock.now())).to_string(),
        status: Some(views::status(agent)),
        mounts: Some(views::mounts(agent)),
        ..Snapshot::default()
    }
}

fn cut(Agent { tape, scene, .. }: &mut Agent) -> oneshot::Receiver<Result<ReplayLog, String>> {
    let (sender, receiver) = oneshot::channel();
    match tape {
        Some(recorder) => recorder.snapshot(scene.clock.now(), &scene.reconciler, |tape| {
            let _ = sender.send(tape.map_err(|error| error.to_string()));
        }),
        None => _ = sender.send(Err("the agent keeps no tape (--tape-mib)".into())),
    }
    receiver
}
