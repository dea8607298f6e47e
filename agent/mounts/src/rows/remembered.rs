//! What only mountinfo tells: a filesystem's own options, and the root and source of a filesystem
//! that writes those itself.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;

use crate::describe::UniqueId;
use crate::procfs::Mountinfo;
use crate::{Error, Mount, Table};

type Device = (u32, u32);

#[derive(Debug)]
pub(super) struct Remembered {
    mountinfo: Mountinfo,
    /// What was read since the last batch of events, if anything was.
    reading: Option<Table>,
    filesystems: HashMap<Device, Filesystem>,
    mounts: HashMap<UniqueId, (Device, Option<Box<Text>>)>,
    /// SELinux is on, so a filesystem's options say which pods may use it.
    has_labels: bool,
}

#[derive(Debug, Default)]
struct Filesystem {
    /// While one of these lives, the device number stands for this filesystem.
    mounts: BTreeSet<UniqueId>,
    /// Those that are no flags, each after its comma.
    options: Option<OsString>,
    was_remounted: bool,
}

#[derive(Debug)]
struct Text {
    root: PathBuf,
    fstype: OsString,
    source: OsString,
    /// Such a filesystem's options may differ between its mounts, as btrfs names the subvolume.
    options: OsString,
}

impl Remembered {
    pub(super) fn open() -> Result<Self, Error> {
        let (mountinfo, (filesystems, mounts)) = (Mountinfo::open()?, Default::default());
        Ok(Self { mountinfo, reading: None, filesystems, mounts, has_labels: false })
    }

    pub(super) fn mountinfo(&self) -> &Mountinfo {
        &self.mountinfo
    }

    /// Reads mountinfo, which then completes each mount until [`Self::drop_reading`].
    pub(super) fn read(&mut self) -> Result<&Table, Error> {
        let table = self.mountinfo.snapshot(&Table::default())?;
        self.has_labels = table.iter().any(|it| it.filesystem_options().any(|it| it == "seclabel"));
        Ok(self.reading.insert(table))
    }

    pub(super) fn drop_reading(&mut self) {
        self.reading = None;
    }

    pub(super) fn note_remount(&mut self, device: Device) {
        self.filesystems.entry(device).and_modify(|filesystem| filesystem.was_remounted = true);
    }

    /// The mounts that were last seen with this device number, if `id` is not among them.
    pub(super) fn others_on(&self, device: Device, id: UniqueId) -> impl Iterator<Item = UniqueId> {
        let filesystem = self.filesystems.get(&device).filter(|it| !it.mounts.contains(&id));
        filesystem.into_iter().flat_map(|filesystem| filesystem.mounts.iter().copied())
    }

    /// Adds what is remembered to a mount. It reads mountinfo only if the mount `is_incomplete`,
    /// its filesystem was remounted, or a new volume may have a label.
    pub(super) fn complete(
        &mut self,
        id: UniqueId,
        mount: &mut Mount,
        is_incomplete: bool,
    ) -> Result<(), Error> {
        let filesystem = self.filesystems.entry(mount.device).or_default();
        filesystem.mounts.insert(id);
        let has_text = self.mounts.entry(id).or_insert((mount.device, None)).1.is_some();
        let may_be_volume = ["overlay", "nsfs"].iter().all(|it| mount.fstype != *it);
        let must_read = is_incomplete && !has_text
            || filesystem.was_remounted
            || self.has_labels && may_be_volume && filesystem.options.is_none();
        let is_read =
            line(self.reading.as_ref(), mount).is_some_and(|it| it.target == mount.target);
        if must_read && !is_read {
            self.read()?;
        }
        let filesystem = self.filesystems.entry(mount.device).or_default();
        let (_, text) = self.mounts.entry(id).or_default();
        if let Some(line) = line(self.reading.as_ref(), mount).filter(|_| must_read || is_read) {
            let options = line.filesystem_options().flat_map(|option| [",".as_ref(), option]);
            let options: OsString = options.collect();
            (filesystem.options, filesystem.was_remounted) = (Some(options.clone()), false);
            *text = is_incomplete.then(|| {
                let Mount { root, fstype, source, .. } = line.clone();
                Box::new(Text { root, fstype, source, options })
            });
        }
        let own = text.as_ref().map(|text| text.options.as_os_str());
        mount.super_options.extend(own.or(filesystem.options.as_deref()));
        if let Some(Text { root, fstype, source, .. }) = text.as_deref() {
            (mount.root, mount.fstype, mount.source) = (root.into(), fstype.into(), source.into());
        }
        Ok(())
    }

    pub(super) fn forget(&mut self, id: UniqueId) {
        if let Some((device, _)) = self.mounts.remove(&id)
            && let Some(filesystem) = self.filesystems.get_mut(&device)
            && filesystem.mounts.remove(&id)
            && filesystem.mounts.is_empty()
        {
            self.filesystems.remove(&device);
        }
    }
}

fn line<'a>(reading: Option<&'a Table>, mount: &Mount) -> Option<&'a Mount> {
    reading?.get(mount.id).filter(|line| line.device == mount.device)
}
