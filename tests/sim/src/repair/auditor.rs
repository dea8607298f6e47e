//! A stand-in for the auditors and the probes. It sees the truth, but only a while after a change.

use mountwarden_core::{
    AuditReport, Certainty,
    FindingKind::{self, *},
    Input, Life, Location, LostMount, Observation, VolumeDir,
};

use super::{
    agent::{content, path},
    cast::Plugin,
    kernel::{Dir, Shows},
    world::World,
};

impl World {
    pub(super) fn audit(&mut self, changed: bool) {
        let Some(agent) = &mut self.agent else { return };
        if changed && agent.next_audit.is_none() {
            agent.next_audit = Some(self.now + self.rng.u64(1..10_000));
        }
        if agent.next_audit.take_if(|at| *at <= self.now).is_none() {
            return;
        }
        self.list_root();
        let in_use = self.in_use.iter().filter_map(|&volume| self.cast.volumes[volume].id());
        self.tell(Input::VolumesInUse(in_use.cloned().collect()));
        let dirs = self.disk.keys().copied();
        let observations = Vec::from_iter(dirs.flat_map(|dir| self.observe(dir)));
        if let Some(agent) = self.agent.as_mut().filter(|agent| agent.observations != observations)
        {
            agent.observations = observations.clone();
            self.tell(Input::Observed(AuditReport { scope: "all".into(), observations }));
        }
    }

    /// Has the reconciler read again each directory that is not as it thinks.
    fn list_root(&mut self) {
        let Some(agent) = &self.agent else { return };
        let found = self.disk.keys().filter_map(|&dir| self.volume_dir(dir).zip(self.inspect(dir)));
        let of_pod = |&pod: &usize| {
            Some((VolumeDir::Pod(self.pods[pod].uid.clone()), self.inspect_pod(pod)?))
        };
        let differing = found
            .chain(self.ledger.opt_outs.iter().filter_map(of_pod))
            .filter(|(volume_dir, found)| !agent.core.agrees(volume_dir, found))
            .map(|it| it.0);
        let is_gone = |volume_dir: &&_| match self.dir(volume_dir) {
            Some(dir) => !self.disk.contains_key(&dir),
            None => self.pod_of(volume_dir).and_then(|pod| self.inspect_pod(pod)).is_none(),
        };
        for volume_dir in
            Vec::from_iter(differing.chain(agent.core.dirs().filter(is_gone).cloned()))
        {
            self.tell(Input::Suspect(volume_dir));
        }
    }

    pub(super) fn location(&self, dir: Dir) -> Location {
        self.volume_dir(dir).map_or_else(|| Location::Path(path(dir)), Location::VolumeDir)
    }

    fn observe(&self, dir: Dir) -> Vec<Observation> {
        let volume = &self.cast.volumes[dir.volume()];
        let seen = |kind: FindingKind, certainty| Observation {
            pod: dir.pod().map(|pod| self.pods[pod].uid.clone()),
            mount: self.kernel.top(dir).map(|top| top.id),
            unmountable: kind == OrphanMount,
            server: volume.is_remote.then(|| volume.share.to_string()),
            plugin: volume.spec.is_none().then(|| format!("{:?}", volume.plugin)),
            lost: self
                .lost(dir)
                .filter(|_| matches!(kind, MissingMount | MissingStage))
                .map(Box::new),
            holds_mount: certainty == Certainty::Remark && kind != DeadMount,
            ..Observation::new(kind, self.location(dir), certainty, String::new())
        };
        let faults = match dir.pod() {
            Some(pod) => self.observe_target(dir, pod),
            None => self.observe_stage(dir),
        };
        faults
            .into_iter()
            .filter(|(is_so, ..)| *is_so)
            .map(|(_, kind, certainty)| seen(kind, certainty))
            .collect()
    }

    /// The running pod whose spec describes a volume, and what its container still has of it.
    fn lost(&self, dir: Dir) -> Option<LostMount> {
        let volume = dir.volume();
        let pod = dir.pod().or_else(|| self.users_of(volume).find(|&it| self.pods[it].runs()))?;
        let had = self.in_container(Dir::Target { pod, volume }).map(content);
        let (pod, dir) = (self.pods[pod].uid.clone(), self.cast.volumes[volume].name.to_string());
        Some(LostMount { pod, dir, had })
    }

    fn observe_target(&self, dir: Dir, pod: usize) -> Vec<(bool, FindingKind, Certainty)> {
        use Certainty::*;
        let (volume, shown) = (dir.volume(), self.kernel.shown(dir));
        let listed = self.agent.as_ref().and_then(|agent| agent.pods.get(&pod)).map(|it| it.life);
        let runs = self.pods[pod].runs() && listed.is_some();
        let (active, mounted) = (listed == Some(Life::Active), self.kernel.top(dir).is_some());
        let other = self.cast.driver_of(volume).is_none();
        let stale = mounted && self.in_container(dir).is_some_and(|has| has != shown);
        let held = mounted && self.held.contains(&dir);
        vec![
            (self.has_files(dir), StrayData, Certain),
            (active && runs && self.is_dead(dir), DeadMount, Certain),
            (active && stale, StaleContainer, Certain),
            (held, OrphanMount, Remark),
            (held, StuckTeardown, Remark),
            (other && runs && !mounted, MissingMount, Certain),
            (other && matches!(shown, Shows::Bare(Dir::Stage(_))), WrongDevice, Certain),
            (other && mounted && listed.is_none(), OrphanMount, Passing),
            (other && mounted && listed.is_some() && !active && !runs, StuckTeardown, Passing),
        ]
    }

    fn observe_stage(&self, dir: Dir) -> Vec<(bool, FindingKind, Certainty)> {
        let volume = dir.volume();
        let is_fc = self.cast.volumes[volume].plugin == Plugin::Fc;
        let unused = !self.is_wanted(volume) && !self.kernel.has_references(dir);
        vec![
            (self.is_dead(dir), DeadMount, Certainty::Remark),
            (is_fc && self.kernel.top(dir).is_some() && unused, OrphanStage, Certainty::Passing),
            (
                is_fc && self.kernel.top(dir).is_none() && self.lost(dir).is_some(),
                MissingStage,
                Certainty::Certain,
            ),
        ]
    }
}
