//! What is left of pods that are gone.

use std::fs;

use mountwarden_test_node::{
    Fault, Method, Node, Pod, is_mounted, json, mount, record_of, tree, until, write_file,
};

#[test]
fn an_observer_says_what_repair_would_do_and_repair_does_it_through_the_driver() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (stage, target) = (node.stage(&data), node.target(&db, &data));
    write_file(target.join("table"), "rows");
    node.delete_pod(&db);
    node.guard("observe", &[]);
    node.wait_mention("orphan-mount", "--mode repair would have the driver unpublish it");

    // The first unpublish says OK, and unmounts nothing.
    node.driver.inject(Fault::pretend(Method::Unpublish).once());
    node.guard("repair", &[]);
    node.wait_mention("orphan-record", "kubelet's only way");
    node.wait_mention("orphan-stage", "--allow unstage");
    assert_eq!(node.driver.calls_of(Method::Unpublish).len(), 2);
    assert!(!is_mounted(&target) && record_of(&target).exists() && is_mounted(&stage));
    assert_eq!(fs::read_to_string(stage.join("table")).unwrap(), "rows");
    let states =
        Vec::from_iter(node.trace(&["--kind", "repair"]).iter().map(|it| it["state"].clone()));
    assert_eq!(states, ["started", "failed", "started", "done"]);

    let in_use =
        |names| node.kube().patch_status("Node", node.name(), json!({"volumesInUse": names}));
    in_use(json!([node.unique_name(&data)]));
    node.guard("repair", &["--allow", "unstage"]);
    node.wait_mention("orphan-stage", "volumesInUse lists");
    node.kube().patch_status("Node", node.name(), json!({"volumesInUse": []}));
    node.wait_clean();
    assert_eq!(node.driver.calls_of(Method::Unstage).len(), 1);
}

#[test]
fn a_stage_that_is_bound_elsewhere_is_not_unstaged() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    mount::bind(&node.stage(&data), &node.path("backup"));
    node.delete_pod(&db);
    node.guard("repair", &["--allow", "unstage"]);
    node.wait_mention("orphan-stage", "also mounted at");
    mount::umount(&node.path("backup"));
    node.wait_clean();
}

#[test]
fn of_orphans_in_every_state_only_what_holds_no_file_goes() {
    let Some(mut node) = Node::with_manifests() else { return };
    let scratch = node.inline("scratch", "dir");
    let pods =
        node.lay_out(["lone", "stray", "buried", "busy"].map(|name| node.pod(name, &[&scratch])));
    let [lone, stray, buried, busy] = pods.each_ref().map(|pod| node.target(pod, &scratch));
    [&lone, &stray, &buried].into_iter().for_each(|target| mount::umount(target));
    let config = node.root.join("pods/configured/volumes/kubernetes.io~configmap/settings/file");
    let files = [stray.join("file"), buried.join("file"), busy.join("file"), config];
    files.iter().for_each(|file| write_file(file, "kept"));
    mount::tmpfs(&buried);
    let _held = fs::File::open(&files[2]).unwrap();
    let (empty, of_static) =
        (node.root.join("pods/empty"), node.root.join("pods").join("ab".repeat(16)));
    [&empty, &of_static]
        .into_iter()
        .for_each(|dir| fs::create_dir_all(dir.join("volumes/kubernetes.io~nfs/share")).unwrap());
    pods.iter().for_each(|pod| node.delete_pod(pod));

    node.guard("repair", &[]);
    until("the two that hold nothing go", || !node.pod_dir(&pods[0]).exists() && !empty.exists());
    node.wait_mention("stray-data", &stray);
    node.wait_mention("orphan-record", "pods/configured");
    node.wait_mention("stray-data", &buried);
    node.wait_mention("orphan-mount", format!("pid {}", std::process::id()));
    mount::umount(&buried);
    assert!(files.iter().all(|file| fs::read(file).unwrap() == b"kept"));
    assert!(of_static.join("volumes").exists() && node.rescued().is_empty());
    assert!(record_of(&stray).exists() && record_of(&busy).exists());
}

#[test]
fn thousands_of_orphans_are_one_summary_and_are_cleared_with_no_file_touched() {
    let orphans = std::env::var("MOUNTWARDEN_TEST_ORPHANS").map_or(2_000, |it| it.parse().unwrap());
    let Some(mut node) = Node::with_cluster() else { return };
    let scratch = node.inline("scratch", "dir");
    let pod = Pod::gone;
    (0..orphans).for_each(|number| node.write_pod_record(&pod(number), &scratch));
    let files = [0, orphans / 2].map(|number| node.target(&pod(number), &scratch).join("file"));
    files.iter().for_each(|file| write_file(file, "kept"));
    let refused = scratch.handle_in(&pod(1));
    node.driver.inject(
        Fault::error(Method::Unpublish, mountwarden_test_node::Code::Internal).volume(refused),
    );

    let checked =
        node.check(&["--kubeconfig", node.kubeconfig.as_ref().unwrap().to_str().unwrap()]);
    assert!(checked.stdout.contains(&format!("orphan-record ({orphans})")), "{checked:?}");
    assert!(checked.stdout.lines().count() < 40);

    node.guard("repair", &["--probe-interval", "0", "--log", "warn"]);
    let left = || fs::read_dir(node.root.join("pods")).unwrap().count();
    // Each is unpublished first, and removed a grace later. Counting is costly, so it is paced.
    let steps_taken = || {
        std::thread::sleep(std::time::Duration::from_secs(5));
        node.driver.calls_of(Method::Unpublish).len().min(orphans) + orphans - left()
    };
    let mut taken = 0;
    while left() > 3 {
        let before = taken;
        until("more orphans are unpublished or removed", || {
            taken = steps_taken();
            taken > before || left() <= 3
        });
    }
    assert!(files.iter().all(|file| fs::read(file).unwrap() == b"kept"));
    assert!(tree(&node.pod_dir(&pod(1))).iter().any(|path| path.ends_with("vol_data.json")));
    assert!(node.log().lines().count() < 100);
    let lists = node.kube().proxy().requests().iter().filter(|it| it.mentions("/pods?")).count();
    // Each orphan is verified twice. How many share one list depends on how busy the machine is.
    assert!(lists < orphans / 4, "{lists} lists of pods");
}
