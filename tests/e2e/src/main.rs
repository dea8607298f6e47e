//! The DaemonSet beside a real kubelet. `cargo xtask e2e` builds what this needs, and runs it.
//!
//! The control plane runs here. kubelet changes its whole machine, so it runs in a guest, with
//! containerd and the dev driver. Like a test, this panics when something is not as it should be.

#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod agent;
mod alerting;
mod churn;
mod failures;
mod faults;
mod install;
mod machine;
mod objects;
mod protecting;
mod release;
mod repairs;

use std::{path::PathBuf, time::Instant};

use clap::Parser;
use mountwarden_test_rig::guest::Kernel;

use crate::machine::Machine;

#[derive(Parser)]
struct Options {
    /// Where Debian's containerd is unpacked
    #[arg(long)]
    containerd: PathBuf,
    /// Use containerd 1.7, with NRI turned on, in place of containerd 2
    #[arg(long)]
    old_containerd: bool,
    /// Where Debian's bindfs and NFS server are unpacked
    #[arg(long)]
    servers: PathBuf,
    /// Where Debian's runc and CNI plugins are unpacked
    #[arg(long)]
    runtime: PathBuf,
    /// The static mountwarden
    #[arg(long)]
    binary: PathBuf,
    /// The program of the Prometheus server
    #[arg(long)]
    prometheus: PathBuf,
    /// The last release's chart. Its image must be among those to import
    #[arg(long)]
    released_chart: Option<PathBuf>,
    /// An image to import
    #[arg(long)]
    image: Vec<PathBuf>,
    /// How many ordinary pods to start and stop, in at least two waves of ten
    #[arg(long, default_value_t = 200)]
    pods: usize,
    /// The node's kernel: 5.10, 6.1, 6.12, 6.18 or latest
    #[arg(long, default_value = "6.12", value_parser = kernel)]
    kernel: Kernel,
    /// Leave the node up, to try things by hand. Only the parts that are named run before that
    #[arg(long)]
    hold: bool,
    /// Run only these parts
    #[arg(value_parser = ["install", "release", "unmount", "alert", "failures", "orphan", "held", "shared", "gate", "reboot", "heal", "churn", "upgrade"])]
    parts: Vec<String>,
}

fn kernel(series: &str) -> Result<Kernel, &'static str> {
    Kernel::ALL.into_iter().find(|it| it.series() == series).ok_or("no guest has that kernel")
}

type Part<'a> = &'a dyn Fn(&mut Machine);

fn main() {
    let (options, began) = (Options::parse(), Instant::now());
    let mut machine = Machine::start(&options);
    let parts: [(&str, Part<'_>); 13] = [
        ("install", &install::as_documented),
        ("release", &|machine| release::upgrade(machine, options.released_chart.as_ref().unwrap())),
        ("unmount", &faults::unmount),
        ("alert", &|machine| alerting::stray_unmount(machine, &options.prometheus)),
        ("failures", &failures::report),
        ("orphan", &faults::orphan),
        ("held", &repairs::held_orphan),
        ("shared", &repairs::shared_dead_stage),
        ("gate", &protecting::start_gate),
        ("reboot", &protecting::reboot),
        ("heal", &protecting::heal),
        ("churn", &|machine| churn::run(machine, options.pods)),
        ("upgrade", &faults::upgrade_while_hung),
    ];
    for (name, part) in parts {
        if options.parts.is_empty() && !options.hold
            || options.parts.iter().any(|chosen| chosen == name)
        {
            println!("==> {name}, at {} s", began.elapsed().as_secs());
            part(&mut machine);
        }
    }
    println!("passed in {} s", began.elapsed().as_secs());
    if options.hold {
        machine.hold();
    }
}
