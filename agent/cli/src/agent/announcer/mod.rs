//! Tells of findings as they come and go: in the log, the trace and the Node's condition.

mod causes;
mod json;
mod log;
mod memory;
mod pace;
pub(crate) mod tally;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use clap::{Args, builder::BoolishValueParser};
use mountwarden_core::{Action, Finding, FindingKind, Input, Location, Time};
use mountwarden_kube::NodeCondition;
use mountwarden_mounts::Change;
use mountwarden_proto::control::{self, FindingCause};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

pub(super) use self::json::{JsonLines, LogFormat};
use self::{causes::Causes, log::Log, memory::Memory, pace::Pace, tally::Tally};
use super::{Agent, Scene, kernel::Changes};
use crate::{
    args::RunArgs,
    serve::findings::{self, Severity, severity},
};

#[derive(Args)]
pub(crate) struct AnnouncerFlags {
    /// The form of the log's lines.
    #[arg(long, env = "MOUNTWARDEN_LOG_FORMAT", default_value = "text")]
    pub(super) log_format: LogFormat,
    /// Keep the Node's condition VolumeProblem true while a finding is above `notice`.
    #[arg(long, env = "MOUNTWARDEN_NODE_CONDITION", value_parser = BoolishValueParser::new())]
    node_condition: bool,
}

pub(crate) enum Announcement {
    Raised(control::Finding),
    Cleared(control::Finding),
}

/// When a finding began, and through whom. It outlasts a restart.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) since: SystemTime,
    pub(crate) cause: Option<FindingCause>,
}

/// Tells findings apart as their ids do, at less cost.
type Key = (FindingKind, Location);

/// A finding that has been announced.
struct Raised {
    id: String,
    finding: Finding,
    origin: Origin,
}

/// The default is `check`'s, which announces nothing.
#[derive(Default)]
pub(crate) struct Announcer {
    raised: BTreeMap<Key, Raised>,
    causes: Causes,
    memory: Memory,
    pace: Pace,
    log: Log,
    condition: Option<NodeCondition>,
    pub(crate) tally: Tally,
}

impl Announcer {
    pub(super) fn start(args: &RunArgs, scene: &Scene) -> Self {
        let flags = &args.announcer;
        let condition = flags.node_condition.then(|| scene.source.node_condition());
        if let Some(None) = condition {
            tracing::warn!("--node-condition does nothing without an API server");
        }
        let mut pace = Pace::default();
        pace.swept(Duration::ZERO, None);
        pace.hurry();
        Self {
            memory: Memory::open(args, scene),
            pace,
            log: Log::new(flags.log_format),
            condition: condition.flatten(),
            ..Self::default()
        }
    }

    /// The mount table has caught up. The reconciler has not heard of it yet.
    pub(super) fn kernel(&mut self, scene: &Scene, changes: &Changes) {
        // The reconciler has heard of all that was noted before, and of none of these.
        self.causes.sweep(scene);
        for update in &changes.updates {
            self.causes.note(scene, update);
            if !matches!(update.change, Change::Added(_))
                && let Some((dir, _)) = scene.layout.locate(&update.change.mount().target)
                && let Some(volume) = scene.reconciler.volume_at(&dir)
                && scene.reconciler.is_wanted(volume)
            {
                self.pace.hurry();
            }
        }
    }

    /// The reconciler is about to hear this, so its findings may change.
    pub(super) fn hear(&mut self, input: &Input) {
        self.tally.input(input);
        match input {
            Input::Observed(_) => self.pace.hurry(),
            _ => self.pace.stir(),
        }
    }

    /// The reconciler has asked for this.
    pub(super) fn action(&mut self, action: &Action) {
        self.tally.action(action);
        self.pace.stir();
    }

