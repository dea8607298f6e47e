//! The current problems. Each is logged when it begins and when it ends, not while it lasts.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use crate::task::lock;

/// One message for each topic that has gone wrong.
#[derive(Clone, Default)]
pub(crate) struct Problems(Arc<Mutex<BTreeMap<String, String>>>);

impl Problems {
    pub(crate) fn raise(&self, topic: &str, message: impl ToString) {
        let message = message.to_string();
        if lock(&self.0).insert(topic.to_owned(), message.clone()).is_none() {
            tracing::warn!("{message}");
        }
    }

    pub(crate) fn clear(&self, topic: &str) {
        if let Some(message) = lock(&self.0).remove(topic) {
            tracing::info!("no longer a problem: {message}");
        }
    }

    /// Makes `messages` the only problems, each a topic of its own.
    pub(crate) fn replace(&self, messages: &[String]) {
        for stale in self.list().iter().filter(|old| !messages.contains(old)) {
            self.clear(stale);
        }
        for message in messages {
            self.raise(message, message);
        }
    }

    pub(crate) fn list(&self) -> Vec<String> {
        lock(&self.0).values().cloned().collect()
    }
}
