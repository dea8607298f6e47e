//! Builds the agent from the mount table and the root's records.

use std::{sync::Arc, time::Duration};

use mountwarden_core::{Input, Mode, Reconciler, Update};
use mountwarden_csi::Registry;
use mountwarden_disk::{Access, Cgroups, Disk};
use mountwarden_executor::{Executor, RepairHistoryFile};
use mountwarden_gate::Gate;
use mountwarden_kube::Source;
use mountwarden_monitor::Monitor;
use mountwarden_mounter::Mounter;
use mountwarden_mounts::Watcher;
use mountwarden_node::{Clock, MountWatcher, NodeState};
use mountwarden_provisioner::Provisioner;
use mountwarden_report::{FindingEvents, FindingLog, FindingTracker, Tracer};
use mountwarden_trace::Escaped;
use tokio::sync::mpsc::Receiver;
use tracing::{info, warn};

use crate::{
    agent::{Agent, Wake},
    config::{Config, DaemonConfig},
    error::Error,
    exclusion::KubeletExclusion,
    locator::Locator,
    root_mount::RootMount,
    rounds::Rounds,
    subscribers::{RepairWaiters, ReplayRecorder, Subscribers},
};

/// How many unreadable entries are reported one by one.
const UNREADABLE_SHOWN: usize = 20;

/// An agent that has written nothing yet.
pub(crate) struct Boot {
    config: Config,
    source: Source,
    pods: Receiver<Update>,
    exclusion: KubeletExclusion,
    mounts: MountWatcher,
}

impl Boot {
    /// Refuses a Node that a kubelet runs, and starts to follow the mount table.
    pub(crate) async fn begin(
        config: Config,
        (source, pods): (Source, Receiver<Update>),
        mounts: mountwarden_mounts::Options,
    ) -> Result<Self, Error> {
        let (manages, jitter) = (config.reconciler.mode == Mode::Manage, config.reconciler.jitter);
        let exclusion =
            KubeletExclusion::start(&source, &config.node, manages, jitter.unwrap_or(0)).await?;
        let mounts = MountWatcher::new(Watcher::open_lazily(mounts))?;
        Ok(Self { config, source, pods, exclusion, mounts })
    }

