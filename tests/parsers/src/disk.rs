//! The parsers of what lies on the node's disk.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path},
};

use mountwarden_core::{DirName, PodUid, Position, Stage, VolumeDir, VolumeMode};
use mountwarden_disk::{
    Layout, parse_marker, parse_note, parse_record, render_note, render_record,
};
use serde_json::{Value, json};

use crate::{BYTE_ORDER_MARK, Target, from_windows, texts};

/// A record names the volume that its JSON does, survives a rewrite, and is never read when torn.
pub(crate) const RECORD: Target = Target {
    name: "record",
    check: |input| {
        let volume_dir = VolumeDir::Target(mountwarden_core::Target {
            pod: PodUid::new("pod").expect("it is a UID"),
            dir: DirName::new("volume").expect("it is a name"),
            mode: VolumeMode::Filesystem,
        });
        let Ok((record, node)) = parse_record(&volume_dir, input) else { return false };
        let file = input.strip_prefix(BYTE_ORDER_MARK).unwrap_or(input).trim_ascii();
        if let Ok(json) = serde_json::from_slice::<Value>(file) {
            assert_eq!(json["driverName"], record.volume.driver.as_str());
            assert_eq!(json["volumeHandle"], record.volume.handle.as_str());
        }
        assert_eq!(parse_record(&volume_dir, &from_windows(file)), Ok((record.clone(), node)));
        assert!(parse_record(&volume_dir, &file[..file.len() - 1]).is_err());
        let rewritten = render_record(&volume_dir, &record, "node");
        assert_eq!(
            parse_record(&volume_dir, &rewritten),
            Ok((record.clone(), Some("node".into())))
        );
        let elsewhere = Stage::Hashed(record.volume.driver, DirName::new("0").expect("a name"));
        assert!(parse_record(&elsewhere.into(), input).is_err(), "it hashes to no other stage");
        true
    },
    samples: || {
        texts(&[
            r#"{"driverName":"d.io","volumeHandle":"h"}"#,
            r#"{"attachmentID":"csi-0","driverName":"d.io","nodeName":"n","specVolID":"pv",
                "seLinuxMountContext":"a:b","volumeHandle":"\u00e9","volumeLifecycleMode":"Ephemeral"}"#,
        ])
    },
};

/// A note survives a rewrite, is never read when torn, and leads nowhere outside the root.
pub(crate) const NOTE: Target = Target {
    name: "note",
    check: |input| {
        let Some((root, volume_dir, note)) = parse_note(input) else { return false };
        assert_stays_inside(&Layout::new("/r", "/r").path(&volume_dir));
        assert_eq!(parse_note(&input[..input.trim_ascii_end().len() - 1]), None);
        let file = render_note(root.clone(), volume_dir.clone(), note.clone()).expect("it is JSON");
        let mut json: Value = serde_json::from_slice(&file).expect("it is JSON");
        json["version"] = 2.into();
        let (current, later) = (parse_note(&file), parse_note(json.to_string().as_bytes()));
        assert_eq!((current, later), (Some((root, volume_dir, note)), None));
        true
    },
    samples: || {
        let record =
            json!({"volume": {"driver": "d.io", "handle": "h"}, "lifecycle": "Persistent"});
        let target = json!({"Target": {"pod": "a", "dir": "pv", "mode": "Block"}});
        let stage = json!({"Stage": {"Hashed": ["d.io", "00"]}});
        let note = |(volume_dir, note)| json!({"version": 1, "root": "/r", "site": volume_dir, "note": note});
        let notes = [(target, json!({"Late": record})), (stage, json!({"Pending": record}))];
        notes.map(|parts| note(parts).to_string().into()).into()
    },
};

/// A marker's version is the one in its JSON, however the file was saved.
pub(crate) const MARKER: Target = Target {
    name: "marker",
    check: |input| {
        let Some(version) = parse_marker(input) else { return false };
        let file = input.strip_prefix(BYTE_ORDER_MARK).unwrap_or(input).trim_ascii();
        if let Ok(json @ Value::Object(_)) = serde_json::from_slice(file) {
            assert_eq!(json["version"], version);
        }
        assert_eq!(parse_marker(&from_windows(file)), Some(version));
        assert_eq!(parse_marker(&file[..file.len() - 1]), None);
        true
    },
    samples: || texts(&["{\"version\":1}\n", "{\n \"version\": 2,\n \"more\": [true]\n}"]),
};

/// A mount point is given to the one directory whose path it is, or lies under.
pub(crate) const LAYOUT: Target = Target {
    name: "layout",
    check: |input| {
        let (layout, path) = (Layout::new("/r", "/r"), Path::new(OsStr::from_bytes(input)));
        if let Some(stage) = layout.bare_stage(path) {
            let own = layout.path(&stage.into());
            let end = own.strip_prefix("/r/plugins").expect("stages lie in plugins");
            let live = input.strip_suffix(b"//deleted").unwrap_or(input);
            assert!(Path::new(OsStr::from_bytes(live)).ancestors().any(|dir| dir.ends_with(end)));
        }
        let Some((volume_dir, position)) = layout.locate(path) else { return false };
        let own = layout.path(&volume_dir);
        assert_stays_inside(path);
        assert_stays_inside(&own);
        assert_eq!(path == own, position == Position::At);
        assert_eq!(path.starts_with(&own), matches!(position, Position::At | Position::Below));
        assert_eq!(layout.locate(&own), Some((volume_dir, Position::At)));
        true
    },
    samples: || {
        let csi = "/r/plugins/kubernetes.io/csi";
        texts(&[
            "/r/pods/a/volumes/kubernetes.io~csi/pv/mount",
            "/r/pods/a/volume-subpaths/pv/app/0",
            &format!("{csi}/d.io/{}/globalmount/below", "0f".repeat(32)),
            &format!("{csi}/pv/name/globalmount"),
            &format!("{csi}/volumeDevices/staging/pv"),
            &format!("{csi}/volumeDevices/publish/pv/a"),
            &format!("{csi}/volumeDevices/pv/dev/a"),
        ])
    },
};

fn assert_stays_inside(path: &Path) {
    let climbs = path.components().any(|component| component == Component::ParentDir);
    assert!(path.starts_with("/r") && !climbs, "{path:?} leaves the root");
}
