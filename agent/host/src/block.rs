//! Describes block devices from sysfs, without opening them.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use rustix::fs::{major, minor};

use crate::process;

/// The unit of sizes in sysfs, whatever the device's own.
const SECTOR: u64 = 512;

/// The errors in an ext4 superblock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ext4Errors {
    /// How many there have been.
    pub count: u64,
    /// Whether all of them are from before the kernel opened the filesystem, if their times tell.
    pub predate_mount: Option<bool>,
}

/// A disk or partition that the kernel has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockDevice {
    name: String,
    dir: PathBuf,
}

impl BlockDevice {
    /// The block device with this number, if there is one.
    pub fn of((major, minor): (u32, u32)) -> Option<Self> {
        let dir = fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).ok()?;
        Some(Self { name: dir.file_name()?.to_str()?.into(), dir })
    }

    /// The block device that the kernel has under this name, such as `sdb`.
    pub fn named(name: &str) -> Option<Self> {
        let dir = fs::canonicalize(Path::new("/sys/class/block").join(name)).ok()?;
        Some(Self { name: name.into(), dir })
    }

    /// The block device that a path in `/dev` names. The path is followed, and not opened.
    pub fn at(path: &Path) -> Option<Self> {
        let node = fs::metadata(path).ok().filter(|node| node.file_type().is_block_device());
        let by_name = || match path.strip_prefix("/dev/mapper") {
            Ok(alias) => names("/sys/class/block".as_ref())
                .filter_map(|name| Self::named(&name))
                .find(|it| read(&it.dir, "dm/name").is_some_and(|name| alias == Path::new(&name))),
            Err(_) => Self::named(path.file_name()?.to_str()?),
        };
        node.map_or_else(by_name, |node| Self::of((major(node.rdev()), minor(node.rdev()))))
    }

    /// The kernel's name for the device, such as `sdb`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether sysfs lists block devices at all. If not, an absence there shows nothing.
    pub fn are_listed() -> bool {
        Path::new("/sys/dev/block").is_dir()
    }

    /// A number that changes when other storage takes the device's place, from Linux 5.15.
    pub fn generation(&self) -> Option<String> {
        read(&self.dir, "diskseq").or_else(|| read(self.dir.parent()?, "diskseq"))
    }

    /// The device's size in bytes.
    pub fn size(&self) -> Option<u64> {
        read(&self.dir, "size")?.parse::<u64>().ok()?.checked_mul(SECTOR)
    }

    /// Says why no storage is behind the device any more, if that is so.
    pub fn loss(&self) -> Option<String> {
        // A partition has no state of its own.
        let state = read(&self.dir, "device/state").or_else(|| read(&self.dir, "../device/state"));
        if state.is_some_and(|state| state.contains("offline") || state == "dead") {
            Some("is offline".into())
        } else if self.size() == Some(0) {
            Some("has no storage behind it".into())
        } else if read(&self.dir, "md/array_state").is_some_and(|state| state == "broken") {
            Some("is a broken RAID array".into())
        } else {
            self.loss_beneath()
        }
    }

    /// Multipath and RAID with redundancy may survive until their last device is lost. Any other
    /// mapping needs each.
    fn loss_beneath(&self) -> Option<String> {
        let uuid = read(&self.dir, "dm/uuid");
        let level = read(&self.dir, "md/level");
        let is_redundant = uuid.as_ref().is_none_or(|uuid| uuid.starts_with("mpath-"))
            && !matches!(level.as_deref(), Some("raid0" | "linear"))
            || names(&self.dir.join("slaves")).any(|name| is_raid_leg(&name));
        let loss = |name: String| {
            let loss =
                Self::named(&name).map_or(Some("has been removed".into()), |it| it.loss())?;
            Some(format!("is built on {name}, which {loss}"))
        };
        let losses = Vec::from_iter(names(&self.dir.join("slaves")).map(loss));
        match losses.first() {
            None => uuid.map(|_| "has no device left beneath it".into()),
            Some(first) if is_redundant => {
                first.clone().filter(|_| losses.iter().all(Option::is_some))
            }
            Some(_) => losses.into_iter().flatten().next(),
        }
    }

    /// The file in which ext4 counts its errors on the device. From Linux 5.14, inotify tells when
    /// it changes.
    pub fn ext4_errors_file(&self) -> PathBuf {
        self.sysfs_of("ext4").join("errors_count")
    }

    /// The errors that ext4 has counted on the device since it was last checked.
    pub fn ext4_errors(&self) -> Option<Ext4Errors> {
        let dir = self.sysfs_of("ext4");
        let number = |name| read(&dir, name)?.parse::<u64>().ok();
        let count = number("errors_count")?;
        // The journal's thread starts with the mount, which is no older than the boot. Error times
        // are in whole seconds.
        let predate_mount = || {
            let journal = number("journal_task").and_then(|pid| pid.try_into().ok());
            let (mounted, last) =
                (journal.and_then(process::start_time), number("last_error_time")?);
            let time = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
            if time(last + 1) <= mounted.or_else(process::boot_time)? {
                return Some(true);
            }
            (mounted? + Duration::from_secs(1) <= time(last)).then_some(false)
        };
        Some(Ext4Errors { count, predate_mount: (count > 0).then(predate_mount).flatten() })
    }

    /// Whether a filesystem of this type is still open on the device. ext4 and XFS report this.
    pub fn has_open(&self, fstype: &OsStr) -> bool {
        self.sysfs_of(fstype).exists()
    }

    /// The directory in which a type of filesystem reports on this device.
    fn sysfs_of(&self, fstype: impl AsRef<Path>) -> PathBuf {
        Path::new("/sys/fs").join(fstype).join(&self.name)
    }

    /// The devices that are stacked on this one, such as `dm-3 (luks-data)`.
    pub fn stacked(&self) -> Vec<String> {
        let named = |name: String| match read(&self.dir.join("holders").join(&name), "dm/name") {
            Some(alias) => format!("{name} ({alias})"),
            None => name,
        };
        names(&self.dir.join("holders")).map(named).collect()
    }
}

