//! The API server as an origin, and everything that is written back to it.

mod backoff;
mod client;
mod condition;
mod config;
mod drivers;
pub(crate) mod events;
mod expansion;
mod in_use;
mod lease;
mod lookup;
mod message;
mod path;
mod pods;
mod populator;
mod progress;
mod queries;
mod registrar;
mod tokens;
mod watch;

use k8s_openapi::api::{core::v1::Secret, storage::v1::VolumeAttachment};
use mountwarden_core::{ObjectRef, Update, VolumeId};
use tokio::sync::mpsc;

pub(crate) use self::{client::Client, registrar::Registration};
pub use self::{
    condition::{NodeCondition, remove_conditions},
    lease::LiveLease,
    queries::NodeStatus,
};
use self::{
    drivers::Drivers, events::Events, in_use::InUse, lookup::Lookups, message::Message, path::Path,
    populator::Populator, registrar::Registrar, tokens::Tokens,
};
use crate::{ApiError, Error, Options, problems::Problems, resolve::Resolver, task::Task};

/// The handles of the tasks that talk to one API server.
pub(crate) struct Api {
    pub(crate) write_status: bool,
    pub(crate) events: Events,
    pub(crate) in_use: InUse,
    pub(crate) registrar: Registrar,
    pub(crate) tokens: Tokens,
    pub(crate) client: Client,
    messages: mpsc::Sender<Message>,
    _tasks: [Task; 5],
}

impl Api {
    pub(crate) fn start(
        client: Client,
        options: &Options,
        problems: &Problems,
        updates: &mpsc::Sender<Update>,
    ) -> Self {
        let (node, write_status) = (&options.node, options.write_status);
        let (messages, inbox) = mpsc::channel(256);
        let (events, events_task) = Events::start(&client, node, options.event_period);
        let (in_use, in_use_task) = InUse::start(&client, node, problems, updates);
        let (drivers, drivers_task) = Drivers::start(&client, options, &messages);
        let tokens = Tokens::new(&client);
        let lookups = Lookups::new(
            &client,
            node,
            drivers,
            Resolver { selinux: options.selinux },
            write_status.then(|| events.clone()),
            &messages,
        );
        let populator = Populator::new(lookups, options, &tokens, updates);
        let pods = pods::follow_pods(client.clone(), options, problems.clone(), messages.clone());
        let (pods_task, populator_task) = (Task::spawn(pods), Task::spawn(populator.run(inbox)));
        Self {
            write_status,
            events,
            in_use,
            registrar: Registrar::new(&client, node, problems),
            tokens,
            client,
            messages,
            _tasks: [events_task, in_use_task, drivers_task, pods_task, populator_task],
        }
    }

    pub(crate) async fn attachment(
        &self,
        volume: &VolumeId,
        name: &str,
    ) -> Result<Option<VolumeAttachment>, Error> {
        if self.write_status {
            self.in_use.listed(volume).await?;
        }
        Ok(self.client.find(&Path::global::<VolumeAttachment>(name)).await?)
    }

    pub(crate) fn node_condition(&self, node: &str, problems: &Problems) -> NodeCondition {
        NodeCondition::start(&self.client, node, problems)
    }

    pub(crate) async fn secret(&self, name: &ObjectRef) -> Result<Option<Secret>, ApiError> {
        self.client.find(&Path::namespaced::<Secret>(name)).await
    }

    pub(crate) async fn resized(&self, claim: &ObjectRef, bytes: u64) -> Result<(), ApiError> {
        if self.write_status {
            expansion::record(&self.client, claim, bytes).await?;
            // It fails only once nobody reads the updates.
            let _ = self.messages.send(Message::Resized(claim.clone(), bytes)).await;
        }
        Ok(())
    }

    pub(crate) async fn live_lease(&self, node: &str) -> Result<Option<LiveLease>, ApiError> {
        lease::live(&self.client, node).await
    }
}
