//! Each parser's properties, on its samples as they are and damaged.

use mountwarden_test_parsers::TARGETS;
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, TestRunner},
};

#[test]
fn every_parser_makes_sense_of_its_samples() {
    for target in &TARGETS {
        for sample in (target.samples)() {
            assert!((target.check)(&sample), "{}: {}", target.name, sample.escape_ascii());
        }
    }
}

/// A sample in which a few stretches are replaced, with any bytes or with those of some syntax.
fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), select(&b"\0\n \"\\/.,:-+019eE{}[]&*"[..])];
    let edits = vec((any::<Index>(), 0..4_usize, vec(byte, 0..4)), 1..4);
    (select(samples), edits).prop_map(|(mut input, edits)| {
        for (at, cut, insert) in edits {
            let at = at.index(input.len() + 1);
            input.splice(at..input.len().min(at + cut), insert);
        }
        input
    })
}

#[test]
fn no_damage_breaks_a_parser_s_properties() {
    for target in &TARGETS {
        let mut runner = TestRunner::new(Config { failure_persistence: None, ..Config::default() });
        let held = runner.run(&damaged((target.samples)()), |input| {
            (target.check)(&input);
            Ok(())
        });
        held.unwrap_or_else(|error| panic!("{}: {error}", target.name));
    }
}
