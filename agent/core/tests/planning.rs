//! Rules of the planner that the simulator's pods don't meet, each on a node of perfect parts.

#![allow(clippy::unwrap_used, reason = "a test may panic")]

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use mountwarden_core::*;

/// Does each step at once and without fault, and remembers the calls.
struct Node {
    core: Reconciler,
    now: Time,
    mounts: Vec<VolumeDir>,
    calls: Vec<String>,
    withdrawn: Vec<VolumeId>,
    /// The names of steps that are to fail, once for each mention.
    failing: Vec<&'static str>,
}

fn driver() -> DriverName {
    DriverName::new("test").unwrap()
}

fn content() -> Content {
    Content { device: (7, 0), root: "/".into() }
}

fn spec(name: &str) -> VolumeSpec {
    let id = VolumeId { driver: driver(), handle: VolumeHandle::new(name).unwrap() };
    VolumeSpec::new(id, DirName::new(name).unwrap())
}

fn name(pod: &str) -> ObjectRef {
    ObjectRef { namespace: "ns".into(), name: pod.into() }
}

fn uid(pod: &str) -> PodUid {
    PodUid::new(pod).unwrap()
}

fn pod(pod: &str, specs: &[&VolumeSpec]) -> Pod {
    let volumes = specs.iter().enumerate().map(|(n, &spec)| PodVolume {
        name: format!("v{n}"),
        claim: Some(spec.dir.to_string()),
        resolution: Resolution::Csi(Arc::new(spec.clone())),
    });
    let info = PodInfo { uid: uid(pod), name: name(pod), service_account: String::new() };
    Pod {
        info: Arc::new(info),
        life: Life::Active,
        running: false,
        volumes: volumes.collect(),
        details: Arc::default(),
    }
}

impl Node {
    fn new(config: Config) -> Self {
        let core = Reconciler::new(config);
        let mut node = Self {
            core,
            now: Time::default(),
            mounts: vec![],
            calls: vec![],
            withdrawn: vec![],
            failing: vec![],
        };
        node.tell(Input::DriverUp(driver(), Capabilities { stage: true, ..Default::default() }));
        node.desire(Update::Complete);
        node
    }

    fn managed() -> Self {
        Self::new(Config::new(Mode::Manage))
    }

    /// The calls that the update leads to.
    fn desire(&mut self, update: Update) -> Vec<String> {
        self.tell(Input::Desired(update))
    }

    fn tell(&mut self, input: Input) -> Vec<String> {
        self.core.handle(self.now, input);
        while let actions @ [_, ..] = self.core.poll(self.now).as_slice() {
            actions.iter().for_each(|action| self.perform(action));
        }
        std::mem::take(&mut self.calls)
    }

    fn perform(&mut self, action: &Action) {
        let (dir, step) = match action {
            Action::Start(dir, step) => (dir, step),
            Action::InUse(volume, false) => return self.withdrawn.push(volume.clone()),
            _ => return,
        };
        if let Some(index) = self.failing.iter().position(|name| *name == step.name()) {
            let failure = Failure::new(Effect::Ended, self.failing.remove(index));
            return self
                .core
                .handle(self.now, Input::Finished(dir.clone(), Outcome::Failed(failure)));
        }
        if let Step::Call(call) = step {
            let pod = dir.pod().map(|pod| format!(" {pod}")).unwrap_or_default();
            self.calls.push(format!("{}{pod}", step.name()));
            match call {
                Call::Stage(_) | Call::Publish(..) => self.mount(dir),
                _ => self.core.handle(self.now, Input::Unmounted(self.mount_id(dir))),
            }
        }
        let outcome = match step {
            Step::Map => {
                self.mount_at(dir, Position::DeviceMap);
                Outcome::Done
            }
            Step::Inspect => Outcome::Inspected(None),
            _ => Outcome::Done,
        };
        self.core.handle(self.now, Input::Finished(dir.clone(), outcome));
    }