    /// Resolves when there is something to announce. It may be cancelled at any point.
    pub(super) async fn due(&mut self) {
        match self.pace.due().into_iter().chain(self.log.due()).min() {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
    }

    /// Since when a finding has been so, and who caused it.
    pub(crate) fn origin(&self, scene: &Scene, finding: &Finding, id: &str) -> Origin {
        if let Some(raised) = self.raised.get(&key(finding)) {
            return raised.origin.clone();
        }
        let cause = self.causes.of(scene, finding);
        // With a cause in this run, it is not the same trouble as before.
        let earlier = self.memory.recall(id, finding.since).filter(|_| cause.is_none());
        earlier.cloned().unwrap_or(Origin { since: scene.clock.date(finding.since), cause })
    }

    /// Takes in the findings of this moment. Returns those that are gone, and those that are new.
    fn compare(&mut self, scene: &Scene, found: Vec<Finding>) -> (Vec<Key>, Vec<Key>) {
        let mut found = BTreeMap::from_iter(found.into_iter().map(|one| (key(&one), one)));
        let mut gone = Vec::new();
        for (key, raised) in &mut self.raised {
            match found.remove(key) {
                Some(finding) => raised.finding = finding,
                None => gone.push(key.clone()),
            }
        }
        let new = found.keys().cloned().collect();
        for (key, finding) in found {
            let id = findings::id(&finding);
            let origin = self.origin(scene, &finding, &id);
            self.memory.forget(&id);
            self.raised.insert(key, Raised { id, finding, origin });
        }
        (gone, new)
    }

    /// An earlier run's findings count until they have had time to show again, so that a restart
    /// does not make the condition flap.
    fn update_condition(&self, scene: &Scene) {
        let Some(condition) = &self.condition else { return };
        let kinds = self.raised.keys().map(|(kind, _)| *kind).chain(self.memory.kinds());
        let kinds = BTreeSet::from_iter(kinds.filter(|&kind| severity(kind) > Severity::Notice));
        let names = Vec::from_iter(kinds.iter().map(|kind| kind.name())).join(", ");
        let message = format!("{names}: see `mountwarden status`");
        match kinds.iter().copied().map(severity).max() {
            Some(Severity::Critical) => condition.set(true, "CriticalFinding", &message),
            Some(_) => condition.set(true, "WarningFinding", &message),
            None if scene.reconciler.is_ready() => {
                condition.set(false, "NoFinding", "mountwarden finds nothing wrong");
            }
            None => {}
        }
    }
}

impl Agent {
    /// Called in each turn of the loop. Returns what has changed since it last looked.
    pub(super) fn announce(&mut self) -> Vec<Announcement> {
        let due = self.announcer.pace.due().is_some_and(|due| due <= Instant::now());
        let news = if due { self.sweep() } else { Vec::new() };
        self.announcer.log.write(&news);
        news
    }

    fn sweep(&mut self) -> Vec<Announcement> {
        let (scene, began) = (&self.scene, Instant::now());
        let now = scene.clock.now();
        let (found, next) = (scene.reconciler.findings(now), scene.reconciler.next_finding(now));
        let cost = began.elapsed();
        let (gone, new) = self.announcer.compare(scene, found);
        let view = |key| findings::view(self, &self.announcer.raised[key].finding);
        let cleared = gone.iter().map(view).map(Announcement::Cleared);
        let news = Vec::from_iter(cleared.chain(new.iter().map(view).map(Announcement::Raised)));

        let announcer = &mut self.announcer;
        gone.iter().for_each(|key| _ = announcer.raised.remove(key));
        new.iter().for_each(|(kind, _)| announcer.tally.raised(*kind));
        if announcer.memory.expire(scene, now, next.is_some()) | !news.is_empty() {
            announcer.memory.keep(announcer.raised.values());
        }
        announcer.update_condition(scene);
        let next = next.into_iter().chain(announcer.memory.next_expiry(now)).min();
        announcer.pace.swept(cost, next.map(|Time(next)| began + (next - now.0)));
        news
    }
}

fn key(finding: &Finding) -> Key {
    match (finding.kind, &finding.volume) {
        // Its place is whichever of the waiting directories comes first.
        (FindingKind::DriverMissing, Some(volume)) => {
            (finding.kind, Location::Path(volume.driver.as_str().into()))
        }
        _ => (finding.kind, finding.location.clone()),
    }
}
