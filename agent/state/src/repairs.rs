//! `repairs.json`: opt-outs, graces and attempts.

use std::{
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use mountwarden_core::{PodUid, RepairHistory, Workload};
use serde::{Deserialize, Serialize};

use crate::{
    json::{self, boot_id},
    v1::{DirV1, KindV1, LocationV1, ObjectV1, VERSION, VolumeV1},
    write::write_synced,
};

/// Each time is in milliseconds since 1970.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stored {
    version: u32,
    /// Agents of different roots may be given one state directory.
    root: PathBuf,
    /// A grace that began in another boot says nothing of this boot's kubelet.
    boot_id: String,
    opt_outs: Vec<OptOut>,
    graces: Vec<Grace>,
    failures: Vec<Failure>,
    evictions: Vec<Eviction>,
    paced: Vec<Paced>,
}

#[derive(Serialize, Deserialize)]
struct OptOut {
    pod: PodUid,
    volumes: Vec<VolumeV1>,
}

#[derive(Serialize, Deserialize)]
struct Grace {
    kind: KindV1,
    #[serde(rename = "place")]
    location: LocationV1,
    began: u64,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    kind: KindV1,
    #[serde(rename = "place")]
    location: LocationV1,
    count: u32,
    last: u64,
    reason: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Eviction {
    /// The controller's kind, or nothing for a claim.
    controller: Option<String>,
    object: ObjectV1,
    pods: Vec<PodUid>,
    last_fault: u64,
}

#[derive(Serialize, Deserialize)]
struct Paced {
    subject: DirV1,
    at: u64,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Returns `None` if there is no file, or it is of another version or root.
pub fn read(path: &Path, root: &Path) -> io::Result<Option<RepairHistory>> {
    let stored = json::read::<Stored>(path)?.filter(|it| it.version == VERSION && it.root == root);
    let Some(stored) = stored else { return Ok(None) };
    let (now, mut history) = (now(), RepairHistory::default());
    let age = |date| now.saturating_sub(Duration::from_millis(date));
    for OptOut { pod, volumes } in stored.opt_outs {
        history.opt_outs.insert(pod, volumes.into_iter().map(Into::into).collect());
    }
    let same_boot = stored.boot_id == boot_id();
    for Grace { kind, location, began } in stored.graces.into_iter().filter(|_| same_boot) {
        history.graces.insert((kind.0, location.into()), age(began));
    }
    for Failure { kind, location, count, last, reason } in stored.failures {
        history.failures.insert((kind.0, location.into()), (count, age(last), reason));
    }
    for Eviction { controller, object, pods, last_fault } in stored.evictions {
        let workload = match controller {
            None => Workload::Claim(object.into()),
            Some(kind) => Workload::Controller(kind, object.into()),
        };
        history.evictions.insert(workload, (pods.into_iter().collect(), age(last_fault)));
    }
    history.paced.extend(stored.paced.into_iter().map(|it| (it.subject.into(), age(it.at))));
    Ok(Some(history))
}

/// Replaces the file.
pub fn write(path: &Path, root: &Path, history: RepairHistory) -> io::Result<()> {
    let now = now();
    let date = |age| u64::try_from(now.saturating_sub(age).as_millis()).unwrap_or(u64::MAX);
    let mut stored =
        Stored { version: VERSION, root: root.into(), boot_id: boot_id(), ..Stored::default() };
    for (pod, volumes) in history.opt_outs {
        stored
            .opt_outs
            .push(OptOut { pod, volumes: volumes.into_iter().map(Into::into).collect() });
    }
    for ((kind, at), age) in history.graces {
        stored.graces.push(Grace { kind: KindV1(kind), location: at.into(), began: date(age) });
    }
    for ((kind, at), (count, age, reason)) in history.failures {
        let (kind, location) = (KindV1(kind), at.into());
        stored.failures.push(Failure { kind, location, count, last: date(age), reason });
    }
    for (workload, (pods, age)) in history.evictions {
        let (controller, object) = match workload {
            Workload::Claim(claim) => (None, claim.into()),
            Workload::Controller(kind, name) => (Some(kind), name.into()),
        };
        let pods = Vec::from_iter(pods);
        stored.evictions.push(Eviction { controller, object, pods, last_fault: date(age) });
    }
    for (subject, age) in history.paced {
        stored.paced.push(Paced { subject: subject.into(), at: date(age) });
    }
    write_synced(path, &serde_json::to_vec(&stored)?)
}
