//! The objects of all files together, with the gaps filled that a cluster's controllers would fill.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::{core::v1::Secret, storage::v1::VolumeAttachment};
use mountwarden_core::{ObjectRef, Resolution, VolumeId};

use super::{
    folder::View,
    parse::{Key, Object},
};
use crate::{
    claims::{Binding, Bindings},
    objects::{Claim, Driver, Volume, object_ref},
    request::{PodRequest, VolumeRequest},
    resolve::{Need, Read, Resolver, VolumeObjects},
};

pub(super) type Objects = BTreeMap<Key, Arc<Object>>;

/// Joins the files. Of two that define one object differently, the one in force stays so.
pub(super) fn merge(view: &mut View<'_>, node: &str, in_force: &Objects) -> Objects {
    let (mut objects, mut origins, mut clashes) = (Objects::new(), BTreeMap::new(), Vec::new());
    let written = WrittenPods::of(view);
    for (path, parsed) in &view.files {
        let generated = parsed.generated.iter().filter(|(key, pod)| !written.replace(key, pod));
        for (key, object) in parsed.objects.iter().chain(generated) {
            if matches!(&**object, Object::Pod { node: Some(other), .. } if other != node) {
                continue;
            }
            let first = objects.entry(key.clone()).or_insert_with(|| object.clone());
            let origin = *origins.entry(key).or_insert(path);
            if first != object && matches!(key, Key::Class(_)) {
                *first = Arc::new(Object::BadClass(format!(
                    "{path} and {origin} define it differently"
                )));
            } else if first != object {
                clashes.push(format!(
                    "{path}: {} is defined differently in {origin}",
                    object.title(key)
                ));
                if in_force.get(key) == Some(object) {
                    *first = object.clone();
                }
            }
        }
    }
    for clash in clashes {
        view.mark_incomplete(clash);
    }
    let of_pods = Vec::from_iter(objects.values().flat_map(|object| match &**object {
        Object::Pod { claims, .. } => claims.clone(),
        _ => Vec::new(),
    }));
    for (name, claim) in of_pods {
        objects.entry(Key::Claim(name)).or_insert(claim);
    }
    objects
}

/// The folder's own Pods. `kubectl get all` prints a workload beside its pods, and then those count.
#[derive(Default)]
struct WrittenPods {
    keys: BTreeSet<Key>,
    names: BTreeSet<ObjectRef>,
    /// The namespace, kind and name of each one's workload.
    workloads: BTreeSet<[String; 3]>,
}

impl WrittenPods {
    fn of(view: &View<'_>) -> Self {
        let mut written = Self::default();
        for (key, object) in view.files.iter().flat_map(|(_, parsed)| &parsed.objects) {
            let Object::Pod { request, .. } = &**object else { continue };
            written.keys.insert(key.clone());
            written.names.insert(request.info.name.clone());
            let Some([namespace, kind, name]) = workload_of(request) else { continue };
            if let Some((deployment, _)) = name.rsplit_once('-').filter(|_| kind == "ReplicaSet") {
                written.workloads.insert([
                    namespace.clone(),
                    "Deployment".into(),
                    deployment.into(),
                ]);
            }
            written.workloads.insert([namespace, kind, name]);
        }
        written
    }

    fn replace(&self, key: &Key, generated: &Object) -> bool {
        let Object::Pod { request, .. } = generated else { return false };
        self.keys.contains(key)
            || self.names.contains(&request.info.name)
            || workload_of(request).is_some_and(|it| self.workloads.contains(&it))
    }
}

fn workload_of(pod: &PodRequest) -> Option<[String; 3]> {
    let controller = pod.details.controller.clone()?;
    Some([pod.info.name.namespace.clone(), controller.kind, controller.name])
}

#[derive(Default)]
pub(super) struct Catalog {
    pub(super) objects: Objects,
    pub(super) bindings: Arc<Bindings>,
    /// What the files hold and the agent passes over.
    pub(super) skipped: Vec<String>,
    pub(super) retained_prefixes: Vec<ObjectRef>,
    pub(super) is_stale: bool,
    node: String,
    /// The volumes whose `claimRef` names each claim.
    reserved: BTreeMap<ObjectRef, Vec<String>>,
    /// The volumes that were created for claims, and whether each one's driver attaches.
    provisioned: BTreeMap<String, (Volume, bool)>,
}

