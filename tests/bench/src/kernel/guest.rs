//! What is measured in a guest: the hooks and fentry, which not every machine allows. Emulation slows
//! all alike, so only the ratios count.

use std::thread;

use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
};

use super::{events, tax};
use crate::Options;

/// This attaches probes dozens of times, which takes [one CPU](Guest::cpus) to be safe.
pub(crate) fn run(options: &Options) {
    run_part(&new().cpus(1), options, "in-guest");
}

pub(crate) fn run_pile(options: &Options) {
    run_part(&new(), options, "in-pile");
}

/// Has a guest run one of the hidden parts.
fn run_part(guest: &Guest, options: &Options, part: &str) {
    assert_eq!(guest.boot(&command(options, part)).unwrap().wait().unwrap(), 0);
}

/// A guest that carries the agent and this program.
pub(crate) fn new() -> Guest {
    let guest = Guest::new(Kernel::Latest).cpus(2).memory_mib(4096);
    guest.binary(binary("mountwarden")).binary(binary("mountwarden-bench"))
}

pub(crate) fn command(options: &Options, part: &str) -> String {
    format!("mountwarden-bench {part} --shrink {}", options.shrink)
}

pub(crate) fn run_inside(options: &Options) {
    thread::scope(|scope| _ = scope.spawn(|| tax::run_with_each_probe(options)));
    events::run(options, 20);
}
