//! The main loop. It owns the reconciler, feeds it news, and starts what it asks for.

pub(crate) mod announcer;
mod audit;
pub(crate) mod boot;
pub(crate) mod callers;
mod chore;
mod clock;
mod executor;
mod guard;
pub(crate) mod health;
pub(crate) mod heap;
mod journal;
mod keepsake;
pub(crate) mod kernel;
mod locator;
pub(crate) mod once;
mod repair_history;
pub(crate) mod repairs;
mod scene;
mod steps;
pub(crate) mod tape;
pub(crate) mod tracer;
mod verifier;

use anyhow::{Context, Result};
use mountwarden_core::{Action, Input, Mode, Update};
use mountwarden_csi::DriverEvent;
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
    sync::mpsc::Receiver,
};

pub(crate) use self::scene::Scene;
use self::{
    announcer::{Announcement, Announcer},
    audit::Audit,
    clock::{Clock, Rounds},
    executor::Executor,
    guard::Guard,
    health::Health,
    kernel::{Changes, Kernel},
    locator::Locator,
    repair_history::HistoryFile,
    tracer::Tracer,
};
use crate::{args::RunArgs, serve::Question};

pub(crate) struct Agent {
    pub(crate) scene: Scene,
    pub(crate) executor: Executor,
    pub(crate) announcer: Announcer,
    pub(crate) health: Health,
    /// `check` keeps neither a trace nor a tape.
    pub(crate) tracer: Option<Tracer>,
    pub(crate) tape: Option<mountwarden_replay::Recorder>,
    pub(crate) audit: Audit,
    pub(crate) repairs: repairs::Repairs,
    /// Only a lasting agent beside kubelet keeps one.
    history: Option<HistoryFile>,
    locator: Locator,
    guard: Guard,
    /// The entries that reconstruction could not read.
    unreadable: Vec<String>,
}

/// Where news comes from, besides the kernel, the auditors and the steps in flight.
struct Inbox {
    updates: Receiver<Update>,
    drivers: Receiver<DriverEvent>,
    questions: Receiver<Question>,
    /// The questions that have been taken, and have no answer yet.
    open: Vec<Question>,
    rounds: Rounds,
}