impl Catalog {
    pub(super) fn new(
        objects: Objects,
        bindings: Arc<Bindings>,
        view: &View<'_>,
        node: &str,
    ) -> Self {
        let mut reserved = BTreeMap::<_, Vec<_>>::new();
        for (key, object) in &objects {
            if let (Key::Volume(name), Object::Volume(volume, _)) = (key, &**object)
                && let Some((claim, _)) = &volume.claim
            {
                reserved.entry(claim.clone()).or_default().push(name.clone());
            }
        }
        let provisioned = bindings.values().filter_map(|binding| match binding {
            Binding::Provisioned(it) => {
                Some((it.provision.name.clone(), (Volume::from(&**it), it.attaches)))
            }
            Binding::Pending(_) | Binding::Provisioning(_) | Binding::Matched(_) => None,
        });
        let skipped = view.files.iter().flat_map(|(path, parsed)| {
            parsed.notices.iter().map(move |it| format!("{path}: {it}"))
        });
        let (provisioned, skipped) = (provisioned.collect(), skipped.collect());
        let retained_prefixes =
            view.files.iter().flat_map(|(_, parsed)| parsed.retained_prefixes.clone()).collect();
        Self {
            objects,
            bindings,
            skipped,
            retained_prefixes,
            is_stale: view.is_stale,
            node: node.to_owned(),
            reserved,
            provisioned,
        }
    }

    /// Whether a PersistentVolume's `claimRef` names the claim.
    pub(super) fn is_reserved(&self, claim: &ObjectRef) -> bool {
        self.reserved.contains_key(claim)
    }

    /// `sizes` holds what claims' statuses would show, had the agent a way to write them. A claim
    /// with no status starts at the size that its volume has when first seen.
    pub(super) fn resolve(
        &self,
        resolver: Resolver,
        (pod, request): (&PodRequest, &VolumeRequest),
        sizes: &mut BTreeMap<ObjectRef, u64>,
    ) -> Resolution {
        let (mut objects, claim_name) =
            (VolumeObjects::default(), pod.object_ref(request.claim().unwrap_or("")));
        let mut attaches = false;
        loop {
            match resolver.resolve(pod, request, &objects) {
                Ok(resolution) => return resolution,
                Err(Need::Claim(name)) => match self.claim(&name) {
                    Ok(claim) => objects.claim = claim.into(),
                    Err(why) => return Resolution::Blocked(why),
                },
                Err(Need::Volume(name)) => {
                    let mut volume = self.volume(&name).cloned();
                    attaches = self.provisioned.get(&name).is_some_and(|(_, attaches)| *attaches);
                    if let (Some(volume), Read::Found(claim)) = (&mut volume, &mut objects.claim) {
                        volume.claim.get_or_insert_with(|| (claim_name.clone(), None));
                        if let Some(first) = claim.capacity.or(volume.capacity) {
                            let reached = *sizes.entry(claim_name.clone()).or_insert(first);
                            claim.capacity = claim.capacity.max(Some(reached));
                        }
                    }
                    objects.volume = volume.into();
                }
                Err(Need::Driver(name)) => {
                    objects.driver = Read::Found(self.driver(name.as_str(), attaches))
                }
                Err(Need::CsiNode) => objects.csi_node = Read::Absent,
            }
        }
    }

    pub(super) fn secret(&self, name: &ObjectRef) -> Option<&Secret> {
        let Object::Secret(secret) = self.get(&Key::Secret(name.clone()))? else { return None };
        Some(&secret.0)
    }

