//! Three ways to keep a copy of the mount table: the agent's, and its two peers.

use std::{
    collections::HashMap,
    ffi::CStr,
    fs::File,
    io::{Read, Seek},
    os::fd::{AsFd, BorrowedFd},
};

use mountwarden_mounts::{Mount, Watcher, mountinfo};
use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags},
};

pub(super) trait Follower: Send {
    /// Sleeps until the kernel has news, and takes it in.
    fn follow(&mut self);

    /// How many mounts the copy has.
    fn count(&self) -> usize;
}

fn sleep_on(fd: BorrowedFd<'_>, event: PollFlags) {
    poll(&mut [PollFd::new(fd, event)], PollTimeout::NONE).unwrap();
}

impl Follower for Watcher {
    fn follow(&mut self) {
        sleep_on(self.as_fd(), PollFlags::POLLIN);
        self.catch_up().unwrap();
        self.take_calls();
    }

    fn count(&self) -> usize {
        self.table().len()
    }
}

/// Reads and parses mountinfo at each wake-up, as systemd does. It does not even look for what
/// changed.
pub(super) struct Rereader {
    file: File,
    text: Vec<u8>,
    table: Vec<Mount>,
}

impl Rereader {
    pub(super) fn new() -> Self {
        let file = File::open("/proc/thread-self/mountinfo").unwrap();
        Self { file, text: Vec::new(), table: Vec::new() }
    }
}

impl Follower for Rereader {
    fn follow(&mut self) {
        sleep_on(self.file.as_fd(), PollFlags::POLLPRI);
        self.text.clear();
        self.file.rewind().and_then(|()| self.file.read_to_end(&mut self.text)).unwrap();
        self.table = mountinfo::parse(&self.text).unwrap();
    }

    fn count(&self) -> usize {
        self.table.len()
    }
}

/// A blocking read of fanotify, and one statmount for each new mount's path. It knows only the
/// mounts that are made after it, and nothing of who made them.
pub(super) struct Floor {
    group: Fanotify,
    table: HashMap<u64, Vec<u8>>,
}

const ATTACH: u64 = 0x0100_0000;
const DETACH: u64 = 0x0200_0000;
/// An event's metadata, and the record with the mount's id.
const EVENT: usize = 40;

impl Floor {
    /// `None` before Linux 6.15.
    pub(super) fn new() -> Option<Self> {
        let (report_mounts, namespace) =
            (InitFlags::from_bits_retain(0x4000), MarkFlags::from_bits_retain(0x110));
        let group =
            Fanotify::init(report_mounts | InitFlags::FAN_CLOEXEC, EventFFlags::O_RDONLY).ok()?;
        let (own, events) = (
            File::open("/proc/thread-self/ns/mnt").unwrap(),
            MaskFlags::from_bits_retain(ATTACH | DETACH),
        );
        group.mark(MarkFlags::FAN_MARK_ADD | namespace, events, own, None::<&str>).unwrap();
        Some(Self { group, table: HashMap::new() })
    }
}

impl Follower for Floor {
    fn follow(&mut self) {
        let mut events = [0; 16 * EVENT];
        let length = nix::unistd::read(&self.group, &mut events).unwrap();
        for event in events[..length].chunks_exact(EVENT) {
            let word = |at| u64::from_ne_bytes(*event[at..].first_chunk().unwrap());
            match word(8) {
                ATTACH => self.table.insert(word(32), mount_point(word(32))),
                _ => self.table.remove(&word(32)),
            };
        }
    }

    fn count(&self) -> usize {
        self.table.len()
    }
}

#[expect(unsafe_code, reason = "no crate wraps statmount")]
fn mount_point(id: u64) -> Vec<u8> {
    const STATMOUNT: libc::c_long = 457;
    const MOUNT_POINT: u64 = 0x10;
    const STRINGS: usize = 512;
    let (request, mut reply) = ([24, id, MOUNT_POINT], [0_u8; 1024]);
    // SAFETY: the kernel reads the 24 bytes of `request`, and writes at most all of `reply`.
    let result =
        unsafe { libc::syscall(STATMOUNT, request.as_ptr(), reply.as_mut_ptr(), reply.len(), 0) };
    assert_eq!(result, 0, "statmount failed");
    let mut strings = reply[STRINGS..].split_inclusive(|&byte| byte == 0).filter(|it| it.len() > 1);
    CStr::from_bytes_with_nul(strings.next().unwrap()).unwrap().to_bytes().into()
}