    /// Opens the root, which a manager marks as its own. With no `daemon`, nothing is written.
    pub(crate) async fn finish(self, daemon: Option<&DaemonConfig>) -> Result<Agent, Error> {
        let Self { config, source, pods, mut exclusion, mounts } = self;
        let (state_dir, manages) = (&config.state_dir, config.reconciler.mode == Mode::Manage);
        let access = match daemon {
            Some(daemon) if manages => Access::Manage { adopt: daemon.adopt },
            Some(_) => Access::Repair,
            None => Access::ReadOnly,
        };
        let disk = Arc::new(Disk::open(&config.root_dir, state_dir, &config.node, access)?);
        if daemon.is_some()
            && let Err(error) = mountwarden_state::tidy(state_dir)
        {
            warn!("can't make the files in {state_dir:?} private: {error}");
        }
        let options = mountwarden_csi::Options {
            registry_dir: disk.layout().registry(),
            endpoints: config.csi_endpoints,
            notify: manages,
            state_dir: manages.then(|| state_dir.clone()),
        };
        let (registry, drivers) = Registry::start(options, exclusion.admission())?;
        if manages {
            disk.tidy();
            exclusion.watch_root(disk.clone());
        }
        let start_provisioner = |daemon: &DaemonConfig| {
            let (endpoints, deletes) = (daemon.controller_endpoints.clone(), daemon.delete_volumes);
            let config = mountwarden_provisioner::Config {
                endpoints,
                deletes,
                deadline: daemon.csi_timeout,
            };
            Provisioner::start(&source, disk.layout().resolved_root(), config)
        };
        let (provisioner, provisioner_handle) =
            daemon.filter(|_| manages).and_then(start_provisioner).unzip();
        let cgroups = Cgroups::new(config.cgroup_root);
        let mut state = NodeState {
            mode: config.reconciler.mode,
            node: config.node,
            is_daemon: daemon.is_some(),
            grace: config.reconciler.grace,
            probe_interval: daemon.map_or(Duration::ZERO, |it| it.probe_interval),
            clock: Clock::start(),
            reconciler: Arc::new(Reconciler::new(config.reconciler)),
            mounts,
            layout: disk.layout().clone(),
            cgroups: if manages {
                cgroups.with_exec(disk.layout().resolved_root())
            } else {
                cgroups
            },
            disk,
            source,
            provisioner: provisioner_handle,
        };
        let mut locator = Locator::new(state.layout.clone());
        let unreadable = reconstruct(&mut state, &mut locator);
        let open_history = || RepairHistoryFile::open(state_dir, state.layout.resolved_root());
        let (repair_history, inherited) = (state.is_daemon && !manages).then(open_history).unzip();
        let csi_timeout = daemon.map_or(Duration::ZERO, |it| it.csi_timeout);
        let plugin_dir = daemon.map(|it| it.volume_plugin_dir.clone()).unwrap_or_default();
        let mounter =
            Mounter::new(state.disk.clone(), state.cgroups.clone(), state_dir, plugin_dir);
        if state.is_daemon {
            mounter.finish_interrupted().await;
        }
        let gate = daemon.and_then(|it| it.start_gate.clone()).map(|it| Gate::start(&state, it));
        let mut agent = Agent {
            gate: gate.transpose().map_err(Error::Gate)?,
            executor: Executor::new(&state, csi_timeout, repair_history.as_ref(), mounter),
            subscribers: Subscribers {
                monitor: Monitor::start(&state, state_dir, config.probe_timeout),
                counters: Arc::default(),
                repair_waiters: RepairWaiters::default(),
                findings: daemon
                    .map(|it| FindingTracker::start(&state, state_dir, it.node_condition)),
                finding_log: daemon.map(|it| FindingLog::new(it.log_format)),
                finding_events: daemon.is_some_and(|it| it.events).then(FindingEvents::default),
                tracer: daemon.map(|it| Tracer::start(&state, state_dir, it.trace_bytes)),
                replay_log: daemon
                    .and_then(|it| ReplayRecorder::start(&state, it.replay_log_bytes)),
                repair_history,
            },
            provisioner,
            root_mount: RootMount::new(&state),
            state,
            locator,
            exclusion,
            pods,
            drivers,
            registry,
            unreadable,
            rounds: Rounds::start(),
        };

        // The drivers that are already there are added first, so that none is reported missing.
        agent.registry.settled().await;
        while let Ok(event) = agent.drivers.try_recv() {
            agent.handle(Wake::Driver(event))?;
        }
        agent.handle(Wake::Other)?;
        if let Some(history) = inherited.flatten() {
            agent.input(Input::History(history));
        }
        Ok(agent)
    }
}

/// Fills the mounted and recorded stores, and returns what could not be read. It needs neither the
/// API server nor a driver.
fn reconstruct(state: &mut NodeState, locator: &mut Locator) -> Vec<String> {
    let root = state.layout.root();
    if !root.exists() {
        warn!("{root:?} does not exist; check --root-dir");
    }
    let scan = state.disk.scan();
    info!("found {} volume and pod directories in {root:?}", scan.volume_dirs.len());
    let found = scan.volume_dirs.into_iter().map(|(dir, found)| Input::Found(dir, found));
    for input in locator.read_table(state.mounts.watcher().table()).into_iter().chain(found) {
        Arc::make_mut(&mut state.reconciler).handle(state.clock.now(), input);
    }
    let shown = scan.problems.iter().take(UNREADABLE_SHOWN);
    let mut unreadable: Vec<_> = shown.map(ToString::to_string).collect();
    if let more @ 1.. = scan.problems.len() - unreadable.len() {
        unreadable.push(format!("{more} more entries of the root can't be read"));
    }
    unreadable.iter().for_each(|problem| warn!("{}", Escaped(problem)));
    unreadable
}
