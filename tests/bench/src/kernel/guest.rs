//! What is measured in a guest: the hooks and fentry, which not every machine allows. Emulation
//! slows all alike, so only the ratios count.

use std::thread;

use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
};

use super::{events, tax};
use crate::Options;

pub(crate) fn run(options: &Options) {
    run_part(options, "in-guest");
}

pub(crate) fn run_pile(options: &Options) {
    run_part(options, "in-pile");
}

pub(crate) fn run_on_each_kernel(options: &Options) {
    for kernel in Kernel::ALL {
        println!("Linux {}", kernel.series());
        let guest = Guest::new(kernel).binary(binary("mountwarden-bench"));
        assert_eq!(guest.boot(&command(options, "in-kernel")).unwrap().wait().unwrap(), 0);
    }
}

/// Has a guest run one of the hidden parts.
fn run_part(options: &Options, part: &str) {
    assert_eq!(new().boot(&command(options, part)).unwrap().wait().unwrap(), 0);
}

/// A guest that carries the agent and this program. It has [one CPU](Guest::cpus), so that probes
/// can be attached again and again.
pub(crate) fn new() -> Guest {
    let guest = Guest::new(Kernel::Latest).memory_mib(4096);
    guest.binary(binary("mountwarden")).binary(binary("mountwarden-bench"))
}

pub(crate) fn command(options: &Options, part: &str) -> String {
    format!("mountwarden-bench {part} --shrink {}", options.shrink)
}

pub(crate) fn run_inside(options: &Options) {
    thread::scope(|scope| _ = scope.spawn(|| tax::run_with_each_probe(options)));
    events::run(options, 20);
}
