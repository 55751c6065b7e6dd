//! Limits how much work runs at once for each key.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A first-come, first-served semaphore for each key. A key whose permits nobody holds takes no
/// memory.
pub struct KeyedSemaphore<K> {
    at_once: usize,
    each: Mutex<HashMap<K, Weak<Semaphore>>>,
}

impl<K: Hash + Eq> KeyedSemaphore<K> {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, each: Mutex::default() }
    }

    pub async fn take(&self, key: K) -> OwnedSemaphorePermit {
        self.of(key).acquire_owned().await.expect("nothing closes it")
    }

    /// Returns `None` if all of the key's permits are in use.
    pub fn try_take(&self, key: K) -> Option<OwnedSemaphorePermit> {
        self.of(key).try_acquire_owned().ok()
    }

    fn of(&self, key: K) -> Arc<Semaphore> {
        let mut each = self.each.lock().unwrap_or_else(PoisonError::into_inner);
        if each.len() == each.capacity() {
            each.retain(|_, slots| slots.strong_count() > 0);
            let held = each.len();
            each.reserve(held);
        }
        let entry = each.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(self.at_once));
            *entry = Arc::downgrade(&slots);
            slots
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn slots_that_are_not_held_take_no_memory() {
        let slots = KeyedSemaphore::new(1);
        let _held = slots.take(0).await;
        for key in 1..10_000 {
            drop(slots.take(key).await);
        }
        assert!(slots.each.lock().unwrap().len() < 100 && slots.of(0).available_permits() == 0);
    }
}
