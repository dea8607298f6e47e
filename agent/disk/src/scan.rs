//! Reconstructs the directories from the disk, with no help from drivers or the API server.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use mountwarden_core::{
    DirName, Found, Note, PodUid, RecordFault, Stage, Target, VolumeDir, VolumeMode,
};
use rustix::fs::FileType;

use crate::{
    Disk, Error, GlobalPath, KubeletPath, Result,
    dir::{Dir, Kind},
    layout::{
        self, CSI, DEVICES, MAPS, POD_DEVICES, POD_VOLUMES, PODS, PUBLISH, STAGING, VolumeEntry,
    },
    record::{self, RecordResult},
};

/// The directories in a root.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Scan {
    /// Each directory that is on disk or has a call pending, once and in order.
    pub volume_dirs: Vec<(VolumeDir, Found)>,
    /// The entries that could not be read or understood. None of them hides another.
    pub problems: Vec<Error>,
}

impl Disk {
    /// Finds every directory.
    pub fn scan(&self) -> Scan {
        let mut search = Search::default();
        let root = search.note(self.root()).flatten();
        if let Some(root) = &root {
            search.root(root);
            if self.manages() {
                search.own_mount_points(root);
            }
        }
        match self.notes.read() {
            Ok(pending) => search.volume_dirs.extend(pending),
            Err(error) => search.problems.push(error),
        }
        let (volume_dirs, problems) = search.finish();
        let found = |volume_dir| {
            let found = match &root {
                Some(root) => self.inspect_in(root, &volume_dir),
                None => self.inspect(&volume_dir),
            };
            Some((volume_dir, found?))
        };
        Scan { volume_dirs: volume_dirs.into_iter().filter_map(found).collect(), problems }
    }

    /// What the disk holds for one directory: `None` if it is not there and nothing is noted of it.
    /// The notes come from memory, as a [`scan`](Self::scan) read them or this process made them.
    pub fn inspect(&self, volume_dir: &VolumeDir) -> Option<Found> {
        match self.root() {
            Ok(Some(root)) => self.inspect_in(&root, volume_dir),
            absent => found(absent.map(|_| None), self.notes.of(volume_dir)),
        }
    }

    fn inspect_in(&self, root: &Dir, volume_dir: &VolumeDir) -> Option<Found> {
        let found = found(self.read_record(root, volume_dir), self.notes.of(volume_dir))?;
        Some(Found { is_symlink: self.is_symlink(root, volume_dir), ..found })
    }

    /// Whether a driver has published a filesystem as a symlink. The name is not looked up, so a
    /// mount on it is untouched. A manager takes only a mount as proof.
    fn is_symlink(&self, root: &Dir, volume_dir: &VolumeDir) -> bool {
        let is_target =
            matches!(volume_dir, VolumeDir::Target(it) if it.mode == VolumeMode::Filesystem);
        let VolumeEntry { dir, name } = VolumeEntry::of(volume_dir);
        let entries = || root.descend(dir).ok()??.entries().ok();
        is_target
            && !self.manages()
            && entries()
                .is_some_and(|all| all.iter().any(|(it, kind)| it == name && kind.is_symlink()))
    }

    fn read_record(&self, root: &Dir, volume_dir: &VolumeDir) -> Result<Option<RecordResult>> {
        let _shared = self.lock_shared(volume_dir)?;
        // A filesystem volume is on disk exactly if the directory of its record is.
        let by_dir = volume_dir.mode() == Some(VolumeMode::Filesystem);
        if !by_dir && !is_on_disk(root, volume_dir)? {
            return Ok(None);
        }
        let dir = layout::record_dir(volume_dir).map_or(Ok(None), |dir| root.descend(dir))?;
        Ok(dir
            .map(|dir| record::read(&dir, volume_dir))
            .or((!by_dir).then_some(Err(RecordFault::Missing))))
    }
}

