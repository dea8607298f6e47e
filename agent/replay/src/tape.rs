//! What a tape holds. It is in MessagePack, since the core's maps have keys that JSON's can't.

use mountwarden_core::{Action, FindingKind, Input, Place, Reconciler, Time};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The reconciler at one moment, and all that it heard and decided since. It holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tape {
    /// An encoded [`Reconciler`].
    pub checkpoint: Vec<u8>,
    /// Each [`Entry`], encoded, one after another.
    pub entries: Vec<u8>,
}

/// One thing that the reconciler heard or answered, and when.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry(pub Time, pub Event);

/// One exchange with the reconciler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// It was told this.
    Input(Box<Input>),
    /// It was polled, and asked for these.
    Poll(Vec<Action>),
    /// It had these findings, each since that time. An observer decides on little else.
    Findings(Vec<(FindingKind, Place, Time)>),
}

pub(crate) fn findings(reconciler: &Reconciler, now: Time) -> Vec<(FindingKind, Place, Time)> {
    let findings = reconciler.findings(now).into_iter();
    findings.map(|finding| (finding.kind, finding.place, finding.since)).collect()
}

/// Why a tape can't be kept or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TapeError {
    /// The core holds something that has no encoding.
    #[error("the tape could not be written: {0}")]
    Encode(String),
    /// The bytes are not of this build's types.
    #[error("the tape does not fit this build's reconciler: {0}")]
    Decode(String),
}

/// Fields go by name, so a tape outlives their reordering, and the digester can find them.
pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, TapeError> {
    rmp_serde::to_vec_named(value).map_err(|error| TapeError::Encode(error.to_string()))
}

/// Takes one value off the front of `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, TapeError> {
    /// Far more than the core's types nest, and far less than a stack holds.
    const DEPTH: usize = 64;
    let mut decoder = rmp_serde::Deserializer::new(bytes);
    decoder.set_max_depth(DEPTH);
    T::deserialize(&mut decoder).map_err(|error| TapeError::Decode(error.to_string()))
}