/// Whether a device is one of the copies that LVM's RAID or mirror is made of.
fn is_raid_leg(name: &str) -> bool {
    let alias = BlockDevice::named(name).and_then(|device| read(&device.dir, "dm/name"));
    alias.is_some_and(|alias| alias.contains("_rimage_") || alias.contains("_mimage_"))
}

/// Each loop device in use, with the path of its file.
pub(crate) fn loops() -> impl Iterator<Item = (String, PathBuf)> {
    names("/sys/block".as_ref()).filter_map(|name| {
        let file = fs::read(format!("/sys/block/{name}/loop/backing_file")).ok()?;
        Some((name, OsStr::from_bytes(file.strip_suffix(b"\n")?).into()))
    })
}

/// Whether some btrfs has lost a disk, and none of those that have keeps a second copy of its data.
/// sysfs does not tell which of them a mount shows.
pub fn btrfs_has_lost_data() -> bool {
    let top = Path::new("/sys/fs/btrfs");
    let lacks_a_disk = |filesystem: &PathBuf| {
        let disks = filesystem.join("devinfo");
        names(&disks).any(|id| read(&disks.join(id), "missing").is_some_and(|it| it == "1"))
    };
    let is_redundant = |filesystem: &PathBuf| {
        names(&filesystem.join("allocation/data")).any(|it| it.starts_with("raid") && it != "raid0")
    };
    let degraded = Vec::from_iter(names(top).map(|id| top.join(id)).filter(lacks_a_disk));
    !degraded.is_empty() && !degraded.iter().any(is_redundant)
}

fn names(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

fn read(dir: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(name)).ok()?.trim().into())
}
