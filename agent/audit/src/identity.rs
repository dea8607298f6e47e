//! Holds what is mounted against the volume that was asked for.

use std::{collections::BTreeSet, os::unix::ffi::OsStrExt, path::Path};

use mountwarden_core::{
    Certainty::*, Content, FindingKind::*, Location, Observation, PodUid, Position, Secret,
    Severity, Stage, VolumeDir, VolumeId, VolumeSpec, mask,
};
use mountwarden_disk::{GlobalPath, KubeletPath};
use mountwarden_host::{content, shows};
use mountwarden_mounts::Mount;

use crate::{
    devices::is_on_block_device,
    history::FirstMount,
    remote::is_fuse,
    server_of,
    superblock::DeviceNumber,
    text::some_of,
    view::{AuditView, VolumePath},
};

/// How the keys begin that Kubernetes adds to a volume's attributes, which differ between any two.
const GENERATED: [&str; 2] = ["csi.storage.k8s.io/", "storage.kubernetes.io/"];

/// Whether a mount shows its CSI volume's stage. `None` if no stage of the volume is mounted.
fn is_of_stage(view: AuditView<'_>, role: &KubeletPath, mount: &Mount) -> Option<bool> {
    let reconciler = view.node.reconciler;
    let stages = reconciler.stages_of(reconciler.volume_at(&role.volume_dir()?)?);
    let mounts = stages.flat_map(|stage| {
        reconciler
            .mounts_at(stage, Position::At)
            .chain(reconciler.mounts_at(stage, Position::Below))
    });
    mounts.map(|stage| shows(mount, &stage.content)).max()
}

/// Reports the targets with this content that belong to different volumes.
///
/// Volumes may share a network share, a FUSE mount or a directory. They may not share the whole of
/// a disk, and a volume with a stage of its own may not be given another's.
pub(crate) fn mixed_up(view: AuditView<'_>, shown: &Content) -> Vec<Observation> {
    let (reconciler, layout) = (view.node.reconciler, view.node.layout);
    let named = |dir| Some((dir, reconciler.volume_at(dir)?));
    let dirs = Vec::from_iter(reconciler.dirs_showing(shown).filter_map(named));
    if dirs.iter().all(|(_, id)| *id == dirs[0].1) {
        return Vec::new();
    }
    let stages = Vec::from_iter(dirs.iter().filter(|(dir, _)| dir.pod().is_none()));
    let judge = |&(dir, id): &(&VolumeDir, &VolumeId)| {
        let path = layout.resolve(&layout.path(dir));
        let role = view.role(&path).filter(|role| role.pod().is_some())?;
        let mount = view.top(&path).filter(|mount| content(mount) == *shown)?;
        let is_other = |(_, other): &&(_, &VolumeId)| *other != id;
        let other_stage = stages.iter().copied().find(is_other);
        let (other, how) = match is_of_stage(view, &role, mount) {
            Some(false) if other_stage.is_some() => {
                (other_stage?.1, "it is a bind of the stage of".into())
            }
            _ if shown.root == Path::new("/") && is_on_block_device(mount) => (
                dirs.iter().find(is_other)?.1,
                format!("its filesystem, on {}, is also that of", source(mount)),
            ),
            _ => return None,
        };
        let claim = reconciler.claim_of(other).map(|claim| format!(" (claim {claim})"));
        let message = format!(
            "its handle is {}, and {how} volume {}{}",
            id.handle,
            other.handle,
            claim.unwrap_or_default()
        );
        Some(view.observe(&path, &role, (WrongVolume, Certain), message))
    };
    dirs.iter().filter_map(judge).collect()
}

/// What to remember of a running pod's mount, so that its replacement can be told.
pub(crate) fn first_mount(view: AuditView<'_>, point: &VolumePath<'_>) -> Option<FirstMount> {
    point.role.plugin().filter(|plugin| plugin.is_storage())?;
    let mount = point.mount.filter(|mount| GlobalPath::shown_by(&mount.root).is_none())?;
    let of_stage = is_of_stage(view, &point.role, mount) == Some(true);
    Some(FirstMount { mount: mount.clone(), of_stage })
}

/// Reports a running pod's mount that has given way to a mount of something else.
pub(crate) fn replaced(view: AuditView<'_>, point: &VolumePath<'_>) -> Option<Observation> {
    let uid: &PodUid = point.role.pod()?;
    let FirstMount { mount: first, of_stage } =
        view.index.first_mounts.get(uid)?.get(point.path)?;
    let now = first_mount(view, point).filter(|now| content(&now.mount) != content(first))?.mount;
    let differs = match is_of_stage(view, &point.role, &now) {
        // A mount on top of the first one is reported as a stack.
        _ if view.mounts_at(point.path).any(|it| content(it) == content(first)) => false,
        Some(true) => false,
        Some(false) if *of_stage && !is_fuse(&now) => true,
        // A disk's name and a FUSE daemon's own name for its mount may change with each mount.
        _ if is_fuse(&now) || is_on_block_device(&now) => {
            (&now.fstype, &now.root) != (&first.fstype, &first.root)
        }
        _ => (&now.fstype, &now.root, &now.source) != (&first.fstype, &first.root, &first.source),
    };
    let message =
        || format!("the pod had {} here, and now has {}", describe(first), describe(&now));
    differs.then(|| view.observe(point.path, &point.role, (WrongVolume, Certain), message()))
}

