//! From a pod's volume to the storage behind it, by kubelet's rules, with no I/O.
//!
//! The resolver names the next object that it needs, and its caller supplies that and asks again.

use std::{fmt::Display, sync::Arc};

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, CSIVolumeSource, SecretReference};
use mountwarden_core::{
    AccessMode, DirName, DriverName, Life, Lifecycle, ObjectRef, OwnershipPolicy, Resolution,
    Secret, SecretRefs, VolumeHandle, VolumeId, VolumeMode, VolumeSpec,
};

use crate::{
    migration::{Migrated, MigratedPlugins, Translation},
    objects::{Claim, Driver, FsGroupPolicy, Volume, VolumeSource, object_ref},
    request::{Backing, PodRequest, VolumeRequest},
    text::quoted,
};

/// What is known of one object.
#[derive(Clone, Debug, Default)]
pub(crate) enum Read<T> {
    #[default]
    Unread,
    Absent,
    Found(T),
}

impl<T> From<Option<T>> for Read<T> {
    fn from(object: Option<T>) -> Self {
        object.map_or(Self::Absent, Self::Found)
    }
}

/// The objects behind one volume of one pod, as far as they have been read.
#[derive(Clone, Debug, Default)]
pub(crate) struct VolumeObjects {
    pub(crate) claim: Read<Claim>,
    pub(crate) volume: Read<Volume>,
    pub(crate) driver: Read<Driver>,
    pub(crate) csi_node: Read<MigratedPlugins>,
}

/// An object that has to be read before there is an answer. Its name has been checked.
#[derive(Debug, PartialEq)]
pub(crate) enum Need {
    Claim(ObjectRef),
    Volume(String),
    Driver(DriverName),
    /// This node's CSINode.
    CsiNode,
}

/// The resolver, and the one thing that it must know of the node.
#[derive(Clone, Copy)]
pub(crate) struct Resolver {
    pub(crate) selinux: bool,
}

/// Why a volume has no CSI spec.
enum Unresolved {
    Blocked(String),
    NotCsi(Resolution),
    Needs(Need),
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(Unresolved::Blocked(format!($($message)+)));
        }
    };
}

impl Resolver {
    /// The answer is never `Unknown`: that is for a caller who can't meet a [`Need`].
    pub(crate) fn resolve(
        self,
        pod: &PodRequest,
        request: &VolumeRequest,
        objects: &VolumeObjects,
    ) -> Result<Resolution, Need> {
        let spec = match &request.backing {
            Backing::Other(source) => {
                Err(Unresolved::NotCsi(source.resolution(&request.name, false)))
            }
            Backing::Inline(source) => inline(pod, request, source, objects),
            Backing::Migrated(source) => inline_migrated(self, pod, request, source, objects),
            // A node may read nothing on behalf of a mirror pod.
            Backing::Claim { .. } if pod.life == Life::Static => {
                Err(Unresolved::NotCsi(Resolution::Unmanaged("persistentVolumeClaim".to_owned())))
            }
            Backing::Claim { name, read_only, generated } => {
                let claim = ClaimRequest {
                    pod,
                    request,
                    claim: pod.object_ref(name),
                    generated: *generated,
                };
                claim.resolve(self, *read_only, objects)
            }
        };
        match spec {
            Ok(spec) => Ok(Resolution::Csi(Arc::new(spec))),
            Err(Unresolved::Blocked(why)) => Ok(Resolution::Blocked(why)),
            Err(Unresolved::NotCsi(resolution)) => Ok(resolution),
            Err(Unresolved::Needs(need)) => Err(need),
        }
    }
}

/// A claim, as one pod names it.
struct ClaimRequest<'a> {
    pod: &'a PodRequest,
    request: &'a VolumeRequest,
    claim: ObjectRef,
    generated: bool,
}

