//! Loop devices, and the other ioctls on block devices.
//!
//! Each device is set to autoclear: it goes when the last mount or open file lets go of it.

#![expect(unsafe_code, reason = "these ioctls have no safe wrapper")]

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

const LOOP_GET_STATUS64: u32 = 0x4c05;
const LOOP_SET_CAPACITY: u32 = 0x4c07;
const LOOP_CONFIGURE: u32 = 0x4c0a;
const LOOP_CTL_GET_FREE: u32 = 0x4c82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_PARTSCAN: u32 = 8;
const BLKPG: u32 = 0x1269;
const BLKPG_ADD_PARTITION: i32 = 1;
const BLKPG_RESIZE_PARTITION: i32 = 3;
const EXT4_IOC_RESIZE_FS: u32 = 0x4008_6610;

/// `struct loop_info64`.
#[repr(C)]
#[derive(Default)]
struct LoopInfo {
    device: u64,
    inode: u64,
    _geometry: [u64; 3],
    _numbers: [u32; 3],
    flags: u32,
    _names_and_keys: [u64; 22],
}

/// `struct loop_config`.
#[repr(C)]
#[derive(Default)]
struct LoopConfig {
    fd: u32,
    _block_size: u32,
    info: LoopInfo,
    _reserved: [u64; 8],
}

/// `struct blkpg_partition`.
#[repr(C)]
struct Partition {
    start: u64,
    length: u64,
    number: i32,
    _names: [u8; 128],
}

/// `struct blkpg_ioctl_arg`.
#[repr(C)]
struct PartitionChange<'a> {
    operation: i32,
    _flags: i32,
    size: i32,
    partition: &'a Partition,
}

const _: () = assert!(size_of::<LoopInfo>() == 232 && size_of::<LoopConfig>() == 304);

/// # Safety
///
/// `T` must have the layout that the kernel expects for `request`, and be valid for any bytes that
/// the kernel writes to it.
unsafe fn ioctl<T>(file: &File, request: u32, argument: &mut T) -> io::Result<i32> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), request as _, std::ptr::from_mut(argument)) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// An open loop device.
pub(crate) struct Loop {
    file: File,
    path: PathBuf,
}

impl Loop {
    /// The device that shows `image`, which is attached if need be. A second device on one image
    /// would be a second cache of it, and corrupt it.
    pub(crate) fn of(image: &Path, partitioned: bool) -> Result<Self> {
        match Self::find(image)? {
            Some(device) => Ok(device),
            None => Self::attach(image, partitioned),
        }
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: File::options().read(true).write(true).open(&path)?, path })
    }

    /// The path in sysfs may be from a dead namespace, so it only narrows the search by file name.
    fn find(image: &Path) -> Result<Option<Self>> {
        let wanted = fs::metadata(image).with_context(|| format!("can't find {image:?}"))?;
        let devices = fs::read_dir("/sys/block").context("can't list /sys/block")?.flatten();
        let namesakes = devices.filter(|device| {
            let backing = fs::read(device.path().join("loop/backing_file")).unwrap_or_default();
            Path::new(String::from_utf8_lossy(&backing).trim_end()).file_name() == image.file_name()
        });
        let mut open =
            namesakes.flat_map(|device| Self::open(Path::new("/dev").join(device.file_name())));
        Ok(open.find(|device| {
            let mut info = LoopInfo::default();
            // SAFETY: this request fills in a `loop_info64`.
            let read = unsafe { ioctl(&device.file, LOOP_GET_STATUS64, &mut info) };
            read.is_ok() && (info.device, info.inode) == (wanted.dev(), wanted.ino())
        }))
    }

    fn attach(image: &Path, partitioned: bool) -> Result<Self> {
        let control = File::open("/dev/loop-control")
            .context("can't open /dev/loop-control; `backing: dir` needs no loop device")?;
        let backing = File::options().read(true).write(true).open(image)?;
        let mut config =
            LoopConfig { fd: backing.as_raw_fd().cast_unsigned(), ..Default::default() };
        config.info.flags = LO_FLAGS_AUTOCLEAR | if partitioned { LO_FLAGS_PARTSCAN } else { 0 };
        for _ in 0..1000 {
            // SAFETY: this request ignores its argument.
            let number = unsafe { ioctl(&control, LOOP_CTL_GET_FREE, &mut ()) }?;
            let attached = Self::open(format!("/dev/loop{number}").into()).and_then(|device| {
                // SAFETY: this request reads a `loop_config`.
                unsafe { ioctl(&device.file, LOOP_CONFIGURE, &mut config) }.map(|_| device)
            });
            match attached {
                // Somebody else took it first.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                _ => return attached.with_context(|| format!("can't attach /dev/loop{number}")),
            }
        }
        bail!("no loop device came free")
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Makes it as large as its image now is.
    pub(crate) fn refresh_size(&self) -> io::Result<()> {
        // SAFETY: this request ignores its argument.
        unsafe { ioctl(&self.file, LOOP_SET_CAPACITY, &mut ()) }.map(drop)
    }

    /// Adds or resizes a partition, with no table on the disk, and returns its device.
    pub(crate) fn partition(&self, number: i32, start: u64, length: u64) -> Result<PathBuf> {
        let partition = &Partition { start, length, number, _names: [0; 128] };
        let change = |operation| {
            let size = size_of::<Partition>() as i32;
            let mut change = PartitionChange { operation, _flags: 0, size, partition };
            // SAFETY: this request reads a `blkpg_ioctl_arg`, and the partition that it points to.
            unsafe { ioctl(&self.file, BLKPG, &mut change) }
        };
        change(BLKPG_RESIZE_PARTITION)
            .or_else(|_| change(BLKPG_ADD_PARTITION))
            .with_context(|| format!("can't partition {:?}", self.path))?;
        Ok(format!("{}p{number}", self.path.display()).into())
    }
}

/// Grows the ext4 filesystem that is mounted at `path`.
pub(crate) fn grow_ext4(path: &Path, mut blocks: u64) -> io::Result<()> {
    // SAFETY: this request reads a `u64`.
    unsafe { ioctl(&File::open(path)?, EXT4_IOC_RESIZE_FS, &mut blocks) }.map(drop)
}
