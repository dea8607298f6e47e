//! Why a repair is not running.

use crate::{Remedy, plan::Wait};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Hold {
    #[error("it takes --allow {}", .0.name())]
    NotAllowed(Remedy),
    #[error("{0} leaves it out")]
    OutOfScope(&'static str),
    #[error("the pod opts out with the annotation mountwarden/repair")]
    OptedOut,
    #[error("it may be a static pod's, which is kubelet's alone")]
    StaticPod,
    #[error("no controller would replace the pod")]
    Irreplaceable,
    #[error("files lie in the volume's place, and would be covered or erased: move them first")]
    StrayData,
    #[error("mounts are piled on a path of the pod's, and a driver may erase what it finds there")]
    Stacked,
    #[error("the volume is still staged, and this record is kubelet's only way to that mount")]
    LastRecord,
    #[error("{0}")]
    Blind(String),
    #[error("{0}")]
    Blocked(#[from] Wait),
    #[error("the fault has not lasted --grace yet")]
    Grace,
    #[error("the last attempt failed, and is repeated later: {0}")]
    Failed(String),
    #[error("it has just been done, and is repeated later if the fault stays")]
    JustDone,
    #[error("another repair is under way there")]
    Busy,
    #[error(
        "the breaker has tripped: {0} pods and stages are due to be unmounted or evicted, or just \
         were, which is over --repair-burst; check them, and use `mountwarden repair`"
    )]
    Breaker(usize),
    #[error("it waits its turn")]
    Turn,
}
