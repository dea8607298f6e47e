//! The main loop. It owns the reconciler, feeds it news, and starts what it asks for.

mod boot;
mod clock;
mod executor;
mod guard;
mod journal;
mod kernel;
mod locator;
mod steps;

use anyhow::{Context, Result};
use mountwarden_core::{Action, Input, Mode, Reconciler, Update};
use mountwarden_csi::DriverEvent;
use mountwarden_kube::Source;
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
    sync::mpsc::Receiver,
};

use self::{clock::Clock, executor::Executor, guard::Guard, kernel::Kernel, locator::Locator};
use crate::{args::RunArgs, serve::Question};

pub(crate) struct Agent {
    pub(crate) mode: Mode,
    pub(crate) clock: Clock,
    pub(crate) reconciler: Reconciler,
    pub(crate) kernel: Kernel,
    pub(crate) executor: Executor,
    pub(crate) source: Source,
    locator: Locator,
    guard: Guard,
    /// The entries that reconstruction could not read.
    unreadable: Vec<String>,
}

/// Where news comes from, besides the kernel and the steps in flight.
struct Inbox {
    updates: Receiver<Update>,
    drivers: Receiver<DriverEvent>,
    questions: Receiver<Question>,
}

/// Runs until a signal comes, or until it is unsafe to go on.
pub(crate) async fn run(args: RunArgs) -> Result<()> {
    journal::start(&args.log)?;
    let mut terminate = signal(SignalKind::terminate()).context("can't catch SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("can't catch SIGINT")?;
    let life = async {
        // The socket goes last, since a successor takes that as the end of this agent.
        let (_services, mut agent, inbox) = boot::boot(args).await?;
        agent.serve(inbox).await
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
    async fn serve(&mut self, mut inbox: Inbox) -> Result<()> {
        let mut questions: Vec<Question> = Vec::new();
        loop {
            for action in self.reconciler.poll(self.clock.now()) {
                self.perform(action);
            }
            questions.retain_mut(|answered| !answered(self));

            let mut news = None;
            select! {
                woken = self.kernel.changed() => woken?,
                finished = self.executor.next() => news = Some(finished?),
                Some(event) = inbox.drivers.recv() => news = Some(self.meet(event)),
                Some(update) = inbox.updates.recv(), if self.guard.is_clear() => {
                    news = Some(Input::Desired(update));
                }
                Some(question) = inbox.questions.recv() => questions.push(question),
                () = self.clock.reach(self.reconciler.next_deadline()) => {}
                checked = self.guard.check() => checked?,
            }
            self.absorb(news)?;
        }
    }

    /// The table catches up first, so a driver's answer is judged by what the driver really did.
    fn absorb(&mut self, news: Option<Input>) -> Result<()> {
        let changes = self.kernel.catch_up(&mut self.locator, &self.reconciler)?;
        for input in changes.into_iter().chain(news) {
            journal::input(&input, &self.reconciler);
            self.reconciler.handle(self.clock.now(), input);
        }
        Ok(())
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Start(site, step) => self.executor.start(site, step, &self.reconciler),
            Action::InUse(volume, listed) => self.source.set_in_use(volume, listed),
            Action::Setback(setback) => {
                journal::setback(&setback, &self.reconciler);
                let reason = if setback.wanted { "FailedMount" } else { "FailedUnmount" };
                let message = match &setback.volume {
                    Some(volume) => format!("volume {volume}: {}", setback.message),
                    None => setback.message,
                };
                setback.pods.iter().for_each(|pod| self.source.event(pod, reason, &message));
            }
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
        let mut problems = self.source.problems();
        problems.extend(self.guard.problem());
        problems.extend(self.unreadable.iter().cloned());
        if self.mode == Mode::Manage && self.reconciler.pod_list_problem().is_some() {
            problems.push("nothing is torn down until the list of pods is complete".into());
        }
        problems
    }
}
