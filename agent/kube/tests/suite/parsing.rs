//! Files as people save them, and files that must be refused.

use mountwarden_kube::check_manifest;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::harness::APP;

const APP_JSON: &str = include_str!("../samples/app.json");

fn error(text: impl AsRef<[u8]>) -> String {
    check_manifest(text.as_ref()).unwrap_err()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = check_manifest(APP.as_bytes()).unwrap();
    assert_eq!(clean.lines().count(), 4);
    let list: Value = serde_json::from_str(APP_JSON).unwrap();
    let stream =
        String::from_iter(list["items"].as_array().unwrap().iter().map(|o| format!("{o:#}\n")));
    let crlf = APP.replace('\n', "\r\n");
    let merge = "metadata:\n  <<: &names {name: db, namespace: other}\n  namespace: default\n";
    let forms = [
        ("CRLF", crlf.clone().into_bytes()),
        ("BOM", format!("\u{feff}{APP}").into()),
        ("files with BOMs, joined", APP.replace("---\n", "---\n\u{feff}").into()),
        ("UTF-16LE", utf16(&crlf, u16::to_le_bytes)),
        ("UTF-16BE", utf16(APP, u16::to_be_bytes)),
        ("no final newline", APP.trim_end().into()),
        ("empty documents", format!("---\n---\n# nothing\n---\n{APP}---\n...\n").into()),
        ("comments", APP.replace('\n', "  # why\n").into()),
        ("merge keys", APP.replace("metadata:\n  name: db\n", merge).into()),
        ("other kinds", format!("{APP}---\napiVersion: batch/v1\nkind: Job\nx: 1\n").into()),
        ("twice over", format!("{APP}---\n{APP}").into()),
        ("JSON", APP_JSON.into()),
        ("JSON with tabs", APP_JSON.replace("  ", "\t").into()),
        ("JSON on one line", list.to_string().into()),
        ("JSON objects back to back", stream.into()),
        ("JSON escapes", APP_JSON.replace("postgres\"", r#"\ud83d\ude00\/\u003c""#).into()),
    ];
    for (form, content) in forms {
        assert_eq!(check_manifest(&content).as_ref(), Ok(&clean), "{form}");
    }
}

#[test]
fn a_slip_that_would_drop_a_volume_is_an_error_with_its_line_and_field() {
    let cases = [
        (
            "volumeMounts:",
            "volumeMount:",
            "line 10: spec.containers[0].volumeMount: unknown field; did you mean volumeMounts?",
        ),
        (
            "claimName:",
            "claimname:",
            "line 16: spec.volumes[0].persistentVolumeClaim.claimname: unknown field; did you mean claimName?",
        ),
        ("  volumes:", "volumes:", "line 13: volumes: unknown field in Pod"),
        (
            "        - name: data",
            "        - name: dat",
            "line 11: spec.containers[0].volumeMounts[0].name: spec.volumes has no \"dat\"",
        ),
        (
            "        claimName: db-data\n",
            "",
            "line 15: spec.volumes[0].persistentVolumeClaim: it is empty",
        ),
        ("kind: Pod", "kind: pod", "line 3: kind: unknown kind; did you mean Pod?"),
        ("kind: Pod", "kind: Pdo", "line 3: kind: unknown kind; did you mean Pod?"),
        ("kind: Pod", "kind: Container", "line 3: kind: unknown kind \"Container\""),
        ("kind: Secret", "kind: ' Secret '", "line 40: kind: unknown kind"),
        ("name: db\n", "name: db\u{a0}\n", "line 5: metadata.name: "),
        ("kind: Pod", "Kind: Pod", "line 2: kind: it is missing"),
        ("apiVersion: v1", "apiVersion: apps/v1", "line 2: apiVersion: expected v1"),
        ("---\n", "", "line 17: apiVersion: the key appears twice"),
        ("name: db\n", "name: ../db\n", "line 5: metadata.name: \"../db\" is not a valid name"),
        (
            "name: db\n",
            "name: db\n  uid: ..\n",
            "line 6: metadata.uid: \"..\" is not a valid pod UID",
        ),
        ("1Gi", "1GB", "line 31: spec.capacity.storage: expected a size"),
        ("[ReadWriteOnce]", "[RWO]", "line 32: spec.accessModes: expected one of"),
        ("[ReadWriteOnce]", "ReadWriteOnce", "line 32: spec.accessModes: expected a list"),
        ("image: postgres", "image: \"postgres", "spec.containers[0].image: "),
    ];
    for (right, wrong, expected) in cases {
        let message = error(APP.replacen(right, wrong, 1));
        assert!(message.contains(expected), "{wrong:?} gave: {message}");
    }
}

#[test]
fn text_that_looks_like_a_number_or_a_boolean_is_kept_as_it_was_written() {
    let volume = |handle: &str| {
        let head = "# é\nkind: PersistentVolume\nmetadata: {name: v, labels: {n: &n 0x1F}}\n";
        check_manifest(
            format!("{head}spec:\n  csi:\n    driver: d\n    volumeHandle: {handle}\n").as_bytes(),
        )
    };
    let plain = [
        "0123",
        "089",
        "1.10",
        "1e3",
        "1e999",
        "1_000",
        "+7",
        "No",
        ".inf",
        "123456789012345678901234",
    ];
    let marked =
        [("*n", "0x1F"), ("&a 010 # why", "010"), ("!!str 010", "010"), ("!!int 010", "010")];
    for (written, read) in plain.map(|text| (text, text)).into_iter().chain(marked) {
        assert_eq!(volume(written), Ok(volume(&format!("'{read}'")).unwrap()), "{written}");
    }
}

#[test]
fn an_error_in_a_later_json_object_or_in_the_encoding_has_its_line_in_the_file() {
    let secret = "{\"kind\": \"Secret\",\n\"metadata\": {\"name\": \"s\"}}\n";
    let unknown = format!("{secret}{}", secret.replace("name", "nme"));
    assert!(error(unknown).starts_with("line 4: metadata.nme: unknown field"));
    let twice = format!("{secret}{}", secret.replace("metadata", "kind"));
    assert!(error(twice).starts_with("line 4: kind: the key appears twice"));
    assert_eq!(error(b"kind: Pod\n# caf\xe9\n"), "line 2: it is not UTF-8");
}

#[test]
fn a_status_from_a_newer_cluster_is_taken() {
    let newer = APP.replacen("---", "status:\n  phase: Running\n  novelty: {a: 1}\n---", 1);
    assert_eq!(check_manifest(newer.as_bytes()), check_manifest(APP.as_bytes()));
}

#[test]
fn no_error_quotes_a_secret() {
    let bodies = [
        "data:\n  password: hunter2!",
        "data: hunter2",
        "data: [hunter2]",
        "data: {password:hunter2: [x]}",
        "stringData:\n  password: [hunter2]",
        "stringData:\n  password: *hunter2",
        "stringData:\n  password: !hunter2",
        "stringData:\n  password: !hunter2!x",
        "stringData:\n  password: @hunter2",
        "stringData:\n  password: \"hunter2",
        "stringData:\n  password: \"\\hunter2\"",
        "stringData:\n  password: a: hunter2",
        "stringData:\n  password: x\n  password: hunter2",
        "stringData:\npassword: hunter2",
        "immutable: hunter2",
    ];
    for body in bodies {
        let message =
            error(format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: s}}\n{body}\n"));
        assert!(message.starts_with("line "), "{body:?} gave: {message}");
        assert!(!message.contains("unter") && !message.contains('@'), "{body:?} gave: {message}");
    }
}

#[test]
fn input_past_a_limit_is_refused_by_that_limit() {
    let laughs = (1..40).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)
    });
    let tower = (1..100)
        .fold("a0: &a0 x\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{}]\n", n - 1));
    let pod = |spec: String| format!("kind: Pod\nmetadata: {{name: p}}\nspec: {spec}");
    let cases = [
        (laughs, "aliases expand past"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(9)), "aliases expand past"),
        (tower, "more than 64 levels"),
        ("a: &a [*a]".to_owned(), "inside its own anchor"),
        ("[".repeat(1 << 20), "more than 64 levels"),
        ("{\"a\":".repeat(1 << 20), "more than 64 levels"),
        ("- ".repeat(1 << 20), "more than 64 levels"),
        ("- 1\n".repeat(500_001), "over 500000 values"),
        (pod(format!("{{containers: [{}]}}", "{},".repeat(4097))), "at most 4096 items"),
        ("#".repeat((8 << 20) + 1), "larger than 8 MiB"),
        (format!("{APP}\0\0\0"), "NUL"),
        ("# only this\n---\n".to_owned(), "it is empty"),
    ];
    for (text, expected) in cases {
        let message = error(&text);
        assert!(message.contains(expected) && message.len() < 600, "{expected}: {message}");
    }
}