fn found(reading: Result<Option<RecordResult>>, note: Option<Note>) -> Option<Found> {
    let reading =
        reading.unwrap_or_else(|error| Some(Err(RecordFault::Unreadable(error.to_string()))));
    Some(match reading.or_else(|| note.is_some().then_some(Err(RecordFault::Missing)))? {
        Ok((record, node)) => Found { record: Ok(record), node, note, is_symlink: false },
        Err(fault) => Found { record: Err(fault), node: None, note, is_symlink: false },
    })
}

fn is_on_disk(root: &Dir, volume_dir: &VolumeDir) -> Result<bool> {
    let has = |entry: VolumeEntry| entry.exists(root);
    Ok(match volume_dir {
        // A pod's directory is no mount point, and listing all pods for each would be slow.
        VolumeDir::Pod(pod) => {
            root.descend(PODS)?.map_or(Ok(None), |pods| pods.kind(pod.as_str()))?.is_some()
        }
        VolumeDir::Target(target @ Target { mode: VolumeMode::Block, .. }) => {
            has(VolumeEntry::map(target))?
                || has(VolumeEntry::target(target))?
                || has(VolumeEntry::link(target))?
        }
        // Once a block volume has no target, its shared files count as its stage.
        VolumeDir::Stage(Stage::Block(volume)) => {
            let mut shared = [layout::block_dir(volume), layout::publish_dir(volume)].into_iter();
            let any = shared
                .try_fold(false, |any, dir| root.descend(dir).map(|dir| any || dir.is_some()));
            has(VolumeEntry::of(volume_dir))? || (any? && block_users(root, volume)?.is_empty())
        }
        _ => root.descend(VolumeEntry::of(volume_dir).dir)?.is_some(),
    })
}

/// The directories of a block volume that have files of their own in the CSI plugin's directory.
pub(crate) fn block_users(root: &Dir, volume: &DirName) -> Result<BTreeSet<VolumeDir>> {
    let mut users = BTreeSet::new();
    for dir in [layout::block_dir(volume).join(MAPS), layout::publish_dir(volume)] {
        let pods = root.descend(dir)?.map_or(Ok(Vec::new()), |dir| dir.names())?;
        let target = |pod: &str| layout::target(pod, volume.as_str(), VolumeMode::Block);
        users.extend(pods.iter().filter_map(|pod| target(pod.to_str()?)).map(VolumeDir::from));
    }
    if VolumeEntry::block_stage(volume).exists(root)? {
        users.insert(Stage::Block(volume.clone()).into());
    }
    Ok(users)
}

pub(crate) fn mount_points_of(root: &Dir, pod: &PodUid) -> Result<Vec<PathBuf>> {
    let (volumes, mut found) = (layout::pod_volumes_dir(pod), Vec::new());
    let names = |path: &Path| root.descend(path)?.map_or(Ok(Vec::new()), |dir| dir.names());
    for plugin in names(&volumes)?.into_iter().map(|name| volumes.join(name)) {
        if is_mountable(&plugin.join("any")) {
            found.extend(names(&plugin)?.into_iter().map(|name| plugin.join(name)));
        }
    }
    Ok(found)
}

/// Whether a path is a mount point of a plugin whose volumes the agent can mount.
pub(crate) fn is_mountable(inside: &Path) -> bool {
    match KubeletPath::of(inside) {
        Some(KubeletPath::Volume(_, it, _) | KubeletPath::Global(GlobalPath::Mount(it, _))) => {
            it.only_mounts() || it.flex_driver().is_some()
        }
        _ => false,
    }
}

/// Which entries of a directory count.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Directories,
    Anything,
}

/// Gathers the directories that may be on disk, by name alone.
#[derive(Default)]
struct Search {
    volume_dirs: BTreeSet<VolumeDir>,
    pods: Vec<PodUid>,
    problems: Vec<Error>,
}

