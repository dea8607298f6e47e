//! Draws conclusions from the stores before any plan is made: which volume a site without a record
//! belongs to, and whether an inherited site can be taken as set up.

use super::{Changed, Reconciler};
use crate::{
    DirName, Lifecycle, OwnershipPolicy, Position, Record, Site, Stage, Time, VolumeId, VolumeMode,
    node::Node,
    store::{Entry, Phase, Progress, Standing},
};

impl Reconciler {
    /// Marks a site as changed if its identity is unknown.
    pub(super) fn suspect(&mut self, site: Site) {
        if self.node.recorded.anonymous().contains(&site) {
            self.changed.sites.insert(site);
        }
    }

    pub(super) fn learn(&mut self, now: Time) {
        // One identity can lead to the next: a claim to its target, and that to its stage.
        while let found @ [_, ..] = self.new_identities().as_slice() {
            for (site, record) in found {
                self.node.recorded.identify(site, record.clone());
                self.touch(site);
                self.hasten(site);
            }
        }
        self.changed.sites.clone().iter().for_each(|site| self.expect_stage_mount(site));
        self.spread();
        self.changed.sites.clone().iter().for_each(|site| self.adopt(now, site));
    }

    fn new_identities(&mut self) -> Vec<(Site, Record)> {
        // News of a stage may explain a target of which only a subPath bind is left.
        if !self.changed.throughout.is_empty() {
            let Node { recorded, mounted, .. } = &self.node;
            let bound = recorded.anonymous().iter().filter(|s| mounted.has(s, Position::SubPath));
            self.changed.sites.extend(bound.cloned());
        }
        let suspects = self.changed.sites.intersection(self.node.recorded.anonymous());
        suspects.filter_map(|site| Some((site.clone(), identify(&self.node, site)?))).collect()
    }

    /// Carries news of volumes over to their sites.
    fn spread(&mut self) {
        let (node, Changed { sites, volumes, throughout, .. }) = (&self.node, &mut self.changed);
        for volume in volumes.union(throughout) {
            sites.extend(node.recorded.stages_of(volume).cloned());
        }
        for volume in &*throughout {
            sites.extend(node.recorded.targets_of(volume).cloned());
            for want in node.desired.wants_of(volume) {
                sites.insert(want.spec.target(&want.pod.info.uid).into());
                sites.extend(node.stage_of(want.spec).map(Site::from));
                // Another name for the same block volume may have had a place of its own in mind.
                if want.spec.mode == VolumeMode::Block {
                    sites.insert(Stage::of(want.spec).into());
                }
            }
        }
    }

    /// Learns that a volume's stage is meant to hold a mount: it has one, or its bare directory
    /// was published.
    fn expect_stage_mount(&mut self, site: &Site) {
        let bare = self.node.bare_bind(site).cloned().map(Site::from);
        let shown = matches!(site, Site::Stage(_)) && self.node.mounted.holds_volume(site);
        if !shown && bare.is_none() {
            return;
        }
        let id = self.node.volume_at(site).cloned();
        if let Some(volume) = id.and_then(|id| self.node.volumes.get_mut(&id)) {
            volume.stage_mounts = true;
        }
        if let Some(stage) = bare.filter(|stage| !self.node.mounted.holds_volume(stage)) {
            self.lose(&stage);
            self.touch(&stage);
        }
    }

    /// Takes a wanted site that someone else set up as it is, if the kernel shows it so.
    fn adopt(&mut self, now: Time, site: &Site) {
        let node = &self.node;
        let open = |entry: &Entry| match entry.phase {
            Phase::Inherited => true,
            // An observer makes no call that could resolve a doubt.
            phase => !node.manages() && !matches!(phase, Phase::Up(_)),
        };
        let repair = self.tasks.get(site).and_then(|task| task.operation.as_ref());
        if !node.recorded.get(site).is_some_and(open) || repair.is_some_and(|it| it.sets_up()) {
            return;
        }
        let Some(want) = node.want_at(site) else { return };
        let spec = want.spec;
        let mounted = node.mounted.holds_volume(site) && node.bare_bind(site).is_none();
        let progress = match site {
            Site::Stage(_) if mounted => Progress::Settled(now),
            Site::Stage(_) if node.manages() => return,
            Site::Stage(_) if node.volumes.get(&spec.id).is_some_and(|v| v.stage_mounts) => return,
            Site::Stage(_) => Progress::Settled(now),
            _ if !node.manages() && node.shows(site, spec) => Progress::Settled(now),
            _ if !node.manages() || !mounted => return,
            _ if spec.mode == VolumeMode::Block => Progress::Mapping,
            // The walk changes the top directory last, so that one tells whether it ended.
            _ if spec.ownership.is_some() && !want.pod.running => {
                Progress::Owning(Some(OwnershipPolicy::OnRootMismatch))
            }
            _ => Progress::Settled(now),
        };
        if let Some(entry) = self.node.recorded.get_mut(site) {
            entry.phase = Phase::Up(progress);
            if matches!(progress, Progress::Settled(_)) {
                entry.standing = Standing::Serving;
            }
        }
    }
}