proptest! {
    #[test]
    fn no_damage_panics_or_shows_the_secret(
        edits in prop::collection::vec((0..APP.len(), 0..4usize, "[-\\[\\]{}:,&*!|>'\"%@#?<\n\t é]{0,3}"), 1..4),
    ) {
        let mut content = APP.as_bytes().to_vec();
        for (at, cut, insert) in edits {
            let at = at.min(content.len());
            content.splice(at..content.len().min(at + cut), insert.bytes());
        }
        let (Ok(shown) | Err(shown)) = check_manifest(&content);
        prop_assert!(!shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn any_bytes_get_an_answer_of_one_line(content in prop::collection::vec(any::<u8>(), 0..200)) {
        prop_assert!(!error(content).contains(char::is_control));
    }

    #[test]
    fn any_json_string_keeps_its_value(handle in "(?s).{1,40}") {
        let csi = json!({"driver": "d", "volumeHandle": handle});
        let volume = json!({"kind": "PersistentVolume", "metadata": {"name": "v"}, "spec": {"csi": csi}});
        let shown = check_manifest(volume.to_string().as_bytes());
        let expected = format!("volume_handle: {handle:?}");
        prop_assert!(shown.as_ref().is_ok_and(|shown| shown.contains(&expected)), "{shown:?}");
    }
}
