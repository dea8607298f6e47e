//! Reads fanotify's events for mounts that are attached, detached or moved, from Linux 6.15.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use mountwarden_ebpf_events::kind;
use nix::errno::Errno;
use nix::sys::fanotify::{self, EventFFlags, InitFlags, MarkFlags, MaskFlags};

use crate::Error;
use crate::describe::UniqueId;

const FAN_REPORT_MNT: u32 = 0x4000;
const FAN_MARK_MNTNS: u32 = 0x110;
const FAN_MNT_ATTACH: u64 = 0x0100_0000;
const FAN_MNT_DETACH: u64 = 0x0200_0000;
const FAN_EVENT_INFO_TYPE_MNT: u8 = 7;

/// The kernel queues 16,384 events by default. Past twice that, the rest is newer than the read.
const MAX_EVENTS: usize = 32_768;

/// An event for one mount that was attached, detached or moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MountEvent {
    pub(crate) mount: UniqueId,
    /// [`kind::ADDED`], [`kind::REMOVED`], or for a move [`kind::ATTACHED`].
    pub(crate) kind: u32,
    /// The thread that did it, as the watcher's PID namespace numbers threads, or 0.
    pub(crate) thread: u32,
}

/// The events of one read.
#[derive(Default)]
pub(crate) struct MountEvents {
    pub(crate) list: Vec<MountEvent>,
    /// Whether the kernel dropped an event, or one was not understood.
    pub(crate) gap: bool,
    /// Whether more events are waiting.
    pub(crate) more: bool,
}

/// A mark on one mount namespace. It holds no mount.
pub(crate) struct Fanotify {
    group: fanotify::Fanotify,
    buffer: Vec<u8>,
}

impl Fanotify {
    /// Marks the calling thread's namespace, if the kernel can and CAP_SYS_ADMIN allows it.
    pub(crate) fn open() -> Option<Self> {
        let flags = InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK | InitFlags::FAN_REPORT_TID;
        let flags = flags | InitFlags::from_bits_retain(FAN_REPORT_MNT);
        let group = fanotify::Fanotify::init(flags, EventFFlags::O_RDONLY).ok()?;
        let namespace = File::open("/proc/thread-self/ns/mnt").ok()?;
        let how = MarkFlags::FAN_MARK_ADD | MarkFlags::from_bits_retain(FAN_MARK_MNTNS);
        let what = MaskFlags::from_bits_retain(FAN_MNT_ATTACH | FAN_MNT_DETACH);
        group.mark(how, what, namespace, None::<&str>).ok()?;
        Some(Self { group, buffer: vec![0; 1 << 14] })
    }

    /// Reads at least the events of every operation that finished before this call.
    pub(crate) fn read(&mut self) -> Result<MountEvents, Error> {
        let mut events = MountEvents { more: true, ..MountEvents::default() };
        while events.more && events.list.len() < MAX_EVENTS {
            let length = match nix::unistd::read(&self.group, &mut self.buffer) {
                Err(Errno::EAGAIN) => 0,
                read => read.map_err(Error::io("read fanotify's events"))?,
            };
            let mut rest = &self.buffer[..length];
            while let Some((bytes, after)) = split(rest) {
                let event = decode(bytes);
                events.gap |= event.is_none();
                events.list.extend(event);
                rest = after;
            }
            events.gap |= !rest.is_empty();
            // The kernel fills the buffer for as long as it has events, and they are small.
            events.more = length > self.buffer.len() / 2;
        }
        Ok(events)
    }
}

impl AsFd for Fanotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.group.as_fd()
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// The first event, which begins with its own length, and the rest.
fn split(events: &[u8]) -> Option<(&[u8], &[u8])> {
    let length = u32::from_ne_bytes(field(events, 0)?) as usize;
    events.split_at_checked(length).filter(|_| length > 0)
}

/// Reads a `fanotify_event_metadata`, and the `fanotify_event_info_mnt` after it. An overflow has
/// none.
fn decode(event: &[u8]) -> Option<MountEvent> {
    let info = event.get(u16::from_ne_bytes(field(event, 6)?).into()..)?;
    info.first().filter(|&&kind| kind == FAN_EVENT_INFO_TYPE_MNT)?;
    let kind = match u64::from_ne_bytes(field(event, 8)?) {
        FAN_MNT_ATTACH => kind::ADDED,
        FAN_MNT_DETACH => kind::REMOVED,
        _ => kind::ATTACHED,
    };
    let (mount, thread) = (field(info, 8)?, field(event, 20)?);
    Some(MountEvent {
        mount: UniqueId(u64::from_ne_bytes(mount)),
        kind,
        thread: u32::from_ne_bytes(thread),
    })
}
