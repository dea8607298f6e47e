//! Mounting, and asking the kernel what is mounted.

use std::{
    ffi::CString,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::{Context, Result};
use rustix::{
    fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags, statx},
    io::Errno,
    mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount},
};

/// Mount options, split as mount(8) splits them.
#[derive(Clone)]
pub(crate) struct Options {
    flags: MountFlags,
    data: Vec<String>,
}

impl Options {
    pub(crate) fn parse(options: &[String]) -> Self {
        let mut parsed = Self { flags: MountFlags::empty(), data: Vec::new() };
        for option in options {
            // A label has commas of its own. Without SELinux, mount(8) drops it too.
            if !option.starts_with("context=") {
                option.split(',').for_each(|option| parsed.add(option));
            } else if Path::new("/sys/fs/selinux/enforce").exists() {
                parsed.data.push(option.clone());
            }
        }
        parsed
    }

    fn add(&mut self, option: &str) {
        match option {
            "ro" => self.flags |= MountFlags::RDONLY,
            "rw" => self.flags -= MountFlags::RDONLY,
            "nosuid" => self.flags |= MountFlags::NOSUID,
            "nodev" => self.flags |= MountFlags::NODEV,
            "noexec" => self.flags |= MountFlags::NOEXEC,
            "noatime" => self.flags |= MountFlags::NOATIME,
            "nodiratime" => self.flags |= MountFlags::NODIRATIME,
            "strictatime" => self.flags |= MountFlags::STRICTATIME,
            "sync" => self.flags |= MountFlags::SYNCHRONOUS,
            "" | "defaults" | "relatime" | "async" | "suid" | "dev" | "exec" | "_netdev" => {}
            _ => self.data.push(option.into()),
        }
    }

    pub(crate) fn read_only_if(mut self, read_only: bool) -> Self {
        if read_only {
            self.flags |= MountFlags::RDONLY;
        }
        self
    }
}

pub(crate) fn mount_ext4(device: &Path, on: &Path, options: &Options) -> Result<()> {
    let data = CString::new(options.data.join(","))?;
    mount(device, on, "ext4", options.flags, data.as_c_str())
        .with_context(|| format!("can't mount {device:?} on {on:?}; are its options right?"))
}

/// A remount does not propagate, so a bind gets its flags before it appears at `on`.
pub(crate) fn bind(source: &Path, on: &Path, options: &Options, workbench: &Path) -> Result<()> {
    let failed = || format!("can't bind {source:?} on {on:?}");
    if options.flags.is_empty() {
        return mount_bind(source, on).with_context(failed);
    }
    let draft = Draft::new(workbench, source.is_dir())?;
    mount_bind(source, draft.path())
        .and_then(|()| mount_remount(draft.path(), MountFlags::BIND | options.flags, ""))
        .and_then(|()| mount_bind(draft.path(), on))
        .with_context(failed)
}

/// Unmounts the top mount at `path`, if there is one.
pub(crate) fn unmount_once(path: &Path) -> Result<()> {
    match unmount(path, UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("can't unmount {path:?}")),
    }
}

/// A mount point that the host does not see, for the length of one call.
pub(crate) struct Draft(PathBuf);

impl Draft {
    pub(crate) fn new(workbench: &Path, directory: bool) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let path = workbench.join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
        if directory { fs::create_dir(&path) } else { File::create(&path).map(drop) }?;
        Ok(Self(path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
        let _ = fs::remove_dir(&self.0).or_else(|_| fs::remove_file(&self.0));
    }
}

fn look(path: &Path) -> rustix::io::Result<Statx> {
    statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)
}

pub(crate) fn is_mounted(path: &Path) -> bool {
    look(path).is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// A line of mountinfo. Its paths are left escaped, since they are only compared with each other.
pub(crate) struct Mount {
    id: String,
    /// The device and the directory within it.
    content: (String, String),
    point: String,
    pub(crate) shared: bool,
}

fn table() -> Result<Vec<Mount>> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(' ').take_while(|field| *field != "-").collect();
        let [id, _, device, root, point, rest @ ..] = &fields[..] else { return None };
        Some(Mount {
            id: (*id).into(),
            content: ((*device).into(), (*root).into()),
            point: (*point).into(),
            shared: rest.iter().any(|field| field.starts_with("shared:")),
        })
    };
    let text = fs::read("/proc/thread-self/mountinfo").context("can't read mountinfo")?;
    Ok(String::from_utf8_lossy(&text).lines().filter_map(parse).collect())
}

/// The mount on which `path` lies.
pub(crate) fn holder_of(path: &Path) -> Result<Mount> {
    let id = look(path)?.stx_mnt_id.to_string();
    let holder = table()?.into_iter().find(|mount| mount.id == id);
    holder.with_context(|| format!("mountinfo does not list the mount of {path:?}"))
}

/// At how many other places the content of the mount at `path` shows.
pub(crate) fn other_mounts_of(path: &Path) -> Result<usize> {
    let own = holder_of(path)?;
    let others = table()?.into_iter().filter(|m| m.content == own.content && m.point != own.point);
    Ok(others.map(|mount| mount.point).collect::<std::collections::BTreeSet<_>>().len())
}
