//! The objects of all files together, with the gaps filled that a cluster's controllers would fill.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{core::v1::Secret, storage::v1::VolumeAttachment};
use mountwarden_core::{ObjectRef, Resolution, VolumeId};

use super::{
    folder::View,
    parse::{Key, Object},
};
use crate::{
    objects::{Claim, Driver, Volume},
    request::{PodRequest, VolumeRequest},
    resolve::{Need, Read, Resolver, VolumeObjects},
};

pub(super) type Objects = BTreeMap<Key, Arc<Object>>;

/// Joins the files. Of two that define one object differently, the one in force stays so.
pub(super) fn merge(view: &mut View<'_>, node: &str, in_force: &Objects) -> Objects {
    let (mut objects, mut origins, mut clashes) = (Objects::new(), BTreeMap::new(), Vec::new());
    for (path, parsed) in &view.files {
        for (key, object) in &parsed.objects {
            if matches!(&**object, Object::Pod { node: Some(other), .. } if other != node) {
                continue;
            }
            let first = objects.entry(key.clone()).or_insert_with(|| object.clone());
            let origin = *origins.entry(key).or_insert(path);
            if first != object {
                let name = match &**object {
                    Object::Pod { request, .. } => format!("Pod {}", request.info.name),
                    _ => key.to_string(),
                };
                clashes.push(format!("{path}: {name} is defined differently in {origin}"));
                if in_force.get(key) == Some(object) {
                    *first = object.clone();
                }
            }
        }
    }
    for clash in clashes {
        view.mark_incomplete(clash);
    }
    objects
}

#[derive(Default)]
pub(super) struct Catalog {
    pub(super) objects: Objects,
    node: String,
    /// The volumes whose `claimRef` names each claim.
    reserved: BTreeMap<ObjectRef, Vec<String>>,
}

impl Catalog {
    pub(super) fn new(objects: Objects, node: &str) -> Self {
        let mut reserved = BTreeMap::<_, Vec<_>>::new();
        for (key, object) in &objects {
            if let (Key::Volume(name), Object::Volume(volume)) = (key, &**object)
                && let Some((claim, _)) = &volume.claim
            {
                reserved.entry(claim.clone()).or_default().push(name.clone());
            }
        }
        Self { objects, node: node.to_owned(), reserved }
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
        loop {
            match resolver.resolve(pod, request, &objects) {
                Ok(resolution) => return resolution,
                Err(Need::Claim(name)) => match self.claim(&name) {
                    Ok(claim) => objects.claim = claim.into(),
                    Err(why) => return Resolution::Blocked(why),
                },
                Err(Need::Volume(name)) => {
                    let mut volume = self.volume(&name).cloned();
                    if let (Some(volume), Read::Found(claim)) = (&mut volume, &mut objects.claim) {
                        volume.claim.get_or_insert_with(|| (claim_name.clone(), None));
                        if let Some(first) = claim.capacity.or(volume.capacity) {
                            let reached = *sizes.entry(claim_name.clone()).or_insert(first);
                            claim.capacity = claim.capacity.max(Some(reached));
                        }
                    }
                    objects.volume = volume.into();
                }
                Err(Need::Driver(name)) => objects.driver = Read::Found(self.driver(name.as_str())),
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

    pub(super) fn secrets_and_attachments(&self) -> impl Iterator<Item = (&Key, &Arc<Object>)> {
        self.objects.iter().filter(|(key, _)| matches!(key, Key::Secret(_) | Key::Attachment(_)))
    }

    fn claim(&self, name: &ObjectRef) -> Result<Option<Claim>, String> {
        let Some(Object::Claim(claim)) = self.get(&Key::Claim(name.clone())) else {
            return Ok(None);
        };
        let reserved = self.reserved.get(name).map_or(&[][..], Vec::as_slice);
        let volume = match (&claim.volume, reserved) {
            (Some(volume), _) | (None, [volume]) => volume.clone(),
            (None, volumes) => {
                let count = volumes.len();
                return Err(format!(
                    "PersistentVolumeClaim \"{name}\" is not bound: it has no spec.volumeName, \
                     and {count} PersistentVolumes name it in spec.claimRef"
                ));
            }
        };
        Ok(Some(Claim { volume: Some(volume), bound: true, ..claim.clone() }))
    }

    fn volume(&self, name: &str) -> Option<&Volume> {
        let Object::Volume(volume) = self.get(&Key::Volume(name.to_owned()))? else { return None };
        Some(volume)
    }

    fn driver(&self, name: &str) -> Driver {
        if let Some(Object::Driver(driver)) = self.get(&Key::Driver(name.to_owned())) {
            return driver.clone();
        }
        let mut driver = Driver { inline: true, ..Driver::default() };
        driver.policy.attach_required = false;
        driver
    }

    fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.get(key).map(|object| &**object)
    }
}
