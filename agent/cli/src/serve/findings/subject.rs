//! What a finding is about and who caused it, by the names that people know them by.

use std::fmt::Write;

use mountwarden_core::{Finding, FindingKind, Location, PodInfo, PodUid, VolumeDir};
use mountwarden_disk::layout::volume_name_in;
use mountwarden_proto::control::{FindingCause, PodName};

/// As many digits of a container's id as `crictl ps` shows.
const SHORT_ID: usize = 13;

pub(crate) fn pod_name(uid: &PodUid, info: Option<&PodInfo>) -> PodName {
    PodName {
        uid: uid.to_string(),
        namespace: info.map(|info| info.name.namespace.clone()),
        name: info.map(|info| info.name.name.clone()),
    }
}

/// As in `volume pv-1 of pod shop/db (claim shop/data, driver ebs.csi.aws.com)`. `None` for what
/// concerns no pod and no volume.
pub(super) fn of(finding: &Finding) -> Option<String> {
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
pub(super) fn cause(cause: &FindingCause) -> String {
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
        let mut known = FindingCause { action, time, comm, ..FindingCause::default() };
        assert_eq!(cause(&known), r#"unmounted by "rm" at noon"#);
        (known.pid, known.container) = (Some(7), Some("ab".repeat(32)));
        known.pod = Some(PodName { uid: "u".into(), ..PodName::default() });
        let whole = r#"unmounted by "rm" (pid 7, container ababababababa of pod u) at noon"#;
        assert_eq!(cause(&known), whole);
    }
}
