//! The files that note calls in flight.

use mountwarden_disk::{parse_note, render_note};

#[test]
fn each_kind_of_note_is_read_and_written_as_the_first_release_did() {
    let dirs = [
        r#"{"Target":{"pod":"a","dir":"pv","mode":"Filesystem"}}"#,
        r#"{"Target":{"pod":"a","dir":"pv","mode":"Block"}}"#,
        r#"{"Stage":{"Hashed":["d.io","00"]}}"#,
        r#"{"Stage":{"Legacy":"pv"}}"#,
        r#"{"Stage":{"Block":"pv"}}"#,
        r#"{"Pod":"a"}"#,
    ];
    let notes = [
        r#"{"Pending":{"volume":{"driver":"d.io","handle":"h"},"lifecycle":"Persistent","selinux_label":null}}"#,
        r#"{"Late":{"volume":{"driver":"d.io","handle":"h"},"lifecycle":"Ephemeral","selinux_label":"s0"}}"#,
    ];
    for (dir, note) in dirs.into_iter().zip(notes.into_iter().cycle()) {
        let file = format!(r#"{{"version":1,"root":"/r","site":{dir},"note":{note}}}"#);
        let (root, dir, note) = parse_note(file.as_bytes()).expect(&file);
        assert_eq!(String::from_utf8(render_note(root, dir, note).unwrap()).unwrap(), file);
    }
}
