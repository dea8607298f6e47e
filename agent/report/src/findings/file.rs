//! The origins of findings, kept in `<state-dir>/findings.json` for the next run.
//!
//! Nothing is decided by them, so a file that can't be read is ignored.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_state::findings::{self as stored, Origins};
use mountwarden_trace::Escaped;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tracing::warn;

/// The rest after a write, for each finding in it.
const REST: Duration = Duration::from_millis(1);
/// The pause before a write that has failed is repeated.
const RETRY: Duration = Duration::from_secs(5);

/// Returns what the last run left, and a sender whose latest value is written in the background.
pub(super) fn open(state_dir: &Path, root: &Path) -> (Origins, watch::Sender<Origins>) {
    let path = state_dir.join("findings.json");
    let earlier = stored::read(&path, root).unwrap_or_else(|error| {
        warn!("findings start afresh, since {path:?} can't be used: {}", Escaped(error));
        Origins::new()
    });
    let (writer, latest) = watch::channel(Origins::new());
    tokio::spawn(write_each(path, root.into(), latest));
    (earlier, writer)
}

/// Warns once for each spell of failures.
async fn write_each(path: PathBuf, root: PathBuf, mut latest: watch::Receiver<Origins>) {
    let mut failing = false;
    while latest.changed().await.is_ok() {
        let (origins, file, root) =
            (latest.borrow_and_update().clone(), path.clone(), root.clone());
        let rest = REST * origins.len().try_into().unwrap_or(u32::MAX);
        let Ok(written) = spawn_blocking(move || stored::write(&file, &root, origins)).await else {
            return;
        };
        if let Some(error) = written.as_ref().err().filter(|_| !failing) {
            warn!("findings will lose their start and cause at a restart: {path:?}: {error}");
        }
        failing = written.is_err();
        if failing {
            latest.mark_changed();
        }
        sleep(if failing { rest + RETRY } else { rest }).await;
    }
}
