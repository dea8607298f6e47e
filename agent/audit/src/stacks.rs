//! Finds mounts that are stacked on one path, and a namespace that nears `fs.mount-max`.

use std::path::Path;

use mountwarden_core::{Certainty, FindingKind, Location, Observation, Position, Severity};
use mountwarden_disk::GlobalPath;
use mountwarden_host::{content, shows};
use mountwarden_mounts::Mount;

use crate::{identity::describe, remote::is_fuse, server_of, view::AuditView};

/// Outside volumes, a few stacked mounts are normal, as under an automount.
const TOLERATED_ELSEWHERE: usize = 7;
/// At this percentage of the limit, a stack that doubles reaches the limit in two steps.
const WARNING_PERCENT: usize = 25;

pub(crate) fn stack(view: AuditView<'_>, path: &Path) -> Option<Observation> {
    let on_another = |parent| view.node.table.get(parent).is_some_and(|under| under.target == path);
    let upper = view.mounts_at(path).filter(|it| it.parent_id != it.id && on_another(it.parent_id));
    let depth = upper.count() + 1;
    let message = format!("{depth} mounts are stacked on one path");
    let what = |certainty| (FindingKind::StackedMount, certainty);
    match (view.role(path), view.node.layout.locate(path)) {
        _ if depth == 1 => None,
        (Some(role), located) => {
            // The reconciler raises the finding for a CSI volume itself, so this only adds to it.
            let (certainty, count) = match located {
                Some((_, Position::At)) => {
                    (Certainty::Remark, format!("the stack is {depth} deep"))
                }
                _ => (Certainty::Certain, message),
            };
            let (severity, meaning) = judge(view, path, depth)?;
            let seen = view.observe(path, &role, what(certainty), count + &meaning);
            Some(seen.with_severity(severity))
        }
        (None, _) => (depth > TOLERATED_ELSEWHERE).then(|| {
            let location = Location::Path(view.shown(path));
            Observation::new(FindingKind::StackedMount, location, Certainty::Certain, message)
        }),
    }
}

/// How much harm a stack on a volume's path does, and words to add that say why.
fn judge(view: AuditView<'_>, path: &Path, depth: usize) -> Option<(Severity, String)> {
    let top = view.top(path)?;
    let is_lowest =
        |it: &&Mount| view.node.table.get(it.parent_id).is_none_or(|up| up.target != path);
    let lowest = view.mounts_at(path).find(is_lowest)?;
    let is_recovery = server_of(top).is_some()
        && (&top.fstype, &top.root) == (&lowest.fstype, &lowest.root)
        && (top.source == lowest.source || is_fuse(top));
    Some(if content(top) == content(lowest) {
        (Severity::Warning, String::new())
    } else if shows(top, &content(lowest)) && depth == 2 && view.role(path)?.pod().is_none() {
        (
            Severity::Notice,
            ", as after a driver has bound a part of the volume over the whole".into(),
        )
    } else if is_recovery {
        let meaning = ", as after a driver has mounted a new connection over a dead one. The top \
                       mount is the one that works, and must stay";
        (
            if depth > TOLERATED_ELSEWHERE { Severity::Warning } else { Severity::Notice },
            meaning.into(),
        )
    } else if GlobalPath::shown_by(&lowest.root).is_some() {
        (Severity::Warning, ", and the lowest is a bind of the bare staging directory".into())
    } else {
        (Severity::Critical, format!(", and {} hides {}", describe(top), describe(lowest)))
    })
}

pub(crate) fn limit(view: AuditView<'_>, most: usize) -> Option<Observation> {
    let count = view.node.table.len();
    if count * 100 < most.saturating_mul(WARNING_PERCENT) {
        return None;
    }
    let (path, ids) = view.index.mounts.iter().max_by_key(|(_, ids)| ids.len())?;
    let mut message = format!("the namespace has {count} mounts, and fs.mount-max is {most}");
    if ids.len() > TOLERATED_ELSEWHERE {
        message += &format!("; {} of them are on {}", ids.len(), path.display());
    }
    let location = Location::Path("/proc/sys/fs/mount-max".into());
    Some(Observation::new(FindingKind::MountLimit, location, Certainty::Certain, message))
}
