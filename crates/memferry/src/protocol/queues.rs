//! Many FIFO queues in one table, each under a key. Any member can be removed in constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Neighbours {
    before: u32,
    after: u32,
}

/// Doubly linked lists whose members are the keys of a slab. A member is in at most one queue at a time.
pub(super) struct KeyedQueues<K> {
    /// The first and the last member of each non-empty queue.
    ends: FxHashMap<K, (u32, u32)>,
    neighbours: Vec<Neighbours>,
}

impl<K> Default for KeyedQueues<K> {
    fn default() -> Self {
        Self { ends: FxHashMap::default(), neighbours: Vec::new() }
    }
}

impl<K: Hash + Eq> KeyedQueues<K> {
    pub(super) fn push(&mut self, key: K, member: usize) {
        let alone = Neighbours { before: NONE, after: NONE };
        self.neighbours.resize(self.neighbours.len().max(member + 1), alone);
        let (_, last) = self.ends.entry(key).or_insert((member as u32, NONE));
        let before = std::mem::replace(last, member as u32);
        self.neighbours[member] = Neighbours { before, ..alone };
        if before != NONE {
            self.neighbours[before as usize].after = member as u32;
        }
    }

    pub(super) fn first(&self, key: &K) -> Option<usize> {
        self.ends.get(key).map(|&(first, _)| first as usize)
    }

    pub(super) fn members(&self, key: &K) -> impl Iterator<Item = usize> {
        std::iter::successors(self.first(key), |&member| {
            Some(self.neighbours[member].after).filter(|&after| after != NONE).map(|after| after as usize)
        })
    }

    pub(super) fn remove(&mut self, key: K, member: usize) {
        let Entry::Occupied(mut ends) = self.ends.entry(key) else { return };
        let Neighbours { before, after } = self.neighbours[member];
        match before {
            NONE if after == NONE => return drop(ends.remove_entry()),
            NONE => ends.get_mut().0 = after,
            _ => self.neighbours[before as usize].after = after,
        }
        match after {
            NONE => ends.get_mut().1 = before,
            _ => self.neighbours[after as usize].before = before,
        }
    }
}
