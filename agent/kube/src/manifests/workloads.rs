//! The pods and claims that a cluster of one node would make for a workload.

use std::ops::Range;

use k8s_openapi::{
    api::{apps::v1 as apps, batch::v1::Job, core::v1 as k8s},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use mountwarden_core::ObjectRef;

use super::{decode::decode, error::ParseError, yaml::Node};

/// A Deployment, ReplicaSet, StatefulSet, DaemonSet or Job.
pub(super) struct Workload {
    kind: String,
    pub(super) metadata: ObjectMeta,
    template: k8s::PodTemplateSpec,
    /// The numbers that its pods' names end in.
    ordinals: Range<i64>,
    claims: Vec<k8s::PersistentVolumeClaim>,
    /// Its claims outlive its pods.
    keeps_claims: bool,
}

/// A claim that is made from a template.
pub(super) struct TemplateClaim {
    pub(super) name: String,
    pub(super) claim: k8s::PersistentVolumeClaim,
    /// A cluster would keep it after its pod has gone.
    pub(super) is_kept: bool,
}

impl Workload {
    pub(super) fn read(node: &Node, kind: &str) -> Result<Self, ParseError> {
        let new = |metadata, template, count: Option<i32>| Self {
            kind: kind.into(),
            metadata,
            template,
            ordinals: 0..count.unwrap_or(1).into(),
            claims: Vec::new(),
            keeps_claims: true,
        };
        let workload = match kind {
            "Deployment" => {
                let apps::Deployment { metadata, spec, .. } = decode(node)?;
                new(metadata, spec.template, spec.replicas)
            }
            "ReplicaSet" => {
                let apps::ReplicaSet { metadata, spec, .. } = decode(node)?;
                // A Deployment gives the pods of the ReplicaSets that it owns.
                let is_owned =
                    metadata.owner_references.iter().flatten().any(|it| it.kind == "Deployment");
                new(
                    metadata,
                    spec.template.unwrap_or_default(),
                    if is_owned { Some(0) } else { spec.replicas },
                )
            }
            "DaemonSet" => {
                let apps::DaemonSet { metadata, spec, .. } = decode(node)?;
                new(metadata, spec.template, None)
            }
            "StatefulSet" => {
                let apps::StatefulSet { metadata, spec, .. } = decode(node)?;
                let policy = spec.persistent_volume_claim_retention_policy.unwrap_or_default();
                let start = i64::from(spec.ordinals.and_then(|it| it.start).unwrap_or(0));
                Self {
                    ordinals: start..start + i64::from(spec.replicas.unwrap_or(1)),
                    claims: spec.volume_claim_templates.unwrap_or_default(),
                    keeps_claims: [policy.when_deleted, policy.when_scaled]
                        .iter()
                        .any(|it| it.as_deref() != Some("Delete")),
                    ..new(metadata, spec.template, None)
                }
            }
            _ => {
                let Job { metadata, spec, status } = decode(node)?;
                let mut conditions = status.into_iter().flat_map(|it| it.conditions).flatten();
                let has_ended = conditions
                    .any(|it| it.status == "True" && matches!(&*it.type_, "Complete" | "Failed"));
                let spec = spec.unwrap_or_default();
                let count = spec.parallelism.unwrap_or(1).min(spec.completions.unwrap_or(i32::MAX));
                new(
                    metadata,
                    spec.template,
                    Some(if has_ended || spec.suspend == Some(true) { 0 } else { count }),
                )
            }
        };
        if workload.ordinals.end < workload.ordinals.start || workload.ordinals.start < 0 {
            return Err(
                node.error("spec", "the number of its pods, or their first ordinal, is negative")
            );
        }
        match workload.claims.iter().position(|it| it.metadata.name.is_none() || it.spec.is_none())
        {
            Some(index) => Err(node.error(
                &format!("spec.volumeClaimTemplates[{index}]"),
                "it needs a name and a spec",
            )),
            None => Ok(workload),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.ordinals.clone().count()
    }

    /// How the names of the claims that it retains begin, also of those that it has no pod for.
    pub(super) fn retained_prefixes(&self, name: &ObjectRef) -> impl Iterator<Item = ObjectRef> {
        let templates = self
            .claims
            .iter()
            .filter_map(|it| it.metadata.name.as_ref())
            .filter(|_| self.keeps_claims);
        templates.map(|template| ObjectRef {
            namespace: name.namespace.clone(),
            name: format!("{template}-{}-", name.name),
        })
    }

    /// Each pod is named as a StatefulSet names its own, so that it is the same in every run.
    pub(super) fn pods(
        &self,
        name: ObjectRef,
    ) -> impl Iterator<Item = (k8s::Pod, Vec<TemplateClaim>)> {
        self.ordinals.clone().map(move |ordinal| {
            let (pod, mut spec) = (
                format!("{}-{ordinal}", name.name),
                self.template.spec.clone().unwrap_or_default(),
            );
            let claims = self.claims.iter().map(|template| {
                let volume = template.metadata.name.clone().unwrap_or_default();
                let name = format!("{volume}-{pod}");
                let source = k8s::PersistentVolumeClaimVolumeSource {
                    claim_name: name.clone(),
                    read_only: None,
                };
                let volumes = spec.volumes.get_or_insert_default();
                volumes.retain(|it| it.name != volume);
                volumes.push(k8s::Volume {
                    name: volume,
                    persistent_volume_claim: Some(source),
                    ..Default::default()
                });
                TemplateClaim { name, claim: template.clone(), is_kept: self.keeps_claims }
            });
            let claims = claims.collect();
            let metadata = ObjectMeta {
                name: Some(pod),
                namespace: Some(name.namespace.clone()),
                annotations: self.template.metadata.as_ref().and_then(|it| it.annotations.clone()),
                owner_references: controlled_by(&self.kind, &name.name),
                ..ObjectMeta::default()
            };
            (k8s::Pod { metadata, spec: Some(spec), status: None }, claims)
        })
    }
}

/// The claims of a pod's generic ephemeral volumes.
pub(super) fn ephemeral_claims(
    pod: &ObjectRef,
    spec: &k8s::PodSpec,
) -> impl Iterator<Item = TemplateClaim> {
    spec.volumes.iter().flatten().filter_map(|volume| {
        let template = volume.ephemeral.as_ref()?.volume_claim_template.clone()?;
        let metadata = ObjectMeta {
            owner_references: controlled_by("Pod", &pod.name),
            ..template.metadata.unwrap_or_default()
        };
        let claim =
            k8s::PersistentVolumeClaim { metadata, spec: Some(template.spec), status: None };
        Some(TemplateClaim { name: format!("{}-{}", pod.name, volume.name), claim, is_kept: false })
    })
}

fn controlled_by(kind: &str, name: &str) -> Option<Vec<OwnerReference>> {
    Some(vec![OwnerReference {
        kind: kind.into(),
        name: name.into(),
        controller: Some(true),
        ..Default::default()
    }])
}
