//! What catching up promises, on each source.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use mountwarden_mounts::{Change, Error, Watcher};
use mountwarden_test_rig::isolate;
use nix::mount::{MsFlags, umount};

use crate::mounting::{attach, set, tmpfs};
use crate::support::{
    Peer, assert_same, cached, each_watcher, ebpf, hooked, shows, truth, truth_for,
};

fn changes(watcher: &mut Watcher) -> Vec<Change> {
    watcher.catch_up().unwrap().into_iter().map(|update| update.change).collect()
}

/// Stops a background thread, also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn catching_up_is_a_barrier_under_endless_churn() {
    let Some(scratch) = isolate() else { return };
    // Enough for mountinfo to take several reads, and so to tear.
    let steady: Vec<_> = (0..150).map(|n| tmpfs(scratch.path().join(n.to_string()))).collect();
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                umount(&tmpfs(scratch.path().join("churn"))).unwrap();
            }
        });
        for mut watcher in each_watcher() {
            for _ in 0..50 {
                let target = tmpfs(scratch.path().join("volume"));
                watcher.catch_up().unwrap();
                assert!(shows(&watcher, &target), "{watcher:?}");
                umount(&target).unwrap();
                let changes = changes(&mut watcher);
                assert!(!shows(&watcher, &target), "{watcher:?}");
                assert!(!changes.iter().any(|change| steady.contains(&change.mount().target)));
            }
        }
    });
}

#[test]
fn a_mount_that_takes_another_s_place_is_a_removal_and_an_addition() {
    let Some(scratch) = isolate() else { return };
    let (first, second) = (tmpfs(scratch.path().join("1")), tmpfs(scratch.path().join("2")));
    let target = tmpfs(scratch.path().join("target"));
    for (mut watcher, source) in each_watcher().zip([&first, &second].repeat(2)) {
        umount(&target).unwrap();
        attach(source, &target, MsFlags::MS_BIND).unwrap();
        let changes = changes(&mut watcher);
        assert!(matches!(changes[..], [Change::Removed(_), Change::Added(_)]), "{changes:?}");
    }
}

#[test]
fn a_resync_reports_only_what_differs_and_finds_what_is_never_announced() {
    let Some(scratch) = isolate() else { return };
    let (source, target) = (scratch.path().join("source"), tmpfs(scratch.path().join("target")));
    for mut watcher in each_watcher() {
        fs::create_dir(&source).unwrap();
        attach(&source, &target, MsFlags::MS_BIND).unwrap();
        watcher.catch_up().unwrap();
        assert_eq!(watcher.resync().unwrap(), []);

        fs::remove_dir(&source).unwrap();
        let [update] = watcher.resync().unwrap().try_into().unwrap();
        assert_eq!(update.change.mount().root.as_os_str(), "/source//deleted");
        assert!(matches!(update.change, Change::Changed { .. }));
        umount(&target).unwrap();
    }
}

#[test]
fn a_check_of_the_filesystems_finds_an_ext4_that_an_error_made_read_only() {
    let Some(scratch) = isolate() else { return };
    let run = |script: &str| {
        let mut shell = Command::new("sh");
        let status = shell.args(["-ec", script]).current_dir(scratch.path()).status().unwrap();
        assert!(status.success(), "{script}");
    };
    run("mkdir stage target; mkfs.ext4 -q image 4M >/dev/null");
    run("mount -o loop,errors=remount-ro image stage; mount --bind stage target");
    let mut watchers = Vec::from_iter(each_watcher());
    watchers.iter_mut().for_each(|it| assert_eq!(it.check_filesystems().unwrap(), []));

    run("echo test >/sys/fs/ext4/$(basename $(findmnt -no SOURCE stage))/trigger_fs_error");
    for mut watcher in watchers {
        assert_eq!(watcher.check_filesystems().unwrap().len(), 2, "{watcher:?}");
        assert_same(&cached(&watcher), &truth(), &format!("{watcher:?}"));
    }
}

#[test]
fn a_thread_in_another_namespace_gets_the_right_table_or_an_error() {
    let Some(scratch) = isolate() else { return };
    let stranger = Peer::unrelated();
    for mut watcher in each_watcher() {
        tmpfs(scratch.path().join("volume"));
        let (result, mut watcher) = stranger.run(move || (watcher.catch_up(), watcher));
        if let Err(error) = result {
            assert!(matches!(error, Error::ForeignThread), "{error}");
            assert_eq!(watcher.catch_up().unwrap().len(), 1);
        }
        assert_same(&cached(&watcher), &truth_for(&watcher), &format!("{watcher:?}"));
    }
}

#[test]
fn a_slave_learns_that_its_master_s_namespace_died() {
    let Some(scratch) = isolate() else { return };
    let target = tmpfs(scratch.path().join("volume"));
    set(scratch.path(), MsFlags::MS_PRIVATE).unwrap();
    let peer = Peer::new();
    set(&target, MsFlags::MS_SLAVE).unwrap();
    let Some(mut watcher) = hooked(ebpf()) else { return };
    peer.renew();

    let [Change::Changed { old, new }] = &changes(&mut watcher)[..] else { panic!("{watcher:?}") };
    assert!(old.propagation.master.is_some() && new.propagation.master.is_none());
}