impl ClaimRequest<'_> {
    fn resolve(
        &self,
        node: Resolver,
        read_only: bool,
        objects: &VolumeObjects,
    ) -> Result<VolumeSpec, Unresolved> {
        let (claim, dir) = self.bound_claim(objects)?;
        let what = format!("PersistentVolume {}", quoted(dir.as_str()));
        let volume = self.bound_volume(claim, &dir, &what, objects)?;
        let (csi, access) = match &volume.source {
            VolumeSource::Csi(csi) => (csi, volume.access.as_slice()),
            VolumeSource::Migrated(source) => {
                let Translation { csi, access, .. } = translated(source, &what, objects)?;
                (csi, if access.is_some() { access.as_slice() } else { &volume.access })
            }
            VolumeSource::Other(source) => {
                return Err(Unresolved::NotCsi(match claim.mode {
                    VolumeMode::Filesystem => source.resolution(dir.as_str(), read_only),
                    VolumeMode::Block => Resolution::Unmanaged(source.kind.clone()),
                }));
            }
        };
        let (mode, mount_options) = (claim.mode, &volume.mount_options);
        let persistent =
            Persistent { what: &what, dir, csi, mode, access, mount_options, read_only };
        let mut spec = persistent.resolve(node, self.pod, self.request, objects)?;
        spec.capacity = volume.capacity;
        spec.grow_to = volume
            .capacity
            .filter(|size| !read_only && claim.capacity.is_some_and(|shown| shown < *size));
        Ok(spec)
    }

    /// The claim, if the pod may use it, and the name of its volume.
    fn bound_claim<'f>(
        &self,
        objects: &'f VolumeObjects,
    ) -> Result<(&'f Claim, DirName), Unresolved> {
        field(DirName::new(&self.request.name), "the pod", "spec.volumes[].name")?;
        field(check_ref(&self.claim), "the pod", "persistentVolumeClaim.claimName")?;
        let what = self.what();
        let claim = read(&objects.claim, || Need::Claim(self.claim.clone()))?;
        let claim = claim.ok_or_else(|| Unresolved::Blocked(format!("{what} does not exist")))?;
        require!(!claim.deleting, "{what} is being deleted");
        let owned = claim.controller.as_ref().is_some_and(|owner| match owner.uid.as_str() {
            // Only a manifest can leave the UID out.
            "" => owner.kind == "Pod" && owner.name == self.pod.info.name.name,
            uid => uid == self.pod.object_uid,
        });
        require!(
            owned || !self.generated,
            "{what} was not made for this pod: its metadata.ownerReferences must name the pod, \
             with controller: true"
        );
        let volume = claim.volume.as_ref().filter(|_| claim.bound);
        let volume = volume.ok_or_else(|| Unresolved::Blocked(format!("{what} is not bound")))?;
        let (misused, list) = match claim.mode {
            VolumeMode::Filesystem => (self.request.as_device, "volumeDevices"),
            VolumeMode::Block => (self.request.as_mount, "volumeMounts"),
        };
        require!(!misused, "{what} has volumeMode {:?}, but is named in {list}", claim.mode);
        Ok((claim, field(DirName::new(volume), &what, "spec.volumeName")?))
    }

    /// The claim's volume, if it is bound to the claim in turn.
    fn bound_volume<'f>(
        &self,
        claim: &Claim,
        name: &DirName,
        what: &str,
        objects: &'f VolumeObjects,
    ) -> Result<&'f Volume, Unresolved> {
        let volume = read(&objects.volume, || Need::Volume(name.to_string()))?;
        let volume = volume.ok_or_else(|| Unresolved::Blocked(format!("{what} does not exist")))?;
        let mutual = volume.claim.as_ref().is_some_and(|(name, uid)| {
            *name == self.claim && uid.as_ref().zip(claim.uid.as_ref()).is_none_or(|(a, b)| a == b)
        });
        require!(mutual, "{what}: spec.claimRef does not match {} by name and uid", self.what());
        require!(
            volume.mode == claim.mode,
            "{what} has volumeMode {:?}, but its claim has {:?}",
            volume.mode,
            claim.mode
        );
        Ok(volume)
    }

    fn what(&self) -> String {
        format!("PersistentVolumeClaim {}", quoted(&self.claim.to_string()))
    }
}

/// A CSI PersistentVolume, as it was written or as CSI migration made it.
struct Persistent<'a> {
    /// How messages name it.
    what: &'a str,
    dir: DirName,
    csi: &'a CSIPersistentVolumeSource,
    mode: VolumeMode,
    access: &'a [AccessMode],
    mount_options: &'a [Secret],
    read_only: bool,
}

