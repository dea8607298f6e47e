//! Findings as people and scripts get them.

use std::fmt::Write;

use mountwarden_core::{Finding, FindingKind, Location, Mode, ProposedRepair, VolumeDir};
use mountwarden_disk::layout::volume_name_in;
use mountwarden_node::{NodeState, TrackedFinding};
use mountwarden_proto::control::{self, FindingCause, FindingRepair, PodName};
use mountwarden_state::findings::{Cause, CausePod};
use mountwarden_trace::name;

use crate::names::pod_name;

const PASSING: &str =
    "set-up or teardown passes through this state, so look again in a few minutes";
/// As many digits of a container's id as `crictl ps` shows.
const SHORT_ID: usize = 13;

pub(crate) fn view<M>(state: &NodeState<M>, tracked: &TrackedFinding) -> control::Finding {
    let TrackedFinding { finding, id, origin, .. } = tracked;
    let ((path, path_hex), seen) = (name(&tracked.path), finding.observation.as_ref());
    let volume = finding.volume.as_ref();
    control::Finding {
        id: id.clone(),
        kind: finding.kind.name().into(),
        severity: finding.severity.name().into(),
        since: humantime::format_rfc3339_millis(origin.since).to_string(),
        path,
        path_hex,
        message: message(state, tracked),
        advice: finding.kind.advice().into(),
        pod: finding.uid.as_ref().map(|uid| pod_name(uid, finding.pod.as_deref())),
        claim: finding.claim.as_ref().map(ToString::to_string),
        driver: volume.map(|volume| volume.driver.to_string()),
        handle: volume
            .filter(|_| finding.kind != FindingKind::DriverMissing)
            .map(|volume| volume.handle.to_string()),
        plugin: seen.and_then(|seen| seen.plugin.clone()),
        server: seen.and_then(|seen| seen.server.clone()),
        cause: origin.cause.clone().map(|Cause { action, time, comm, pid, pod, container }| {
            let pod = pod.map(|CausePod { uid, namespace, name }| PodName { uid, namespace, name });
            FindingCause { action, time, comm, pid, pod, container }
        }),
        repair: finding.repair.as_ref().map(|proposed| repair(state.mode, proposed)),
        passing: may_pass(state, finding).then_some(true),
    }
}

pub(crate) fn message<M>(
    state: &NodeState<M>,
    TrackedFinding { finding, origin, .. }: &TrackedFinding,
) -> String {
    let mut message = match (subject(finding), &finding.observation) {
        (Some(subject), Some(seen)) => format!("{subject}: {}", seen.message),
        (None, Some(seen)) => seen.message.clone(),
        (subject, None) => {
            format!("{} {}", subject.as_deref().unwrap_or("it"), finding.kind.state())
        }
    };
    // A missing driver's obstacle is itself.
    if let Some(obstacle) = &finding.obstacle
        && finding.kind != FindingKind::DriverMissing
    {
        _ = write!(message, ": {obstacle}");
    }
    let doubt = may_pass(state, finding).then(|| PASSING.to_owned());
    let unseen = unseen_stage(state, finding, &message);
    for more in finding
        .remarks
        .iter()
        .cloned()
        .chain(unseen)
        .chain(origin.cause.as_ref().map(cause))
        .chain(doubt)
    {
        _ = write!(message, "; {more}");
    }
    message
}

/// Explains a driver's complaint that a staging directory is absent, when the host has it.
fn unseen_stage<M>(state: &NodeState<M>, finding: &Finding, message: &str) -> Option<String> {
    const ABSENT: [&str; 3] = ["does not exist", "doesn't exist", "no such file"];
    let volume = finding.volume.as_ref().filter(|_| finding.kind == FindingKind::StuckVolume)?;
    let path = state.layout.path(state.reconciler.stages_of(volume).next()?);
    let is_about_it = |text: &str| {
        let lower = text.to_lowercase();
        ABSENT.iter().any(|words| lower.contains(words))
            && (text.contains(&*path.to_string_lossy()) || lower.contains("staging"))
    };
    let mut texts = finding.remarks.iter().map(String::as_str).chain([message]);
    texts.any(is_about_it).then(|| {
        format!(
            "the staging directory exists on the host, so the driver can't see the host's path: \
             mount {} in its container at the same path",
            state.layout.root().display()
        )
    })
}

