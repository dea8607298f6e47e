//! `kubectl mountwarden`, with the real kubectl and API server.
//!
//! There is no kubelet here, so a script stands in for `kubectl exec`. `cargo xtask e2e` has the
//! real one.

use std::{fs, os::unix::fs::symlink, process::Command};

use mountwarden_test_cluster::Identity;
use mountwarden_test_node::{Node, Outcome, json, mount};
use mountwarden_test_rig::{binary, tools};

use crate::support::text;

#[test]
fn the_plugin_finds_each_nodes_agent_and_follows_a_claim_to_the_node_that_holds_it() {
    let (Some(mut node), Some(kubectl)) = (Node::with_cluster(), tools::find("kubectl")) else {
        return;
    };
    let data = node.claim("data");
    let old = node.lay_out_db(&data);
    mount::umount(&node.target(&old, &data));
    node.guard("observe", &[]);
    node.wait_finding("missing-mount");
    node.kube().attachment(&data.dir, json!({"attached": true}));
    let mut new = node.pod("new", &[&data]);
    new["spec"]["nodeName"] = "elsewhere".into();
    node.create_pod(new);
    for (name, on) in [("here", node.name()), ("there", "elsewhere")] {
        let mut agent = node.pod(name, &[]);
        (agent["metadata"]["labels"], agent["spec"]["nodeName"]) =
            (json!({"app.kubernetes.io/name": "mountwarden"}), on.into());
        node.create_pod(agent);
    }

    let (bin, program) = (node.path("bin"), binary("mountwarden"));
    fs::create_dir(&bin).unwrap();
    symlink(&program, bin.join("kubectl-mountwarden")).unwrap();
    let script = format!(
        "#!/bin/sh\ncase $1 in --kubeconfig=*) export KUBECONFIG=${{1#*=}}; shift;; esac\ntest $1 = exec || exec {} \"$@\"\ntest $4 = here || {{ echo unreachable >&2; exit 1; }}\nshift 8; exec {} \"$@\" --socket {}\n",
        kubectl.display(),
        program.display(),
        node.socket().display(),
    );
    fs::write(node.path("script"), script).unwrap();
    assert!(
        Command::new("install")
            .args([node.path("script"), bin.join("kubectl")])
            .status()
            .unwrap()
            .success()
    );
    let plugin = |args: &[&str]| {
        let mut command = Command::new(&kubectl);
        command.env_clear().env("PATH", &bin).env("HOME", node.path(""));
        command.envs(args.contains(&"finding").then_some(("COLUMNS", "60")));
        Outcome::of(
            command
                .env("KUBECONFIG", node.kube().cluster().admin_kubeconfig())
                .arg("mountwarden")
                .args(args),
        )
    };

    let all = plugin(&["status"]);
    let listed = all.stdout.contains(&format!("node {}: volume", node.name()));
    assert!(
        all.code == 2 && listed && all.stdout.contains("node elsewhere gave no answer"),
        "{all:?}"
    );
    let (bare, labels) = (node.kube().unique("bare"), json!({"pool": node.name()}));
    for name in [&bare, node.name()] {
        node.apply(json!({"kind": "Node", "metadata": {"name": name, "labels": labels}}));
    }
    let pool = plugin(&["status", "-l", &format!("pool={}", node.name()), "-n", "other"]).stdout;
    assert!(
        pool.starts_with(&format!("1 of 2 nodes answered.\nnode {bare} has no agent\n")),
        "{pool}"
    );
    assert!(pool.ends_with("The rest is unknown.\n"), "{pool}");
    assert_eq!(plugin(&["status", "--node", node.name(), "-o", "json"]).json()["mode"], "observe");
    assert!(plugin(&["explain", &old.path()]).stdout.contains("is not mounted"));
    assert!(plugin(&["explain", "-n", node.namespace(), "data"]).stdout.contains("target of db"));

    let waiting = plugin(&["explain", &format!("{}/new", node.namespace())]);
    assert!(
        waiting.stderr.contains(&format!("still attached to node {}", node.name())),
        "{waiting:?}"
    );
    assert!(waiting.stdout.contains("target of db"), "{waiting:?}");

    let reads = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]}]);
    let owner = Identity::Token(node.kube().service_account("owner", reads));
    let owner = node.kube().direct_kubeconfig(&owner);
    let alone = plugin(&["explain", &old.path(), "-o", "text", "--kubeconfig", text(&owner)]);
    assert!(alone.stderr.contains("only the pod's own node is asked"), "{alone:?}");
    assert!(alone.stdout.contains("is not mounted"), "{alone:?}");

    let narrow = plugin(&["trace", "--pod", &old.path(), "--kind", "finding"]).stdout;
    assert!(narrow.contains("missing-mount"), "{narrow}");
    assert!(narrow.lines().all(|line| line.chars().count() <= 60), "{narrow}");
    let json = plugin(&["trace", "--pod", &old.path(), "--kind", "finding", "-ojson"]);
    assert_eq!(json.json_lines()[0]["kind"], "finding");
    assert!(
        plugin(&["trace", "--pod", &old.path(), "--kind", "finding", "--help"])
            .stdout
            .contains("--since")
    );
    let bundle = node.path("bundle");
    assert!(plugin(&["bundle", text(&bundle)]).stderr.contains("--node"));
    assert_eq!(plugin(&["bundle", "--node", node.name(), text(&bundle)]).code, 0);
    assert!(plugin(&["replay", text(&bundle)]).stdout.contains("same decisions"));

    let (tenant, mut lookalike) = (node.kube().cluster().sandbox(), node.pod("lookalike", &[]));
    lookalike["metadata"] =
        json!({"name": "it", "labels": {"app.kubernetes.io/name": "mountwarden"}});
    lookalike["spec"]["nodeName"] = node.name().into();
    tenant.create(lookalike);
    assert!(plugin(&["status"]).stdout.contains("name the agents' with --agent-namespace"));
    assert_eq!(plugin(&["explain", &old.path()]).code, 2);
    let chosen =
        plugin(&["explain", &old.path(), "-o", "text", "--agent-namespace", node.namespace()]);
    assert!(chosen.stdout.contains("is not mounted"), "{chosen:?}");
}
