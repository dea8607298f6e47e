//! How the log names a volume's directory.

use std::fmt::{self, Display};

use mountwarden_core::{Reconciler, Stage, VolumeDir, VolumeId};
use mountwarden_trace::Escaped;

/// A directory, by the names that people know it by.
#[derive(Clone)]
pub struct Label(String);

impl Label {
    /// Uses the names that the reconciler knows now.
    pub fn of(volume_dir: &VolumeDir, names: &Reconciler) -> Self {
        let pod = |uid| names.pod(uid).map_or(format!("{uid}"), |pod| pod.name.to_string());
        Self(match (volume_dir, names.volume_at(volume_dir)) {
            (VolumeDir::Target(target), _) => {
                format!("pod {}, volume {}", pod(&target.pod), target.dir)
            }
            (VolumeDir::Pod(uid), _) => format!("pod {}", pod(uid)),
            (VolumeDir::Stage(_), Some(VolumeId { handle, .. })) => format!("stage of {handle}"),
            (
                VolumeDir::Stage(Stage::Hashed(_, dir) | Stage::Legacy(dir) | Stage::Block(dir)),
                None,
            ) => {
                format!("stage {dir}")
            }
        })
    }
}

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&self.0).fmt(f)
    }
}
