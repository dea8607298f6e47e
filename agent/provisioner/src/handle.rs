//! How others reach the provisioner: requests go in, and a report comes out.

use std::{collections::BTreeMap, sync::Arc};

use mountwarden_core::{DriverName, Failure, ObjectRef, PublishContext, VolumeHandle, VolumeSpec};
use mountwarden_csi::Controller;
use tokio::sync::{mpsc, oneshot, watch};

use crate::calls::unsent;

const STOPPING: &str = "the agent is stopping";

/// A handle to a [`Provisioner`](crate::Provisioner).
#[derive(Clone)]
pub struct Handle {
    pub(crate) requests: mpsc::UnboundedSender<Request>,
    pub(crate) report: watch::Receiver<Arc<Report>>,
}

pub(crate) enum Request {
    Attach(AttachRequest),
    Delete(String, oneshot::Sender<Result<bool, String>>),
}

pub(crate) struct AttachRequest {
    pub(crate) spec: Arc<VolumeSpec>,
    pub(crate) secret: Option<ObjectRef>,
    pub(crate) reply: oneshot::Sender<Result<Option<PublishContext>, Failure>>,
}

/// How the claims stand.
#[derive(Default)]
pub struct Report {
    /// Each claim that the manifests do not bind, and each whose volume has outlived it.
    pub claims: Vec<ClaimReport>,
    /// The controller of each registered driver that has one.
    pub controllers: BTreeMap<DriverName, Controller>,
    /// The records that can't be read, and the volumes that can't be detached.
    pub problems: Vec<String>,
}

/// How one claim stands.
pub struct ClaimReport {
    /// The claim.
    pub name: ObjectRef,
    /// How far it has got.
    pub state: ClaimState,
    /// The PersistentVolume's name.
    pub volume: Option<String>,
    /// The driver of a volume that the agent has asked for.
    pub driver: Option<DriverName>,
    /// That volume's handle.
    pub handle: Option<VolumeHandle>,
    /// Why it is not bound, or why its volume is still there.
    pub reason: Option<String>,
}

/// How far a claim has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    /// It has no volume to use.
    Pending,
    /// It has one.
    Bound,
    /// It has gone, or names another volume, and the volume that was created for it is kept.
    Released,
    /// That volume is being deleted.
    Deleting,
}

impl Handle {
    /// How the claims stand now.
    pub fn report(&self) -> Arc<Report> {
        self.report.borrow().clone()
    }

    /// Attaches a volume to this node, if its driver asks for that. It is detached once nothing of
    /// it is left here. `None` means that the driver has no controller.
    pub async fn attach(
        &self,
        spec: Arc<VolumeSpec>,
        secret: Option<ObjectRef>,
    ) -> Result<Option<PublishContext>, Failure> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(Request::Attach(AttachRequest { spec, secret, reply }));
        answer.await.unwrap_or_else(|_| Err(unsent(STOPPING)))
    }

    /// Deletes a released volume, by its name or its handle, whatever its class says. Returns false
    /// if the driver never said that it had created the volume, which is then only forgotten.
    /// Returns `None` if the agent stops first, and the volume may or may not have been deleted.
    pub async fn delete(&self, volume: String) -> Option<Result<bool, String>> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(Request::Delete(volume, reply));
        answer.await.ok()
    }
}
