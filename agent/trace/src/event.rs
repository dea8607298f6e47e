//! One event of the trace. `docs/trace.schema.json` describes the same fields.

use std::{ffi::OsStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Kind, Timestamp};

/// The format's version. A new optional field leaves it alone; a new kind or meaning raises it.
pub const VERSION: u32 = 1;

/// One thing that happened. Which of the optional fields it has depends on its [`Kind`].
///
/// The texts come from other programs, with secrets masked. `Display` and [`Self::write_json`] make
/// them safe for a terminal. Any other output must do its own escaping.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    /// The format's [`VERSION`].
    #[serde(default = "first_version")]
    pub version: u32,
    /// The event's number in the node's trace. It rises by one, also across restarts.
    pub seq: u64,
    /// When the event happened, or when its call returned.
    pub time: Timestamp,
    /// The kind of event.
    pub kind: Kind,
    /// The subject's state, for the kinds that have states.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// The system call, CSI call, step or repair, by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    /// The absolute path concerned, as the watched namespace has it where it shows there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// The bytes of `target`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_hex: Option<String>,
    /// What was mounted, bound or moved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The bytes of `source`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_hex: Option<String>,
    /// The filesystem's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fstype: Option<String>,
    /// The options that the call was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<String>,
    /// The calls of the new mount API that led to this one, in their order. The event has their
    /// source, type, options and flags, and their durations are part of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prepared_by: Vec<String>,
    /// The descriptor that a call of that API works on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub descriptor: Option<i32>,
    /// The descriptor that it gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opened: Option<i32>,
    /// The call's flags, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
    /// A mount call's result: 0, or the positive error number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
    /// A CSI call's gRPC status code. A call that never reached its driver has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<i32>,
    /// A CSI call's request, in protobuf's JSON. Only an agent with manifests keeps it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<serde_json::Value>>,
    /// The reply to it, if the call succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply: Option<Box<serde_json::Value>>,
    /// The name of a failure's `errno` or `code`, such as `EBUSY` or `DeadlineExceeded`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// How long the call took, or has taken so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_micros: Option<u64>,
    /// Who made the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    /// The pod affected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    /// The claim affected, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// The volume affected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
    /// The mounts of the watched namespace that the call really changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Change>,
    /// The finding that is raised, cleared or repaired.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finding: Option<Finding>,
    /// How many events a gap stands for, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
    /// What happened, or why, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// The state of an event's subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// A pod or driver is new.
    Added,
    /// A pod, or the list of pods, has changed.
    Changed,
    /// A pod or driver has gone.
    Removed,
    /// A step, a repair or the agent has begun.
    Started,
    /// Work at a volume is waiting.
    Waiting,
    /// A call or repair has succeeded.
    Done,
    /// A call, step or repair has failed.
    Failed,
    /// A finding is new.
    Raised,
    /// A finding is over.
    Cleared,
    /// The agent has stopped.
    Stopped,
}

/// The process that made a mount call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    /// The process, not the thread. One outside the agent's PID namespace has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// The thread, numbered as `pid` is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tid: Option<u32>,
    /// The command's name, which the process chooses itself.
    pub comm: String,
    /// The bytes of `comm`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comm_hex: Option<String>,
    /// The process's real user id on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    /// That user's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The parent's pid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_pid: Option<u32>,
    /// The parent's command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_comm: Option<String>,
    /// The end of the cgroup's path, which on the host names its service or login session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<String>,
    /// The runtime's id for its container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// That container's name in its pod's spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_name: Option<String>,
    /// The pod that it runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    /// The inode number of its mount namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_namespace: Option<u64>,
    /// Whether that is neither the watched namespace nor the host's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub other_namespace: bool,
}

/// A pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    /// The pod's UID.
    pub uid: String,
    /// The pod's namespace, if the agent has seen the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The pod's name, if the agent has seen the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// A volume, by all the names that are known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// The directory's name: the PersistentVolume's, or an inline volume's name in the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The volume's name in the pod's spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec_name: Option<String>,
    /// The volume's CSI driver, or else its plugin, such as `kubernetes.io/nfs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The CSI driver's name for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handle: Option<String>,
}

/// What a call did to one mount.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    /// What happened to the mount.
    pub effect: Effect,
    /// The mount's id in mountinfo.
    pub id: u64,
    /// The mount point.
    pub target: String,
    /// The bytes of `target`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_hex: Option<String>,
    /// The mount point before a move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The bytes of `from`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_hex: Option<String>,
    /// The path within its filesystem that the mount shows, unless that is the whole of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
    /// The mount's own options, then those of its filesystem.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<String>,
    /// The pod whose directory it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    /// The mount's claim, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// The mount's volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
}

/// What happened to a mount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    /// The mount was added.
    Added,
    /// The mount was removed.
    Removed,
    /// The mount has another mount point.
    Moved,
    /// The mount has other options or propagation.
    #[default]
    Changed,
}

/// Names a finding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The finding's id, as `status` shows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The finding's kind, such as `missing-mount`.
    pub kind: String,
    /// `notice`, `warning` or `critical`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub severity: Option<String>,
}

impl Event {
    /// An event of this moment. The recorder gives it its `seq`.
    pub fn new(kind: Kind) -> Self {
        Self { version: VERSION, time: Timestamp::now(), kind, ..Self::default() }
    }

    /// An event that stands for missing events.
    pub fn gap(lost: Option<u64>, why: impl Into<String>) -> Self {
        Self { lost, message: Some(why.into()), ..Self::new(Kind::Gap) }
    }

    /// Whether the event is of a call, step or repair that failed.
    pub fn failed(&self) -> bool {
        self.errno.is_some_and(|errno| errno != 0) || self.state == Some(State::Failed)
    }

    /// How long its call took.
    pub fn duration(&self) -> Option<Duration> {
        self.duration_micros.map(Duration::from_micros)
    }
}

/// A name as text, and its bytes in hex if the text loses any.
pub fn name(name: impl AsRef<OsStr>) -> (String, Option<String>) {
    let name = name.as_ref();
    let bytes = name.to_str().is_none().then(|| hex::encode(name.as_encoded_bytes()));
    (name.to_string_lossy().into(), bytes)
}

fn first_version() -> u32 {
    1
}
