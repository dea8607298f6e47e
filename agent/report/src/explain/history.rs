//! A subject's history, the event in it that is to blame, and the sentence that sums it all up.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
};

use mountwarden_output::explanation::who;
use mountwarden_proto::control::{Actor, Explanation, Happening, PodName};
use mountwarden_trace::{Effect, Event, History, Kind};
use nix::errno::Errno;

use super::state::Draft;

/// The most events that are listed.
const LONGEST: usize = 1000;

pub(super) fn add(draft: &mut Draft<'_>, history: &History, length: usize) {
    let (mut latest, mut unmounts) = (VecDeque::new(), BTreeMap::<PathBuf, Event>::new());
    let filters = &draft.subject.filters;
    for event in history
        .read()
        .filter(|it| it.kind != Kind::Gap && filters.iter().any(|filter| filter.matches(it)))
    {
        draft.subject.known = true;
        let removed = event.changes.iter().filter(|change| change.effect == Effect::Removed);
        let paths =
            event.target.iter().chain(removed.map(|change| &change.target)).map(PathBuf::from);
        if event.kind == Kind::Umount {
            unmounts.extend(paths.map(|path| (path, event.clone())));
        } else if event.kind == Kind::Csi
            && event.call.as_ref().is_some_and(|call| call.starts_with("NodeUn"))
            && !event.failed()
        {
            // That unmount was asked for.
            for path in paths {
                unmounts.remove(&path);
            }
        }
        if latest.len() >= length.min(LONGEST) {
            latest.pop_front();
        }
        if length > 0 {
            latest.push_back(event);
        }
    }
    let is_busy = |event: &Event| event.errno == Some(Errno::EBUSY as i32);
    draft.busy =
        unmounts.iter().filter(|(_, event)| is_busy(event)).map(|(path, _)| path.clone()).collect();

    // A stage comes and goes with other pods, so only one that is missing now has a culprit.
    let blamable = |(path, event): &(&PathBuf, &Event)| {
        let Some(point) = draft.mount_points.iter().find(|point| point.path == **path) else {
            let is_about_it = draft.subject.path.is_some() || draft.mount_points.is_empty();
            return !event.failed() && (is_about_it || is_lacking(draft, event));
        };
        if is_busy(event) {
            return point.mount.is_some();
        }
        point.wanted && !event.failed() && (point.mount.is_none() || event.pod.is_some())
    };
    let cause =
        unmounts.iter().filter(blamable).map(|(_, event)| event).max_by_key(|event| event.seq);
    draft.explanation.cause = cause.map(happening);
    // A finding can be recorded before the call that caused it, which is recorded as it returns.
    latest.make_contiguous().sort_by_key(|event| event.time);
    draft.explanation.history = latest.iter().map(happening).collect();
}

/// Whether a finding is about the path that an event names.
fn is_lacking(draft: &Draft<'_>, event: &Event) -> bool {
    draft.explanation.findings.iter().any(|finding| Some(&finding.path) == event.target.as_ref())
}

fn happening(event: &Event) -> Happening {
    let process = event.process.clone().map(|process| Actor {
        pid: process.pid.unwrap_or(0),
        comm: process.comm,
        uid: process.uid,
        container: process.container,
        container_name: process.container_name,
        pod: process.pod.map(|pod| PodName {
            uid: pod.uid,
            namespace: pod.namespace,
            name: pod.name,
        }),
    });
    let (time, text) =
        (format!("{:.3}", event.time), format!("{}: {}", event.result(), event.summary()));
    Happening { seq: event.seq, time, kind: event.kind.name().into(), text, process }
}

pub(super) fn sum_up(Draft { explanation, busy, .. }: Draft<'_>) -> Explanation {
    let Explanation { subject, volumes, findings, cause, holders, .. } = &explanation;
    let places =
        || volumes.iter().flat_map(|volume| volume.places.iter().map(move |place| (volume, place)));
    let waiting =
        places().find_map(|(volume, place)| Some((&volume.name, place.obstacle.as_ref()?)));
    let mut links =
        volumes.iter().flat_map(|volume| volume.chain.iter().map(move |link| (volume, link)));
    let mut summary = match (findings.first(), waiting, links.find(|(_, link)| link.broken)) {
        (Some(finding), ..) => finding.message.clone(),
        (_, Some((volume, obstacle)), _) => {
            format!("{subject} waits for volume {volume}: {obstacle}")
        }
        (.., Some((volume, link))) => {
            format!("the {} of volume {} is broken: {}", link.role, volume.name, link.state)
        }
        _ if volumes.is_empty() => format!("{subject} has no mounted volume on this node"),
        _ if places().any(|(_, place)| place.mounted != "no") => {
            format!("{subject} is mounted, and nothing is wrong now")
        }
        _ => format!("{subject} is not mounted"),
    };
    // A finding that knows its cause has named it.
    if let Some(cause) =
        cause.as_ref().filter(|_| findings.first().is_none_or(|it| it.cause.is_none()))
    {
        let by = cause.process.as_ref().map_or("a process that was not seen".into(), who);
        summary += &match cause.text.starts_with("EBUSY") && !busy.is_empty() {
            true => format!("; an unmount by {by} failed with EBUSY at {}", cause.time),
            false => format!("; it was last unmounted by {by} at {}", cause.time),
        };
    }
    if let Some(holder) = holders.first() {
        let by = holder.process.as_ref().map(|actor| who(actor) + " ").unwrap_or_default();
        if !summary.contains(&holder.hold) {
            summary += &format!("; {by}{}", holder.hold);
        }
    }
    Explanation { summary, ..explanation }
}
