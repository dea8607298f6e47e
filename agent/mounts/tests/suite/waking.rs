//! The watcher's descriptor, inside another poller.

use std::os::fd::AsFd;

use mountwarden_mounts::Watcher;
use mountwarden_test_rig::{PATIENCE, isolate};
use nix::mount::umount;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::{Interest, unix::AsyncFd};

use crate::mounting::tmpfs;
use crate::support::{each_watcher, shows, without_ebpf};

fn is_readable(watcher: &Watcher) -> bool {
    poll(&mut [PollFd::new(watcher.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

/// Catches up only when tokio says to.
async fn until(watcher: &mut AsyncFd<Watcher>, holds: impl Fn(&Watcher) -> bool) {
    while !holds(watcher.get_ref()) {
        let woken = tokio::time::timeout(PATIENCE, watcher.readable_mut()).await;
        let mut ready = woken.expect("a wake-up was lost").unwrap();
        ready.clear_ready();
        ready.get_inner_mut().catch_up().unwrap();
    }
}

#[tokio::test]
async fn tokio_hears_of_every_change_even_one_before_it_listened() {
    let Some(scratch) = isolate() else { return };
    let target = scratch.path().join("volume");
    for watcher in each_watcher() {
        tmpfs(&target);
        #[expect(unsafe_code, reason = "tokio can't tell that the watcher owns its descriptor")]
        // SAFETY: a watcher has the same open descriptor for as long as it lives.
        let mut watcher =
            unsafe { AsyncFd::register_with_interest(watcher, Interest::READABLE) }.unwrap();
        for _ in 0..50 {
            until(&mut watcher, |watcher| shows(watcher, &target)).await;
            let path = target.clone();
            let unmounting = std::thread::spawn(move || umount(&path).unwrap());
            until(&mut watcher, |watcher| !shows(watcher, &target)).await;
            unmounting.join().unwrap();
            tmpfs(&target);
        }
        umount(&target).unwrap();
    }
}

#[test]
fn the_descriptor_is_readable_from_a_change_until_the_catch_up() {
    let Some(scratch) = isolate() else { return };
    let mut watcher = Watcher::open(without_ebpf()).unwrap();
    assert!(!is_readable(&watcher));
    tmpfs(scratch.path().join("volume"));
    assert!(is_readable(&watcher) && is_readable(&watcher));
    assert_eq!(watcher.catch_up().unwrap().len(), 1);
    assert!(!is_readable(&watcher));
}
