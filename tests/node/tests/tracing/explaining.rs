//! `explain`.

use std::fs;

use mountwarden_test_node::{Code, Fault, Method, Node, is_mounted, json, until};

use crate::support::{running, text};

#[test]
fn a_stray_unmount_is_explained_with_its_process_container_and_time_also_after_a_restart() {
    for mode in ["observe", "manage"] {
        let Some((mut node, db, data)) = running() else { return };
        let (tools, target) = (node.run_pod("tools", &[]), node.target(&db, &data));
        let go = node.path("go");
        let script = format!(
            "(until test -e {}; do sleep 0.05; done; umount {}) & true",
            go.display(),
            target.display()
        );
        let container = node.container(&tools, "unchanged", &script);
        node.start(&["--mode", mode]);
        fs::write(go, "").unwrap();
        let unmount = node.wait_event_of(&["--kind", "umount", "--process", &container.id[..12]]);
        until("a manager has mended it", || mode == "observe" || is_mounted(&target));
        let time = &unmount["time"].as_str().unwrap()[..19];

        for restart in [false, true] {
            if restart {
                node.start(&["--mode", mode]);
            }
            for subject in ["default/db", "default/data", &data.handle, &data.dir, text(&target)] {
                let explained = node.cli(&["explain", subject, "-o", "json"]).json();
                let (cause, summary) =
                    (&explained["cause"], explained["summary"].as_str().unwrap());
                assert_eq!(cause["process"]["container"], container.id, "{explained:#}");
                assert!(cause["time"].as_str().unwrap().starts_with(time));
                let parts = ["umount", "container main", "pod default/tools", &time[..14]];
                assert!(parts.iter().all(|part| summary.contains(part)), "{summary}");
            }
        }
    }
}

#[test]
fn a_healthy_volume_shows_the_three_stores_and_the_chain_to_its_container() {
    let Some((node, db, data)) = running() else { return };
    let _container = node.container_with(&db, &data);
    let explained = node.cli(&["explain", "db", "-o", "json"]).json();
    assert_eq!(explained["summary"], "pod default/db is mounted, and nothing is wrong now");
    let volume = &explained["volumes"][0];
    let roles =
        Vec::from_iter(volume["chain"].as_array().unwrap().iter().map(|link| link["role"].clone()));
    assert_eq!(roles, ["device", "stage", "bind", "container"]);
    assert_eq!(volume["chain"][3]["state"], "has what the host has");
    let target = &volume["places"][1];
    assert_eq!(
        [&target["desired"], &target["recorded"], &target["mounted"]],
        ["yes", "yes, set up", "mounted"]
    );
    assert!(node.cli(&["explain", "db"]).stdout.contains("DESIRED"));

    let unknown = node.cli(&["explain", "default/nobody"]);
    assert!(unknown.code == 2 && unknown.stderr.contains("default/nobody"), "{unknown:?}");
}

#[test]
fn a_pod_that_waits_is_told_for_what_and_one_that_is_gone_has_its_history() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&["--mount-events", "mountinfo"]);
    node.driver.inject(Fault::error(Method::Stage, Code::Internal));
    let db = node.run_pod("db", &[&node.claim("data")]);
    node.wait_reason(&db, "Internal");
    let explain = || node.cli(&["explain", "default/db", "-o", "json"]).json();
    let summary = explain()["summary"].to_string();
    assert!(
        summary.contains("waits for volume data") && summary.contains("NodeStageVolume"),
        "{summary}"
    );
    node.delete_pod(&db);
    node.wait_clean();
    assert!(explain()["history"].to_string().contains("the pod is gone"));
}

#[test]
fn an_unmount_that_gets_ebusy_has_its_holder_named() {
    let Some((node, db, data)) = running() else { return };
    let _held = fs::File::create(node.target(&db, &data).join("table")).unwrap();
    node.delete_pod(&db);
    node.wait_event_of(&["--kind", "umount", "--failed", "--pod", "db"]);
    let explained = node.cli(&["explain", "default/db", "-o", "json"]).json();
    let holder = &explained["holders"][0];
    assert_eq!(
        (&holder["process"]["pid"], &holder["direct"]),
        (&json!(std::process::id()), &json!(true))
    );
    let summary = explained["summary"].to_string();
    assert!(summary.contains("EBUSY") && summary.contains("table open"), "{summary}");
}
