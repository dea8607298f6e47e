//! Which nodes to ask about a pod, claim or volume.
//!
//! A pod that waits with a Multi-Attach error is on the wrong node to learn why. Its claim leads to
//! its volume, and that volume's attachments to the node that still holds it.

use anyhow::{Context, Result, ensure};
use mountwarden_output::name;
use mountwarden_trace::Escaped;
use serde_json::Value;

use crate::cluster::{Cluster, items, text};

/// A node, and what to have explained there.
type Visit = (String, String);

/// An object that is named as `NS/NAME`, `KIND/NAME` or `NAME`, or null.
fn namespaced(cluster: &Cluster, kind: &str, word: &str) -> Result<Value> {
    let get = |namespace: Option<&str>, name| {
        let flag = namespace.map(|namespace| format!("--namespace={namespace}"));
        cluster.get(flag.as_deref().as_slice(), &[kind, name])
    };
    let chosen = cluster.namespace.as_deref();
    match (name::kind_of(word), word.split_once('/')) {
        (Some((own, name)), Some((first, _))) => {
            let as_kubectl = if own == kind { get(chosen, name)? } else { Value::Null };
            // A namespace may be named as a kind is. Most users may not look there.
            let literal = || get(Some(first), name).ok().filter(|it| !it.is_null());
            Ok(chosen.is_none().then(literal).flatten().unwrap_or(as_kubectl))
        }
        (_, Some((namespace, name))) => get(Some(namespace), name),
        _ => get(chosen, word),
    }
}

fn full_name(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub(crate) fn node_of_pod(cluster: &Cluster, word: &str) -> Result<String> {
    let node = namespaced(cluster, "pod", word)?["spec"]["nodeName"].as_str().map(Into::into);
    node.with_context(|| format!("no pod {word:?} is on a node: name one with --node"))
}

/// The names of the claims that a pod uses.
fn claims(pod: &Value) -> impl Iterator<Item = String> {
    items(&pod["spec"]["volumes"]).iter().filter_map(|volume| match volume.get("ephemeral") {
        Some(_) => Some(format!("{}-{}", text(&pod["metadata"]["name"]), text(&volume["name"]))),
        None => volume["persistentVolumeClaim"]["claimName"].as_str().map(Into::into),
    })
}

pub(crate) fn find(cluster: &Cluster, word: &str) -> Result<Vec<Visit>> {
    ensure!(!word.starts_with(['/', '.']), "a path is on some node: name it with --node");
    let pod = namespaced(cluster, "pod", word)?;
    if !pod.is_null() {
        return of_pod(cluster, &pod);
    }
    let claim = namespaced(cluster, "pvc", word)?;
    let volume = claim["spec"]["volumeName"]
        .as_str()
        .or((!word.contains('/')).then_some(word))
        .or(name::kind_of(word).filter(|it| it.0 == "pv").map(|it| it.1));
    let mut visits = Vec::new();
    for volume in volumes(cluster, Vec::from_iter(volume.map(Into::into)))? {
        let users = users(cluster, &volume.spec["claimRef"])?;
        for node in volume.attached_to.iter().chain(&users) {
            volume.visit(node, &mut visits);
        }
    }
    ensure!(
        !visits.is_empty(),
        "no node has a pod, claim or volume {word:?}; for one that is gone, give --node"
    );
    Ok(visits)
}

/// The pod's own node, and each other one that holds a volume which it can't share.
fn of_pod(cluster: &Cluster, pod: &Value) -> Result<Vec<Visit>> {
    let node = pod["spec"]["nodeName"].as_str().context("the pod is not on a node yet")?;
    let mut visits = vec![(node.to_owned(), full_name(pod))];
    let namespace = text(&pod["metadata"]["namespace"]);
    let read = || {
        let claims =
            claims(pod).map(|claim| namespaced(cluster, "pvc", &format!("{namespace}/{claim}")));
        let claims = claims.collect::<Result<Vec<_>>>()?;
        let names = claims.iter().filter_map(|it| it["spec"]["volumeName"].as_str());
        volumes(cluster, names.map(Into::into).collect())
    };
    // A pod's owner may seldom read volumes and attachments, and its own node still has an answer.
    let volumes = read().unwrap_or_else(|error| {
        eprintln!("{}", Escaped(format_args!("only the pod's own node is asked: {error:#}")));
        Vec::new()
    });
    let is_shared =
        |it: &Volume| items(&it.spec["accessModes"]).iter().any(|it| text(it).ends_with("Many"));
    for volume in volumes.iter().filter(|it| !is_shared(it)) {
        for node in &volume.attached_to {
            if !volume.visit(node, &mut visits) {
                continue;
            }
            let name = &volume.name;
            let note =
                format!("volume {name} is still attached to node {node}, which is asked too");
            eprintln!("{}", Escaped(note));
        }
    }
    Ok(visits)
}

/// A PersistentVolume, with the nodes of its attachments.
struct Volume {
    name: String,
    spec: Value,
    attached_to: Vec<String>,
}

impl Volume {
    /// Adds a visit for this volume unless the node has one, and says whether it did.
    fn visit(&self, node: &str, visits: &mut Vec<Visit>) -> bool {
        let is_new = visits.iter().all(|(known, _)| known != node);
        let subject = self.spec["csi"]["volumeHandle"].as_str().unwrap_or(&self.name);
        visits.extend(is_new.then(|| (node.into(), subject.into())));
        is_new
    }
}

fn volumes(cluster: &Cluster, names: Vec<String>) -> Result<Vec<Volume>> {
    let attachments =
        if names.is_empty() { Value::Null } else { cluster.get(&[], &["volumeattachments"])? };
    let volume = |name: String| {
        let own = items(&attachments["items"])
            .iter()
            .filter(|it| it["spec"]["source"]["persistentVolumeName"] == name);
        let attached_to = own.map(|it| text(&it["spec"]["nodeName"]).to_owned()).collect();
        Ok(Volume { spec: cluster.get(&[], &["pv", &name])?["spec"].take(), name, attached_to })
    };
    names.into_iter().map(volume).collect()
}

/// The nodes of the pods that use a claim, since not every volume is attached.
fn users(cluster: &Cluster, claim: &Value) -> Result<Vec<String>> {
    let Some(namespace) = claim["namespace"].as_str() else { return Ok(Vec::new()) };
    let pods = cluster.get(&[&format!("--namespace={namespace}")], &["pods"])?;
    let using =
        items(&pods["items"]).iter().filter(|pod| claims(pod).any(|name| claim["name"] == name));
    Ok(using.filter_map(|pod| pod["spec"]["nodeName"].as_str().map(Into::into)).collect())
}
