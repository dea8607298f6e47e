//! Runs a replay log's inputs through this build's reconciler, and compares what it answers.

use std::fmt::Debug;

use mountwarden_core::{Reconciler, Time};

use crate::{
    Entry, Event, ReplayError, ReplayLog,
    log::{decode, findings},
};

/// How a rerun went. The counts are of what came before any divergence.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rerun {
    /// The inputs that the reconciler was given.
    pub inputs: usize,
    /// The actions that it asked for, as recorded.
    pub decisions: usize,
    /// The findings that it ended with, as recorded.
    pub findings: usize,
    /// The first answer that was not as recorded. The rerun ends there.
    pub divergence: Option<Divergence>,
}

/// The first difference between a log and its rerun.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Divergence {
    /// When the answers differed.
    pub at: Time,
    /// The action or finding in the log, if there is one at that point.
    pub recorded: Option<String>,
    /// The action or finding of the rerun, if any.
    pub rerun: Option<String>,
}

impl ReplayLog {
    /// Reruns the log from its checkpoint.
    pub fn rerun(&self) -> Result<Rerun, ReplayError> {
        let mut reconciler: Reconciler = decode(&mut &self.checkpoint[..])?;
        let (mut rest, mut rerun) = (&self.entries[..], Rerun::default());
        while !rest.is_empty() && rerun.divergence.is_none() {
            let entry = decode(&mut rest)?;
            rerun.divergence = play(&mut reconciler, &entry);
            match entry.1 {
                _ if rerun.divergence.is_some() => {}
                Event::Input(_) => rerun.inputs += 1,
                Event::Poll(actions) => rerun.decisions += actions.len(),
                Event::Findings(findings) => rerun.findings = findings.len(),
            }
        }
        Ok(rerun)
    }
}

/// Applies one entry to `reconciler`, and compares the answer with the recorded one.
fn play(reconciler: &mut Reconciler, Entry(at, event): &Entry) -> Option<Divergence> {
    match event {
        Event::Input(input) => {
            reconciler.handle(*at, (**input).clone());
            None
        }
        Event::Poll(recorded) => compare(*at, recorded, &reconciler.poll(*at)),
        Event::Findings(recorded) => compare(*at, recorded, &findings(reconciler, *at)),
    }
}

fn compare<T: Debug + PartialEq>(at: Time, recorded: &[T], rerun: &[T]) -> Option<Divergence> {
    let longer = recorded.len().max(rerun.len());
    let index = (0..longer).find(|&index| recorded.get(index) != rerun.get(index))?;
    let show = |all: &[T]| all.get(index).map(|item| format!("{item:?}"));
    Some(Divergence { at, recorded: show(recorded), rerun: show(rerun) })
}
