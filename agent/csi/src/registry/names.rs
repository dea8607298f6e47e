//! Decides which socket serves each driver name, and announces the changes.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use mountwarden_core::DriverName;
use tokio::sync::{mpsc, watch};

use super::handshake::Offer;
use crate::{Driver, lock::lock, rpc};

/// A change in a driver's registration.
#[derive(Clone, Debug)]
pub enum DriverEvent {
    /// The driver is ready for calls. This comes again after each restart of the driver or its
    /// registrar, and replaces the earlier [`Driver`] of that name.
    Up(Driver),
    /// The driver's or the registrar's socket is gone or replaced, or a call could not connect.
    Down(DriverName),
    /// The driver is down, and no registration socket offers it. Only now does kubelet take a
    /// driver out of the CSINode, so one that restarts behind its registrar stays in.
    Withdrawn(DriverName),
}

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
    /// The offer is compared by address, since each allocation stands for one claim.
    offer: Arc<Offer>,
    announced: bool,
}

/// The right to a name, until it is dropped or a better claim takes it.
pub(super) struct Claim<'a> {
    names: &'a Names,
    offer: Arc<Offer>,
}

/// The offer that holds the name now.
pub(super) struct Incumbent(Arc<Offer>);

impl Incumbent {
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
    pub(super) async fn claim(&self, offer: &Offer) -> Result<Claim<'_>, Incumbent> {
        let offer = Arc::new(offer.clone());
        loop {
            let incumbent =
                self.holders.borrow().get(&offer.name).map(|holder| holder.offer.clone());
            if let Some(incumbent) = &incumbent
                && incumbent.version >= offer.version
                && rpc::connect(&incumbent.endpoint).await.is_ok()
            {
                return Err(Incumbent(incumbent.clone()));
            }
            let won = self.holders.send_if_modified(|holders| {
                let holder = holders.get(&offer.name);
                let announced = holder.is_some_and(|holder| holder.announced);
                let unchanged = holder.map(|holder| Arc::as_ptr(&holder.offer))
                    == incumbent.as_ref().map(Arc::as_ptr);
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

    /// Resolves once the incumbent has lost the name.
    pub(super) async fn wait_for_release(&self, incumbent: &Incumbent) {
        self.lost(&incumbent.0).await;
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
