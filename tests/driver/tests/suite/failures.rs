//! Each fault of the driver's, and the failure that the agent makes of it.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, thread, time::Duration};

use mountwarden_core::{Call, Effect, VolumeSpec};
use mountwarden_csi::{Credentials, Paths};
use mountwarden_test_driver::{Code, Fault, Method};
use mountwarden_test_rig::{PATIENCE, is_mounted};

use crate::node::{Node, dir, map};

#[test]
fn only_kubelets_uncertain_codes_leave_the_effect_unknown() {
    use Code::*;
    let Some(node) = Node::new() else { return };
    let (dev, csi) = node.serve(node.driver());
    for code in (1..=16).map(Code::from_i32) {
        dev.inject(Fault::error(Method::Stage, code).once());
        let failure = csi.stage(&dir("vol")).unwrap_err();
        let uncertain = [Cancelled, DeadlineExceeded, Unavailable, ResourceExhausted, Aborted];
        let effect = if uncertain.contains(&code) { Effect::Unknown } else { Effect::Ended };
        assert_eq!(failure.effect, effect, "{failure}");
        assert_eq!(failure.message, format!("NodeStageVolume: {code:?}: an injected fault"));
    }
    assert!(!dev.has_volume("vol"));
}

#[test]
fn a_fault_applies_to_its_volume_as_often_as_asked_across_restarts() {
    let Some(node) = Node::new() else { return };
    let (mut dev, csi) = node.serve(node.driver());
    dev.inject(Fault::error_after(Method::Stage, Code::Internal).volume("bad").times(2));
    csi.stage(&dir("good")).unwrap();
    csi.stage(&dir("bad")).unwrap_err();
    assert!(is_mounted(csi.staging(&dir("bad"))));
    dev.restart();
    csi.stage(&dir("bad")).unwrap_err();
    csi.stage(&dir("bad")).unwrap();
}

#[test]
fn a_lying_driver_says_ok_and_the_host_shows_nothing() {
    let Some(node) = Node::new() else { return };
    let ((dev, csi), volume) = (node.serve(node.driver()), dir("vol"));
    dev.inject(Fault::pretend(Method::Publish).once());
    assert!(!csi.set_up(&volume, "a").exists());
    dev.inject(Fault::own_namespace(Method::Publish));
    let target = csi.set_up(&volume, "a");
    assert!(target.exists() && !is_mounted(&target));
    dev.clear();
    assert!(is_mounted(csi.set_up(&volume, "a")));
}

#[test]
fn a_call_past_its_deadline_keeps_its_volume_busy_and_lands_later() {
    let Some(node) = Node::new() else { return };
    let ((dev, mut csi), volume) = (node.serve(node.driver()), dir("vol"));
    dev.inject(Fault::hang(Method::Stage).volume("vol"));
    csi.deadline = Duration::from_secs(2);
    let late = csi.stage(&volume).unwrap_err();
    assert_eq!(
        (late.effect, &*late.message),
        (Effect::Unknown, "NodeStageVolume: no answer within 2s")
    );
    dev.wait_held(Method::Stage);

    csi.deadline = PATIENCE;
    assert!(csi.unstage(&volume).unwrap_err().message.contains("Aborted"));
    assert!(dev.calls_of(Method::Unstage)[0].overlapped);
    csi.stage(&dir("other")).unwrap();
    assert!(!is_mounted(csi.staging(&volume)));
    dev.release();
    assert!(is_mounted(csi.staging(&volume)));
}

#[test]
fn an_unlocked_hang_lands_after_its_undo() {
    let Some(node) = Node::new() else { return };
    let ((dev, csi), volume) = (node.serve(node.driver()), dir("vol"));
    dev.inject(Fault::hang_unlocked(Method::Stage));
    thread::scope(|scope| {
        scope.spawn(|| csi.stage(&volume).unwrap());
        dev.wait_held(Method::Stage);
        csi.unstage(&volume).unwrap();
        dev.release();
    });
    assert!(is_mounted(csi.staging(&volume)));
}

