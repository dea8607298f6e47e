//! Text that may hold a credential, as a type that can't be printed or stored by accident.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use serde::{Deserialize, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::mask::MASK;

/// A mount option, a token, or a value of a Secret, of volume attributes or of a publish context.
///
/// Only [`expose`](Self::expose) gives the text. `Debug` prints a mask, and `Serialize` writes a
/// keyed digest. The reconciler only compares secrets, so it decides the same on their digests.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

/// Secret values under names that are not secret.
pub type SecretMap = BTreeMap<String, Secret>;

/// The key of the digests. It is random and never stored, so nobody can check a guess against one.
static KEY: LazyLock<[[u8; 8]; 2]> = LazyLock::new(|| {
    let random = RandomState::new();
    [0, 1].map(|half: u8| random.hash_one(half).to_le_bytes())
});

impl Secret {
    /// The text in the clear.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Makes each value of a map a secret.
    pub fn map(plain: BTreeMap<String, String>) -> SecretMap {
        plain.into_iter().map(|(key, value)| (key, Self(value))).collect()
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MASK)
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let digest = Sha256::new_with_prefix(KEY.as_flattened()).chain_update(&self.0).finalize();
        serializer.serialize_str(&format!("masked:{}", hex::encode(&digest[..8])))
    }
}
