//! What a person sees in a terminal, and the names that kubectl has taught them.

use mountwarden_test_node::{Node, Outcome, mount, mountwarden};

#[test]
fn each_command_fits_eighty_columns_leads_with_the_fault_and_takes_kubectls_names() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let target = node.lay_out_db(&data);
    let target = node.target(&target, &data);
    node.guard("observe", &[]);
    let run = |args: &str| {
        let mut command = mountwarden();
        command.args(args.split(' ')).env("MOUNTWARDEN_SOCKET", node.socket()).env("COLUMNS", "80");
        Outcome::of(command.env("MOUNTWARDEN_ROOT_DIR", &node.root)).stdout
    };
    for pod in ["pod/db", "db -n default", "pod/db -n default", "default/db"] {
        assert_eq!(run(&format!("wait {pod} --for ready")), "default/db is ready\n");
    }
    mount::umount(&target);
    node.wait_finding("missing-mount");
    let check = format!("check --node-name node --manifests {}", node.manifests().display());
    for args in [
        "status",
        &check,
        "explain pod/db",
        "explain pvc/data -n default",
        "trace --pod pod/db",
        "mounts",
        "doctor",
    ] {
        let shown = run(args);
        println!("$ mountwarden {args}\n{shown}");
        assert!(shown.lines().all(|line| line.chars().count() <= 80), "{args}");
        assert!(shown.contains("missing-mount") || ["mounts", "doctor"].contains(&args), "{args}");
    }
    let whole = target.to_str().unwrap();
    assert!(run("status").starts_with("critical: missing-mount") && !run("status").contains(whole));
    assert!(run("status -o wide").contains(whole));
    assert!(run("status -n other").contains("1 findings outside this namespace"));
    assert_eq!(run("trace -n other --kind finding"), "");
}
