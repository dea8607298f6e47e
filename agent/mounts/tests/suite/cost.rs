//! What following costs, by the watcher's own counters.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use mountwarden_mounts::{ActiveSource, Watcher};
use mountwarden_test_rig::{eventually, isolate};
use nix::mount::{MsFlags, umount};

use crate::mounting::{attach, tmpfs};
use crate::support::{Peer, ebpf, hooked, notified, tracepoints, without_ebpf};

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
    if *watcher.source() != ActiveSource::HooksAlone {
        assert_eq!(for_check, filesystems.len() as u64);
    }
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

/// A shell that is root in a user namespace of its own, as any pod's can be. `$0` is `dir`.
fn confined(script: &str, dir: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args(["-r", "-m", "sh", "-c", script]).arg(dir).stderr(Stdio::null());
    command
}

#[test]
fn a_user_namespace_s_remounts_cost_no_resync() {
    let Some(scratch) = isolate() else { return };
    let script = "mount -t tmpfs none $0 && mount -o remount,ro $0 && mount -o remount,rw $0";
    let watchers = hooked(ebpf()).into_iter().chain(notified());
    for mut watcher in watchers.chain([Watcher::open(tracepoints()).unwrap()]) {
        eventually("a round in which no other test remounts a filesystem", || {
            watcher.catch_up().unwrap();
            let before = watcher.counters().resyncs;
            assert!(confined(script, scratch.path()).status().unwrap().success());
            assert_eq!(watcher.catch_up().unwrap(), []);
            (watcher.counters().resyncs == before).then_some(())
        });
    }
}

#[test]
fn failing_calls_of_a_user_namespace_have_a_budget() {
    let Some(scratch) = isolate() else { return };
    let (mut watcher, began) = (Watcher::open(ebpf()).unwrap(), Instant::now());
    let mut reported = 0;
    for _ in 0..20 {
        let script = "umount $(seq 1000 | sed s,^,$0/absent-,)";
        assert!(!confined(script, scratch.path()).status().unwrap().success());
        watcher.catch_up().unwrap();
        reported +=
            watcher.take_calls().iter().filter(|it| it.path.starts_with(scratch.path())).count();
    }
    let periods = 2 + began.elapsed().as_secs() / 10;
    assert!((1..=4096 * periods).contains(&(reported as u64)), "{reported}");
    assert!(watcher.counters().skipped_calls + reported as u64 >= 20_000, "{watcher:?}");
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
