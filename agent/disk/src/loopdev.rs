//! The loop devices that hold block maps open. All of the crate's unsafe code is here.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::{Error, Result, error::Doing};

const CONTROL: &str = "/dev/loop-control";
const DEVICES: &str = "/sys/block";
/// How often another process may take the free device first, or still have ours open.
const ATTEMPTS: u32 = 500;
const PAUSE: Duration = Duration::from_millis(10);

/// The name that a loop device stores for its file, which is too short for a map's path.
type Label = [u8; 64];

/// Sets up a read-only loop device on `file`, which was opened through `map`.
pub(crate) fn hold(file: &File, map: &Path) -> Result<()> {
    let control = File::open(CONTROL).doing("open", CONTROL.as_ref())?;
    for _ in 0..ATTEMPTS {
        let number = ioctl::get_free(&control).doing("get a loop device from", CONTROL.as_ref())?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = File::open(&path).doing("open", &path)?;
        match ioctl::configure(&device, file, label(map)) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => thread::sleep(PAUSE),
            configured => return configured.doing("put a loop device on", map),
        }
    }
    Err(Error::io("put a loop device on", map, Errno::BUSY))
}

/// The names of the loop devices that hold `map`.
pub(crate) fn holders(map: &Path) -> Result<Vec<String>> {
    let devices = fs::read_dir(DEVICES).doing("list", DEVICES.as_ref())?;
    let names = devices.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    Ok(names.filter(|name| name.starts_with("loop") && holds(name, map)).collect())
}

/// Whether any loop device has its file in or below `dir`.
pub(crate) fn any_below(dir: &Path) -> Result<bool> {
    let devices = fs::read_dir(DEVICES).doing("list", DEVICES.as_ref())?.flatten();
    let mut files = devices.flat_map(|device| fs::read(device.path().join("loop/backing_file")));
    Ok(files.any(|file| Path::new(std::ffi::OsStr::from_bytes(&file)).starts_with(dir)))
}

/// Detaches the loop devices that hold `map`, and waits until they have let go.
pub(crate) fn release(map: &Path) -> Result<()> {
    for name in holders(map)? {
        let path = Path::new("/dev").join(&name);
        // While it is open it can't pass to another file, so this second look is final.
        let cleared = File::open(&path)
            .and_then(|device| if holds(&name, map) { ioctl::clear(&device) } else { Ok(()) });
        match cleared {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) => {}
            cleared => cleared.doing("detach", &path)?,
        }
        // The kernel finishes at the last close, which may be udev's.
        let still_held = |_| {
            holds(&name, map) && {
                thread::sleep(PAUSE);
                true
            }
        };
        if (0..ATTEMPTS).all(still_held) {
            return Err(Error::io("detach", &path, Errno::BUSY));
        }
    }
    Ok(())
}

fn holds(name: &str, map: &Path) -> bool {
    let Ok(file) = fs::read(format!("{DEVICES}/{name}/loop/backing_file")) else { return false };
    let file = file.strip_suffix(b"\n").unwrap_or(&file);
    match file.strip_suffix(b" (deleted)").unwrap_or(file) {
        // The bind was detached, as when the container of the agent that made it ended.
        b"/" => File::open(Path::new("/dev").join(name))
            .and_then(|device| ioctl::label(&device))
            .is_ok_and(|stored| stored == label(map)),
        file => file == map.as_os_str().as_bytes(),
    }
}

fn label(map: &Path) -> Label {
    let text = format!("mountwarden:{}", hex::encode(Sha256::digest(map.as_os_str().as_bytes())));
    let mut label = [0; 64];
    label[..63].copy_from_slice(&text.as_bytes()[..63]);
    label
}

#[expect(unsafe_code, reason = "loop devices are set up by ioctl alone")]
mod ioctl {
    use linux_raw_sys::loop_device::{
        LO_FLAGS_READ_ONLY, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
        loop_config, loop_info64,
    };

    use super::{AsRawFd, File, Label, io};

    fn check(result: libc::c_int) -> io::Result<libc::c_int> {
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }

    pub(super) fn get_free(control: &File) -> io::Result<libc::c_int> {
        // SAFETY: the request takes no argument.
        check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })
    }

    pub(super) fn configure(device: &File, file: &File, label: Label) -> io::Result<()> {
        // SAFETY: the struct is all integers, for which zero is valid.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        config.fd = file.as_raw_fd().cast_unsigned();
        config.info.lo_flags = LO_FLAGS_READ_ONLY as u32;
        config.info.lo_file_name = label;
        // SAFETY: the request reads one `loop_config`, which outlives the call.
        check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &raw const config) })
            .map(drop)
    }

    pub(super) fn label(device: &File) -> io::Result<Label> {
        // SAFETY: the struct is all integers, for which zero is valid.
        let mut info: loop_info64 = unsafe { std::mem::zeroed() };
        // SAFETY: the request writes one `loop_info64`, which outlives the call.
        check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64 as _, &raw mut info) })?;
        Ok(info.lo_file_name)
    }

    pub(super) fn clear(device: &File) -> io::Result<()> {
        // SAFETY: the request takes no argument.
        check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CLR_FD as _) }).map(drop)
    }
}
