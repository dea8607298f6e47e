//! What the recorder keeps of the reconciler's inputs.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{Arc, mpsc},
};

use mountwarden_core::*;
use mountwarden_replay::{Recorder, ReplayLog};

/// Two logs of the same inputs: one has them as entries, and the other in its checkpoint.
fn record(inputs: &[Input]) -> [ReplayLog; 2] {
    let (mut reconciler, now) = (Reconciler::new(Config::new(Mode::Manage)), Time::default());
    let mut early = Recorder::start(&reconciler, 1 << 20).unwrap();
    for input in inputs {
        early.input(now, input);
        reconciler.handle(now, input.clone());
        let actions = reconciler.poll(now);
        early.polled(now, &actions, &reconciler);
    }
    [early, Recorder::start(&reconciler, 1 << 20).unwrap()].map(|mut recorder| {
        let (reply, log) = mpsc::channel();
        recorder.snapshot(now, &reconciler, move |log| reply.send(log).unwrap());
        log.recv().unwrap().unwrap()
    })
}

fn pod(password: &str) -> Input {
    let (driver, handle) = (DriverName::new("d.io").unwrap(), VolumeHandle::new("h").unwrap());
    let spec = VolumeSpec {
        mount_options: vec![format!("anything={password}").into()],
        attributes: [("pool".into(), password.into())].into(),
        ..VolumeSpec::new(VolumeId { driver, handle }, DirName::new("pv").unwrap())
    };
    let name = ObjectRef { namespace: "shop".into(), name: "db".into() };
    let info = PodInfo { uid: PodUid::new("a").unwrap(), name, service_account: "default".into() };
    let resolution = Resolution::Csi(Arc::new(spec));
    Input::Desired(Update::Pod(Pod {
        info: Arc::new(info),
        life: Life::Active,
        running: false,
        volumes: vec![PodVolume { name: "data".into(), claim: None, resolution }],
        details: Arc::default(),
    }))
}

#[test]
fn secrets_are_neither_printed_nor_stored_and_the_log_reruns_the_same() {
    let driver = Input::DriverUp(DriverName::new("d.io").unwrap(), Capabilities::default());
    let inputs = [driver, pod("hunter2"), pod("hunter3")];
    assert!(!format!("{inputs:?}").contains("hunter"));
    for log in record(&inputs) {
        let stored =
            String::from_utf8_lossy(&[&log.checkpoint[..], &log.entries].concat()).into_owned();
        assert!(stored.contains("pool") && !stored.contains("hunter"), "{stored}");
        assert_eq!(log.rerun().unwrap().divergence, None);
    }
}

#[test]
fn stored_secrets_are_equal_exactly_if_the_secrets_are() {
    let [one, same, other] =
        ["a", "a", "b"].map(|text| serde_json::to_string(&Secret::from(text)).unwrap());
    assert!(one == same && one != other, "{one} {same} {other}");
}

#[test]
fn a_path_that_is_not_utf8_is_recorded_byte_for_byte() {
    let path = PathBuf::from(OsStr::from_bytes(b"/mnt/caf\xe9"));
    let mount = Input::MountedElsewhere(OtherMount {
        volume: None,
        id: 2,
        path: path.clone(),
        content: Content { device: (0, 9), root: path.clone() },
        parent: 1,
        propagation: Propagation::default(),
        owner: Owner::Host,
    });
    let (kind, message) = (FindingKind::StackedMount, "mounts are stacked".into());
    let observations =
        vec![Observation::new(kind, Location::Path(path), Certainty::Certain, message)];
    for log in record(&[mount, Input::Observed(AuditReport { scope: "test".into(), observations })])
    {
        let rerun = log.rerun().unwrap();
        assert_eq!((rerun.divergence, rerun.findings), (None, 1));
    }
}
