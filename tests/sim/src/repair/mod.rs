//! `observe` and `repair` beside a model of kubelet.
//!
//! A history is a stretch of pods and faults, and then peace. kubelet, the drivers and the
//! controllers act on their own in virtual time, and the real reconciler acts beside them. The
//! invariants are checked at each of the agent's steps, and once the node has come to rest.

mod agent;
mod auditor;
mod cast;
mod drivers;
mod faults;
mod invariants;
mod kernel;
mod kubelet;
mod mounter;
mod steps;
mod world;

use std::{collections::BTreeMap, fmt, ops::AddAssign};

use fastrand::Rng;
use mountwarden_core::Remedy;

use self::{cast::GRACE, world::World};
use crate::Violation;

/// For how long the agent must have made no repair before the node counts as at rest, and how
/// often that is waited for. A repair that keeps failing is tried ever more rarely.
const REST: (u64, usize) = (4 * GRACE, 400);

/// A history that broke an invariant.
#[derive(Debug)]
pub struct Failure {
    seed: u64,
    /// The invariant.
    pub violation: Violation,
    story: Vec<String>,
}

/// How much happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Faults and changes to pods.
    pub events: u64,
    /// Restarts of kubelet or the agent.
    pub restarts: u64,
    /// The repairs whose fault was seen to go.
    pub repaired: BTreeMap<Remedy, u64>,
    /// Harm that came in one of the races that `docs/guarantees.md` lists.
    pub races: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.restarts += other.restarts;
        self.races += other.races;
        for (remedy, count) in other.repaired {
            *self.repaired.entry(remedy).or_default() += count;
        }
    }
}

/// Plays the history of one seed. The seed's last bits choose the mode and `--allow`.
pub fn simulate(seed: u64) -> Result<Tally, Failure> {
    let mut world = World::new(seed, None);
    match play(&mut world) {
        Ok(()) => Ok(world.tally),
        Err(violation) => {
            // Words cost time, so only a second run of a failure keeps them.
            let mut world = World::new(seed, Some(Vec::new()));
            _ = play(&mut world);
            Err(Failure { seed, violation, story: world.story.unwrap_or_default() })
        }
    }
}

fn play(world: &mut World) -> Result<(), Violation> {
    // The faults have a generator of their own, so a change to the agent keeps their schedule.
    let mut rng = Rng::with_seed(world.rng.u64(..));
    world.boot_agent();
    for _ in 0..rng.usize(2..14) {
        let longest = [2_000, 30_000, GRACE, 3 * GRACE][rng.usize(..4)];
        world.run_for(rng.u64(1..longest))?;
        world.inject(&mut rng);
    }
    world.run_for(rng.u64(1..3 * GRACE))?;
    world.lift_obstacles();
    for _ in 0..REST.1 {
        let since = world.now;
        world.run_for(REST.0)?;
        if world.ledger.last_repair <= since {
            return world.check_at_rest();
        }
    }
    Err("the agent never stops making repairs")
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "seed {}: {}", self.seed, self.violation)?;
        self.story.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { events, restarts, repaired, races } = self;
        write!(f, "{events} events, {restarts} restarts, {races} documented races; repaired:")?;
        repaired.iter().try_for_each(|(remedy, count)| write!(f, " {count} {}", remedy.name()))
    }
}
