//! A bounded map, for values that can be looked up again.

use std::collections::BTreeMap;

/// A map that forgets all its entries when it is full, so it does not grow with the number of queues that a client has ever
/// used.
#[derive(Debug)]
pub(crate) struct BoundedCache<K, V> {
    entries: BTreeMap<K, V>,
    capacity: usize,
}

impl<K: Ord, V> BoundedCache<K, V> {
    pub(crate) const fn new(capacity: usize) -> Self {
        Self { entries: BTreeMap::new(), capacity }
    }

    /// Returns the value that `key` had.
    pub(crate) fn insert(&mut self, key: K, value: V) -> Option<V> {
        if self.entries.len() >= self.capacity && !self.entries.contains_key(&key) {
            self.entries.clear();
        }
        self.entries.insert(key, value)
    }

    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.entries.get_mut(key)
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.remove(key)
    }

    pub(crate) fn retain(&mut self, mut keeps: impl FnMut(&K, &V) -> bool) {
        self.entries.retain(|key, value| keeps(key, value));
    }

    pub(crate) fn clear(&mut self) {
        self.entries.clear();
    }
}

impl<K: Ord, V> Default for BoundedCache<K, V> {
    /// Large enough for every queue that a busy client works on at one time.
    fn default() -> Self {
        Self::new(4096)
    }
}

impl<K, V> std::ops::Deref for BoundedCache<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}