/// With no grace, nothing has shown that the state lasts.
fn may_pass<M>(state: &NodeState<M>, finding: &Finding) -> bool {
    finding.passing && state.grace.is_zero()
}

fn repair(mode: Mode, ProposedRepair { remedy, hold }: &ProposedRepair) -> FindingRepair {
    let deed = remedy.deed();
    let message = match (mode, hold) {
        (Mode::Repair, None) => format!("repair has begun to {deed}"),
        (Mode::Repair, Some(hold)) => format!("repair waits to {deed}: {hold}"),
        (_, None) => format!("--mode repair would {deed}"),
        (_, Some(hold)) => format!("--mode repair would wait to {deed}: {hold}"),
    };
    FindingRepair { remedy: remedy.name().into(), hold: hold.clone(), message }
}

/// As in `volume pv-1 of pod shop/db (claim shop/data, driver ebs.csi.aws.com)`. `None` for what
/// concerns no pod and no volume.
fn subject(finding: &Finding) -> Option<String> {
    let volume = finding.volume.as_ref();
    if finding.kind == FindingKind::DriverMissing {
        return volume.map(|volume| format!("driver {}", volume.driver));
    }
    let plugin = finding.observation.as_ref().and_then(|seen| seen.plugin.as_ref());
    let details = [
        finding.claim.as_ref().map(|claim| format!("claim {claim}")),
        volume.map(|volume| format!("driver {}", volume.driver)),
        plugin.map(|plugin| format!("plugin {plugin}")),
    ];
    let details = Vec::from_iter(details.into_iter().flatten()).join(", ");
    let dir = match &finding.location {
        Location::VolumeDir(VolumeDir::Target(target)) => Some(target.dir.to_string()),
        Location::VolumeDir(_) => None,
        Location::Path(path) => volume_name_in(path),
    };
    let name = dir.or_else(|| Some(volume?.handle.to_string()));
    let pod = finding.pod.as_ref().map(|pod| pod.name.to_string());
    let pod = pod.or_else(|| Some(finding.uid.as_ref()?.to_string()));
    let subject = match (name, pod, &finding.location) {
        (Some(name), Some(pod), _) => format!("volume {name} of pod {pod}"),
        (Some(name), None, _) => format!("volume {name}"),
        (None, Some(pod), Location::VolumeDir(_)) => format!("the directory of pod {pod}"),
        (None, Some(pod), Location::Path(_)) => format!("pod {pod}"),
        (None, None, Location::Path(_)) if details.is_empty() => return None,
        (None, None, _) => "a volume".into(),
    };
    Some(if details.is_empty() { subject } else { format!("{subject} ({details})") })
}

/// As in `unmounted by "umount" (pid 7, container sh of pod ops/tool) at 2026-01-01T00:00:00.000Z`.
fn cause(cause: &Cause) -> String {
    let pod = cause.pod.as_ref().map(|pod| match (&pod.namespace, &pod.name) {
        (Some(namespace), Some(name)) => format!("pod {namespace}/{name}"),
        _ => format!("pod {}", pod.uid),
    });
    let container = cause.container.as_deref().map(|name| {
        let is_id = name.len() == 64;
        format!("container {}", name.get(..SHORT_ID).filter(|_| is_id).unwrap_or(name))
    });
    let home = Vec::from_iter(container.into_iter().chain(pod)).join(" of ");
    let pid = cause.pid.map(|pid| format!("pid {pid}"));
    let details = Vec::from_iter(pid.into_iter().chain((!home.is_empty()).then_some(home)));
    let mut text = format!("{} by {:?}", cause.action, cause.comm);
    if !details.is_empty() {
        _ = write!(text, " ({})", details.join(", "));
    }
    format!("{text} at {}", cause.time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_names_as_much_as_is_known() {
        let (action, time, comm) = ("unmounted".into(), "noon".into(), "rm".into());
        let mut known = Cause { action, time, comm, ..Cause::default() };
        assert_eq!(cause(&known), r#"unmounted by "rm" at noon"#);
        (known.pid, known.container) = (Some(7), Some("ab".repeat(32)));
        known.pod = Some(CausePod { uid: "u".into(), ..CausePod::default() });
        let whole = r#"unmounted by "rm" (pid 7, container ababababababa of pod u) at noon"#;
        assert_eq!(cause(&known), whole);
    }
}
