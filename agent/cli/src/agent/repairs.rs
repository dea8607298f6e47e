//! The flags that bound repairs, and the telling of each repair.

use std::time::Duration;

use clap::{Args, builder::TypedValueParser};
use mountwarden_core::{
    DriverName, FindingKind, Location, Remedy, RepairEvent, RepairPolicy, RepairState,
};
use mountwarden_host::ProcSnapshot;
use tokio::sync::oneshot;
use tracing::{debug, info, warn};

use super::Scene;
use crate::{
    args::{RunArgs, duration, named},
    serve::findings::place_path,
    text::Text,
};

#[derive(Args)]
pub(crate) struct RepairFlags {
    /// The opt-in repairs to make too.
    #[arg(long, env = "MOUNTWARDEN_ALLOW", value_name = "REPAIR", value_delimiter = ',')]
    #[arg(value_parser = opt_in())]
    allow: Vec<Remedy>,
    /// Repair only findings of these kinds.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_KINDS", value_name = "KIND", value_delimiter = ',')]
    #[arg(value_parser = named(FindingKind::ALL.to_vec(), FindingKind::name), hide_possible_values = true)]
    repair_kinds: Vec<FindingKind>,
    /// Repair only the volumes of these CSI drivers.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_DRIVERS", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = DriverName::new)]
    repair_drivers: Vec<DriverName>,
    /// Repair only what is known to belong to these namespaces.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_NAMESPACES", value_name = "NAME", value_delimiter = ',')]
    repair_namespaces: Vec<String>,
    /// The least time between two repairs that unmount or evict [default: a tenth of --grace]
    #[arg(long, env = "MOUNTWARDEN_REPAIR_PACE", value_name = "DURATION", value_parser = duration)]
    repair_pace: Option<Duration>,
    /// With more pods and stages than this due to be unmounted or evicted, none is.
    #[arg(long, env = "MOUNTWARDEN_REPAIR_BURST", value_name = "COUNT", default_value_t = 10)]
    repair_burst: usize,
}

pub(crate) fn opt_in() -> impl TypedValueParser<Value = Remedy> {
    named(Remedy::ALL.iter().copied().filter(|remedy| remedy.is_opt_in()).collect(), Remedy::name)
}

pub(super) fn policy(args: &RunArgs) -> RepairPolicy {
    let flags = &args.repairs;
    // With --cgroup-root, the user has said where the pods' processes show.
    let blindness =
        args.node.cgroup_root.is_none().then(|| ProcSnapshot::take().hidden_processes());
    RepairPolicy {
        allow: flags.allow.iter().copied().collect(),
        kinds: flags.repair_kinds.iter().copied().collect(),
        drivers: flags.repair_drivers.iter().cloned().collect(),
        namespaces: flags.repair_namespaces.iter().cloned().collect(),
        pace: flags.repair_pace.unwrap_or(args.grace / 10),
        burst: flags.repair_burst,
        blind: blindness.flatten().map(|why| why.to_string()),
    }
}

/// The people who wait for a repair that they have asked for.
#[derive(Default)]
pub(crate) struct Repairs(Vec<((FindingKind, Location), oneshot::Sender<RepairState>)>);

impl Repairs {
    /// Resolves when the repair of this finding has ended, or has taken its last step.
    pub(crate) fn await_end(
        &mut self,
        key: (FindingKind, Location),
    ) -> oneshot::Receiver<RepairState> {
        let (sender, receiver) = oneshot::channel();
        self.0.retain(|(_, sender)| !sender.is_closed());
        self.0.push((key, sender));
        receiver
    }

    /// Tells the log, the API server and whoever waits.
    pub(super) fn tell(&mut self, scene: &Scene, repair: &RepairEvent) {
        let path = place_path(scene, repair.kind, &repair.location);
        let what = format!("{} at {}", repair.kind.name(), path.display());
        let (deed, pod) = (repair.remedy.deed(), repair.pod.as_deref());
        match &repair.state {
            RepairState::Started => return debug!("{}: about to {deed}", Text(what)),
            // The others are judged in a moment, or have changed nothing that a person would see.
            RepairState::Applied if repair.remedy != Remedy::Evict => {}
            RepairState::Applied => {
                let message = format!("evicted the pod for {what}");
                info!("{}", Text(&message));
                scene.source.note(pod, false, "Evicted", &message);
            }
            RepairState::Done => {
                let message = format!("repaired {what}: {}", repair.remedy.name());
                info!("{}", Text(&message));
                scene.source.note(pod, false, "Repaired", &message);
            }
            RepairState::Failed(why) => {
                let message = format!("{what} is not repaired by the attempt to {deed}: {why}");
                warn!("{}", Text(&message));
                scene.source.note(pod, true, "FailedRepair", &message);
            }
        }
        let ended = |((kind, location), _): &mut ((_, Location), _)| {
            *kind == repair.kind && *location == repair.location
        };
        self.0.extract_if(.., ended).for_each(|(_, sender)| _ = sender.send(repair.state.clone()));
    }
}
