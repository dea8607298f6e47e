//! Finds the drivers of this node, and says when each comes and goes.
//!
//! Each socket has a task of its own, its follower, so a peer that hangs delays no other.

mod follower;
mod handshake;
mod names;
mod shared;
mod watcher;

use std::{
    collections::BTreeMap,
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::{self, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    task::{AbortHandle, JoinHandle, JoinSet},
    time::{Instant, timeout_at},
};

use self::{
    follower::{Follower, Source},
    names::Names,
    shared::Shared,
    watcher::{SocketId, Watcher},
};
pub use self::{names::DriverEvent, shared::RegistrationFailures};
use crate::{Driver, secrecy::SentSecrets};

/// How long [`Registry::settled`] waits for a peer that does not answer.
const SETTLE_LIMIT: Duration = Duration::from_secs(2);

/// Where to look for drivers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// The directory of registration sockets, `<root>/plugins_registry`. It need not exist yet.
    pub registry_dir: PathBuf,
    /// The sockets of drivers that have no registrar. They need not exist yet.
    pub endpoints: Vec<PathBuf>,
    /// Whether to act as the node's registry: create the directory, and tell each registrar how its
    /// registration went. Beside kubelet this must be off, since a refused registrar exits.
    pub notify: bool,
    /// Where to note which volumes' calls carried secrets, for the next run. No secret is stored.
    pub state_dir: Option<PathBuf>,
}

/// Why a [`Registry`] can't start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The registry directory can't be made, or a path can't be made absolute.
    #[error("can't look for CSI drivers at {path:?}: {cause}")]
    Path {
        /// The path.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The kernel gave no inotify instance.
    #[error("can't watch for CSI drivers (is fs.inotify.max_user_instances used up?): {0}")]
    Inotify(io::Error),
}

/// Follows the node's drivers until it is dropped. Dropping it announces nothing.
pub struct Registry {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
    /// Each first follower holds a receiver until it has tried once.
    untried: watch::Sender<()>,
    settle_by: Instant,
}

impl Registry {
    /// Starts to follow drivers, on the current tokio runtime.
    ///
    /// `hook` runs before each [`DriverEvent::Up`], and before the registrar is told of success. If
    /// it fails the registrar is told why, the driver is not announced, and it is tried again
    /// later.
    pub fn start<F>(
        options: Options,
        hook: impl Fn(&Driver) -> F + Send + Sync + 'static,
    ) -> Result<(Self, mpsc::Receiver<DriverEvent>), StartError>
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        let dir = absolute(options.registry_dir)?;
        if options.notify {
            let made = DirBuilder::new().recursive(true).mode(0o750).create(&dir);
            made.map_err(|cause| StartError::Path { path: dir.clone(), cause })?;
        }
        let (watcher, pump) = Watcher::new().map_err(StartError::Inotify)?;
        // No follower may wait for the reader. The channel allocates only for what it holds.
        let (events, receiver) = mpsc::channel(Semaphore::MAX_PERMITS);
        let shared = Arc::new(Shared {
            notify: options.notify,
            hook: Box::new(move |driver| hook(driver).boxed()),
            watcher,
            names: Arc::new(Names::new(events)),
            sent_secrets: Arc::new(SentSecrets::new(options.state_dir.as_deref())),
            warnings: RegistrationFailures::default(),
        });

        let untried = watch::Sender::new(());
        let mut tasks = JoinSet::new();
        tasks.spawn(pump);
        for endpoint in options.endpoints {
            let source = Source::Endpoint(absolute(endpoint)?);
            tasks.spawn(Follower::new(&shared, source, Some(untried.subscribe())).run());
        }
        let task = tokio::spawn(supervise(shared.clone(), dir, tasks, untried.subscribe()));
        Ok((Self { shared, task, untried, settle_by: Instant::now() + SETTLE_LIMIT }, receiver))
    }

    /// Resolves once each socket that was there at the start has been tried, and its
    /// [`DriverEvent::Up`] sent if it has one, or else two seconds after the start.
    pub async fn settled(&self) {
        let _ = timeout_at(self.settle_by, self.untried.closed()).await;
    }

    /// A live view of the sockets whose drivers could not be registered.
    pub fn failures(&self) -> RegistrationFailures {
        self.shared.warnings.clone()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.shared.names.silence();
        self.task.abort();
    }
}

fn absolute(path: PathBuf) -> Result<PathBuf, StartError> {
    path::absolute(&path).map_err(|cause| StartError::Path { path, cause })
}

/// Keeps one follower for each socket in `dir`.
async fn supervise(
    shared: Arc<Shared>,
    dir: PathBuf,
    mut tasks: JoinSet<()>,
    untried: watch::Receiver<()>,
) {
    let mut followers = BTreeMap::<PathBuf, (SocketId, AbortHandle)>::new();
    let mut changes = shared.watcher.changes();
    let mut untried = Some(untried);
    loop {
        let sockets = shared.watcher.sockets_under(&dir);
        let stale = followers.extract_if(.., |path, (id, _)| sockets.get(path) != Some(id));
        for (_, (_, follower)) in stale {
            follower.abort();
        }
        for (path, id) in sockets {
            followers.entry(path).or_insert_with_key(|path| {
                let source = Source::Registrar(path.clone());
                (id, tasks.spawn(Follower::new(&shared, source, untried.clone()).run()))
            });
        }
        untried = None;
        while tasks.try_join_next().is_some() {}
        changes.next().await;
    }
}
