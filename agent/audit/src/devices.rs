//! Finds a block device that is removed while mounted, or is still held after its last unmount.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use mountwarden_core::{Certainty, FindingKind, Observation};
use mountwarden_disk::KubeletPath;
use mountwarden_host::{BlockDevice, Hold, Holder, Namespace, ProcSnapshot, content};
use mountwarden_mounts::Mount;

use crate::{
    MountedVolume, server_of,
    superblock::{DeviceNumber, read_only_option},
    text::{holder_name, some_of},
};

/// How many of a device's mounts are remembered.
const REMEMBERED_MOUNTS: usize = 64;

/// The devices that volumes were mounted from, until each is seen to be free.
#[derive(Default)]
pub(crate) struct Devices(pub(crate) BTreeMap<DeviceNumber, UsedDevice>);

#[derive(Clone)]
pub(crate) struct UsedDevice {
    /// The mount that last came or went.
    volume: MountedVolume,
    mounts: BTreeSet<u64>,
    generation: Option<String>,
}

impl Devices {
    /// Remembers the device of a volume's mount. A local volume's disk is never detached, so it is
    /// left out.
    pub(crate) fn note(
        &mut self,
        volume: impl FnOnce() -> MountedVolume,
        role: &KubeletPath,
        mount: &Mount,
    ) {
        let detachable =
            role.plugin().is_some_and(|plugin| plugin.is_storage() && !plugin.is_local());
        if !detachable || mount.device.0 == 0 || mount.root != Path::new("/") {
            return;
        }
        let generation = BlockDevice::of(mount.device).and_then(|device| device.generation());
        let known = self.0.remove(&mount.device).filter(|known| known.generation == generation);
        let mut mounts = known.map(|known| known.mounts).unwrap_or_default();
        if mounts.len() == REMEMBERED_MOUNTS {
            mounts.pop_first();
        }
        mounts.insert(mount.id);
        self.0.insert(mount.device, UsedDevice { volume: volume(), mounts, generation });
    }
}

impl UsedDevice {
    /// Reports what still holds a device that the watched namespace has unmounted.
    pub(crate) fn holding(&self, snapshot: &ProcSnapshot, watched: u64) -> Option<Observation> {
        let mount = &self.volume.mount;
        let device =
            BlockDevice::of(mount.device).filter(|it| it.generation() == self.generation)?;
        let (content, host) = (content(mount), Namespace::id_of(1).ok());
        let mut having = snapshot.namespaces().filter(|it| it.mounts_of(&content).next().is_some());
        // If the host has the device mounted outside the watched namespace, nobody means to detach
        // it.
        if having.any(|it| Some(it.id()) == host || it.id() == watched) {
            return None;
        }
        let mut holders = snapshot.holders(&content, watched);
        let pins = |holder: &Holder| matches!(holder.hold, Hold::Mount(_));
        let (kind, state) = if holders.iter().any(pins) {
            holders.retain(pins);
            (
                FindingKind::PinnedMount,
                "the host has unmounted the volume, and another namespace has not".into(),
            )
        } else if holders.is_empty() && !device.has_open(&mount.fstype) {
            return None;
        } else {
            holders.extend(snapshot.holders_of_detached(&self.mounts));
            (
                FindingKind::DeviceBusy,
                format!("the volume is unmounted, and {} is still held", device.name()),
            )
        };
        let by = match holders.len() {
            0 => "no process has a file open there, so look for a working directory, or a namespace with no process".into(),
            count => some_of(holders.iter().map(holder_name), count),
        };
        Some(self.volume.observe(kind, Certainty::Passing, format!("{state}: {by}")))
    }
}

impl MountedVolume {
    /// Reports that the device under the mount has gone, if it has. It reads `/sys`.
    pub fn lost_device(&self) -> Option<Observation> {
        let mount = &self.mount;
        let (major, minor) = mount.device;
        let is_unlinked = mount.root.as_os_str().as_bytes().ends_with(b"//deleted");
        let state = match device_of(mount) {
            // A raw volume is a bind of its device's node, which goes with the device.
            _ if mount.fstype == "devtmpfs" && is_unlinked => "its device has been removed".into(),
            // With a mirror left, btrfs goes on writing. Without, it shuts down and still shows `rw`.
            _ if has_missing_disk(mount) => (read_only_option(mount).is_some()
                || mountwarden_host::btrfs_has_lost_data())
            .then(|| "its device has been removed".into())?,
            _ if !is_on_block_device(mount) || !BlockDevice::are_listed() => return None,
            None if major == 0 => format!("its device {} has been removed", mount.source.display()),
            None => format!("its device {major}:{minor} has been removed"),
            Some(device) => format!("its device {} {}", device.name(), device.loss()?),
        };
        let message = format!("the volume is mounted, and {state}");
        Some(self.observe(FindingKind::DeviceGone, Certainty::Certain, message))
    }
}

/// Whether a filesystem lies on a block device. Lustre and others have a major number and none,
/// and btrfs has none of its own.
pub fn is_on_block_device(mount: &Mount) -> bool {
    let source = mount.source.as_bytes();
    mount.device.0 != 0
        && source.starts_with(b"/")
        && !source.starts_with(b"//")
        && (server_of(mount).is_none() || source.starts_with(b"/dev/"))
        || mount.fstype == "btrfs" && source.starts_with(b"/dev/") && source != b"/dev/root"
        || has_missing_disk(mount)
}

/// Recent kernels tell btrfs of a device's removal, and it then shows this in place of the name.
fn has_missing_disk(mount: &Mount) -> bool {
    mount.fstype == "btrfs" && mount.source == "<missing disk>"
}

fn device_of(mount: &Mount) -> Option<BlockDevice> {
    match mount.device {
        (0, _) if mount.fstype == "btrfs" => BlockDevice::at(mount.source.as_ref()),
        number => BlockDevice::of(number),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_major_number_alone_does_not_put_a_filesystem_on_a_block_device() {
        for (fstype, source, expected) in [
            ("lustre", "10.0.0.1@tcp:/scratch", false),
            ("lustre", "10.0.0.1@o2ib:10.0.0.2@o2ib:/scratch", false),
            ("ext4", "/dev/sdb", true),
            ("btrfs", "<missing disk>", true),
        ] {
            let (fstype, source) = (fstype.into(), source.into());
            let mount = Mount { fstype, source, device: (1273, 181606), ..Mount::default() };
            assert_eq!(is_on_block_device(&mount), expected, "{mount:?}");
        }
    }
}
