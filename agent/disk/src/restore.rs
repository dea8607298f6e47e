//! Writes what must be on disk before a driver is called.

use std::path::{Path, PathBuf};

use mountwarden_core::{Record, Stage, Target, VolumeDir, VolumeMode};

use crate::{
    Disk, Error, RECORD_LIMIT, Result,
    dir::{DIR_MODE, Dir, Kind, SmallFile, retry_on_removal},
    disk::RecordVersion,
    layout::{self, RECORD, VolumeEntry},
    parse_record, render_record,
    rescue::Rescue,
    scan::block_users,
};

/// A record's file, and what that reads back as.
struct Rendered {
    bytes: Vec<u8>,
    wanted: Record,
}

impl Disk {
    /// Makes a volume's directories and record durable. An equal record is not written again.
    ///
    /// It creates a staging directory, but no publish target: that is the driver's to make. A
    /// repair creates no directory, since kubelet may just have removed it.
    pub fn restore(&self, volume_dir: &VolumeDir, record: &Record) -> Result<()> {
        if !self.repairs() {
            return self.write_ahead(volume_dir, record);
        }
        let (root, _shared) = (self.managed_root()?, self.lock_shared(volume_dir)?);
        let (path, content) = self.render(volume_dir, record)?;
        let dir = root.descend(&path)?.ok_or_else(|| root.missing(path))?;
        self.write_record(&root, &dir, volume_dir, &content)
    }

    fn write_ahead(&self, volume_dir: &VolumeDir, record: &Record) -> Result<()> {
        let root = self.managed_root()?;
        let _shared = self.lock_shared(volume_dir)?;
        let (path, content) = self.render(volume_dir, record)?;
        if self.is_still_durable(&root, volume_dir, &path, &content) {
            return Ok(());
        }
        self.durable().remove(volume_dir);
        retry_on_removal(|| {
            // The record comes first, so that whatever a crash leaves has an identity.
            let dir = root.create_and(&path, DIR_MODE, |dir| {
                self.write_record(&root, dir, volume_dir, &content)
            })?;
            create_entries(&root, &dir, volume_dir)
        })?;
        self.durable().extend(
            self.record_version(&root, volume_dir, &path)
                .map(|record_version| (volume_dir.clone(), record_version)),
        );
        Ok(())
    }

    /// Whether the record is still as this run wrote and synced it, as it mostly is at teardown.
    fn is_still_durable(
        &self,
        root: &Dir,
        volume_dir: &VolumeDir,
        path: &Path,
        content: &Rendered,
    ) -> bool {
        let known = self.durable().get(volume_dir).copied();
        let reads = |dir: Dir| matches!(dir.read(RECORD, RECORD_LIMIT), Ok(SmallFile::Content(it)) if it == content.bytes);
        known.is_some()
            && known == self.record_version(root, volume_dir, path)
            && root.descend(path).ok().flatten().is_some_and(reads)
    }

    /// The record's version. Only a complete filesystem directory that this agent manages has one.
    fn record_version(
        &self,
        root: &Dir,
        volume_dir: &VolumeDir,
        path: &Path,
    ) -> Option<RecordVersion> {
        volume_dir.mode().filter(|&mode| mode == VolumeMode::Filesystem && !self.repairs())?;
        let dir = root.descend(path).ok()??;
        if matches!(volume_dir, VolumeDir::Stage(_)) {
            dir.kind(VolumeEntry::of(volume_dir).name)
                .ok()?
                .filter(|it| matches!(it, Kind::Directory | Kind::Mount))?;
        }
        let stat = dir.inode(RECORD).ok()??.stat;
        Some((stat.st_ino, stat.st_ctime, stat.st_ctime_nsec))
    }

    /// Gets ready for a call: restores the record, and notes that a call is pending.
    ///
    /// With `rescue`, it also moves whatever lies at the directory's path, or beneath the mount
    /// there, to a new directory, which it returns. If it fails, the driver must not be called.
    pub fn prepare(
        &self,
        volume_dir: &VolumeDir,
        record: &Record,
        rescue: bool,
    ) -> Result<Option<PathBuf>> {
        if self.repairs() {
            if rescue {
                self.refuse_strays(volume_dir)?;
                if let VolumeDir::Target(Target { mode: VolumeMode::Filesystem, .. }) = volume_dir {
                    self.clear_for_mount(&self.layout.path(volume_dir))?;
                }
            }
            return self.write_ahead(volume_dir, record).map(|()| None);
        }
        self.write_ahead(volume_dir, record)?;
        let mut rescued = None;
        if rescue {
            let root = self.managed_root()?;
            let mut rescue = Rescue::new(&root, volume_dir);
            rescue.clear_dir(self)?;
            rescued = rescue.destination(&self.layout);
        }
        self.notes.note_pending(volume_dir, record);
        Ok(rescued)
    }

