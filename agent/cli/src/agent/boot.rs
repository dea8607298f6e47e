//! Start-up: every refusal first, then the mount table, then the records.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail};
use mountwarden_core::{Config, Input, Mode, Reconciler};
use mountwarden_csi::Registry;
use mountwarden_disk::{Access, Cgroups, Disk};
use mountwarden_kube::{Origin, Source};
use tokio::sync::Semaphore;
use tracing::{info, warn};

use super::{
    Agent, Clock, Executor, Guard, Inbox, Kernel, Locator,
    steps::{DISK_WORKERS, Tools},
};
use crate::{
    args::{self, RunArgs},
    serve::{self, Asker, control::Socket},
    text::Text,
};

/// How many unreadable entries are told one by one.
const UNREADABLE_SHOWN: usize = 20;

/// What runs beside the main loop for as long as this lives.
pub(super) struct Services {
    _socket: Socket,
    _registry: Registry,
}

pub(super) async fn boot(args: RunArgs) -> Result<(Services, Agent, Inbox)> {
    let node = node_name(&args)?;
    let config = config(&args, &node)?;
    let manages = config.mode == Mode::Manage;
    serve::control::await_predecessor(&args.control.socket).await;
    let (source, updates) = Source::start(source_options(&args, &node, manages)).await?;
    let mut guard = Guard::start(&source, &node, manages, config.jitter.unwrap_or(0)).await?;
    let kernel = Kernel::open(args.mount_events)?;
    let (asker, questions) = Asker::new();
    let socket = serve::control::serve(&args.control.socket, asker.clone())?;
    if let Some(address) = args.http_addr {
        serve::http::serve(address, asker).await?;
    }

    // This marks the root, so it comes after every other refusal.
    let access = if manages { Access::Manage { adopt: args.adopt } } else { Access::ReadOnly };
    let disk = Arc::new(Disk::open(&args.root_dir, &args.state_dir, &node, access)?);
    let options = mountwarden_csi::Options {
        registry_dir: disk.layout().registry(),
        endpoints: args.csi_endpoint,
        notify: manages,
        state_dir: manages.then_some(args.state_dir),
    };
    let (registry, drivers) = Registry::start(options, guard.admission())?;
    if manages {
        disk.tidy();
        guard.watch_root(disk.clone());
    }
    let tools = Tools {
        disk: disk.clone(),
        disk_workers: Semaphore::new(DISK_WORKERS),
        cgroups: Cgroups::new(args.cgroup_root),
        source: source.clone(),
        csi_timeout: args.csi_timeout,
        no_mount_drivers: config.no_mount_drivers.clone(),
    };
    let mut agent = Agent {
        mode: config.mode,
        clock: Clock::start(),
        reconciler: Reconciler::new(config),
        kernel,
        locator: Locator::new(disk.layout().clone()),
        executor: Executor::new(tools),
        source,
        guard,
        unreadable: Vec::new(),
    };
    agent.reconstruct(&disk);

    // Meeting the drivers that are already there saves calling them missing.
    registry.settled().await;
    let mut inbox = Inbox { updates, drivers, questions };
    while let Ok(event) = inbox.drivers.try_recv() {
        let news = agent.meet(event);
        agent.absorb(Some(news))?;
    }
    agent.absorb(None)?;
    Ok((Services { _socket: socket, _registry: registry }, agent, inbox))
}

impl Agent {
    /// Fills the mounted and recorded stores. It needs neither the API server nor a driver.
    fn reconstruct(&mut self, disk: &Disk) {
        if !disk.layout().root().exists() {
            warn!("{:?} does not exist; check --root-dir", disk.layout().root());
        }
        let scan = disk.scan();
        info!(
            "found {} volume and pod directories in {:?}",
            scan.sites.len(),
            disk.layout().root()
        );
        let found = scan.sites.into_iter().map(|(site, found)| Input::Found(site, found));
        for input in self.kernel.snapshot(&mut self.locator).into_iter().chain(found) {
            self.reconciler.handle(self.clock.now(), input);
        }
        let shown = scan.problems.iter().take(UNREADABLE_SHOWN);
        self.unreadable = shown.map(ToString::to_string).collect();
        if let more @ 1.. = scan.problems.len() - self.unreadable.len() {
            self.unreadable.push(format!("{more} more entries of the root can't be read"));
        }
        self.unreadable.iter().for_each(|problem| warn!("{}", Text(problem)));
    }
}

fn node_name(args: &RunArgs) -> Result<String> {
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
        args::Mode::Manage => Mode::Manage,
        args::Mode::Repair => bail!("this release has no repair mode: use observe or manage"),
    };
    if args.probe_interval.is_some_and(|interval| !interval.is_zero()) {
        warn!("--probe-interval has no effect: this release makes no health probes");
    }
    Ok(Config {
        mode,
        // A folder speaks for the whole root, and adopting it is the user's word that a list does.
        node: (args.manifests.is_none() && !args.adopt).then(|| node.into()),
        grace: args.grace,
        no_mount_drivers: args.no_mount_driver.iter().cloned().collect(),
        republish_every: args.republish_interval,
        measure_every: args.http_addr.map(|_| args.stats_interval),
        jitter: Some(RandomState::new().hash_one(node)),
    })
}

fn source_options(args: &RunArgs, node: &str, manages: bool) -> mountwarden_kube::Options {
    let origin = match (&args.manifests, &args.kubeconfig) {
        (Some(folder), _) => Origin::Manifests(folder.clone()),
        (None, Some(file)) => Origin::Kubeconfig(file.clone()),
        (None, None) => Origin::Infer,
    };
    let mut options = mountwarden_kube::Options::new(origin, node);
    options.write_status = manages;
    options.state_dir = manages.then(|| args.state_dir.clone());
    options.expansion_period = args.resize_interval;
    options
}
