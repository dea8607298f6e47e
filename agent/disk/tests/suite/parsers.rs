//! Properties of the record, note and path parsers.

use mountwarden_core::*;
use mountwarden_disk::{Layout, parse_note, parse_record, render_record};
use proptest::prelude::*;

use crate::node::*;

const NOTE: &str = r#"{"version":1,"root":"/r","site":{"Target":{"pod":"a","dir":"pv","mode":"Filesystem"}},"note":{"Late":{"volume":{"driver":"d.io","handle":"h"},"lifecycle":"Persistent","selinux_label":null}}}"#;

#[test]
fn notes_of_version_one_are_read_and_later_ones_are_not() {
    assert_eq!(
        parse_note(NOTE.as_bytes()),
        Some(("/r".into(), volume_dir("a"), Note::Late(record())))
    );
    assert_eq!(parse_note(NOTE.replace(":1,", ":2,").as_bytes()), None);
}

proptest! {
    #[test]
    fn a_record_reads_back_whole_or_not_at_all(handle in ".{1,60}", cut: prop::sample::Index) {
        let mut record = record();
        record.volume.handle = VolumeHandle::new(&handle).unwrap();
        let bytes = render_record(&volume_dir("a"), &record, "n");
        prop_assert_eq!(parse_record(&volume_dir("a"), &bytes), Ok((record, Some("n".into()))));
        prop_assert!(parse_record(&volume_dir("a"), &bytes[..cut.index(bytes.len() - 1)]).is_err());
        prop_assert!(parse_note(&NOTE.as_bytes()[..cut.index(NOTE.len())]).is_none());
    }

    #[test]
    fn noise_is_neither_record_nor_note(bytes: Vec<u8>) {
        prop_assert!(parse_record(&stage(), &bytes).is_err() && parse_note(&bytes).is_none());
    }

    #[test]
    fn every_path_leads_back_to_its_directory(pod in "[a-z é~-]{1,9}", dir in "[a-z][a-z .]{0,9}") {
        let (layout, name) = (Layout::new("/r", "/r"), DirName::new(&dir).unwrap());
        let targets = [VolumeMode::Filesystem, VolumeMode::Block].map(|mode| target(&pod, &dir, mode).into());
        let stages = [stage(), Stage::Legacy(name.clone()).into(), Stage::Block(name).into()];
        for volume_dir in targets.into_iter().chain(stages) {
            let path = layout.path(&volume_dir);
            let is_global = path.ends_with("globalmount");
            prop_assert_eq!(layout.bare_stage(&path).map(VolumeDir::from), is_global.then(|| volume_dir.clone()));
            prop_assert_eq!(layout.locate(format!("{}//deleted", path.display()).as_ref()), None);
            prop_assert_eq!(layout.locate(&path.join("x")), Some((volume_dir.clone(), Position::Below)));
            prop_assert_eq!(layout.locate(&path), Some((volume_dir, Position::At)));
        }
    }
}
