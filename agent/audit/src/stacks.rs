//! Mounts that pile up: on one path, and in the whole namespace.

use std::path::Path;

use mountwarden_core::{FindingKind, Observation, Place, Position, Weight};

use crate::view::View;

/// Hosts have short piles by design, as under an automount. No volume has.
const TOLERATED_ELSEWHERE: usize = 7;
/// A pile that doubles is two steps from the limit at this share of it, in percent.
const WORRYING_SHARE: usize = 25;

pub(crate) fn pile(view: View<'_>, path: &Path) -> Option<Observation> {
    let on_another =
        |parent| view.facts.table.get(parent).is_some_and(|under| under.target == path);
    let upper = view.mounts_at(path).filter(|it| it.parent_id != it.id && on_another(it.parent_id));
    let depth = upper.count() + 1;
    let message = format!("{depth} mounts are piled on one path");
    let what = |weight| (FindingKind::StackedMount, weight);
    match (view.spot(path), view.facts.layout.locate(path)) {
        _ if depth == 1 => None,
        // The reconciler sees these itself.
        (Some(spot), Some((_, Position::At))) => Some(view.observe(
            path,
            &spot,
            what(Weight::Remark),
            format!("the pile is {depth} deep"),
        )),
        (Some(spot), _) => Some(view.observe(path, &spot, what(Weight::Certain), message)),
        (None, _) => (depth > TOLERATED_ELSEWHERE).then(|| {
            let place = Place::Path(view.shown(path));
            Observation::new(FindingKind::StackedMount, place, Weight::Certain, message)
        }),
    }
}

pub(crate) fn limit(view: View<'_>, most: usize) -> Option<Observation> {
    let count = view.facts.table.len();
    if count * 100 < most.saturating_mul(WORRYING_SHARE) {
        return None;
    }
    let (path, ids) = view.index.mounts.iter().max_by_key(|(_, ids)| ids.len())?;
    let mut message = format!("the namespace has {count} mounts, and fs.mount-max is {most}");
    if ids.len() > TOLERATED_ELSEWHERE {
        message += &format!("; {} of them are on {}", ids.len(), path.display());
    }
    let place = Place::Path("/proc/sys/fs/mount-max".into());
    Some(Observation::new(FindingKind::MountLimit, place, Weight::Certain, message))
}
