//! What audits and repairs need to know of a pod.

use k8s_openapi::api::core::v1 as k8s;
use mountwarden_core::{Container, ContainerMount, Controller, PodDetails};

use crate::container;

/// With the value `false`, nothing of the pod is repaired.
const REPAIR: &str = "mountwarden/repair";
/// With the value `true`, the pod may be evicted though it is a Job's or has scratch files.
const SAFE_TO_EVICT: &str = "mountwarden/safe-to-evict";

pub(crate) fn of(pod: &k8s::Pod) -> PodDetails {
    let says_true = |key: &str| {
        let value = pod.metadata.annotations.as_ref()?.get(key)?;
        Some(value.trim().eq_ignore_ascii_case("true"))
    };
    let mut owners = pod.metadata.owner_references.iter().flatten();
    // A mirror pod's controller is its Node.
    let controller = owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node");
    let containers = pod.spec.iter().flat_map(container::containers).map(|container| Container {
        name: container.name.to_owned(),
        id: pod.status.as_ref().and_then(|status| running_id(status, container.name)),
        mounts: container.mounts.iter().map(mount).collect(),
    });
    let statuses = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    let in_memory = |volume: &&k8s::Volume| {
        volume.empty_dir.iter().flat_map(|dir| &dir.medium).any(|medium| !medium.is_empty())
    };
    PodDetails {
        // A value that is not understood is more likely a "no" than a "yes".
        opts_out: says_true(REPAIR) == Some(false),
        replaceable: controller.is_some(),
        controller: controller
            .map(|it| Controller { kind: it.kind.clone(), name: it.name.clone() }),
        safe_to_evict: says_true(SAFE_TO_EVICT) == Some(true),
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

fn mount(mount: &k8s::VolumeMount) -> ContainerMount {
    let parts = [&mount.sub_path, &mount.sub_path_expr];
    ContainerMount {
        volume: mount.name.clone(),
        path: mount.mount_path.clone(),
        sub_path: parts.into_iter().flatten().any(|part| !part.is_empty()),
        read_only: mount.read_only.unwrap_or(false),
    }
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
