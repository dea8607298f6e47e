//! Keeps secrets off the tape without changing a decision.
//!
//! The core passes options and attributes on to drivers, and asks only whether they have changed.
//! So each is replaced by a keyed digest: equal values stay equal, different ones stay different,
//! and with the key gone no guess can be checked. None is judged harmless by its name.

use std::hash::{BuildHasher, RandomState};

use rmpv::Value;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{TapeError, tape::encode};

/// The core's fields and variants that hold mount options, volume attributes or a publish context.
const CONFIDENTIAL: [&str; 5] =
    ["mount_options", "attributes", "publish_context", "Attached", "Listed"];

/// Holds a key that is random, and is never stored.
pub(crate) struct Mask(Sha256);

impl Mask {
    pub(crate) fn new() -> Self {
        let random = RandomState::new();
        let key = [0, 1].map(|half: u8| random.hash_one(half).to_le_bytes());
        Self(Sha256::new_with_prefix(key.concat()))
    }

    /// Encodes any of the core's types, wherever in it the confidential parts lie.
    pub(crate) fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>, TapeError> {
        let plain = encode(value)?;
        if !CONFIDENTIAL.iter().any(|name| memchr::memmem::find(&plain, name.as_bytes()).is_some())
        {
            return Ok(plain);
        }
        let failed = |error: &dyn std::error::Error| TapeError::Encode(error.to_string());
        let mut tree = rmpv::decode::read_value(&mut &plain[..]).map_err(|e| failed(&e))?;
        self.cover(&mut tree, false);
        let mut masked = Vec::with_capacity(plain.len());
        rmpv::encode::write_value(&mut masked, &tree).map_err(|e| failed(&e))?;
        Ok(masked)
    }

    fn cover(&self, value: &mut Value, confidential: bool) {
        match value {
            Value::String(text) if confidential => {
                let digest = self.0.clone().chain_update(text.as_bytes()).finalize();
                *value = format!("masked:{}", hex::encode(&digest[..8])).into();
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.cover(item, confidential)),
            Value::Map(fields) => {
                for (name, field) in fields {
                    let named = name.as_str().is_some_and(|name| CONFIDENTIAL.contains(&name));
                    self.cover(name, false);
                    self.cover(field, confidential || named);
                }
            }
            _ => {}
        }
    }
}
