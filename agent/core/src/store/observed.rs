//! What the auditors last said, and since when each thing has been so.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::index::Index;
use crate::{AuditReport, Certainty, FindingKind, Location, Observation, Severity, Time};

pub(crate) type Key = (FindingKind, Location);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Observed {
    fields: BTreeMap<String, BTreeMap<Key, (Observation, Time)>>,
    by_key: Index<Key, String>,
}

impl Observed {
    /// Returns the keys that it says something of, or said before.
    pub(crate) fn put(
        &mut self,
        now: Time,
        AuditReport { scope, observations }: AuditReport,
    ) -> Vec<Key> {
        let old = self.fields.remove(&scope).unwrap_or_default();
        let timed = observations.into_iter().map(|observation| {
            let key = (observation.kind, observation.location.clone());
            let since = old.get(&key).map_or(now, |(_, since)| *since);
            (key, (observation, since))
        });
        let new: BTreeMap<_, _> = timed.collect();
        let keys: Vec<_> = old.keys().chain(new.keys()).cloned().collect();
        for key in &keys {
            self.by_key.set(key.clone(), scope.clone(), new.contains_key(key));
        }
        if !new.is_empty() {
            self.fields.insert(scope, new);
        }
        keys
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.by_key.keys()
    }

    pub(crate) fn mentions(&self, key: &Key) -> bool {
        self.by_key.contains(key)
    }

    fn all<'a>(&'a self, key: &Key) -> impl Iterator<Item = &'a (Observation, Time)> {
        self.by_key.get(key).filter_map(|scope| self.fields.get(scope)?.get(key))
    }

    /// The oldest observation that is more than a remark.
    pub(crate) fn get(&self, key: &Key) -> Option<&(Observation, Time)> {
        self.all(key)
            .filter(|(seen, _)| seen.certainty != Certainty::Remark)
            .min_by_key(|(_, at)| *at)
    }

    /// Whether an auditor has seen something that makes an unmount there fail.
    pub(crate) fn has_holder(&self, key: &Key) -> bool {
        self.all(key).any(|(seen, _)| seen.holds_mount)
    }

    /// The gravest severity that an auditor has given this finding.
    pub(crate) fn severity(&self, key: &Key) -> Option<Severity> {
        self.all(key).filter_map(|(seen, _)| seen.severity).max()
    }

    pub(crate) fn remarks(&self, key: &Key) -> Vec<String> {
        let remarks = self.all(key).filter(|(seen, _)| seen.certainty == Certainty::Remark);
        remarks.map(|(seen, _)| seen.message.clone()).collect()
    }
}
