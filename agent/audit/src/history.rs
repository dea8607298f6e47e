//! What the auditor has seen of filesystems and volumes over time.
//!
//! Drivers differ too much for one look to tell a fault from a habit. A fault is a change, so the
//! audits compare what is mounted now with what was.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use mountwarden_core::PodUid;
use mountwarden_host::BlockDevice;
use mountwarden_mounts::Mount;

use crate::{
    MountedVolume,
    superblock::{DeviceNumber, is_ext, read_only_option},
};

/// The filesystems that have a mount in the watched namespace.
#[derive(Default)]
pub(crate) struct Filesystems(BTreeMap<DeviceNumber, Filesystem>);

#[derive(Default)]
pub(crate) struct Filesystem {
    pub(crate) mounts: BTreeSet<u64>,
    /// How it was when it was mounted, if the agent was running then.
    pub(crate) at_mount: Option<AtMount>,
    /// It was seen to turn read-only.
    pub(crate) turned_read_only: bool,
    /// Its first global mount, and the mounts that it had before that.
    pub(crate) staged: Option<Box<(MountedVolume, BTreeSet<u64>)>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AtMount {
    pub(crate) read_only: bool,
    pub(crate) ext4_errors: u64,
}

impl Filesystems {
    pub(crate) fn get(&self, device: DeviceNumber) -> Option<&Filesystem> {
        self.0.get(&device)
    }

    /// Notes a mount. `is_new` is false for one that was there before the agent.
    pub(crate) fn add(&mut self, mount: &Mount, is_new: bool) -> &mut Filesystem {
        let filesystem = self.0.entry(mount.device).or_insert_with(|| {
            let errors = || is_ext(mount).then(|| BlockDevice::of(mount.device))??.ext4_errors();
            let at_mount = is_new.then(|| AtMount {
                read_only: read_only_option(mount) == Some("ro"),
                ext4_errors: errors().map_or(0, |it| it.count),
            });
            Filesystem { at_mount, ..Filesystem::default() }
        });
        filesystem.mounts.insert(mount.id);
        filesystem
    }

    pub(crate) fn change(&mut self, old: &Mount, new: &Mount) {
        let (was, is) = (read_only_option(old).is_some(), read_only_option(new).is_some());
        if old.device != new.device {
            self.remove(old);
        }
        let filesystem = self.add(new, old.device != new.device);
        filesystem.turned_read_only = is && (filesystem.turned_read_only || !was);
    }

    /// The kernel gives a device number to the next filesystem, so all goes with the last mount.
    pub(crate) fn remove(&mut self, mount: &Mount) {
        let Some(filesystem) = self.0.get_mut(&mount.device) else { return };
        filesystem.mounts.remove(&mount.id);
        if let Some(staged) = &mut filesystem.staged {
            staged.1.remove(&mount.id);
        }
        if filesystem.mounts.is_empty() {
            self.0.remove(&mount.device);
        }
    }
}

/// The mount that each volume of a running pod was first seen with, by its path.
pub(crate) type FirstMounts = BTreeMap<PodUid, BTreeMap<PathBuf, FirstMount>>;

pub(crate) struct FirstMount {
    pub(crate) mount: Mount,
    /// It was a bind of its volume's stage.
    pub(crate) of_stage: bool,
}
