//! One history from one seed: a stretch of pods and faults, then peace.

use std::{fmt, ops::AddAssign};

use fastrand::Rng;
use mountwarden_core::{Position, Step, VolumeDir};

use super::{Cast, Event, Violation, World, kernel::FOREIGN, require};

/// How many events peace may take to bring the node to rest.
const PEACE_LIMIT: usize = 2_000;
/// How many of the reconciler's deadlines must then pass with nothing done.
const QUIET_TICKS: usize = 3;
/// How much of a history a failure prints.
const HISTORY_SHOWN: usize = 60;

/// A history that broke a promise.
#[derive(Debug)]
pub struct Failure {
    seed: u64,
    /// The promise.
    pub violation: Violation,
    cast: Box<Cast>,
    events: Vec<Event>,
    /// How many of them came before the faults stopped.
    peace: usize,
}

/// How much happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Events of all kinds.
    pub events: u64,
    /// Those that were faults.
    pub faults: u64,
    /// Those faults that were crashes or reboots.
    pub restarts: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.faults += other.faults;
        self.restarts += other.restarts;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { events, faults, restarts } = self;
        write!(
            f,
            "{events} events, of which {faults} were faults and {restarts} of those crashes or reboots"
        )
    }
}

struct Run {
    rng: Rng,
    cast: Cast,
    world: World,
    events: Vec<Event>,
    tally: Tally,
}

/// Plays the history of one seed.
pub fn simulate(seed: u64) -> Result<Tally, Failure> {
    let mut rng = Rng::with_seed(seed);
    let cast = Cast::random(&mut rng);
    let mut run =
        Run { rng, world: World::new(&cast), cast, events: Vec::new(), tally: Tally::default() };
    let turmoil = run.turmoil();
    let peace = run.events.len();
    match turmoil.and_then(|()| run.peace()).and_then(|()| run.quiet()) {
        Ok(()) => Ok(run.tally),
        Err(violation) => {
            Err(Failure { seed, violation, cast: Box::new(run.cast), events: run.events, peace })
        }
    }
}

impl Run {
    fn apply(&mut self, event: Event) -> Result<(), Violation> {
        self.tally.events += 1;
        self.tally.restarts += u64::from(matches!(event, Event::Crash | Event::Reboot));
        let checked = self.world.apply(&self.cast, &event);
        self.events.push(event);
        checked
    }

    fn pick(&mut self, mut events: Vec<Event>) -> Option<Event> {
        (!events.is_empty()).then(|| events.swap_remove(self.rng.usize(..events.len())))
    }

    /// Each seed has its own mix, so that some histories go deep and others go wrong early.
    fn turmoil(&mut self) -> Result<(), Violation> {
        let [step_faults, mishaps] = [self.rng.u32(..14), self.rng.u32(..9)];
        let (workload, ticks) = (self.rng.u32(3..14), 3);
        for _ in 0..self.rng.usize(20..160) {
            let roll = self.rng.u32(..100);
            let faulty = roll < step_faults + mishaps;
            let events = match roll {
                _ if roll < step_faults => self.world.step_faults(),
                _ if faulty => self.world.mishaps(&self.cast),
                _ if roll >= 100 - workload => self.workload(),
                _ if roll >= 100 - workload - ticks => vec![Event::Tick],
                _ => self.world.progress(),
            };
            self.tally.faults += u64::from(faulty && !events.is_empty());
            let events = if events.is_empty() { self.world.progress() } else { events };
            let events = if events.is_empty() { self.workload() } else { events };
            self.pick(events).map_or(Ok(()), |event| self.apply(event))?;
        }
        Ok(())
    }

    /// Favours pods that come and run over pods that go, or few would live to be ready.
    fn workload(&mut self) -> Vec<Event> {
        let all = self.world.workload(&self.cast);
        let grows = |event: &Event| matches!(event, Event::Create(_) | Event::Start(_));
        if self.rng.bool() && all.iter().any(grows) {
            all.into_iter().filter(grows).collect()
        } else {
            all
        }
    }

    fn peace(&mut self) -> Result<(), Violation> {
        for _ in 0..PEACE_LIMIT {
            // A person comes only once the agent has nothing left to do.
            let event = self.pick(self.world.progress()).or_else(|| self.world.remedy(&self.cast));
            match event {
                Some(event) => self.apply(event)?,
                None => match self.world.check_converged(&self.cast) {
                    Err(_) if self.world.awaits_time() => self.apply(Event::Tick)?,
                    verdict => return verdict,
                },
            }
        }
        self.world.check_converged(&self.cast).and(Err("the node never comes to rest"))
    }

