//! The checks of the source of pods, and of the drivers that they need. They only read.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use mountwarden_core::{DriverName, Pod, Resolution, Update};
use mountwarden_csi::{DriverEvent, Registry};
use mountwarden_kube::{Options, Origin, Source};
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, timeout},
};

use super::verdict::{
    Status::{Failed, Warning},
    Verdict, ok,
};
use crate::args::{Mode, NodeArgs};

/// How long the pods and their claims may take to be read.
const PATIENCE: Duration = Duration::from_secs(12);
const ACCESS: &str = "check --kubeconfig or --manifests, the way to the API server, and the rights in docs/api-server.md";

/// Also returns the drivers that the pods need.
pub(super) async fn pods(args: &NodeArgs, mode: Mode) -> (Verdict, BTreeSet<DriverName>) {
    let failed = |verdict| (verdict, BTreeSet::new());
    let node = match args.node_name() {
        Ok(node) => node,
        Err(error) => return failed(Failed.because(error, "pass --node-name")),
    };
    let options = Options::new(args.origin().unwrap_or(Origin::Infer), &node);
    let (source, updates) = match Source::start(options).await {
        Ok(started) => started,
        Err(error) => {
            return failed(
                Failed.because(error, "name a source of pods with --kubeconfig or --manifests"),
            );
        }
    };
    match list(&source, updates).await {
        Ok(pods) => {
            let drivers =
                pods.iter().flat_map(Pod::specs).map(|spec| spec.id.driver.clone()).collect();
            (owner(&source, &node, mode, pods.len()).await, drivers)
        }
        Err(why) => failed(Failed.because(why, ACCESS)),
    }
}

/// The pods that need their volumes, once each of their claims has been read.
async fn list(source: &Source, mut updates: Receiver<Update>) -> Result<Vec<Pod>, String> {
    let (mut pods, mut complete, give_up) = (BTreeMap::new(), false, Instant::now() + PATIENCE);
    loop {
        // A source's problem comes with no event.
        match timeout(Duration::from_millis(50), updates.recv()).await {
            Ok(Some(Update::Pod(pod))) if pod.needs_volumes() => {
                drop(pods.insert(pod.info.uid.clone(), pod))
            }
            Ok(Some(Update::Pod(pod))) => drop(pods.remove(&pod.info.uid)),
            Ok(Some(Update::PodGone(uid))) => drop(pods.remove(&uid)),
            Ok(Some(Update::Complete)) => complete = true,
            _ => {}
        }
        let unread = pods.values().flat_map(|pod| &pod.volumes).find_map(|volume| {
            match &volume.resolution {
                Resolution::Unknown(why) => Some(why.clone()),
                _ => None,
            }
        });
        match source.problems().into_iter().next() {
            Some(problem) => return Err(problem),
            None if complete && unread.is_none() => return Ok(pods.into_values().collect()),
            None if Instant::now() > give_up => {
                return Err(unread.unwrap_or("there was no answer in time".into()));
            }
            None => {}
        }
    }
}

/// Whether the Node is there, and is not a kubelet's that `manage` would fight.
async fn owner(source: &Source, node: &str, mode: Mode, pods: usize) -> Verdict {
    let sound = ok(format!("node {node:?} has {pods} pods, and their claims can be read"));
    if !source.has_api() {
        return sound;
    }
    match (source.read_node().await, mode) {
        (Err(error), _) => Failed.because(error, ACCESS),
        (Ok(None), Mode::Manage) => Warning.because(
            format!("there is no Node {node:?}, so nothing can be attached"),
            "create it, or check --node-name",
        ),
        (Ok(None), _) => Failed.because(
            format!("there is no Node {node:?}"),
            "pass kubelet's name for it with --node-name",
        ),
        (Ok(_), Mode::Manage) => match source.kubelet_lease().await {
            Ok(None) => sound,
            Ok(Some(lease)) => Failed.because(
                lease,
                "use --mode observe, stop that kubelet, or choose another --node-name",
            ),
            Err(error) => Warning
                .because(error, "allow `get` on the Node's Lease, or a kubelet there goes unseen"),
        },
        (Ok(_), _) => sound,
    }
}

pub(super) async fn drivers(args: &NodeArgs, needed: BTreeSet<DriverName>) -> Verdict {
    let (registry_dir, endpoints) =
        (args.root_dir.join("plugins_registry"), args.csi_endpoint.clone());
    let remedy = format!(
        "start the driver, with its registrar on {registry_dir:?}, or name its socket with --csi-endpoint"
    );
    let options =
        mountwarden_csi::Options { registry_dir, endpoints, notify: false, state_dir: None };
    let (registry, mut events) = match Registry::start(options, |_: &_| Box::pin(async { Ok(()) }))
    {
        Ok(started) => started,
        Err(error) => return Failed.because(error, remedy),
    };
    registry.settled().await;
    let (mut found, mut silent) = (BTreeSet::new(), BTreeSet::from_iter(&args.csi_endpoint));
    while let Ok(event) = events.try_recv() {
        if let DriverEvent::Up(driver) = event {
            silent.retain(|socket| *socket != driver.endpoint());
            found.insert(driver.name().clone());
        }
    }
    let names =
        |all: Vec<&DriverName>| Vec::from_iter(all.into_iter().map(DriverName::as_str)).join(", ");
    match (Vec::from_iter(needed.difference(&found)), silent.first()) {
        (missing, _) if !missing.is_empty() => Failed
            .because(format!("no answer from {}, which pods here need", names(missing)), remedy),
        (_, Some(socket)) => Failed.because(
            format!("no driver answers at {socket:?}"),
            "start it, or correct --csi-endpoint",
        ),
        _ if found.is_empty() => ok("none is registered, and no pod is known to need one"),
        _ => ok(format!("these answer: {}", names(found.iter().collect()))),
    }
}
