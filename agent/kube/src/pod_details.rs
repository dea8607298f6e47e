//! What audits and repairs need to know of a pod.

use k8s_openapi::api::core::v1 as k8s;
use mountwarden_core::{Container, ContainerMount, Controller, PodDetails};

use crate::container;

/// With the value `true`, the pod may be evicted though it is a Job's or has scratch files.
const SAFE_TO_EVICT: &str = "mountwarden/safe-to-evict";

pub(crate) fn of(pod: &k8s::Pod) -> PodDetails {
    let annotation = |key: &str| pod.metadata.annotations.as_ref()?.get(key);
    let mut owners = pod.metadata.owner_references.iter().flatten();
    // A mirror pod's controller is its Node.
    let controller = owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node");
    let containers = pod.spec.iter().flat_map(container::containers).map(|container| Container {
        name: container.name.to_owned(),
        id: pod.status.as_ref().and_then(|status| running_id(status, container.name)),
        mounts: container.mounts.iter().map(|it| mount(pod, container.env, it)).collect(),
        devices: container.devices.iter().map(device).collect(),
    });
    let statuses = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    let in_memory = |volume: &&k8s::Volume| {
        volume.empty_dir.iter().flat_map(|dir| &dir.medium).any(|medium| !medium.is_empty())
    };
    PodDetails {
        opts_out: PodDetails::says_no(annotation(PodDetails::REPAIR)),
        opts_out_of_gate: PodDetails::says_no(annotation(PodDetails::START_GATE)),
        replaceable: controller.is_some(),
        controller: controller
            .map(|it| Controller { kind: it.kind.clone(), name: it.name.clone() }),
        safe_to_evict: annotation(SAFE_TO_EVICT)
            .is_some_and(|it| it.trim().eq_ignore_ascii_case("true")),
        ephemeral_volumes: (volumes.clone().filter(|volume| volume.ephemeral.is_some()))
            .map(|volume| volume.name.clone())
            .collect(),
        runtime_class: pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.clone()),
        exited: statuses
            .filter_map(|one| one.state.as_ref())
            .any(|state| state.terminated.is_some()),
        memory_volumes: volumes.filter(in_memory).map(|volume| volume.name.clone()).collect(),
        containers: containers.collect(),
    }
}

fn device(device: &k8s::VolumeDevice) -> ContainerMount {
    let (volume, path) = (device.name.clone(), device.device_path.clone());
    ContainerMount { volume, path, ..ContainerMount::default() }
}

fn mount(pod: &k8s::Pod, env: &[k8s::EnvVar], mount: &k8s::VolumeMount) -> ContainerMount {
    let [plain, expression] = [&mount.sub_path, &mount.sub_path_expr]
        .map(|part| part.as_ref().filter(|it| !it.is_empty()));
    let propagation = mount.mount_propagation.as_deref();
    ContainerMount {
        volume: mount.name.clone(),
        path: mount.mount_path.clone(),
        sub_path: plain.or(expression).is_some(),
        part: plain.cloned().or_else(|| expand(expression?, pod, env)),
        read_only: mount.read_only.unwrap_or(false),
        follows_host: propagation == Some("HostToContainer"),
        is_bidirectional: propagation == Some("Bidirectional"),
    }
}

/// Expands a `subPathExpr` whose variables are plain values, or fields that never change.
fn expand(expression: &str, pod: &k8s::Pod, env: &[k8s::EnvVar]) -> Option<String> {
    let value = |name: &str| {
        let variable = env.iter().rfind(|it| it.name == name)?;
        let Some(from) = &variable.value_from else { return variable.value.as_ref() };
        match from.field_ref.as_ref()?.field_path.as_str() {
            "metadata.name" => pod.metadata.name.as_ref(),
            "metadata.namespace" => pod.metadata.namespace.as_ref(),
            "metadata.uid" => pod.metadata.uid.as_ref(),
            "spec.nodeName" => pod.spec.as_ref()?.node_name.as_ref(),
            _ => None,
        }
    };
    let mut pieces = expression.split("$(");
    let mut expanded = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once(')')?;
        expanded.extend([value(name)?, rest]);
    }
    // What is left of a `$` is an escape or a nested variable, which kubelet treats in its own way.
    (!expanded.contains('$')).then_some(expanded)
}

fn running_id(status: &k8s::PodStatus, name: &str) -> Option<String> {
    let id = running(status).find(|container| container.name == name)?.container_id.as_deref()?;
    Some(id.split_once("://").map_or(id, |(_, id)| id).to_owned())
}

/// The containers of any kind that run.
pub(crate) fn running(status: &k8s::PodStatus) -> impl Iterator<Item = &k8s::ContainerStatus> {
    [&status.container_statuses, &status.init_container_statuses]
        .into_iter()
        .chain([&status.ephemeral_container_statuses])
        .flatten()
        .flatten()
        .filter(|container| container.state.as_ref().is_some_and(|state| state.running.is_some()))
}
