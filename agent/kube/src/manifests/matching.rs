//! What a claim asks of a volume, what a PersistentVolume offers, and whether they fit.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1 as k8s,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::core::{Selector, SelectorExt};
use mountwarden_core::{AccessMode, ObjectRef, Secret, SecretMap, VolumeMode};

use crate::objects::{Volume, access_mode, storage};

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
    pub(super) selector: Option<LabelSelector>,
    pub(super) has_data_source: bool,
    /// A class may take a Secret's name from these.
    pub(super) annotations: SecretMap,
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
            annotations: Secret::map(claim.metadata.annotations.clone().unwrap_or_default()),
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
    pub(super) fn new(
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

    pub(super) fn fits(&self, volume: &Volume, offer: &Offer) -> bool {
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
}
