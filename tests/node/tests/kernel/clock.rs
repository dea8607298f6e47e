//! The wall clock is stepped under a running agent.

use std::time::{Duration, SystemTime};

use mountwarden_test_node::{Node, mount};
use mountwarden_test_rig::{guest::is_in_guest, lacks};
use nix::{sys::time::TimeSpec, time::ClockId};

#[test]
#[ignore = "it sets the machine's clock, so `cargo xtask vm` runs it in guests"]
fn a_finding_s_start_follows_a_step_of_the_clock() {
    const DAY: Duration = Duration::from_secs(86_400);
    if !is_in_guest() {
        return lacks("a guest, whose clock may be set");
    }
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    node.guard("observe", &[]);
    mount::umount(&node.target(&db, &data));
    node.wait_event_of(&["--kind", "finding"]);
    let clock = ClockId::CLOCK_REALTIME;
    clock.set_time(clock.now().unwrap() + TimeSpec::from(DAY)).unwrap();
    let finding = node.wait_finding("missing-mount");
    let since = humantime::parse_rfc3339(finding["since"].as_str().unwrap()).unwrap();
    assert!(SystemTime::now().duration_since(since).unwrap() < DAY / 24, "{finding}");
}
