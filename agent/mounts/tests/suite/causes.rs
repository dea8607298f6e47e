//! Who eBPF says made a change, and the calls that it reports.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, process, thread};

use mountwarden_mounts::{CallProbes, Cause, Options, Syscall, Watcher};
use mountwarden_test_rig::isolate;
use nix::errno::Errno;
use nix::mount::{MntFlags, umount, umount2};
use nix::sched::{CloneFlags, unshare};

use crate::mounting::{self, tmpfs};
use crate::support::{Peer, ebpf, fanotify, hooked, is_rerun, open, rerun, tracepoints};

fn only_cause(watcher: &mut Watcher) -> Cause {
    let [update] = watcher.catch_up().unwrap().try_into().unwrap();
    update.cause.unwrap()
}

#[track_caller]
fn assert_ours(cause: &Cause, syscall: Option<Syscall>) {
    let comm = fs::read_to_string("/proc/self/comm").unwrap();
    assert_eq!((cause.pid, cause.syscall), (Some(process::id()), syscall));
    assert_eq!(cause.comm, comm.trim_end());
}

#[test]
fn a_change_from_another_namespace_names_the_process_and_not_its_thread() {
    let Some(scratch) = isolate() else { return };
    let peer = Peer::new();
    for options in [ebpf(), fanotify(), tracepoints()] {
        let mut watcher = open(options);
        let target = scratch.path().join("volume");
        let target = peer.run(|| tmpfs(target));
        assert_ours(&only_cause(&mut watcher), Some(Syscall::Mount));
        peer.run(move || umount(&target).unwrap());
        assert_ours(&only_cause(&mut watcher), Some(Syscall::Umount));
        mounting::move_mount(&mounting::fsmount().unwrap(), &scratch.path().join("volume"), false)
            .unwrap();
        assert_ours(&only_cause(&mut watcher), Some(Syscall::MoveMount));
        umount(&scratch.path().join("volume")).unwrap();
    }
}

#[test]
fn each_change_of_a_burst_has_its_own_call_whenever_the_watcher_looks() {
    let Some(scratch) = isolate() else { return };
    for (options, name) in [(ebpf(), "best"), (fanotify(), "fanotify"), (tracepoints(), "plain")] {
        let (dir, mut watcher) = (tmpfs(scratch.path().join(name)), open(options));
        let mut updates = Vec::new();
        thread::scope(|scope| {
            let burst = scope.spawn(|| (0..300).for_each(|n| _ = tmpfs(dir.join(n.to_string()))));
            while !burst.is_finished() {
                updates.extend(watcher.catch_up().unwrap());
            }
        });
        updates
            .extend([watcher.catch_up(), watcher.catch_up()].into_iter().flat_map(Result::unwrap));

        let calls = watcher.take_calls().into_iter().filter(|call| call.path.starts_with(&dir));
        let mut calls = BTreeMap::from_iter(calls.map(|call| (call.path, call.cause)));
        assert_eq!((calls.len(), updates.len()), (300, 300), "{watcher:?}");
        for update in updates {
            let target = &update.change.mount().target;
            assert_eq!(update.cause, calls.remove(target), "{target:?} on {}", watcher.source());
        }
    }
}

#[test]
fn each_change_has_its_own_call_though_the_kernel_reuses_the_mounts_before_it() {
    let Some(scratch) = isolate() else { return };
    let Some(mut watcher) = hooked(ebpf()) else { return };
    let (dir, mut updates) = (scratch.path(), Vec::new());
    thread::scope(|scope| {
        let burst = scope.spawn(|| {
            for n in 0..200 {
                let target = tmpfs(dir.join(n.to_string()));
                thread::sleep(Duration::from_micros(n % 10 * 300));
                umount(&target).unwrap();
            }
        });
        while !burst.is_finished() {
            updates.extend(watcher.catch_up().unwrap());
        }
    });
    // The watcher may have missed every one of those.
    tmpfs(dir.join("lasting"));
    updates.extend(watcher.catch_up().unwrap());

    let calls = watcher.take_calls().into_iter();
    let paths = BTreeMap::from_iter(calls.map(|call| (call.cause.began, call.path)));
    let caused = Vec::from_iter(
        updates.iter().filter_map(|it| Some((it.change.mount(), it.cause.as_ref()?))),
    );
    assert!(!caused.is_empty());
    for (mount, cause) in caused {
        assert_eq!(mount.target, paths[&cause.began], "on {}", watcher.source());
    }
}

