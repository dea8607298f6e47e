//! One look at the node, by an observer that serves nobody and writes nothing.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mountwarden_core::{Config, Mode};
use mountwarden_disk::{Access, Disk};
use mountwarden_kube::{Options, Origin, Source};
use tokio::time::{Instant, timeout};

use super::{
    Agent, Guard, Kernel,
    boot::{Parts, assemble, named_origin, node_name},
};
use crate::{args::NodeArgs, serve::Asker};

/// How long the pods and their claims may take to be read.
const PATIENCE: Duration = Duration::from_secs(20);

/// Returns an agent that has seen all that there is to see.
pub(crate) async fn look(args: &NodeArgs) -> Result<Agent> {
    let node = node_name(args)?;
    let config = Config {
        node: Some(node.clone()),
        grace: Duration::ZERO,
        no_mount_drivers: args.no_mount_driver.iter().cloned().collect(),
        ..Config::new(Mode::Observe)
    };
    ensure!(
        args.root_dir.is_dir(),
        "{:?} is no directory: name kubelet's with --root-dir",
        args.root_dir
    );
    let origin = named_origin(args).unwrap_or(Origin::Nothing);
    // A debugging pod's service account may read nothing, and the node is worth a look even so.
    let required = args.manifests.is_some() || args.kubeconfig.is_some();
    let listless = origin == Origin::Nothing;
    let source = match Source::start(Options::new(origin, &node)).await {
        Err(_) if !required => Source::start(Options::new(Origin::Nothing, &node)).await?,
        started => started?,
    };
    let guard = Guard::start(&source.0, &node, false, 0).await?;
    // One look needs no events, and loading the programs would change the kernel.
    let quiet = mountwarden_mounts::Source::Mountinfo;
    let kernel = Kernel::open(mountwarden_mounts::Options { source: quiet, ..Default::default() })?;
    let disk = Disk::open(&args.root_dir, &args.state_dir, &node, Access::ReadOnly)?;
    let (_, questions) = Asker::new();
    let parts = Parts { args, run: None, node, config, source, guard, kernel, disk, questions };
    let (_registry, mut agent, mut inbox) = assemble(parts).await?;
    let give_up = Instant::now() + PATIENCE;
    while !listless
        && !has_pods(&agent)
        && agent.scene.source.problems().is_empty()
        && Instant::now() < give_up
    {
        agent.decide(&mut inbox);
        // A source's problem comes with no news.
        timeout(Duration::from_millis(50), agent.listen(&mut inbox)).await.unwrap_or(Ok(()))?;
    }
    if required && !agent.scene.reconciler.is_ready() {
        let why =
            agent.problems().into_iter().next().unwrap_or("there was no answer in time".into());
        bail!("can't read the node's pods: {why}");
    }
    agent.decide(&mut inbox);
    agent.health.look();
    agent.round()?;
    loop {
        agent.decide(&mut inbox);
        if agent.executor.is_idle() && agent.audit.is_settled() && agent.health.is_settled() {
            return Ok(agent);
        }
        agent.listen(&mut inbox).await?;
    }
}

fn has_pods(agent: &Agent) -> bool {
    let reconciler = &agent.scene.reconciler;
    let needy = reconciler.listed_pods().filter(|pod| pod.needs_volumes());
    reconciler.is_ready() && !needy.flat_map(|pod| &pod.volumes).any(|volume| volume.is_unread())
}
