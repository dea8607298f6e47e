//! Each order in which a catch-up can meet a thread's calls and their changes.

use mountwarden_ebpf_events::Call;
use nix::libc::MS_BIND;

use super::*;
use crate::Mount;
use crate::describe::UniqueId;
use crate::sys::Plain;

const THREAD: u32 = 7;

/// A `mount`, which is known by when it began.
fn mount(began: u64, path: &str) -> ReturnedCall {
    let (mut wire, _) = Call::split_from(&[0; size_of::<Call>()]).unwrap();
    let actor = &mut wire.flight.actor;
    (actor.thread, actor.tid, actor.pid) = (THREAD, THREAD, THREAD);
    (actor.syscall, actor.inside, actor.began) = (syscall::MOUNT, 1, began);
    ReturnedCall { wire, path: path.into(), arguments: Default::default() }
}

/// The calls that new mounts at `targets` go to, which is the same with fanotify and without.
#[track_caller]
fn attributed(
    targets: &[&str],
    calls: &[ReturnedCall],
    running: Option<u64>,
    used: &[u64],
) -> Vec<u64> {
    let in_flight = Vec::from_iter(running.map(|began| mount(began, "").wire.flight));
    let events =
        vec![MountEvent { mount: UniqueId(0), kind: kind::ADDED, thread: THREAD }; targets.len()];
    let [with, without] = [&events[..], &[]].map(|events| {
        let added =
            |target: &&str| Change::Added(Mount { target: target.into(), ..Mount::default() });
        let mut updates =
            Vec::from_iter(targets.iter().map(added).map(|change| Update { change, cause: None }));
        let mut used = used.iter().map(|&began| (THREAD, began)).collect();
        Attribution::new(calls, &in_flight, &mut used).attribute(&mut updates, events);
        Vec::from_iter(updates.into_iter().map(|it| it.cause.unwrap().began.as_nanos() as u64))
    });
    assert_eq!(with, without);
    with
}

#[test]
fn a_change_goes_to_the_call_in_flight_and_not_to_the_one_before() {
    assert_eq!(attributed(&["/a", "/b"], &[mount(1, "/a")], Some(2), &[]), [1, 2]);
    assert_eq!(attributed(&["/a", "/a/b"], &[mount(1, "/a")], Some(2), &[]), [1, 2]);
    assert_eq!(attributed(&["/a", "/a"], &[mount(1, "/a")], Some(2), &[]), [1, 2]);
    assert_eq!(attributed(&["/a", "/b"], &[mount(1, "a")], Some(2), &[]), [1, 2]);
}

#[test]
fn a_call_that_had_its_change_in_an_earlier_catch_up_gets_no_other_calls() {
    assert_eq!(attributed(&["/b"], &[mount(1, "/a")], Some(2), &[1]), [2]);
    assert_eq!(attributed(&["/a"], &[mount(1, "/a")], Some(2), &[1]), [2]);
}

#[test]
fn a_call_that_returned_while_it_was_looked_for_counts_once() {
    let mut failed = mount(2, "/b");
    failed.wire.errno = 1;
    assert_eq!(attributed(&["/a", "/peer/a"], &[mount(1, "/a"), failed], Some(2), &[]), [1, 1]);
}

#[test]
fn mounts_on_one_path_go_to_its_newest_calls_in_order() {
    let calls = [1, 2, 3].map(|began| mount(began, "/a"));
    assert_eq!(attributed(&["/a", "/a"], &calls, Some(4), &[]), [2, 3]);
}

#[test]
fn a_tree_stays_with_its_call() {
    let mut tree = [mount(1, "/a")];
    tree[0].wire.flight.flags = MS_BIND | MS_REC;
    assert_eq!(attributed(&["/a", "/a/b", "/a/b/c", "/d"], &tree, Some(2), &[]), [1, 1, 1, 2]);
    assert_eq!(attributed(&["/a/b"], &tree, Some(2), &[1]), [1]);
}

#[test]
fn calls_that_spell_no_mounts_path_go_by_its_end_or_else_in_turn() {
    let linked = [mount(1, "/link/gone/mount"), mount(2, "/link/b/mount")];
    assert_eq!(attributed(&["/real/b/mount"], &linked, Some(3), &[]), [2]);
    assert_eq!(attributed(&["/a", "/b"], &[mount(1, ""), mount(2, "")], Some(3), &[]), [1, 2]);
}
