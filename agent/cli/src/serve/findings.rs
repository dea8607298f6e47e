//! Findings in words.

use mountwarden_core::{Finding, FindingKind, Place, Site};
use mountwarden_proto::control;
use sha2::{Digest, Sha256};

use crate::agent::Agent;

pub(super) struct Words {
    pub(super) kind: &'static str,
    pub(super) severity: &'static str,
    /// What follows the finding's subject in its message.
    state: &'static str,
    advice: &'static str,
}

pub(super) fn words(kind: FindingKind) -> Words {
    let (kind, severity, state, advice) = match kind {
        FindingKind::MissingMount => (
            "missing-mount",
            "critical",
            "is not mounted, so writes to it land on the node's disk",
            "Once it is mounted again, restart the pod's containers. If the driver answers OK and \
             nothing appears, give it this root directory with Bidirectional mount propagation, \
             or name it in --no-mount-driver if it mounts nothing by design.",
        ),
        FindingKind::MissingStage => (
            "missing-stage",
            "warning",
            "has lost its global mount",
            "Pods keep the mounts that they have. No new pod can use it until it is staged again.",
        ),
        FindingKind::WrongDevice => (
            "wrong-device",
            "critical",
            "is a bind of the bare staging directory, so writes to it land on the node's disk",
            "Stop the pod, and look in the staging directory, or in the root's `rescued`, for \
             what it wrote. Then find out why the driver staged nothing.",
        ),
        FindingKind::StackedMount => (
            "stacked-mount",
            "warning",
            "has mounts piled on one path",
            "Find what mounts there, and unmount the upper ones when nothing uses them.",
        ),
        FindingKind::OrphanMount => (
            "orphan-mount",
            "warning",
            "is still mounted, and the pod is gone",
            "Let its driver unpublish it. Do not delete the directory: it holds the volume's files.",
        ),
        FindingKind::OrphanRecord => (
            "orphan-record",
            "warning",
            "is left on disk, and the pod is gone",
            "Nothing is mounted there. If it stays, look at what it holds before removing it.",
        ),
        FindingKind::OrphanStage => (
            "orphan-stage",
            "warning",
            "is staged, and no pod here wants it",
            "Do not detach the volume until its driver has unstaged it.",
        ),
        FindingKind::BadRecord => (
            "bad-record",
            "warning",
            "has no usable vol_data.json",
            "Write its driverName and volumeHandle there, so that the driver can release it. If \
             nothing is mounted and the volume can't be known, delete the file.",
        ),
        FindingKind::StuckVolume => (
            "stuck-volume",
            "warning",
            "has long been waited for",
            "Mend what the message names. Set-up is tried again without help.",
        ),
        FindingKind::StuckTeardown => (
            "stuck-teardown",
            "warning",
            "is no longer needed, and won't go",
            "Mend what the message names. Teardown is tried again without help.",
        ),
        FindingKind::DriverMissing => (
            "driver-missing",
            "warning",
            "is not registered, and work waits for it",
            "Start the driver's node plugin, and check that it registers in this root's \
             plugins_registry.",
        ),
        other => (other.name(), "warning", "is not well", "See the message."),
    };
    Words { kind, severity, state, advice }
}

pub(crate) fn view(agent: &Agent, finding: &Finding) -> control::Finding {
    let (words, layout) = (words(finding.kind), (&agent.scene.layout));
    let driver = finding.volume.as_ref().map(|volume| volume.driver.to_string());
    let (key, path, subject, obstacle) = match (finding.kind, &driver, &finding.place) {
        (FindingKind::DriverMissing, Some(driver), _) => {
            (driver.clone(), layout.registry(), format!("driver {driver}"), None)
        }
        (kind, _, Place::Site(site)) => {
            let path = match kind {
                FindingKind::BadRecord => layout.record_path(site),
                FindingKind::OrphanRecord => volume_dir(agent, site),
                _ => layout.path(site),
            };
            (site.to_string(), path, subject(finding, site), finding.obstacle.as_ref())
        }
        (.., Place::Path(path)) => (format!("{path:?}"), path.clone(), String::new(), None),
    };
    let obstacle: String = obstacle.iter().map(|obstacle| format!(": {obstacle}")).collect();
    let name = finding.pod.as_ref().map(|pod| &pod.name);
    let uid = finding.uid.as_ref();
    let message = match &finding.observation {
        Some(seen) => seen.message.clone(),
        None => format!("{subject} {}{obstacle}", words.state),
    };
    control::Finding {
        id: hex::encode(&Sha256::digest(format!("{} {key}", words.kind))[..8]),
        kind: words.kind.into(),
        severity: words.severity.into(),
        since: humantime::format_rfc3339_millis(agent.scene.clock.date(finding.since)).to_string(),
        path: path.to_string_lossy().into(),
        message: format!(
            "{message}{}",
            finding.remarks.iter().map(|r| format!("; {r}")).collect::<String>()
        ),
        advice: words.advice.into(),
        pod: uid.map(|uid| control::PodName {
            uid: uid.to_string(),
            namespace: name.map(|name| name.namespace.clone()),
            name: name.map(|name| name.name.clone()),
        }),
        claim: finding.claim.as_ref().map(ToString::to_string),
        driver,
    }
}

fn volume_dir(agent: &Agent, site: &Site) -> std::path::PathBuf {
    let mut path = (&agent.scene.layout).record_path(site);
    if !matches!(site, Site::Pod(_)) {
        path.pop();
    }
    path
}

fn subject(finding: &Finding, site: &Site) -> String {
    let pod = |uid| finding.pod.as_ref().map_or(format!("{uid}"), |pod| pod.name.to_string());
    match (site, &finding.claim) {
        (Site::Target(target), _) => format!("volume {} of pod {}", target.dir, pod(&target.pod)),
        (Site::Pod(uid), _) => format!("the directory of pod {}", pod(uid)),
        (Site::Stage(_), Some(claim)) => format!("the volume of claim {claim}"),
        (Site::Stage(_), None) => "a volume".into(),
    }
}