/// Reports an NFS volume that shows another export than its spec names. The server is not
/// compared: the kernel shows the name by which it was first reached.
pub(crate) fn other_export(view: AuditView<'_>, point: &VolumePath<'_>) -> Option<Observation> {
    let mount = point.mount.filter(|mount| mount.fstype.as_bytes().starts_with(b"nfs"))?;
    let KubeletPath::Volume(uid, ..) = &point.role else { return None };
    view.pod(uid)?;
    let asked = view.node.entries(&point.role).next()?.plugin_spec()?.export.as_ref()?;
    let source = mount.source.to_string_lossy();
    let export = Path::new("/").join(source.split_once(":/")?.1);
    // Mounts that share a superblock may show the first one's export, and their own part of it.
    let with_root = export.join(mount.root.strip_prefix("/").ok()?);
    let message = || format!("it asks for the export {asked}, and has {}", describe(mount));
    // A symlink or a referral on the server leads to another path too, so this is not sure harm.
    (![export, with_root].contains(&Path::new("/").join(asked))).then(|| {
        view.observe(point.path, &point.role, (WrongVolume, Certain), message())
            .with_severity(Severity::Warning)
    })
}

/// Reports PersistentVolumes that have one handle and ask for different things. kubelet takes them
/// for one volume, so every pod gets whichever was set up first.
pub(crate) fn duplicate_handle(view: AuditView<'_>, id: &VolumeId) -> Option<Observation> {
    fn own(spec: &VolumeSpec) -> impl Iterator<Item = (&String, &Secret)> {
        spec.attributes.iter().filter(|(key, _)| !GENERATED.iter().any(|it| key.starts_with(it)))
    }
    let mut specs = view.node.reconciler.specs_of(id);
    let one = specs.next()?;
    let other = specs.find(|other| other.dir != one.dir && !own(other).eq(own(one)))?;
    let differing = own(one).chain(own(other)).map(|(key, _)| key);
    let keys: BTreeSet<_> =
        differing.filter(|&key| one.attributes.get(key) != other.attributes.get(key)).collect();
    let message = format!(
        "PersistentVolumes {} and {} have one volumeHandle and differ in {}, so one of them \
         may get the other's storage",
        one.dir,
        other.dir,
        some_of(&keys, keys.len())
    );
    let location = Location::VolumeDir(Stage::hashed(id).into());
    let seen = Observation::new(DuplicateHandle, location, Certain, message);
    Some(Observation { volume: Some(id.clone()), ..seen })
}

/// Reports mounts outside the root that were made of a global mount, and have outlived it.
pub(crate) fn outliving(view: AuditView<'_>, device: DeviceNumber) -> Option<Observation> {
    let filesystem = view.index.filesystems.get(device)?;
    let (volume, earlier) = filesystem.staged.as_deref()?;
    let mounts = || filesystem.mounts.iter().filter_map(|&id| view.node.table.get(id));
    // A filesystem that the node had mounted before it was a volume is the node's own.
    if !earlier.is_empty()
        || mounts().any(|mount| view.node.layout.in_root(&mount.target).is_some())
    {
        return None;
    }
    let left = Vec::from_iter(mounts());
    let paths = some_of(left.iter().map(|mount| mount.target.display()), left.len());
    let message = format!("the volume is unstaged, and is still mounted at {paths}");
    (!left.is_empty()).then(|| volume.observe(PinnedMount, Passing, message))
}

/// Whether mounts of this global mount elsewhere would keep the volume from being released. The
/// kernel gives all mounts of one network share one superblock, whoever made them.
pub(crate) fn can_be_pinned(role: &KubeletPath, mount: &Mount) -> bool {
    matches!(role, KubeletPath::Global(_))
        && role.plugin().is_some_and(|plugin| !plugin.is_local())
        && mount.root == Path::new("/")
        && (server_of(mount).is_none() || is_fuse(mount))
}

fn source(mount: &Mount) -> String {
    mask::source(&mount.source).to_string_lossy().into()
}

/// As in `/data of /dev/sdb (ext4)`.
pub(crate) fn describe(mount: &Mount) -> String {
    let whole = format!("{} ({})", source(mount), mount.fstype.display());
    if mount.root == Path::new("/") {
        whole
    } else {
        format!("{} of {whole}", mount.root.display())
    }
}
