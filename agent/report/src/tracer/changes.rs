//! Puts changes of the mount table into an event.

use std::path::Path;

use mountwarden_core::mask;
use mountwarden_mounts::Change;
use mountwarden_trace::{self as trace, Effect, Event, Kind, name};

use super::flags::AT_RECURSIVE;

/// How many of one call's changes are listed.
const LISTED: usize = 1000;

/// The event's target becomes the mount that the call named, or else the outermost that it changed.
///
/// A filesystem's new options show in all its mounts. One that has changed in nothing else does not
/// take the place of a path that the call `named`.
pub(super) fn describe(event: &mut Event, named: &Path, changes: &[Change]) {
    let rank = |change: &&Change| {
        let (mount, incidental) = (change.mount(), effect(change) == Effect::Changed);
        let is_bind_of_it = is_of_filesystem(change).then(|| mount.root != Path::new("/"));
        (mount.target != named, incidental, is_bind_of_it, mount.target.as_os_str().len())
    };
    let Some(change) = changes.iter().min_by_key(rank) else { return };
    let main = change.mount();
    let is_incidental = is_of_filesystem(change) && named.is_absolute()
        || is_side_effect(change, true) && event.kind == Kind::Umount;
    if !is_incidental {
        let (target, target_hex) = name(&main.target);
        (event.target, event.target_hex) = (Some(target), target_hex);
    }
    if !is_incidental || is_of_filesystem(change) {
        let (source, source_hex) = name(mask::source(&main.source));
        (event.source, event.source_hex) = (Some(source), source_hex);
        event.fstype = Some(main.fstype.to_string_lossy().into());
    }
    event.changes = changes.iter().take(LISTED).map(entry).collect();
    event.message = if changes.len() > LISTED {
        Some(format!("it changed {} mounts in all", changes.len()))
    } else {
        (is_of_filesystem(change) && main.target != named)
            .then(|| "the options of the whole filesystem changed".into())
    };
}

/// Whether the options of the mount's filesystem changed, and nothing else that a call can set.
pub(super) fn is_of_filesystem(change: &Change) -> bool {
    let Change::Changed { old, new } = change else { return false };
    old.super_options != new.super_options
        && (&old.target, &old.options, &old.propagation)
            == (&new.target, &new.options, &new.propagation)
}

/// Whether a `mount_setattr` with this path and these flags can have made a change.
pub(super) fn is_of_setattr(change: &Change, path: &Path, flags: u64) -> bool {
    let Change::Changed { old, new } = change else { return false };
    let is_below = flags & AT_RECURSIVE != 0 && path.is_absolute() && new.target.starts_with(path);
    (new.target == path || is_below)
        && old.target == new.target
        && (&old.options, &old.propagation) != (&new.options, &new.propagation)
}

/// Whether a change can follow from something else than a call on this mount: its source was
/// deleted, it has another parent, or its peers or master have gone.
pub(super) fn is_side_effect(change: &Change, calls_are_traced: bool) -> bool {
    let Change::Changed { old, new } = change else { return false };
    (&old.target, &old.options, &old.super_options)
        == (&new.target, &new.options, &new.super_options)
        && (calls_are_traced || old.propagation == new.propagation)
}

fn effect(change: &Change) -> Effect {
    match change {
        Change::Added(_) => Effect::Added,
        Change::Removed(_) => Effect::Removed,
        Change::Changed { old, new } if old.target != new.target => Effect::Moved,
        Change::Changed { .. } => Effect::Changed,
    }
}

fn entry(change: &Change) -> trace::Change {
    let (mount, effect) = (change.mount(), effect(change));
    let (target, target_hex) = name(&mount.target);
    let (from, from_hex) = match change {
        Change::Changed { old, .. } if effect == Effect::Moved => Some(name(&old.target)),
        _ => None,
    }
    .unzip();
    let options = format!("{},{}", mount.options, mount.super_options.to_string_lossy());
    let options = (effect != Effect::Removed).then(|| mask::options(&options));
    let from_hex = from_hex.flatten();
    trace::Change {
        effect,
        id: mount.id,
        target,
        target_hex,
        from,
        from_hex,
        root: (mount.root != Path::new("/")).then(|| name(&mount.root).0),
        options,
        ..Default::default()
    }
}
