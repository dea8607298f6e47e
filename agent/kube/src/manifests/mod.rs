//! A folder of manifests as an origin.
//!
//! `watcher` says when to scan, and `folder` reads what changed. `yaml`, `decode` and `parse` turn
//! a file into objects, `catalog` joins those of all files, and `populator` sends the result.
//! `workloads`, `binder` and `class` do the part of a cluster's controllers.

mod binder;
mod catalog;
mod class;
mod debounce;
mod decode;
mod encoding;
mod error;
mod folder;
mod kinds;
mod matching;
mod mount_check;
mod parse;
mod populator;
mod validate;
mod watcher;
mod workloads;
mod yaml;

use std::{path::Path, sync::Arc};

use k8s_openapi::api::{core::v1::Secret, storage::v1::VolumeAttachment};
use mountwarden_core::{ObjectRef, Update, VolumeId};
use tokio::sync::{mpsc, watch};

use self::{catalog::Catalog, folder::Folder, populator::Populator};
use crate::{
    Error, Options,
    claims::{Bindings, Claims, Unattached},
    problems::Problems,
    task::Task,
};

/// The handle of the task that follows one folder.
pub(crate) struct Manifests {
    catalog: watch::Receiver<Arc<Catalog>>,
    pub(crate) claims: watch::Receiver<Arc<Claims>>,
    bindings: watch::Sender<Arc<Bindings>>,
    resized: mpsc::UnboundedSender<(ObjectRef, u64)>,
    _task: Task,
}

impl Manifests {
    pub(crate) fn start(
        path: &Path,
        options: &Options,
        problems: &Problems,
        updates: &mpsc::Sender<Update>,
    ) -> Result<Self, Error> {
        let fail = |cause| Error::Folder { path: path.to_owned(), cause };
        let folder = Folder::open(path, options.state_dir.as_deref()).map_err(fail)?;
        let signal = folder.signal().map_err(fail)?;
        let (publisher, catalog) = watch::channel(Arc::default());
        let (resized, sizes) = mpsc::unbounded_channel();
        let bindings = watch::Sender::new(Arc::new(options.bindings.clone()));
        let populator = Populator::new(options, problems, updates, publisher, bindings.subscribe());
        let claims = populator.claims.subscribe();
        let _task = Task::spawn(populator.run(folder, signal, sizes));
        Ok(Self { catalog, claims, bindings, resized, _task })
    }

    pub(crate) fn bind(&self, bindings: Bindings) {
        if **self.bindings.borrow() != bindings {
            self.bindings.send_replace(Arc::new(bindings));
        }
    }

    pub(crate) fn provisioner_secret(&self, id: &VolumeId) -> Option<ObjectRef> {
        self.catalog.borrow().provisioner_secret(id).cloned()
    }

    pub(crate) fn skipped(&self) -> Vec<String> {
        self.catalog.borrow().skipped.clone()
    }

    pub(crate) async fn unattached(&self, id: &VolumeId, name: &str) -> Option<Unattached> {
        let catalog = self.catalog().await;
        catalog
            .attachment(id, name)
            .is_none()
            .then(|| Unattached { secret: catalog.attach_secret(id) })
    }

    pub(crate) async fn attachment(&self, id: &VolumeId, name: &str) -> Option<VolumeAttachment> {
        self.catalog().await.attachment(id, name).cloned()
    }

    pub(crate) async fn secret(&self, name: &ObjectRef) -> Option<Secret> {
        self.catalog().await.secret(name).cloned()
    }

    pub(crate) fn resized(&self, claim: &ObjectRef, bytes: u64) {
        // It fails only once nobody reads the updates.
        let _ = self.resized.send((claim.clone(), bytes));
    }

    /// Waits for the first scan of the folder.
    async fn catalog(&self) -> Arc<Catalog> {
        let mut catalog = self.catalog.clone();
        let _ = catalog.changed().await;
        catalog.borrow().clone()
    }
}

/// Parses the content of one file, for fuzzing. It gives a dump of the objects, less their
/// secrets, or else the error that a user would see.
pub fn check_manifest(content: &[u8]) -> Result<String, String> {
    let parsed = parse::parse(content).map_err(|error| error.to_string())?;
    let parsed = parsed.map_err(|error| error.to_string())?;
    Ok(parsed
        .objects
        .iter()
        .chain(&parsed.generated)
        .map(|(key, object)| format!("{key}: {object:?}\n"))
        .collect())
}