    /// Its proper name is a hash, so one that names the volume and this node will do too.
    pub(super) fn attachment(&self, id: &VolumeId, name: &str) -> Option<&VolumeAttachment> {
        let attaches = |attachment: &VolumeAttachment| {
            let spec = &attachment.spec;
            let volume = spec.source.persistent_volume_name.as_ref().and_then(|pv| self.volume(pv));
            let inline = spec.source.inline_volume_spec.as_ref().and_then(|it| it.csi.as_ref());
            let csi = volume.and_then(|volume| volume.source.csi()).or(inline);
            (spec.node_name.is_empty() || spec.node_name == self.node)
                && csi.is_some_and(|csi| {
                    csi.driver == id.driver.as_str() && csi.volume_handle == id.handle.as_str()
                })
        };
        let all = self.objects.range(Key::Attachment(String::new())..).map(|(_, object)| &**object);
        let named = self.get(&Key::Attachment(name.to_owned()));
        let mut found = named.into_iter().chain(all).filter_map(|object| match object {
            Object::Attachment(attachment) => Some(&**attachment),
            _ => None,
        });
        found.find(|attachment| named.is_some() || attaches(attachment))
    }

    /// The Secret that CreateVolume carried for this volume.
    pub(super) fn provisioner_secret(&self, id: &VolumeId) -> Option<&ObjectRef> {
        self.bindings.values().find_map(|binding| match binding {
            Binding::Provisioned(it) if it.id() == *id => it.provision.secrets.get("provisioner"),
            _ => None,
        })
    }

    pub(super) fn attach_secret(&self, id: &VolumeId) -> Option<ObjectRef> {
        let written = self.objects.values().filter_map(|object| match &**object {
            Object::Volume(volume, _) => Some(&**volume),
            _ => None,
        });
        let mut volumes = written.chain(self.provisioned.values().map(|(volume, _)| volume));
        let volume = volumes.find(|volume| volume.id().as_ref() == Some(id))?;
        let secret = volume.source.csi()?.controller_publish_secret_ref.clone()?;
        Some(object_ref(secret.namespace, secret.name?))
    }

    pub(super) fn secrets_and_attachments(&self) -> impl Iterator<Item = (&Key, &Arc<Object>)> {
        self.objects.iter().filter(|(key, _)| matches!(key, Key::Secret(_) | Key::Attachment(_)))
    }

    fn claim(&self, name: &ObjectRef) -> Result<Option<Claim>, String> {
        let Some(Object::Claim(claim, _)) = self.get(&Key::Claim(name.clone())) else {
            return Ok(None);
        };
        let reserved = self.reserved.get(name).map_or(&[][..], Vec::as_slice);
        let volume = match (&claim.volume, reserved, self.bindings.get(name)) {
            (Some(volume), ..)
            | (None, [volume], _)
            | (None, [], Some(Binding::Matched(volume))) => Ok(volume.clone()),
            (None, [], Some(Binding::Provisioned(volume))) => Ok(volume.provision.name.clone()),
            (None, [], Some(Binding::Pending(why) | Binding::Provisioning(why))) => {
                Err(why.clone())
            }
            (None, [], None) => {
                Err("it has no spec.volumeName, and no manager has found it a volume yet".into())
            }
            (None, several, _) => {
                Err(format!("{} PersistentVolumes name it in spec.claimRef", several.len()))
            }
        };
        let volume = volume
            .map_err(|why| format!("PersistentVolumeClaim \"{name}\" is not bound: {why}"))?;
        Ok(Some(Claim { volume: Some(volume), bound: true, ..claim.clone() }))
    }

    fn volume(&self, name: &str) -> Option<&Volume> {
        match self.get(&Key::Volume(name.to_owned())) {
            Some(Object::Volume(volume, _)) => Some(volume),
            _ => self.provisioned.get(name).map(|(volume, _)| volume),
        }
    }

    /// `attaches` counts only for a driver that has no CSIDriver.
    fn driver(&self, name: &str, attaches: bool) -> Driver {
        if let Some(Object::Driver(driver)) = self.get(&Key::Driver(name.to_owned())) {
            return driver.clone();
        }
        let mut driver = Driver { inline: true, ..Driver::default() };
        driver.policy.attach_required = attaches;
        driver
    }

    fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.get(key).map(|object| &**object)
    }
}
