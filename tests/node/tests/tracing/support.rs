//! What several of these tests do.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_node::{Node, Outcome, Pod, Volume, mountwarden};
use mountwarden_test_rig::tools;

/// A manager with one running pod.
pub(crate) fn running() -> Option<(Node, Pod, Volume)> {
    let mut node = Node::with_manifests()?;
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    node.set_running(&db, true);
    Some((node, db, data))
}

pub(crate) fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub(crate) fn read_file(file: &Path, flags: &[&str]) -> Outcome {
    Outcome::of(mountwarden().arg("trace").arg("--file").arg(file).args(flags))
}

/// Has Python's jsonschema hold each event so far against the published schema.
#[track_caller]
pub(crate) fn assert_valid(node: &Node) {
    let Some(validator) = tools::find("jsonschema") else { return };
    let mut command = Command::new(validator);
    for (index, line) in node.cli(&["trace", "-o", "json"]).stdout.lines().enumerate() {
        let file = node.path(format!("event-{index}.json"));
        fs::write(&file, line).unwrap();
        command.arg("--instance").arg(file);
    }
    let validated = Outcome::of(command.arg(in_repository("docs/trace.schema.json")));
    assert_eq!(validated.code, 0, "{validated:?}");
}
