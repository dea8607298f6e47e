//! The heart of this suite again, on the oldest and newest kernels. `cargo xtask vm` runs all of it
//! on five.

use std::env;

use mountwarden_test_rig::guest::{Guest, Kernel};

const HOOKS: &str = "followed through eBPF hooks and statmount";
const HOOKS_ALONE: &str = "followed through eBPF hooks alone";

/// Emulation is slow, so this runs only the tests that `filters` name, and fewer operations.
fn passes_on(kernel: Kernel, filters: &str, path: &str) {
    if !Guest::is_available() {
        return;
    }
    let suite = env::current_exe().unwrap();
    let name = suite.file_name().unwrap().display();
    let filters = env::var("MOUNTWARDEN_GUEST_TESTS").unwrap_or_else(|_| filters.into());
    let operations = env::var("MOUNTWARDEN_OPERATIONS").unwrap_or_else(|_| "250".into());
    let script = format!(
        "uname -r; MOUNTWARDEN_NEEDS_HOOKS=1 MOUNTWARDEN_IN_GUEST=1 MOUNTWARDEN_OPERATIONS={operations} {name} --nocapture --test-threads 1 --skip guests:: {filters}"
    );
    let guest = Guest::new(kernel).module("overlay").module("fuse");
    let mut guest = guest.binary(&suite).boot(&script).unwrap();
    assert_eq!(guest.wait().unwrap(), 0);
    assert!(guest.console().contains(path));
}

/// The beginnings of the names of the tests that run on a kernel that takes the hooks.
pub(crate) const WITH_HOOKS: &str = "random::ebpf_keeps random::fanotify_needs pods:: cost::an_event cost::idling cost::a_user_namespace causes::a_call_s causes::each_change_has causes::each_mount causes::removing table::a_slave";

#[test]
fn linux_5_10_is_followed_through_hooks_alone() {
    passes_on(
        Kernel::V5_10,
        "random::ebpf_keeps_the_table_and pods:: causes::each_change",
        HOOKS_ALONE,
    );
}

#[test]
fn debian_s_latest_linux_is_followed_through_hooks() {
    passes_on(Kernel::Latest, WITH_HOOKS, HOOKS);
}
