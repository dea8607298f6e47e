//! Findings as people and scripts get them.

mod subject;
mod words;

use std::{cmp::Reverse, fmt::Write, path::PathBuf};

use mountwarden_core::{Finding, FindingKind, Location, Mode, ProposedRepair, VolumeDir};
use mountwarden_proto::control::{self, FindingCause, FindingRepair};
use mountwarden_trace::name;
use sha2::{Digest, Sha256};

pub(crate) use self::{
    subject::pod_name,
    words::{Severity, severity},
};
use crate::agent::{Agent, Scene};

/// Every finding: the gravest kinds first, and the oldest of each kind first.
pub(crate) fn all(agent: &Agent) -> Vec<control::Finding> {
    let mut found = agent.scene.reconciler.findings(agent.scene.clock.now());
    found.sort_by_key(|finding| (Reverse(severity(finding.kind)), finding.kind, finding.since));
    found.iter().map(|finding| view(agent, finding)).collect()
}

/// A finding's id, which is the same in every run and release.
pub(crate) fn id(finding: &Finding) -> String {
    let key = match (finding.kind, &finding.volume, &finding.location) {
        (FindingKind::DriverMissing, Some(volume), _) => volume.driver.to_string(),
        (.., Location::VolumeDir(volume_dir)) => volume_dir.to_string(),
        (.., Location::Path(path)) => format!("{path:?}"),
    };
    hex::encode(&Sha256::digest(format!("{} {key}", finding.kind.name()))[..8])
}

pub(crate) fn view(agent: &Agent, finding: &Finding) -> control::Finding {
    let (scene, id, seen) = (&agent.scene, id(finding), finding.observation.as_ref());
    let origin = agent.announcer.origin(scene, finding, &id);
    let (path, path_hex) = name(place_path(scene, finding.kind, &finding.location));
    // With no grace, nothing has shown that the state lasts.
    let passing = finding.passing && scene.grace.is_zero();
    let volume = finding.volume.as_ref();
    control::Finding {
        id,
        kind: finding.kind.name().into(),
        severity: severity(finding.kind).name().into(),
        since: humantime::format_rfc3339_millis(origin.since).to_string(),
        path,
        path_hex,
        message: message(finding, origin.cause.as_ref(), passing),
        advice: words::advice(finding.kind).into(),
        pod: finding.uid.as_ref().map(|uid| pod_name(uid, finding.pod.as_deref())),
        claim: finding.claim.as_ref().map(ToString::to_string),
        driver: volume.map(|volume| volume.driver.to_string()),
        handle: volume
            .filter(|_| finding.kind != FindingKind::DriverMissing)
            .map(|volume| volume.handle.to_string()),
        plugin: seen.and_then(|seen| seen.plugin.clone()),
        server: seen.and_then(|seen| seen.server.clone()),
        cause: origin.cause,
        repair: finding.repair.as_ref().map(|proposed| repair(scene.mode, proposed)),
        passing: passing.then_some(true),
    }
}

/// The path of a finding.
pub(crate) fn place_path(
    Scene { layout, .. }: &Scene,
    kind: FindingKind,
    location: &Location,
) -> PathBuf {
    match (kind, location) {
        (_, Location::Path(path)) => path.clone(),
        (FindingKind::DriverMissing, _) => layout.registry(),
        (FindingKind::BadRecord, Location::VolumeDir(volume_dir)) => layout.record_path(volume_dir),
        (
            FindingKind::OrphanRecord,
            Location::VolumeDir(volume_dir @ (VolumeDir::Target(_) | VolumeDir::Stage(_))),
        ) => {
            let mut dir = layout.record_path(volume_dir);
            dir.pop();
            dir
        }
        (_, Location::VolumeDir(volume_dir)) => layout.path(volume_dir),
    }
}

fn message(finding: &Finding, cause: Option<&FindingCause>, passing: bool) -> String {
    let mut message = match (subject::of(finding), &finding.observation) {
        (Some(subject), Some(seen)) => format!("{subject}: {}", seen.message),
        (None, Some(seen)) => seen.message.clone(),
        (subject, None) => {
            format!("{} {}", subject.as_deref().unwrap_or("it"), words::state(finding.kind))
        }
    };
    // A missing driver's obstacle is itself.
    if let Some(obstacle) = &finding.obstacle
        && finding.kind != FindingKind::DriverMissing
    {
        _ = write!(message, ": {obstacle}");
    }
    let doubt = passing.then(|| words::PASSING.to_owned());
    for more in finding.remarks.iter().cloned().chain(cause.map(subject::cause)).chain(doubt) {
        _ = write!(message, "; {more}");
    }
    message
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