    fn mount_id(&self, dir: &VolumeDir) -> u64 {
        self.mounts.iter().rposition(|mounted| mounted == dir).unwrap() as u64 + 1
    }

    fn mount(&mut self, dir: &VolumeDir) {
        self.mount_at(dir, Position::At);
    }

    fn mount_at(&mut self, dir: &VolumeDir, position: Position) {
        self.mounts.push(dir.clone());
        self.core.handle(self.now, Input::Mounted(self.row(dir, position)));
    }

    fn row(&self, dir: &VolumeDir, position: Position) -> Mount {
        Mount {
            id: self.mount_id(dir),
            parent: 0,
            dir: dir.clone(),
            position,
            path: dir.to_string().into(),
            content: content(),
            bare_stage: None,
            propagation: Default::default(),
            has_context: false,
            is_aborted: false,
        }
    }
}

#[test]
fn a_read_write_once_pod_volume_passes_to_the_next_pod_only_when_the_first_has_let_go() {
    let volume = VolumeSpec { access: AccessMode::ReadWriteOncePod, ..spec("pv") };
    let mut node = Node::managed();
    node.desire(Update::Pod(pod("b", &[&volume])));
    assert!(node.desire(Update::Pod(pod("a", &[&volume]))).is_empty());
    assert!(node.core.pod_ready(&name("a")).unwrap_err().contains("pod b has it"));
    let calls = node.desire(Update::PodGone(uid("b")));
    assert_eq!(calls, ["NodeUnpublishVolume b", "NodePublishVolume a"]);
}

#[test]
fn a_pod_with_another_selinux_label_gets_the_volume_staged_anew() {
    let labelled = |label: &str| VolumeSpec { selinux_label: Some(label.into()), ..spec("pv") };
    let mut node = Node::managed();
    node.desire(Update::Pod(pod("a", &[&labelled("s0:c1")])));
    assert!(node.desire(Update::Pod(pod("b", &[&labelled("s0:c2")]))).is_empty());
    assert_eq!(
        node.desire(Update::PodGone(uid("a"))),
        ["NodeUnpublishVolume a", "NodeUnstageVolume", "NodeStageVolume", "NodePublishVolume b"]
    );
}

#[test]
fn a_volume_that_an_edit_drops_is_released_unless_a_container_runs() {
    let (kept, dropped) = (spec("kept"), spec("dropped"));
    let mut node = Node::managed();
    node.desire(Update::Pod(pod("a", &[&kept, &dropped])));
    assert!(node.desire(Update::Pod(Pod { running: true, ..pod("a", &[&kept]) })).is_empty());
    let calls = node.desire(Update::Pod(pod("a", &[&kept])));
    assert_eq!(calls, ["NodeUnpublishVolume a", "NodeUnstageVolume"]);
    assert_eq!(node.core.pod_ready(&name("a")), Ok(()));
}

#[test]
fn a_claim_that_stops_resolving_keeps_its_volume_and_its_pod_ready() {
    let mut node = Node::managed();
    let mut unresolved = pod("a", &[&spec("pv")]);
    node.desire(Update::Pod(unresolved.clone()));
    unresolved.volumes[0].resolution = Resolution::Blocked("no such claim".into());
    assert!(node.desire(Update::Pod(unresolved)).is_empty());
    assert_eq!(node.core.pod_ready(&name("a")), Ok(()));
}

#[test]
fn one_nodes_pod_list_proves_nothing_of_another_nodes_records() {
    let mut node = Node::new(Config { node: Some("here".into()), ..Config::new(Mode::Manage) });
    let dir = VolumeDir::from(spec("pv").target(&uid("a")));
    let record = Ok(Record::from(&spec("pv")));
    node.mount(&dir);
    let found = Found { record, node: Some("there".into()), note: None, is_symlink: false };
    assert!(node.tell(Input::Found(dir, found)).is_empty());
}

