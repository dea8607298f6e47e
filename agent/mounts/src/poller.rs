//! The one descriptor that a watcher's owner waits on.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Error, procfs};

/// An epoll set that is readable from any source's wake-up until [`Poller::clear`].
///
/// mountinfo signals a change with `POLLPRI`, and forgets it at the first poll, which may be that
/// of an outer epoll checking on this one. But it is also always `POLLIN`. Asking for that, edge
/// triggered, makes each wake-up last until it is collected here, whoever looks in between.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Epoll,
    own: EventFd,
    _mountinfo: File,
}

impl Poller {
    pub(crate) fn new() -> Result<Self, Error> {
        let mountinfo = procfs::open_mountinfo()?;
        let create = || {
            let own = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            Ok::<_, Errno>((Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, own))
        };
        let (epoll, own) = create().map_err(Error::io("create an epoll set"))?;
        let poller = Self { epoll, own, _mountinfo: mountinfo };
        poller.listen(&poller.own)?;
        poller.listen(&poller._mountinfo)?;
        poller.clear()?;
        Ok(poller)
    }

    /// Makes the set readable at each wake-up of `source`.
    pub(crate) fn listen(&self, source: impl AsFd) -> Result<(), Error> {
        let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        self.epoll.add(source, interest).map_err(Error::io("add to an epoll set"))
    }

    /// Makes the set readable now, for work that is left over.
    pub(crate) fn wake(&self) -> Result<(), Error> {
        self.own.write(1).map(drop).map_err(Error::io("write to an eventfd"))
    }

    /// Forgets the wake-ups so far. Call it before looking at the sources, so that none is lost.
    pub(crate) fn clear(&self) -> Result<(), Error> {
        let mut all_sources = [EpollEvent::empty(); 8];
        let collected = self.epoll.wait(&mut all_sources, EpollTimeout::ZERO);
        collected.map(drop).map_err(Error::io("read an epoll set"))
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
