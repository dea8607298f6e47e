//! What the kernel says of mounts and loop devices.

use std::{
    ffi::CString,
    fs, io,
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use mountwarden_test_node::Node;
use nix::libc;

/// The id of the mount that a path leads to. Unlike mountinfo's, since Linux 6.8 it is never
/// reused.
#[expect(unsafe_code, reason = "nix has no statx")]
pub(crate) fn mount_id(path: &Path) -> io::Result<u64> {
    const STATX_MNT_ID_UNIQUE: u32 = 0x4000;
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut stat = MaybeUninit::<libc::statx>::zeroed();
    let mask = libc::STATX_MNT_ID | STATX_MNT_ID_UNIQUE;
    // SAFETY: the kernel reads the string, and writes one `statx`, for which zeros are valid too.
    unsafe {
        match libc::statx(libc::AT_FDCWD, path.as_ptr(), 0, mask, stat.as_mut_ptr()) {
            0 => Ok(stat.assume_init().stx_mnt_id),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The loop devices of this node, the driver's and the agent's.
pub(crate) fn loop_devices(node: &Node) -> Vec<PathBuf> {
    let home = node.root.parent().unwrap();
    // A file on a detached mount shows only the end of its path. Images are named for their maker.
    let maker = format!("-{:x}-", node.driver.pid().unwrap());
    let ours = |device: &fs::DirEntry| {
        let file = fs::read_to_string(device.path().join("loop/backing_file"));
        file.is_ok_and(|file| {
            let image = file.rsplit('/').next().unwrap_or_default();
            Path::new(&file).starts_with(home)
                || file.contains("/driver/") && image.contains(&maker)
        })
    };
    let devices = fs::read_dir("/sys/block").unwrap().flatten().filter(ours);
    devices.map(|device| Path::new("/dev").join(device.file_name())).collect()
}
