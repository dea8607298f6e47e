//! Start-up: every refusal first, then the mount table, then the records.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use mountwarden_core::{Config, Input, Mode, Reconciler, Update};
use mountwarden_csi::Registry;
use mountwarden_disk::{Access, Cgroups, Disk};
use mountwarden_kube::{Origin, Source};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Semaphore, mpsc::Receiver};
use tracing::{info, warn};

use super::{
    Agent, Announcer, Audit, Clock, Executor, Guard, Health, Inbox, Kernel, Locator, Rounds, Scene,
    Tracer,
    repair_history::HistoryFile,
    repairs::{self, Repairs},
    steps::{DISK_WORKERS, Tools},
    verifier::Verifier,
};
use crate::{
    args::{self, NodeArgs, RunArgs},
    namespace,
    serve::{self, Asker, Question, Socket},
    text::Text,
};

/// How many unreadable entries are told one by one.
const UNREADABLE_SHOWN: usize = 20;

/// What runs beside the main loop for as long as this lives.
pub(super) struct Services {
    _socket: Socket,
    _registry: Registry,
}

/// What an agent is made from, once nothing is left to refuse.
pub(super) struct Parts<'a> {
    pub(super) args: &'a NodeArgs,
    /// `None` for `check`, which leaves nothing behind.
    pub(super) run: Option<&'a RunArgs>,
    pub(super) node: String,
    pub(super) config: Config,
    pub(super) source: (Source, Receiver<Update>),
    pub(super) guard: Guard,
    pub(super) kernel: Kernel,
    pub(super) disk: Disk,
    pub(super) questions: Receiver<Question>,
}

pub(super) async fn boot(run: &RunArgs) -> Result<(Services, Agent, Inbox)> {
    let (args, node) = (&run.node, node_name(&run.node)?);
    let config = config(run, &node)?;
    let manages = config.mode == Mode::Manage;
    allow_descriptors();
    serve::await_predecessor(&run.control.socket).await;
    let source = Source::start(source_options(run, &node, manages)).await?;
    let guard = Guard::start(&source.0, &node, manages, config.jitter.unwrap_or(0)).await?;
    let kernel = Kernel::open(args.kernel.options())?;
    let (asker, questions) = Asker::new();
    let socket = serve::listen(&run.control.socket, asker.clone())?;
    if let Some(address) = run.http_addr {
        serve::http::serve(address, asker).await?;
    }

    // This marks the root, so it comes after every other refusal.
    let access = if manages { Access::Manage { adopt: run.adopt } } else { Access::Repair };
    let disk = Disk::open(&args.root_dir, &args.state_dir, &node, access)?;
    if let Err(error) = mountwarden_state::tidy(&args.state_dir) {
        warn!("can't make the files in {:?} private: {error}", args.state_dir);
    }
    let run = Some(run);
    let parts = Parts { args, run, node, config, source, guard, kernel, disk, questions };
    let (registry, agent, inbox) = assemble(parts).await?;
    Ok((Services { _socket: socket, _registry: registry }, agent, inbox))
}

/// Each CSI call in flight has a connection, and a service starts with room for only 1,024.
fn allow_descriptors() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    raised.unwrap_or_else(|error| warn!("can't raise the limit on open files: {error}"));
}

pub(super) async fn assemble(parts: Parts<'_>) -> Result<(Registry, Agent, Inbox)> {
    let Parts { args, run, node, config, source, mut guard, kernel, disk, questions } = parts;
    let ((source, updates), disk) = (source, Arc::new(disk));
    let manages = config.mode == Mode::Manage;
    let options = mountwarden_csi::Options {
        registry_dir: disk.layout().registry(),
        endpoints: args.csi_endpoint.clone(),
        notify: manages,
        state_dir: manages.then(|| args.state_dir.clone()),
    };
    let (registry, drivers) = Registry::start(options, guard.admission())?;
    if manages {
        disk.tidy();
        guard.watch_root(disk.clone());
    }
    let cgroups = Cgroups::new(args.cgroup_root.clone());
    let open = || HistoryFile::open(&args.state_dir, disk.layout().resolved_root());
    let (history, inherited) = (run.is_some() && !manages).then(open).unzip();
    let tools = Tools {
        disk: disk.clone(),
        disk_workers: Semaphore::new(DISK_WORKERS),
        cgroups: cgroups.clone(),
        source: source.clone(),
        verifier: Verifier::new(source.clone(), &node),
        saved: history.as_ref().map(HistoryFile::saved),
        beside_kubelet: !manages,
        csi_timeout: run.map_or(Duration::ZERO, |run| run.csi_timeout),
        no_mount_drivers: config.no_mount_drivers.clone(),
    };
    let layout = disk.layout().clone();
    let mut locator = Locator::new(layout.clone());
    let (mode, grace, clock) = (config.mode, config.grace, Clock::start());
    let reconciler = Reconciler::new(config);
    let lasting = run.is_some();
    let mut scene = Scene {
        mode,
        node,
        lasting,
        grace,
        clock,
        reconciler,
        kernel,
        layout,
        disk,
        cgroups,
        source,
    };
    let probe_interval = run.map_or(Duration::ZERO, |run| run.probe_interval);
    let unreadable = reconstruct(&mut scene, &mut locator);
    let mut agent = Agent {
        executor: Executor::new(tools),
        announcer: run.map(|run| Announcer::start(run, &scene)).unwrap_or_default(),
        health: Health::start(args, &scene, !probe_interval.is_zero()),
        tracer: run.map(|run| Tracer::start(run, &scene)),
        tape: run.and_then(|run| super::tape::start(run, &scene)),
        audit: Audit::start(args, &scene),
        repairs: Repairs::default(),
        history,
        scene,
        locator,
        guard,
        unreadable,
    };

    // Meeting the drivers that are already there saves calling them missing.
    registry.settled().await;
    let rounds = Rounds::every(probe_interval);
    let mut inbox = Inbox { updates, drivers, questions, open: Vec::new(), rounds };
    while let Ok(event) = inbox.drivers.try_recv() {
        let news = agent.meet(event);
        agent.absorb(Some(news))?;
    }
    agent.absorb(inherited.flatten())?;
    Ok((registry, agent, inbox))
}

