//! Describes a container's volumes for `mountwarden exec`.

use std::path::Path;

use mountwarden_core::{ContainerMount, Mode, ObjectRef, Resolution};
use mountwarden_proto::control::{ContainerDescription, ContainerVolume};

use crate::{snapshot::Snapshot, status};

impl Snapshot {
    /// Refuses an agent beside kubelet, whose pods have containers of their own.
    pub fn check_exec(&self) -> Result<(), String> {
        match self.state.mode {
            Mode::Manage => Ok(()),
            mode => Err(format!(
                "exec needs --mode manage, and the agent runs in {}",
                status::mode(mode)
            )),
        }
    }

    /// An empty `container` stands for the pod's first. It fails unless the pod is ready.
    pub fn describe_container(
        &self,
        name: &ObjectRef,
        container: &str,
    ) -> Result<ContainerDescription, String> {
        let (state, reconciler) = (&self.state, &self.state.reconciler);
        reconciler.pod_ready(name).map_err(|why| format!("pod {name} is not ready: {why}"))?;
        let pod =
            reconciler.listed_pods().find(|pod| pod.info.name == *name && pod.needs_volumes());
        let pod = pod.ok_or_else(|| format!("pod {name} has been deleted"))?;
        let containers = &pod.details.containers;
        let Some(found) = containers.iter().find(|it| container.is_empty() || it.name == container)
        else {
            let names = Vec::from_iter(containers.iter().map(|it| it.name.as_str())).join(", ");
            return Err(format!("pod {name} has no container {container:?}, only {names}"));
        };
        let cgroup = state.cgroups.exec_cgroup(&pod.info.uid);
        let cgroup = cgroup
            .ok_or("exec needs a cgroup, and neither --cgroup-root nor /sys/fs/cgroup has any")?;
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let mut described = ContainerDescription {
            root: text(state.layout.resolved_root()),
            pod_cgroup: text(&cgroup),
            container: found.name.clone(),
            ..Default::default()
        };
        let reports = status::pod(&state.layout, reconciler.report(pod)).volumes;
        let mounts = found
            .mounts
            .iter()
            .map(|it| (it, true))
            .chain(found.devices.iter().map(|it| (it, false)));
        for (used @ ContainerMount { volume, path, .. }, is_filesystem) in mounts {
            let entry = pod.volumes.iter().zip(&reports).find(|(it, _)| it.name == *volume);
            let (source, read_only, is_mount) =
                match entry.map(|(it, report)| (&it.resolution, &report.path)) {
                    Some((Resolution::Csi(spec), Some(source))) => {
                        (source, spec.read_only, !reconciler.mounts_nothing(&spec.id))
                    }
                    Some((Resolution::OtherPlugin(spec), Some(source))) => {
                        (source, spec.read_only, true)
                    }
                    _ => {
                        described.left_out.push(format!(
                        "volume {volume} is left out, since the agent does not set up its kind; \
                         {path} is the host's"
                    ));
                        continue;
                    }
                };
            if used.sub_path && used.part.is_none() {
                return Err(format!("only kubelet can resolve the subPathExpr of volume {volume}"));
            }
            described.volumes.push(ContainerVolume {
                source: text(&state.layout.resolve(source.as_ref())),
                destination: path.clone(),
                sub_path: used.part.clone().unwrap_or_default(),
                read_only: used.read_only || read_only,
                follows_host: used.follows_host || used.is_bidirectional,
                is_mount: is_mount && is_filesystem,
            });
        }
        Ok(described)
    }
}
