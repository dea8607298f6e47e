//! The kernel's own word that a block device, or the filesystem on it, may have failed.
//!
//! An event only asks for a look at sysfs, and each round looks anyway. So where the kernel gives
//! none, or the agent may not listen, a fault is found later and is not missed.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    io,
};

use futures::{FutureExt, StreamExt};
use inotify::{EventMask, EventStream, Inotify, WatchDescriptor, WatchMask};
use mountwarden_audit::{Auditor, is_on_block_device};
use mountwarden_host::BlockDevice;
use mountwarden_mounts::{Change, Mount, Update};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};
use tokio::{net::UnixDatagram, select};

use crate::probe_calls::Device;

/// The multicast group in which the kernel itself sends. udev repeats its events in another.
const KERNEL_GROUP: u32 = 1;
/// A uevent has at most 2 KiB of variables, after its action and its device's path.
const UEVENT_SIZE: usize = 4096;
/// How many queued events are discarded in one turn of the main loop.
const DISCARDED_AT_ONCE: usize = 128;

pub(crate) struct DeviceEvents {
    uevents: Option<UnixDatagram>,
    error_counts: Option<EventStream<[u8; 1024]>>,
    /// The block devices that are mounted, each with the watch on its count of ext4's errors. A
    /// watch in sysfs holds no mount.
    mounted: BTreeMap<Device, Option<WatchDescriptor>>,
}

impl DeviceEvents {
    pub(crate) fn listen<'a>(mounts: impl Iterator<Item = &'a Mount>) -> Self {
        let warn = |error: &io::Error| {
            tracing::warn!("devices are checked only at each probe interval: {error}");
        };
        let inotify = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024]));
        let mut events = Self {
            uevents: uevent_socket().inspect_err(warn).ok(),
            error_counts: inotify.inspect_err(warn).ok(),
            mounted: BTreeMap::new(),
        };
        mounts.for_each(|mount| events.watch(mount));
        events
    }

    pub(crate) fn mounts_changed(&mut self, auditor: &Auditor, updates: &[Update]) {
        // A device that was mounted anew within these updates has a new file to watch.
        let added = updates.iter().filter(|update| matches!(update.change, Change::Added(_)));
        let added = added.map(|update| update.change.mount());
        let new_ids = BTreeSet::from_iter(added.clone().map(|mount| mount.id));
        for Update { change, .. } in updates {
            if let Change::Removed(gone) = change
                && self.mounted.contains_key(&gone.device)
                && auditor.mounts_of(gone.device).all(|id| new_ids.contains(&id))
                && let Some((watch, counts)) =
                    self.mounted.remove(&gone.device).flatten().zip(self.error_counts.as_ref())
            {
                let _ = counts.watches().remove(watch);
            }
        }
        for mount in added.filter(|mount| auditor.mounts_of(mount.device).next().is_some()) {
            self.watch(mount);
        }
    }

    fn watch(&mut self, mount: &Mount) {
        if is_on_block_device(mount) {
            self.mounted.entry(mount.device).or_insert_with(|| {
                let file = BlockDevice::of(mount.device)?.ext4_errors_file();
                self.error_counts.as_ref()?.watches().add(file, WatchMask::MODIFY).ok()
            });
        }
    }

    /// Discards the events that are queued. A check that starts now answers them all.
    pub(crate) fn discard_queued(&mut self) {
        let _ = (0..DISCARDED_AT_ONCE).try_for_each(|_| self.next().now_or_never());
    }

    /// Resolves at the next event. It is cancel safe.
    pub(crate) async fn next(&mut self) {
        let uevent = async {
            let Some(socket) = &self.uevents else { return pending().await };
            let mut buffer = [0; UEVENT_SIZE];
            // An error says that the socket's buffer was full, and events were lost.
            while let Ok(length) = socket.recv(&mut buffer).await
                && !may_be_a_loss(&buffer[..length], |device| self.mounted.contains_key(&device))
            {
            }
        };
        let error_count = async {
            let Some(counts) = &mut self.error_counts else { return pending().await };
            while let Some(Ok(event)) = counts.next().await
                && event.mask.contains(EventMask::IGNORED)
            {}
        };
        select! {
            () = uevent => {}
            () = error_count => {}
        }
    }
}

/// tokio has no type for netlink, and receives from any datagram socket alike.
fn uevent_socket() -> io::Result<UnixDatagram> {
    let (flags, protocol) = (SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, netlink::KOBJECT_UEVENT);
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(protocol))?;
    net::bind(&socket, &netlink::SocketAddrNetlink::new(0, KERNEL_GROUP))?;
    UnixDatagram::from_std(socket.into())
}

/// Whether a uevent tells that a mounted device has changed, or that any block device has gone,
/// since that may have lain beneath a mounted one.
fn may_be_a_loss(uevent: &[u8], is_mounted: impl Fn(Device) -> bool) -> bool {
    let uevent = String::from_utf8_lossy(uevent);
    let value = |key| uevent.split('\0').find_map(|variable| variable.strip_prefix(key));
    let number = |key| value(key)?.parse().ok();
    value("SUBSYSTEM=") == Some("block")
        && (value("ACTION=") == Some("remove")
            || number("MAJOR=").zip(number("MINOR=")).is_some_and(is_mounted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_removed_or_a_mounted_block_device_asks_for_a_look() {
        for (action, subsystem, minor, expected) in [
            ("remove", "block", 16, true),
            ("change", "block", 0, true),
            ("change", "block", 16, false),
            ("remove", "net", 0, false),
        ] {
            let uevent = format!(
                "{action}@/devices/a\0ACTION={action}\0SUBSYSTEM={subsystem}\0MAJOR=8\0MINOR={minor}\0"
            );
            assert_eq!(may_be_a_loss(uevent.as_bytes(), |it| it == (8, 0)), expected, "{uevent}");
        }
    }
}
