//! One view of a pod's regular, init and ephemeral containers.

use k8s_openapi::api::core::v1 as k8s;

/// The part of a container, of any kind, that bears on volumes.
pub(crate) struct Container<'a> {
    pub(crate) name: &'a str,
    /// The list in the pod's spec that it is in, and its place there.
    pub(crate) place: (&'static str, usize),
    pub(crate) mounts: &'a [k8s::VolumeMount],
    pub(crate) env: &'a [k8s::EnvVar],
    pub(crate) devices: &'a [k8s::VolumeDevice],
    pub(crate) security: Option<&'a k8s::SecurityContext>,
}

pub(crate) fn containers(spec: &k8s::PodSpec) -> Vec<Container<'_>> {
    // Ephemeral containers have a type of their own, with the same fields.
    macro_rules! of {
        ($field:literal, $list:expr) => {
            $list.enumerate().map(|(index, container)| Container {
                name: &container.name,
                place: ($field, index),
                mounts: container.volume_mounts.as_deref().unwrap_or_default(),
                env: container.env.as_deref().unwrap_or_default(),
                devices: container.volume_devices.as_deref().unwrap_or_default(),
                security: container.security_context.as_ref(),
            })
        };
    }
    of!("containers", spec.containers.iter())
        .chain(of!("initContainers", spec.init_containers.iter().flatten()))
        .chain(of!("ephemeralContainers", spec.ephemeral_containers.iter().flatten()))
        .collect()
}
