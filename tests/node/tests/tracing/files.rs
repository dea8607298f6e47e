//! Saved traces, as they come.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use mountwarden_test_rig::binary;

use crate::support::{in_repository, read_file};

/// What the first release wrote.
fn sample() -> String {
    fs::read_to_string(in_repository("tests/node/samples/trace-v1.jsonl")).unwrap()
}

#[test]
fn a_trace_opens_whole_up_to_any_cut_and_however_it_was_saved() {
    let (dir, whole) = (tempfile::tempdir().unwrap(), sample());
    let (file, lines) = (dir.path().join("trace"), whole.lines().count());
    let read = |content: &[u8]| {
        fs::write(&file, content).unwrap();
        read_file(&file, &["-o", "json"])
    };
    assert_eq!(read(whole.as_bytes()).stdout, whole);
    assert_eq!(read(format!("\u{feff}{}\n", whole.replace('\n', "\r\n")).as_bytes()).stdout, whole);
    for cut in (1..whole.len()).step_by(whole.len() / 40) {
        let complete = whole[..=cut].matches('\n').count();
        assert_eq!(read(&whole.as_bytes()[..cut]).json_lines().len(), complete, "{cut}");
    }
    let damaged = read(whole.replacen('\n', "\n\0\0\0\n", 1).as_bytes()).json_lines();
    assert_eq!((damaged.len(), &damaged[1]["kind"]), (lines + 1, &"gap".into()));
}

#[test]
fn a_banner_or_a_cut_first_line_is_a_gap() {
    let dir = tempfile::tempdir().unwrap();
    let (file, whole) = (dir.path().join("saved"), sample());
    let banner = format!("Defaulted container \"agent\"\nwarning\n{whole}");
    for (content, lost) in [(&*banner, 0), (&whole[20..], 1)] {
        fs::write(&file, content).unwrap();
        let events = read_file(&file, &["-o", "json"]).json_lines();
        assert_eq!(
            (events.len(), &events[0]["kind"]),
            (whole.lines().count() + 1 - lost, &"gap".into())
        );
    }
}

#[test]
fn a_newer_format_and_another_kind_of_file_get_a_clear_message() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("saved");
    let newer = sample().replace(r#""version":1"#, r#""version":2"#);
    for (content, message) in [(&*newer, "format version 2"), ("TIME  KIND\n", "not a trace")] {
        fs::write(&file, content).unwrap();
        let read = read_file(&file, &[]);
        assert!(
            read.code == 2 && read.stderr.contains(message) && read.stderr.contains("saved"),
            "{read:?}"
        );
    }
}

#[test]
fn a_long_trace_is_filtered_in_memory_that_is_far_smaller() {
    let mebibytes: usize =
        std::env::var("MOUNTWARDEN_TEST_TRACE_MIB").map_or(64, |it| it.parse().unwrap());
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -d 16384; exec "$0" trace --file - -o json --kind agent"#]);
    let mut reader = command
        .arg(binary("mountwarden"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, sample) = (reader.stdin.take().unwrap(), sample());
    let (first, rest) = sample.split_once('\n').unwrap();
    (0..(mebibytes << 20) / rest.len()).for_each(|_| input.write_all(rest.as_bytes()).unwrap());
    writeln!(input, "{first}").unwrap();
    drop(input);
    let output = reader.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), String::from_utf8(output.stdout).unwrap().trim()),
        (Some(0), first)
    );
}