#[test]
fn each_mount_of_a_lazily_unmounted_tree_has_the_cause() {
    let Some(scratch) = isolate() else { return };
    let top = tmpfs(scratch.path().join("top"));
    (0..200).for_each(|n| drop(tmpfs(top.join(n.to_string()))));
    let Some(mut watcher) = hooked(ebpf()) else { return };
    umount2(&top, MntFlags::MNT_DETACH).unwrap();

    let updates = watcher.catch_up().unwrap();
    assert_eq!(updates.len(), 201);
    updates
        .iter()
        .for_each(|update| assert_ours(update.cause.as_ref().unwrap(), Some(Syscall::Umount)));
}

#[test]
fn a_call_s_own_function_tells_all_that_its_tracepoints_do() {
    let Some(scratch) = isolate() else { return };
    // A kernel that takes the hooks takes these too.
    let Some(mut usual) = hooked(ebpf()) else { return };
    let mut other = open(Options { calls: CallProbes::Auto, ..ebpf() });
    let target = tmpfs(scratch.path().join("volume"));
    mounting::move_mount(&mounting::fsmount().unwrap(), &target, false).unwrap();
    umount2(&target, MntFlags::MNT_DETACH).unwrap();
    umount(&target.join("absent")).unwrap_err();

    let [usual, other] = [&mut usual, &mut other].map(|watcher| {
        assert_ours(&only_cause(watcher), Some(Syscall::Mount));
        let calls = watcher.take_calls().into_iter();
        Vec::from_iter(calls.map(|call| (call.cause.syscall, call.path, call.flags, call.errno)))
    });
    assert_eq!((usual.len(), usual), (4, other));
}

#[test]
fn removing_a_mount_point_is_no_mount_call_but_has_a_cause() {
    let Some(scratch) = isolate() else { return };
    let stranger = Peer::unrelated();
    let target = tmpfs(scratch.path().join("volume"));
    let Some(mut watcher) = hooked(ebpf()) else { return };
    stranger.run(|| fs::remove_dir(target).unwrap());
    assert_ours(&only_cause(&mut watcher), None);
}

#[test]
fn a_failed_call_is_reported_with_its_path_and_errno_from_any_namespace() {
    let Some(scratch) = isolate() else { return };
    let mut watcher = Watcher::open(ebpf()).unwrap();
    let absent = scratch.path().join("long/".repeat(700));
    let path = absent.clone();
    umount2(&absent, MntFlags::MNT_DETACH).unwrap_err();
    Peer::unrelated().run(move || umount(&path).unwrap_err());

    assert_eq!(watcher.catch_up().unwrap(), []);
    let calls: Vec<_> =
        watcher.take_calls().into_iter().filter(|call| call.path == absent).collect();
    let facts: Vec<_> =
        calls.iter().map(|call| (call.errno, call.flags, call.in_namespace)).collect();
    assert_eq!(facts, [(Errno::ENOENT as i32, 2, true), (Errno::ENOENT as i32, 0, false)]);
    assert_ours(&calls[0].cause, Some(Syscall::Umount));
    assert_eq!(watcher.take_calls(), []);
}

#[test]
fn processes_are_numbered_as_a_nested_pid_namespace_sees_them() {
    let Some(scratch) = isolate() else { return };
    if !is_rerun() {
        unshare(CloneFlags::CLONE_NEWPID).unwrap();
        return rerun(|command| command);
    }
    let mut watcher = Watcher::open(ebpf()).unwrap();
    tmpfs(scratch.path().join("volume"));
    assert_eq!(only_cause(&mut watcher).pid, Some(1));
}