/// The identity of a site that has no record, if the other sources give exactly one answer.
fn identify(node: &Node, site: &Site) -> Option<Record> {
    match site {
        Site::Target(target) => {
            match node.desired.known(&target.pod).and_then(|p| p.spec_at(target)) {
                Some(spec) => Some(Record::from(&**spec)),
                None => by_content(node, site),
            }
        }
        Site::Stage(stage @ Stage::Hashed(..)) => node.homes.get(stage).map(|id| Record {
            volume: id.clone(),
            lifecycle: Lifecycle::Persistent,
            selinux_label: node.desired.wants_of(id).find_map(|w| w.spec.selinux_label.clone()),
        }),
        Site::Stage(stage @ (Stage::Legacy(name) | Stage::Block(name))) => {
            let specs = node.desired.all_known().flat_map(|pod| pod.specs());
            let named = specs.filter(|spec| {
                (&spec.dir, spec.mode, spec.lifecycle)
                    == (name, stage.mode(), Lifecycle::Persistent)
            });
            only(named.map(|spec| Record::from(&**spec))).or_else(|| by_content(node, site))
        }
        Site::Pod(_) => None,
    }
}

/// A target and a stage that show the same files are one volume, and so are two targets of one
/// name. But two volumes can show one network share, so any sign of a second one gives no answer.
fn by_content(node: &Node, site: &Site) -> Option<Record> {
    let sharing = || node.mounted.sharing(site).chain(node.mounted.behind_subpaths(site));
    let identity = |other: &Site| {
        let record = node.recorded.get(other)?.identity()?;
        (record.lifecycle == Lifecycle::Persistent).then(|| record.clone())
    };
    let own_name = name_of(site);
    let namesakes = sharing().filter(|other| own_name.is_some() && name_of(other) == own_name);
    if let Some(record) = only(namesakes.filter_map(identity)) {
        return Some(record);
    }
    let stages = || sharing().filter(|other| other.pod().is_none());
    let (Site::Target(_), Some(own_name)) = (site, own_name) else { return None };
    let record = only(stages().filter_map(identity))?;
    let is_other_volume = |stage: &Site| node.volume_at(stage) != Some(&record.volume);
    let has_other_name = names_of(node, &record.volume).any(|name| name != own_name);
    (!has_other_name && !stages().any(is_other_volume)).then_some(record)
}

/// The name of the PersistentVolume, where the path has it.
fn name_of(site: &Site) -> Option<&DirName> {
    match site {
        Site::Target(target) => Some(&target.dir),
        Site::Stage(Stage::Legacy(name) | Stage::Block(name)) => Some(name),
        Site::Stage(Stage::Hashed(..)) | Site::Pod(_) => None,
    }
}

/// The names of the PersistentVolumes that are known to stand for a volume.
fn names_of<'a>(node: &'a Node, id: &'a VolumeId) -> impl Iterator<Item = &'a DirName> {
    let recorded = node.recorded.targets_of(id).chain(node.recorded.stages_of(id));
    recorded.filter_map(name_of).chain(node.desired.wants_of(id).map(|want| &want.spec.dir))
}

/// The one volume that all these records name.
fn only(records: impl Iterator<Item = Record>) -> Option<Record> {
    let mut records: Vec<_> = records.collect();
    let last = records.pop()?;
    records.iter().all(|record| record.volume == last.volume).then_some(last)
}
