//! A replay log is stored under the names of the core's fields and variants. Most fields have a
//! default, so after a rename an old bundle would still open, and would rerun from a wrong state.
//! `stored-names.txt` lists those names, one type on each line, and this test holds the core to it.

use std::{collections::BTreeSet, fs};

use mountwarden_core::Reconciler;
use mountwarden_replay::Entry;

use crate::name_tracer::Tracer;

const LIST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored-names.txt");

/// The members on a line. The type's own name is not stored, and is there for the reader.
fn members(line: &str) -> BTreeSet<&str> {
    line.split_whitespace().skip(1).collect()
}

/// The lines of `these` whose members no single line of `those` has.
fn not_within<'a>(these: &'a str, those: &str) -> Vec<&'a str> {
    let is_within = |line: &&str| those.lines().any(|it| members(line).is_subset(&members(it)));
    these.lines().filter(|line| !is_within(line)).collect()
}

#[test]
fn every_name_that_a_bundle_has_held_is_still_read() {
    let mut tracer = Tracer::default();
    tracer.trace::<Reconciler>();
    tracer.trace::<Entry>();
    let lines = tracer.0.keys().map(|(name, members)| format!("{name}: {}\n", members.join(" ")));
    let (read, listed) = (String::from_iter(lines), fs::read_to_string(LIST).unwrap());

    let lost = not_within(&listed, &read).join("\n");
    assert!(
        lost.is_empty(),
        "these types no longer read a name that bundles hold. After a rename, keep the stored name \
         with #[serde(rename)]. Take a name off {LIST} only if no decision depends on it.\n{lost}"
    );
    if std::env::var_os("UPDATE_STORED_NAMES").is_some() {
        return fs::write(LIST, read).unwrap();
    }
    let new = not_within(&read, &listed).join("\n");
    assert!(
        new.is_empty(),
        "these types store new names. Give each new field #[serde(default)], and run this test \
         with UPDATE_STORED_NAMES=1.\n{new}"
    );
}
