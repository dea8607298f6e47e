//! What a follower asks of the kernel about single mounts.

use crate::bpf::Record;
use crate::{Counters, Error, Mount};

/// A number that stands for one mount, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UniqueId(pub(crate) u64);

/// What the kernel said of a mount.
#[derive(Debug)]
pub(crate) struct Stat {
    pub(crate) mount: Mount,
    pub(crate) parent: UniqueId,
}

/// statmount, or the programs that stand in for it.
pub(crate) trait Describe: Send + Sync {
    /// Every visible mount. One that exists throughout the call is never missed.
    fn list(&mut self) -> Result<Vec<UniqueId>, Error>;

    /// Describes a mount, unless mountinfo would not show it: it is gone, or outside our root.
    fn stat(&mut self, id: UniqueId) -> Result<Option<Stat>, Error>;

    /// Fails if the calling thread is in another namespace, where every mount seems to be gone.
    fn check_thread(&self) -> Result<(), Error>;

    /// Adds what it has cost to `counters`.
    fn count(&self, counters: &mut Counters);

    /// Waits for the hooks of a change that has already woken the readers of mountinfo.
    fn await_late_hooks(&self) -> Result<(), Error> {
        Ok(())
    }

    /// The address by which the hooks name a mount, if they do not name it by its id.
    fn address_of(&self, _: UniqueId) -> Option<u64> {
        None
    }

    /// Prepares to describe the mounts that a batch of records names, and gives each its
    /// [`UniqueId`] where the hooks knew none.
    fn identify(&mut self, records: Vec<Record>) -> Result<Vec<Record>, Error> {
        Ok(records)
    }
}
