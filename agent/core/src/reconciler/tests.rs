//! What a decision costs, by the directories that it plans.

use std::sync::Arc;

use super::*;
use crate::{plan::Wait, *};

fn spec(number: u64) -> VolumeSpec {
    let (driver, name) = (DriverName::new("driver").unwrap(), format!("volume-{number}"));
    VolumeSpec::new(
        VolumeId { driver, handle: VolumeHandle::new(&name).unwrap() },
        DirName::new(&name).unwrap(),
    )
}

fn uid(number: u64) -> PodUid {
    PodUid::new(&format!("pod-{number}")).unwrap()
}

fn pod(number: u64) -> Input {
    pod_with(number, Resolution::Csi(spec(number).into()))
}

fn unread_pod(number: u64) -> Input {
    pod_with(number, Resolution::Unknown("not read yet".into()))
}

fn pod_with(number: u64, resolution: Resolution) -> Input {
    let name = ObjectRef { namespace: "default".into(), name: uid(number).to_string() };
    Input::Desired(Update::Pod(Pod {
        info: Arc::new(PodInfo { uid: uid(number), name, service_account: String::new() }),
        life: Life::Active,
        running: true,
        volumes: vec![PodVolume {
            name: "data".into(),
            claim: Some(format!("claim-{number}")),
            resolution,
        }],
        details: Arc::default(),
    }))
}

/// A node that has just booted with so many pods, each with its volume staged and published.
fn booted(pods: u64, pod: fn(u64) -> Input) -> Reconciler {
    let (mut node, now) = (Reconciler::new(Config::new(Mode::Manage)), Time::default());
    let can = Capabilities { stage: true, ..Capabilities::default() };
    node.handle(now, Input::DriverUp(spec(0).id.driver, can));
    for number in 0..pods {
        let spec = spec(number);
        for (id, dir) in (2 * number..)
            .zip([Stage::of(&spec).into(), VolumeDir::from(spec.target(&uid(number)))])
        {
            let found = Found {
                record: Ok(Record::from(&spec)),
                node: None,
                note: None,
                is_symlink: false,
            };
            node.handle(now, Input::Found(dir.clone(), found));
            let (path, content) =
                (dir.to_string().into(), Content { device: (8, number as u32), root: "/".into() });
            let mount = Mount {
                id,
                parent: u64::MAX,
                dir,
                position: Position::At,
                path,
                content,
                bare_stage: None,
                propagation: Default::default(),
                has_context: false,
                is_aborted: false,
            };
            node.handle(now, Input::Mounted(mount));
        }
        node.handle(now, pod(number));
    }
    node.handle(now, Input::Desired(Update::Complete));
    assert!(!node.poll(now).iter().any(|action| matches!(action, Action::Start(..))));
    node
}

#[test]
fn one_event_plans_its_own_stage_and_target_however_large_the_node() {
    let node = booted(2_500, pod);
    let gone = Input::Desired(Update::PodGone(uid(7)));
    for input in [
        pod(2_500),
        gone,
        Input::Unmounted(14),
        Input::Unmounted(15),
        Input::Processes(uid(7), false),
    ] {
        let mut node = node.clone();
        node.handle(Time::default(), input.clone());
        node.reconstruct(Time::default());
        assert!((1..=2).contains(&node.dirty.dirs.len()), "{input:?}: {:?}", node.dirty);
    }
}

#[test]
fn claims_that_come_in_after_a_restart_plan_their_own_directories_and_at_last_free_the_orphan() {
    let (mut node, now) = (booted(2_500, unread_pod), Time::default());
    assert_eq!(node.held.len(), 2_500);
    // The last pod's claim turns out to be another volume, so nothing wants its old stage.
    let other = pod_with(2_499, Resolution::Unmanaged("nfs".into()));
    for input in (0..2_499).map(pod).chain([other]) {
        node.handle(now, input);
        node.reconstruct(now);
        assert!(node.dirty.dirs.len() <= 2, "{:?}", node.dirty);
        node.poll(now);
    }
    let orphan = VolumeDir::from(Stage::of(&spec(2_499)));
    assert!(matches!(node.tasks[&orphan].waiting, Some(Wait::Claim(_))));
    node.poll(node.next_deadline().unwrap());
    assert_eq!(node.tasks[&orphan].waiting, Some(Wait::Published));
    assert_eq!((node.held.len(), node.next_deadline()), (0, None));
}
