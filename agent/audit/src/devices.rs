//! Block devices: one that goes from under its mount, and one that stays held after its last.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use mountwarden_core::{FindingKind, Observation, Weight};
use mountwarden_disk::KubeletPath;
use mountwarden_host::{BlockDevice, Hold, Holder, Namespace, Survey, content};
use mountwarden_mounts::Mount;

use crate::{MountedVolume, outside::name, view::some_of};

/// How many of a device's mounts are remembered.
const REMEMBERED_MOUNTS: usize = 64;

pub(crate) type Number = (u32, u32);

/// The devices that volumes were mounted from, until each is seen to be free.
#[derive(Default)]
pub(crate) struct Devices(pub(crate) BTreeMap<Number, Used>);

#[derive(Clone)]
pub(crate) struct Used {
    /// The mount that last came or went.
    volume: MountedVolume,
    mounts: BTreeSet<u64>,
    generation: Option<String>,
}

impl Devices {
    /// A local volume's disk is the node's own, and is never detached.
    pub(crate) fn note(
        &mut self,
        volume: impl FnOnce() -> MountedVolume,
        spot: &KubeletPath,
        mount: &Mount,
    ) {
        let detachable =
            spot.plugin().is_some_and(|plugin| plugin.is_storage() && !plugin.is_local());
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
        self.0.insert(mount.device, Used { volume: volume(), mounts, generation });
    }
}

impl Used {
    /// What still holds a device that the watched namespace has let go of.
    pub(crate) fn holding(&self, survey: &Survey, watched: u64) -> Option<Observation> {
        let mount = &self.volume.mount;
        let device =
            BlockDevice::of(mount.device).filter(|it| it.generation() == self.generation)?;
        let (content, host) = (content(mount), Namespace::id_of(1).ok());
        let mut having = survey.namespaces().filter(|it| it.mounts_of(&content).next().is_some());
        // The host itself has it mounted, out of this agent's sight, and nobody means to detach it.
        if having.any(|it| Some(it.id()) == host || it.id() == watched) {
            return None;
        }
        let mut holders = survey.holders(&content, watched);
        let pins = |holder: &Holder| matches!(holder.hold, Hold::Mount(_));
        let (kind, state) = if holders.iter().any(pins) {
            holders.retain(pins);
            (
                FindingKind::PinnedMount,
                "the host has released it, and another namespace has not".into(),
            )
        } else if holders.is_empty() && !device.has_open(&mount.fstype) {
            return None;
        } else {
            holders.extend(survey.holders_of_detached(&self.mounts));
            (
                FindingKind::DeviceBusy,
                format!("it is unmounted, and {} is still held", device.name()),
            )
        };
        let by = match holders.len() {
            0 => "no process has a file open there, so look for a working directory, or a namespace with no process".into(),
            count => some_of(holders.iter().map(name), count),
        };
        Some(self.volume.observe(kind, Weight::Passing, format!("{state}: {by}")))
    }
}

/// Whether the storage under a mount has gone.
pub(crate) fn gone(volume: &MountedVolume) -> Option<Observation> {
    let mount = &volume.mount;
    let (major, minor) = mount.device;
    let state = match BlockDevice::of(mount.device) {
        // A raw volume is a bind of its device's node, which goes with the device.
        _ if mount.fstype == "devtmpfs"
            && mount.root.as_os_str().as_bytes().ends_with(b"//deleted") =>
        {
            "its device has been removed".into()
        }
        _ if major == 0 || !BlockDevice::are_listed() => return None,
        None => format!("its device {major}:{minor} has been removed"),
        Some(device) => format!("its device {} {}", device.name(), device.loss()?),
    };
    Some(volume.observe(
        FindingKind::DeviceGone,
        Weight::Certain,
        format!("it is mounted, and {state}"),
    ))
}
