//! Audits the node once, as an observer that serves nobody and writes nothing.

use std::time::Duration;

use mountwarden_core::Reconciler;
use mountwarden_kube::{Options, Origin, Source};
use mountwarden_report::Snapshot;
use tokio::time::{Instant, timeout};

use crate::{agent::Wake, boot::Boot, config::Config, error::Error};

/// How long the pods and their claims may take to be read.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long the audits may take, beside the time that a probe may.
const SETTLING: Duration = Duration::from_secs(10);
/// How often the source's problems are read meanwhile, since they come with no event.
const POLL: Duration = Duration::from_millis(50);

/// Returns the state once every audit and probe has ended, or has had its time. `config` must be an
/// observer's.
pub async fn check(config: Config) -> Result<Snapshot, Error> {
    if !config.root_dir.is_dir() {
        return Err(Error::NoRoot(config.root_dir));
    }
    if let Some(why) = mountwarden_disk::why_no_root(&config.root_dir) {
        return Err(Error::NotARoot(why));
    }
    // A debugging pod's service account may read nothing, and the node is worth a look even so.
    let required = matches!(config.origin, Origin::Manifests(_) | Origin::Kubeconfig(_));
    let has_source = config.origin != Origin::Nothing;
    let source = match Source::start(config.source_options()).await {
        Err(_) if !required => Source::start(Options::new(Origin::Nothing, &config.node)).await?,
        started => started?,
    };
    // One look needs no events, and loading the eBPF programs would change the kernel.
    let mounts = mountwarden_mounts::Options {
        source: mountwarden_mounts::Source::Mountinfo,
        ..Default::default()
    };
    let settling = SETTLING + config.probe_timeout;
    let mut agent = Boot::begin(config, source, mounts).await?.finish(None).await?;
    let give_up = Instant::now() + PATIENCE;
    while has_source
        && !has_pods(&agent.state.reconciler)
        && agent.state.source.problems().is_empty()
        && Instant::now() < give_up
    {
        agent.decide();
        let deadline = agent.deadline();
        if let Ok(wake) = timeout(POLL, agent.wait(deadline)).await {
            agent.handle(wake?)?;
        }
    }
    if required && !agent.state.reconciler.is_ready() {
        let problem = agent.snapshot().problems().into_iter().next();
        return Err(Error::NoPods(problem.unwrap_or("there was no answer in time".into())));
    }
    agent.decide();
    agent.subscribers.monitor.scan_namespaces(Instant::now());
    let (mut wake, mut give_up) = (Wake::Round, None);
    loop {
        agent.handle(wake)?;
        agent.decide();
        if agent.executor.is_idle() && agent.subscribers.monitor.is_settled() {
            return Ok(agent.snapshot());
        }
        // The first reading of the root takes as long as the root is large, and is not counted.
        if agent.executor.is_idle() {
            give_up.get_or_insert(Instant::now() + settling);
        }
        if give_up.is_some_and(|at| at <= Instant::now()) {
            let mut snapshot = agent.snapshot();
            snapshot.monitor_blind_spots.push(format!(
                "the audit had not settled after {settling:?}, because mounts kept changing or \
                 probes were slow: the findings may be incomplete"
            ));
            return Ok(snapshot);
        }
        let deadline = agent.deadline().into_iter().chain(give_up).min();
        wake = agent.wait(deadline).await?;
    }
}

fn has_pods(reconciler: &Reconciler) -> bool {
    let needy = reconciler.listed_pods().filter(|pod| pod.needs_volumes());
    reconciler.is_ready() && !needy.flat_map(|pod| &pod.volumes).any(|volume| volume.is_unread())
}
