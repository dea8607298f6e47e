//! The shapes. `docs/drivers.md` names the commit that each was read from.

use super::shape::{Filesystem::*, HANDLE, Place, Place::*, Shape, Source, Step::*};

const SHARED: Source = Source::Claim("ReadWriteMany");
const READERS: Source = Source::Claim("ReadOnlyMany");

/// What a running pod is rightly told while its volume is unmounted and mounted again.
const REMOUNTED: &[&str] = &["dead-mount", "missing-mount"];
const RESTAGED: &[&str] = &["dead-mount", "missing-mount", "missing-stage"];

/// A disk that is mounted at the staging path, bound at the target, and grown in place.
const STAGED_DISK: Shape = Shape {
    source: Source::Claim("ReadWriteOnce"),
    stages: true,
    stage: &[Mount(Disk, Stage)],
    publish: &[Bind(Stage, Target)],
    boot: &[],
    upkeep: &[Grow],
    recovery: &[],
    outage: &[],
    unpublish: &[Unmount(Target), Remove(Target)],
    unstage: &[Unmount(Stage)],
};

const STAGED_SHARE: Shape = Shape { source: SHARED, stage: &[Mount(Share, Stage)], ..STAGED_DISK };

/// Each pod has a mount of its own.
const UNSTAGED_SHARE: Shape = Shape {
    stages: false,
    stage: &[],
    publish: &[Mount(Share, Target)],
    unstage: &[],
    ..STAGED_SHARE
};

/// A stale share is unmounted and mounted again when it is next staged or published.
const RESTAGING_SHARE: Shape = Shape {
    recovery: &[
        GoStale(Stage),
        Unmount(Stage),
        Mount(Share, Stage),
        Unmount(Target),
        Bind(Stage, Target),
    ],
    outage: RESTAGED,
    ..STAGED_SHARE
};

pub(super) const AWS_EBS: Shape = STAGED_DISK;

/// The driver unmounts the target, and leaves its directory to kubelet.
pub(super) const AWS_EFS: Shape = Shape { unpublish: &[Unmount(Target)], ..UNSTAGED_SHARE };

pub(super) const GCE_PD: Shape = STAGED_DISK;

pub(super) const GCE_PD_READ_ONLY: Shape = Shape {
    source: READERS,
    stage: &[MountReadOnly(Disk, Stage)],
    publish: &[BindReadOnly(Stage, Target)],
    ..STAGED_DISK
};

const GCSFUSE_SOCKET: Place =
    InPod("volumes/kubernetes.io~empty-dir/gke-gcsfuse-tmp/.volumes/pv-data/socket");

/// The daemon is a container of the pod, so it starts after the publish and ends before the
/// unpublish.
pub(super) const GCSFUSE_SIDECAR: Shape = Shape {
    publish: &[Mount(UnservedFuse, Target), Write(GCSFUSE_SOCKET)],
    boot: &[StartDaemon(Target), Remove(GCSFUSE_SOCKET)],
    unpublish: &[KillDaemon(Target), Unmount(Target), Remove(Target)],
    ..UNSTAGED_SHARE
};

pub(super) const GCSFUSE_SHARED: Shape = Shape { stage: &[Mount(Fuse, Stage)], ..STAGED_SHARE };

pub(super) const AZURE_DISK: Shape = STAGED_DISK;

/// A publish never replaces a target's mount, so a running pod has no recovery.
pub(super) const AZURE_FILE: Shape = STAGED_SHARE;

const PROXY_MOUNT: Place = BesideStage("proxy-mount");

/// A disk image on a share.
pub(super) const AZURE_FILE_VHD: Shape = Shape {
    stage: &[Mount(Tmpfs, PROXY_MOUNT), Mount(Image(BesideStage("proxy-mount/disk.vhd")), Stage)],
    unstage: &[Unmount(Stage), Remove(Stage), Unmount(PROXY_MOUNT), Remove(PROXY_MOUNT)],
    ..STAGED_DISK
};

pub(super) const AZURE_BLOB: Shape = Shape { stage: &[Mount(Fuse, Stage)], ..STAGED_SHARE };

/// The pod's token comes only with the publish, so staging does nothing.
pub(super) const AZURE_BLOB_WORKLOAD_IDENTITY: Shape =
    Shape { stages: true, publish: &[Mount(Fuse, Target)], ..UNSTAGED_SHARE };

const RBD_MOUNT: Place = InStage(HANDLE);
const RBD_NOTES: Place = InStage("image-meta.json");

pub(super) const CEPH_RBD: Shape = Shape {
    stage: &[Write(RBD_NOTES), Mount(Disk, RBD_MOUNT)],
    publish: &[Bind(RBD_MOUNT, Target)],
    unstage: &[Unmount(RBD_MOUNT), Remove(RBD_MOUNT), Remove(RBD_NOTES)],
    ..STAGED_DISK
};

pub(super) const CEPHFS_KERNEL: Shape = STAGED_SHARE;

/// The daemon dies with the driver's pod, and the next publish mounts both paths again.
pub(super) const CEPHFS_FUSE: Shape = Shape {
    stage: &[Mount(Fuse, Stage)],
    recovery: &[
        KillDaemon(Stage),
        Unmount(Stage),
        Mount(Fuse, Stage),
        Unmount(Target),
        Bind(Stage, Target),
    ],
    outage: RESTAGED,
    ..STAGED_SHARE
};

