//! Draws conclusions from the stores before any plan is made: which volume a directory without a
//! record belongs to, and whether an inherited directory can be taken as set up.

use std::ffi::OsStr;

use super::{Dirty, Reconciler};
use crate::{
    DirName, Lifecycle, Mode, OwnershipPolicy, Position, Record, Stage, Time, VolumeDir, VolumeId,
    VolumeMode,
    store::{Entry, Phase, Progress, Readiness},
    world::WorldState,
};

/// Where Trident mounts a volume while it grows it. An agent that starts then has no history to
/// tell that from a stage.
pub(super) const TRIDENT_RESIZE: &str = "tmp_mnt";

impl Reconciler {
    /// Marks a directory as dirty if its identity is unknown.
    pub(super) fn suspect(&mut self, dir: VolumeDir) {
        if self.node.recorded.anonymous().contains(&dir) {
            self.dirty.dirs.insert(dir);
        }
    }

    pub(super) fn reconstruct(&mut self, now: Time) {
        // One identity can lead to the next: a claim to its target, and that to its stage.
        while let found @ [_, ..] = self.new_identities().as_slice() {
            for (dir, record) in found {
                self.node.recorded.identify(dir, record.clone());
                self.mark_dirty(dir);
                self.skip_backoff(dir);
            }
        }
        self.dirty.dirs.clone().iter().for_each(|dir| self.expect_stage_mount(dir));
        self.mark_dirs_of_dirty_volumes();
        self.dirty.dirs.clone().iter().for_each(|dir| self.adopt(now, dir));
    }

    fn new_identities(&mut self) -> Vec<(VolumeDir, Record)> {
        // A change to a stage may explain a target of which only a subPath bind is left.
        if !self.dirty.throughout.is_empty() {
            let WorldState { recorded, mounted, .. } = &self.node;
            let bound = recorded.anonymous().iter().filter(|s| mounted.has(s, Position::SubPath));
            self.dirty.dirs.extend(bound.cloned());
        }
        let suspects = self.dirty.dirs.intersection(self.node.recorded.anonymous());
        suspects.filter_map(|dir| Some((dir.clone(), identify(&self.node, dir)?))).collect()
    }

    /// Marks the directories of each dirty volume as dirty.
    fn mark_dirs_of_dirty_volumes(&mut self) {
        let (node, Dirty { dirs, volumes, throughout, .. }) = (&self.node, &mut self.dirty);
        for volume in volumes.union(throughout) {
            dirs.extend(node.recorded.stages_of(volume).cloned());
        }
        for volume in &*throughout {
            dirs.extend(node.recorded.targets_of(volume).cloned());
            for want in node.desired.wants_of(volume) {
                dirs.insert(want.spec.target(&want.pod.info.uid).into());
                dirs.extend(node.stage_of(want.spec).map(VolumeDir::from));
                // Another name for the same block volume would be staged in another directory.
                if want.spec.mode == VolumeMode::Block {
                    dirs.insert(Stage::of(want.spec).into());
                }
            }
        }
    }

    /// Learns whether a volume's stage is meant to hold a mount: it has one, or its bare directory
    /// was published.
    fn expect_stage_mount(&mut self, dir: &VolumeDir) {
        let bare = self.node.bare_bind(dir).cloned().map(VolumeDir::from);
        let Some(id) = self.node.volume_at(dir).cloned() else { return };
        let WorldState { mounted, recorded, volumes, config, .. } = &mut self.node;
        let Some(volume) = volumes.get_mut(&id) else { return };
        let has_mount = |dir| mounted.has(dir, Position::At);
        let is_published = recorded.targets_of(&id).any(has_mount);
        let is_staged = recorded.stages_of(&id).any(has_mount);
        volume.stage_mounts |= bare.is_some() || is_staged;
        let below = recorded.stages_of(&id).find_map(|it| mounted.at(it, Position::Below).next());
        match below.filter(|mount| !is_staged && !mount.path.ends_with(TRIDENT_RESIZE)) {
            // A mount below the staging directory is the stage only if pods are given it. A manager
            // must not publish from a lost stage, so it takes any such mount for one.
            Some(mount)
                if config.mode == Mode::Manage || is_published && !volume.published_unstaged =>
            {
                volume.stage_mounts = true;
                volume.stage_subdir =
                    mount.path.file_name().and_then(OsStr::to_str).map(Into::into);
            }
            Some(_) => {}
            None => volume.published_unstaged = is_published && !volume.stage_mounts,
        }
        if let Some(stage) = bare.filter(|stage| !self.node.mounted.holds_volume(stage)) {
            self.mark_lost(&stage);
            self.mark_dirty(&stage);
        }
    }

