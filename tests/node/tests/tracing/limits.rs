//! Files that are made to exhaust their reader. Each is read under a cap on memory and CPU time.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use mountwarden_replay::bundle::{Bundle, History};
use mountwarden_test_node::{Node, Outcome};
use mountwarden_test_rig::binary;

use crate::support::text;

fn capped(args: &[&str]) -> Outcome {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -d 196608; ulimit -t 20; exec "$0" "$@""#]);
    Outcome::of(command.arg(binary("mountwarden")).args(args))
}

#[test]
fn a_small_bundle_with_two_million_findings_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let status = format!(r#"{{"findings":[{}{{}}]}}"#, "{},".repeat(2_000_000)).into();
    Bundle { status, ..Bundle::default() }.write(History::default(), &file).unwrap();
    let Outcome { code, stderr, .. } = capped(&["replay", text(file.path())]);
    assert!(code == 2 && stderr.contains("status.json") && stderr.contains("limit"), "{stderr}");
}

#[test]
fn a_line_of_15_mb_is_exported_or_refused_by_what_it_holds() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let export = |field: String| {
        let line = format!(r#"{{"seq":1,"time":"2026-01-01T00:00:00Z","kind":"mount",{field}}}"#);
        fs::write(&file, line + "\n").unwrap();
        capped(&["trace", "--file", text(file.path()), "-o", "perfetto"])
    };
    let Outcome { code, stderr, .. } =
        export(format!(r#""flags":[{}""]"#, r#""","#.repeat(5_000_000)));
    assert!(code == 2 && stderr.contains("line 1 has more than 100000 values"), "{stderr}");
    let Outcome { code, stdout, stderr } =
        export(format!(r#""fstype":"{}""#, ",".repeat(15_000_000)));
    assert!(code == 0 && stdout.len() > 15_000_000, "{stderr}");
}

fn peak_mib(pid: u32) -> u64 {
    let status =
        fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[test]
fn a_recorder_file_of_400_mib_with_no_newline_is_never_held_whole() {
    let Some(mut node) = Node::with_manifests() else { return };
    let dir = node.state_dir().join("trace");
    fs::create_dir_all(&dir).unwrap();
    File::create(dir.join(format!("{:020}.jsonl", 1))).unwrap().set_len(400 << 20).unwrap();
    node.guard("observe", &[]);
    node.wait_event_of(&["--kind", "agent"]);
    assert!(peak_mib(node.agent().pid()) < 192);
}
