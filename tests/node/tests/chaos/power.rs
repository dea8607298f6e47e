//! A guest whose power is cut in mid-churn.
//!
//! The test runs itself in the guest. The root, the state directory and the volumes lie on one
//! ext4 disk. The pods, and the count of what was synced, come through the console: like an API
//! server and a client, they outlast the machine.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::Duration,
};

use fastrand::Rng;
use mountwarden_test_node::{DevDriver, Node, mount};
use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
    tools,
};
use nix::mount::MsFlags;

use crate::{
    churn::{Churn, Ledger},
    seed, setting, tell,
};

const TEST: &str =
    "power::a_node_that_loses_power_in_mid_churn_converges_and_keeps_what_was_synced";
/// Set in the guest alone.
const LEDGER: &str = "MOUNTWARDEN_GUEST_LEDGER";
const LAST_BOOT: &str = "MOUNTWARDEN_GUEST_LAST_BOOT";
const WITNESSED: &str = "ledger: ";

#[test]
fn a_node_that_loses_power_in_mid_churn_converges_and_keeps_what_was_synced() {
    if let Ok(ledger) = env::var(LEDGER) {
        return in_guest(Ledger::parse(&ledger));
    }
    let (true, Some(mkfs)) = (Guest::is_available(), tools::find("mkfs.ext4")) else { return };
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(2 << 30).unwrap();
    let mut format = Command::new(&mkfs);
    assert!(format.args(["-qF", "-Jsize=16"]).arg(disk.path()).status().unwrap().success());

    let suite = env::current_exe().unwrap();
    let dir = tempfile::tempdir().unwrap();
    let programs = [&suite, &binary("mountwarden"), &binary("mountwarden-dev-driver"), &mkfs];
    let programs = programs.map(|program| stripped(program, dir.path()));
    let guest = Guest::new(Kernel::Latest).disk(disk.path()).module("loop").module("ext4");
    let guest = programs.into_iter().fold(guest, Guest::binary);
    let boot = |ledger: &Ledger, last: bool| {
        let (ledger, name) = (ledger.to_json(), suite.file_name().unwrap().display());
        let script = format!(
            "mount -t ext4 /dev/vda /mnt
            export CI=1 MOUNTWARDEN_CHAOS_SEED={} {LEDGER}='{ledger}' {LAST_BOOT}={}
            {name} --nocapture --exact {TEST}",
            seed(),
            u8::from(last),
        );
        guest.boot(&script).unwrap()
    };

    let (mut rng, mut ledger) = (Rng::with_seed(seed()), Ledger::default());
    for _ in 0..setting("MOUNTWARDEN_POWER_CUTS", 1) {
        let mut running = boot(&ledger, false);
        running.wait_for(&format!("round {}\n", rng.u8(1..4))).unwrap();
        sleep(Duration::from_millis(rng.u64(..1000)));
        running.power_off();
        let console = running.console();
        assert!(!console.contains("panicked"), "{console}");
        let mut whole = console.split_inclusive('\n').filter(|line| line.ends_with('\n')).rev();
        ledger = Ledger::parse(whole.find_map(|line| line.strip_prefix(WITNESSED)).unwrap());
    }
    let mut last = boot(&ledger, true);
    assert_eq!(last.wait().unwrap(), 0);
    assert!(last.console().contains("1 passed"));
}

/// A copy without symbols, which an emulated CPU takes seconds to unpack.
fn stripped(program: &Path, dir: &Path) -> PathBuf {
    let copy = dir.join(program.file_name().unwrap());
    let status = Command::new("strip").arg(program).arg("-o").arg(&copy).status();
    assert!(status.expect("binutils, which came with the linker, has strip").success());
    copy
}

fn in_guest(ledger: Ledger) {
    let (mut node, disk) = (Node::with_manifests().unwrap(), Path::new("/mnt"));
    mount::change(disk, MsFlags::MS_SHARED);
    mount::bind(&disk.join("state"), &node.state_dir());
    node.root = disk.join("root");
    // The driver does not sync its journal, which this test has no use for.
    let _ = fs::remove_file(disk.join("driver/journal.jsonl"));
    node.driver = DevDriver::start(&node.root, disk.join("driver"));
    tell(&format!("{} entries outlasted the power", node.leftovers().len()));

    let witness = |ledger: &Ledger| tell(&format!("{WITNESSED}{}", ledger.to_json()));
    let mut churn = Churn::new(node, seed(), ledger, witness);
    // Loading eBPF is slow here, and the first boot only prepares the disk.
    let events = if churn.pods_created() == 0 { "mountinfo" } else { "ebpf" };
    churn.node.start(&["--mount-events", events]);
    churn.converge();
    if setting(LAST_BOOT, 0) == 1 {
        churn.finish();
        assert!(churn.verified > 0);
        return tell(&format!("{} blocks read back", churn.verified));
    }
    for round in 0.. {
        (0..2).for_each(|_| churn.stir());
        tell(&format!("round {round}"));
        churn.work();
        churn.start_pods();
        churn.work();
    }
}
