//! Counting a pod's processes, in real cgroups.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use mountwarden_core::PodUid;
use mountwarden_disk::{CgroupError, Cgroups};
use mountwarden_test_rig::{Process, isolate, until};

use crate::node::*;

#[test]
fn a_pod_is_occupied_while_a_process_lives_in_its_cgroup() {
    let Some(scratch) = isolate() else { return };
    let id = std::process::id();
    let pod = PodUid::new(&format!("test-{id}")).unwrap();
    let kinds: [(&[&str], _); 2] = [
        (&["-t", "cgroup2", "none"], format!("kubelet-kubepods-podtest_{id}.slice")),
        (&["-t", "cgroup", "-o", "none,name=mountwarden-test", "none"], format!("podtest-{id}")),
    ];
    for (args, name) in kinds {
        let top = scratch.path().join(args[1]);
        fs::create_dir(&top).unwrap();
        run("mount", args, &top);
        let (cgroups, container) = (Cgroups::new(Some(top.clone())), top.join(&name).join("app"));
        cgroups.check_empty(&pod).unwrap();
        fs::create_dir_all(&container).unwrap();
        let process = Process::spawn(Command::new("sleep").arg("600"), &scratch.path().join("log"));
        write(container.join("cgroup.procs"), &process.pid().to_string());
        let (occupied, other) =
            (cgroups.check_empty(&pod), cgroups.check_empty(&PodUid::new("test").unwrap()));
        drop(process);
        until("the pod is empty", || {
            !matches!(cgroups.check_empty(&pod), Err(CgroupError::Occupied(_)))
        });
        until("the cgroup goes", || fs::remove_dir(&container).is_ok());
        fs::remove_dir(top.join(name)).unwrap();
        assert!(matches!(occupied, Err(CgroupError::Occupied(_))) && other.is_ok(), "{occupied:?}");
    }
}

#[test]
fn only_a_recent_walk_makes_a_check_wait() {
    let Some(scratch) = isolate() else { return };
    let top = scratch.path().join("cgroup");
    fs::create_dir(&top).unwrap();
    run("mount", &["-t", "cgroup2", "none"], &top);
    let cgroups = Cgroups::new(Some(top));
    assert_eq!(cgroups.rest_ends(), None);
    until("a walk is followed by a rest", || {
        cgroups.check_empty(&PodUid::new("test").unwrap()).unwrap();
        cgroups.rest_ends().is_some()
    });
    assert!(cgroups.rest_ends() <= Some(Instant::now() + Duration::from_millis(250)));
    until("the rest ends", || cgroups.rest_ends().is_none());
}

#[test]
fn being_unable_to_look_is_no_proof() {
    let Some(scratch) = isolate() else { return };
    tmpfs("/sys/fs/cgroup".as_ref());
    for root in [None, Some(scratch.path().join("absent"))] {
        let census = Cgroups::new(root).check_empty(&PodUid::new("a").unwrap());
        assert!(matches!(census, Err(CgroupError::CannotLook { .. })));
    }
}
