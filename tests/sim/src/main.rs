//! Runs the simulator over a range of seeds, on every core.

use std::{
    num::NonZero,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Instant,
};

use clap::Parser;
use mountwarden_sim::{Failure, Tally, simulate};

/// Runs the reconciler through seeded histories of pods and faults.
#[derive(Parser)]
struct Args {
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

fn main() -> ExitCode {
    let args = Args::parse();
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
    let Tally { events, faults, restarts } = total;
    println!(
        "{} seeds passed in {:.0?}: {events} events, of which {faults} were faults and {restarts} \
         of those crashes or reboots",
        args.seeds,
        start.elapsed(),
    );
    ExitCode::SUCCESS
}
