//! Notices when faults spread over more volumes than any one cause would explain.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use mountwarden_core::PodUid;

/// From this many unrelated volumes, each in another pod, the agent suspects itself.
const MANY: usize = 10;
/// kubelet asks again every 15 s or so, and so renews each fault that still stands.
const WINDOW: Duration = Duration::from_secs(300);
const KEPT: usize = 1024;

struct Fault {
    at: Instant,
    pod: PodUid,
    /// What it would share with a related fault: its server, or else its volume.
    cause: String,
    is_witnessed: bool,
}

/// The recent faults, oldest first.
#[derive(Default)]
pub(crate) struct Spread(VecDeque<Fault>);

impl Spread {
    pub(crate) fn note(&mut self, now: Instant, pod: &PodUid, cause: String, is_witnessed: bool) {
        self.0.retain(|it| now - it.at < WINDOW && (&it.pod, &it.cause) != (pod, &cause));
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back(Fault { at: now, pod: pod.clone(), cause, is_witnessed });
    }

    /// How many pods and causes the chosen faults have, if both are many.
    fn extent(&self, now: Instant, is_chosen: fn(&Fault) -> bool) -> Option<(usize, usize)> {
        let recent = || self.0.iter().filter(|it| now - it.at < WINDOW && is_chosen(it));
        let pods = BTreeSet::from_iter(recent().map(|it| &it.pod)).len();
        let causes = BTreeSet::from_iter(recent().map(|it| &it.cause)).len();
        (pods.min(causes) >= MANY).then_some((pods, causes))
    }

    /// Whether many mounts are absent that the agent never saw, as they would be in a wrong view.
    pub(crate) fn misses_many(&self, now: Instant) -> bool {
        self.extent(now, |fault| !fault.is_witnessed).is_some()
    }

    /// Says why the agent suspects itself, if it does.
    pub(crate) fn suspicion(&self, now: Instant) -> Option<String> {
        self.extent(now, |_| true).map(|(pods, causes)| {
            format!(
                "the start gate has found fault with {causes} unrelated volumes of {pods} pods in \
                 five minutes, so it suspects the agent's own view of the node: check --root-dir and its mount \
                 propagation with `mountwarden doctor`"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_volumes_of_many_pods_raise_suspicion_and_that_passes() {
        let suspects = |name: fn(usize) -> (usize, usize), after| {
            let (mut spread, now) = (Spread::default(), Instant::now());
            for (pod, volume) in (0..MANY).map(name) {
                spread.note(
                    now,
                    &PodUid::new(&format!("pod-{pod}")).unwrap(),
                    volume.to_string(),
                    true,
                );
            }
            spread.suspicion(now + after).is_some()
        };
        assert!(suspects(|n| (n, n), Duration::ZERO));
        assert!(!suspects(|n| (n, n), WINDOW));
        assert!(!suspects(|n| (n, 0), Duration::ZERO));
        assert!(!suspects(|n| (0, n), Duration::ZERO));
    }
}
