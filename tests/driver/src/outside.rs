//! What a test needs to work with any other driver: its volumes, and a share in its mounts.

use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use mountwarden_proto::csi::{
    CapacityRange, CreateVolumeRequest, DeleteVolumeRequest, VolumeCapability,
    controller_client::ControllerClient,
    volume_capability::{AccessMode, AccessType, access_mode::Mode},
};
use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;

/// A driver's Controller service, used as the external provisioner would use it.
#[derive(Debug)]
pub struct Provisioner {
    client: ControllerClient<Channel>,
    runtime: Runtime,
}

impl Provisioner {
    /// Connects to a driver's socket.
    #[track_caller]
    pub fn connect(socket: &Path) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime");
        let connecting = ControllerClient::connect(format!("unix://{}", socket.display()));
        Self { client: runtime.block_on(connecting).expect("the driver listens"), runtime }
    }

    /// Creates a volume for one node. Returns its handle and its attributes.
    #[track_caller]
    pub fn create(
        &mut self,
        name: &str,
        block: bool,
        bytes: i64,
        parameters: BTreeMap<String, String>,
    ) -> (String, BTreeMap<String, String>) {
        let access_type = match block {
            true => AccessType::Block(Default::default()),
            false => AccessType::Mount(Default::default()),
        };
        let access_mode = Some(AccessMode { mode: Mode::SingleNodeWriter.into() });
        let request = CreateVolumeRequest {
            name: name.into(),
            capacity_range: Some(CapacityRange { required_bytes: bytes, limit_bytes: 0 }),
            volume_capabilities: vec![VolumeCapability {
                access_type: Some(access_type),
                access_mode,
            }],
            parameters,
            ..Default::default()
        };
        let reply = self.runtime.block_on(self.client.create_volume(request));
        let volume = reply.expect("CreateVolume succeeds").into_inner().volume.expect("a volume");
        (volume.volume_id, volume.volume_context)
    }

    /// Deletes a volume. A driver refuses while it takes the volume to be in use.
    #[track_caller]
    pub fn delete(&mut self, handle: &str) {
        let request = DeleteVolumeRequest { volume_id: handle.into(), ..Default::default() };
        self.runtime.block_on(self.client.delete_volume(request)).expect("DeleteVolume succeeds");
    }
}

/// A directory that keeps its propagation while a test moves to a private mount namespace, so that
/// the mounts of a driver that stays behind still reach the test.
#[derive(Debug)]
pub struct SharedDir(PathBuf, OwnedFd);

impl SharedDir {
    /// Call this before isolating. `dir` must lie on a shared mount.
    #[track_caller]
    pub fn take(dir: &Path) -> Self {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        Self(dir.into(), open_tree(CWD, dir, flags).expect("the directory can be bound"))
    }

    /// Call this after isolating. It mounts the directory on its own path.
    #[track_caller]
    pub fn restore(self) {
        move_mount(&self.1, "", CWD, &self.0, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .expect("the directory can be mounted");
    }
}
