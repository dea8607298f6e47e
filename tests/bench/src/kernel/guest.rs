//! What is measured in a guest: the hooks and fentry, which not every machine allows. Emulation slows
//! all alike, so only the ratios count.

use std::thread;

use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
};

use super::{events, tax};
use crate::Options;

/// Has a guest run one of the hidden parts.
pub(crate) fn run(options: &Options, part: &str) {
    let guest = Guest::new(Kernel::Latest).cpus(2).memory_mib(4096);
    let guest = guest.binary(binary("mountwarden")).binary(binary("mountwarden-bench"));
    let script = format!("mountwarden-bench {part} --shrink {}", options.shrink);
    assert_eq!(guest.boot(&script).unwrap().wait().unwrap(), 0);
}

pub(crate) fn run_inside(options: &Options) {
    thread::scope(|scope| _ = scope.spawn(|| tax::run_with_each_probe(options)));
    events::run(options, 20);
}
