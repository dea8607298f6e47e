//! Measures the agent beside its peers. `cargo xtask bench` builds what this needs, and runs it.
//!
//! Each part prints its figures, their ratios to the peers' of the same run, and whether each
//! target holds. `docs/performance.md` has the methods. Like a test, this panics when a part can't
//! be run.

#![allow(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod agent;
mod kernel;
mod meter;
mod node;
mod report;

use std::{
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Options {
    /// Run only these parts [default: those up to `guest`]
    parts: Vec<Part>,
    /// Divide every size and time by this, for a quick look
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=250))]
    shrink: u16,
    /// Where Debian's containerd and runc are unpacked. Without it, kubelet is left out
    #[arg(long, requires = "image")]
    runtime: Option<PathBuf>,
    /// The image of kubelet's pods
    #[arg(long)]
    image: Option<PathBuf>,
    /// Keep kubelet off this machine: run `pods` in a guest, at no more than a tenth of its size
    #[arg(long, requires = "runtime")]
    guest: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// A mount event's delay and CPU
    Events,
    /// The same, with statmount denied
    NoStatmount,
    /// What the probes add to mounts, other system calls and a server
    Probes,
    /// Mounts from every core at once
    Storm,
    /// Pods' set-up and teardown, boot and idling
    Pods,
    /// The same at ten times the size
    Scale,
    /// A change's cost on a larger node, in a larger pod, and beside a wait
    Changes,
    /// Requests to the API server
    Requests,
    /// The start gate's answer to the container runtime
    StartGate,
    /// The same as `events` on the hooks, in a guest
    Guest,
    /// An hour of pods coming and going, on a node in a guest
    Churn,
    /// 32,768 mounts stacked on one path, in guests
    Pile,
    /// An event beside rereading, in a guest with each of five kernels
    Kernels,
    /// The instructions that the probes add to another system call, in a guest
    Instructions,
    /// The trace beside bcc's mountsnoop, on the same calls, in a guest
    Mountsnoop,
    /// Only the 250 pods at once of `pods`
    Crowd,
    /// Only the boot and idling of `pods`
    Idle,
    #[value(hide = true)]
    InGuest,
    #[value(hide = true)]
    InPile,
    #[value(hide = true)]
    InInstructions,
    #[value(hide = true)]
    InMountsnoop,
    #[value(hide = true)]
    InKernel,
    #[value(hide = true)]
    InChurn,
    #[value(hide = true)]
    InPods,
}

impl Options {
    /// A size, as `--shrink` leaves it.
    fn count(&self, full: usize) -> usize {
        full.div_ceil(self.shrink.into())
    }

    fn seconds(&self, full: u64) -> Duration {
        Duration::from_secs(full) / u32::from(self.shrink)
    }

    /// kubelet's runtime, and the image of its pods.
    fn kubelet(&self) -> Option<(&Path, &Path)> {
        self.runtime.as_deref().zip(self.image.as_deref())
    }

    fn run(&self, part: Part) {
        match part {
            Part::Events => kernel::events::run(self, 500),
            Part::NoStatmount => kernel::events::run_without_statmount(self),
            Part::Probes => kernel::tax::run(self),
            Part::Storm => kernel::storm::run(self),
            Part::Pods => node::pods::run(self),
            Part::InPods => node::pods::run_inside(self),
            Part::Crowd => node::pods::run_crowd(self),
            Part::Idle => node::pods::run_idle(self),
            Part::Scale => node::scale::run(self),
            Part::Changes => node::changes::run(self),
            Part::Requests => node::requests::run(self),
            Part::StartGate => node::start_gate::run(self),
            Part::Guest => kernel::guest::run(self),
            Part::Pile => kernel::guest::run_pile(self),
            Part::Kernels => kernel::guest::run_on_each_kernel(self),
            Part::InKernel => kernel::events::run_beside_rereading(self),
            Part::InPile => kernel::pile::run(self),
            Part::InGuest => kernel::events::run(self, 20),
            Part::Instructions => kernel::guest::count_instructions(self),
            Part::InInstructions => kernel::tax::count_instructions(),
            Part::Mountsnoop => kernel::mountsnoop::run(self),
            Part::InMountsnoop => kernel::mountsnoop::run_inside(),
            Part::Churn => node::churn::run(self),
            Part::InChurn => node::churn::run_inside(self),
        }
    }
}

fn main() {
    let options = Options::parse();
    let usual = Part::value_variants().iter().take_while(|&&part| part != Part::Churn);
    let parts =
        if options.parts.is_empty() { usual.copied().collect() } else { options.parts.clone() };
    println!("{}", meter::machine());
    for part in parts {
        println!("\n==> {part:?}");
        // Each part has a thread of its own, since it changes that thread's namespaces.
        thread::scope(|scope| _ = scope.spawn(|| options.run(part)));
    }
}
