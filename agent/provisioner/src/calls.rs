//! The tasks that write a record and call a controller. Each says what the record has become.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use mountwarden_core::{
    DriverName, Effect, Failure, ObjectRef, PublishContext, SecretMap, VolumeHandle, VolumeSpec,
};
use mountwarden_csi::{Controller, Driver, Exchange, NewVolume};
use mountwarden_kube::{
    Source,
    claims::{Claims, Provision, Provisioned},
};
use tokio::sync::mpsc;

use crate::{
    format::EntryV1,
    record::{Attachment, Known, Record},
    store::{Key, Store},
};

/// A shorter value of a Secret is more likely a plain word than the secret, where it turns up.
const SHORTEST_SECRET: usize = 6;

/// A call to a controller that has ended, for the trace.
pub struct ControllerCall {
    /// As CSI names it.
    pub method: &'static str,
    /// The driver that was called.
    pub driver: DriverName,
    /// The volume's handle, unless it was still to be created.
    pub handle: Option<VolumeHandle>,
    /// The claim and the PersistentVolume's name, for a call that creates or deletes.
    pub claim: Option<(ObjectRef, String)>,
    /// What was sent, and what came back.
    pub exchange: Exchange,
    /// Why it failed, if it did.
    pub failure: Option<Failure>,
    /// How long it took.
    pub duration: Duration,
}

/// What all tasks share.
pub(crate) struct Tools {
    pub(crate) source: Source,
    pub(crate) store: Store,
    pub(crate) endpoints: Vec<PathBuf>,
    pub(crate) deadline: Duration,
    pub(crate) calls: mpsc::UnboundedSender<ControllerCall>,
}

/// One task's driver, with its registration on the node if it has one.
pub(crate) struct Task {
    pub(crate) tools: Arc<Tools>,
    pub(crate) name: DriverName,
    pub(crate) driver: Option<Driver>,
}

/// A failure that has not reached the driver.
pub(crate) fn unsent(why: impl ToString) -> Failure {
    Failure::new(Effect::None, why.to_string())
}

impl Tools {
    /// Changes `record` only once the disk has the change.
    pub(crate) async fn record(
        &self,
        claim: &ObjectRef,
        record: &mut Option<Record>,
        new: Option<Record>,
    ) -> Result<(), Failure> {
        let entry = new.as_ref().map(|new| EntryV1::of_claim(claim, new));
        self.store.put(&Key::Claim(claim.clone()), entry).await.map_err(unsent)?;
        *record = new;
        Ok(())
    }
}

impl Task {
    pub(crate) async fn find_controller(&self) -> Result<Option<Controller>, Failure> {
        let found = Controller::find(
            &self.name,
            &self.tools.endpoints,
            self.driver.as_ref().map(Driver::endpoint),
        );
        found.await.map_err(|failure| unsent(failure.message))
    }

    async fn controller(&self) -> Result<Controller, Failure> {
        let why = format!(
            "the socket of {} has no Controller service; give --csi-controller-endpoint",
            self.name
        );
        self.find_controller().await?.ok_or(unsent(why))
    }

    fn registered(&self) -> Result<&Driver, Failure> {
        self.driver
            .as_ref()
            .ok_or_else(|| unsent(format!("the driver {} is not registered", self.name)))
    }

    async fn secrets(&self, name: Option<&ObjectRef>) -> Result<SecretMap, Failure> {
        match name {
            Some(name) => self.tools.source.secret(name).await.map_err(unsent),
            None => Ok(SecretMap::new()),
        }
    }

    async fn traced<T>(
        &self,
        method: &'static str,
        handle: Option<&VolumeHandle>,
        claim: Option<(&ObjectRef, &Provision)>,
        call: impl Future<Output = (Result<T, Failure>, Exchange)>,
    ) -> Result<T, Failure> {
        let began = Instant::now();
        let (result, exchange) = call.await;
        _ = self.tools.calls.send(ControllerCall {
            method,
            driver: self.name.clone(),
            handle: handle.cloned(),
            claim: claim.map(|(claim, asked)| (claim.clone(), asked.name.clone())),
            exchange,
            failure: result.as_ref().err().cloned(),
            duration: began.elapsed(),
        });
        result
    }

