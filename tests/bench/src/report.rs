//! Figures, and how they stand to their targets.

use std::time::Duration;

/// Repeated measurements of one thing, in seconds.
#[derive(Clone, Default)]
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    pub(crate) fn add(&mut self, seconds: f64) {
        self.0.insert(self.0.partition_point(|&other| other < seconds), seconds);
    }

    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub(crate) fn median(&self) -> f64 {
        self.percentile(50)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(all: I) -> Self {
        let mut all = Vec::from_iter(all);
        all.sort_by(f64::total_cmp);
        Self(all)
    }
}

/// Seconds, with three digits and a unit.
pub(crate) fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")].into_iter();
    let (size, unit) =
        units.into_iter().find(|(size, _)| seconds.abs() >= *size).unwrap_or((1e-9, "ns"));
    format!("{} {unit}", digits(seconds / size))
}

fn digits(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

/// Prints a figure against the most that it may be.
pub(crate) fn at_most(what: &str, figure: f64, target: f64) {
    verdict(what, figure, figure <= target, &format!("at most {target}"));
}

/// Prints a figure against the least that it must be.
pub(crate) fn at_least(what: &str, figure: f64, target: f64) {
    verdict(what, figure, figure >= target, &format!("at least {target}"));
}

fn verdict(what: &str, figure: f64, holds: bool, target: &str) {
    println!("  {} {what}: {} ({target})", if holds { "holds " } else { "MISSES" }, digits(figure));
}

/// A share of one core, in percent.
pub(crate) fn load(cpu: f64, over: Duration) -> f64 {
    100.0 * cpu / over.as_secs_f64()
}