/// Fills the mounted and recorded stores, and returns what could not be read. It needs neither the
/// API server nor a driver.
fn reconstruct(scene: &mut Scene, locator: &mut Locator) -> Vec<String> {
    let root = scene.layout.root();
    if !root.exists() {
        warn!("{root:?} does not exist; check --root-dir");
    }
    let scan = scene.disk.scan();
    info!("found {} volume and pod directories in {root:?}", scan.volume_dirs.len());
    let found = scan.volume_dirs.into_iter().map(|(dir, found)| Input::Found(dir, found));
    for input in locator.survey(scene.kernel.watcher().table()).into_iter().chain(found) {
        scene.reconciler.handle(scene.clock.now(), input);
    }
    let shown = scan.problems.iter().take(UNREADABLE_SHOWN);
    let mut unreadable: Vec<_> = shown.map(ToString::to_string).collect();
    if let more @ 1.. = scan.problems.len() - unreadable.len() {
        unreadable.push(format!("{more} more entries of the root can't be read"));
    }
    unreadable.iter().for_each(|problem| warn!("{}", Text(problem)));
    unreadable
}

pub(crate) fn node_name(args: &NodeArgs) -> Result<String> {
    if let Some(name) = &args.node_name {
        return Ok(name.clone());
    }
    let host = nix::unistd::gethostname().context("can't read the host name; give --node-name")?;
    // kubelet names its Node in lower case.
    args::node_name(&host.to_string_lossy().trim().to_lowercase())
        .map_err(|rule| anyhow!("the host name is {host:?}, but {rule}; give --node-name"))
}

fn config(args: &RunArgs, node: &str) -> Result<Config> {
    let mode = match args.mode {
        args::Mode::Observe => Mode::Observe,
        args::Mode::Repair => Mode::Repair,
        args::Mode::Manage => Mode::Manage,
    };
    // To a manager, a folder speaks for the whole root, and adopting it is the user's word that a
    // list does.
    let whole_root = mode == Mode::Manage && (args.node.manifests.is_some() || args.adopt);
    Ok(Config {
        node: (!whole_root).then(|| node.into()),
        grace: args.grace,
        no_mount_drivers: args.node.no_mount_driver.iter().cloned().collect(),
        republish_every: args.republish_interval,
        measure_every: args.http_addr.map(|_| args.stats_interval),
        jitter: Some(RandomState::new().hash_one(node)),
        repairs: repairs::policy(args),
        ..Config::new(mode)
    })
}

/// The source of pods that the flags name, or else the cluster that this runs in.
pub(crate) fn named_origin(args: &NodeArgs) -> Option<Origin> {
    let manifests = args.manifests.clone().map(Origin::Manifests);
    let in_cluster = std::env::var_os("KUBERNETES_SERVICE_HOST")
        .map(|_| namespace::service_account().map_or(Origin::Infer, Origin::ServiceAccount));
    manifests.or_else(|| args.kubeconfig.clone().map(Origin::Kubeconfig)).or(in_cluster)
}

fn source_options(args: &RunArgs, node: &str, manages: bool) -> mountwarden_kube::Options {
    let origin = named_origin(&args.node).unwrap_or(Origin::Infer);
    let mut options = mountwarden_kube::Options::new(origin, node);
    options.write_status = manages;
    options.state_dir = manages.then(|| args.node.state_dir.clone());
    options.expansion_period = args.resize_interval;
    options
}
