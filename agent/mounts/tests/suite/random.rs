//! Thousands of random operations, after any burst of which the table equals mountinfo.
//!
//! `MOUNTWARDEN_SEED` and `MOUNTWARDEN_OPERATIONS` choose another run. A seed fixes the operations,
//! though not how they interleave with the watcher.

use std::{env, thread};

use fastrand::Rng;
use mountwarden_mounts::{ActiveSource, Counters, Options, Propagation};
use mountwarden_test_rig::isolate;

use crate::operations::Operations;
use crate::support::{
    self, Mounts, assert_same, cached, has_hooks, open, replay, truth, truth_for,
};

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Blanks what can change with no news on this source. `docs/mount-table.md` lists it.
fn announced(source: &ActiveSource, mut mounts: Mounts) -> Mounts {
    for mount in mounts.values_mut() {
        match source {
            ActiveSource::Fanotify { .. } | ActiveSource::Tracepoints { .. } => {
                mount.propagation.master = None
            }
            ActiveSource::Mountinfo { .. } => {
                mount.propagation = Propagation::default();
                mount.super_options.clear();
            }
            _ => {}
        }
    }
    mounts
}

/// Returns the last watcher's source and counters. It boots `boots` times in mid-burst.
fn run(
    options: &Options,
    boots: u64,
    longest_burst: u64,
    left_out: &[&str],
) -> Option<(ActiveSource, Counters)> {
    let scratch = isolate()?;
    let (seed, total) = (setting("MOUNTWARDEN_SEED", 1), setting("MOUNTWARDEN_OPERATIONS", 4000));
    let mut rng = Rng::with_seed(seed);
    let mut operations = Operations::new(seed, scratch.path(), left_out);
    let mut watcher = open(options.clone());
    let mut mirror = cached(&watcher);
    let (mut done, mut booted) = (0, 0);
    while done < total {
        let burst = rng.u64(1..=longest_burst);
        let boot = booted < boots && done >= booted * total / boots;
        let racing = rng.bool();
        thread::scope(|scope| {
            if boot {
                let opening = scope.spawn(|| open(options.clone()));
                while !opening.is_finished() {
                    operations.step();
                }
                watcher = opening.join().unwrap();
                mirror = cached(&watcher);
                booted += 1;
            }
            let busy = scope.spawn(|| (0..burst).for_each(|_| operations.step()));
            while racing && !busy.is_finished() {
                replay(&mut mirror, watcher.catch_up().unwrap());
                thread::yield_now();
            }
        });
        done += burst;

        replay(&mut mirror, watcher.catch_up().unwrap());
        let context = format!("seed {seed}, after {done} operations: {watcher:?}");
        assert_same(&mirror, &cached(&watcher), &context);
        let source = watcher.source();
        let expected = announced(source, truth_for(&watcher));
        assert_same(&announced(source, cached(&watcher)), &expected, &context);
    }
    let outcome = (watcher.source().clone(), watcher.counters());
    println!("followed through {}\n{:?}\nsucceeded: {:?}", outcome.0, outcome.1, operations.done);
    assert!(u64::from(operations.done.values().sum::<u32>()) > total / 3, "too few succeeded");

    replay(&mut mirror, watcher.resync().unwrap());
    assert_same(&mirror, &truth(), "after a resync");
    Some(outcome)
}

#[test]
fn ebpf_keeps_the_table_and_its_hooks_need_no_resync() {
    // No hook names the mounts that `mount_setattr` changes.
    let Some((source, counters)) = run(&support::ebpf(), 0, 20, &["mount_setattr"]) else { return };
    assert!(counters.events > 0);
    if counters.statmount_calls > 0 {
        assert_eq!((counters.mountinfo_reads, counters.mountinfo_reads_since_boot), (1, 0));
    }
    if has_hooks(&source) {
        assert_eq!(counters.resyncs.total(), counters.resyncs.overflow, "{counters:?}");
    }
}

#[test]
fn ebpf_reads_mountinfo_only_for_a_remounted_filesystem() {
    let left_out = ["mount_setattr", "remount", "fspick"];
    let Some((source, counters)) = run(&support::ebpf(), 0, 20, &left_out) else { return };
    assert!(counters.events > 0);
    if has_hooks(&source) {
        assert_eq!(counters.mountinfo_reads_since_boot, 0, "{counters:?}");
    }
}

#[test]
fn ebpf_keeps_the_table_when_it_boots_amid_operations() {
    run(&support::ebpf(), 4, 20, &[]);
}

#[test]
fn ebpf_keeps_the_table_when_the_ring_overflows() {
    let tiny = Options { ring_bytes: 4096, ..support::ebpf() };
    let Some((_, counters)) = run(&tiny, 1, 150, &[]) else { return };
    assert!(counters.dropped_events > 0 && counters.resyncs.overflow > 0, "{counters:?}");
}

#[test]
fn fanotify_keeps_the_table() {
    run(&support::fanotify(), 2, 20, &[]);
}

#[test]
fn fanotify_needs_no_resync_for_mounts_that_come_go_and_move() {
    let in_place = ["remount", "bind remount", "propagation", "mount_setattr", "fspick"];
    let Some((source, counters)) = run(&support::fanotify(), 0, 20, &in_place) else { return };
    // A filesystem that another test remounts costs one too, whatever its namespace.
    if matches!(source, ActiveSource::Fanotify { .. }) && mountwarden_test_rig::guest::is_in_guest()
    {
        assert_eq!(counters.resyncs.refresh, 0, "{counters:?}");
    }
}

#[test]
fn tracepoints_alone_keep_the_table() {
    run(&support::tracepoints(), 2, 20, &[]);
}

#[test]
fn wake_ups_alone_keep_the_table() {
    run(&support::without_ebpf(), 20, 20, &[]);
}
