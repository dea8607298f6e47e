//! Why a step fails, and what that says of its effect.

use mountwarden_core::{Effect, Failure, PodUid, VolumeDir};
use mountwarden_disk::CgroupError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StepError {
    #[error(transparent)]
    Disk(#[from] mountwarden_disk::Error),
    #[error(transparent)]
    Cgroup(#[from] CgroupError),
    #[error(transparent)]
    Mounter(#[from] mountwarden_mounter::Error),
    #[error("{0}")]
    ApiRead(mountwarden_kube::Error),
    #[error("{0}")]
    ApiWrite(mountwarden_kube::Error),
    #[error("{0}: the driver is not registered")]
    NoDriver(&'static str),
    #[error("{0}: {1}")]
    Credentials(&'static str, mountwarden_kube::Error),
    #[error("{}", .0.message)]
    Driver(Failure),
    #[error("{0}")]
    Unverified(String),
    #[error("the state directory does not answer, so earlier opt-outs are not known")]
    HistoryUnread,
    #[error("there is no Node {0:?}; check --node-name")]
    NoNode(String),
    #[error("records on disk name another node than {0:?}; check --node-name")]
    OtherNode(String),
    #[error(
        "Node {0:?} has another boot id than this machine; check --node-name, and that kubelet has \
         run since the last boot"
    )]
    OtherBoot(String),
    #[error("kubelet has not finished with pod {0}: it still keeps that pod's cgroup")]
    KubeletBusy(PodUid),
    /// A last check or the API server has refused the eviction, so the pod is known to stay.
    #[error(transparent)]
    NotEvicted(Box<Self>),
    #[error("{0} is not a step for {1}")]
    Misplaced(&'static str, VolumeDir),
    #[error("can't start a thread: {0}")]
    NoThread(std::io::Error),
    #[error("the agent is stopping")]
    Cancelled,
}

impl From<StepError> for Failure {
    fn from(error: StepError) -> Self {
        use StepError::*;
        let effect = match error {
            Driver(failure) => return failure,
            Cgroup(CgroupError::CannotLook { .. }) | ApiRead(_) | NoDriver(_) | Credentials(..) => {
                Effect::None
            }
            NotEvicted(_) | NoThread(_) | HistoryUnread => Effect::None,
            Unverified(_) | NoNode(_) | OtherNode(_) | OtherBoot(_) | Cancelled => Effect::None,
            Disk(_) | Cgroup(_) | Mounter(_) | ApiWrite(_) | KubeletBusy(_) | Misplaced(..) => {
                Effect::Ended
            }
        };
        Self::new(effect, error.to_string())
    }
}
