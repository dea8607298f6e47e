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
    class::Class,
    decode::decode,
    error::ParseError,
    kinds::{is_dispensable, is_foreign, is_ours, is_workload},
    matching::{Offer, Wants},
    validate,
    workloads::{self, Workload},
    yaml::{self, MAX_VALUES, Node, Value},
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

/// What makes two objects the same one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Pod(PodUid),
    Claim(ObjectRef),
    Volume(String),
    Driver(String),
    Class(String),
    Secret(ObjectRef),
    Attachment(String),
}

#[derive(Debug, PartialEq)]
pub(super) enum Object {
    Pod {
        node: Option<String>,
        request: Arc<PodRequest>,
        /// The claims that a cluster would make for it from templates.
        claims: Vec<(ObjectRef, Arc<Self>)>,
    },
    /// One that names no volume says what it wants of one.
    Claim(Claim, Option<Box<Wants>>),
    Volume(Box<Volume>, Offer),
    Class(Box<Class>),
    /// A StorageClass that can't be used, for this reason.
    BadClass(String),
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
    /// The pods of its workloads, which give way to those that the folder has as Pods.
    pub(super) generated: BTreeMap<Key, Arc<Object>>,
    /// How the names begin of the claims that its StatefulSets retain.
    pub(super) retained_prefixes: Vec<ObjectRef>,
    /// How many values of their templates those pods repeat.
    generated_values: usize,
    /// What is wrong with the first workload that was skipped.
    pub(super) malformed: Option<ParseError>,
    /// It has no Kubernetes object, as a kustomization or Helm's values have none.
    pub(super) is_foreign: bool,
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
    let (mut parsed, mut has_objects, mut foreign) = (Parsed::default(), false, None);
    yaml::documents(content, |document| {
        let added = parsed.add(document, None);
        if is_foreign(document) {
            foreign = foreign.take().or(Some(added));
            return Ok(());
        }
        has_objects = true;
        added
    })?;
    match foreign {
        // Beside objects, it is more likely a part of one that a stray `---` has cut off.
        Some(added) if has_objects => added.map(|()| parsed),
        Some(_) => {
            let notices = vec!["skipping the file, which has no Kubernetes object".into()];
            Ok(Parsed { notices, is_foreign: true, ..Parsed::default() })
        }
        None if has_objects => Ok(parsed),
        None => Err(ParseError::of_file("it is empty; to remove its objects, delete the file")),
    }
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
        match self.add_of_kind(node, kind) {
            Err(error) if is_dispensable(node, kind) => {
                self.notice(node.line, &format!("skipping a malformed {} ({error})", quoted(kind)));
                match node.get("metadata").and_then(|it| it.get("name")?.text()) {
                    Some(name) if kind == "StorageClass" => {
                        self.objects.insert(
                            Key::Class(name.into()),
                            Arc::new(Object::BadClass(error.to_string())),
                        );
                        self.check_room(node, 0)?;
                    }
                    _ => _ = self.malformed.get_or_insert(error),
                }
                Ok(())
            }
            added => added,
        }
    }

    fn add_of_kind(&mut self, node: &Node, kind: &str) -> Result<(), ParseError> {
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
        if is_workload(kind) {
            return self.add_workload(node, &Workload::read(node, kind)?);
        }
        let (key, object) = self.object(node, kind)?;
        self.check_room(node, usize::from(!self.objects.contains_key(&key)))?;
        insert(&mut self.objects, node, key, object)
    }

    fn add_workload(&mut self, node: &Node, workload: &Workload) -> Result<(), ParseError> {
        self.check_room(node, workload.count())?;
        let spec = node.get("spec").unwrap_or(node);
        let values = self.generated_values + workload.count() * spec.size();
        if values > MAX_VALUES {
            return Err(node.error(
                "spec",
                format!("the file's pods would have over {MAX_VALUES} keys and values"),
            ));
        }
        self.generated_values = values;
        let own_name = name(node, &workload.metadata)?;
        self.retained_prefixes.extend(workload.retained_prefixes(&own_name));
        for (pod, claims) in workload.pods(own_name) {
            let name = name(node, &pod.metadata)?;
            let pod = self.pod(spec.get("template").unwrap_or(spec), name, pod, claims);
            let (key, pod) = pod.map_err(|error| error.inside("spec.template"))?;
            insert(&mut self.generated, node, key, pod)?;
        }
        Ok(())
    }

    fn check_room(&self, node: &Node, more: usize) -> Result<(), ParseError> {
        match self.objects.len() + self.generated.len() + more > MAX_OBJECTS {
            true => {
                Err(ParseError::new(node.line, format!("the file has over {MAX_OBJECTS} objects")))
            }
            false => Ok(()),
        }
    }

    fn object(&mut self, node: &Node, kind: &str) -> Result<(Key, Object), ParseError> {
        Ok(match kind {
            "Pod" => {
                let pod: k8s::Pod = decode(node)?;
                self.pod(node, name(node, &pod.metadata)?, pod, Vec::new())?
            }
            "StorageClass" => {
                let class = Class::read(node)?;
                (Key::Class(name(node, class.metadata())?.name), Object::Class(Box::new(class)))
            }
            "PersistentVolumeClaim" => {
                let claim: k8s::PersistentVolumeClaim = decode(node)?;
                validate::claim(node, &claim)?;
                (Key::Claim(name(node, &claim.metadata)?), Object::claim(claim, false))
            }
            "PersistentVolume" => {
                let volume: k8s::PersistentVolume = decode(node)?;
                validate::volume(node, &volume)?;
                let key = Key::Volume(name(node, &volume.metadata)?.name);
                let offer = Offer::of(&volume);
                (key, Object::Volume(Box::new(volume.into()), offer))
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

    fn pod(
        &mut self,
        node: &Node,
        name: ObjectRef,
        mut pod: k8s::Pod,
        mut claims: Vec<workloads::TemplateClaim>,
    ) -> Result<(Key, Object), ParseError> {
        let spec = pod.spec.get_or_insert_default();
        validate::pod(node, spec)?;
        for bare in spec.volumes.iter_mut().flatten().filter(|one| source_kinds(one).is_empty()) {
            bare.empty_dir = Some(k8s::EmptyDirVolumeSource::default());
        }
        claims.extend(workloads::ephemeral_claims(&name, spec));
        let volumes = spec.volumes.iter().flatten().map(|volume| volume.name.clone());
        let (declared, on_node) = (Vec::from_iter(volumes), given(spec.node_name.clone()));
        pod.metadata.uid = given(pod.metadata.uid).or_else(|| Some(stable_uid(&name.to_string())));
        pod.metadata.namespace = Some(name.namespace);
        let request = PodRequest::new(pod);
        let request = request.map_err(|error| node.error("metadata.uid", error.to_string()))?;
        for unused in declared.iter().filter(|one| request.volumes.iter().all(|v| v.name != **one))
        {
            self.notice(node.line, &format!("no container uses the volume {}", quoted(unused)));
        }
        let key = Key::Pod(request.info.uid.clone());
        let claims = claims.into_iter().map(|it| {
            (request.object_ref(&it.name), Arc::new(Object::claim(it.claim, it.is_kept)))
        });
        Ok((
            key,
            Object::Pod { node: on_node, claims: claims.collect(), request: Arc::new(request) },
        ))
    }

    fn notice(&mut self, line: usize, text: &str) {
        let notice = format!("line {line}: {text}");
        if self.notices.len() < MAX_NOTICES && !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }
}

impl Object {
    fn claim(claim: k8s::PersistentVolumeClaim, is_kept: bool) -> Self {
        let wants = Wants::of(&claim, is_kept);
        let claim = Claim::from(claim);
        let wants = claim.volume.is_none().then(|| Box::new(wants));
        Self::Claim(claim, wants)
    }

    /// How messages name it.
    pub(super) fn title(&self, key: &Key) -> String {
        match self {
            Self::Pod { request, .. } => format!("Pod {}", request.info.name),
            _ => key.to_string(),
        }
    }
}

fn insert(
    objects: &mut BTreeMap<Key, Arc<Object>>,
    node: &Node,
    key: Key,
    object: Object,
) -> Result<(), ParseError> {
    if objects.get(&key).is_some_and(|first| **first != object) {
        return Err(node.error("metadata.name", format!("{} is defined twice", object.title(&key))));
    }
    objects.insert(key, Arc::new(object));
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

/// It names a pod's directory or a volume, so it must never change between releases.
pub(super) fn stable_uid(name: &str) -> String {
    let hash = hex::encode(Sha256::digest(name));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hash[range]).join("-")
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(uid) => write!(f, "the Pod with UID {uid}"),
            Self::Claim(name) => write!(f, "PersistentVolumeClaim {name}"),
            Self::Volume(name) => write!(f, "PersistentVolume {name}"),
            Self::Driver(name) => write!(f, "CSIDriver {name}"),
            Self::Class(name) => write!(f, "StorageClass {name}"),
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
