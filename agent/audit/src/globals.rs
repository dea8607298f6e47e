//! The audit of the global mounts that are not CSI's: FC's, iSCSI's, local volumes' and
//! FlexVolume's.
//!
//! These mounts have no record, so a pod's bind is matched with its global mount by the device.

use mountwarden_core::{Certainty, FindingKind, Observation};
use mountwarden_disk::{
    GlobalPath, KubeletPath, Plugin,
    layout::{self, PODS},
};

use crate::view::{AuditView, VolumePath};

pub(crate) fn audit(view: AuditView<'_>) -> Vec<Observation> {
    let globals: Vec<_> =
        layout::global_mount_dirs().iter().flat_map(|dir| view.points_in(dir)).collect();
    if globals.is_empty() || !view.node.beside_kubelet {
        return Vec::new();
    }
    let binds = view.points_in(PODS);
    let device = |point: &VolumePath<'_>| point.mount.map(|mount| mount.device);
    let is_backed = |bind: &VolumePath<'_>| {
        device(bind).is_some() && globals.iter().any(|global| device(global) == device(bind))
    };
    let judge = |global: &VolumePath<'_>| {
        let mut related = binds.iter().filter(|bind| may_share(global, bind));
        let observe =
            |what, message: &str| view.observe(global.path, &global.role, what, message.into());
        if global.mount.is_none() {
            let users: Vec<_> =
                related.filter(|bind| !is_backed(bind) && is_used(view, bind)).collect();
            let mut pods = users.iter().filter_map(|bind| bind.role.pod());
            let passing = pods.all(|uid| view.weight_of_loss(uid) == Certainty::Passing);
            let what = (
                FindingKind::MissingStage,
                if passing { Certainty::Passing } else { Certainty::Certain },
            );
            let seen = observe(what, "a volume in use has lost its global mount");
            // FC and iSCSI name a global mount after its LUN, which the repair holds against the spec.
            let lost = view.lost(users.first()?);
            return match users[..] {
                [only] => Some(Observation {
                    location: seen.location,
                    lost,
                    ..view.observe(only.path, &only.role, what, seen.message)
                }),
                _ => Some(Observation { lost, ..seen }),
            };
        }
        let needs = |bind: &VolumePath<'_>| match bind.mount {
            Some(_) => device(bind) == device(global),
            None => {
                bind.role.pod().and_then(|uid| view.pod(uid)).is_some_and(|pod| pod.needs_volumes())
            }
        };
        let what = (FindingKind::OrphanStage, Certainty::Passing);
        (view.node.reconciler.knows_all_pods() && !related.any(needs)).then(|| {
            observe(what, "the volume has a global mount, and no pod on this node uses it")
        })
    };
    globals.iter().filter_map(judge).collect()
}

/// Whether a pod's volume could be this global mount's. Some plugins give both one name.
fn may_share(global: &VolumePath<'_>, bind: &VolumePath<'_>) -> bool {
    let by_name = |plugin: &Plugin| plugin.is_local() || plugin.flex_driver().is_some();
    match (&global.role, &bind.role) {
        (
            KubeletPath::Global(GlobalPath::Mount(plugin, dir)),
            KubeletPath::Volume(_, own, name),
        ) => plugin == own && (!by_name(plugin) || dir == name),
        _ => false,
    }
}

fn is_used(view: AuditView<'_>, bind: &VolumePath<'_>) -> bool {
    let unknown = bind.mount.is_some() && !view.node.reconciler.is_ready();
    unknown || bind.role.pod().is_some_and(|uid| view.runs(uid))
}
