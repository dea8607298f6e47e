//! The state that all followers share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;

use super::{names::Names, watcher::Watcher};
use crate::{Driver, lock::lock, secrecy::SentSecrets};

const WARNINGS_MAX: usize = 1024;
/// node-driver-registrar exits when it is refused, and kubelet starts it again within five minutes.
const CURRENT_FOR: Duration = Duration::from_secs(360);

type Hook = Box<dyn Fn(&Driver) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

pub(super) struct Shared {
    pub(super) notify: bool,
    pub(super) hook: Hook,
    pub(super) watcher: Watcher,
    pub(super) names: Arc<Names>,
    pub(super) sent_secrets: Arc<SentSecrets>,
    pub(super) warnings: RegistrationFailures,
}

/// Why each socket's driver was last not registered. It outlives the socket, so a crash loop is
/// logged once.
#[derive(Clone, Default)]
pub struct RegistrationFailures(Arc<Mutex<BTreeMap<PathBuf, (String, Instant)>>>);

impl RegistrationFailures {
    pub(super) fn raise(&self, socket: &Path, why: String) {
        let mut last = lock(&self.0);
        if last.get(socket).is_none_or(|(last, _)| *last != why) {
            tracing::warn!(?socket, "can't register a CSI driver: {why}");
            if last.len() >= WARNINGS_MAX {
                last.pop_first();
            }
        }
        last.insert(socket.into(), (why, Instant::now()));
    }

    /// Each socket that has failed lately, and why.
    pub fn all(&self) -> Vec<(PathBuf, String)> {
        let failures = lock(&self.0);
        let recent = failures.iter().filter(|(_, (_, at))| at.elapsed() < CURRENT_FOR);
        recent.map(|(socket, (why, _))| (socket.clone(), why.clone())).collect()
    }

    pub(super) fn forget(&self, socket: &Path) {
        lock(&self.0).remove(socket);
    }
}
