//! What a mount's row says of its filesystem.

use std::os::unix::ffi::OsStrExt;

use mountwarden_mounts::Mount;

pub(crate) type DeviceNumber = (u32, u32);

/// The option by which a filesystem says that it takes no writes.
pub(crate) fn read_only_option(mount: &Mount) -> Option<&'static str> {
    let options = || mount.super_options.as_bytes().split(|&byte| byte == b',');
    ["shutdown", "emergency_ro", "ro"]
        .into_iter()
        .find(|word| options().any(|it| it == word.as_bytes()))
}

/// Whether a filesystem is of one of the types that the ext4 driver serves.
pub(crate) fn is_ext(mount: &Mount) -> bool {
    matches!(mount.fstype.as_bytes(), b"ext2" | b"ext3" | b"ext4")
}

/// Whether the kernel has stopped a filesystem's writes after an error. That makes the filesystem
/// read-only, and leaves each of its mounts marked writable.
pub fn is_aborted(mount: &Mount) -> bool {
    match read_only_option(mount) {
        Some("ro") => mount.options.starts_with("rw") && is_ext(mount),
        option => option.is_some(),
    }
}
