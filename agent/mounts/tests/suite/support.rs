//! What the tests share: the ways to open a watcher, and the truth to hold it against.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::{env, thread};

use mountwarden_mounts::{
    ActiveSource, Change, Mount, Options, Source, Update, Watcher, mountinfo,
};
use mountwarden_test_rig::guest::is_in_guest;
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, setns, unshare};

use crate::{guests::WITH_HOOKS, mounting};

pub(crate) type Mounts = BTreeMap<u64, Mount>;

pub(crate) fn ebpf() -> Options {
    Options { source: Source::Ebpf, ..Options::default() }
}

pub(crate) fn fanotify() -> Options {
    Options { hooks: false, ..ebpf() }
}

pub(crate) fn tracepoints() -> Options {
    Options { fanotify: false, ..fanotify() }
}

pub(crate) fn without_ebpf() -> Options {
    Options { source: Source::Mountinfo, ..Options::default() }
}

/// A watcher of each kind.
pub(crate) fn each_watcher() -> impl Iterator<Item = Watcher> {
    [ebpf(), fanotify(), tracepoints(), without_ebpf()].into_iter().map(open)
}

/// Opens a watcher as the agent does.
pub(crate) fn open(options: Options) -> Watcher {
    Watcher::open_lazily(options).unwrap()
}

pub(crate) fn has_hooks(source: &ActiveSource) -> bool {
    matches!(source, ActiveSource::Hooks | ActiveSource::HooksAlone)
}

/// A watcher that uses the hooks, if this kernel allows it. A test that calls this must be among
/// those that `guests.rs` runs on a kernel that does.
pub(crate) fn hooked(options: Options) -> Option<Watcher> {
    let watcher = open(options);
    if !has_hooks(watcher.source()) {
        assert!(env::var_os("MOUNTWARDEN_NEEDS_HOOKS").is_none(), "{watcher:?}");
        let test = thread::current().name().unwrap().to_owned();
        let in_guest = WITH_HOOKS.split(' ').any(|name| test.starts_with(name));
        assert!(in_guest, "{test} needs hooks, so it must be among those that run in the guest");
        println!("left to the guest, since this kernel gives {}", watcher.source());
        return None;
    }
    Some(watcher)
}

/// A watcher that uses fanotify. Before Linux 6.15 there is none, which only a guest may be.
pub(crate) fn notified() -> Option<Watcher> {
    let watcher = Watcher::open(fanotify()).unwrap();
    let is_notified = matches!(watcher.source(), ActiveSource::Fanotify { .. });
    if !is_notified && !is_in_guest() {
        mountwarden_test_rig::lacks("fanotify's mount events, from Linux 6.15");
    }
    is_notified.then_some(watcher)
}

/// The calling thread's mountinfo.
pub(crate) fn truth() -> Mounts {
    let text = fs::read("/proc/thread-self/mountinfo").unwrap();
    mountinfo::parse(&text).unwrap().into_iter().map(|mount| (mount.id, mount)).collect()
}

/// The same, without a filesystem's own options where this watcher may not know them yet, and has
/// none.
pub(crate) fn truth_for(watcher: &Watcher) -> Mounts {
    const FLAGS: [&str; 5] = ["rw", "ro", "sync", "dirsync", "lazytime"];
    let mut mounts = truth();
    for mount in mounts.values_mut().filter(|_| *watcher.source() == ActiveSource::HooksAlone) {
        let options = mount.super_options.to_str().unwrap().split(',');
        let flags = Vec::from_iter(options.take_while(|it| FLAGS.contains(it))).join(",");
        if watcher.table().get(mount.id).is_some_and(|it| it.super_options == *flags) {
            mount.super_options = flags.into();
        }
    }
    mounts
}

pub(crate) fn cached(watcher: &Watcher) -> Mounts {
    watcher.table().iter().map(|mount| (mount.id, mount.clone())).collect()
}

pub(crate) fn shows(watcher: &Watcher, target: &Path) -> bool {
    watcher.table().iter().any(|mount| mount.target == target)
}

/// Prints only the mounts that differ.
#[track_caller]
pub(crate) fn assert_same(actual: &Mounts, expected: &Mounts, context: &str) {
    let only = |these: &Mounts, those: &Mounts| -> Vec<Mount> {
        these
            .values()
            .filter(|mount| those.get(&mount.id) != Some(mount))
            .take(4)
            .cloned()
            .collect()
    };
    let (wrong, missing) = (only(actual, expected), only(expected, actual));
    assert!(actual == expected, "{context}\nwrong: {wrong:?}\nmissing: {missing:?}");
}

/// Applies updates one by one, and checks that each fits the state before it.
pub(crate) fn replay(mirror: &mut Mounts, updates: Vec<Update>) {
    for update in updates {
        match update.change {
            Change::Added(mount) => assert_eq!(mirror.insert(mount.id, mount), None),
            Change::Removed(mount) => assert_eq!(mirror.remove(&mount.id), Some(mount)),
            Change::Changed { old, new } => {
                assert_ne!(old, new);
                assert_eq!(mirror.insert(new.id, new), Some(old));
            }
        }
    }
}

/// A thread in a copy of the caller's mount namespace, as a CSI driver is.
pub(crate) struct Peer {
    jobs: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    home: File,
}

impl Peer {
    pub(crate) fn new() -> Self {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread::spawn(move || queue.into_iter().for_each(|job| job()));
        let peer = Self { jobs, home: File::open("/proc/thread-self/ns/mnt").unwrap() };
        peer.run(|| unshare(CloneFlags::CLONE_NEWNS).unwrap());
        peer
    }

    /// One that shares no mounts with the caller.
    pub(crate) fn unrelated() -> Self {
        let peer = Self::new();
        peer.run(|| mounting::set(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE).unwrap());
        peer
    }

    pub(crate) fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (reply, result) = mpsc::channel();
        self.jobs.send(Box::new(move || reply.send(job()).unwrap())).unwrap();
        result.recv().unwrap()
    }

    /// Lets its namespace die, and takes a fresh copy.
    pub(crate) fn renew(&self) {
        let home = self.home.try_clone().unwrap();
        self.run(move || {
            setns(home, CloneFlags::CLONE_NEWNS).unwrap();
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
        });
    }
}

const RERUN: &str = "MOUNTWARDEN_TEST_RERUN";

/// Whether this process is a [`rerun`].
pub(crate) fn is_rerun() -> bool {
    env::var_os(RERUN).is_some()
}

/// Runs the calling test again in a process of its own, and checks that it passes there.
pub(crate) fn rerun(prepare: impl FnOnce(&mut Command) -> &mut Command) {
    let mut command = Command::new("/proc/self/exe");
    command.args(["--exact", thread::current().name().unwrap()]).env(RERUN, "1");
    let output = prepare(&mut command).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
}
