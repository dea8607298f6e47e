//! Each kind of finding needs a detector and a runbook entry, besides its entry in the core.

use std::{fs, io, path::Path};

use mountwarden_core::FindingKind;

/// The files and folders in which findings are detected.
const DETECTORS: [&str; 5] = [
    "core/src/symptom.rs",
    "core/src/finding.rs",
    "core/src/reconciler/audits.rs",
    "audit/src",
    "monitor/src",
];

fn read(path: &Path) -> io::Result<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if path.is_file() {
        return fs::read_to_string(path);
    }
    fs::read_dir(path)?.map(|entry| read(&entry?.path())).collect()
}

#[test]
fn a_detector_names_each_kind() {
    let code = DETECTORS.map(|path| read(path.as_ref()).unwrap()).concat();
    for kind in FindingKind::ALL {
        let variant = format!("{kind:?}");
        let mut words = code.split(|c: char| !c.is_alphanumeric());
        assert!(words.any(|word| word == variant), "nothing in {DETECTORS:?} detects {variant}");
    }
}

#[test]
fn the_runbook_has_each_kind_and_names_a_repair_just_where_there_is_one() {
    let runbook = read("../docs/findings.md".as_ref()).unwrap();
    for kind in FindingKind::ALL {
        let name = kind.name();
        let entry = runbook.split("\n### ").find(|entry| entry.lines().next() == Some(name));
        let entry = entry.unwrap_or_else(|| panic!("docs/findings.md has no `### {name}`"));
        assert_eq!(entry.contains("\nRepair"), kind.has_remedy(), "the repair of {name}");
    }
}
