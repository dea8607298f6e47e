//! Makes a volume's global mount and its pod's mount, in the disposable process.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use mountwarden_core::{Content, mask};
use mountwarden_disk::GlobalPath;
use mountwarden_host::{content_at, mount_for};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, major, minor},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{
    devices::Lun,
    flex::{Driver, GlobalMount},
    program,
};
use crate::{
    dead::{is_mount_point, open, probe},
    error::{Doing, Result, refuse},
};

/// It has no `Debug`, since its options may be secrets.
#[derive(Serialize, Deserialize)]
pub(crate) struct PluginJob {
    pub(super) storage: Storage,
    /// The global mount point, if the volume has one.
    pub(super) global: Option<PathBuf>,
    /// The pod's mount point, unless only the global mount is lost.
    pub(super) target: Option<PathBuf>,
    pub(super) fs_type: String,
    pub(super) options: Vec<String>,
    pub(super) read_only: bool,
    /// What the pod had mounted, if that was seen or its containers still have it.
    pub(super) had: Option<Content>,
    /// The pod has never had the volume, so whatever its spec names is the right one.
    pub(super) is_first: bool,
    /// Nothing shows that a mount at `global` is this volume's.
    pub(super) distrusts_global: bool,

    /// The texts that no message may show.
    pub(super) secrets: Vec<String>,
    pub(super) is_in_pod: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Storage {
    /// As in `server:/export`.
    Nfs(String),
    Local(PathBuf),
    Lun(Lun),
    Flex(Driver),
}

impl PluginJob {
    pub(crate) fn run(&self) -> Result<()> {
        self.mount_all().or_else(|error| {
            let hide = |text: String, secret: &String| text.replace(secret, mask::MASK);
            refuse(mask::text(&self.secrets.iter().fold(error.to_string(), hide)))
        })
    }

    fn mount_all(&self) -> Result<()> {
        if self.is_in_pod {
            program::enter_node()?;
        }
        let global = match self.global.as_deref() {
            Some(at) if self.distrusts_global && is_mount_point(at) => {
                return refuse(
                    "another pod's volume of this name has the global mount; rename one",
                );
            }
            Some(at) if is_mount_point(at) || self.mount_global(at)? => Some(at),
            _ => None,
        };
        global.map(demand_live_mount).transpose()?;
        let Some(target) = self.target.as_deref().filter(|it| !is_mount_point(it)) else {
            return Ok(());
        };
        match (&self.storage, global) {
            (Storage::Nfs(export), _) => {
                program::mount(export.as_ref(), target, "nfs", &self.options())?
            }
            (Storage::Flex(driver), _) if driver.mount(target)? => {}
            (_, Some(global)) => self.bind(global, target, &[])?,
            (Storage::Local(path), None) => {
                self.check_directory(path)?;
                self.bind(path, target, &self.options)?;
            }
            _ => return refuse("the volume has no global mount to bind"),
        }
        demand_live_mount(target)
    }

    fn options(&self) -> Vec<String> {
        self.options.iter().cloned().chain(self.read_only.then(|| "ro".into())).collect()
    }

    /// The first call of a bind ignores its flags.
    fn bind(&self, source: &Path, at: &Path, options: &[String]) -> Result<()> {
        rustix::mount::mount_bind(source, at).doing(format_args!("bind {source:?}"))?;
        if options.is_empty() && !self.read_only {
            return Ok(());
        }
        let remount =
            ["remount", "bind"].map(String::from).into_iter().chain(options.iter().cloned());
        let remount = Vec::from_iter(remount.chain(self.read_only.then(|| "ro".into())));
        let restricted = program::mount(source.as_ref(), at, "", &remount);
        // A volume that is writable against its spec is worse than none.
        restricted
            .inspect_err(|_| _ = rustix::mount::unmount(at, rustix::mount::UnmountFlags::NOFOLLOW))
    }

