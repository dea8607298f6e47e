//! Follows one socket: registers the driver behind it, and does so again whenever it returns.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    select,
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Shared,
    greeting::{self, Offer, Setback},
    names::{Listing, Rival},
    watcher::{Stamp, Watcher},
};
use crate::{Driver, lock, rpc, secrecy::Scrubber};

/// No event says that a socket has begun to listen, so the first retries come quickly.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// A socket that has been away for less than this is only starting, and not worth a warning.
const QUIET_PAUSE: Duration = Duration::from_secs(1);
const HOOK_DEADLINE: Duration = Duration::from_secs(120);
const COMPLAINTS_MAX: usize = 1024;

pub(super) enum Source {
    /// A registration socket. The follower is stopped when it is removed or replaced.
    Registrar(PathBuf),
    /// A driver's own socket.
    Endpoint(PathBuf),
}

pub(super) struct Follower {
    shared: Arc<Shared>,
    source: Source,
    untried: Option<watch::Receiver<()>>,
    /// Whether the registrar's last news was of success.
    confirmed: bool,
    pause: Duration,
    /// The name that it has offered. This outlasts the driver's restarts.
    listing: Option<Listing>,
}

/// A driver's socket as it was before the driver was asked anything.
struct Sighting(PathBuf, Option<Stamp>);

impl Sighting {
    fn new(watcher: &Watcher, path: &Path) -> Self {
        Self(path.into(), watcher.socket_at(path))
    }

    async fn outdated(&self, watcher: &Watcher) {
        let mut changes = watcher.changes();
        while watcher.socket_at(&self.0) == self.1 {
            changes.next().await;
        }
    }
}

impl Follower {
    pub(super) fn new(
        shared: &Arc<Shared>,
        source: Source,
        untried: Option<watch::Receiver<()>>,
    ) -> Self {
        let shared = shared.clone();
        Self { shared, source, untried, confirmed: false, pause: FIRST_PAUSE, listing: None }
    }

    pub(super) async fn run(mut self) {
        let shared = self.shared.clone();
        loop {
            let (seen, offer) = match &self.source {
                Source::Endpoint(path) => (Sighting::new(&shared.watcher, path), None),
                Source::Registrar(path) => match greeting::ask_registrar(path).await {
                    Ok(Some(offer)) => {
                        (Sighting::new(&shared.watcher, &offer.endpoint), Some(offer))
                    }
                    Ok(None) => return tracing::debug!(socket = ?path, "not a CSI plugin"),
                    Err(setback) => {
                        self.back_off(setback).await;
                        continue;
                    }
                },
            };
            select! {
                biased;
                () = seen.outdated(&shared.watcher) => self.pause = FIRST_PAUSE,
                () = self.attempt(offer) => {}
            }
        }
    }

    fn socket(&self) -> &Path {
        let (Source::Registrar(path) | Source::Endpoint(path)) = &self.source;
        path
    }

    async fn attempt(&mut self, offer: Option<Offer>) {
        if let Err(setback) = self.serve(offer).await {
            self.back_off(setback).await;
        }
    }

    /// Registers the driver, and returns once it no longer is.
    async fn serve(&mut self, offer: Option<Offer>) -> Result<(), Setback> {
        let shared = self.shared.clone();
        let offer = match offer {
            Some(offer) => offer,
            None => greeting::ask_driver(self.socket()).await?,
        };
        self.listing = Some(shared.names.list(&offer.name));
        let memory = shared.memory.clone();
        let driver = Driver::describe(offer.name.clone(), &offer.endpoint, memory).await?;
        let claim = match shared.names.claim(&offer).await {
            Ok(claim) => claim,
            Err(rival) => return self.stand_by(&offer, rival).await,
        };
        timeout(HOOK_DEADLINE, (shared.hook)(&driver))
            .await
            .unwrap_or_else(|_| Err(format!("registration took more than {HOOK_DEADLINE:?}")))
            .map_err(|why| Setback::Refused(Scrubber::default().clean(&why)))?;
        self.confirm().await?;
        claim.announce(driver.clone());
        shared.complaints.forget(self.socket());
        (self.untried, self.pause) = (None, FIRST_PAUSE);
        select! {
            () = claim.lost() => {}
            () = died(&driver) => {}
        }
        Ok(())
    }

    /// Waits for the name to come free. A second way to the same driver is no conflict.
    async fn stand_by(&mut self, offer: &Offer, rival: Rival) -> Result<(), Setback> {
        let shared = self.shared.clone();
        if fs::canonicalize(rival.endpoint()).ok() == fs::canonicalize(&offer.endpoint).ok() {
            self.confirm().await?;
            self.untried = None;
            shared.names.outlast(&rival).await;
        } else {
            let why = format!(
                "{} is already registered at {:?}, with the same or a higher version",
                offer.name,
                rival.endpoint()
            );
            select! {
                () = self.back_off(Setback::Refused(why)) => {}
                () = shared.names.outlast(&rival) => {}
            }
        }
        Ok(())
    }

    fn registrar_to_tell(&self) -> Option<&Path> {
        (self.shared.notify && matches!(self.source, Source::Registrar(_))).then(|| self.socket())
    }

    async fn confirm(&mut self) -> Result<(), Setback> {
        if let Some(registrar) = self.registrar_to_tell().filter(|_| !self.confirmed) {
            greeting::tell_registrar(registrar, None).await?;
            self.confirmed = true;
        }
        Ok(())
    }

    async fn back_off(&mut self, setback: Setback) {
        match setback {
            Setback::Away(why) if self.pause < QUIET_PAUSE => {
                tracing::debug!(socket = ?self.socket(), "{why}");
            }
            Setback::Away(why) => self.shared.complaints.raise(self.socket(), why),
            Setback::Refused(why) => {
                self.shared.complaints.raise(self.socket(), why.clone());
                self.confirmed = false;
                if let Some(registrar) = self.registrar_to_tell() {
                    // The usual registrar exits on this news, without an answer.
                    let _ = greeting::tell_registrar(registrar, Some(&why)).await;
                }
                self.pause = self.pause.max(QUIET_PAUSE / 2);
            }
        }
        self.untried = None;
        sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }
}

/// A killed driver leaves its socket behind. That shows only when a call fails to connect.
async fn died(driver: &Driver) {
    loop {
        driver.missed().await;
        match rpc::connect(driver.endpoint()).await {
            // Its backlog is full: it lives.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => return,
            Ok(_) => {}
        }
    }
}

/// The last warning for each path. It outlives the socket, so a crash loop is logged once.
#[derive(Default)]
pub(super) struct Complaints(Mutex<BTreeMap<PathBuf, String>>);

impl Complaints {
    fn raise(&self, socket: &Path, why: String) {
        let mut last = lock(&self.0);
        if last.get(socket) != Some(&why) {
            tracing::warn!(?socket, "can't register a CSI driver: {why}");
            if last.len() >= COMPLAINTS_MAX {
                last.pop_first();
            }
            last.insert(socket.into(), why);
        }
    }

    fn forget(&self, socket: &Path) {
        lock(&self.0).remove(socket);
    }
}
