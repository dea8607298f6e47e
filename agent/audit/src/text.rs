//! Phrases that several messages share.

use mountwarden_host::Holder;

/// Lists the first few items, as in `a, b, c and 4 more`.
pub(crate) fn some_of(items: impl IntoIterator<Item = impl ToString>, total: usize) -> String {
    let shown: Vec<_> = items.into_iter().take(3).map(|item| item.to_string()).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Names a holder, with the pod that it runs in.
pub(crate) fn holder_name(holder: &Holder) -> String {
    match holder.process.as_ref().and_then(|process| Some((process, process.owner.pod.as_ref()?))) {
        Some((process, pod)) => format!("{process} of pod {pod} {}", holder.hold),
        None => holder.to_string(),
    }
}
