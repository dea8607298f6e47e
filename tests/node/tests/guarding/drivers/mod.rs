//! The mounts and files of real CSI drivers, rebuilt from a table. None of those drivers runs here:
//! the dev driver is registered in their place, and keeps a journal of the calls that reach it.

mod builder;
mod shape;
mod table;

use std::thread;

use mountwarden_test_node::Value;

use self::{
    builder::{Builder, Grace},
    shape::{Place, Shape, Step},
};

/// What is wrong with how an agent in this mode treats the shape's whole life.
fn complaints(shape: &'static Shape, mode: &'static str) -> Vec<String> {
    let Some(mut builder) = Builder::new(shape, mode) else { return Vec::new() };
    builder.start();
    builder.review("the start");

    builder.guard(Grace::Short);
    builder.take(shape.upkeep);
    builder.rest("the upkeep");
    if !shape.recovery.is_empty() {
        builder.guard(Grace::Long);
        builder.recover();
        builder.guard(Grace::Short);
        builder.rest("a restart since the recovery");
    }

    let calls = |builder: &Builder| {
        let calls = builder.node.driver.calls();
        Vec::from_iter(calls.iter().map(|call| format!("the driver got {:?}", call.method)))
    };
    // After a call, the mounts are the dev driver's, and the row's teardown does not fit them.
    if calls(&builder).is_empty() {
        builder.guard(Grace::Long);
        builder.tear_down();
    }
    calls(&builder).iter().chain(&builder.seen).map(|it| format!("{mode}: {it}")).collect()
}

fn is_left_alone(shape: &'static Shape) {
    // A mount namespace belongs to a thread, so each mode has a node of its own.
    let lives = ["observe", "repair"].map(|mode| thread::spawn(move || complaints(shape, mode)));
    let complaints = lives.map(|life| life.join()).map(Result::unwrap).concat();
    assert!(complaints.is_empty(), "{complaints:#?}");
}

/// An observer beside the shape's running pod.
fn running(shape: &'static Shape) -> Option<Builder> {
    let mut builder = Builder::new(shape, "observe")?;
    builder.start();
    Some(builder)
}

/// The kinds of the findings at a place.
fn kinds_at(builder: &Builder, place: Place) -> Vec<Value> {
    let (findings, path) = (builder.findings(), builder.path(place));
    let there = findings.iter().filter(|finding| finding["path"].as_str() == path.to_str());
    there.map(|finding| finding["kind"].clone()).collect()
}

fn lose_stage(builder: &mut Builder, shape: &Shape) {
    builder.take(&Vec::from_iter(shape.stage_mounts().into_iter().rev().map(Step::Unmount)));
}

fn misses_its_target(shape: &'static Shape) {
    let Some(mut builder) = running(shape) else { return };
    assert_eq!(builder.create_container(), Ok(()));
    builder.take(&[Step::Unmount(Place::Target)]);
    builder.outlast_probes();
    assert_eq!(kinds_at(&builder, Place::Target), ["missing-mount"]);
    assert!(builder.create_container().unwrap_err().contains("is not mounted"));
}

fn misses_its_stage(shape: &'static Shape) {
    let Some(mut builder) = running(shape) else { return };
    builder.guard(Grace::Short);
    lose_stage(&mut builder, shape);
    builder.rest("the loss");
    assert_eq!(kinds_at(&builder, Place::Stage), ["missing-stage"]);
    let kinds = Vec::from_iter(builder.findings().iter().map(|finding| finding["kind"].clone()));
    assert_eq!(kinds, ["missing-stage"]);
}

fn shows_the_wrong_device(shape: &'static Shape) {
    let Some(mut builder) = running(shape) else { return };
    lose_stage(&mut builder, shape);
    // A driver that mounts below the staging path binds that directory.
    let mut bare = [vec![Place::Stage], shape.stage_mounts()].concat();
    bare.dedup();
    for from in bare {
        builder.take(&[Step::Unmount(Place::Target), Step::Bind(from, Place::Target)]);
        builder.outlast_probes();
        assert_eq!(kinds_at(&builder, Place::Target), ["wrong-device"], "a bind of {from:?}");
    }
}

/// Makes a module of tests for each shape. `staged` marks one whose staging mounts something.
macro_rules! shapes {
    ($($name:ident: $shape:ident $($staged:ident)?,)*) => {$(
        mod $name {
            use super::table::$shape as SHAPE;

            const STAGED: bool = !stringify!($($staged)?).is_empty();

            #[test]
            fn its_whole_life_raises_no_finding_and_no_call() {
                assert_eq!(STAGED, !SHAPE.stage_mounts().is_empty(), "`staged` fits the row");
                super::is_left_alone(&SHAPE);
            }

            #[test]
            fn a_container_starts_until_the_target_is_a_missing_mount() {
                super::misses_its_target(&SHAPE);
            }

            $(shapes!(@$staged);)?
        }
    )*};
    (@staged) => {
        #[test]
        fn a_lost_stage_is_a_missing_stage_and_no_stuck_volume() {
            super::misses_its_stage(&SHAPE);
        }

        #[test]
        fn a_bind_of_the_bare_stage_is_a_wrong_device() {
            super::shows_the_wrong_device(&SHAPE);
        }
    };
}

shapes! {
    aws_ebs: AWS_EBS staged,
    aws_efs: AWS_EFS,
    azure_blob: AZURE_BLOB staged,
    azure_blob_workload_identity: AZURE_BLOB_WORKLOAD_IDENTITY,
    azure_disk: AZURE_DISK staged,
    azure_file: AZURE_FILE staged,
    azure_file_vhd: AZURE_FILE_VHD staged,
    ceph_rbd: CEPH_RBD staged,
    cephfs_fuse: CEPHFS_FUSE staged,
    cephfs_kernel: CEPHFS_KERNEL staged,
    cephfs_snapshot: CEPHFS_SNAPSHOT staged,
    gce_pd: GCE_PD staged,
    gce_pd_read_only: GCE_PD_READ_ONLY staged,
    gcsfuse_shared: GCSFUSE_SHARED staged,
    gcsfuse_sidecar: GCSFUSE_SIDECAR,
    juicefs: JUICEFS,
    longhorn_rwo: LONGHORN_RWO staged,
    longhorn_rwx: LONGHORN_RWX staged,
    longhorn_rwx_storage_network: LONGHORN_RWX_STORAGE_NETWORK staged,
    mountpoint_s3: MOUNTPOINT_S3,
    mountpoint_s3_read_only: MOUNTPOINT_S3_READ_ONLY,
    nfs: NFS,
    nfs_read_only: NFS_READ_ONLY,
    secrets_store: SECRETS_STORE,
    smb: SMB staged,
    trident_nas: TRIDENT_NAS,
    trident_san: TRIDENT_SAN,
}
