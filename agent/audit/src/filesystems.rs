//! Judges a mounted filesystem by what sysfs and `statfs` say of it.

use std::path::Path;

use mountwarden_core::{Certainty, FindingKind, Observation};
use mountwarden_host::BlockDevice;

use crate::{
    MountedVolume,
    superblock::{is_ext, read_only_option},
};

const MIB: u64 = 1 << 20;
/// A filesystem keeps up to an eighth of its device for itself, and a journal of up to this size.
const JOURNAL: u64 = 128 * MIB;

/// What `statfs` says of a filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Its size in bytes.
    pub bytes: u64,
    /// How many of those are free.
    pub free_bytes: u64,
    /// How many inodes it has, or 0 if it counts none.
    pub inodes: u64,
    /// How many of those are free.
    pub free_inodes: u64,
}

impl Usage {
    /// Whether no file can be made although there is room for its data.
    pub fn lacks_inodes(&self) -> bool {
        self.inodes > 0 && self.free_inodes == 0 && self.free_bytes > 0
    }
}

impl MountedVolume {
    /// Reports the errors that ext4 has met since it was mounted. It reads `/sys`.
    ///
    /// On Linux 6.1 and 6.12 this is the only sign that an error has stopped its writes.
    pub fn filesystem_errors(&self) -> Option<Observation> {
        let mount = Some(&self.mount).filter(|it| is_ext(it) && read_only_option(it).is_none())?;
        let device = BlockDevice::of(mount.device)?;
        let errors = device.ext4_errors()?;
        // A new mount gets the old superblock if something has held that, so the times come first.
        let are_old = errors.predate_mount.unwrap_or(errors.count <= self.ext4_errors_at_mount);
        let message = format!(
            "ext4 has met an error on {} since it was mounted, and may take no more writes \
             (errors_count is {})",
            device.name(),
            errors.count
        );
        (!are_old).then(|| self.observe(FindingKind::FilesystemError, Certainty::Certain, message))
    }

    /// Reports a filesystem that has no inode left.
    pub fn out_of_inodes(&self, usage: Usage) -> Option<Observation> {
        let message = format!(
            "all {} inodes are in use, so no file can be made although {} MiB are free",
            usage.inodes,
            usage.free_bytes / MIB
        );
        (usage.lacks_inodes() && read_only_option(&self.mount).is_none())
            .then(|| self.observe(FindingKind::OutOfInodes, Certainty::Certain, message))
    }

    /// Reports a filesystem that is much smaller than both its volume and its device. It reads
    /// `/sys`.
    pub fn undersized(&self, usage: Usage) -> Option<Observation> {
        let is_short_of = |size: &u64| usage.bytes + size / 8 + JOURNAL < *size;
        let capacity =
            self.capacity.filter(is_short_of).filter(|_| self.mount.root == Path::new("/"))?;
        let device = BlockDevice::of(self.mount.device)?;
        let size = device.size().filter(is_short_of)?;
        let message = format!(
            "its filesystem has {} MiB, on {} of {} MiB, and the PersistentVolume's capacity is {} MiB",
            usage.bytes / MIB,
            device.name(),
            size / MIB,
            capacity / MIB
        );
        // An expansion grows the device first.
        Some(self.observe(FindingKind::WrongSize, Certainty::Passing, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filesystem_that_counts_no_inodes_lacks_none() {
        let uncounted = Usage { bytes: MIB, free_bytes: MIB, ..Usage::default() };
        assert!(!uncounted.lacks_inodes());
        assert!(Usage { inodes: 32, ..uncounted }.lacks_inodes());
    }
}
