//! The state that all followers share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use futures::future::BoxFuture;

use super::{names::Names, watcher::Watcher};
use crate::{Driver, lock::lock, secrecy::SentSecrets};

const WARNINGS_MAX: usize = 1024;

type Hook = Box<dyn Fn(&Driver) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

pub(super) struct Shared {
    pub(super) notify: bool,
    pub(super) hook: Hook,
    pub(super) watcher: Watcher,
    pub(super) names: Arc<Names>,
    pub(super) sent_secrets: Arc<SentSecrets>,
    pub(super) warnings: Warnings,
}

/// The last warning for each path. It outlives the socket, so a crash loop is logged once.
#[derive(Default)]
pub(super) struct Warnings(Mutex<BTreeMap<PathBuf, String>>);

impl Warnings {
    pub(super) fn raise(&self, socket: &Path, why: String) {
        let mut last = lock(&self.0);
        if last.get(socket) != Some(&why) {
            tracing::warn!(?socket, "can't register a CSI driver: {why}");
            if last.len() >= WARNINGS_MAX {
                last.pop_first();
            }
            last.insert(socket.into(), why);
        }
    }

    pub(super) fn forget(&self, socket: &Path) {
        lock(&self.0).remove(socket);
    }
}
