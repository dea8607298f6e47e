//! Describes block devices from sysfs, without opening them.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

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

    /// Says why no storage is behind the device any more, if that is so.
    pub fn loss(&self) -> Option<&'static str> {
        let offline =
            read(&self.dir, "device/state").is_some_and(|state| state.contains("offline"));
        let empty = read(&self.dir, "size").as_deref() == Some("0");
        offline.then_some("is offline").or(empty.then_some("has no storage behind it"))
    }

    /// Whether a filesystem of this type is still open on the device. ext4 and XFS report this.
    pub fn has_open(&self, fstype: &OsStr) -> bool {
        Path::new("/sys/fs").join(fstype).join(&self.name).exists()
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

/// Each loop device in use, with the path of its file.
pub(crate) fn loops() -> impl Iterator<Item = (String, PathBuf)> {
    names("/sys/block".as_ref()).filter_map(|name| {
        let file = fs::read(format!("/sys/block/{name}/loop/backing_file")).ok()?;
        Some((name, OsStr::from_bytes(file.strip_suffix(b"\n")?).into()))
    })
}

fn names(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

fn read(dir: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(name)).ok()?.trim().into())
}
