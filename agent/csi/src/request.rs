//! Builds each request with the fields that kubelet would give it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use mountwarden_core::{
    AccessMode, Capabilities, Lifecycle, Secret, SecretMap, Setup, VolumeId, VolumeMode, VolumeSpec,
};
use mountwarden_proto::csi::{
    self,
    volume_capability::{self, AccessType, BlockVolume, MountVolume, access_mode::Mode},
};

const KEY_PREFIX: &str = "csi.storage.k8s.io/";
const TOKENS_KEY: &str = "csi.storage.k8s.io/serviceAccount.tokens";

/// The paths that a call names. A call ignores one that it has no field for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    /// Where the volume is published. Publish, Expand and Unpublish need it.
    pub target: Option<PathBuf>,
    /// Where it is staged. Stage and Unstage need it; Publish and Expand pass it on if it is set.
    pub staging: Option<PathBuf>,
}

/// The Secret data and tokens of one call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    /// The data of the Secret that goes with this kind of call.
    pub secrets: SecretMap,
    /// The pod's service account tokens, as the JSON that a driver expects. Only Publish sends it.
    pub tokens: Option<Secret>,
}

/// Why a request can't be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("no {0} was given")]
    Missing(&'static str),
    #[error("the path {0:?} is not UTF-8, and CSI can carry no other")]
    NotUtf8(PathBuf),
    #[error("the size of {0} bytes is more than CSI can carry")]
    TooLarge(u64),
    #[error("the volume belongs to another driver")]
    Foreign,
}

pub(crate) fn text(path: &Path) -> Result<String, RequestError> {
    path.to_str().map(str::to_owned).ok_or_else(|| RequestError::NotUtf8(path.into()))
}

impl Paths {
    fn target(&self) -> Result<String, RequestError> {
        text(self.target.as_deref().ok_or(RequestError::Missing("target path"))?)
    }

    fn staging(&self) -> Result<String, RequestError> {
        text(self.staging.as_deref().ok_or(RequestError::Missing("staging path"))?)
    }

    fn staging_or_empty(&self) -> Result<String, RequestError> {
        self.staging.as_deref().map_or(Ok(String::new()), text)
    }
}

pub(crate) fn stage(
    Setup { spec, publish_context, .. }: &Setup,
    driver: Capabilities,
    paths: &Paths,
    credentials: &Credentials,
) -> Result<csi::NodeStageVolumeRequest, RequestError> {
    Ok(csi::NodeStageVolumeRequest {
        volume_id: spec.id.handle.to_string(),
        publish_context: exposed(publish_context),
        staging_target_path: paths.staging()?,
        volume_capability: Some(capability(spec, driver, mount_for_pod(spec, driver))),
        secrets: exposed(&credentials.secrets),
        volume_context: exposed(&spec.attributes),
    })
}

pub(crate) fn publish(
    setup: &Setup,
    driver: Capabilities,
    paths: &Paths,
    credentials: &Credentials,
) -> Result<csi::NodePublishVolumeRequest, RequestError> {
    let spec = &setup.spec;
    let (mut context, mut secrets) = (exposed(&spec.attributes), exposed(&credentials.secrets));
    if spec.policy.pod_info {
        // The pod's information comes last, so that no attribute can pose as another pod.
        context.extend(pod_info(setup));
    }
    if let (Some(tokens), VolumeMode::Filesystem) = (&credentials.tokens, spec.mode) {
        let carrier = if spec.policy.tokens_in_secrets { &mut secrets } else { &mut context };
        carrier.insert(TOKENS_KEY.into(), tokens.expose().into());
    }
    Ok(csi::NodePublishVolumeRequest {
        volume_id: spec.id.handle.to_string(),
        publish_context: exposed(&setup.publish_context),
        staging_target_path: paths.staging_or_empty()?,
        target_path: paths.target()?,
        volume_capability: Some(capability(spec, driver, mount_for_pod(spec, driver))),
        readonly: spec.read_only,
        secrets,
        volume_context: context,
    })
}

