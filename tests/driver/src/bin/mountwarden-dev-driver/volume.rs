//! Volumes on disk. Each is a directory that appears and goes by one rename, so a crash leaves a
//! whole volume or none.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::atomic::{AtomicU64, Ordering},
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, bail, ensure};
use mountwarden_test_driver::{Request, volume_dir};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    fuse,
    loopdev::{self, Loop},
    mounts::{self, Draft, Options},
};

const VERSION: u32 = 1;
const RECORD: &str = "volume.json";
const MIB: u64 = 1 << 20;
const DEFAULT_SIZE: u64 = 64 * MIB;
const SIZES: std::ops::RangeInclusive<u64> = MIB..=1 << 40;
const BLOCK_SIZE: u64 = 4096;
/// The filesystem at the start of a block volume's image. See [`Volume::mount`].
const ANCHOR_SIZE: u64 = MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Ext4,
    Dir,
    Fuse,
    Block,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Volume {
    version: u32,
    pub(crate) kind: Kind,
    pub(crate) size: u64,
    /// Unpublishing erases it.
    pub(crate) inline: bool,
    /// The name of its image or directory. No other volume on the machine has the same.
    content: String,
    #[serde(skip)]
    dir: PathBuf,
}

impl Volume {
    pub(crate) fn find(data_dir: &Path, handle: &str) -> Result<Option<Self>> {
        let dir = volume_dir(data_dir, handle);
        let volume: Self = match fs::read(dir.join(RECORD)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => {
                serde_json::from_slice(&json?).with_context(|| format!("{dir:?} is damaged"))?
            }
        };
        ensure!(volume.version == VERSION, "{dir:?} has the unknown format {}", volume.version);
        Ok(Some(Self { dir, ..volume }))
    }

    /// The volume that `request` names, which is made on first use.
    pub(crate) fn obtain(data_dir: &Path, request: &Request, inline: bool) -> Result<Self> {
        let Some(volume) = Self::find(data_dir, &request.volume)? else {
            return Self::create(data_dir, request, inline);
        };
        if request.block != (volume.kind == Kind::Block) {
            bail!(Status::failed_precondition(format!("it was made as {:?}", volume.kind)));
        }
        Ok(volume)
    }

    fn create(data_dir: &Path, request: &Request, inline: bool) -> Result<Self> {
        let (kind, size, content) = (kind_for(request)?, size_for(request)?, unique_name());
        let dir = data_dir.join("drafts").join(&content);
        let draft = Self { version: VERSION, kind, size, inline, content, dir };
        let home = volume_dir(data_dir, &request.volume);
        let made = draft.fill().and_then(|()| Ok(rename_durably(&draft.dir, &home)?));
        if made.is_err() {
            let _ = remove_tree(&draft.dir);
        }
        made.map(|()| Self { dir: home, ..draft })
    }

    fn fill(&self) -> Result<()> {
        fs::create_dir(&self.dir)?;
        match self.kind {
            Kind::Dir | Kind::Fuse => fs::create_dir(self.content())?,
            Kind::Ext4 => make_ext4(&self.content(), self.size)?,
            Kind::Block => make_ext4(&self.content(), ANCHOR_SIZE)?,
        }
        self.size_image()?;
        self.save()
    }

    fn size_image(&self) -> io::Result<()> {
        let length = match self.kind {
            Kind::Dir | Kind::Fuse => return Ok(()),
            Kind::Ext4 => self.size,
            Kind::Block => ANCHOR_SIZE + self.size,
        };
        let image = File::options().write(true).open(self.content())?;
        // An expansion that failed may have left it longer, and it never shrinks.
        image.set_len(length.max(image.metadata()?.len()))?;
        image.sync_all()
    }

    fn save(&self) -> Result<()> {
        let draft = self.dir.join("volume.new");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.sync_all()?;
        Ok(rename_durably(&draft, &self.dir.join(RECORD))?)
    }

    pub(crate) fn content(&self) -> PathBuf {
        self.dir.join(&self.content)
    }

    /// Mounts its filesystem on the directory `on`, or binds its device on the file `on`.
    ///
    /// A bind of `/dev/loopN` would not keep that device attached. So a block volume is the second
    /// partition of its image, and the node that is bound lies in a tiny filesystem on the first.
    /// The device then lasts exactly as long as some bind of it does, with no process to hold it.
    pub(crate) fn mount(&self, on: &Path, options: &Options, workbench: &Path) -> Result<()> {
        match self.kind {
            Kind::Dir => mounts::bind(&self.content(), on, options, workbench),
            Kind::Fuse => fuse::mount(&self.content(), on),
            Kind::Ext4 => mounts::mount_ext4(self.device()?.path(), on, options),
            Kind::Block => {
                let (device, anchor) = (self.device()?, Draft::new(workbench, true)?);
                let first = device.partition(1, 0, ANCHOR_SIZE)?;
                let number = fs::metadata(device.partition(2, ANCHOR_SIZE, self.size)?)?.rdev();
                mounts::mount_ext4(&first, anchor.path(), &Options::parse(&[]))?;
                let node = anchor.path().join("device");
                if !fs::metadata(&node).is_ok_and(|node| node.rdev() == number) {
                    let _ = fs::remove_file(&node);
                    mknodat(CWD, &node, FileType::BlockDevice, Mode::from(0o660), number)?;
                }
                mounts::bind(&node, on, options, workbench)
            }
        }
    }

