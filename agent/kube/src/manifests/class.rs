//! A StorageClass, read as the external provisioner reads it, and the volumes that it gives.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::{
    api::{core::v1 as k8s, storage::v1::StorageClass},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use mountwarden_core::{DriverName, ObjectRef, Secret};

use super::{decode::decode, error::ParseError, matching::Request, validate, yaml::Node};
use crate::{
    claims::{ClassTerms, Provision, Provisioned},
    objects::{Volume, VolumeSource},
    resolve::check_name,
    text::quoted,
};

/// The parameters that begin so are for Kubernetes, and not for the driver.
const PREFIX: &str = "csi.storage.k8s.io/";
const SECRET_USES: [&str; 5] =
    ["provisioner", "controller-publish", "node-stage", "node-publish", "node-expand"];
/// Those of calls that the agent never makes.
const OTHER_SECRET_USES: [&str; 2] = ["controller-expand", "controller-modify"];

const LONGEST_NAME: usize = 253;

#[derive(PartialEq)]
pub(super) struct Class(StorageClass);

impl Class {
    pub(super) fn read(node: &Node) -> Result<Self, ParseError> {
        let class = decode(node)?;
        validate::class(node, &class).map(|()| Self(class))
    }

    pub(super) fn metadata(&self) -> &ObjectMeta {
        &self.0.metadata
    }

    pub(super) fn is_default(&self) -> bool {
        let mut annotations = self.0.metadata.annotations.iter().flatten();
        annotations
            .any(|(key, value)| key.ends_with(".kubernetes.io/is-default-class") && value == "true")
    }

    pub(super) fn terms(&self) -> ClassTerms {
        let mut parameters = self.0.parameters.clone().unwrap_or_default();
        parameters.retain(|key, _| !key.starts_with(PREFIX));
        ClassTerms {
            parameters: Secret::map(parameters),
            mount_options: self.0.mount_options.iter().flatten().map(Secret::from).collect(),
            deletes: self.0.reclaim_policy.as_deref().is_none_or(|policy| policy == "Delete"),
        }
    }

    /// An error is the rest of a sentence about the class.
    pub(super) fn provision(
        &self,
        claim: &Request<'_>,
        name: String,
        is_used: bool,
    ) -> Result<Provision, String> {
        let class = &self.0;
        let driver =
            DriverName::new(&class.provisioner).ok().filter(|_| !class.provisioner.contains('/'));
        let driver = driver.ok_or_else(|| {
            format!("has the provisioner {}, which is no CSI driver", quoted(&class.provisioner))
        })?;
        if !is_used && class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer") {
            return Err("waits for a pod to use the claim".into());
        }
        let mut parameters = class.parameters.clone().unwrap_or_default();
        let mut take = |key: &str| parameters.remove(&format!("{PREFIX}{key}"));
        let mut secret = |prefix: &str| match (
            take(&format!("{prefix}secret-name")),
            take(&format!("{prefix}secret-namespace")),
        ) {
            (None, None) => Ok(None),
            (Some(secret), Some(namespace)) => {
                let [namespace, name] = [namespace, secret].map(|it| expand(&it, claim, &name));
                let checked = check_name(&namespace).and(check_name(&name));
                checked.map_err(|why| format!("has a bad {prefix}secret: {why}"))?;
                Ok(Some(ObjectRef { namespace, name }))
            }
            _ => Err(format!("needs both {PREFIX}{prefix}secret-name and -namespace")),
        };
        let (usual, mut secrets) = (secret("")?, BTreeMap::new());
        for purpose in SECRET_USES {
            let named = secret(&format!("{purpose}-"))?.or_else(|| usual.clone());
            secrets.extend(named.map(|named| (purpose.to_owned(), named)));
        }
        for purpose in OTHER_SECRET_USES {
            secret(&format!("{purpose}-"))?;
        }
        let fs_type = take("fstype");
        let old_fs_type = parameters.iter().find(|(key, _)| key.eq_ignore_ascii_case("fstype"));
        if let Some(key) = parameters.keys().find(|key| key.starts_with(PREFIX)) {
            return Err(format!("has the unknown parameter {}", quoted(key)));
        }
        let fs_type = fs_type.or(old_fs_type.map(|(_, it)| it.clone())).unwrap_or_default();
        // A driver fills its own templates in from what `--extra-create-metadata` would send.
        if parameters.values().any(|value| value.contains("${")) {
            let names = [
                ("pvc/name", &claim.name.name),
                ("pvc/namespace", &claim.name.namespace),
                ("pv/name", &name),
            ];
            parameters.extend(names.map(|(key, value)| (format!("{PREFIX}{key}"), value.clone())));
        }
        let ClassTerms { mount_options, deletes, .. } = self.terms();
        Ok(Provision {
            name,
            class: claim.class.into(),
            driver,
            fs_type,
            parameters: Secret::map(parameters),
            mount_options,
            secrets,
            bytes: claim.bytes,
            limit_bytes: claim.wants.limit_bytes.unwrap_or(0),
            access: claim.access.into(),
            mode: claim.mode,
            deletes: deletes && !claim.wants.is_kept,
        })
    }
}

/// Its parameters may hold passwords.
impl fmt::Debug for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Class").field("provisioner", &self.0.provisioner).finish_non_exhaustive()
    }
}

/// Fills in the template of a Secret's name or namespace.
fn expand(template: &str, claim: &Request<'_>, volume: &str) -> String {
    let annotations = claim
        .wants
        .annotations
        .iter()
        .filter(|(_, it)| it.expose().len() <= LONGEST_NAME)
        .map(|(key, it)| (format!("pvc.annotations['{key}']"), it.expose()));
    let names = [
        ("pv.name", volume),
        ("pvc.name", &claim.name.name),
        ("pvc.namespace", &claim.name.namespace),
    ];
    let values = BTreeMap::from_iter(
        names.map(|(key, it)| (key.to_owned(), it)).into_iter().chain(annotations),
    );
    let mut pieces = template.split("${");
    let start = pieces.next().unwrap_or_default().to_owned();
    let fill = |piece: &str| {
        let known =
            piece.split_once('}').and_then(|(key, rest)| Some([values.get(key)?, rest].concat()));
        known.unwrap_or_else(|| format!("${{{piece}"))
    };
    start + &String::from_iter(pieces.map(fill))
}

/// The PersistentVolume that a cluster would have for it.
impl From<&Provisioned> for Volume {
    fn from(volume: &Provisioned) -> Self {
        let Provisioned { provision, handle, attributes, .. } = volume;
        let secret = |purpose: &str| {
            let ObjectRef { namespace, name } = provision.secrets.get(purpose)?.clone();
            Some(k8s::SecretReference { namespace: Some(namespace), name: Some(name) })
        };
        let source = k8s::CSIPersistentVolumeSource {
            driver: provision.driver.to_string(),
            volume_handle: handle.to_string(),
            fs_type: Some(provision.fs_type.clone()),
            volume_attributes: Some(
                attributes.iter().map(|(key, it)| (key.clone(), it.expose().into())).collect(),
            ),
            controller_publish_secret_ref: secret("controller-publish"),
            node_stage_secret_ref: secret("node-stage"),
            node_publish_secret_ref: secret("node-publish"),
            node_expand_secret_ref: secret("node-expand"),
            ..Default::default()
        };
        Self {
            claim: None,
            mode: provision.mode,
            access: provision.access.clone(),
            mount_options: provision.mount_options.clone(),
            capacity: Some(volume.bytes),
            source: VolumeSource::Csi(source),
        }
    }
}
