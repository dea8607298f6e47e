//! Finds mounts that are stacked on one path, and a namespace that nears `fs.mount-max`.

use std::path::Path;

use mountwarden_core::{Certainty, FindingKind, Location, Observation, Position};

use crate::view::AuditView;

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
        // The reconciler raises this finding itself, so only the depth is added.
        (Some(role), Some((_, Position::At))) => {
            let message = format!("the stack is {depth} deep");
            Some(view.observe(path, &role, what(Certainty::Remark), message))
        }
        (Some(role), _) => Some(view.observe(path, &role, what(Certainty::Certain), message)),
        (None, _) => (depth > TOLERATED_ELSEWHERE).then(|| {
            let location = Location::Path(view.shown(path));
            Observation::new(FindingKind::StackedMount, location, Certainty::Certain, message)
        }),
    }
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
