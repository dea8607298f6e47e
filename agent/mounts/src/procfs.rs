//! The watched namespace's mountinfo file: its content, and its signal of a change.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{Error, Table, mountinfo};

/// Opens the calling thread's mountinfo. The file stays with that namespace, whoever reads it.
pub(crate) fn open_mountinfo() -> Result<File, Error> {
    File::open("/proc/thread-self/mountinfo").map_err(Error::io("open /proc/thread-self/mountinfo"))
}

/// The inode of the calling thread's mount namespace.
pub(crate) fn namespace() -> Result<u64, Error> {
    let metadata = std::fs::metadata("/proc/thread-self/ns/mnt");
    Ok(metadata.map_err(Error::io("look at /proc/thread-self/ns/mnt"))?.ino())
}

/// Fails unless the calling thread is in the mount namespace with this inode.
pub(crate) fn check_namespace(inode: u64) -> Result<(), Error> {
    if namespace()? == inode { Ok(()) } else { Err(Error::ForeignThread) }
}

/// Whether `fd` has `event` right now.
pub(crate) fn is_ready(fd: BorrowedFd<'_>, event: PollFlags) -> io::Result<bool> {
    let mut fds = [PollFd::new(fd, event)];
    loop {
        match poll(&mut fds, PollTimeout::ZERO) {
            Ok(_) => return Ok(fds[0].revents().is_some_and(|found| found.contains(event))),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// An open mountinfo that nothing else polls.
#[derive(Debug)]
pub(crate) struct Mountinfo {
    file: File,
    /// A change signal that was taken from the kernel, and not yet handed on.
    changed: bool,
    reads: u64,
}

impl Mountinfo {
    pub(crate) fn open() -> Result<Self, Error> {
        Ok(Self { file: open_mountinfo()?, changed: false, reads: 0 })
    }

    /// How often the file was read.
    pub(crate) fn reads(&self) -> u64 {
        self.reads
    }

    /// Whether the kernel announced a change since this was last asked.
    pub(crate) fn take_change_signal(&mut self) -> Result<bool, Error> {
        Ok(self.poll()? | std::mem::take(&mut self.changed))
    }

    /// Waits until the kernel has finished the change to any mount table that it is making. It
    /// holds that lock for reading to write a line of mountinfo, and this asks for one line.
    pub(crate) fn await_lock(&self) -> Result<(), Error> {
        self.file.read_at(&mut [0], 0).map(drop).map_err(Error::io("read mountinfo"))
    }

    /// Reads a table that shows every operation that finished before the call, and drops none of
    /// `known` after only one torn read. A change during the read stays signalled.
    pub(crate) fn snapshot(&mut self, known: &Table) -> Result<Table, Error> {
        self.take_change_signal()?;
        settle(known, || self.read())
    }

    fn read(&mut self) -> Result<Reading, Error> {
        self.reads += 1;
        let mut text = Vec::with_capacity(1 << 16);
        (self.file.rewind().and_then(|()| self.file.read_to_end(&mut text)))
            .map_err(Error::io("read mountinfo"))?;
        let torn = self.poll()?;
        self.changed |= torn;
        let table = mountinfo::parse(&text).map_err(Error::Parse)?.into_iter().collect();
        Ok(Reading { table, torn })
    }

    fn poll(&self) -> Result<bool, Error> {
        is_ready(self.file.as_fd(), PollFlags::POLLPRI).map_err(Error::io("poll mountinfo"))
    }
}

struct Reading {
    table: Table,
    /// Whether the namespace changed during the read, which can make a kernel skip a line.
    torn: bool,
}

/// Accepts that a mount is gone after one whole read, or after two torn ones. It never waits for a
/// whole read, since a busy node may not allow one.
fn settle(known: &Table, mut read: impl FnMut() -> Result<Reading, Error>) -> Result<Table, Error> {
    let mut first = read()?;
    if !first.torn || known.missing_from(&first.table).next().is_none() {
        return Ok(first.table);
    }
    let second = read()?;
    if !second.torn {
        return Ok(second.table);
    }
    first.table.merge(second.table);
    Ok(first.table)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mount;

    fn table(ids: &[u64]) -> Table {
        ids.iter().map(|&id| Mount { id, ..Mount::default() }).collect()
    }

    /// Settles on exactly these reads, knowing mounts 1 and 2.
    fn settled(reads: &[(&[u64], bool)]) -> Table {
        let mut reads = reads.iter().map(|&(ids, torn)| Reading { table: table(ids), torn });
        let result = settle(&table(&[1, 2]), || Ok(reads.next().unwrap())).unwrap();
        assert!(reads.next().is_none());
        result
    }

    #[test]
    fn one_whole_read_proves_an_absence() {
        assert_eq!(settled(&[(&[1], false)]), table(&[1]));
        assert_eq!(settled(&[(&[1, 3], true), (&[1], false)]), table(&[1]));
    }

    #[test]
    fn one_torn_read_proves_no_absence() {
        assert_eq!(settled(&[(&[1], true), (&[2], true)]), table(&[1, 2]));
    }

    #[test]
    fn two_torn_reads_prove_an_absence() {
        assert_eq!(settled(&[(&[1], true), (&[1, 3], true)]), table(&[1, 3]));
    }

    #[test]
    fn a_torn_read_that_loses_nothing_is_not_repeated() {
        assert_eq!(settled(&[(&[1, 2, 3], true)]), table(&[1, 2, 3]));
    }
}
