//! The cluster's CSIDriver objects: from a watch while that works, and else one GET at a time.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::storage::v1::CSIDriver;
use kube::runtime::watcher::Event;
use tokio::sync::{mpsc, watch};

use super::{
    client::Client,
    message::Message,
    watch::{Change, Handler, follow},
};
use crate::{Options, objects::Driver, resolve::Read, task::Task};

/// How long lookups at boot wait for the first list, rather than each ask for itself.
const FIRST_LIST_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Drivers(watch::Receiver<Cache>);

#[derive(Default)]
enum Cache {
    #[default]
    Pending,
    Current(BTreeMap<String, Driver>),
    Unavailable,
}

impl Drivers {
    pub(super) fn start(
        client: &Client,
        options: &Options,
        messages: &mpsc::Sender<Message>,
    ) -> (Self, Task) {
        let (cache, reader) = watch::channel(Cache::default());
        let writer = CacheWriter { cache, listing: None, messages: messages.clone() };
        (Self(reader), Task::spawn(follow(client.clone(), None, options.watch_silence, writer)))
    }

    /// `Unread` while there is no working watch to keep the cache current.
    pub(super) fn cached(&self, name: &str) -> Read<Driver> {
        match &*self.0.borrow() {
            Cache::Current(drivers) => drivers.get(name).cloned().into(),
            Cache::Pending | Cache::Unavailable => Read::Unread,
        }
    }

    pub(super) async fn first_list(&self) {
        let mut cache = self.0.clone();
        let settled = cache.wait_for(|cache| !matches!(cache, Cache::Pending));
        let _ = tokio::time::timeout(FIRST_LIST_WITHIN, settled).await;
    }
}

struct CacheWriter {
    cache: watch::Sender<Cache>,
    listing: Option<BTreeMap<String, Driver>>,
    messages: mpsc::Sender<Message>,
}

impl CacheWriter {
    fn edit(&mut self, edit: impl FnOnce(&mut BTreeMap<String, Driver>)) {
        match &mut self.listing {
            Some(drivers) => edit(drivers),
            None => self.cache.send_modify(|cache| {
                if let Cache::Current(drivers) = cache {
                    edit(drivers);
                }
            }),
        }
    }
}

impl Handler<CSIDriver> for CacheWriter {
    async fn handle(&mut self, change: Change<CSIDriver>) {
        let name = |driver: &CSIDriver| driver.metadata.name.clone().unwrap_or_default();
        match change {
            Change::Event(Event::Init) => self.listing = Some(BTreeMap::new()),
            Change::Event(Event::InitApply(new) | Event::Apply(new)) => {
                self.edit(|all| drop(all.insert(name(&new), new.into())))
            }
            Change::Event(Event::Delete(old)) => {
                return self.edit(|all| drop(all.remove(&name(&old))));
            }
            Change::Event(Event::InitDone) => {
                self.cache.send_replace(Cache::Current(self.listing.take().unwrap_or_default()));
            }
            Change::Connected => return,
            Change::Failed(error) => {
                tracing::debug!("reading CSIDrivers one by one: {error}");
                self.cache.send_replace(Cache::Unavailable);
                return;
            }
        }
        if self.listing.is_none() {
            // It fails only once nobody reads the updates.
            let _ = self.messages.send(Message::DriversChanged).await;
        }
    }
}