#[test]
fn a_driver_that_dies_in_a_call_is_unknown_and_a_dead_one_is_untouched() {
    let Some(node) = Node::new() else { return };
    let ((mut dev, mut csi), volume) = (node.serve(node.driver()), dir("vol"));
    dev.inject(Fault::hang_after(Method::Stage).once());
    let lost = thread::scope(|scope| {
        let call = scope.spawn(|| csi.stage(&volume).unwrap_err());
        dev.wait_held(Method::Stage);
        dev.kill();
        call.join().unwrap()
    });
    assert_eq!(lost.effect, Effect::Unknown, "{lost}");
    assert!(is_mounted(csi.staging(&volume)) && dev.calls()[0].code.is_none());

    let refused = csi.stage(&volume).unwrap_err();
    assert!(refused.effect == Effect::None && refused.message.contains("csi.sock"), "{refused}");
    csi.watch.down();
    dev.restart();
    csi.watch.up();
}

#[test]
fn an_echoed_secret_is_masked_then_and_in_later_calls() {
    let Some(node) = Node::new() else { return };
    let (mut dev, mut csi) = node.serve(node.driver());
    let mount_options = vec!["pwd=QQ_option".into()];
    let volume = VolumeSpec { mount_options, ..dir("vol") };
    let tokens = r#"{"a":{"token":"QQ_first"},"b":{"token":"QQ_second"}}"#;
    csi.credentials =
        Credentials { secrets: map([("key", "QQ_\"se\ncret")]), tokens: Some(tokens.into()) };
    assert!(!format!("{:?}", csi.credentials).contains("QQ_"));
    for method in [Method::Publish, Method::Unpublish, Method::Unstage, Method::Stats] {
        dev.inject(Fault::echo_secrets(method));
    }
    let mut failures = vec![csi.publish(&volume, "a").unwrap_err()];

    // The memory outlasts the registration.
    std::fs::rename(dev.registration_socket(), node.root.join("plugins_registry/new")).unwrap();
    csi.watch.down();
    (csi.driver, csi.credentials) = (csi.watch.up(), Credentials::default());
    failures.push(csi.unpublish(&volume, "a").unwrap_err());
    failures.push(csi.unstage(&volume).unwrap_err());
    failures.push(csi.stats(&volume, &node.root).unwrap_err());
    for failure in failures {
        let shown = &failure.message;
        assert!(shown.contains("access denied with ***"), "{shown}");
        assert!(!shown.contains("QQ_") && !shown.contains("81, 81"), "{shown}");
    }
    dev.stop();
    assert!(!dev.log().contains("QQ_"));
}

#[test]
fn a_huge_reply_is_refused_and_a_long_error_is_cut() {
    let Some(node) = Node::new() else { return };
    let (dev, csi) = node.serve(node.driver());
    dev.inject(Fault::oversize(Method::Stage).once());
    let failure = csi.stage(&dir("vol")).unwrap_err();
    assert!(failure.effect == Effect::Unknown && failure.message.contains("limit"), "{failure}");

    dev.inject(Fault::echo_secrets(Method::Stage));
    for (repeats, effect) in [(200, Effect::Ended), (20_000, Effect::Unknown)] {
        let mount_options = vec!["a\n\x1b[2J".repeat(repeats).into()];
        let failure = csi.stage(&VolumeSpec { mount_options, ..dir("vol") }).unwrap_err();
        assert_eq!(failure.effect, effect, "{failure}");
        assert!(failure.message.len() < 1200 && !failure.message.contains(char::is_control));
    }
}

#[test]
fn a_path_that_is_not_utf8_is_never_sent() {
    let Some(node) = Node::new() else { return };
    let (dev, csi) = node.serve(node.driver());
    let paths =
        Paths { target: Some(node.root.join(OsStr::from_bytes(b"caf\xe9"))), staging: None };
    let failure = csi.call(&Call::Unpublish(dir("vol").id), &paths).unwrap_err();
    assert_eq!(failure.effect, Effect::None);
    assert!(failure.message.contains(r#"caf\xE9" is not UTF-8"#), "{failure}");
    assert_eq!(dev.calls(), []);
}
