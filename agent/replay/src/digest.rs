//! Keeps secrets off the tape without changing a decision.
//!
//! The core passes options and attributes on to drivers, and asks only whether they have changed.
//! So each is replaced by a keyed digest: equal values stay equal, different ones stay different,
//! and with the key gone no guess can be checked. None is judged harmless by its name.

use std::hash::{BuildHasher, RandomState};

use rmp::{Marker, decode};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{TapeError, tape::encode};

/// The core's fields and variants that hold mount options, volume attributes or a publish context.
const CONFIDENTIAL: [&str; 5] =
    ["mount_options", "attributes", "publish_context", "Attached", "Listed"];

/// Holds a key that is random, and is never stored.
pub(crate) struct Digester(Sha256);

impl Digester {
    pub(crate) fn new() -> Self {
        let random = RandomState::new();
        let key = [0, 1].map(|half: u8| random.hash_one(half).to_le_bytes());
        Self(Sha256::new_with_prefix(key.concat()))
    }

    /// Appends any of the core's types to `out`, wherever in it the confidential parts lie.
    pub(crate) fn encode(
        &self,
        value: &impl Serialize,
        out: &mut Vec<u8>,
    ) -> Result<(), TapeError> {
        let copied = self.copy(&mut &encode(value)?[..], out, false);
        copied.map(drop).ok_or_else(|| TapeError::Encode("it does not read back".into()))
    }

    /// Copies one value. Returns whether it is the name of something confidential.
    fn copy(&self, input: &mut &[u8], out: &mut Vec<u8>, confidential: bool) -> Option<bool> {
        let start = *input;
        let read = |input: &[u8]| &start[..start.len() - input.len()];
        match Marker::from_u8(*start.first()?) {
            Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
                let length = decode::read_map_len(input).ok()?;
                out.extend_from_slice(read(input));
                for _ in 0..length {
                    let named = self.copy(input, out, false)?;
                    self.copy(input, out, confidential || named)?;
                }
            }
            Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
                let length = decode::read_array_len(input).ok()?;
                out.extend_from_slice(read(input));
                (0..length).try_for_each(|_| self.copy(input, out, confidential).map(drop))?;
            }
            Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => {
                let length = decode::read_str_len(input).ok()? as usize;
                let text = input.split_off(..length)?;
                if !confidential {
                    out.extend_from_slice(read(input));
                    return Some(CONFIDENTIAL.iter().any(|name| name.as_bytes() == text));
                }
                let digest = self.0.clone().chain_update(text).finalize();
                rmp::encode::write_str(out, &format!("masked:{}", hex::encode(&digest[..8])))
                    .ok()?;
            }
            _ => {
                rmpv::decode::read_value_ref(input).ok()?;
                out.extend_from_slice(read(input));
            }
        }
        Some(false)
    }
}
