//! What happens when a hook is silent. Each test detaches one from a live watcher.

use std::fs;
use std::path::Path;

use mountwarden_test_rig::guest::{Guest, Kernel};
use mountwarden_test_rig::isolate;
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};

use super::*;

const NONE: Option<&str> = None;

fn silenced(function: &str) -> Option<Watcher> {
    let mut watcher = Watcher::open(Options::default()).unwrap();
    let Follower::Hooks(programs, _) = &mut watcher.follower else {
        assert!(std::env::var_os("MOUNTWARDEN_NEEDS_HOOKS").is_none(), "{watcher:?}");
        println!("left to the guest, since this kernel gives {}", watcher.source);
        return None;
    };
    programs.silence(function);
    Some(watcher)
}

fn tmpfs(target: &Path) {
    fs::create_dir(target).unwrap();
    mount(Some("test"), target, Some("tmpfs"), MsFlags::empty(), NONE).unwrap();
}

fn from_a_peer_namespace(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| unshare(CloneFlags::CLONE_NEWNS).map(|()| work()).unwrap());
    });
}

fn caught_up<'a>(watcher: &'a mut Watcher, target: &Path) -> Option<&'a crate::Mount> {
    watcher.catch_up().unwrap();
    watcher.table().iter().find(|mount| mount.target == target)
}

#[test]
fn a_call_that_misses_its_hook_causes_a_resync() {
    let Some(scratch) = isolate() else { return };
    let Some(mut watcher) = silenced("security_sb_mount") else { return };
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NOEXEC;
    mount(NONE, scratch.path(), NONE, flags, NONE).unwrap();

    assert!(caught_up(&mut watcher, scratch.path()).unwrap().options.contains("noexec"));
    assert!(watcher.counters().resyncs.unnamed > 0, "{watcher:?}");
}

#[test]
fn a_wake_up_without_an_event_causes_a_resync() {
    let Some(scratch) = isolate() else { return };
    let target = scratch.path().join("unnamed");
    tmpfs(&target);
    let Some(mut watcher) = silenced("propagate_umount") else { return };
    from_a_peer_namespace(|| umount(&target).unwrap());

    assert_eq!(caught_up(&mut watcher, &target), None);
    assert_eq!(watcher.counters().resyncs.unexplained, 1);
}

#[test]
fn a_missed_unmount_is_found_though_another_event_explains_the_wake_up() {
    let Some(scratch) = isolate() else { return };
    let target = scratch.path().join("unnamed");
    tmpfs(&target);
    let Some(mut watcher) = silenced("propagate_umount") else { return };
    // In the other order the new mount would take the old one's id, and give it away.
    tmpfs(&scratch.path().join("named"));
    from_a_peer_namespace(|| umount(&target).unwrap());

    assert_eq!(caught_up(&mut watcher, &target), None);
    assert_eq!(watcher.counters().resyncs.unexplained, 1);
}

#[test]
fn these_pass_in_a_guest_whose_kernel_takes_the_hooks() {
    if !Guest::is_available() {
        return;
    }
    let tests = std::env::current_exe().unwrap();
    let name = tests.file_name().unwrap().display();
    let script = format!("MOUNTWARDEN_NEEDS_HOOKS=1 {name} watcher::tests --skip in_a_guest");
    let mut guest = Guest::new(Kernel::Latest).binary(&tests).boot(&script).unwrap();
    assert_eq!(guest.wait().unwrap(), 0);
    assert!(guest.console().contains(" 3 passed"));
}
