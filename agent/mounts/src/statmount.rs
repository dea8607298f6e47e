//! Asks the kernel about one mount, and formats the answer as mountinfo would.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use linux_raw_sys::general::{self as linux, statmount};
use nix::errno::Errno;

use crate::describe::{Describe, Stat, UniqueId};
use crate::sys::{self, Plain};
use crate::{Counters, Error, Mount, Propagation, Table, mountinfo, procfs};

const EVERYTHING: u32 = linux::STATMOUNT_SB_BASIC
    | linux::STATMOUNT_MNT_BASIC
    | linux::STATMOUNT_MNT_ROOT
    | linux::STATMOUNT_MNT_POINT
    | linux::STATMOUNT_MNT_NS_ID
    | linux::STATMOUNT_MNT_OPTS
    | linux::STATMOUNT_FS_TYPE
    | linux::STATMOUNT_FS_SUBTYPE
    | linux::STATMOUNT_SB_SOURCE;

/// The options that mountinfo shows after `rw` or `ro`, in its order.
const MOUNT_OPTIONS: [(u32, &str); 8] = [
    (linux::MOUNT_ATTR_NOSUID, ",nosuid"),
    (linux::MOUNT_ATTR_NODEV, ",nodev"),
    (linux::MOUNT_ATTR_NOEXEC, ",noexec"),
    (linux::MOUNT_ATTR_NOATIME, ",noatime"),
    (linux::MOUNT_ATTR_NODIRATIME, ",nodiratime"),
    (RELATIME, ",relatime"),
    (linux::MOUNT_ATTR_NOSYMFOLLOW, ",nosymfollow"),
    (linux::MOUNT_ATTR_IDMAP, ",idmapped"),
];
/// The kernel's own value for this is 0, which no bit test finds.
const RELATIME: u32 = 1 << 31;
const SUPER_OPTIONS: [(u32, &str); 4] = [
    (linux::MS_SYNCHRONOUS, ",sync"),
    (linux::MS_DIRSYNC, ",dirsync"),
    (linux::MS_MANDLOCK, ",mand"),
    (linux::MS_LAZYTIME, ",lazytime"),
];

/// statmount and listmount, bound to one namespace.
#[derive(Debug)]
pub(crate) struct Statmount {
    namespace: u64,
    inode: u64,
    buffer: Vec<u8>,
    calls: u64,
}

impl Statmount {
    /// Binds to the calling thread's namespace, if statmount describes some mount of its `table`
    /// just as mountinfo did. Early versions leave out the source.
    pub(crate) fn agreeing_with(table: &Table) -> Option<Self> {
        let mut this = Self {
            namespace: 0,
            inode: procfs::namespace().ok()?,
            buffer: vec![0; 1 << 14],
            calls: 0,
        };
        let agrees = |mount: &Mount| !mount.source.is_empty() && table.get(mount.id) == Some(mount);
        let ids = this.list().ok()?.into_iter().take(64);
        ids.filter_map(|id| this.stat(id).ok()?).find(|stat| agrees(&stat.mount))?;
        // The buffer still holds that mount's reply.
        Some(Self { namespace: statmount::split_from(&this.buffer)?.0.mnt_ns_id, ..this })
    }
}

impl Describe for Statmount {
    fn check_thread(&self) -> Result<(), Error> {
        procfs::check_namespace(self.inode)
    }

    fn count(&self, counters: &mut Counters) {
        counters.statmount_calls += self.calls;
    }

    fn list(&mut self) -> Result<Vec<UniqueId>, Error> {
        let mut all = Vec::new();
        let mut page = [0; 1024];
        loop {
            let after = all.last().map_or(0, |&UniqueId(id)| id);
            let count = sys::list_mounts(self.namespace, after, &mut page)
                .map_err(Error::io("list the mounts"))?;
            all.extend(page[..count].iter().copied().map(UniqueId));
            if count < page.len() {
                return Ok(all);
            }
        }
    }

