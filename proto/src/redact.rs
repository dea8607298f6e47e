//! `Debug` for the messages that can hold a secret. It leaves out secrets, contexts and mount
//! flags.

use std::fmt;

use crate::csi;

macro_rules! debug_only {
    ($($message:ty { $($field:ident),* })*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    )*};
}

debug_only! {
    csi::ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, readonly }
    csi::ControllerPublishVolumeResponse {}
    csi::ControllerUnpublishVolumeRequest { volume_id, node_id }
    csi::CreateVolumeRequest { name, capacity_range, volume_capabilities }
    csi::DeleteVolumeRequest { volume_id }
    csi::Volume { volume_id, capacity_bytes }
    csi::NodeStageVolumeRequest { volume_id, staging_target_path, volume_capability }
    csi::NodePublishVolumeRequest {
        volume_id, staging_target_path, target_path, volume_capability, readonly
    }
    csi::NodeExpandVolumeRequest {
        volume_id, volume_path, capacity_range, staging_target_path, volume_capability
    }
    csi::volume_capability::MountVolume { fs_type, volume_mount_group }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use crate::csi::{
        volume_capability::{AccessType, MountVolume},
        *,
    };

    #[test]
    fn debug_shows_no_secret_context_or_flag() {
        let map = || BTreeMap::from([("key".to_owned(), "hunter2".to_owned())]);
        let mount = MountVolume { mount_flags: vec!["pass=hunter2".into()], ..Default::default() };
        let capability =
            VolumeCapability { access_type: Some(AccessType::Mount(mount)), access_mode: None };
        let requests = (
            NodeStageVolumeRequest {
                volume_id: "vol-1".into(),
                secrets: map(),
                volume_context: map(),
                publish_context: map(),
                volume_capability: Some(capability),
                ..Default::default()
            },
            NodePublishVolumeRequest {
                secrets: map(),
                volume_context: map(),
                publish_context: map(),
                ..Default::default()
            },
            NodeExpandVolumeRequest { secrets: map(), ..Default::default() },
        );
        let shown = format!("{requests:?}");
        assert!(shown.contains("vol-1") && !shown.contains("hunter2"), "{shown}");
    }
}
