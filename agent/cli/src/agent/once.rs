//! One look at the node, by an observer that serves nobody and writes nothing.

use std::time::Duration;

use anyhow::Result;
use mountwarden_core::{Config, Mode};
use mountwarden_disk::{Access, Disk};
use mountwarden_kube::{Options, Origin, Source};

use super::{
    Agent, Guard, Kernel,
    boot::{Parts, assemble, named_origin, node_name},
};
use crate::{args::NodeArgs, serve::Asker};

/// Returns an agent that has seen all that there is to see.
pub(crate) async fn look(args: &NodeArgs) -> Result<Agent> {
    let node = node_name(args)?;
    let config = Config {
        node: Some(node.clone()),
        grace: Duration::ZERO,
        no_mount_drivers: args.no_mount_driver.iter().cloned().collect(),
        ..Config::new(Mode::Observe)
    };
    let origin = named_origin(args).unwrap_or(Origin::Nothing);
    let listless = origin == Origin::Nothing;
    let source = Source::start(Options::new(origin, &node)).await?;
    let guard = Guard::start(&source.0, &node, false, 0).await?;
    let kernel = Kernel::open(&args.kernel)?;
    let disk = Disk::open(&args.root_dir, &args.state_dir, &node, Access::ReadOnly)?;
    let (_, questions) = Asker::new();
    let parts = Parts { args, run: None, node, config, source, guard, kernel, disk, questions };
    let (_registry, mut agent, mut inbox) = assemble(parts).await?;
    while !listless && !agent.scene.reconciler.is_ready() {
        agent.decide(&mut inbox);
        agent.listen(&mut inbox).await?;
    }
    agent.round()?;
    loop {
        agent.decide(&mut inbox);
        if agent.executor.is_idle() && agent.audit.is_settled() && agent.health.is_settled() {
            return Ok(agent);
        }
        agent.listen(&mut inbox).await?;
    }
}
