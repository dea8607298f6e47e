//! What the start gate tells the rest of the agent.

use std::path::PathBuf;

use mountwarden_core::PodUid;

/// What the gate does about a container whose volume is missing, wrong or dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateMode {
    /// It only reports.
    Warn,
    /// It fails the container's creation.
    Refuse,
}

/// How the gate has answered a request to create a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StartResult {
    /// Its volumes were sound.
    Allowed,
    /// Its pod has opted out, or is the agent's own.
    Exempt,
    /// One of its volumes could not be judged, so it was allowed.
    Doubted,
    /// It was allowed on a faulty volume, since the gate only warns.
    Warned,
    /// It was refused.
    Refused,
}

impl StartResult {
    /// All of them.
    pub const ALL: [Self; 5] =
        [Self::Allowed, Self::Exempt, Self::Doubted, Self::Warned, Self::Refused];

    /// Its name in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Exempt => "exempt",
            Self::Doubted => "doubted",
            Self::Warned => "warned",
            Self::Refused => "refused",
        }
    }
}

/// The gate's answer for one bind that was not sound.
#[derive(Clone, Debug)]
pub struct StartDecision {
    /// The container's pod.
    pub pod: PodUid,
    /// The bind's source, as the mount table has it.
    pub source: PathBuf,
    /// What became of the container.
    pub result: StartResult,
    /// A sentence that names the container, the volume and the cause.
    pub message: String,
}

/// How the gate stands.
#[derive(Clone, Debug)]
pub struct GateStatus {
    /// What it does about a fault.
    pub mode: GateMode,
    /// The runtime that asks it, by name and version, or why none does.
    pub runtime: Result<String, String>,
    /// How many requests have had each result, in the order of [`StartResult::ALL`].
    pub counts: [u64; StartResult::ALL.len()],
    /// Why the agent suspects its own view of the node, if it does.
    pub suspicion: Option<String>,
}
