//! Decides which socket serves each driver name, and announces the changes.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use mountwarden_core::DriverName;
use tokio::sync::{mpsc, watch};

use super::{DriverEvent, greeting::Offer};
use crate::{Driver, lock, rpc};

pub(super) struct Names {
    holders: watch::Sender<BTreeMap<DriverName, Holder>>,
    events: Mutex<Option<mpsc::Sender<DriverEvent>>>,
    /// How many sockets offer each name, whether or not its driver answers.
    listings: Mutex<BTreeMap<DriverName, usize>>,
}

/// One socket's offer of a name. The last to be dropped withdraws the driver.
pub(super) struct Listing {
    names: Arc<Names>,
    name: DriverName,
}

struct Holder {
    /// Compared by address: it stands for one claim.
    offer: Arc<Offer>,
    announced: bool,
}

/// The right to a name, until it is dropped or a better claim takes it.
pub(super) struct Claim<'a> {
    names: &'a Names,
    offer: Arc<Offer>,
}

/// The offer that has the name.
pub(super) struct Rival(Arc<Offer>);

impl Rival {
    pub(super) fn endpoint(&self) -> &PathBuf {
        &self.0.endpoint
    }
}

impl Names {
    pub(super) fn new(events: mpsc::Sender<DriverEvent>) -> Self {
        let events = Mutex::new(Some(events));
        Self { holders: watch::Sender::default(), events, listings: Mutex::default() }
    }

    pub(super) fn list(self: &Arc<Self>, name: &DriverName) -> Listing {
        *lock(&self.listings).entry(name.clone()).or_default() += 1;
        Listing { names: self.clone(), name: name.clone() }
    }

    /// Ends the stream of events.
    pub(super) fn silence(&self) {
        lock(&self.events).take();
    }

    /// As in kubelet, only a higher version takes a name from its holder. Unlike there, a holder
    /// that no longer listens keeps nobody out.
    pub(super) async fn claim(&self, offer: &Offer) -> Result<Claim<'_>, Rival> {
        let offer = Arc::new(offer.clone());
        loop {
            let rival = self.holders.borrow().get(&offer.name).map(|holder| holder.offer.clone());
            if let Some(rival) = &rival
                && rival.version >= offer.version
                && rpc::connect(&rival.endpoint).await.is_ok()
            {
                return Err(Rival(rival.clone()));
            }
            let won = self.holders.send_if_modified(|holders| {
                let holder = holders.get(&offer.name);
                let announced = holder.is_some_and(|holder| holder.announced);
                let unchanged = holder.map(|holder| Arc::as_ptr(&holder.offer))
                    == rival.as_ref().map(Arc::as_ptr);
                if unchanged {
                    holders.insert(offer.name.clone(), Holder { offer: offer.clone(), announced });
                }
                unchanged
            });
            if won {
                return Ok(Claim { names: self, offer });
            }
        }
    }

    /// Resolves once the rival has lost the name.
    pub(super) async fn outlast(&self, rival: &Rival) {
        self.lost(&rival.0).await;
    }

    async fn lost(&self, offer: &Arc<Offer>) {
        let _ = self.holders.subscribe().wait_for(|holders| !holds(holders, offer)).await;
    }

    /// Called with the holders or listings locked, so that events come in the order of the changes.
    fn send(&self, event: DriverEvent) {
        let Some(events) = &*lock(&self.events) else { return };
        match &event {
            DriverEvent::Up(driver) => {
                tracing::info!(driver = %driver.name(), endpoint = ?driver.endpoint(), "driver up");
            }
            DriverEvent::Down(driver) => tracing::info!(%driver, "driver down"),
            DriverEvent::Withdrawn(driver) => tracing::debug!(%driver, "driver withdrawn"),
        }
        let _ = events.try_send(event);
    }
}

fn holds(holders: &BTreeMap<DriverName, Holder>, offer: &Arc<Offer>) -> bool {
    holders.get(&offer.name).is_some_and(|holder| Arc::ptr_eq(&holder.offer, offer))
}

impl Claim<'_> {
    pub(super) fn announce(&self, driver: Driver) {
        self.names.holders.send_if_modified(|holders| {
            if holds(holders, &self.offer) {
                holders.entry(driver.name().clone()).and_modify(|holder| holder.announced = true);
                self.names.send(DriverEvent::Up(driver));
            }
            false
        });
    }

    /// Resolves once another claim has taken the name.
    pub(super) async fn lost(&self) {
        self.names.lost(&self.offer).await;
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut listings = lock(&self.names.listings);
        match listings.get_mut(&self.name) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                listings.remove(&self.name);
                self.names.send(DriverEvent::Withdrawn(self.name.clone()));
            }
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.names.holders.send_if_modified(|holders| {
            let held = holds(holders, &self.offer);
            if held && holders.remove(&self.offer.name).is_some_and(|holder| holder.announced) {
                self.names.send(DriverEvent::Down(self.offer.name.clone()));
            }
            held
        });
    }
}
