//! The fourth failure: a pod is force-deleted while the node is down, and the driver is slow to
//! come back. kubelet tries once, leaves the record, and logs an error every two seconds for good.

use std::{collections::BTreeSet, fs, path::Path};

use mountwarden_test_node::{
    Fault, Method::*, Node, is_mounted, mount, record_of, until, write_file,
};

use crate::support::{Tenant, findings_of, kill_and_forget};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Mounted,
    Empty,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Record {
    Valid,
    Empty,
    Absent,
}

struct Orphan {
    tenant: Tenant,
    target: Target,
    record: Record,
}

impl Orphan {
    /// A mount tells its identity by the stage that it shares its files with.
    fn is_known(&self) -> bool {
        self.record == Record::Valid || self.target == Target::Mounted
    }

    fn damage(&self) {
        let Tenant { target, stage, .. } = &self.tenant;
        if self.target != Target::Mounted {
            mount::umount(target);
            mount::umount(stage);
        }
        if self.target == Target::Absent {
            fs::remove_dir(target).unwrap();
        }
        match self.record {
            Record::Valid => {}
            Record::Empty => fs::write(record_of(target), "").unwrap(),
            Record::Absent => fs::remove_file(record_of(target)).unwrap(),
        }
    }
}

/// A node with no agent and no driver, and an orphan with each state of target and record.
fn node_with_orphans() -> Option<(Node, Vec<Orphan>)> {
    let mut node = Node::with_cluster()?;
    node.start(&[]);
    let mut orphans = Vec::new();
    for target in [Target::Mounted, Target::Empty, Target::Absent] {
        for record in [Record::Valid, Record::Empty, Record::Absent] {
            let name = format!("{target:?}-target-{record:?}-record").to_lowercase();
            orphans.push(Orphan { tenant: Tenant::new(&node, &name), target, record });
        }
    }
    orphans.iter().for_each(|orphan| node.wait_ready(&orphan.tenant.pod));
    kill_and_forget(&mut node);
    node.driver.kill();
    for orphan in &orphans {
        orphan.damage();
        node.delete_pod(&orphan.tenant.pod);
    }
    Some((node, orphans))
}

fn assert_cleared(node: &Node, orphans: &[Orphan]) {
    // An empty record that nothing explains is a file like any other, and stays.
    let kept = orphans.iter().filter(|orphan| !orphan.is_known() && orphan.record == Record::Empty);
    let kept = BTreeSet::from_iter(kept.map(|orphan| record_of(&orphan.tenant.target)));
    let leads_to_kept = |path: &Path| kept.iter().any(|record| record.starts_with(path));
    until("only the records of unknown volumes are left", || {
        node.leftovers().iter().all(|path| leads_to_kept(path))
    });
    assert!(kept.len() == 2 && kept.iter().all(|record| record.is_file()));
    until("just those are reported", || {
        let bad = findings_of(node, "bad-record");
        let paths = bad.iter().map(|finding| finding["path"].as_str().unwrap().into());
        BTreeSet::from_iter(paths) == kept && findings_of(node, "driver-missing").is_empty()
    });
    for orphan in orphans {
        let undone: &[_] = if orphan.is_known() { &[Unpublish, Unstage] } else { &[Unstage] };
        assert_eq!(orphan.tenant.successes(node)[2..], *undone, "{}", orphan.tenant.pod.name);
    }
}

fn assert_waiting(node: &Node, orphans: &[Orphan]) {
    assert_eq!(node.wait_finding("driver-missing")["driver"], node.driver.name());
    assert_eq!(findings_of(node, "driver-missing").len(), 1);
    for Orphan { tenant, target, record } in orphans {
        let name = &tenant.pod.name;
        assert_eq!(is_mounted(&tenant.target), *target == Target::Mounted, "{name}");
        assert!(*record != Record::Valid || record_of(&tenant.target).is_file(), "{name}");
        assert!(record_of(&tenant.stage).is_file(), "{name}");
    }
}

#[test]
fn orphans_in_every_state_are_cleared_when_the_driver_registers_at_once() {
    let Some((mut node, orphans)) = node_with_orphans() else { return };
    node.driver.restart();
    node.start(&[]);
    assert_cleared(&node, &orphans);
}

#[test]
fn orphans_in_every_state_are_cleared_when_the_driver_registers_late() {
    let Some((mut node, orphans)) = node_with_orphans() else { return };
    node.start(&[]);
    assert_waiting(&node, &orphans);
    node.driver.restart();
    assert_cleared(&node, &orphans);
}

