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
    let (pod, mut visits, mut volumes) =
        (namespaced(cluster, "pod", word)?, Vec::new(), Vec::new());
    if !pod.is_null() {
        let node = pod["spec"]["nodeName"].as_str().context("the pod is not on a node yet")?;
        visits.push((node.to_owned(), full_name(&pod)));
        for claim in claims(&pod) {
            let claim = namespaced(
                cluster,
                "pvc",
                &format!("{}/{claim}", text(&pod["metadata"]["namespace"])),
            )?;
            volumes.extend(claim["spec"]["volumeName"].as_str().map(str::to_owned));
        }
    } else {
        let claim = namespaced(cluster, "pvc", word)?;
        volumes.extend(
            claim["spec"]["volumeName"]
                .as_str()
                .or((!word.contains('/')).then_some(word))
                .or(name::kind_of(word).filter(|it| it.0 == "pv").map(|it| it.1))
                .map(Into::into),
        );
    }
    let attachments =
        if volumes.is_empty() { Value::Null } else { cluster.get(&[], &["volumeattachments"])? };
    for name in volumes {
        let volume = cluster.get(&[], &["pv", &name])?;
        let shared =
            items(&volume["spec"]["accessModes"]).iter().any(|mode| text(mode).ends_with("Many"));
        let own = items(&attachments["items"])
            .iter()
            .filter(|it| it["spec"]["source"]["persistentVolumeName"] == name);
        let mut nodes = Vec::from_iter(own.map(|it| text(&it["spec"]["nodeName"]).to_owned()));
        if pod.is_null() {
            nodes.extend(users(cluster, &volume["spec"]["claimRef"])?);
        } else if shared {
            continue;
        }
        let subject = volume["spec"]["csi"]["volumeHandle"].as_str().unwrap_or(&name);
        for node in nodes {
            if visits.iter().all(|(known, _)| *known != node) {
                if !pod.is_null() {
                    let note = format!(
                        "volume {name} is still attached to node {node}, which is asked too"
                    );
                    eprintln!("{}", Escaped(note));
                }
                visits.push((node, subject.into()));
            }
        }
    }
    ensure!(
        !visits.is_empty(),
        "no node has a pod, claim or volume {word:?}; for one that is gone, give --node"
    );
    Ok(visits)
}

/// The nodes of the pods that use a claim, since not every volume is attached.
fn users(cluster: &Cluster, claim: &Value) -> Result<Vec<String>> {
    let Some(namespace) = claim["namespace"].as_str() else { return Ok(Vec::new()) };
    let pods = cluster.get(&[&format!("--namespace={namespace}")], &["pods"])?;
    let using =
        items(&pods["items"]).iter().filter(|pod| claims(pod).any(|name| claim["name"] == name));
    Ok(using.filter_map(|pod| pod["spec"]["nodeName"].as_str().map(Into::into)).collect())
}
