//! The reasons for which a directory can't move on. Each ends with an input, never with time alone.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{DriverName, ObjectRef, PodUid, Stage};

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error, Serialize, Deserialize)]
pub(crate) enum Wait {
    #[error("driver {0} is not registered")]
    Driver(DriverName),
    #[error("the volume is not staged yet")]
    Stage(Stage),
    #[error("the volume is staged with another pod's SELinux label")]
    Label,
    #[error("the volume is ReadWriteOncePod, and pod {0} has it")]
    Exclusive(PodUid),
    #[error("it is a bind of the bare staging directory, and a container is running")]
    WrongDevice,
    #[error("pod {0} has a bind of the bare staging directory, which staging would cover")]
    BareBind(PodUid),
    #[error("the list of pods is not complete: {0}")]
    PodList(String),
    #[error("its pod has a volume that is not resolved, which may be this one")]
    Unresolved,
    #[error("claim {0} can't be read, and may stand for this volume")]
    Claim(ObjectRef),
    #[error("a pod's inline volume is not resolved yet, and may be this one")]
    UnreadVolume,
    #[error("its pod still needs it")]
    Needed,
    #[error(
        "its record is for node {0:?}, whose pods are not being watched: correct --node-name, \
         or pass --adopt if this node has been renamed"
    )]
    OtherNode(String),
    #[error("it is still published")]
    Published,
    #[error("it is also mounted at {0:?}, and must not be detached before that is unmounted")]
    MountedElsewhere(#[serde(with = "crate::path_bytes")] PathBuf),
    #[error("the volume is in use here as both a filesystem and a raw device")]
    OtherMode,
    #[error("it is mounted, and nothing tells which volume it is")]
    Anonymous,
    #[error("something else is mounted on top of it, inside it, or on a directory above it")]
    Obstructed,
    #[error("its global mount is dead, and is staged anew once no pod has it")]
    DeadStage,
    #[error("another step for the same volume is under way")]
    Busy,
    #[error("the agent only observes")]
    Observing,
}
