//! Tells a folder that was emptied from one whose filesystem went away, which looks the same.

use std::{
    fs, io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, fstat, makedev, open, statx},
    io::Errno,
};
use serde::{Deserialize, Serialize};

const STATE_FILE: &str = "manifests.json";
const VERSION: u64 = 1;
/// `STATX_MNT_ID_UNIQUE`. A kernel that lacks it gives the id that is reused.
const UNIQUE_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);

/// The content of the state file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    version: u64,
    folder: String,
    mount_point: String,
}

/// The mount on which the folder last held manifests.
pub(super) struct MountCheck {
    last: Option<FolderMount>,
    /// Carries `last` to the next run, which may start before the filesystem is mounted.
    state_file: Option<PathBuf>,
    /// That file has yet to be read, which fails while the state directory hangs.
    is_unread: bool,
    is_unsaved: bool,
}

#[derive(PartialEq)]
struct FolderMount {
    folder: PathBuf,
    mount_point: PathBuf,
    /// `None` if it is from an earlier run.
    mount: Option<MountId>,
}

/// A mount's id, and its device number.
type MountId = (u64, u64);

impl MountCheck {
    pub(super) fn new(state_dir: Option<&Path>) -> Self {
        let state_file = state_dir.map(|dir| dir.join(STATE_FILE));
        Self { last: None, is_unread: state_file.is_some(), is_unsaved: false, state_file }
    }

    /// Whether another check is needed, to save what the state directory has not taken.
    pub(super) fn is_unsaved(&self) -> bool {
        self.is_unsaved
    }

    /// Fails if `folder`, a real path that was just listed, is no longer on its mount.
    pub(super) fn check(&mut self, folder: &Path, empty: bool) -> io::Result<()> {
        if let Some(state_file) = self.state_file.as_ref().filter(|_| self.is_unread) {
            match mountwarden_state::read_json(state_file) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut && empty => {
                    return Err(io::Error::other(format!(
                        "it is empty, and whether its filesystem is mounted can't be told: {error}"
                    )));
                }
                stored => self.last = stored.ok().flatten().and_then(FolderMount::from_stored),
            }
            self.is_unread = false;
        }
        let here = FolderMount::of(folder)?;
        if let Some(last) = self.last.as_ref().filter(|last| last.is_unmounted(&here, empty)) {
            return Err(io::Error::other(format!(
                "the filesystem that held its manifests is no longer mounted at {:?}; mount it \
                 again, or put a manifest there and restart the agent",
                last.mount_point
            )));
        }
        let here = (!empty).then_some(here);
        if here != self.last || self.is_unsaved {
            self.last = here;
            let saved = self.save();
            self.is_unsaved = saved.is_err();
            if let Err(error) = saved {
                tracing::debug!("can't record where the manifests are mounted: {error}");
            }
        }
        Ok(())
    }

    fn save(&self) -> io::Result<()> {
        let Some(state_file) = &self.state_file else { return Ok(()) };
        let Some(FolderMount { folder, mount_point, .. }) = &self.last else {
            return mountwarden_state::remove(state_file);
        };
        let [folder, mount_point] = [folder, mount_point].map(|path| path.to_string_lossy().into());
        let content = serde_json::to_string(&Stored { version: VERSION, folder, mount_point })?;
        mountwarden_state::write_synced(state_file, format!("{content}\n").as_bytes())
    }
}

impl FolderMount {
    fn of(folder: &Path) -> io::Result<Self> {
        let mount = mount_id(folder)?;
        let on_it = folder.ancestors().take_while(|dir| mount_id(dir).is_ok_and(|id| id == mount));
        let mount_point = on_it.last().unwrap_or(folder).to_owned();
        Ok(Self { folder: folder.to_owned(), mount_point, mount: Some(mount) })
    }

    fn from_stored(Stored { version, folder, mount_point }: Stored) -> Option<Self> {
        let (folder, mount_point) = (folder.into(), mount_point.into());
        (version == VERSION).then_some(Self { folder, mount_point, mount: None })
    }

    fn is_unmounted(&self, here: &Self, empty: bool) -> bool {
        let unmounted =
            here.folder == self.folder && !here.mount_point.starts_with(&self.mount_point);
        match self.mount {
            // Files that the mount used to hide say nothing of today's pods.
            Some(_) => unmounted || empty && here.mount != self.mount,
            None => unmounted && empty,
        }
    }
}

fn mount_id(path: &Path) -> io::Result<MountId> {
    match statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID | UNIQUE_ID) {
        Ok(found) if found.stx_mnt_id != 0 => {
            Ok((found.stx_mnt_id, makedev(found.stx_dev_major, found.stx_dev_minor)))
        }
        // Before Linux 5.8.
        Ok(_) | Err(Errno::NOSYS) => {
            let dir = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let info = fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", dir.as_raw_fd()))?;
            let id =
                info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
            Ok((id.ok_or(Errno::NOSYS)?, fstat(dir)?.st_dev))
        }
        Err(errno) => Err(errno.into()),
    }
}
