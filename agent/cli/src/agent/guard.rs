//! Keeps a manager from fighting a kubelet, over the Node or over the root.
//!
//! Until the API server has answered about the Node's Lease, no pod reaches the reconciler and no
//! driver reaches the Node, so the agent can safely start with that server away. If the answer is
//! that the Lease may not be read, the agent goes on, says so, and has only the root to go by.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use mountwarden_csi::{Driver, DriverEvent};
use mountwarden_disk::Disk;
use mountwarden_kube::{Error, Source};
use tokio::{
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::text::Text;

/// How long boot waits for the Lease, so as to refuse before it has created anything.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// How often a refusal to show the Lease is put to the test again, in case it was passing.
const REFUSALS: u32 = 8;
/// A kubelet takes no lock, so only looking again finds one that starts later.
const ROOT_CHECK_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq, Eq)]
enum Lease {
    Unread,
    Unreachable(String),
    /// These credentials may not read it. The checks on the root still hold.
    Hidden(String),
    Idle,
}

impl Lease {
    fn is_clear(&self) -> bool {
        matches!(self, Self::Hidden(_) | Self::Idle)
    }
}

pub(super) struct Guard {
    lease: watch::Receiver<Lease>,
    checks: JoinSet<Result<()>>,
    announcements: mpsc::UnboundedSender<DriverEvent>,
    source: Source,
}

impl Guard {
    /// An observer is clear from the start.
    pub(super) async fn start(
        source: &Source,
        node: &str,
        manages: bool,
        jitter: u64,
    ) -> Result<Self> {
        let (verdict, lease) = watch::channel(if manages { Lease::Unread } else { Lease::Idle });
        let (announcements, events) = mpsc::unbounded_channel();
        let mut checks = JoinSet::new();
        checks.spawn(announce(source.clone(), lease.clone(), events));
        let mut guard = Self { lease, checks, announcements, source: source.clone() };
        if manages {
            guard.checks.spawn(check_lease(source.clone(), node.into(), verdict, jitter));
            timeout(FIRST_LOOK, guard.check()).await.unwrap_or(Ok(()))?;
        }
        Ok(guard)
    }

    pub(super) fn watch_root(&mut self, disk: Arc<Disk>) {
        self.checks.spawn(check_root(disk));
    }

    pub(super) fn is_clear(&self) -> bool {
        self.lease.borrow().is_clear()
    }

    /// Resolves when a check has news. An error means that the agent must stop.
    pub(super) async fn check(&mut self) -> Result<()> {
        tokio::select! {
            Some(ended) = self.checks.join_next() => ended?,
            Ok(()) = self.lease.changed() => Ok(()),
            else => std::future::pending().await,
        }
    }

    pub(super) fn problem(&self) -> Option<String> {
        match &*self.lease.borrow() {
            Lease::Idle => None,
            Lease::Unread => Some("pods wait until the Node's Lease has been read".into()),
            Lease::Unreachable(why) => Some(format!("pods wait for the Node's Lease: {why}")),
            Lease::Hidden(why) => Some(format!("a kubelet on this Node would go unseen: {why}")),
        }
    }

    /// Enters a driver in the Node's objects, or takes it out, once that is safe.
    pub(super) fn announce(&self, event: &DriverEvent) {
        let _ = self.announcements.send(event.clone());
    }

    /// The registry's hook: a registrar hears of a refusal, if the Node can be asked right now.
    pub(super) fn admission(&self) -> impl Fn(&Driver) -> Admission + use<> {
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

async fn register(source: &Source, driver: &Driver) -> Result<(), Error> {
    let info = driver.node_info();
    source.register_driver(driver.name(), &info.node_id, info.max_volumes, &info.topology).await
}

async fn announce(
    source: Source,
    mut lease: watch::Receiver<Lease>,
    mut events: mpsc::UnboundedReceiver<DriverEvent>,
) -> Result<()> {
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
        announced.unwrap_or_else(|error| warn!("{}", Text(error)));
    }
    Ok(())
}

async fn check_lease(
    source: Source,
    node: String,
    verdict: watch::Sender<Lease>,
    jitter: u64,
) -> Result<()> {
    let (mut delay, mut refusals) = (FIRST_RETRY, 0);
    loop {
        let seen = match source.kubelet_lease().await {
            Ok(Some(lease)) => bail!(
                "Node {node:?} belongs to a running kubelet ({lease}), and two managers would \
                 undo each other's work: use --mode observe, stop the kubelet and let its Lease \
                 run out, or choose another --node-name"
            ),
            Ok(None) => Lease::Idle,
            Err(Error::Api(error)) if error.code() == Some(403) => Lease::Hidden(error.to_string()),
            Err(error) => Lease::Unreachable(error.to_string()),
        };
        if let (Lease::Unread, Lease::Hidden(why) | Lease::Unreachable(why)) =
            (&*verdict.borrow(), &seen)
        {
            warn!("can't tell whether a kubelet runs this Node: {}", Text(why));
        }
        refusals += u32::from(matches!(seen, Lease::Hidden(_)));
        let settled = seen == Lease::Idle || refusals == REFUSALS;
        if seen.is_clear() || !verdict.borrow().is_clear() {
            verdict.send_replace(seen);
        }
        if settled {
            return Ok(());
        }
        sleep(delay - delay / 2 * (jitter % 256) as u32 / 256).await;
        delay = LONGEST_RETRY.min(delay * 2);
    }
}

async fn check_root(disk: Arc<Disk>) -> Result<()> {
    loop {
        sleep(ROOT_CHECK_EVERY).await;
        let looked = disk.clone();
        if let Some(kubelet) = spawn_blocking(move || looked.live_kubelet()).await? {
            bail!(mountwarden_disk::Error::LiveKubelet {
                root: disk.layout().root().into(),
                kubelet
            });
        }
    }
}