    /// At rest, nothing is unmounted or mounted. Once any expansion that is owed is done, deadlines
    /// come only where a driver asks to republish, or a person is needed.
    fn quiet(&mut self) -> Result<(), Violation> {
        let mounts = self.world.kernel.mounts.clone();
        for _ in 0..QUIET_TICKS {
            if !self.world.awaits_time() {
                return Ok(());
            }
            self.apply(Event::Tick)?;
            self.peace()?;
            require(self.world.kernel.mounts == mounts, "a node at rest changed its mounts")?;
        }
        let periodic = (0..self.cast.pods.len()).flat_map(|pod| self.cast.volumes(pod));
        let excused = periodic.into_iter().any(|(_, spec)| spec.policy.republish)
            || self.world.disk.dirs.values().any(|dir| dir.is_torn());
        let mut spare = PEACE_LIMIT / 100;
        while !excused && self.world.awaits_time() {
            spare = spare.checked_sub(1).ok_or("a node at rest keeps working")?;
            self.apply(Event::Tick)?;
            self.peace()?;
        }
        Ok(())
    }
}

impl World {
    /// What a person would do about a finding that the agent must leave alone: take a foreign
    /// mount off, or restart a pod that runs on a bare staging directory.
    pub fn remedy(&self, cast: &Cast) -> Option<Event> {
        let foreign = self.kernel.leaves().find(|mount| mount.content.device == FOREIGN);
        let bare = self.kernel.mounts.values().filter(|mount| mount.bare_stage.is_some());
        let mut pods =
            bare.filter(|m| m.position == Position::At).filter_map(|m| cast.pod_at(&m.dir));
        let restart = pods.find(|&pod| self.pods[pod].processes).map(Event::Exit);
        foreign.map(|mount| Event::Unmount(mount.id)).or(restart)
    }

    /// An event in words, with the step that it is about.
    fn describe(&self, event: &Event) -> String {
        let step = |volume_dir: &VolumeDir| {
            format!(
                "{:.24}: {}",
                volume_dir.to_string(),
                self.step_at(volume_dir).map_or("", Step::name)
            )
        };
        match event {
            Event::Work(volume_dir) => format!("work    {}", step(volume_dir)),
            Event::Answer(volume_dir) => format!("answer  {}", step(volume_dir)),
            Event::Fail(volume_dir, fault) => format!("{fault:?} in {}", step(volume_dir)),
            Event::Tear(volume_dir) => format!("Tear {:.24}", volume_dir.to_string()),
            Event::Unmount(id) => {
                format!("Unmount {:.24}", self.kernel.mounts[id].dir.to_string())
            }
            event => format!("{event:?}"),
        }
    }
}

/// Plays the history again to tell it.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cast = &*self.cast;
        writeln!(f, "seed {}: {}", self.seed, self.violation)?;
        writeln!(f, "  staging {:?}, start {:?}, locks {}", cast.staging, cast.start, cast.locks)?;
        let mut world = World::new(cast);
        let mut lines = Vec::new();
        for (index, event) in self.events.iter().enumerate() {
            // Endless retries would crowd out what led to them.
            let line = world.describe(event);
            let repeats = lines.iter().filter(|(at, seen)| *at >= self.peace && *seen == line);
            if repeats.count() < 2 {
                lines.push((index, line));
            }
            _ = world.apply(cast, event);
        }
        let shown = &lines[lines.len().saturating_sub(HISTORY_SHOWN)..];
        shown.iter().try_for_each(|(index, line)| writeln!(f, "  {index:4} {line}"))?;
        let pods = world.agent.iter().flat_map(|agent| agent.core.pods());
        for (pod, volume) in
            pods.flat_map(|p| p.volumes.into_iter().map(move |v| (p.info.clone(), v)))
        {
            let reason = volume.reason.unwrap_or_default();
            writeln!(f, "  now {} {}: {:?} {reason}", pod.uid, volume.name, volume.state)?;
        }
        for (volume_dir, dir) in &world.disk.dirs {
            let mounts = world.kernel.at(volume_dir).count();
            let record = dir.record.as_ref().map(|record| &record.volume.handle);
            writeln!(
                f,
                "  now {:.24}: {mounts} mounts, record {record:?}",
                volume_dir.to_string()
            )?;
        }
        Ok(())
    }
}
