//! Limits the uncached ledger reads that confirm a denial from the cache. The total limit keeps a
//! flood of denied requests from becoming a flood of reads. The limit for each node keeps one
//! node's flood from getting other nodes denied.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nodeproof_protocol::NodeName;

/// A kubelet opens about ten watches at once when it starts.
const FOR_ONE_NODE: usize = 16;
const FOR_ALL: usize = 128;

#[derive(Default)]
pub struct SecondLooks(Mutex<HashMap<NodeName, usize>>);

pub struct Turn<'a>(&'a SecondLooks, &'a NodeName);

impl SecondLooks {
    pub fn turn<'a>(&'a self, name: &'a NodeName) -> Option<Turn<'a>> {
        let mut open = self.open();
        if open.get(name) >= Some(&FOR_ONE_NODE) || open.values().sum::<usize>() >= FOR_ALL {
            return None;
        }
        *open.entry(name.clone()).or_default() += 1;
        Some(Turn(self, name))
    }

    fn open(&self) -> MutexGuard<'_, HashMap<NodeName, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.open().retain(|name, count| {
            *count -= usize::from(name == self.1);
            *count > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_node_cannot_use_up_the_turns_of_another_and_all_are_bounded() {
        let names: Vec<NodeName> = (0..20).map(|n| format!("n{n}").parse().unwrap()).collect();
        let looks = SecondLooks::default();
        let flood = |name| (0..1000).filter_map(|_| looks.turn(name)).collect::<Vec<_>>();

        let floods: Vec<_> = names.iter().map(flood).collect();
        assert_eq!((floods[0].len(), floods[1].len()), (16, 16));
        assert_eq!(floods.iter().map(Vec::len).sum::<usize>(), 128);
        drop(floods);
        assert!(looks.open().is_empty());
    }
}