    /// Returns false if the volume turns out to have no global mount.
    fn mount_global(&self, at: &Path) -> Result<bool> {
        refuse_bare_binds(at)?;
        let device = match &self.storage {
            Storage::Nfs(_) => return refuse("an NFS volume has no global mount"),
            Storage::Flex(driver) => match driver.mount_device(at)? {
                GlobalMount::Left(device) => self.prove(&device, false).map(|()| device)?,
                GlobalMount::Made => return Ok(true),
                GlobalMount::Unneeded => return Ok(false),
            },
            Storage::Local(path) => {
                let stable =
                    ["by-id", "by-uuid", "by-partuuid"].map(|dir| Path::new("/dev/disk").join(dir));
                self.prove(path, stable.iter().any(|dir| path.starts_with(dir)))?;
                path.clone()
            }
            Storage::Lun(lun) => {
                let name = lun.device("/sys".as_ref(), is_claimed)?;
                let (device, number) =
                    (Path::new("/dev").join(&name), format!("/sys/block/{name}/dev"));
                let (major, minor) = number_of(&device)?;
                if fs::read_to_string(number).unwrap_or_default().trim()
                    != format!("{major}:{minor}")
                {
                    return refuse(format!("{device:?} is not the kernel's device of that name"));
                }
                self.prove(&device, true).map(|()| device)?
            }
        };
        program::mount(device.as_ref(), at, &self.fs_type, &self.options()).map(|()| true)
    }

    /// A device that the pod still holds or was seen to have is the volume's. Any other must have a
    /// name that only this disk can have.
    fn prove(&self, device: &Path, has_own_name: bool) -> Result<()> {
        let number = number_of(device)?;
        // btrfs shows a device number of its own.
        match self.had.as_ref().map(|had| had.device).filter(|(major, _)| *major != 0) {
            Some(had) if had == number => Ok(()),
            Some((major, minor)) => {
                refuse(format!("{device:?} is not the device {major}:{minor} that the pod had"))
            }
            None if has_own_name || self.is_first => Ok(()),
            None => refuse(format!(
                "nothing proves that {device:?} is still the disk that the pod had: a path under \
                 /dev/disk/by-id would"
            )),
        }
    }

    /// A local volume's directory is often a mount point, and that may be what was lost.
    fn check_directory(&self, path: &Path) -> Result<()> {
        let path = path.canonicalize().doing(format_args!("find {path:?}"))?;
        let table = program::mount_table()?;
        let now = mount_for(&table, &path).and_then(|under| content_at(under, &path));
        let is_same = match (&self.had, &now) {
            (Some(had), now) => Some(had) == now.as_ref(),
            (None, _) if self.is_first => true,
            // A mount point whose disk has gone is an empty directory.
            (None, _) => {
                is_mount_point(&path) || fs::read_dir(&path).is_ok_and(|mut it| it.next().is_some())
            }
        };
        if is_same && path.is_dir() {
            return Ok(());
        }
        refuse(format!(
            "{path:?} is not the directory that the pod had; mount its disk there again"
        ))
    }
}

/// A mount would propagate to each bind of the bare directory. It would cover what a pod writes there,
/// and kubelet could never unmount that pod's volume.
fn refuse_bare_binds(global: &Path) -> Result<()> {
    let Some(own) = GlobalPath::shown_by(global) else { return Ok(()) };
    match program::mount_table()?
        .iter()
        .find(|it| GlobalPath::shown_by(&it.root).as_ref() == Some(&own))
    {
        Some(bind) => refuse(format!(
            "{:?} is a bind of the bare global directory, which a mount would cover",
            bind.target
        )),
        None => Ok(()),
    }
}

/// Whether a filesystem is open on a disk, even one whose last mount has been detached.
fn is_claimed(disk: &str) -> bool {
    let flags = OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(Path::new("/dev").join(disk), flags, Mode::empty()).err() == Some(Errno::BUSY)
}

fn number_of(device: &Path) -> Result<(u32, u32)> {
    let status = fs::metadata(device).doing(format_args!("find {device:?}"))?;
    if !status.file_type().is_block_device() {
        return refuse(format!("{device:?} is no block device"));
    }
    Ok((major(status.rdev()), minor(status.rdev())))
}

fn demand_live_mount(path: &Path) -> Result<()> {
    if !is_mount_point(path) {
        return refuse(format!("all went well, but nothing is mounted at {path:?}"));
    }
    let probed = open(CWD, path, ResolveFlags::empty()).and_then(|mount| probe(&mount));
    probed.doing(format_args!("use the mount at {path:?}"))
}
