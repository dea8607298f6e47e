//! Shows whether anything has held a mount, however briefly.

use std::path::PathBuf;

use nix::{
    errno::Errno,
    mount::{MntFlags, umount2},
};

/// Mounts that are marked to expire. The kernel clears that mark whenever it lets go of a mount.
#[derive(Debug)]
pub struct Tripwire(Vec<PathBuf>);

impl Tripwire {
    /// Marks the top mount at each path. None may be in use.
    #[track_caller]
    pub fn set(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let paths = Vec::from_iter(paths);
        assert!(!paths.is_empty(), "there is no mount to mark");
        for path in &paths {
            assert_eq!(umount2(path, MntFlags::MNT_EXPIRE), Err(Errno::EAGAIN), "{path:?}");
        }
        Self(paths)
    }

    /// The mounts that have been held since. The others are unmounted.
    pub fn tripped(mut self) -> Vec<PathBuf> {
        self.0.retain(|path| umount2(path, MntFlags::MNT_EXPIRE).is_err());
        self.0
    }
}
