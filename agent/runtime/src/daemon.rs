//! The main loop.

use std::{convert::Infallible, sync::Arc};

use mountwarden_core::Mode;
use mountwarden_kube::Source;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    runtime, select,
    sync::{mpsc, watch},
};

use crate::{
    agent::Wake,
    boot::Boot,
    config::{Config, DaemonConfig},
    error::Error,
    handle::{Handle, Published},
    heap,
    responder::Responder,
};

/// How many requests may wait for the main loop before their senders do.
const BACKLOG: usize = 64;

/// An agent that is ready to run, and has not touched the root yet.
pub struct Daemon {
    boot: Boot,
    config: DaemonConfig,
    responder: Responder,
    snapshots: watch::Sender<Published>,
}

impl Daemon {
    /// Starts the source of pods and the mount watcher. The handle answers once the daemon runs.
    pub async fn prepare(node: Config, config: DaemonConfig) -> Result<(Self, Handle), Error> {
        raise_descriptor_limit();
        let manages = node.reconciler.mode == Mode::Manage;
        let mut options = node.source_options();
        options.write_status = manages;
        options.state_dir = manages.then(|| node.state_dir.clone());
        options.expansion_period = config.resize_interval;
        let boot = Boot::begin(node, Source::start(options).await?, config.mounts.clone()).await?;
        let ((requests, inbox), (snapshots, published)) =
            (mpsc::channel(BACKLOG), watch::channel(Published::Nothing));
        let daemon = Self { boot, config, responder: Responder::new(inbox), snapshots };
        Ok((daemon, Handle { requests, published, runtime: runtime::Handle::current() }))
    }

    /// Runs until it is unsafe to go on. Dropping the future stops the agent, and leaves every
    /// mount in place.
    ///
    /// Run it on the thread that prepared it, so that no reader makes it copy its state.
    pub async fn run(self) -> Result<Infallible, Error> {
        let Self { boot, config, mut responder, snapshots } = self;
        let mut agent = boot.finish(Some(&config)).await?;
        heap::trim();
        loop {
            agent.decide();
            responder.answer(&mut agent);
            let deadline = agent.deadline();
            let snapshot = Arc::new(agent.snapshot());
            snapshots.send_replace(Published::Current(snapshot.clone()));
            let wake = select! {
                wake = agent.wait(deadline) => wake?,
                () = responder.wait() => Wake::Other,
            };
            snapshots.send_replace(Published::CatchingUp(snapshot, agent.state.clock.now()));
            let changes = agent.catch_up(&wake);
            // With the snapshot withdrawn, the state changes in place and is not copied. Nothing
            // awaits until the next is published, so no reader on this thread finds it missing.
            snapshots.send_replace(Published::Nothing);
            agent.apply(wake, &changes?);
        }
    }
}

/// Each CSI call in flight has a connection, and a service starts with room for only 1,024.
fn raise_descriptor_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    if let Err(error) = raised {
        tracing::warn!("can't raise the limit on open files: {error}");
    }
}
