//! Runs the simulator over a range of seeds, on every core.

use std::{
    fmt::Display,
    num::NonZero,
    ops::AddAssign,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Instant,
};

use clap::{Parser, ValueEnum};
use mountwarden_sim::{manage, repair};

/// Runs the reconciler through seeded histories of pods and faults.
#[derive(Parser)]
struct Args {
    /// Whether the agent manages the node, or works beside kubelet.
    #[arg(long, value_enum, default_value_t = Mode::Manage)]
    mode: Mode,
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds.
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// How many threads [default: one for each core]
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Manage,
    /// `repair` with every combination of `--allow`, and `observe` for each ninth seed.
    Repair,
}

fn main() -> ExitCode {
    let args = Args::parse();
    match args.mode {
        Mode::Manage => run(&args, manage::simulate),
        Mode::Repair => run(&args, repair::simulate),
    }
}

fn run<Tally, Failure>(args: &Args, simulate: fn(u64) -> Result<Tally, Failure>) -> ExitCode
where
    Tally: AddAssign + Default + Display + Send,
    Failure: Display + Send,
{
    let (next, end) = (AtomicU64::new(args.from), args.from.saturating_add(args.seeds));
    let work = || -> Result<Tally, Failure> {
        let mut tally = Tally::default();
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&s| s < end) {
            tally += simulate(seed).inspect_err(|_| next.store(end, Relaxed))?;
        }
        Ok(tally)
    };
    let start = Instant::now();
    let threads = args.threads.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .map(|w| w.join().unwrap_or_else(|p| std::panic::resume_unwind(p)))
            .collect()
    });
    let mut total = Tally::default();
    for result in results {
        match result {
            Ok(tally) => total += tally,
            Err(failure) => {
                println!("{failure}");
                return ExitCode::FAILURE;
            }
        }
    }
    println!("{} seeds passed in {:.0?}: {total}", args.seeds, start.elapsed());
    ExitCode::SUCCESS
}
