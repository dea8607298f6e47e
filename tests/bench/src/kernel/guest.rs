//! What is measured in a guest: the hooks and fentry, which not every machine allows. Emulation
//! slows all alike, so only the ratios count.

use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
};

use crate::Options;

pub(crate) fn run(options: &Options) {
    run_part(&new(), options, "in-guest");
}

/// One kernel is followed with the programs alone, and the other with statmount.
pub(crate) fn run_pile(options: &Options) {
    run_on(&[Kernel::V6_12, Kernel::Latest], options, "in-pile");
}

pub(crate) fn run_on_each_kernel(options: &Options) {
    run_on(&Kernel::ALL, options, "in-kernel");
}

pub(crate) fn count_instructions(options: &Options) {
    run_part(&with_kernel(Kernel::V6_1).counting_instructions(), options, "in-instructions");
}

fn run_on(kernels: &[Kernel], options: &Options, part: &str) {
    for &kernel in kernels {
        println!("Linux {}", kernel.series());
        run_part(&with_kernel(kernel), options, part);
    }
}

/// Has a guest run one of the hidden parts.
pub(super) fn run_part(guest: &Guest, options: &Options, part: &str) {
    assert_eq!(guest.boot(&command(options, part)).unwrap().wait().unwrap(), 0);
}

pub(crate) fn new() -> Guest {
    with_kernel(Kernel::Latest)
}

/// A guest that carries the agent and this program. It has [one CPU](Guest::cpus), so that probes
/// can be attached again and again.
pub(super) fn with_kernel(kernel: Kernel) -> Guest {
    let guest = Guest::new(kernel).memory_mib(4096);
    guest.binary(binary("mountwarden")).binary(binary("mountwarden-bench"))
}

pub(crate) fn command(options: &Options, part: &str) -> String {
    format!("mountwarden-bench {part} --shrink {}", options.shrink)
}
