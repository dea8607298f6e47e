//! The findings that the agents' Events tell of. One request gives those of every node, and it
//! takes no more than the right to list Events.

use std::collections::BTreeMap;

use anyhow::Result;
use mountwarden_core::FindingKind;
use mountwarden_proto::control::{Finding, PodName};
use serde_json::Value;

use crate::cluster::{Cluster, items, text};

const LABEL: &str = "mountwarden/finding";

/// Each node's findings whose last Event is a Warning.
pub(crate) fn standing(cluster: &Cluster) -> Result<BTreeMap<String, Vec<Finding>>> {
    let list = cluster.get(&["--all-namespaces", "--selector", LABEL], &["events"])?;
    Ok(by_node(items(&list["items"])))
}

fn by_node(events: &[Value]) -> BTreeMap<String, Vec<Finding>> {
    let mut events = Vec::from_iter(events);
    // An Event's own times have only whole seconds.
    events.sort_by_key(|it| text(&it["metadata"]["annotations"]["mountwarden/time"]));
    let key = |it: &Value| {
        [&it["source"]["host"], &it["metadata"]["labels"][LABEL]].map(|it| text(it).to_owned())
    };
    let last = BTreeMap::from_iter(events.into_iter().map(|it| (key(it), it)));
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for ([node, id], event) in last.into_iter().filter(|(_, it)| it["type"] == "Warning") {
        nodes.entry(node).or_default().push(finding(id, event));
    }
    nodes
}

fn finding(id: String, event: &Value) -> Finding {
    let fact =
        |name| text(&event["metadata"]["annotations"][format!("mountwarden/{name}")]).to_owned();
    let [object, namespace, name, uid] =
        ["kind", "namespace", "name", "uid"].map(|key| text(&event["involvedObject"][key]));
    let kind = fact("kind");
    let advice = FindingKind::ALL.iter().find(|it| it.name() == kind).map_or("", |it| it.advice());
    let message = text(&event["message"]);
    Finding {
        id,
        severity: fact("severity"),
        since: text(&event["firstTimestamp"]).into(),
        path: fact("path"),
        message: message
            .strip_suffix(advice)
            .unwrap_or(message)
            .trim_end_matches([' ', '.'])
            .into(),
        advice: advice.into(),
        pod: (object == "Pod").then(|| PodName {
            uid: uid.into(),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
        }),
        claim: (object == "PersistentVolumeClaim").then(|| format!("{namespace}/{name}")),
        kind,
        ..Finding::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_finding_stands_until_a_later_event_clears_it() {
        let event = |(id, kind, second): (&str, &str, u8)| {
            let time = format!("2026-01-01T00:00:0{second}Z");
            let metadata =
                json!({"labels": {LABEL: id}, "annotations": {"mountwarden/time": time}});
            json!({"metadata": metadata, "source": {"host": "a"}, "type": kind})
        };
        let events = [
            ("gone", "Normal", 2),
            ("gone", "Warning", 1),
            ("back", "Warning", 3),
            ("back", "Normal", 2),
        ];
        assert_eq!(
            Vec::from_iter(by_node(&events.map(event))["a"].iter().map(|it| &it.id)),
            ["back"]
        );
    }
}
