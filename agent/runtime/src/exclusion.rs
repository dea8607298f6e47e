//! Keeps a manager from fighting a kubelet, over the Node or over the root.
//!
//! Until the API server has answered about the Node's Lease, no pod reaches the reconciler and no
//! driver reaches the Node, so the agent can safely start with that server away. If the answer is
//! that the Lease may not be read, the agent goes on, says so, and has only the root to go by.

use std::{sync::Arc, time::Duration};

use mountwarden_csi::{Driver, DriverEvent};
use mountwarden_disk::Disk;
use mountwarden_kube::{self as kube, Source};
use mountwarden_pacing::Backoff;
use mountwarden_trace::Escaped;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::error::Error;

/// How long boot waits for the Lease, so as to refuse before it has created anything.
const FIRST_READ: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// How many times a forbidden Lease is asked for, in case the refusal is temporary.
const REFUSALS: u32 = 8;
/// A kubelet takes no lock, so only looking again finds one that starts later.
const ROOT_CHECK_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq, Eq)]
enum Lease {
    Unread,
    Unreachable(String),
    /// These credentials may not read it. The checks on the root still hold.
    Forbidden(String),
    Idle,
}

impl Lease {
    fn is_clear(&self) -> bool {
        matches!(self, Self::Forbidden(_) | Self::Idle)
    }
}

pub(crate) struct KubeletExclusion {
    lease: watch::Receiver<Lease>,
    checks: JoinSet<Result<(), Error>>,
    announcements: mpsc::UnboundedSender<DriverEvent>,
    source: Source,
}

impl KubeletExclusion {
    /// Only a manager is checked. Other modes are clear from the start.
    pub(crate) async fn start(
        source: &Source,
        node: &str,
        manages: bool,
        jitter: u64,
    ) -> Result<Self, Error> {
        let (verdict, lease) = watch::channel(if manages { Lease::Unread } else { Lease::Idle });
        let (announcements, events) = mpsc::unbounded_channel();
        let mut checks = JoinSet::new();
        checks.spawn(announce(source.clone(), lease.clone(), events));
        let mut exclusion = Self { lease, checks, announcements, source: source.clone() };
        if manages {
            exclusion.checks.spawn(check_lease(source.clone(), node.into(), verdict, jitter));
            timeout(FIRST_READ, exclusion.check()).await.unwrap_or(Ok(()))?;
        }
        Ok(exclusion)
    }

    pub(crate) fn watch_root(&mut self, disk: Arc<Disk>) {
        self.checks.spawn(check_root(disk));
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.lease.borrow().is_clear()
    }

    /// Resolves when a check has a new result. An error means that the agent must stop.
    pub(crate) async fn check(&mut self) -> Result<(), Error> {
        tokio::select! {
            Some(ended) = self.checks.join_next() => ended?,
            Ok(()) = self.lease.changed() => Ok(()),
            else => std::future::pending().await,
        }
    }

    pub(crate) fn problem(&self) -> Option<String> {
        match &*self.lease.borrow() {
            Lease::Idle => None,
            Lease::Unread => Some("pods wait until the Node's Lease has been read".into()),
            Lease::Unreachable(why) => Some(format!("pods wait for the Node's Lease: {why}")),
            Lease::Forbidden(why) => Some(format!("a kubelet on this Node would go unseen: {why}")),
        }
    }

    /// Enters a driver in the Node's objects, or takes it out, once that is safe.
    pub(crate) fn announce(&self, event: &DriverEvent) {
        let _ = self.announcements.send(event.clone());
    }

    /// The registry's hook: it tells a registrar of a refusal, if the Node can be asked right now.
    pub(crate) fn admission(&self) -> impl Fn(&Driver) -> Admission + use<> {
        let (source, lease) = (self.source.clone(), self.lease.clone());
        move |driver| {
            let (source, driver, clear) =
                (source.clone(), driver.clone(), lease.borrow().is_clear());
            Box::pin(async move {
                let entered = if clear { register(&source, &driver).await } else { Ok(()) };
                entered.map_err(|error| error.to_string())
            })
        }
    }
}

type Admission = futures::future::BoxFuture<'static, Result<(), String>>;

async fn register(source: &Source, driver: &Driver) -> Result<(), kube::Error> {
    let info = driver.node_info();
    source.register_driver(driver.name(), &info.node_id, info.max_volumes, &info.topology).await
}

async fn announce(
    source: Source,
    mut lease: watch::Receiver<Lease>,
    mut events: mpsc::UnboundedReceiver<DriverEvent>,
) -> Result<(), Error> {
    if lease.wait_for(Lease::is_clear).await.is_err() {
        // The check has found a kubelet, and says so itself.
        return std::future::pending().await;
    }
    while let Some(event) = events.recv().await {
        let announced = match &event {
            DriverEvent::Up(driver) => register(&source, driver).await,
            DriverEvent::Down(_) => Ok(()),
            DriverEvent::Withdrawn(name) => source.unregister_driver(name).await,
        };
        if let Err(error) = announced {
            warn!("{}", Escaped(error));
        }
    }
    Ok(())
}

async fn check_lease(
    source: Source,
    node: String,
    verdict: watch::Sender<Lease>,
    jitter: u64,
) -> Result<(), Error> {
    let (mut backoff, mut refusals) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), 0);
    loop {
        let seen = match source.kubelet_lease().await {
            Ok(Some(lease)) => return Err(Error::KubeletLease(node, lease.to_string())),
            Ok(None) => Lease::Idle,
            Err(kube::Error::Api(error)) if error.code() == Some(403) => {
                Lease::Forbidden(error.to_string())
            }
            Err(error) => Lease::Unreachable(error.to_string()),
        };
        if let (Lease::Unread, Lease::Forbidden(why) | Lease::Unreachable(why)) =
            (&*verdict.borrow(), &seen)
        {
            warn!("can't tell whether a kubelet runs this Node: {}", Escaped(why));
        }
        refusals += u32::from(matches!(seen, Lease::Forbidden(_)));
        let settled = seen == Lease::Idle || refusals == REFUSALS;
        if seen.is_clear() || !verdict.borrow().is_clear() {
            verdict.send_replace(seen);
        }
        if settled {
            return Ok(());
        }
        let delay = backoff.next().unwrap_or(LONGEST_RETRY);
        sleep(delay - delay / 2 * (jitter % 256) as u32 / 256).await;
    }
}

async fn check_root(disk: Arc<Disk>) -> Result<(), Error> {
    loop {
        sleep(ROOT_CHECK_EVERY).await;
        let checked = disk.clone();
        if let Some(kubelet) = spawn_blocking(move || checked.live_kubelet()).await? {
            let root = disk.layout().root().into();
            return Err(mountwarden_disk::Error::LiveKubelet { root, kubelet }.into());
        }
    }
}
