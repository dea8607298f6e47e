//! The text of a refusal, which `kubectl describe pod` shows.

use mountwarden_audit::{BindState, VolumeBind};
use mountwarden_core::PodDetails;
use mountwarden_trace::Escaped;

use crate::message::Judged;

/// As in `volume "data" (claim shop/data) at /var/lib/db is not mounted`.
pub(crate) fn volume_and_cause(bind: &VolumeBind, judged: &Judged) -> String {
    let dir = bind.role.volume_name().unwrap_or_default();
    let name = judged.name.as_deref().unwrap_or(dir);
    let (claim, cause) = match &judged.state {
        BindState::Faulty(fault) => (fault.volume.claim.as_ref(), fault.cause.clone()),
        BindState::Unknown(why) => (None, format!("can't be judged: {why}")),
        BindState::Sound => (None, "is sound".into()),
    };
    let other_name = (dir != name).then(|| dir.to_owned());
    let names = Vec::from_iter(other_name.into_iter().chain(claim.map(|it| format!("claim {it}"))));
    let names = if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
    Escaped(format!("volume \"{name}\"{names} at {} {cause}", bind.destination.display()))
        .to_string()
}

/// The whole refusal. `repair` is the one that will bring the volumes back, if there is one.
pub(crate) fn refusal(container: &str, causes: &[String], repair: Option<&str>) -> String {
    /// kubelet cuts an Event at 1,024 bytes, and what happens next must survive that.
    const NAMED: usize = 2;
    let mut named = causes[..causes.len().min(NAMED)].join("; ");
    if causes.len() > NAMED {
        named += &format!("; and {} more of its mounts are faulty", causes.len() - NAMED);
    }
    let next = match repair {
        Some(repair) => format!(
            "The repair `{repair}` is bringing the volume back, and kubelet will try the container \
             again"
        ),
        None => "kubelet will try again, and the container starts once the volume is back. \
                 Replacing the pod mounts it anew"
            .into(),
    };
    format!(
        "mountwarden refuses to start container {}: {named}. {next}. See `kubectl mountwarden \
         status`. The pod's annotation {}=false overrides this.",
        Escaped(container),
        PodDetails::START_GATE
    )
}
