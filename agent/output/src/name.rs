//! Names as kubectl takes them, such as `pod/db` with `-n shop`.

/// kubectl's words for the kinds that the agent knows by name.
const PODS: [&str; 3] = ["pod", "pods", "po"];
const CLAIMS: [&str; 3] = ["persistentvolumeclaim", "persistentvolumeclaims", "pvc"];
const VOLUMES: [&str; 3] = ["persistentvolume", "persistentvolumes", "pv"];

/// The kind that a name such as `po/db` begins with, as `pod`, `pvc` or `pv`, and the rest of it.
pub fn kind_of(word: &str) -> Option<(&'static str, &str)> {
    let (first, rest) = word.split_once('/')?;
    let kinds = [("pod", PODS), ("pvc", CLAIMS), ("pv", VOLUMES)];
    kinds.into_iter().find(|(_, words)| words.contains(&first)).map(|(kind, _)| (kind, rest))
}

/// The names that a word may stand for, as the agent writes them. The first is the likeliest.
///
/// Without `-n`, `pod/db` is first of all the pod `db` of a namespace that is named `pod`.
pub fn meanings(word: &str, namespace: Option<&str>) -> Vec<String> {
    match (kind_of(word), namespace) {
        (Some(("pv", name)), Some(_)) => vec![name.into()],
        (Some((_, name)), Some(namespace)) => vec![format!("{namespace}/{name}")],
        (Some((_, name)), None) => vec![word.into(), name.into()],
        (None, Some(namespace)) if !word.contains('/') => vec![format!("{namespace}/{word}")],
        (None, _) => vec![word.into()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_or_a_namespace_may_come_before_the_slash() {
        assert_eq!(meanings("pod/db", Some("shop")), ["shop/db"]);
        assert_eq!(meanings("pod/db", None), ["pod/db", "db"]);
        assert_eq!(meanings("pv/data", Some("shop")), ["data"]);
        assert_eq!(meanings("shop/db", Some("other")), ["shop/db"]);
        assert_eq!(meanings("/pod/db", Some("shop")), ["/pod/db"]);
    }
}