pub(crate) fn expand(
    Setup { spec, .. }: &Setup,
    driver: Capabilities,
    paths: &Paths,
    credentials: &Credentials,
) -> Result<csi::NodeExpandVolumeRequest, RequestError> {
    let size = spec.grow_to.ok_or(RequestError::Missing("new size"))?;
    let required_bytes = size.try_into().map_err(|_| RequestError::TooLarge(size))?;
    Ok(csi::NodeExpandVolumeRequest {
        volume_id: spec.id.handle.to_string(),
        volume_path: paths.target()?,
        capacity_range: Some(csi::CapacityRange { required_bytes, limit_bytes: 0 }),
        staging_target_path: paths.staging_or_empty()?,
        volume_capability: Some(capability(spec, driver, mount(spec))),
        secrets: exposed(&credentials.secrets),
    })
}

pub(crate) fn unpublish(
    volume: &VolumeId,
    paths: &Paths,
) -> Result<csi::NodeUnpublishVolumeRequest, RequestError> {
    let volume_id = volume.handle.to_string();
    Ok(csi::NodeUnpublishVolumeRequest { volume_id, target_path: paths.target()? })
}

pub(crate) fn unstage(
    volume: &VolumeId,
    paths: &Paths,
) -> Result<csi::NodeUnstageVolumeRequest, RequestError> {
    let volume_id = volume.handle.to_string();
    Ok(csi::NodeUnstageVolumeRequest { volume_id, staging_target_path: paths.staging()? })
}

pub(crate) fn stats(
    volume: &VolumeId,
    path: &Path,
) -> Result<csi::NodeGetVolumeStatsRequest, RequestError> {
    Ok(csi::NodeGetVolumeStatsRequest {
        volume_id: volume.handle.to_string(),
        volume_path: text(path)?,
        staging_target_path: String::new(),
    })
}

pub(crate) fn exposed(map: &SecretMap) -> BTreeMap<String, String> {
    map.iter().map(|(key, value)| (key.clone(), value.expose().into())).collect()
}

fn pod_info(Setup { pod, spec, .. }: &Setup) -> [(String, String); 5] {
    [
        ("pod.name", pod.name.name.clone()),
        ("pod.namespace", pod.name.namespace.clone()),
        ("pod.uid", pod.uid.to_string()),
        ("serviceAccount.name", pod.service_account.clone()),
        ("ephemeral", (spec.lifecycle == Lifecycle::Ephemeral).to_string()),
    ]
    .map(|(key, value)| (format!("{KEY_PREFIX}{key}"), value))
}

/// The mount as the PersistentVolume describes it.
fn mount(spec: &VolumeSpec) -> MountVolume {
    mount_of(&spec.fs_type, &spec.mount_options)
}

pub(crate) fn mount_of(fs_type: &str, options: &[Secret]) -> MountVolume {
    MountVolume {
        fs_type: fs_type.into(),
        mount_flags: options.iter().map(|option| option.expose().into()).collect(),
        volume_mount_group: String::new(),
    }
}

/// The mount with the pod's SELinux label and group added.
fn mount_for_pod(spec: &VolumeSpec, driver: Capabilities) -> MountVolume {
    let mut mount = mount(spec);
    mount.mount_flags.extend(spec.selinux_label.iter().map(|label| format!("context={label:?}")));
    if let Some(group) = spec.fs_group.filter(|_| driver.mount_group) {
        mount.volume_mount_group = group.to_string();
    }
    mount
}

fn capability(
    spec: &VolumeSpec,
    driver: Capabilities,
    mount: MountVolume,
) -> csi::VolumeCapability {
    capability_of(spec.access, spec.mode, driver.single_node_multi_writer, mount)
}

pub(crate) fn capability_of(
    access: AccessMode,
    volume_mode: VolumeMode,
    single_node_multi_writer: bool,
    mount: MountVolume,
) -> csi::VolumeCapability {
    let mode = match (access, single_node_multi_writer) {
        (AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod, false) => Mode::SingleNodeWriter,
        (AccessMode::ReadWriteOnce, true) => Mode::SingleNodeMultiWriter,
        (AccessMode::ReadWriteOncePod, true) => Mode::SingleNodeSingleWriter,
        (AccessMode::ReadOnlyMany, _) => Mode::MultiNodeReaderOnly,
        (AccessMode::ReadWriteMany, _) => Mode::MultiNodeMultiWriter,
    };
    csi::VolumeCapability {
        access_mode: Some(volume_capability::AccessMode { mode: mode.into() }),
        access_type: Some(match volume_mode {
            VolumeMode::Filesystem => AccessType::Mount(mount),
            VolumeMode::Block => AccessType::Block(BlockVolume {}),
        }),
    }
}