impl Search {
    fn root(&mut self, root: &Dir) {
        for pod in self.list(root, PODS.as_ref(), Expect::Directories, |pod| PodUid::new(pod).ok())
        {
            if pod.as_str() != layout::LOST_AND_FOUND {
                self.pod(root, pod);
            }
        }
        for group in
            self.list(root, CSI.as_ref(), Expect::Directories, |name| Some(name.to_owned()))
        {
            if group == DEVICES {
                self.devices(root);
            } else {
                let stage = |dir: &str| layout::stage(&group, dir);
                self.add(root, &Path::new(CSI).join(&group), Expect::Directories, stage);
            }
        }
    }

    fn pod(&mut self, root: &Dir, pod: PodUid) {
        let (dir, uid) = (layout::pod_dir(&pod), pod.as_str());
        let target = |mode| move |volume: &str| layout::target(uid, volume, mode);
        self.add(root, &dir.join(POD_VOLUMES), Expect::Directories, target(VolumeMode::Filesystem));
        self.add(root, &dir.join(POD_DEVICES), Expect::Anything, target(VolumeMode::Block));
        self.pods.push(pod);
    }

    /// A pod's own directory stands for the volumes that a manager mounts itself.
    fn own_mount_points(&mut self, root: &Dir) {
        let has_any = |pod: &&PodUid| mount_points_of(root, pod).is_ok_and(|it| !it.is_empty());
        self.volume_dirs.extend(self.pods.iter().filter(has_any).cloned().map(VolumeDir::Pod));
    }

    fn devices(&mut self, root: &Dir) {
        let devices = layout::devices_dir();
        let mut volumes = BTreeSet::new();
        let dirs: [PathBuf; 3] = [devices.join(STAGING), devices.join(PUBLISH), devices];
        for dir in dirs {
            volumes
                .extend(self.list(root, &dir, Expect::Directories, |name| DirName::new(name).ok()));
        }
        for volume in volumes.into_iter().filter(|volume| !layout::is_reserved(volume)) {
            let target = |pod: &str| layout::target(pod, volume.as_str(), VolumeMode::Block);
            self.add(root, &layout::block_dir(&volume).join(MAPS), Expect::Anything, target);
            self.add(root, &layout::publish_dir(&volume), Expect::Anything, target);
            self.volume_dirs.insert(Stage::Block(volume).into());
        }
    }

    fn add<T: Into<VolumeDir>>(
        &mut self,
        root: &Dir,
        dir: &Path,
        expect: Expect,
        parse: impl Fn(&str) -> Option<T>,
    ) {
        let volume_dirs = self.list(root, dir, expect, parse);
        self.volume_dirs.extend(volume_dirs.into_iter().map(T::into));
    }

    /// The entries of a directory, as `parse` takes their names. The rest are problems.
    fn list<T>(
        &mut self,
        root: &Dir,
        path: &Path,
        expect: Expect,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Vec<T> {
        let Some(dir) = self.note(root.descend(path)).flatten() else { return Vec::new() };
        let entries = self.note(dir.entries()).unwrap_or_default();
        let check = |(name, listed_as): (OsString, FileType)| {
            let path = || dir.path().join(&name);
            let parsed = name.to_str().and_then(&parse).ok_or_else(|| Error::OddName(path()))?;
            if expect == Expect::Anything || listed_as == FileType::Directory {
                return Ok(parsed);
            }
            match dir.kind(&name) {
                Ok(Some(kind)) if !matches!(kind, Kind::Directory | Kind::Mount) => {
                    Err(Error::NotADirectory(path()))
                }
                _ => Ok(parsed),
            }
        };
        entries.into_iter().filter_map(|entry| self.note(check(entry))).collect()
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problems.push(error)).ok()
    }

    fn finish(mut self) -> (BTreeSet<VolumeDir>, Vec<Error>) {
        let with_volumes: BTreeSet<_> =
            self.volume_dirs.iter().filter_map(VolumeDir::pod).cloned().collect();
        let bare = self.pods.into_iter().filter(|pod| !with_volumes.contains(pod));
        self.volume_dirs.extend(bare.map(VolumeDir::Pod));
        (self.volume_dirs, self.problems)
    }
}
