//! An ordered map from one key to many values.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Holds no key without a value, so that equal contents compare equal. Most keys have one value,
/// for which a tree would take room for eleven, so each has a sorted list.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(bound(deserialize = "K: Ord + Deserialize<'de>, V: Deserialize<'de>"))]
pub(super) struct Index<K, V>(BTreeMap<K, Vec<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> Index<K, V> {
    /// Adds the pair, or takes it out.
    pub(super) fn set(&mut self, key: K, value: V, present: bool) {
        if present {
            let values = self.0.entry(key).or_insert_with(|| Vec::with_capacity(1));
            if let Err(place) = values.binary_search(&value) {
                values.insert(place, value);
            }
        } else if let Some(values) = self.0.get_mut(&key)
            && let Ok(place) = values.binary_search(&value)
        {
            values.remove(place);
            if values.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    pub(super) fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    pub(super) fn contains(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}