    fn stat(&mut self, id: UniqueId) -> Result<Option<Stat>, Error> {
        loop {
            self.calls += 1;
            match sys::stat_mount(id.0, EVERYTHING, &mut self.buffer) {
                Ok(()) => return Ok(decode(&self.buffer)),
                Err(Errno::ENOENT) => return Ok(None),
                Err(Errno::EOVERFLOW) if self.buffer.len() < 1 << 26 => {
                    self.buffer.resize(self.buffer.len() * 2, 0);
                }
                Err(errno) => return Err(Error::io("describe a mount with statmount")(errno)),
            }
        }
    }
}

pub(crate) fn decode(buffer: &[u8]) -> Option<Stat> {
    let (stat, strings) = statmount::split_from(buffer)?;
    // The kernel leaves an empty string out of the mask.
    let string = |bit: u32, offset: u32| {
        let text = strings.get(offset as usize..).filter(|_| stat.mask & u64::from(bit) != 0)?;
        Some(OsStr::from_bytes(CStr::from_bytes_until_nul(text).ok()?.to_bytes()))
    };
    let mut fstype = string(linux::STATMOUNT_FS_TYPE, stat.fs_type).unwrap_or_default().to_owned();
    if let Some(subtype) = string(linux::STATMOUNT_FS_SUBTYPE, stat.fs_subtype) {
        fstype.extend([OsStr::new("."), subtype]);
    }
    let mut super_options = super_flags(stat.sb_flags);
    if let Some(own) = string(linux::STATMOUNT_MNT_OPTS, stat.mnt_opts) {
        super_options.extend([",".into(), mountinfo::unescape(own.as_bytes())]);
    }
    let mount = Mount {
        id: stat.mnt_id_old.into(),
        parent_id: stat.mnt_parent_id_old.into(),
        device: (stat.sb_dev_major, stat.sb_dev_minor),
        root: string(linux::STATMOUNT_MNT_ROOT, stat.mnt_root).unwrap_or_default().into(),
        target: string(linux::STATMOUNT_MNT_POINT, stat.mnt_point)?.into(),
        options: mount_options(stat.mnt_attr as u32),
        propagation: propagation(&stat),
        fstype,
        source: string(linux::STATMOUNT_SB_SOURCE, stat.sb_source).unwrap_or_default().into(),
        super_options,
    };
    Some(Stat { mount, parent: UniqueId(stat.mnt_parent_id) })
}

fn mount_options(attributes: u32) -> String {
    let relative = attributes & linux::MOUNT_ATTR__ATIME == linux::MOUNT_ATTR_RELATIME;
    let is_read_only = attributes & linux::MOUNT_ATTR_RDONLY != 0;
    words(is_read_only, attributes | if relative { RELATIME } else { 0 }, &MOUNT_OPTIONS)
}

/// A superblock's flags, as they begin its options in mountinfo.
pub(crate) fn super_flags(flags: u32) -> OsString {
    words(flags & linux::MS_RDONLY != 0, flags, &SUPER_OPTIONS).into()
}

/// `rw` or `ro`, and then the name of each flag that is set.
pub(crate) fn words(is_read_only: bool, flags: u32, names: &[(u32, &'static str)]) -> String {
    let access = if is_read_only { "ro" } else { "rw" };
    let set = names.iter().filter(|(flag, _)| flags & flag != 0).map(|&(_, name)| name);
    std::iter::once(access).chain(set).collect()
}

fn propagation(stat: &statmount) -> Propagation {
    let is = |flag: u32| stat.mnt_propagation & u64::from(flag) != 0;
    Propagation {
        shared: is(linux::MS_SHARED).then_some(stat.mnt_peer_group),
        master: is(linux::MS_SLAVE).then_some(stat.mnt_master),
        unbindable: is(linux::MS_UNBINDABLE),
    }
}
