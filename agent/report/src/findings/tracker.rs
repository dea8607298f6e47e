//! Notices the findings that are new or gone, and keeps the Node's condition and `findings.json`.
//!
//! That means comparing all findings with those already raised, which costs in proportion to the
//! node. So each comparison is followed by a rest in proportion to its cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use mountwarden_core::{Input, Severity, Time};
use mountwarden_kube::NodeCondition;
use mountwarden_mounts::{Change, Update};
use mountwarden_node::{Event, NodeState, Subscriber, TrackedFinding};
use mountwarden_pacing::{Pace, Throttle};
use mountwarden_state::findings as stored;
use tokio::{sync::watch, time::Instant};

use super::{
    file,
    origins::{Origins, key},
};
use crate::callers::Callers;

const ROUTINE: Pace = Pace::new(200, Duration::from_millis(50), Duration::from_secs(5));
/// The pace after an event by which a running pod may have lost a volume.
const URGENT: Pace = Pace::new(5, Duration::ZERO, Duration::from_millis(200));
/// How long the audits at boot may take, once the pods are known.
const FIRST_AUDIT: Duration = Duration::from_secs(5);

/// The source of the events about findings.
pub struct FindingTracker {
    origins: Arc<Origins>,
    callers: Callers,
    routine: Throttle,
    urgent: Throttle,
    condition: Option<NodeCondition>,
    file: watch::Sender<stored::Origins>,
}

/// How the findings differ from those of the last comparison.
#[derive(Default)]
pub struct FindingChanges {
    cleared: Vec<TrackedFinding>,
    raised: Vec<TrackedFinding>,
    worsened: Vec<TrackedFinding>,
}

impl FindingChanges {
    /// One event for each change.
    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        (self.cleared.iter().map(Event::Cleared))
            .chain(self.raised.iter().map(Event::Raised))
            .chain(self.worsened.iter().map(Event::Worsened))
    }
}

impl Subscriber for FindingTracker {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        match event {
            Event::Mounts(changes) => self.on_mounts(state, &changes.updates),
            Event::Input(_, Input::Observed(_)) => self.urgent.request(Instant::now()),
            Event::Input(..) | Event::Polled(_, [_, ..]) => self.routine.request(Instant::now()),
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.routine.due().into_iter().chain(self.urgent.due()).min()
    }
}

impl FindingTracker {
    /// Reads the last run's findings from the state directory.
    pub fn start(state: &NodeState, state_dir: &Path, node_condition: bool) -> Self {
        let condition = if node_condition { state.source.node_condition() } else { None };
        if node_condition && condition.is_none() {
            tracing::warn!("--node-condition does nothing without an API server");
        }
        let (earlier, file) = file::open(state_dir, state.layout.resolved_root());
        let mut urgent = Throttle::new(URGENT);
        urgent.request(Instant::now());
        Self {
            origins: Arc::new(Origins { earlier, ..Origins::default() }),
            callers: Callers::new(state.cgroups.clone()),
            routine: Throttle::new(ROUTINE),
            urgent,
            condition,
            file,
        }
    }

    /// The part that a snapshot shares.
    pub fn origins(&self) -> Arc<Origins> {
        self.origins.clone()
    }

    fn on_mounts(&mut self, state: &NodeState, updates: &[Update]) {
        let causes = &mut Arc::make_mut(&mut self.origins).causes;
        // The reconciler has handled all earlier updates, and none of these.
        causes.sweep(&state.reconciler);
        for update in updates {
            causes.note(&state.layout, &mut self.callers, update);
            if !matches!(update.change, Change::Added(_))
                && let Some((dir, _)) = state.layout.locate(&update.change.mount().target)
                && let Some(volume) = state.reconciler.volume_at(&dir)
                && state.reconciler.is_wanted(volume)
            {
                self.urgent.request(Instant::now());
            }
        }
    }

    /// Returns what has changed, if a comparison is due.
    pub fn poll(&mut self, state: &NodeState) -> FindingChanges {
        let (began, now) = (Instant::now(), state.clock.now());
        if self.deadline().is_none_or(|due| due > began) {
            return Default::default();
        }
        let (found, next) = (state.reconciler.findings(now), state.reconciler.next_finding(now));
        let cost = began.elapsed();

        let origins = Arc::make_mut(&mut self.origins);
        let mut found = BTreeMap::from_iter(found.into_iter().map(|it| (key(&it), it)));
        let mut worsened = Vec::new();
        let gone = origins.raised.extract_if(.., |key, raised| match found.remove(key) {
            Some(finding) => {
                if std::mem::replace(&mut raised.finding, finding).severity
                    < raised.finding.severity
                {
                    worsened.push(raised.clone());
                }
                false
            }
            None => true,
        });
        let cleared = Vec::from_iter(gone.map(|(_, tracked)| tracked));
        let raised = Vec::from_iter(found.into_values().map(|it| origins.track(state, it)));
        for new in &raised {
            origins.earlier.remove(&new.id);
            origins.raised.insert(key(&new.finding), new.clone());
        }

        let inherited = origins.earlier.len();
        let expiry = expire_earlier(origins, state, now, next.is_some());
        if origins.earlier.len() != inherited || !cleared.is_empty() || !raised.is_empty() {
            let current = origins
                .raised
                .values()
                .map(|it| (it.id.clone(), (it.finding.kind, it.redated(&state.clock))));
            self.file.send_replace(origins.earlier.clone().into_iter().chain(current).collect());
        }
        self.update_condition(state);
        for throttle in [&mut self.routine, &mut self.urgent] {
            throttle.begin();
            throttle.charge(Instant::now(), cost);
        }
        if let Some(next) = next.into_iter().chain(expiry).min() {
            self.routine.request(state.clock.instant(next));
        }
        FindingChanges { cleared, raised, worsened }
    }

    /// The last run's findings count until they have had time to show again, so that a restart
    /// does not make the condition flap.
    fn update_condition(&self, state: &NodeState) {
        let Some(condition) = &self.condition else { return };
        let earlier = self.origins.earlier.values().map(|(kind, _)| (*kind, kind.severity()));
        let raised = self.origins.raised.values().map(|it| (it.finding.kind, it.finding.severity));
        let all = raised.chain(earlier);
        let grave = BTreeSet::from_iter(all.filter(|(_, severity)| *severity > Severity::Notice));
        let mut names = Vec::from_iter(grave.iter().map(|(kind, _)| kind.name()));
        names.dedup();
        let names = names.join(", ");
        let message = format!("{names}: see `mountwarden status`");
        match grave.iter().map(|(_, severity)| *severity).max() {
            Some(Severity::Critical) => condition.set(true, "CriticalFinding", &message),
            Some(_) => condition.set(true, "WarningFinding", &message),
            None if state.reconciler.is_ready() => {
                condition.set(false, "NoFinding", "mountwarden finds nothing wrong");
            }
            None => {}
        }
    }
}

/// Forgets the last run's findings once none can show again, and else returns when to ask next.
/// `in_grace` says whether some state is waiting out the grace.
fn expire_earlier(
    origins: &mut Origins,
    state: &NodeState,
    now: Time,
    in_grace: bool,
) -> Option<Time> {
    if origins.earlier.is_empty() || !state.reconciler.is_ready() {
        return None;
    }
    let horizon = *origins.horizon.get_or_insert(now + (FIRST_AUDIT + 2 * state.probe_interval));
    let ends = [horizon, if in_grace { horizon + state.grace } else { horizon }];
    let next = ends.into_iter().find(|&end| end > now);
    if next.is_none() {
        origins.earlier.clear();
    }
    next
}