/// The snapshot's directory is bound over the share that holds it.
pub(super) const CEPHFS_SNAPSHOT: Shape = Shape {
    source: READERS,
    stage: &[Mount(Tmpfs, Stage), BindReadOnly(InStage(".snap/snapshot"), Stage)],
    publish: &[BindReadOnly(Stage, Target)],
    upkeep: &[],
    unstage: &[Unmount(Stage), Unmount(Stage)],
    ..STAGED_SHARE
};

pub(super) const LONGHORN_RWO: Shape = STAGED_DISK;

pub(super) const LONGHORN_RWX: Shape = RESTAGING_SHARE;

/// With a storage network, each further pod's publish stages the volume anew. Nothing is broken.
pub(super) const LONGHORN_RWX_STORAGE_NETWORK: Shape = Shape {
    recovery: &[Unmount(Stage), Mount(Share, Stage)],
    outage: &["missing-stage"],
    ..STAGED_SHARE
};

pub(super) const NFS: Shape = Shape {
    recovery: &[GoStale(Target), Unmount(Target), Mount(Share, Target)],
    outage: REMOUNTED,
    ..UNSTAGED_SHARE
};

pub(super) const NFS_READ_ONLY: Shape = Shape {
    source: Source::Attribute("ro"),
    publish: &[MountReadOnly(Share, Target)],
    ..UNSTAGED_SHARE
};

const KERBEROS_CACHE: Place = InRoot("kerberos/cache");

pub(super) const SMB: Shape = Shape {
    stage: &[Write(KERBEROS_CACHE), Mount(Share, Stage)],
    unstage: &[Unmount(Stage), Remove(Stage), Remove(KERBEROS_CACHE)],
    ..RESTAGING_SHARE
};

const S3_SOURCE: Place = InRoot("plugins/s3.csi.aws.com/mnt/mp-pod");

/// The source mount outlives the target, until its Mountpoint pod is told to end.
pub(super) const MOUNTPOINT_S3: Shape = Shape {
    publish: &[Mount(UnservedFuse, S3_SOURCE), StartDaemon(S3_SOURCE), Bind(S3_SOURCE, Target)],
    recovery: &[
        KillDaemon(S3_SOURCE),
        Unmount(Target),
        Unmount(S3_SOURCE),
        Mount(Fuse, S3_SOURCE),
        Bind(S3_SOURCE, Target),
    ],
    outage: REMOUNTED,
    unpublish: &[Unmount(Target), Unmount(S3_SOURCE), Remove(S3_SOURCE)],
    ..UNSTAGED_SHARE
};

pub(super) const MOUNTPOINT_S3_READ_ONLY: Shape = Shape {
    source: Source::Option("read-only"),
    publish: &[MountReadOnly(Fuse, S3_SOURCE), Bind(S3_SOURCE, Target)],
    recovery: &[],
    outage: &[],
    ..MOUNTPOINT_S3
};

const JUICEFS_SOURCE: Place = OnHost("var/lib/juicefs/volume/pv-data");

/// Each new mount pod's mount is bound over the dead one, so that it propagates into containers.
/// Two recoveries leave a pile of three.
pub(super) const JUICEFS: Shape = Shape {
    publish: &[Mount(Fuse, JUICEFS_SOURCE), Bind(JUICEFS_SOURCE, Target)],
    recovery: &[
        KillDaemon(JUICEFS_SOURCE),
        Detach(JUICEFS_SOURCE),
        Mount(Fuse, JUICEFS_SOURCE),
        Bind(JUICEFS_SOURCE, Target),
        KillDaemon(JUICEFS_SOURCE),
        Detach(JUICEFS_SOURCE),
        Mount(Fuse, JUICEFS_SOURCE),
        Bind(JUICEFS_SOURCE, Target),
    ],
    outage: &["dead-mount"],
    unpublish: &[
        Detach(Target),
        Detach(Target),
        Detach(Target),
        Remove(Target),
        Detach(JUICEFS_SOURCE),
    ],
    ..UNSTAGED_SHARE
};

const TRIDENT_TRACKING: Place = OnHost("var/lib/trident/tracking/vol-data.json");
const TRIDENT_RESIZE: Place = InStage("tmp_mnt");

pub(super) const TRIDENT_NAS: Shape = Shape {
    stages: true,
    stage: &[Write(TRIDENT_TRACKING)],
    unstage: &[Remove(TRIDENT_TRACKING)],
    ..UNSTAGED_SHARE
};

/// The device is mounted at the target, and below the staging path only while it grows.
pub(super) const TRIDENT_SAN: Shape = Shape {
    source: STAGED_DISK.source,
    publish: &[Mount(Disk, Target)],
    upkeep: &[Grow, Mount(Disk, TRIDENT_RESIZE), Unmount(TRIDENT_RESIZE), Remove(TRIDENT_RESIZE)],
    ..TRIDENT_NAS
};

const SECRET: Place = InTarget("secret");

/// The tmpfs is writable although the volume is read-only, and a rotation writes to it.
pub(super) const SECRETS_STORE: Shape = Shape {
    source: Source::Inline,
    stages: true,
    publish: &[Mount(Tmpfs, Target), Write(SECRET)],
    upkeep: &[Write(SECRET)],
    unpublish: &[Remove(SECRET), Unmount(Target), Remove(Target)],
    ..UNSTAGED_SHARE
};
