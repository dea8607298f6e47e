//! Random mount operations, from a seed. Many fail, as they would for anyone.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use fastrand::Rng;
use linux_raw_sys::general::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC};
use nix::mount::{MntFlags, MsFlags, mount, umount, umount2};

use crate::mounting::{self, NONE, attach, set};
use crate::support::{Peer, truth};

const NAMES: [&[u8]; 3] = [b"a", b"b c", b"\xff\\\n"];
/// Binds among peers multiply, so past this many mounts the next operation is a clearing.
const CROWD: usize = 48;

type Operation = fn(&mut Rng, &Path, &Path) -> nix::Result<()>;

/// Each gets a path that is likely a mount, and one that may be anything.
const OPERATIONS: [(&str, Operation); 16] = [
    ("mount", |rng, _, any| {
        let source = *pick(rng, &["plain", "", "with space", "#\\"]);
        mount(Some(source), any, Some("tmpfs"), options(rng), NONE)
    }),
    ("stack", |rng, mounted, _| mount(Some("stacked"), mounted, Some("tmpfs"), options(rng), NONE)),
    ("bind", |_, mounted, any| attach(any, mounted, MsFlags::MS_BIND)),
    ("rbind", |_, mounted, any| attach(mounted, any, MsFlags::MS_BIND | MsFlags::MS_REC)),
    ("move", |_, mounted, any| attach(mounted, any, MsFlags::MS_MOVE)),
    ("umount", |_, mounted, _| umount(mounted)),
    ("lazy umount", |_, mounted, _| umount2(mounted, MntFlags::MNT_DETACH)),
    ("remount", |rng, mounted, _| set(mounted, MsFlags::MS_REMOUNT | options(rng))),
    ("bind remount", |rng, mounted, _| {
        set(mounted, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | options(rng))
    }),
    ("propagation", |rng, mounted, _| {
        set(mounted, propagation(rng) | *pick(rng, &[MsFlags::MS_REC, MsFlags::empty()]))
    }),
    ("relative", |_, mounted, any| {
        env::set_current_dir(any.parent().unwrap()).map_err(|_| nix::Error::ENOENT)?;
        let result = attach(mounted, Path::new(any.file_name().unwrap()), MsFlags::MS_BIND);
        env::set_current_dir("/").unwrap();
        result
    }),
    ("symlink", |_, mounted, any| {
        let link = any.with_extension("link");
        let _ = fs::remove_file(&link);
        symlink(any, &link).map_err(|_| nix::Error::EROFS)?;
        attach(mounted, &link, MsFlags::MS_BIND)
    }),
    ("fsmount", |_, _, any| mounting::move_mount(&mounting::fsmount()?, any, false)),
    ("open_tree", |rng, mounted, any| {
        mounting::move_mount(&mounting::open_tree(mounted)?, any, rng.bool())
    }),
    ("mount_setattr", |rng, mounted, _| {
        let (on, off) =
            *pick(rng, &[(MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC), (MOUNT_ATTR_NOEXEC, 0)]);
        let propagation = if rng.bool() { propagation(rng) } else { MsFlags::empty() };
        mounting::mount_setattr(mounted, on, off, propagation)
    }),
    ("fspick", |rng, mounted, _| mounting::resize(mounted, rng.u32(1000..9000))),
];

/// A playground with a shared and a private half, and a second namespace.
pub(crate) struct Operations {
    rng: Rng,
    halves: [PathBuf; 2],
    peer: Peer,
    kinds: Vec<(&'static str, Operation)>,
    /// How often each kind succeeded.
    pub(crate) done: BTreeMap<&'static str, u32>,
}

impl Operations {
    /// Does every kind of operation but those `left_out`.
    pub(crate) fn new(seed: u64, scratch: &Path, left_out: &[&str]) -> Self {
        let kinds = OPERATIONS.into_iter().filter(|(name, _)| !left_out.contains(name)).collect();
        let halves = ["shared", "private"].map(|name| mounting::tmpfs(scratch.join(name)));
        set(&halves[1], MsFlags::MS_PRIVATE).unwrap();
        Self { rng: Rng::with_seed(seed), halves, peer: Peer::new(), kinds, done: BTreeMap::new() }
    }

