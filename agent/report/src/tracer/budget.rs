//! Bounds how much of the trace one caller can fill with calls that change nothing.

use std::{collections::BTreeMap, mem, time::Duration};

use mountwarden_mounts::Cause;
use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(60);
/// How many such calls of one caller are recorded in a period.
const CALLS: u32 = 30;
/// How many callers have a budget in a period. A caller can make more cgroups, and gains no more.
const CALLERS: usize = 32;

/// A caller is root in a cgroup, or all its other users. A new process, namespace or user id gains
/// nothing.
#[derive(Default)]
pub(super) struct Budgets {
    began: Option<Instant>,
    spent: BTreeMap<(u64, bool), u32>,
    left_out: u64,
}

impl Budgets {
    /// Whether a call is to be recorded. If not, it is counted.
    pub(super) fn admit(&mut self, now: Instant, cause: &Cause) -> bool {
        self.began.get_or_insert(now);
        let caller = (cause.cgroup, cause.uid == 0);
        let has_budget = self.spent.contains_key(&caller) || self.spent.len() < CALLERS;
        let spent = has_budget.then(|| self.spent.entry(caller).or_default());
        match spent.filter(|spent| **spent < CALLS) {
            Some(spent) => *spent += 1,
            None => {
                self.left_out += 1;
                return false;
            }
        }
        true
    }

    /// When the calls that were left out are to be reported.
    pub(super) fn due(&self) -> Option<Instant> {
        Some(self.began? + PERIOD).filter(|_| self.left_out > 0)
    }

    /// Starts a new period if this one is over, and returns how many calls it left out.
    pub(super) fn renew(&mut self, now: Instant) -> u64 {
        let is_over = self.began.is_some_and(|began| began + PERIOD <= now);
        if is_over { mem::take(self).left_out } else { 0 }
    }
}
