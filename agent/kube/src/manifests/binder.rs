//! Finds a PersistentVolume or a StorageClass for each claim that names none, by a cluster's rules.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::core::v1 as k8s,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::core::{Selector, SelectorExt};
use mountwarden_core::{AccessMode, ObjectRef, VolumeMode};

use super::{
    catalog::Catalog,
    parse::{Key, Object, stable_uid},
};
use crate::{
    claims::{Binding, Claims, Provision, UnboundClaim},
    objects::{Volume, access_mode, storage},
    text::quoted,
};

/// The way to name a class from before `storageClassName`, which still takes precedence.
const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// What a claim asks of a volume.
#[derive(Debug, PartialEq)]
pub(super) struct Wants {
    /// `None` for the default class.
    class: Option<String>,
    /// `None` if one is misspelt.
    pub(super) access: Option<Vec<AccessMode>>,
    pub(super) bytes: Option<u64>,
    pub(super) limit_bytes: Option<u64>,
    selector: Option<LabelSelector>,
    has_data_source: bool,
    /// A class may take a Secret's name from these.
    pub(super) annotations: mountwarden_core::SecretMap,
    /// A cluster would keep the claim after its manifest has gone.
    pub(super) is_kept: bool,
}

/// What a claim can choose a PersistentVolume by, besides its size and modes.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Offer {
    class: String,
    labels: BTreeMap<String, String>,
}

fn class_of(metadata: &ObjectMeta, field: Option<String>) -> Option<String> {
    metadata.annotations.as_ref().and_then(|it| it.get(CLASS_ANNOTATION).cloned()).or(field)
}

impl Wants {
    pub(super) fn of(claim: &k8s::PersistentVolumeClaim, is_kept: bool) -> Self {
        let spec = claim.spec.clone().unwrap_or_default();
        let resources = spec.resources.unwrap_or_default();
        let modes = spec.access_modes.filter(|modes| !modes.is_empty());
        Self {
            class: class_of(&claim.metadata, spec.storage_class_name),
            access: modes.map_or(Some(vec![AccessMode::ReadWriteOnce]), |it| {
                it.iter().map(|it| access_mode(it)).collect()
            }),
            bytes: storage(resources.requests.as_ref()),
            limit_bytes: storage(resources.limits.as_ref()),
            selector: spec.selector.filter(|it| *it != LabelSelector::default()),
            has_data_source: spec.data_source.is_some() || spec.data_source_ref.is_some(),
            annotations: mountwarden_core::Secret::map(
                claim.metadata.annotations.clone().unwrap_or_default(),
            ),
            is_kept,
        }
    }
}

impl Offer {
    pub(super) fn of(volume: &k8s::PersistentVolume) -> Self {
        let class = volume.spec.as_ref().and_then(|spec| spec.storage_class_name.clone());
        let labels = volume.metadata.labels.clone().unwrap_or_default();
        Self { class: class_of(&volume.metadata, class).unwrap_or_default(), labels }
    }
}

/// One claim, with its class settled and its fields checked.
pub(super) struct Request<'a> {
    pub(super) name: &'a ObjectRef,
    pub(super) wants: &'a Wants,
    pub(super) class: &'a str,
    pub(super) access: &'a [AccessMode],
    pub(super) bytes: u64,
    pub(super) mode: VolumeMode,
    selector: Selector,
}

impl<'a> Request<'a> {
    fn new(
        name: &'a ObjectRef,
        wants: &'a Wants,
        mode: VolumeMode,
        default_class: &'a str,
    ) -> Result<Self, String> {
        let selector = Selector::try_from(wants.selector.clone().unwrap_or_default());
        Ok(Self {
            name,
            wants,
            class: wants.class.as_deref().unwrap_or(default_class),
            access: wants
                .access
                .as_deref()
                .ok_or("spec.accessModes has one that Kubernetes does not know")?,
            bytes: wants
                .bytes
                .ok_or("spec.resources.requests.storage must be a size, such as 1Gi")?,
            mode,
            selector: selector.map_err(
                |_| "spec.selector has an unknown operator, or values that do not go with it",
            )?,
        })
    }

    fn fits(&self, volume: &Volume, offer: &Offer) -> bool {
        let access = if volume.access.is_empty() {
            &[AccessMode::ReadWriteOnce]
        } else {
            &volume.access[..]
        };
        offer.class == self.class
            && volume.mode == self.mode
            && volume.capacity.is_none_or(|bytes| bytes >= self.bytes)
            && self.access.iter().all(|mode| access.contains(mode))
            && self.selector.matches(&offer.labels)
    }