    /// Gets ready for a repair's call that stages on `subdir` of the staging directory. Only files
    /// in there would be covered, and those beside it are the driver's own.
    pub fn prepare_subdir(&self, stage: &VolumeDir, record: &Record, subdir: &str) -> Result<()> {
        self.refuse_files_in_subdir(stage, subdir)?;
        self.write_ahead(stage, record)
    }

    /// Notes that no call is pending, and keeps the identity of one that may yet land.
    ///
    /// Notes are kept as well as the state directory allows, so this can't fail.
    pub fn settle(&self, volume_dir: &VolumeDir, late: Option<&Record>) {
        if let Some(record) = late {
            self.notes.note_late(volume_dir, record);
        }
        self.notes.drop_pending(volume_dir);
    }

    /// The directory that holds a volume's record, and a content that is sure to read back.
    fn render(&self, volume_dir: &VolumeDir, record: &Record) -> Result<(PathBuf, Rendered)> {
        let refuse = |reason| Error::refused("write", &self.layout.record_path(volume_dir), reason);
        let path = layout::record_dir(volume_dir).ok_or_else(|| refuse("a pod has no record"))?;
        let bytes = render_record(volume_dir, record, &self.node);
        let (wanted, _) = parse_record(volume_dir, &bytes).map_err(|_| {
            refuse("the record is too large, or is of another volume than this one")
        })?;
        Ok((path, Rendered { bytes, wanted }))
    }

    fn write_record(
        &self,
        root: &Dir,
        dir: &Dir,
        volume_dir: &VolumeDir,
        content: &Rendered,
    ) -> Result<()> {
        let refuse = |reason| Error::refused("write", &self.layout.record_path(volume_dir), reason);
        let Rendered { bytes, wanted } = content;
        match dir.read(RECORD, RECORD_LIMIT)? {
            SmallFile::Absent => {}
            SmallFile::NotAFile | SmallFile::TooLarge if self.repairs() => {
                return Err(refuse("something that is no record lies there; move it away"));
            }
            SmallFile::NotAFile | SmallFile::TooLarge => {
                Rescue::new(root, volume_dir).take(dir, RECORD.as_ref())?;
            }
            SmallFile::Content(old) => match parse_record(volume_dir, &old) {
                // The record's writer may have died before syncing it, and kubelet never syncs it.
                Ok((old, _)) if old == *wanted => return dir.sync_file(RECORD),
                Ok((old, _)) if old.volume != wanted.volume && is_shared(root, volume_dir)? => {
                    return Err(refuse("another block volume of that name is still set up here"));
                }
                Ok(_) if self.repairs() => return Err(refuse("kubelet has just written another")),
                _ => {}
            },
        }
        dir.replace(RECORD, bytes)
    }
}

/// Whether another directory depends on this directory's record.
fn is_shared(root: &Dir, volume_dir: &VolumeDir) -> Result<bool> {
    let Some(volume) = layout::block_volume(volume_dir) else { return Ok(false) };
    Ok(block_users(root, volume)?.iter().any(|user| user != volume_dir))
}

fn create_entries(root: &Dir, record_dir: &Dir, volume_dir: &VolumeDir) -> Result<()> {
    let entry = VolumeEntry::of(volume_dir);
    let create_in = |dir: &Dir| match dir.create(entry.name, DIR_MODE) {
        Ok(_) | Err(Error::Mounted(_)) => Ok(()),
        Err(error) => Err(error),
    };
    match volume_dir {
        VolumeDir::Stage(Stage::Block(_)) => create_in(&root.create(&entry.dir, DIR_MODE)?),
        VolumeDir::Stage(_) => create_in(record_dir),
        VolumeDir::Target(target @ Target { mode: VolumeMode::Block, .. }) => {
            create_map_file(root, target)?;
            root.create(&entry.dir, DIR_MODE).map(drop)
        }
        VolumeDir::Target(_) | VolumeDir::Pod(_) => Ok(()),
    }
}

/// Makes a block target's map file, and returns its directory. The record is shared, so until the
/// driver has published, this file is all that shows that the pod has the volume.
pub(crate) fn create_map_file(root: &Dir, target: &Target) -> Result<Dir> {
    let map = VolumeEntry::map(target);
    let dir = root.create(&map.dir, DIR_MODE)?;
    if dir.kind(map.name)?.is_none() {
        dir.create_file(map.name)?;
    }
    dir.sync()?;
    Ok(dir)
}
