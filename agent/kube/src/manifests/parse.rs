//! From a file's documents to the objects that the agent cares for.

use std::{collections::BTreeMap, fmt, io, panic, sync::Arc, thread};

use k8s_openapi::{
    api::{
        core::v1 as k8s,
        storage::v1::{CSIDriver, VolumeAttachment},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use mountwarden_core::{ObjectRef, PodUid};
use sha2::{Digest, Sha256};

use super::{
    decode::{closest_name, decode},
    error::ParseError,
    validate,
    yaml::{self, Node, Value},
};
use crate::{
    objects::{Claim, Driver, Volume, given, object_ref},
    other_source::source_kinds,
    request::PodRequest,
    resolve::check_name,
    text::quoted,
};

const MAX_OBJECTS: usize = 10_000;
/// How many notices a file may put in the log.
const MAX_NOTICES: usize = 20;
/// At the deepest nesting, an unoptimized parser overflows the default stack of 2 MiB.
const STACK_BYTES: usize = 8 << 20;
const CORE: [&str; 5] = ["Pod", "PersistentVolumeClaim", "PersistentVolume", "Secret", "List"];
const STORAGE: [&str; 2] = ["CSIDriver", "VolumeAttachment"];

/// What makes two objects the same one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Pod(PodUid),
    Claim(ObjectRef),
    Volume(String),
    Driver(String),
    Secret(ObjectRef),
    Attachment(String),
}

#[derive(Debug, PartialEq)]
pub(super) enum Object {
    Pod { node: Option<String>, request: Arc<PodRequest> },
    Claim(Claim),
    Volume(Box<Volume>),
    Driver(Driver),
    Secret(RedactedSecret),
    Attachment(Box<VolumeAttachment>),
}

/// A Secret that `Debug` does not show.
#[derive(PartialEq)]
pub(super) struct RedactedSecret(pub(super) Box<k8s::Secret>);

/// The content of a good file.
#[derive(Default)]
pub(super) struct Parsed {
    pub(super) objects: BTreeMap<Key, Arc<Object>>,
    /// What was passed over, that its author may have expected to take effect.
    pub(super) notices: Vec<String>,
}

/// Parses a file on a thread of its own. The outer error says that no thread could be started.
pub(super) fn parse(content: &[u8]) -> io::Result<Result<Parsed, ParseError>> {
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(STACK_BYTES);
        let parser = parser.spawn_scoped(scope, || parse_documents(content))?;
        Ok(parser.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

fn parse_documents(content: &[u8]) -> Result<Parsed, ParseError> {
    let (mut parsed, mut empty) = (Parsed::default(), true);
    yaml::documents(content, |document| {
        empty = false;
        parsed.add(document, None)
    })?;
    if empty {
        return Err(ParseError::of_file("it is empty; to remove its objects, delete the file"));
    }
    Ok(parsed)
}

impl Parsed {
    /// The items of a typed list, such as a `PodList`, need not repeat their kind.
    fn add(&mut self, node: &Node, implied: Option<&str>) -> Result<(), ParseError> {
        if !matches!(node.value, Value::Map(_)) {
            return Err(ParseError::new(node.line, "expected an object, with apiVersion and kind"));
        }
        let kind =
            node.get("kind").and_then(Node::text).or(implied).filter(|kind| !kind.is_empty());
        let kind = kind.ok_or_else(|| node.error("kind", "it is missing"))?;
        let item_kind = kind.strip_suffix("List");
        if !is_ours(node, item_kind.filter(|kind| !kind.is_empty()).unwrap_or(kind))? {
            self.notice(node.line, &format!("skipping an object of kind {}", quoted(kind)));
            return Ok(());
        }
        if item_kind.is_some() {
            let Some(Value::List(items)) = node.get("items").map(|items| &items.value) else {
                return Err(node.error("items", "expected a list"));
            };
            return items.iter().enumerate().try_for_each(|(index, item)| {
                self.add(item, item_kind).map_err(|error| error.in_item(index).inside("items"))
            });
        }
        let (key, object) = self.object(node, kind)?;
        if self.objects.get(&key).is_some_and(|first| **first != object) {
            return Err(node.error("metadata.name", format!("{key} is defined twice")));
        }
        self.objects.insert(key, Arc::new(object));
        if self.objects.len() > MAX_OBJECTS {
            return Err(ParseError::new(
                node.line,
                format!("the file has over {MAX_OBJECTS} objects"),
            ));
        }
        Ok(())
    }

    fn object(&mut self, node: &Node, kind: &str) -> Result<(Key, Object), ParseError> {
        Ok(match kind {
            "Pod" => self.pod(node, decode(node)?)?,
            "PersistentVolumeClaim" => {
                let claim: k8s::PersistentVolumeClaim = decode(node)?;
                validate::claim(node, &claim)?;
                (Key::Claim(name(node, &claim.metadata)?), Object::Claim(claim.into()))
            }
            "PersistentVolume" => {
                let volume: k8s::PersistentVolume = decode(node)?;
                validate::volume(node, &volume)?;
                let key = Key::Volume(name(node, &volume.metadata)?.name);
                (key, Object::Volume(Box::new(volume.into())))
            }
            "CSIDriver" => {
                let driver: CSIDriver = decode(node)?;
                validate::driver(node, &driver)?;
                (Key::Driver(name(node, &driver.metadata)?.name), Object::Driver(driver.into()))
            }
            "Secret" => {
                let secret = decode::<Box<k8s::Secret>>(node)?;
                (Key::Secret(name(node, &secret.metadata)?), Object::Secret(RedactedSecret(secret)))
            }
            _ => {
                let attachment: Box<VolumeAttachment> = decode(node)?;
                let key = Key::Attachment(name(node, &attachment.metadata)?.name);
                (key, Object::Attachment(attachment))
            }
        })
    }

    fn pod(&mut self, node: &Node, mut pod: k8s::Pod) -> Result<(Key, Object), ParseError> {
        let name = name(node, &pod.metadata)?;
        let spec = pod.spec.get_or_insert_default();
        validate::pod(node, spec)?;
        for bare in spec.volumes.iter_mut().flatten().filter(|one| source_kinds(one).is_empty()) {
            bare.empty_dir = Some(k8s::EmptyDirVolumeSource::default());
        }
        let volumes = spec.volumes.iter().flatten().map(|volume| volume.name.clone());
        let (declared, on_node) = (Vec::from_iter(volumes), given(spec.node_name.clone()));
        pod.metadata.uid = given(pod.metadata.uid).or_else(|| Some(stable_uid(&name)));
        pod.metadata.namespace = Some(name.namespace);
        let request = PodRequest::new(pod);
        let request = request.map_err(|error| node.error("metadata.uid", error.to_string()))?;
        for unused in declared.iter().filter(|one| request.volumes.iter().all(|v| v.name != **one))
        {
            self.notice(node.line, &format!("no container uses the volume {}", quoted(unused)));
        }
        let key = Key::Pod(request.info.uid.clone());
        Ok((key, Object::Pod { node: on_node, request: Arc::new(request) }))
    }

    fn notice(&mut self, line: usize, text: &str) {
        if self.notices.len() < MAX_NOTICES {
            self.notices.push(format!("line {line}: {text}"));
        }
    }
}

/// A typo in `kind` or `apiVersion` is an error, since skipping a pod would release its volumes.
fn is_ours(node: &Node, kind: &str) -> Result<bool, ParseError> {
    let (meant, version) = match (closest_name(kind, &CORE, 1), closest_name(kind, &STORAGE, 1)) {
        (Some(meant), _) => (meant, "v1"),
        (_, Some(meant)) => (meant, "storage.k8s.io/v1"),
        _ => return check_other(node, kind).map(|()| false),
    };
    let written = node.get("apiVersion").and_then(Node::text).unwrap_or(version);
    let group = written.split_once('/').map_or("", |(group, _)| group);
    if group.contains('.') && !group.ends_with(".k8s.io") {
        // A custom resource that shares the name.
        Ok(false)
    } else if kind != meant {
        Err(node.error("kind", format!("unknown kind; did you mean {meant}?")))
    } else if written != version {
        Err(node.error("apiVersion", format!("expected {version}")))
    } else {
        Ok(true)
    }
}

/// Refuses to skip what no cluster has a kind for, or what is plainly a pod or a list.
fn check_other(node: &Node, kind: &str) -> Result<(), ParseError> {
    let core = node.get("apiVersion").and_then(Node::text).is_none_or(|version| version == "v1");
    let pod = node.get("spec").is_some_and(|spec| spec.get("containers").is_some());
    let written = node.get("kind").and_then(Node::text).unwrap_or(kind);
    let list = node.get("items").is_some() && !written.ends_with("List");
    let plain = kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if !plain || core && (pod || list) {
        return Err(node.error("kind", format!("unknown kind {}", quoted(written))));
    }
    Ok(())
}

fn name(node: &Node, metadata: &ObjectMeta) -> Result<ObjectRef, ParseError> {
    let name = given(metadata.name.clone());
    let name = name.ok_or_else(|| node.error("metadata.name", "it is missing"))?;
    let name = object_ref(metadata.namespace.clone(), name);
    check_name(&name.name).map_err(|why| node.error("metadata.name", why))?;
    check_name(&name.namespace).map_err(|why| node.error("metadata.namespace", why))?;
    Ok(name)
}

/// The UID names the pod's directory, so it must never change between releases.
fn stable_uid(name: &ObjectRef) -> String {
    let hash = hex::encode(Sha256::digest(name.to_string()));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hash[range]).join("-")
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(uid) => write!(f, "the Pod with UID {uid}"),
            Self::Claim(name) => write!(f, "PersistentVolumeClaim {name}"),
            Self::Volume(name) => write!(f, "PersistentVolume {name}"),
            Self::Driver(name) => write!(f, "CSIDriver {name}"),
            Self::Secret(name) => write!(f, "Secret {name}"),
            Self::Attachment(name) => write!(f, "VolumeAttachment {name}"),
        }
    }
}

impl fmt::Debug for RedactedSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}