    /// For a volume that has been created, this only fetches the attributes that were not stored.
    pub(crate) async fn create(
        &self,
        claim: &ObjectRef,
        record: &mut Option<Record>,
        asked: Provision,
    ) -> Result<(), Failure> {
        let (tools, controller) = (&self.tools, self.controller().await?);
        if !controller.creates() {
            return Err(unsent(format!("the driver {} does not create volumes", self.name)));
        }
        let topology = match controller.has_topology() {
            true => self.registered()?.node_info().topology.clone(),
            false => Default::default(),
        };
        let secrets = self.secrets(asked.secrets.get("provisioner")).await?;
        let earlier = match &record {
            Some(Record::Created(made)) => Some(made.value.handle.clone()),
            _ => None,
        };
        if earlier.is_none() {
            let creating = Record::Creating(Known::whole(asked.clone()));
            tools.record(claim, record, Some(creating)).await?;
        }
        let new = NewVolume {
            name: &asked.name,
            required_bytes: asked.bytes,
            limit_bytes: asked.limit_bytes,
            access: &asked.access,
            mode: asked.mode,
            fs_type: &asked.fs_type,
            mount_flags: &asked.mount_options,
            parameters: &asked.parameters,
            topology,
        };
        let call = controller.create(new, &secrets, tools.deadline);
        let made = self.traced("CreateVolume", None, Some((claim, &asked)), call).await?;
        if let Some(earlier) = earlier.filter(|earlier| *earlier != made.handle) {
            let why = format!(
                "CreateVolume gave the volume {} in place of {earlier}, and it is not used",
                made.handle
            );
            return Err(Failure::new(Effect::Ended, why));
        }
        let (bytes, attaches) = (made.bytes.unwrap_or(asked.bytes), controller.attaches());
        let made = Provisioned {
            provision: asked,
            handle: made.handle,
            bytes,
            attributes: made.attributes,
            attaches,
        };
        let sent = Vec::from_iter(
            secrets.values().map(|it| it.expose().trim()).filter(|it| it.len() >= SHORTEST_SECRET),
        );
        let repeating = made
            .attributes
            .iter()
            .filter(|(_, it)| sent.iter().any(|sent| it.expose().contains(sent)));
        let made = Known {
            secret_keys: repeating.map(|(key, _)| key.clone()).collect(),
            ..Known::whole(made)
        };
        // The volume exists, whatever becomes of this write.
        let written = tools.record(claim, record, Some(Record::Created(made))).await;
        written.map_err(|failure| Failure { effect: Effect::Unknown, ..failure })
    }

    pub(crate) async fn delete(
        &self,
        claim: &ObjectRef,
        record: &mut Option<Record>,
        made: Known<Provisioned>,
    ) -> Result<(), Failure> {
        let (tools, controller, volume) =
            (&self.tools, self.controller().await?, made.value.clone());
        let secrets = self.secrets(volume.provision.secrets.get("provisioner")).await?;
        tools.record(claim, record, Some(Record::Deleting(made))).await?;
        let is_wanted =
            |claims: &Claims| claims.unbound.contains_key(claim) || claims.names(&volume);
        if tools.source.claims().is_some_and(|claims| is_wanted(&claims.borrow())) {
            return Err(unsent("a manifest names it again"));
        }
        let call = controller.delete(&volume.handle, &secrets, tools.deadline);
        self.traced("DeleteVolume", Some(&volume.handle), Some((claim, &volume.provision)), call)
            .await?;
        tools.record(claim, record, None).await
    }

    /// `None` if the driver has no controller, so that only a VolumeAttachment can attach it.
    pub(crate) async fn attach(
        &self,
        record: &mut Option<Attachment>,
        spec: &VolumeSpec,
        secret: Option<ObjectRef>,
    ) -> Result<Option<PublishContext>, Failure> {
        let Some(controller) = self.find_controller().await? else { return Ok(None) };
        if !controller.attaches() {
            return Ok(Some(PublishContext::new()));
        }
        let (node_id, secrets) =
            (&self.registered()?.node_info().node_id, self.secrets(secret.as_ref()).await?);
        let attachment = Attachment { volume: spec.id.clone(), node_id: node_id.clone(), secret };
        let entry = EntryV1::of_attachment(&attachment);
        self.tools
            .store
            .put(&Key::Attachment(spec.id.clone()), Some(entry))
            .await
            .map_err(unsent)?;
        *record = Some(attachment);
        let call = async {
            let (result, mut exchange) =
                controller.attach(spec, node_id, &secrets, self.tools.deadline).await;
            exchange.hide(&self.tools.source.provisioner_secrets(&spec.id).await);
            (result, exchange)
        };
        self.traced("ControllerPublishVolume", Some(&spec.id.handle), None, call).await.map(Some)
    }

    pub(crate) async fn detach(
        &self,
        Attachment { volume, node_id, secret }: &Attachment,
    ) -> Result<(), Failure> {
        let controller = self.controller().await?;
        if controller.attaches() {
            let secrets = self.secrets(secret.as_ref()).await?;
            let call = controller.detach(&volume.handle, node_id, &secrets, self.tools.deadline);
            self.traced("ControllerUnpublishVolume", Some(&volume.handle), None, call).await?;
        }
        self.tools.store.put(&Key::Attachment(volume.clone()), None).await.map_err(unsent)
    }
}
