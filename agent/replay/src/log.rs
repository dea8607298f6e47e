//! The content of a replay log. It is MessagePack, since the core has map keys that JSON lacks.
//!
//! A rerun needs the reconciler's exact state, so the log is in the core's own types. The names of
//! their fields and variants are therefore a stored format, which `tests/stored-names.txt` lists.

use mountwarden_core::{Action, FindingKind, Input, Location, Reconciler, Time};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The reconciler at one moment, and its inputs and decisions since. Secrets are stored as digests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplayLog {
    /// An encoded [`Reconciler`].
    pub checkpoint: Vec<u8>,
    /// Each [`Entry`], encoded, one after another.
    pub entries: Vec<u8>,
}

/// One exchange with the reconciler, and its time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry(pub Time, pub Event);

/// What passed between the main loop and the reconciler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The reconciler was given this input.
    Input(Box<Input>),
    /// The reconciler was polled, and returned these actions.
    Poll(Vec<Action>),
    /// The reconciler had these findings, each with its start. An observer decides little else.
    Findings(Vec<(FindingKind, Location, Time)>),
}

pub(crate) fn findings(reconciler: &Reconciler, now: Time) -> Vec<(FindingKind, Location, Time)> {
    let findings = reconciler.findings(now).into_iter();
    findings.map(|finding| (finding.kind, finding.location, finding.since)).collect()
}

/// Why a replay log can't be kept or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The core holds something that has no encoding.
    #[error("the tape could not be written: {0}")]
    Encode(String),
    /// The bytes are not of this build's types.
    #[error("the tape does not fit this build's reconciler: {0}")]
    Decode(String),
}

/// Appends a value to `out`. Fields are stored by name, so their order in the core does not matter.
pub(crate) fn encode(value: &impl Serialize, out: &mut Vec<u8>) -> Result<(), ReplayError> {
    rmp_serde::encode::write_named(out, value)
        .map_err(|error| ReplayError::Encode(error.to_string()))
}

/// Takes one value off the front of `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, ReplayError> {
    /// Far more than the core's types nest, and far less than a stack holds.
    const DEPTH: usize = 64;
    let mut decoder = rmp_serde::Deserializer::new(bytes);
    decoder.set_max_depth(DEPTH);
    T::deserialize(&mut decoder).map_err(|error| ReplayError::Decode(error.to_string()))
}
