//! What is shipped beside the binary, and `doctor` against a cluster.

use std::{fs, process::Command};

use mountwarden_test_node::{ApiFault, Node, Outcome, Rule, environment, mountwarden};

#[test]
fn each_command_has_a_page_a_completion_and_a_line_in_the_docs() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(Outcome::of(mountwarden().arg("man").arg(dir.path())).code, 0);
    let script = Outcome::of(mountwarden().args(["completions", "bash"])).stdout;
    let ask = "COMP_WORDS=(mountwarden ''); COMP_CWORD=1; _mountwarden mountwarden '' mountwarden; echo ${COMPREPLY[*]}";
    fs::write(dir.path().join("script"), format!("{script}\n{ask}")).unwrap();
    let offered = Outcome::of(Command::new("bash").arg(dir.path().join("script"))).stdout;

    let docs = include_str!("../../../../docs/cli.md");
    let commands = Vec::from_iter(
        offered.split_whitespace().filter(|it| !it.starts_with('-') && *it != "help"),
    );
    assert_eq!(commands.len(), 16, "{offered}");
    for command in commands {
        let page = fs::read_to_string(dir.path().join(format!("mountwarden-{command}.1"))).unwrap();
        assert!(
            page.contains(".SH SYNOPSIS") && docs.contains(&format!("`{command}")),
            "{command}"
        );
    }
}

#[test]
fn doctor_names_the_request_that_the_api_server_refuses() {
    let Some(node) = Node::with_cluster() else { return };
    node.run_pod("db", &[&node.claim("data")]);
    let pods = |flags: &[&str]| {
        let (agent, mut doctor) = (node.run_command(&[]), mountwarden());
        doctor.envs(environment(&agent));
        let printed =
            Outcome::of(doctor.args(["doctor", "--mount-events", "mountinfo"]).args(flags)).stdout;
        printed.lines().find(|line| line[9..].starts_with("pods")).unwrap().to_owned()
    };
    assert!(pods(&[]).starts_with("ok") && pods(&[]).contains("has 1 pods"));
    node.kube().proxy().add(Rule::new(ApiFault::Status(403)).path("persistentvolumeclaims"));
    let refused = pods(&[]);
    assert!(
        refused.starts_with("FAILED")
            && refused.contains("PersistentVolumeClaim")
            && refused.contains("403"),
        "{refused}"
    );
    assert_eq!(node.kube().proxy().requests().iter().find(|request| request.method != "GET"), None);
}
