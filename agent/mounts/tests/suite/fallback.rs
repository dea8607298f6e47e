//! Opening a watcher without root, BTF or tracefs.

use std::os::unix::process::CommandExt;

use mountwarden_mounts::{EbpfError, Error, Options, Watcher};
use mountwarden_test_rig::isolate;

use crate::mounting::tmpfs;
use crate::support::{cached, ebpf, is_rerun, rerun, shows, truth};

/// Checks that `auto` falls back and `ebpf` fails for one reason, on one line, and returns it.
fn refusal() -> EbpfError {
    let watcher = Watcher::open(Options::default()).unwrap();
    assert_eq!(watcher.source().name(), "mountinfo");
    let Err(Error::Ebpf(why)) = Watcher::open(ebpf()) else { panic!("eBPF was not refused") };
    assert_eq!(watcher.source().why_not_ebpf(), Some(&why));
    assert_eq!(cached(&watcher), truth());
    assert!(!why.to_string().contains('\n'));
    why
}

#[test]
fn without_root_the_reason_says_to_be_root() {
    if !is_rerun() && nix::unistd::geteuid().is_root() {
        let Some(_scratch) = isolate() else { return };
        return rerun(|command| command.uid(65534).gid(65534).current_dir("/"));
    }
    let why = refusal();
    assert!(matches!(why, EbpfError::Denied(_)) && why.to_string().contains("root"), "{why}");
}

#[test]
fn without_btf_the_reason_names_it() {
    let Some(_scratch) = isolate() else { return };
    tmpfs("/sys/kernel/btf");
    assert!(matches!(refusal(), EbpfError::Btf(_)));
}

#[test]
fn without_tracefs_ebpf_works_and_nothing_is_mounted_or_held() {
    let Some(scratch) = isolate() else { return };
    tmpfs("/sys/kernel/tracing");
    let volume = tmpfs(scratch.path().join("volume"));
    let before = truth();
    let mut watcher = Watcher::open(ebpf()).unwrap();
    assert_eq!(truth(), before);

    nix::mount::umount(&volume).unwrap();
    assert!(watcher.catch_up().unwrap()[0].cause.is_some());
    assert!(!shows(&watcher, &volume));
}