impl Persistent<'_> {
    fn resolve(
        self,
        node: Resolver,
        pod: &PodRequest,
        request: &VolumeRequest,
        objects: &VolumeObjects,
    ) -> Result<VolumeSpec, Unresolved> {
        let Self { what, dir, csi, mode, access, mount_options, read_only } = self;
        let id = VolumeId {
            driver: field(DriverName::new(&csi.driver), what, "spec.csi.driver")?,
            handle: field(VolumeHandle::new(&csi.volume_handle), what, "spec.csi.volumeHandle")?,
        };
        let secret = |name, reference: &Option<SecretReference>| {
            let Some(SecretReference { namespace, name: secret }) = reference.clone() else {
                return Ok(None);
            };
            let secret = object_ref(namespace, secret.unwrap_or_default());
            field(check_ref(&secret), what, name).map(|()| Some(secret))
        };
        let secrets = SecretRefs {
            stage: secret("spec.csi.nodeStageSecretRef", &csi.node_stage_secret_ref)?,
            publish: secret("spec.csi.nodePublishSecretRef", &csi.node_publish_secret_ref)?,
            expand: secret("spec.csi.nodeExpandSecretRef", &csi.node_expand_secret_ref)?,
        };
        let driver = read(&objects.driver, || Need::Driver(id.driver.clone()))?;
        let driver = driver.cloned().unwrap_or_default();
        require!(driver.persistent, "CSIDriver {} lacks Persistent in {MODES}", id.driver);

        let mut spec = VolumeSpec::new(id, dir);
        spec.mode = mode;
        spec.access = access.first().copied().unwrap_or(AccessMode::ReadWriteOnce);
        spec.read_only = read_only;
        spec.declared_read_only = csi.read_only == Some(true);
        spec.attributes = Secret::map(csi.volume_attributes.clone().unwrap_or_default());
        spec.secrets = secrets;
        if mode == VolumeMode::Filesystem {
            spec.fs_type = csi.fs_type.clone().unwrap_or_default();
            spec.mount_options = mount_options.to_vec();
            let one_writer = [AccessMode::ReadWriteOnce, AccessMode::ReadWriteOncePod];
            let one_writer = one_writer.iter().any(|mode| access.contains(mode));
            set_ownership(&mut spec, pod, &driver, one_writer)?;
            let one_pod = access == [AccessMode::ReadWriteOncePod];
            if node.selinux && driver.selinux_mount && one_pod && !pod.relabel_recursively {
                spec.selinux_label = selinux_label(request)?;
            }
        }
        spec.policy = driver.policy;
        Ok(spec)
    }
}

/// A source that can't be translated is blocked and not unmanaged, so that nothing of its pod
/// counts as unwanted.
fn translated<'a>(
    source: &'a Migrated,
    what: &str,
    objects: &VolumeObjects,
) -> Result<&'a Translation, Unresolved> {
    let Migrated { plugin, translation } = source;
    if plugin.has_feature_gate()
        && read(&objects.csi_node, || Need::CsiNode)?.is_some_and(|node| node.excludes(*plugin))
    {
        return Err(Unresolved::NotCsi(Resolution::Unmanaged(plugin.field.to_owned())));
    }
    field(translation.as_ref(), what, plugin.field)
}

fn inline_migrated(
    node: Resolver,
    pod: &PodRequest,
    request: &VolumeRequest,
    source: &Migrated,
    objects: &VolumeObjects,
) -> Result<VolumeSpec, Unresolved> {
    let (what, kind) = ("the pod", source.plugin.field);
    let Translation { name, csi, access } = translated(source, what, objects)?;
    require!(!request.as_device, "an inline {kind} volume can't be named in volumeDevices");
    let persistent = Persistent {
        what,
        dir: field(DirName::new(&name.replace('/', "~")), what, kind)?,
        csi,
        mode: VolumeMode::Filesystem,
        access: access.as_slice(),
        mount_options: &[],
        // kubelet takes this only from a pod's reference to a claim.
        read_only: false,
    };
    persistent.resolve(node, pod, request, objects)
}

const NAME_RULE: &str = "use up to 255 ASCII letters, digits, '-', '.' and '_'";
const MODES: &str = "spec.volumeLifecycleModes";

