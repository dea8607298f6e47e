//! What the gate's thread sends to the main loop.

use std::sync::mpsc::SyncSender;

use mountwarden_audit::{BindState, RuntimeContainer};
use mountwarden_node::StartDecision;

/// One message for the main loop.
pub enum Message {
    /// The runtime waits for this answer.
    Question(Question),
    /// These containers exist, or are about to.
    Containers(Vec<RuntimeContainer>),
    /// The gate has answered about a bind that was not sound.
    Decided(StartDecision),
}

/// Asks whether a container's binds are sound.
pub struct Question {
    pub(crate) container: RuntimeContainer,
    /// Whether the kernel has a mount at each bind's source.
    pub(crate) mounted: Vec<bool>,
    pub(crate) reply: SyncSender<Answer>,
}

pub(crate) enum Answer {
    /// The pod has opted out since its sandbox was made.
    Exempt,
    /// One for each bind.
    Judged(Vec<Judged>),
}

pub(crate) struct Judged {
    pub(crate) state: BindState,
    /// The volume's name in the pod's spec, if that is known.
    pub(crate) name: Option<String>,
    /// The repair that will bring the volume back, if there is one.
    pub(crate) repair: Option<&'static str>,
}
