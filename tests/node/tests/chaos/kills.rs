//! `kill -9` at random moments.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use mountwarden_test_node::{Call, Fault, Method, Node, tree};
use mountwarden_test_rig::PATIENCE;

use crate::{
    churn::{Churn, Ledger},
    seed, setting, tell,
};

// What the log says, at the level `debug`.
const BOOTED: &str = ": added";
const LISTED: &str = "the list of pods is complete";
const STEP: &str = "DEBUG";
const CALL: &str = "Volume\n";
/// A log that is quiet for this long has no more steps to aim at. Deleted pods linger for less.
const QUIET: Duration = Duration::from_millis(700);
const SHORT_RUN: u64 = 40;

#[test]
fn an_agent_that_is_killed_at_any_moment_leaks_nothing_and_loses_nothing() {
    let Some(node) = Node::with_manifests() else { return };
    let (kills, start) = (setting("MOUNTWARDEN_KILLS", SHORT_RUN), Instant::now());
    tell(&format!("{kills} kills from seed {}", seed()));
    let mut churn = Churn::new(node, seed(), Ledger::default(), |_| {});
    let (mut moments, mut booting, mut changing) = (Vec::new(), 0, 0);
    let mut boot_times = [Duration::ZERO; 2];
    for kill in 1..=kills {
        let born = SystemTime::now();
        let mut log = live(&mut churn, &mut boot_times);
        let exited = churn.node.agent().exited();
        assert_eq!(exited, None, "the agent ended by itself, before kill {kill}");
        moments.push(SystemTime::now());
        churn.node.kill();
        booting += u64::from(!log.read().contains(BOOTED));
        changing += u64::from(left_a_change_open(&churn.node, born));
        churn.work();
        if kill % 100 == 0 {
            tell(&format!("{kill} kills in {:.0?}", start.elapsed()));
        }
    }
    churn.node.start(&[]);
    churn.finish();

    let calls = churn.node.driver.calls();
    let spans = |call: &Call, moment| call.started < moment && call.ended > Some(moment);
    let calling = moments.iter().filter(|&&at| calls.iter().any(|call| spans(call, at))).count();
    tell(&format!(
        "{kills} kills in {:.0?}: {booting} during boot, {changing} with a change begun and not \
         settled, {calling} with the driver inside a call; {} pods, {} calls, {} blocks read back",
        start.elapsed(),
        churn.pods_created(),
        calls.len(),
        churn.verified,
    ));
    assert!(kills < SHORT_RUN || changing > 0, "the kills missed what they aim at");
}

/// Whether the agent that was `born` then noted a call as pending, and died before it settled that.
fn left_a_change_open(node: &Node, born: SystemTime) -> bool {
    tree(&node.state_dir()).iter().any(|note| {
        let written = || fs::metadata(note).unwrap().modified().unwrap();
        note.extension() == Some("pending".as_ref()) && written() > born
    })
}

/// Starts the agent, and returns at the moment to kill it. `boot_times` has how long the last boot
/// took with each source of mount events.
fn live(churn: &mut Churn, boot_times: &mut [Duration; 2]) -> Log {
    churn.stir();
    if churn.rng.u8(..8) == 0 {
        // This call may end only under the next agent.
        let methods = [Method::Stage, Method::Publish, Method::Unpublish, Method::Unstage];
        let delay = Duration::from_millis(churn.rng.u64(20..400));
        churn.node.driver.inject(Fault::delay(methods[churn.rng.usize(..4)], delay).once());
    }
    let source = churn.rng.usize(..2);
    let events = ["ebpf", "mountinfo"][source];
    let flags = ["--mount-events", events, "--log", "info,mountwarden_executor=debug"];
    let (mut log, start) = (Log::from_now(&churn.node), Instant::now());
    churn.node.launch(&mut churn.node.run_command(&flags));
    let plan = churn.rng.u8(..100);
    if plan < 10 {
        sleep(boot_times[source].mul_f64(churn.rng.f64()));
        return log;
    }
    log.skip_past(BOOTED, &mut churn.node);
    boot_times[source] = start.elapsed();
    // Set-up starts at once, and teardown when the list is complete.
    if plan >= 45 {
        log.skip_past(LISTED, &mut churn.node);
    }
    if plan >= 82 {
        churn.converge();
        churn.work();
        log.seen = log.read().len();
        churn.stir();
    }
    let (mark, most) = if churn.rng.bool() { (STEP, 10) } else { (CALL, 3) };
    log.let_pass(mark, churn.rng.usize(1..=most));
    sleep(Duration::from_micros(churn.rng.u64(..4000)));
    log
}

/// The log of one run of the agent.
struct Log {
    file: File,
    text: String,
    /// Steps are counted from here.
    seen: usize,
}

impl Log {
    fn from_now(node: &Node) -> Self {
        let mut options = File::options();
        let file = options.read(true).append(true).create(true).open(node.path("agent.log"));
        let mut file = file.unwrap();
        file.seek(SeekFrom::End(0)).unwrap();
        Self { file, text: String::new(), seen: 0 }
    }

    fn read(&mut self) -> &str {
        let mut more = Vec::new();
        self.file.read_to_end(&mut more).unwrap();
        self.text += &String::from_utf8_lossy(&more);
        &self.text
    }

    /// Unlike the rig's waits, this looks often enough to catch a step that takes a millisecond.
    fn skip_past(&mut self, mark: &str, node: &mut Node) {
        let start = Instant::now();
        self.seen = loop {
            if let Some(at) = self.read().find(mark) {
                break at;
            }
            assert_eq!(node.agent().exited(), None, "the agent ended by itself");
            assert!(start.elapsed() < PATIENCE, "the agent never logs {mark:?}");
            sleep(Duration::from_millis(1));
        };
    }

    /// Waits until `mark` has come so many times, or has stopped coming.
    fn let_pass(&mut self, mark: &str, times: usize) {
        let (from, mut passed, mut since) = (self.seen, 0, Instant::now());
        while passed < times && since.elapsed() < QUIET {
            sleep(Duration::from_micros(500));
            let count = self.read()[from..].matches(mark).count();
            if count > passed {
                (passed, since) = (count, Instant::now());
            }
        }
    }
}
