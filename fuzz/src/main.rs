//! Fuzzes the parser that `MOUNTWARDEN_FUZZ_TARGET` names. Without that, it writes each target's
//! samples to a folder of the target's name, in the current directory.

#![no_main]

use std::{env, process, sync::OnceLock};

use libfuzzer_sys::fuzz_target;
use mountwarden_test_parsers::{TARGETS, Target};

static CHOSEN: OnceLock<&Target> = OnceLock::new();

fn choose() -> &'static Target {
    let Ok(name) = env::var("MOUNTWARDEN_FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| target.write_samples().expect("the samples are written"));
        process::exit(0);
    };
    TARGETS.iter().find(|target| target.name == name).expect("a target has that name")
}

fuzz_target!(init: { CHOSEN.get_or_init(choose); }, |input: &[u8]| {
    (CHOSEN.get_or_init(choose).check)(input);
});
