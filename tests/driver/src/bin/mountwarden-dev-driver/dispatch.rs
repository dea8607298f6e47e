//! What surrounds the work of every call: the journal, the volume's lock and the faults.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::{Result, bail};
use mountwarden_test_driver::{
    Entry, FaultId, FaultStore, Journal, Method, Misdeed, Request, When,
};
use tonic::{Code, Response, Status};

use crate::{config::Config, namespace, server::Oversize};

const HANG_POLL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Driver(Arc<Inner>);

struct Inner {
    config: Config,
    faults: FaultStore,
    journal: Mutex<Journal>,
    volumes: Mutex<HashMap<String, Activity>>,
}

/// What is going on with one volume. No work depends on it: only the lock and the faults do.
#[derive(Default)]
struct Activity {
    running: usize,
    locked: bool,
    /// What [`Misdeed::EchoSecrets`] quotes.
    confided: String,
    /// Where [`Misdeed::OwnNamespace`] mounted it. It lasts until the volume's next change.
    hideout: Option<File>,
}

/// A call's place among those that change its volume.
struct Turn<'a> {
    driver: &'a Inner,
    volume: &'a str,
    overlapped: bool,
    has_lock: bool,
    refused: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.driver.with(self.volume, |activity| {
            activity.running -= 1;
            activity.locked &= !self.has_lock;
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Driver {
    pub(crate) fn new(config: Config) -> io::Result<Self> {
        Ok(Self(Arc::new(Inner {
            faults: FaultStore::new(&config.data_dir),
            journal: Mutex::new(Journal::open(&config.data_dir)?),
            volumes: Mutex::default(),
            config,
        })))
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// Runs a call on a thread of its own, which goes on if the caller hangs up.
    pub(crate) async fn handle<R: Default + Send + 'static>(
        &self,
        method: Method,
        request: Request,
        work: fn(&Config, &Request) -> Result<R>,
    ) -> Result<Response<R>, Status> {
        let driver = self.0.clone();
        let call = tokio::task::spawn_blocking(move || driver.run(method, &request, work));
        call.await.map_err(|error| Status::internal(error.to_string()))?.map_err(status)
    }
}

fn status(error: anyhow::Error) -> Status {
    error.downcast().unwrap_or_else(|error| Status::internal(format!("{error:#}")))
}

impl Inner {
    fn with<T>(&self, volume: &str, change: impl FnOnce(&mut Activity) -> T) -> T {
        change(lock(&self.volumes).entry(volume.into()).or_default())
    }

    fn run<R: Default + Send>(
        &self,
        method: Method,
        request: &Request,
        work: fn(&Config, &Request) -> Result<R>,
    ) -> Result<Response<R>> {
        let mut turn = method.changes().then(|| self.take_turn(request));
        let call = {
            let overlapped = turn.as_ref().is_some_and(|turn| turn.overlapped);
            let mut journal = lock(&self.journal);
            let call = journal.next_call();
            let request = Box::new(request.clone());
            journal.write(call, Entry::Start { method, request, overlapped })?;
            call
        };
        let result = match &mut turn {
            Some(turn) if turn.refused => Err(Status::aborted("the volume is busy").into()),
            turn => self.misbehave(call, method, request, turn, || work(&self.config, request)),
        };
        // Whoever reads of the end must find the volume free.
        drop(turn);
        let result = result.map_err(status);
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        self.print(method, request, code);
        lock(&self.journal).write(call, Entry::End { code })?;
        Ok(result?)
    }

    fn take_turn<'a>(&'a self, request: &'a Request) -> Turn<'a> {
        self.with(&request.volume, |activity| {
            let (overlapped, refused) = (activity.running > 0, activity.locked);
            (activity.running, activity.locked) = (activity.running + 1, true);
            activity.hideout = None;
            if let Some(confided) = confided(request) {
                activity.confided = confided;
            }
            Turn { driver: self, volume: &request.volume, overlapped, has_lock: !refused, refused }
        })
    }

    /// Does `work`, as far as the fault in force lets it.
    fn misbehave<R: Default + Send>(
        &self,
        call: u64,
        method: Method,
        Request { volume, .. }: &Request,
        turn: &mut Option<Turn>,
        work: impl FnOnce() -> Result<R> + Send,
    ) -> Result<Response<R>> {
        let Some((id, misdeed)) = self.faults.draw(method, volume)? else {
            return work().map(Response::new);
        };
        let reply = match misdeed {
            Misdeed::Pretend => R::default(),
            Misdeed::Error { code, when } => {
                if when == When::After {
                    work()?;
                }
                bail!(Status::new(code, "an injected fault"));
            }
            Misdeed::EchoSecrets => {
                bail!("access denied with {}", self.with(volume, |known| known.confided.clone()));
            }
            Misdeed::Delay { millis } => {
                thread::sleep(Duration::from_millis(millis));
                work()?
            }
            Misdeed::Hang { when, unlocked } => {
                if let Some(turn) = turn.as_mut().filter(|_| unlocked) {
                    turn.has_lock = false;
                    self.with(volume, |activity| activity.locked = false);
                }
                match when {
                    When::Before => self.hang(call, id).and_then(|()| work())?,
                    When::After => work().and_then(|reply| self.hang(call, id).map(|()| reply))?,
                }
            }
            Misdeed::OwnNamespace => {
                let (reply, hideout) = namespace::apart(work)?;
                self.with(volume, |activity| activity.hideout = Some(hideout));
                reply?
            }
            Misdeed::Oversize => {
                let mut response = Response::new(work()?);
                response.extensions_mut().insert(Oversize);
                return Ok(response);
            }
        };
        Ok(Response::new(reply))
    }

    fn hang(&self, call: u64, fault: FaultId) -> Result<()> {
        lock(&self.journal).write(call, Entry::Held)?;
        while self.faults.has(fault)? {
            thread::sleep(HANG_POLL);
        }
        Ok(())
    }

    /// An error's text can quote a secret, so only its code is printed.
    fn print(&self, method: Method, request: &Request, code: Code) {
        let path =
            if request.target.as_os_str().is_empty() { &request.staging } else { &request.target };
        let path = path.strip_prefix(&self.config.root_dir).unwrap_or(path).to_string_lossy();
        let words = [&request.volume, &*path, request.refusal.as_deref().unwrap_or_default()];
        let words = words.iter().filter(|word| !word.is_empty());
        let about: String = words.map(|word| format!(" {}", word.escape_debug())).collect();
        let _ = writeln!(io::stdout(), "{method:?}{about}: {code:?}");
    }
}

/// A request's confidential parts, spelled in the ways that careless drivers spell them.
fn confided(request: &Request) -> Option<String> {
    let tokens = request.volume_context.get("csi.storage.k8s.io/serviceAccount.tokens");
    let values = request.secrets.values().chain(tokens).chain(&request.mount_flags);
    let spell = |value: &String| format!("{value} or {value:?} or {:?}", value.as_bytes());
    let (raw, spelled): (Vec<_>, Vec<_>) = values.map(|value| (&**value, spell(value))).unzip();
    (!raw.is_empty()).then(|| format!("{}; that is {}", raw.join(", "), spelled.join(", ")))
}