#[test]
fn a_driver_that_never_registers_is_one_finding_and_no_flood_in_the_log() {
    let Some((mut node, orphans)) = node_with_orphans() else { return };
    let earlier = node.log().len();
    node.start(&["--log", "debug"]);
    // The empty records are tried again and again, which marks the passing of time.
    let torn = orphans.iter().find(|o| !o.is_known() && o.record == Record::Empty).unwrap();
    let is_retry = |line: &&str| {
        line.contains("DEBUG") && line.contains(&torn.tenant.pod.uid) && line.contains("vol_data")
    };
    until("three retries", || node.log()[earlier..].lines().filter(is_retry).count() >= 3);
    assert_waiting(&node, &orphans);

    let log = node.log().split_off(earlier);
    let told = log.lines().filter(|line| !line.contains("DEBUG"));
    let told = Vec::from_iter(told.map(|line| line.split_once(' ').unwrap().1));
    assert_eq!(BTreeSet::from_iter(&told).len(), told.len(), "a line is repeated: {told:#?}");
    let is_complaint =
        |line: &&&str| line.contains("is not registered") && !line.contains("raised");
    assert_eq!(told.iter().filter(is_complaint).count(), 1, "{told:#?}");
}

/// Each change that teardown makes to the node, in order.
const TEARDOWN: [fn(&Tenant); 12] = [
    |t| write_file(t.target.with_file_name("vol_data.json.new"), "{\"driverN"),
    |t| mount::umount(&t.target),
    |t| fs::remove_dir(&t.target).unwrap(),
    |t| fs::remove_file(t.target.with_file_name("vol_data.json.new")).unwrap(),
    |t| fs::remove_file(record_of(&t.target)).unwrap(),
    |t| remove_ancestor(&t.target, 1),
    |t| remove_ancestor(&t.target, 2),
    |t| remove_ancestor(&t.target, 3),
    |t| remove_ancestor(&t.target, 4),
    |t| mount::umount(&t.stage),
    |t| fs::remove_dir(&t.stage).unwrap(),
    |t| fs::remove_file(record_of(&t.stage)).unwrap(),
];

fn remove_ancestor(path: &Path, levels: usize) {
    fs::remove_dir(path.ancestors().nth(levels).unwrap()).unwrap();
}

#[test]
fn teardown_resumes_from_the_disk_after_a_crash_at_each_step() {
    let Some(mut node) = Node::with_manifests() else { return };
    let crashes = (0..=TEARDOWN.len()).map(|done| Tenant::new(&node, &format!("after-{done}")));
    let crashes = Vec::from_iter(crashes);
    node.start(&[]);
    crashes.iter().for_each(|tenant| node.wait_ready(&tenant.pod));
    kill_and_forget(&mut node);
    for (done, tenant) in crashes.iter().enumerate() {
        node.delete_pod(&tenant.pod);
        TEARDOWN[..done].iter().for_each(|step| step(tenant));
    }
    let has_record = |path| record_of(path).exists();
    let owed = Vec::from_iter(crashes.iter().map(|tenant| {
        let calls = [(Unpublish, has_record(&tenant.target)), (Unstage, has_record(&tenant.stage))];
        Vec::from_iter(calls.into_iter().filter_map(|(call, owed)| owed.then_some(call)))
    }));

    node.start(&[]);
    node.wait_clean();
    for (tenant, owed) in crashes.iter().zip(owed) {
        assert_eq!(tenant.successes(&node)[2..], owed, "{}", tenant.pod.name);
    }
    assert!(!node.root.join("rescued").exists());
}

#[test]
fn teardown_resumes_after_a_kill_on_either_side_of_each_call() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let db = Tenant::new(&node, "db").settled(&node);
    let holds = [
        (Unpublish, Fault::hang(Unpublish)),
        (Unpublish, Fault::hang_after(Unpublish)),
        (Unstage, Fault::hang(Unstage)),
        (Unstage, Fault::hang_after(Unstage)),
    ];
    holds.iter().for_each(|(_, hold)| _ = node.driver.inject(hold.clone().once()));
    node.delete_pod(&db.pod);
    for (call, _) in holds {
        node.driver.wait_held(call);
        node.kill();
        node.driver.restart();
        node.start(&[]);
    }
    node.wait_clean();
    assert_eq!(db.successes(&node), [Stage, Publish, Unpublish, Unstage]);
    db.assert_data_survived(&node);
}