#[test]
fn an_unnamed_mount_keeps_the_nodes_unexplained_volumes_in_use() {
    let mut node = Node::managed();
    let dir = VolumeDir::from(spec("lost").target(&uid("a")));
    node.mount(&dir);
    let in_use = BTreeSet::from([spec("lost").id]);
    node.desire(Update::Node { attached: in_use.clone(), in_use });
    assert_eq!(node.withdrawn, []);
    node.tell(Input::Unmounted(node.mount_id(&dir)));
    assert_eq!(node.withdrawn, [spec("lost").id]);
}

#[test]
fn an_observer_calls_nothing_and_reports_a_running_pods_missing_mount_at_once() {
    let mut node = Node::new(Config::new(Mode::Observe));
    let running = Pod { running: true, ..pod("a", &[&spec("pv")]) };
    assert!(node.desire(Update::Pod(running)).is_empty());
    assert!(node.desire(Update::Pod(pod("starting", &[&spec("pv")]))).is_empty());
    let kinds = |age| -> Vec<_> {
        node.core.findings(Time(Duration::from_secs(age))).iter().map(|found| found.kind).collect()
    };
    assert_eq!(kinds(0), [FindingKind::MissingMount]);
    assert_eq!(kinds(300), [FindingKind::MissingMount, FindingKind::StuckVolume]);
}

#[test]
fn five_hundred_pods_share_one_stage() {
    let mut node = Node::managed();
    for n in 0..500 {
        node.core
            .handle(node.now, Input::Desired(Update::Pod(pod(&format!("p{n}"), &[&spec("pv")]))));
    }
    let calls = node.desire(Update::Complete);
    assert_eq!((calls[0].as_str(), calls.len()), ("NodeStageVolume", 501));
    assert!(node.core.pods().all(|pod| pod.ready));
    assert_eq!(node.core.next_deadline(), None);
}

#[test]
fn a_name_that_could_leave_its_directory_is_refused_in_few_words() {
    for hostile in ["", ".", "..", "a/b", "a\nb", "a\0b", &"x".repeat(10_000)] {
        let refusal = DirName::new(hostile).unwrap_err().to_string();
        assert!(refusal.len() < 200 && !refusal.contains(char::is_control), "{refusal}");
        assert!(PodUid::new(hostile).is_err() && DriverName::new(hostile).is_err());
    }
}

#[test]
fn a_volume_stays_staged_while_someone_has_it_mounted_elsewhere() {
    let mut node = Node::managed();
    node.desire(Update::Pod(pod("a", &[&spec("pv")])));
    let backup = OtherMount {
        volume: None,
        id: 99,
        path: "/mnt/backup".into(),
        content: content(),
        parent: 1,
        propagation: Default::default(),
        owner: Owner::Host,
    };
    node.tell(Input::MountedElsewhere(backup));
    assert_eq!(node.desire(Update::PodGone(uid("a"))), ["NodeUnpublishVolume a"]);
    assert_eq!(node.tell(Input::Unmounted(99)), ["NodeUnstageVolume"]);
}

#[test]
fn a_set_up_that_has_begun_does_not_keep_a_dead_stage_from_being_staged_anew() {
    let mut node = Node::managed();
    node.failing = vec!["NodePublishVolume"];
    assert_eq!(node.desire(Update::Pod(pod("a", &[&spec("pv")]))), ["NodeStageVolume"]);
    let stage = node.row(&node.mounts[0], Position::At);
    node.mounts.push(spec("pv").target(&uid("a")).into());
    let mut calls = node.tell(Input::Mounted(Mount { is_aborted: true, ..stage }));
    while let Some(deadline) = node.core.next_deadline().filter(|_| calls.len() < 4) {
        node.now = deadline;
        calls.extend(node.desire(Update::Complete));
    }
    assert_eq!(
        calls,
        ["NodeUnpublishVolume a", "NodeUnstageVolume", "NodeStageVolume", "NodePublishVolume a"]
    );
}