/// Runs until a signal comes, or until it is unsafe to go on.
pub(crate) async fn run(args: RunArgs) -> Result<()> {
    journal::start(&args)?;
    let mut terminate = signal(SignalKind::terminate()).context("can't catch SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("can't catch SIGINT")?;
    let life = async {
        // The socket goes last, since a successor takes that as the end of this agent.
        let (_services, mut agent, mut inbox) = boot::boot(&args).await?;
        heap::trim();
        loop {
            agent.decide(&mut inbox);
            agent.listen(&mut inbox).await?;
        }
    };
    select! {
        failed = life => return failed,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopped, with every mount left in place");
    Ok(())
}

impl Agent {
    /// The first half of a turn: act on all that is known, and answer those who wait.
    fn decide(&mut self, inbox: &mut Inbox) {
        self.consult_auditors();
        let now = self.scene.clock.now();
        let actions = self.scene.reconciler.poll(now);
        self.tape.iter_mut().for_each(|tape| tape.polled(now, &actions, &self.scene.reconciler));
        if let Some(history) = &self.history {
            history.update(&self.scene);
        }
        actions.into_iter().for_each(|action| self.perform(action));
        self.announce().iter().for_each(|announcement| self.follow_up(announcement));
        inbox.open.retain_mut(|answered| !answered(self));
    }

    /// The second half: wait for one piece of news. The table catches up before it is told, so a
    /// driver's answer is judged by what the driver really did.
    async fn listen(&mut self, inbox: &mut Inbox) -> Result<()> {
        let mut news = None;
        select! {
            woken = self.scene.kernel.changed() => woken?,
            finished = self.executor.next() => news = Some(finished?),
            Some(event) = inbox.drivers.recv() => news = Some(self.meet(event)),
            Some(update) = inbox.updates.recv(), if self.guard.is_clear() => {
                news = Some(Input::Desired(update));
            }
            Some(question) = inbox.questions.recv() => inbox.open.push(question),
            () = self.scene.clock.reach(self.scene.reconciler.next_deadline()) => {}
            () = inbox.rounds.next() => self.round()?,
            () = self.audit.due() => {}
            () = self.health.due() => {}
            () = self.announcer.due() => {}
            () = Tracer::due(self.tracer.as_ref()) => {}
            checked = self.guard.check() => checked?,
        }
        self.absorb(news)
    }

    fn consult_auditors(&mut self) {
        self.audit.count_processes(&self.scene).into_iter().for_each(|input| self.tell(input));
        self.audit.poll(&self.scene).into_iter().for_each(|input| self.tell(input));
        let seen = self.health.poll(&self.scene, &mut self.audit.auditor);
        seen.into_iter().for_each(|input| self.tell(input));
    }

    /// Has the reason looked for, where a new finding's message is to name one.
    fn follow_up(&mut self, announcement: &Announcement) {
        self.tracer.iter_mut().for_each(|tracer| tracer.finding(&self.scene, announcement));
        if let Announcement::Raised(finding) = announcement {
            match finding.kind.as_str() {
                "stuck-volume" => self.audit.ask_why(&self.scene),
                "stuck-teardown" | "orphan-mount" => self.health.look(),
                _ => {}
            }
        }
    }

    fn absorb(&mut self, news: Option<Input>) -> Result<()> {
        let changes = self.scene.kernel.catch_up()?;
        self.follow(&changes);
        news.into_iter().for_each(|input| self.tell(input));
        Ok(())
    }

    /// Looks for all that no event tells of.
    fn round(&mut self) -> Result<()> {
        heap::trim();
        let changes = self.scene.kernel.round()?;
        self.follow(&changes);
        self.tracer.iter_mut().for_each(|tracer| tracer.note_in_flight(&self.scene));
        self.audit.round(&self.scene);
        self.health.round();
        Ok(())
    }

    fn follow(&mut self, changes: &Changes) {
        self.tracer.iter_mut().for_each(|tracer| tracer.kernel(&self.scene, changes));
        self.announcer.kernel(&self.scene, changes);
        let spots = self.audit.mounts_changed(&self.scene, &changes.updates);
        self.health.mounts_changed(&self.scene, &changes.updates, &spots);
        for input in self.locator.translate(&self.scene, &changes.updates) {
            self.tell(input);
        }
    }

    /// The one way to the reconciler.
    pub(crate) fn tell(&mut self, input: Input) {
        let now = self.scene.clock.now();
        journal::input(&input, &self.scene.reconciler);
        self.tracer.iter_mut().for_each(|tracer| tracer.input(&self.scene, &input));
        self.tape.iter_mut().for_each(|tape| tape.input(now, &input));
        self.audit.hear(&self.scene, &input);
        self.health.hear(&input);
        self.announcer.hear(&input);
        self.scene.reconciler.handle(now, input);
    }

    fn perform(&mut self, action: Action) {
        self.tracer.iter_mut().for_each(|tracer| tracer.action(&self.scene, &action));
        self.announcer.action(&action);
        let Scene { reconciler, source, .. } = &self.scene;
        match action {
            Action::Start(dir, step) => self.executor.start(dir, step, reconciler),
            Action::InUse(volume, listed) => source.set_in_use(volume, listed),
            Action::OperationFailed(failed) => {
                journal::failed(&failed, reconciler);
                let reason = if failed.wanted { "FailedMount" } else { "FailedUnmount" };
                let message = match &failed.volume {
                    Some(volume) => format!("volume {volume}: {}", failed.message),
                    None => failed.message,
                };
                failed.pods.iter().for_each(|pod| source.event(pod, reason, &message));
            }
            Action::Repair(news) => self.repairs.tell(&self.scene, &news),
            Action::Wait(..) => {}
        }
    }

    fn meet(&mut self, event: DriverEvent) -> Input {
        self.guard.announce(&event);
        match event {
            DriverEvent::Up(driver) => {
                let input = Input::DriverUp(driver.name().clone(), driver.capabilities());
                self.executor.add_driver(driver);
                input
            }
            DriverEvent::Down(name) | DriverEvent::Withdrawn(name) => {
                self.executor.remove_driver(&name);
                Input::DriverDown(name)
            }
        }
    }

    /// What is wrong with the agent's own inputs.
    pub(crate) fn problems(&self) -> Vec<String> {
        let mut problems = self.scene.source.problems();
        problems.extend(self.guard.problem());
        problems.extend(self.unreadable.iter().cloned());
        if self.scene.mode != Mode::Observe && self.scene.reconciler.pod_list_problem().is_some() {
            problems.push("nothing is torn down until the list of pods is complete".into());
        }
        problems
    }

    /// What the auditors can't look at and the recorder can't keep. None of it holds a pod up.
    pub(crate) fn blind_spots(&self) -> Vec<String> {
        let recorder = self.tracer.as_ref().and_then(Tracer::problem);
        let unsaved =
            recorder.into_iter().chain(self.history.as_ref().and_then(HistoryFile::problem));
        [self.audit.problems(), self.health.problems(), unsaved.collect()].concat()
    }
}