    fn device(&self) -> Result<Loop> {
        Loop::of(&self.content(), self.kind == Kind::Block)
    }

    /// Grows it while it is in use. It never shrinks.
    pub(crate) fn grow(&mut self, size: u64, workbench: &Path) -> Result<()> {
        if size <= self.size {
            return Ok(());
        }
        self.size = checked_size(size)?;
        self.size_image()?;
        if matches!(self.kind, Kind::Ext4 | Kind::Block) {
            let device = self.device()?;
            device.refresh_size()?;
            if self.kind == Kind::Block {
                device.partition(2, ANCHOR_SIZE, self.size)?;
            } else {
                // The pod's own mount may be read-only.
                let draft = Draft::new(workbench, true)?;
                mounts::mount_ext4(device.path(), draft.path(), &Options::parse(&[]))?;
                loopdev::grow_ext4(draft.path(), self.size / BLOCK_SIZE)
                    .context("can't grow a mounted ext4, which takes CAP_SYS_RESOURCE")?;
            }
        }
        self.save()
    }

    pub(crate) fn erase(self, data_dir: &Path) -> Result<()> {
        let doomed = data_dir.join("drafts").join(unique_name());
        rename_durably(&self.dir, &doomed)?;
        Ok(remove_tree(&doomed)?)
    }
}

/// Removes what an earlier run was making or erasing when it died.
pub(crate) fn sweep(data_dir: &Path) -> io::Result<()> {
    fs::create_dir_all(data_dir.join("volumes"))?;
    fs::create_dir_all(data_dir.join("drafts"))?;
    fs::read_dir(data_dir.join("drafts"))?.try_for_each(|draft| remove_tree(&draft?.path()))?;
    File::open(data_dir)?.sync_all()
}

#[expect(clippy::disallowed_methods, reason = "these are the driver's own volumes")]
fn remove_tree(dir: &Path) -> io::Result<()> {
    fs::remove_dir_all(dir)
}

fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    File::open(to.parent().unwrap_or(to))?.sync_all()
}

fn unique_name() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    format!("{now:x}-{:x}-{:x}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

fn make_ext4(image: &Path, size: u64) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    let Some(mkfs) = dirs.map(|dir| dir.join("mkfs.ext4")).find(|file| file.is_file()) else {
        bail!(Status::failed_precondition(
            "mkfs.ext4 is missing: install e2fsprogs, or give the volume `backing: dir`"
        ));
    };
    File::create_new(image)?.set_len(size)?;
    let mut command = Command::new(mkfs);
    command.args(["-qF", "-m0", "-Elazy_journal_init=1", &format!("-b{BLOCK_SIZE}")]).arg(image);
    let output = command.output().context("can't run mkfs.ext4")?;
    ensure!(output.status.success(), "mkfs.ext4: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn kind_for(request: &Request) -> Result<Kind, Status> {
    let backing = request.volume_context.get("backing").map_or("loop", String::as_str);
    match (backing, request.block, request.fs_type.as_str()) {
        ("loop", true, _) => Ok(Kind::Block),
        ("loop", false, "" | "ext4") => Ok(Kind::Ext4),
        ("loop", false, other) => Err(format!("the fsType is {other:?}, and only ext4 is offered")),
        ("dir", false, _) => Ok(Kind::Dir),
        ("fuse", false, _) => Ok(Kind::Fuse),
        ("dir" | "fuse", true, _) => Err(format!("a block volume can't have `backing: {backing}`")),
        (other, ..) => {
            Err(format!("the attribute `backing` is {other:?}, not `loop`, `dir` or `fuse`"))
        }
    }
    .map_err(Status::invalid_argument)
}

fn size_for(request: &Request) -> Result<u64, Status> {
    match (request.required_bytes, request.volume_context.get("size")) {
        (0, None) => Ok(DEFAULT_SIZE),
        (0, Some(text)) => checked_size(quantity(text).ok_or_else(|| {
            Status::invalid_argument(format!("the attribute `size` is {text:?}, not one like 64Mi"))
        })?),
        (bytes, _) => checked_size(bytes),
    }
}

fn checked_size(size: u64) -> Result<u64, Status> {
    let refusal = || Status::out_of_range(format!("{size} bytes is not between 1Mi and 1Ti"));
    SIZES.contains(&size).then(|| size.next_multiple_of(BLOCK_SIZE)).ok_or_else(refusal)
}

fn quantity(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000u64), |prefix| (prefix, 1024));
    let power = ["", "K", "M", "G", "T"].iter().position(|p| p.eq_ignore_ascii_case(prefix))?;
    digits.parse::<u64>().ok()?.checked_mul(base.pow(power as u32))
}
