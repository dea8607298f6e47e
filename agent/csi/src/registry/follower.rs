//! Follows one socket: registers the driver behind it, and does so again whenever it returns.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{
    select,
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    handshake::{self, Offer, RegistrationError},
    names::{Incumbent, Listing},
    shared::Shared,
    watcher::{SocketId, Watcher},
};
use crate::{Driver, rpc, secrecy::Scrubber};

/// No event says that a socket has begun to listen, so the first retries come quickly.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// A socket that has been unreachable for less than this is only starting, and gets no warning.
const QUIET_PAUSE: Duration = Duration::from_secs(1);
const HOOK_DEADLINE: Duration = Duration::from_secs(120);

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
    /// Whether the registrar was last told of success.
    confirmed: bool,
    pause: Duration,
    /// The name that the socket has offered. It outlasts the driver's restarts.
    listing: Option<Listing>,
}

/// A driver's socket as it was before the driver was asked anything.
struct SocketVersion(PathBuf, Option<SocketId>);

impl SocketVersion {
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
                Source::Endpoint(path) => (SocketVersion::new(&shared.watcher, path), None),
                Source::Registrar(path) => match handshake::ask_registrar(path).await {
                    Ok(Some(offer)) => {
                        (SocketVersion::new(&shared.watcher, &offer.endpoint), Some(offer))
                    }
                    Ok(None) => return tracing::debug!(socket = ?path, "not a CSI plugin"),
                    Err(error) => {
                        self.back_off(error).await;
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
        if let Err(error) = self.serve(offer).await {
            self.back_off(error).await;
        }
    }

    /// Registers the driver, and returns once it is no longer registered.
    async fn serve(&mut self, offer: Option<Offer>) -> Result<(), RegistrationError> {
        let shared = self.shared.clone();
        let offer = match offer {
            Some(offer) => offer,
            None => handshake::ask_driver(self.socket()).await?,
        };
        self.listing = Some(shared.names.list(&offer.name));
        let sent_secrets = shared.sent_secrets.clone();
        let driver = Driver::describe(offer.name.clone(), &offer.endpoint, sent_secrets).await?;
        let claim = match shared.names.claim(&offer).await {
            Ok(claim) => claim,
            Err(incumbent) => return self.stand_by(&offer, incumbent).await,
        };
        timeout(HOOK_DEADLINE, (shared.hook)(&driver))
            .await
            .unwrap_or_else(|_| Err(format!("registration took more than {HOOK_DEADLINE:?}")))
            .map_err(|why| RegistrationError::Refused(Scrubber::default().clean(&why)))?;
        self.confirm().await?;
        claim.announce(driver.clone());
        shared.warnings.forget(self.socket());
        (self.untried, self.pause) = (None, FIRST_PAUSE);
        select! {
            () = claim.lost() => {}
            () = died(&driver) => {}
        }
        Ok(())
    }

    /// Waits for the name to come free. A second socket for the same driver is no conflict.
    async fn stand_by(
        &mut self,
        offer: &Offer,
        incumbent: Incumbent,
    ) -> Result<(), RegistrationError> {
        let shared = self.shared.clone();
        if fs::canonicalize(incumbent.endpoint()).ok() == fs::canonicalize(&offer.endpoint).ok() {
            self.confirm().await?;
            self.untried = None;
            shared.names.wait_for_release(&incumbent).await;
        } else {
            let why = format!(
                "{} is already registered at {:?}, with the same or a higher version",
                offer.name,
                incumbent.endpoint()
            );
            select! {
                () = self.back_off(RegistrationError::Refused(why)) => {}
                () = shared.names.wait_for_release(&incumbent) => {}
            }
        }
        Ok(())
    }

    fn registrar_to_notify(&self) -> Option<&Path> {
        (self.shared.notify && matches!(self.source, Source::Registrar(_))).then(|| self.socket())
    }

    async fn confirm(&mut self) -> Result<(), RegistrationError> {
        if let Some(registrar) = self.registrar_to_notify().filter(|_| !self.confirmed) {
            handshake::notify_registrar(registrar, None).await?;
            self.confirmed = true;
        }
        Ok(())
    }

    async fn back_off(&mut self, error: RegistrationError) {
        match error {
            RegistrationError::Unreachable(why) if self.pause < QUIET_PAUSE => {
                tracing::debug!(socket = ?self.socket(), "{why}");
            }
            RegistrationError::Unreachable(why) => self.shared.warnings.raise(self.socket(), why),
            RegistrationError::Refused(why) => {
                self.shared.warnings.raise(self.socket(), why.clone());
                self.confirmed = false;
                if let Some(registrar) = self.registrar_to_notify() {
                    // node-driver-registrar exits on a refusal, without an answer.
                    let _ = handshake::notify_registrar(registrar, Some(&why)).await;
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
        driver.connect_failed().await;
        match rpc::connect(driver.endpoint()).await {
            // The driver's backlog is full, so it is alive.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => return,
            Ok(_) => {}
        }
    }
}
