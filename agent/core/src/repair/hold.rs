//! Why a repair is not running.

use std::path::PathBuf;

use super::{Remedy, Workload};
use crate::plan::Wait;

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
    #[error(
        "the pod is a Job's, so its eviction would count against backoffLimit; the annotation \
         mountwarden/safe-to-evict allows it"
    )]
    Job,
    #[error(
        "the ephemeral volume {0:?} would be erased with the pod; the annotation \
         mountwarden/safe-to-evict allows it"
    )]
    Ephemeral(String),
    #[error("the pod's volume {0:?} is not resolved, so a new pod may not start")]
    Unresolved(String),
    #[error(
        "pod {0} shares the broken global mount, so a new pod would get that too: stop all pods \
         that use the volume on this node, and then start them again"
    )]
    SharedStage(String),
    #[error("two pods of {0} have been evicted already, and the fault has come back")]
    EvictedTwice(Workload),
    #[error("files lie in the volume's place, and would be covered or erased: move them first")]
    StrayData,
    #[error("mounts are piled on a path of the pod's, and a driver may erase what it finds there")]
    Stacked,
    #[error("kubelet can't unmount the pod's volume until its vol_data.json is restored")]
    BadRecord,
    #[error("the unmount would propagate to {0:?}, and take the mount from there too")]
    Propagates(PathBuf),
    #[error("a process holds the mount, and the grace starts when it lets go")]
    Held,
    #[error("the mounts there have just changed")]
    Changing,
    #[error("the volume is still staged, and this record is kubelet's only way to that mount")]
    LastRecord,
    #[error("the volume is still mounted at {0:?}, and this last bind is kubelet's only way to it")]
    LastBind(PathBuf),
    #[error("the Node's volumesInUse lists the volume, so kubelet has not finished with it")]
    InUse,
    #[error("nothing tells which SELinux label kubelet mounted it with, and a wrong one does harm")]
    UnknownLabel,
    #[error("kubelet mounted it with another SELinux label than the agent would")]
    OtherLabel,
    #[error("a hung mount may still answer, and may hold writes that taking it away would lose")]
    Hung,
    #[error(
        "it is a block filesystem, which stays dead for as long as any container holds it, so only \
         a new pod helps"
    )]
    BlockFilesystem,
    #[error(
        "container {0} has it with Bidirectional propagation, so a change there would reach the host"
    )]
    Bidirectional(String),
    #[error("the pod's runtime is a sandbox, whose mounts are out of the host's reach")]
    Sandboxed,
    #[error("its claim or its record can't be read, so it could not be mounted again")]
    UnknownVolume,
    #[error("the host's mount is a bind of the bare staging directory, and no volume")]
    BareBind,
    #[error("the agent can't mount a volume of this plugin")]
    OtherPlugin,
    #[error("a mount hides the files, and a directory can't be moved from beneath one")]
    Covered,
    #[error("it has not lasted for --heal-after yet")]
    HealAfter,
    #[error("{0}")]
    Blind(String),
    #[error("{0}")]
    Blocked(#[from] Wait),
    #[error("kubelet has its turn first: nothing has stood in the way for --grace yet")]
    Grace,
    #[error("its driver has only just come back, and kubelet may still be in backoff")]
    DriverJustBack,
    #[error("the last attempt failed, and is repeated later: {0}")]
    Failed(String),
    #[error("it has just been done, and the fault has not been seen to go yet")]
    Applied,
    #[error("another repair is under way there")]
    Busy,
    #[error(
        "the breaker has tripped: {0} pods and stages are to be unmounted or evicted, or just \
         were, which is over --repair-burst; check them, and use `mountwarden repair`"
    )]
    Breaker(usize),
    #[error("it waits its turn")]
    Turn,
}