    fn provision(&self, catalog: &Catalog, is_used: bool, seed: &str) -> Result<Provision, String> {
        let class = quoted(self.class);
        match catalog.objects.get(&Key::Class(self.class.into())).map(|it| &**it) {
            _ if self.class.is_empty() => Err("it has no StorageClass".into()),
            _ if self.wants.selector.is_some() => Err("a claim with a selector is not provisioned".into()),
            _ if self.wants.has_data_source => Err("a claim with a dataSource is not provisioned, since snapshots and clones need a cluster".into()),
            Some(Object::Class(found)) => {
                let name = format!("pvc-{}", stable_uid(&format!("{seed} {}", self.name)));
                found.provision(self, name, is_used).map_err(|why| format!("StorageClass {class} {why}"))
            }
            Some(Object::BadClass(why)) => Err(format!("StorageClass {class} can't be used: {why}")),
 _ => Err(format!("StorageClass {class} is not in the folder")),
        }
    }
}

/// `seed` makes the names of new volumes differ from those of another node or root. `held` are the
/// claims through which pods have a volume now.
pub(super) fn claims(
    catalog: &Catalog,
    held: &BTreeSet<ObjectRef>,
    is_complete: bool,
    seed: &str,
) -> Claims {
    let objects = || catalog.objects.iter().map(|(key, object)| (key, &**object));
    let mut claims = Claims {
        is_complete,
        is_up_to_date: !catalog.is_stale,
        retained_prefixes: catalog.retained_prefixes.clone(),
        ..Claims::default()
    };
    let (mut taken, mut default_class) = (BTreeSet::new(), "");
    for binding in catalog.bindings.values() {
        if let Binding::Matched(volume) = binding {
            taken.insert(volume);
        }
    }
    for (key, object) in objects() {
        match (key, object) {
            (_, Object::Pod { request, .. }) => claims.named.extend(
                request.volumes.iter().filter_map(|it| Some(request.object_ref(it.claim()?))),
            ),
            (_, Object::Claim(claim, _)) => {
                taken.extend(&claim.volume);
                claims.volume_names.extend(claim.volume.clone());
            }
            (_, Object::Volume(volume, _)) => claims.volumes.extend(volume.id()),
            (Key::Class(name), Object::Class(class)) => {
                claims.classes.insert(name.clone(), Some(class.terms()));
                if class.is_default() && default_class.is_empty() {
                    default_class = name;
                }
            }
            (Key::Class(name), Object::BadClass(_)) => {
                _ = claims.classes.insert(name.clone(), None)
            }
            _ => {}
        }
    }
    let mut free = Vec::from_iter(objects().filter_map(|entry| match entry {
        (Key::Volume(name), Object::Volume(volume, offer))
            if volume.claim.is_none() && !taken.contains(name) =>
        {
            Some((name, &**volume, offer))
        }
        _ => None,
    }));
    free.sort_by_key(|(_, volume, _)| volume.capacity.unwrap_or(u64::MAX));
    for (key, object) in objects() {
        let (Key::Claim(name), Object::Claim(claim, wants)) = (key, object) else { continue };
        let is_used = !claims.named.insert(name.clone());
        let Some(wants) = wants.as_ref().filter(|_| !catalog.is_reserved(name)) else { continue };
        let is_bound = !matches!(catalog.bindings.get(name), None | Some(Binding::Pending(_)));
        let request = match !is_bound && held.contains(name) {
            true => Err("a pod still has the volume that the manifests gave it".into()),
            false => Request::new(name, wants, claim.mode, default_class),
        };
        let unbound = match request {
            Ok(request) => {
                let best = free
                    .iter()
                    .position(|(_, volume, offer)| !is_bound && request.fits(volume, offer));
                let provision = request.provision(catalog, is_used, seed);
                UnboundClaim {
                    matched: best.map(|at| free.remove(at).0.clone()),
                    provision: provision
                        .map_err(|why| format!("no free PersistentVolume matches it, and {why}")),
                }
            }
            Err(why) => UnboundClaim { matched: None, provision: Err(why) },
        };
        claims.unbound.insert(name.clone(), unbound);
    }
    claims
}
