//! The origins of findings, kept in `<state-dir>/findings.json` for the next run.
//!
//! Nothing is decided by them, so a file that can't be read is ignored.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use mountwarden_core::{FindingKind, Time};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tracing::warn;

use super::{Origin, Raised};
use crate::{
    agent::{Scene, keepsake, verifier::boot_id},
    args::RunArgs,
    text::Text,
};

const VERSION: u32 = 1;
const FILE: &str = "findings.json";
/// The rest after a write, for each finding in it.
const REST: Duration = Duration::from_millis(1);
/// How long the audits at boot may take, once the pods are known.
const FIRST_LOOK: Duration = Duration::from_secs(5);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Agents of different roots may be given one state directory.
    #[serde(default)]
    root: PathBuf,
    /// The kernel's id for the boot, since a process of an earlier one caused nothing in this one.
    #[serde(default)]
    boot: String,
    #[serde(default)]
    findings: BTreeMap<String, (FindingKind, Origin)>,
}

#[derive(Default)]
pub(super) struct Memory {
    /// The last run's findings that this one has not raised yet, by id.
    earlier: BTreeMap<String, (FindingKind, Origin)>,
    /// How long this run may take, once it is ready, to see all that was there before it.
    slack: Duration,
    /// The end of that time. What is first seen later is new.
    horizon: Option<Time>,
    grace: Duration,
    writer: Option<watch::Sender<Arc<Stored>>>,
}

impl Memory {
    pub(super) fn open(args: &RunArgs, scene: &Scene) -> Self {
        let path = args.node.state_dir.join(FILE);
        let (root, boot) = (scene.layout.resolved_root().into(), boot_id());
        let blank = Stored { version: VERSION, root, boot, findings: BTreeMap::new() };
        let earlier = read(&path, &blank).unwrap_or_else(|error| {
            warn!("findings start afresh, since {path:?} can't be used: {}", Text(error));
            BTreeMap::new()
        });
        let (writer, stored) = watch::channel(Arc::new(blank));
        tokio::spawn(write_each(path, stored));
        let slack = FIRST_LOOK + 2 * args.probe_interval;
        Self { earlier, slack, horizon: None, grace: scene.grace, writer: Some(writer) }
    }

    /// The origin of a finding that this run first saw at `seen`, if the last run had it too.
    pub(super) fn recall(&self, id: &str, seen: Time) -> Option<&Origin> {
        let in_time = self.horizon.is_none_or(|horizon| seen <= horizon);
        self.earlier.get(id).filter(|_| in_time).map(|(_, origin)| origin)
    }

    pub(super) fn forget(&mut self, id: &str) {
        self.earlier.remove(id);
    }

    /// The kinds of the findings that may yet show again.
    pub(super) fn kinds(&self) -> impl Iterator<Item = FindingKind> {
        self.earlier.values().map(|(kind, _)| *kind)
    }

    /// Gives up on the last run's findings once none can show again, and says if it has just done
    /// so. `watching` is whether some state is waiting out the grace.
    pub(super) fn expire(&mut self, scene: &Scene, now: Time, watching: bool) -> bool {
        if self.earlier.is_empty() || !scene.reconciler.is_ready() {
            return false;
        }
        let horizon = *self.horizon.get_or_insert(now + self.slack);
        if now >= if watching { horizon + self.grace } else { horizon } {
            self.earlier.clear();
        }
        self.earlier.is_empty()
    }

    pub(super) fn next_expiry(&self, now: Time) -> Option<Time> {
        let horizon = self.horizon.filter(|_| !self.earlier.is_empty())?;
        [horizon, horizon + self.grace].into_iter().find(|&expiry| expiry > now)
    }

    /// Has these written soon. It never blocks.
    pub(super) fn keep<'a>(&self, raised: impl Iterator<Item = &'a Raised>) {
        let Some(writer) = &self.writer else { return };
        let mut findings = self.earlier.clone();
        findings.extend(raised.map(|one| (one.id.clone(), (one.finding.kind, one.origin.clone()))));
        writer.send_modify(|last| {
            let (root, boot) = (last.root.clone(), last.boot.clone());
            *last = Arc::new(Stored { version: VERSION, root, boot, findings });
        });
    }
}

fn read(path: &Path, ours: &Stored) -> Result<BTreeMap<String, (FindingKind, Origin)>> {
    let Some(Stored { version, root, boot, mut findings }) = keepsake::read(path)? else {
        return Ok(BTreeMap::new());
    };
    ensure!(version == VERSION, "it has version {version}, and this agent reads {VERSION}");
    findings.retain(|_, (_, origin)| root == ours.root && origin.since <= SystemTime::now());
    if boot != ours.boot {
        findings.values_mut().for_each(|(_, origin)| origin.cause = None);
    }
    Ok(findings)
}

/// Writes the newest of what is sent, and warns once for each spell of failures.
async fn write_each(path: PathBuf, mut stored: watch::Receiver<Arc<Stored>>) {
    let mut failing = false;
    while stored.changed().await.is_ok() {
        let (newest, file) = (stored.borrow_and_update().clone(), path.clone());
        let rest = REST * newest.findings.len().try_into().unwrap_or(u32::MAX);
        let Ok(written) = spawn_blocking(move || keepsake::write(&file, &newest)).await else {
            return;
        };
        if let Some(error) = written.as_ref().err().filter(|_| !failing) {
            warn!("findings will lose their start and cause at a restart: {path:?}: {error}");
        }
        failing = written.is_err();
        sleep(rest).await;
    }
}