fn inline(
    pod: &PodRequest,
    request: &VolumeRequest,
    source: &CSIVolumeSource,
    objects: &VolumeObjects,
) -> Result<VolumeSpec, Unresolved> {
    let dir = field(DirName::new(&request.name), "the pod", "spec.volumes[].name")?;
    let name = field(DriverName::new(&source.driver), "the pod", "csi.driver")?;
    require!(!request.as_device, "an inline CSI volume can't be named in volumeDevices");
    let secret = source.node_publish_secret_ref.as_ref().map(|secret| pod.object_ref(&secret.name));
    field(secret.iter().try_for_each(check_ref), "the pod", "csi.nodePublishSecretRef")?;
    let Some(driver) = read(&objects.driver, || Need::Driver(name.clone()))? else {
        return Err(Unresolved::Blocked(format!("an inline volume needs the CSIDriver {name}")));
    };
    require!(driver.inline, "CSIDriver {name} lacks Ephemeral in {MODES}");

    let mut spec = VolumeSpec::new(VolumeId::inline(name, &pod.info.uid, &dir), dir);
    spec.lifecycle = Lifecycle::Ephemeral;
    spec.read_only = source.read_only.unwrap_or(false);
    spec.fs_type = source.fs_type.clone().unwrap_or_default();
    spec.attributes = Secret::map(source.volume_attributes.clone().unwrap_or_default());
    spec.secrets.publish = secret;
    spec.policy = driver.policy.clone();
    spec.policy.attach_required = false;
    set_ownership(&mut spec, pod, driver, true)?;
    Ok(spec)
}

fn set_ownership(
    spec: &mut VolumeSpec,
    pod: &PodRequest,
    driver: &Driver,
    one_writer: bool,
) -> Result<(), Unresolved> {
    let Some(group) = pod.fs_group else { return Ok(()) };
    let id = u32::try_from(group).ok().filter(|id| i32::try_from(*id).is_ok());
    require!(id.is_some(), "the pod: spec.securityContext.fsGroup: {group} is not a group id");
    let applies = match driver.fs_group {
        FsGroupPolicy::None => false,
        FsGroupPolicy::File => true,
        FsGroupPolicy::ReadWriteOnceWithFsType => one_writer && !spec.fs_type.is_empty(),
    };
    spec.fs_group = id;
    spec.ownership = (applies && !spec.read_only).then_some(match pod.on_root_mismatch {
        true => OwnershipPolicy::OnRootMismatch,
        false => OwnershipPolicy::Always,
    });
    Ok(())
}

fn selinux_label(request: &VolumeRequest) -> Result<Option<String>, Unresolved> {
    require!(request.labels.len() < 2, "the containers that mount it differ in seLinuxOptions");
    let label = request.labels.first().cloned().flatten();
    // The label goes between quotes in a mount option.
    let harmless = |c: char| c.is_ascii_alphanumeric() || "_.,:-".contains(c);
    let valid = label.as_ref().is_none_or(|label| label.chars().all(harmless));
    require!(valid, "the pod: seLinuxOptions: the user or level is not valid");
    Ok(label)
}

fn read<T>(object: &Read<T>, need: impl FnOnce() -> Need) -> Result<Option<&T>, Unresolved> {
    match object {
        Read::Unread => Err(Unresolved::Needs(need())),
        Read::Absent => Ok(None),
        Read::Found(object) => Ok(Some(object)),
    }
}

/// Blames a failed check on a field of an object.
fn field<T>(checked: Result<T, impl Display>, object: &str, path: &str) -> Result<T, Unresolved> {
    checked.map_err(|error| Unresolved::Blocked(format!("{object}: {path}: {error}")))
}

/// An object's name goes into URLs, and a pod's may give it its identity. So a stray space or a
/// lookalike letter is refused, as a cluster would refuse it.
pub(crate) fn check_name(name: &str) -> Result<(), String> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    match plain && DirName::new(name).is_ok() {
        true => Ok(()),
        false => Err(format!("{} is not a valid name: {NAME_RULE}", quoted(name))),
    }
}

fn check_ref(object: &ObjectRef) -> Result<(), String> {
    check_name(&object.namespace).and_then(|()| check_name(&object.name))
}