    /// Takes a wanted directory that someone else set up as it is, if the kernel shows it so.
    fn adopt(&mut self, now: Time, dir: &VolumeDir) {
        let node = &self.node;
        let open = |entry: &Entry| match entry.phase {
            Phase::Inherited => true,
            // An observer makes no call that could resolve a doubt.
            phase => !node.manages() && !matches!(phase, Phase::Up(_)),
        };
        let repair = self.tasks.get(dir).and_then(|task| task.operation.as_ref());
        if !node.recorded.get(dir).is_some_and(open) || repair.is_some_and(|it| it.sets_up()) {
            return;
        }
        let Some(want) = node.want_at(dir) else { return };
        let spec = want.spec;
        let mounted = node.mounted.holds_volume(dir) && node.bare_bind(dir).is_none();
        let progress = match dir {
            VolumeDir::Stage(_) if mounted => Progress::Settled(now),
            VolumeDir::Stage(_) if node.manages() => return,
            VolumeDir::Stage(_) if node.volumes.get(&spec.id).is_some_and(|v| v.stage_mounts) => {
                return;
            }
            VolumeDir::Stage(_) => Progress::Settled(now),
            _ if !node.manages() && node.shows(dir, spec) => Progress::Settled(now),
            _ if !node.manages() || !mounted => return,
            _ if spec.mode == VolumeMode::Block => Progress::Mapping,
            // The walk changes the top directory last, so that one tells whether it ended.
            _ if spec.ownership.is_some() && !want.pod.running => {
                Progress::Owning(Some(OwnershipPolicy::OnRootMismatch))
            }
            _ => Progress::Settled(now),
        };
        if let Some(entry) = self.node.recorded.get_mut(dir) {
            entry.phase = Phase::Up(progress);
            if matches!(progress, Progress::Settled(_)) {
                entry.readiness = Readiness::Serving;
            }
        }
    }
}

/// The identity of a directory that has no record, if the other sources give exactly one answer.
fn identify(node: &WorldState, dir: &VolumeDir) -> Option<Record> {
    match dir {
        VolumeDir::Target(target) => {
            match node.desired.indexed(&target.pod).and_then(|p| p.spec_at(target)) {
                Some(spec) => Some(Record::from(&**spec)),
                None => by_content(node, dir),
            }
        }
        VolumeDir::Stage(stage @ Stage::Hashed(..)) => {
            node.hashed_stages.get(stage).map(|id| Record {
                volume: id.clone(),
                lifecycle: Lifecycle::Persistent,
                selinux_label: node.desired.wants_of(id).find_map(|w| w.spec.selinux_label.clone()),
            })
        }
        VolumeDir::Stage(stage @ (Stage::Legacy(name) | Stage::Block(name))) => {
            let specs = node.desired.all_known().flat_map(|pod| pod.specs());
            let named = specs.filter(|spec| {
                (&spec.dir, spec.mode, spec.lifecycle)
                    == (name, stage.mode(), Lifecycle::Persistent)
            });
            only(named.map(|spec| Record::from(&**spec))).or_else(|| by_content(node, dir))
        }
        VolumeDir::Pod(_) => None,
    }
}

/// A target and a stage that show the same files are one volume, and so are two targets of one
/// name. But two volumes can show one network share, so any sign of a second one gives no answer.
fn by_content(node: &WorldState, dir: &VolumeDir) -> Option<Record> {
    let sharing = || node.mounted.sharing(dir).chain(node.mounted.behind_subpaths(dir));
    let identity = |other: &VolumeDir| {
        let record = node.recorded.get(other)?.identity()?;
        (record.lifecycle == Lifecycle::Persistent).then(|| record.clone())
    };
    let own_name = name_of(dir);
    let namesakes = sharing().filter(|other| own_name.is_some() && name_of(other) == own_name);
    if let Some(record) = only(namesakes.filter_map(identity)) {
        return Some(record);
    }
    let stages = || sharing().filter(|other| other.pod().is_none());
    let (VolumeDir::Target(_), Some(own_name)) = (dir, own_name) else { return None };
    let record = only(stages().filter_map(identity))?;
    let is_other_volume = |stage: &VolumeDir| node.volume_at(stage) != Some(&record.volume);
    let has_other_name = names_of(node, &record.volume).any(|name| name != own_name);
    (!has_other_name && !stages().any(is_other_volume)).then_some(record)
}

/// The name of the PersistentVolume, where the path has it.
fn name_of(dir: &VolumeDir) -> Option<&DirName> {
    match dir {
        VolumeDir::Target(target) => Some(&target.dir),
        VolumeDir::Stage(Stage::Legacy(name) | Stage::Block(name)) => Some(name),
        VolumeDir::Stage(Stage::Hashed(..)) | VolumeDir::Pod(_) => None,
    }
}

/// The names of the PersistentVolumes that are known to stand for a volume.
fn names_of<'a>(node: &'a WorldState, id: &'a VolumeId) -> impl Iterator<Item = &'a DirName> {
    let recorded = node.recorded.targets_of(id).chain(node.recorded.stages_of(id));
    recorded.filter_map(name_of).chain(node.desired.wants_of(id).map(|want| &want.spec.dir))
}

/// The one volume that all these records name.
fn only(records: impl Iterator<Item = Record>) -> Option<Record> {
    let mut records: Vec<_> = records.collect();
    let last = records.pop()?;
    records.iter().all(|record| record.volume == last.volume).then_some(last)
}