    pub(crate) fn step(&mut self) {
        let mut targets: Vec<_> = truth().into_values().map(|mount| mount.target).collect();
        targets.retain(|target| {
            self.halves.iter().any(|half| target.starts_with(half) && target != half)
        });
        targets.sort();
        let any = self.path();
        let mounted =
            if targets.is_empty() { any.clone() } else { pick(&mut self.rng, &targets).clone() };
        let (name, succeeded) = match self.rng.u32(..40) {
            _ if targets.len() > CROWD => ("clearing", self.clear(&targets)),
            0 => ("namespace's death", self.kill_peer()),
            1 => ("mount point's removal", self.remove_mount_point(&any)),
            2..12 => {
                let ((_, operation), mut rng) =
                    (*pick(&mut self.rng, &self.kinds), self.rng.fork());
                (
                    "from the peer",
                    self.peer.run(move || operation(&mut rng, &mounted, &any)).is_ok(),
                )
            }
            _ => {
                let (name, operation) = *pick(&mut self.rng, &self.kinds);
                (name, operation(&mut self.rng, &mounted, &any).is_ok())
            }
        };
        *self.done.entry(name).or_default() += u32::from(succeeded);
    }

    fn path(&mut self) -> PathBuf {
        let mut path = pick(&mut self.rng, &self.halves).clone();
        for _ in 0..self.rng.u32(1..=3) {
            path.push(OsStr::from_bytes(pick::<&[u8]>(&mut self.rng, &NAMES)));
        }
        let _ = fs::create_dir_all(&path);
        path
    }

    fn clear(&self, targets: &[PathBuf]) -> bool {
        self.peer.renew();
        targets.iter().filter(|target| umount2(*target, MntFlags::MNT_DETACH).is_ok()).count() > 0
    }

    fn kill_peer(&self) -> bool {
        self.peer.renew();
        true
    }

    /// The kernel allows it where the folder is no mount point in the remover's own namespace.
    fn remove_mount_point(&self, any: &Path) -> bool {
        let doomed = any.with_extension("doomed");
        let _ = fs::create_dir(&doomed);
        let mounted = attach(any, &doomed, MsFlags::MS_BIND | MsFlags::MS_REC).is_ok();
        let path = doomed.clone();
        let removed = self.peer.run(|| fs::remove_dir(path).is_ok());
        let _ = umount2(&doomed, MntFlags::MNT_DETACH);
        mounted && removed
    }
}

fn pick<'a, T>(rng: &mut Rng, among: &'a [T]) -> &'a T {
    &among[rng.usize(..among.len())]
}

fn options(rng: &mut Rng) -> MsFlags {
    let all = [
        MsFlags::MS_RDONLY,
        MsFlags::MS_NOSUID,
        MsFlags::MS_NODEV,
        MsFlags::MS_NOEXEC,
        MsFlags::MS_NOATIME,
        MsFlags::MS_NODIRATIME,
        MsFlags::MS_STRICTATIME,
        MsFlags::MS_SYNCHRONOUS,
        MsFlags::MS_DIRSYNC,
        MsFlags::MS_LAZYTIME,
        MsFlags::from_bits_retain(linux_raw_sys::general::MS_NOSYMFOLLOW.into()),
    ];
    all.into_iter().filter(|_| rng.u8(..8) == 0).collect()
}

fn propagation(rng: &mut Rng) -> MsFlags {
    use MsFlags as F;
    *pick(
        rng,
        &[F::MS_SHARED, F::MS_SHARED, F::MS_SLAVE, F::MS_SLAVE, F::MS_PRIVATE, F::MS_UNBINDABLE],
    )
}