#[test]
fn a_dead_stage_that_a_crash_left_uncertain_is_staged_anew_beside_an_inherited_target() {
    let (mut node, spec) = (Node::managed(), spec("pv"));
    let (stage, target) = (VolumeDir::from(Stage::of(&spec)), spec.target(&uid("a")).into());
    let found =
        |note| Found { record: Ok(Record::from(&spec)), node: None, note, is_symlink: false };
    node.mounts = vec![stage.clone(), spec.target(&uid("a")).into()];
    let aborted = Mount { is_aborted: true, ..node.row(&stage, Position::At) };
    for input in [
        Input::Mounted(aborted),
        Input::Found(stage, found(Some(Note::Pending(Record::from(&spec))))),
        Input::Found(target, found(None)),
    ] {
        node.core.handle(node.now, input);
    }
    assert_eq!(
        node.desire(Update::Pod(pod("a", &[&spec]))),
        ["NodeUnpublishVolume a", "NodeUnstageVolume", "NodeStageVolume", "NodePublishVolume a"]
    );
}

#[test]
fn a_stage_with_a_filesystem_error_is_unstaged_once_and_staged_when_the_error_has_gone() {
    let mut node = Node::managed();
    node.failing = vec!["NodePublishVolume"];
    node.desire(Update::Pod(pod("a", &[&spec("pv")])));
    let stage = Location::VolumeDir(node.mounts[0].clone());
    node.mounts.push(spec("pv").target(&uid("a")).into());
    let report =
        |observations| Input::Observed(AuditReport { scope: "sysfs".into(), observations });
    let error = Observation::new(FindingKind::FilesystemError, stage, Certainty::Remark, "".into());
    node.now = node.core.next_deadline().unwrap();
    assert_eq!(node.tell(report(vec![error])), ["NodeUnpublishVolume a", "NodeUnstageVolume"]);
    assert_eq!(node.tell(report(vec![])), ["NodeStageVolume", "NodePublishVolume a"]);
}

#[test]
fn a_volume_becomes_a_raw_device_only_once_its_filesystem_is_unstaged() {
    let raw = VolumeSpec { mode: VolumeMode::Block, ..spec("pv") };
    let mut node = Node::managed();
    node.desire(Update::Pod(pod("a", &[&spec("pv")])));
    assert!(node.desire(Update::Pod(pod("b", &[&raw]))).is_empty());
    assert_eq!(
        node.desire(Update::PodGone(uid("a"))),
        ["NodeUnpublishVolume a", "NodeUnstageVolume", "NodeStageVolume", "NodePublishVolume b"]
    );
}

#[test]
fn a_long_wait_for_processes_does_not_slow_the_retry_of_the_call_after_it() {
    let mut node = Node::managed();
    node.desire(Update::Pod(pod("a", &[&spec("pv")])));
    node.failing = [vec![Step::CheckCgroupEmpty.name(); 10], vec!["NodeUnpublishVolume"]].concat();
    node.desire(Update::PodGone(uid("a")));
    while !node.failing.is_empty() {
        node.now = node.core.next_deadline().unwrap();
        node.desire(Update::Complete);
    }
    assert_eq!(node.core.next_deadline(), Some(node.now + Duration::from_millis(500)));
}

#[test]
fn a_leftover_with_no_record_is_looked_at_as_soon_as_the_list_is_complete() {
    let mut node = Node::managed();
    node.desire(Update::Incomplete("the folder is gone".into()));
    node.mount(&spec("lost").target(&uid("a")).into());
    node.desire(Update::DependencyChanged);
    assert!(node.core.next_deadline().is_some(), "it should be backing off");
    node.failing = vec![Step::CheckCgroupEmpty.name()];
    node.desire(Update::Complete);
    assert!(node.failing.is_empty(), "no census was taken");
}
