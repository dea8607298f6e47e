//! What following costs, by the watcher's own counters.

use std::collections::BTreeSet;
use std::path::Path;

use mountwarden_mounts::Watcher;
use mountwarden_test_rig::{eventually, isolate};
use nix::mount::{MsFlags, umount};

use crate::mounting::{attach, tmpfs};
use crate::support::{Peer, ebpf, hooked, notified, without_ebpf};

#[test]
fn an_event_costs_the_same_in_a_large_table() {
    let Some(scratch) = isolate() else { return };
    let source = tmpfs(scratch.path().join("source"));
    for n in 0..2000 {
        let target = scratch.path().join(n.to_string());
        std::fs::create_dir(&target).unwrap();
        attach(&source, &target, MsFlags::MS_BIND).unwrap();
    }
    hooked(ebpf()).into_iter().chain(notified()).for_each(|it| costs_little(it, scratch.path()));
}

fn costs_little(mut watcher: Watcher, scratch: &Path) {
    assert!(watcher.table().len() > 2000);
    let (for_events, for_check) =
        eventually("a round in which no other test remounts a filesystem", || {
            watcher.catch_up().unwrap();
            let before = watcher.counters();
            let target = tmpfs(scratch.join("volume"));
            assert_eq!(watcher.catch_up().unwrap().len(), 1);
            umount(&target).unwrap();
            assert_eq!(watcher.catch_up().unwrap().len(), 1);
            let between = watcher.counters().statmount_calls;
            assert_eq!(watcher.check_filesystems().unwrap(), []);
            let after = watcher.counters();
            let calls = (between - before.statmount_calls, after.statmount_calls - between);
            (after.resyncs == before.resyncs).then_some(calls)
        });
    assert!(for_events <= 2, "{watcher:?}");
    let filesystems: BTreeSet<_> = watcher.table().iter().map(|mount| mount.device).collect();
    assert_eq!(for_check, filesystems.len() as u64);
    assert_eq!(watcher.counters().mountinfo_reads_since_boot, 0);
}

#[test]
fn idling_and_unrelated_namespaces_cost_nothing() {
    let Some(scratch) = isolate() else { return };
    let stranger = Peer::unrelated();
    let Some(mut watcher) = hooked(ebpf()) else { return };
    let before = watcher.counters().statmount_calls;
    for _ in 0..200 {
        let target = scratch.path().join("theirs");
        stranger.run(|| umount(&tmpfs(target)).unwrap());
        assert_eq!(watcher.catch_up().unwrap(), []);
    }
    let after = watcher.counters();
    assert_eq!((after.statmount_calls, after.mountinfo_reads_since_boot), (before, 0));
    assert!(!watcher.take_calls().iter().any(|call| call.path.starts_with(scratch.path())));
}

#[test]
fn without_hooks_a_burst_costs_one_read_and_idling_none() {
    let Some(scratch) = isolate() else { return };
    let mut watcher = Watcher::open(without_ebpf()).unwrap();
    (0..20).for_each(|n| drop(tmpfs(scratch.path().join(n.to_string()))));
    assert_eq!(watcher.catch_up().unwrap().len(), 20);
    assert_eq!(watcher.catch_up().unwrap(), []);
    let counters = watcher.counters();
    assert_eq!((counters.mountinfo_reads, counters.mountinfo_reads_since_boot), (2, 1));
}
