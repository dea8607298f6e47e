//! Block devices, as sysfs tells of them. None is ever opened.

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
    /// `None` if there is no block device of this number.
    pub fn of((major, minor): (u32, u32)) -> Option<Self> {
        let dir = fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).ok()?;
        Some(Self { name: dir.file_name()?.to_str()?.into(), dir })
    }

    /// The kernel's name for it, such as `sdb`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The devices that are built on it, such as `dm-3 (luks-data)`.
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
