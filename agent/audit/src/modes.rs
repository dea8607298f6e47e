//! Compares whether a volume takes writes with whether it was asked to.

use mountwarden_core::{
    AccessMode, Certainty::*, FindingKind::*, Lifecycle, Observation, PodVolume, Severity,
    VolumeSpec,
};
use mountwarden_disk::Plugin;

use crate::{
    server_of,
    superblock::read_only_option,
    view::{AuditView, VolumePath},
};

/// Filesystems that can't be written at all.
const IMMUTABLE: [&str; 4] = ["erofs", "squashfs", "iso9660", "cramfs"];

/// Whether a mount option or a volume attribute asks for a read-only mount, in any usual spelling.
fn says_read_only(name: &str, value: &str) -> bool {
    let name = name.trim().replace(['-', '_'], "").to_ascii_lowercase();
    matches!(name.as_str(), "ro" | "readonly") && value.eq_ignore_ascii_case("true")
}

fn has_read_only_option(spec: &VolumeSpec) -> bool {
    let is_listed = |list: &str| {
        list.split([',', ' ']).any(|option| {
            let (name, value) = option.split_once('=').unwrap_or((option, "true"));
            says_read_only(name, value)
        })
    };
    spec.mount_options.iter().any(|list| is_listed(list.expose()))
        || spec.attributes.iter().any(|(name, value)| {
            says_read_only(name, value.expose())
                || name.eq_ignore_ascii_case("mountOptions") && is_listed(value.expose())
        })
}

/// Reports a filesystem that takes no writes under a pod that may write.
pub(crate) fn read_only(
    view: AuditView<'_>,
    VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let (mount, uid) = ((*mount)?, role.pod()?);
    let option =
        read_only_option(mount).filter(|_| role.plugin().is_some_and(Plugin::is_storage))?;
    let filesystem = view.index.filesystems.get(mount.device)?;
    let meant_writable = mount.options.starts_with("rw") || filesystem.turned_read_only;
    let asks_to_write = |volume: &PodVolume| match (volume.spec(), volume.plugin_spec()) {
        (Some(spec), _) => {
            !(spec.read_only || spec.declared_read_only || has_read_only_option(spec))
                && spec.access != AccessMode::ReadOnlyMany
        }
        (None, spec) => meant_writable && !spec.is_some_and(|spec| spec.read_only),
    };
    let writes = match view.pod(uid) {
        None => meant_writable && !view.node.reconciler.is_ready(),
        Some(pod) if !pod.needs_volumes() => false,
        Some(_) if view.node.entries(role).next().is_none() => meant_writable,
        Some(pod) => view.node.entries(role).any(|volume| {
            let mut uses = pod.details.containers.iter().flat_map(|container| &container.mounts);
            asks_to_write(volume) && uses.any(|used| used.volume == volume.name && !used.read_only)
        }),
    };
    if !writes || IMMUTABLE.iter().any(|fstype| mount.fstype == *fstype) {
        return None;
    }
    // No error makes a FUSE or network mount read-only, so one that is has been mounted so.
    let from_the_start = filesystem
        .at_mount
        .map_or(!meant_writable && server_of(mount).is_some(), |it| it.read_only);
    let observe = |message| view.observe(path, role, (ReadOnly, Certain), message);
    Some(if from_the_start && !filesystem.turned_read_only && option == "ro" {
        let message = "the driver has mounted it read-only, which the pod did not ask for";
        observe(message.into()).with_severity(Severity::Notice)
    } else {
        observe(format!("the filesystem takes no writes (it shows `{option}`), and the pod writes"))
    })
}

/// Reports a volume that was asked for read-only, and is mounted writable.
pub(crate) fn writable(
    view: AuditView<'_>,
    VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let mount =
        mount.filter(|it| it.options.starts_with("rw") && read_only_option(it).is_none())?;
    role.plugin().filter(|plugin| plugin.is_storage())?;
    view.pod(role.pod()?).filter(|pod| pod.needs_volumes())?;
    let demand = |volume: &PodVolume| match volume.spec() {
        // A driver that fills a tmpfs, as secrets-store does, has to be able to write there.
        Some(spec) if spec.lifecycle == Lifecycle::Ephemeral && mount.fstype == "tmpfs" => None,
        Some(spec) if spec.read_only || spec.declared_read_only => {
            Some((Severity::Warning, "it is declared readOnly"))
        }
        Some(spec) if has_read_only_option(spec) => {
            Some((Severity::Warning, "its options ask for a read-only mount"))
        }
        // Kubernetes does not promise that an access mode is enforced.
        Some(spec) if spec.access == AccessMode::ReadOnlyMany => {
            Some((Severity::Notice, "its access mode is ReadOnlyMany"))
        }
        Some(_) => None,
        None => (volume.plugin_spec()?.read_only)
            .then_some((Severity::Warning, "it is declared readOnly")),
    };
    // One mount serves a claim that the pod names twice, so it is writable if either name is.
    let demands: Option<Vec<_>> = view.node.entries(role).map(demand).collect();
    let (severity, why) = demands?.into_iter().min()?;
    let message = format!("{why}, and it is mounted writable");
    // A bind is writable until it is remounted.
    Some(view.observe(path, role, (WrongMode, Passing), message).with_severity(severity))
}

#[cfg(test)]
mod tests {
    use mountwarden_core::{DirName, DriverName, VolumeHandle, VolumeId};

    use super::*;

    #[test]
    fn each_spelling_of_read_only_counts_and_no_other_option_does() {
        let id = VolumeId {
            driver: DriverName::new("d").unwrap(),
            handle: VolumeHandle::new("h").unwrap(),
        };
        let asks = |option: &str| {
            let mut spec = VolumeSpec::new(id.clone(), DirName::new("pv").unwrap());
            spec.mount_options.push(option.into());
            has_read_only_option(&spec)
        };
        for option in ["ro", "noatime,ro", "read-only", "--read-only", "-o ro", "readOnly=true"] {
            assert!(asks(option), "{option}");
        }
        for option in ["rw", "errors=remount-ro", "read-only=false", "prefix ro/"] {
            assert!(!asks(option), "{option}");
        }
    }
}
