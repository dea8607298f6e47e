//! Runs the audits of the mount table, the root and the Node.

mod inquiries;
mod listing;
mod stages;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, mem,
    time::Duration,
};

use mountwarden_audit::Auditor;
use mountwarden_core::{Input, Mode, Outcome, PodUid, Update};
use mountwarden_disk::KubeletPath;
use mountwarden_mounts as mounts;
use tokio::{
    select,
    time::{Instant, sleep_until},
};

use self::{inquiries::Inquiries, listing::Listing};
use super::Scene;
use crate::args::NodeArgs;

/// After an audit, the next waits so many times as long as it took, but no longer than this.
const REST: (u32, Duration) = (10, Duration::from_millis(250));

pub(crate) struct Audit {
    pub(crate) auditor: Auditor,
    rested: Instant,
    listing: Listing,
    inquiries: Inquiries,
    /// The pods whose cgroups are to be looked at, and what was last seen in each.
    uncounted: BTreeSet<PodUid>,
    counted: BTreeMap<PodUid, bool>,
}

impl Audit {
    /// The mount table and the records are in `scene` already; pods are not.
    pub(super) fn start(args: &NodeArgs, scene: &Scene) -> Self {
        let mut audit = Self {
            auditor: Auditor::new(scene.facts()),
            rested: Instant::now(),
            listing: Listing::start(args, scene),
            inquiries: Inquiries::new(),
            uncounted: BTreeSet::new(),
            counted: BTreeMap::new(),
        };
        audit.round(scene);
        audit
    }

    /// The mount table has changed so. Returns the spots at which it has.
    pub(super) fn mounts_changed(
        &mut self,
        scene: &Scene,
        updates: &[mounts::Update],
    ) -> Vec<KubeletPath> {
        let spots = self.auditor.mounts_changed(scene.facts(), updates);
        if scene.mode != Mode::Manage && !spots.is_empty() {
            self.uncounted.extend(spots.iter().filter_map(KubeletPath::pod).cloned());
            self.listing.stir();
        }
        spots
    }

    /// The reconciler is about to hear this.
    pub(super) fn hear(&mut self, scene: &Scene, input: &Input) {
        match input {
            Input::Desired(Update::Pod(pod)) => {
                self.auditor.pod_changed(&pod.info.uid);
                self.uncounted.extend((scene.mode != Mode::Manage).then(|| pod.info.uid.clone()));
            }
            Input::Desired(Update::PodGone(uid)) => {
                self.auditor.pod_changed(uid);
                self.counted.remove(uid);
                self.listing.stir();
            }
            Input::Desired(Update::Complete | Update::Incomplete(_)) => {
                self.auditor.list_changed(scene.facts());
                self.inquiries.read_node(scene);
            }
            Input::Processes(uid, _) => self.auditor.pod_changed(uid),
            Input::Finished(dir, Outcome::Inspected(_)) => {
                dir.pod().into_iter().for_each(|uid| self.auditor.pod_changed(uid));
            }
            _ => {}
        }
    }

    /// Time to look at all that no event tells of.
    pub(super) fn round(&mut self, scene: &Scene) {
        let most = fs::read_to_string("/proc/sys/fs/mount-max").ok();
        self.auditor.set_mount_max(most.and_then(|most| most.trim().parse().ok()));
        self.listing.round();
        self.ask_why(scene);
    }

    /// Has the Node's `volumesInUse` read often, for somebody who has waited since `asked`.
    pub(crate) fn watch_node(&mut self, scene: &Scene, asked: std::time::Instant) {
        self.inquiries.watch_node(scene, asked);
    }

    /// `Ok` if what the reconciler has of the Node is no older than `asked`, and else why not.
    pub(crate) fn has_read_node(
        &self,
        scene: &Scene,
        asked: std::time::Instant,
    ) -> Result<(), String> {
        self.inquiries.has_read_node(scene, asked)
    }

    /// A pod is stuck, and the API server may know why.
    pub(super) fn ask_why(&mut self, scene: &Scene) {
        self.inquiries.read_complaints(scene);
    }

    /// Whether each pod that has news has processes. kubelet unmounts an ended pod's volumes before
    /// its status says so, so this is read in the same turn as the unmount is heard of.
    pub(super) fn count_processes(&mut self, scene: &Scene) -> Vec<Input> {
        let count = |uid: PodUid| {
            scene.reconciler.listed_pod(&uid)?;
            let gone = self.counted.contains_key(&uid).then_some(false);
            let live = scene.cgroups.has_processes(&uid).or(gone)?;
            (self.counted.insert(uid.clone(), live) != Some(live))
                .then_some(Input::Processes(uid, live))
        };
        mem::take(&mut self.uncounted).into_iter().filter_map(count).collect()
    }

    /// Called in each turn of the loop. It starts what is due, and returns what has been learnt.
    pub(super) fn poll(&mut self, scene: &Scene) -> Vec<Input> {
        let mut inputs = self.listing.poll(scene, &mut self.auditor);
        inputs.extend(self.inquiries.poll(scene));
        let began = Instant::now();
        if self.auditor.is_behind() && self.rested <= began {
            inputs.extend(self.auditor.audit(scene.facts()).into_iter().map(Input::Observed));
            self.rested = Instant::now() + (began.elapsed() * REST.0).min(REST.1);
        }
        inputs
    }

    /// Resolves when there is something to poll for. It may be cancelled at any point.
    pub(super) async fn due(&mut self) {
        select! {
            () = sleep_until(self.rested), if self.auditor.is_behind() => {}
            () = self.listing.wake() => {}
            () = self.inquiries.wake() => {}
        }
    }

    /// Whether all that was asked for has been answered.
    pub(super) fn is_settled(&self) -> bool {
        !self.auditor.is_behind() && self.listing.is_idle() && self.inquiries.is_idle()
    }

    /// What it is unable to look at, and why.
    pub(super) fn problems(&self) -> Vec<String> {
        self.inquiries.problems()
    }
}
