//! Tag matching. On both sides, the oldest entry that matches wins.
//!
//! Most messages and receives match in order, so each side starts as a plain queue. Entries that a search skips move
//! into hash tables, one for each mask, so that no entry is scanned twice.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::queues::KeyedQueues;

/// Skipped messages are indexed in a table for each mask that was searched. Past this many, the oldest table is
/// dropped.
const MAX_MESSAGE_TABLES: usize = 32;
/// A queue that has grown past this capacity frees its memory when it becomes empty.
const KEPT_CAPACITY: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    /// The sender's peer id, or 0 for any sender.
    pub(crate) sender: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    pub(crate) tag: u64,
    pub(crate) sender: u64,
}

/// The bits of a label that a pattern looks at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Mask(Label);

impl Mask {
    const NOTHING: Self = Self(Label { tag: 0, sender: 0 });

    fn apply(self, label: Label) -> Label {
        Label { tag: label.tag & self.0.tag, sender: label.sender & self.0.sender }
    }
}

impl Pattern {
    pub(crate) const ANY: Self = Self { tag: 0, mask: 0, sender: 0 };

    #[inline]
    pub(crate) fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & self.mask == 0 && (self.sender == 0 || self.sender == label.sender)
    }

    /// The pattern as a hash key: it accepts exactly the labels that the returned mask turns into the returned label.
    fn split(&self) -> (Mask, Label) {
        let mask = Mask(Label { tag: self.mask, sender: if self.sender == 0 { 0 } else { u64::MAX } });
        (mask, mask.apply(Label { tag: self.tag, sender: self.sender }))
    }
}

/// An entry that can be removed by name, out of order, when it is cancelled.
pub(crate) trait Named {
    fn name(&self) -> Option<(u64, u64)>;
}

/// The entries that searches have skipped. All of them are older than those still in the queue.
struct Skipped<T> {
    entries: Slab<T>,
    names: FxHashMap<(u64, u64), usize>,
}

impl<T> Default for Skipped<T> {
    fn default() -> Self {
        Self { entries: Slab::new(), names: FxHashMap::default() }
    }
}

impl<T> Skipped<T> {
    fn insert(&mut self, name: Option<(u64, u64)>, entry: T) -> usize {
        let slot = self.entries.insert(entry);
        if let Some(name) = name {
            self.names.insert(name, slot);
        }
        slot
    }

    /// Drops a name from the index. Returns true if that freed a large, empty table, so the caller can free its indexes
    /// too.
    fn forget(&mut self, name: Option<(u64, u64)>) -> bool {
        if let Some(name) = name {
            self.names.remove(&name);
        }
        let should_shrink = self.entries.is_empty() && self.entries.capacity() > KEPT_CAPACITY;
        if should_shrink {
            *self = Self::default();
        }
        should_shrink
    }
}

#[inline]
fn pop_and_shrink<T>(queue: &mut VecDeque<T>) -> Option<T> {
    let first = queue.pop_front();
    if queue.is_empty() && queue.capacity() > KEPT_CAPACITY {
        *queue = VecDeque::new();
    }
    first
}

/// Where a search found an entry.
#[derive(Clone, Copy)]
pub(crate) enum Spot {
    Front,
    Skipped(usize),
}

/// Receives that wait for a message.
pub(crate) struct Receives<R> {
    queue: VecDeque<(Pattern, R)>,
    /// Each skipped receive has a sequence number, by which the oldest is found among several masks.
    skipped: Skipped<(u64, Pattern, R)>,
    skip_count: u64,
    queues: KeyedQueues<(Mask, Label)>,
    /// The skipped receives that name a sender.
    by_sender: KeyedQueues<u64>,
    /// The masks of the skipped receives, each with the number of receives that use it.
    masks: Vec<(Mask, usize)>,
}

impl<R: Named> Receives<R> {
    pub(crate) fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            skipped: Skipped::default(),
            skip_count: 0,
            queues: KeyedQueues::default(),
            by_sender: KeyedQueues::default(),
            masks: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.skipped.entries.is_empty()
    }

    #[inline(never)]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: R) {
        self.queue.push_back((pattern, receive));
    }

    /// Like `push`, but builds the receive in its place. Building it on the stack and copying it would cause a
    /// store-forwarding stall.
    #[inline(always)]
    pub(crate) fn push_with(&mut self, pattern: Pattern, receive: impl FnOnce() -> R) {
        // With growth handled here, the compiler writes the receive straight into the queue.
        if self.queue.len() == self.queue.capacity() {
            return self.push(pattern, receive());
        }
        self.queue.push_back((pattern, receive()));
    }

    /// Finds the oldest receive that accepts a message.
    #[inline]
    pub(crate) fn find(&mut self, label: Label) -> Option<(Spot, &R)> {
        if self.skipped.entries.is_empty() && self.queue.front()?.0.accepts(label) {
            return Some((Spot::Front, &self.queue[0].1));
        }
        self.search(label)
    }

    #[inline(never)]
    fn search(&mut self, label: Label) -> Option<(Spot, &R)> {
        let firsts = self.masks.iter().filter_map(|&(mask, _)| self.queues.first(&(mask, mask.apply(label))));
        if let Some(slot) = firsts.min_by_key(|&slot| self.skipped.entries[slot].0) {
            return Some((Spot::Skipped(slot), &self.skipped.entries[slot].2));
        }
        self.skip_until(|pattern, _| pattern.accepts(label));
        self.queue.front().map(|(_, receive)| (Spot::Front, receive))
    }

    fn skip_until(&mut self, is_wanted: impl Fn(&Pattern, &R) -> bool) {
        while let Some((pattern, receive)) = self.queue.pop_front_if(|(pattern, it)| !is_wanted(pattern, it))
        {
            let (mask, key) = pattern.split();
            self.skip_count += 1;
            let slot = self.skipped.insert(receive.name(), (self.skip_count, pattern, receive));
            self.queues.push((mask, key), slot);
            if pattern.sender != 0 {
                self.by_sender.push(pattern.sender, slot);
            }
            match self.masks.iter_mut().find(|(known, _)| *known == mask) {
                Some((_, count)) => *count += 1,
                None => self.masks.push((mask, 1)),
            }
        }
    }

    fn take_at(&mut self, spot: Spot) -> Option<R> {
        match spot {
            Spot::Front => self.queue.pop_front().map(|(_, receive)| receive),
            Spot::Skipped(slot) => self.take_skipped(slot),
        }
    }

    /// Removes a receive that needs no drop, without the copies that returning it would take.
    #[inline(always)]
    pub(crate) fn remove_without_drop(&mut self, spot: Spot) {
        match spot {
            Spot::Front => std::mem::forget(self.queue.pop_front()),
            Spot::Skipped(slot) => drop(self.take_skipped(slot)),
        }
    }

    #[inline(never)]
    fn take_skipped(&mut self, slot: usize) -> Option<R> {
        let (_, pattern, receive) = self.skipped.entries.try_remove(slot)?;
        let (mask, key) = pattern.split();
        self.queues.remove((mask, key), slot);
        if pattern.sender != 0 {
            self.by_sender.remove(pattern.sender, slot);
        }
        self.masks.retain_mut(|(known, count)| {
            *count -= usize::from(*known == mask);
            *count > 0
        });
        if self.skipped.forget(receive.name()) {
            (self.queues, self.by_sender) = Default::default();
        }
        Some(receive)
    }

    pub(crate) fn take(&mut self, label: Label) -> Option<R> {
        let (spot, _) = self.find(label)?;
        self.take_at(spot)
    }

    /// Removes the receive with this name, if `is_it` agrees.
    pub(crate) fn remove_if(&mut self, name: (u64, u64), is_it: impl FnOnce(&R) -> bool) -> Option<R> {
        let (spot, receive) = match self.skipped.names.get(&name) {
            Some(&slot) => (Spot::Skipped(slot), &self.skipped.entries[slot].2),
            None => {
                self.skip_until(|_, receive| receive.name() == Some(name));
                (Spot::Front, &self.queue.front()?.1)
            }
        };
        if is_it(receive) { self.take_at(spot) } else { None }
    }

    /// Removes the receives that accept only this sender, and returns them oldest first.
    pub(crate) fn remove_from(&mut self, sender: u64) -> Vec<R> {
        self.skip_until(|_, _| false);
        let slots: Vec<_> = self.by_sender.members(&sender).collect();
        slots.into_iter().filter_map(|slot| self.take_skipped(slot)).collect()
    }

    /// Removes every receive, and returns them oldest first.
    pub(crate) fn remove_all(&mut self) -> Vec<R> {
        let Self { queue, skipped, .. } = std::mem::replace(self, Self::new());
        let mut skipped: Vec<_> = skipped.entries.into_iter().map(|(_, entry)| entry).collect();
        skipped.sort_unstable_by_key(|&(age, ..)| age);
        let skipped = skipped.into_iter().map(|(_, _, receive)| receive);
        skipped.chain(queue.into_iter().map(|(_, receive)| receive)).collect()
    }
}

/// Messages that wait for a receive.
pub(crate) struct Messages<M> {
    queue: VecDeque<(Label, M)>,
    skipped: Skipped<(Label, M)>,
    /// Each table indexes every skipped message. The first has the mask `NOTHING`, so its single queue is in arrival
    /// order.
    tables: Vec<(Mask, KeyedQueues<Label>)>,
}

impl<M> Default for Messages<M> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), skipped: Skipped::default(), tables: Vec::new() }
    }
}

impl<M: Named> Messages<M> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len() + self.skipped.entries.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.skipped.entries.is_empty()
    }

    pub(crate) fn push(&mut self, label: Label, message: M) {
        self.queue.push_back((label, message));
    }

    pub(crate) fn peek(&mut self, pattern: Pattern) -> Option<&M> {
        match self.find(pattern) {
            Spot::Front => self.queue.front(),
            Spot::Skipped(slot) => self.skipped.entries.get(slot),
        }
        .map(|(_, message)| message)
    }

    pub(crate) fn take(&mut self, pattern: Pattern) -> Option<M> {
        let spot = self.find(pattern);
        self.take_at(spot)
    }

    pub(crate) fn remove(&mut self, name: (u64, u64)) -> Option<M> {
        let spot = self.find_by_name(name);
        self.take_at(spot)
    }

    /// Changes a message in its place. `change` may clear the message's name.
    pub(crate) fn update<T>(&mut self, name: (u64, u64), change: impl FnOnce(&mut M) -> T) -> Option<T> {
        let (_, message) = match self.find_by_name(name) {
            Spot::Front => self.queue.front_mut(),
            Spot::Skipped(slot) => self.skipped.entries.get_mut(slot),
        }?;
        let result = change(message);
        if message.name().is_none() {
            self.skipped.names.remove(&name);
        }
        Some(result)
    }

    /// If no message has the name, returns `Front` and leaves the queue empty.
    fn find_by_name(&mut self, name: (u64, u64)) -> Spot {
        self.skipped.names.get(&name).map(|&slot| Spot::Skipped(slot)).unwrap_or_else(|| {
            self.skip_until(|_, message| message.name() == Some(name));
            Spot::Front
        })
    }

    /// Keeps those of a sender's messages for which `keep` returns true, visiting them oldest first. `keep` may clear a
    /// message's name.
    pub(crate) fn retain_from(&mut self, sender: u64, mut keep: impl FnMut(&mut M) -> bool) {
        self.skip_until(|_, _| false);
        if self.skipped.entries.is_empty() {
            return;
        }
        let (mask, key) = Pattern { sender, ..Pattern::ANY }.split();
        let table = self.table_of(mask);
        for slot in self.tables[table].1.members(&key).collect::<Vec<_>>() {
            let message = &mut self.skipped.entries[slot].1;
            let name = message.name();
            let is_kept = keep(message);
            if message.name() != name {
                self.skipped.forget(name);
            }
            if !is_kept {
                self.take_at(Spot::Skipped(slot));
            }
        }
    }

    /// Finds the oldest message that the pattern accepts. If there is none, returns `Front` and leaves the queue empty.
    fn find(&mut self, pattern: Pattern) -> Spot {
        if !self.skipped.entries.is_empty() {
            let (mask, key) = pattern.split();
            let table = self.table_of(mask);
            if let Some(slot) = self.tables[table].1.first(&key) {
                return Spot::Skipped(slot);
            }
        }
        self.skip_until(|label, _| pattern.accepts(label));
        Spot::Front
    }

    fn table_of(&mut self, mask: Mask) -> usize {
        self.tables.iter().position(|(known, _)| *known == mask).unwrap_or_else(|| self.add_table(mask))
    }

    fn slots_in_order(&self) -> Vec<usize> {
        self.tables.first().map(|(_, all)| all.members(&Mask::NOTHING.0).collect()).unwrap_or_default()
    }

    #[cold]
    fn add_table(&mut self, mask: Mask) -> usize {
        if self.tables.len() > MAX_MESSAGE_TABLES {
            self.tables.remove(1);
        }
        let mut queues = KeyedQueues::default();
        for slot in self.slots_in_order() {
            queues.push(mask.apply(self.skipped.entries[slot].0), slot);
        }
        self.tables.push((mask, queues));
        self.tables.len() - 1
    }

    fn skip_until(&mut self, is_wanted: impl Fn(Label, &M) -> bool) {
        while self.queue.front().is_some_and(|(label, message)| !is_wanted(*label, message))
            && let Some((label, message)) = pop_and_shrink(&mut self.queue)
        {
            if self.tables.is_empty() {
                self.add_table(Mask::NOTHING);
            }
            let slot = self.skipped.insert(message.name(), (label, message));
            self.tables.iter_mut().for_each(|(mask, queues)| queues.push(mask.apply(label), slot));
        }
    }

    fn take_at(&mut self, spot: Spot) -> Option<M> {
        let Spot::Skipped(slot) = spot else {
            return pop_and_shrink(&mut self.queue).map(|(_, message)| message);
        };
        let (label, message) = self.skipped.entries.try_remove(slot)?;
        self.tables.iter_mut().for_each(|(mask, queues)| queues.remove(mask.apply(label), slot));
        if self.skipped.forget(message.name()) {
            self.tables.clear();
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Named for u64 {
        fn name(&self) -> Option<(u64, u64)> {
            Some((0, *self))
        }
    }

    fn take_first<T>(list: &mut Vec<(T, u64)>, fits: impl Fn(&(T, u64)) -> bool) -> Option<u64> {
        Some(list.remove(list.iter().position(fits)?).1)
    }

    #[test]
    fn a_senders_messages_are_visited_without_those_of_others() {
        let mut messages = Messages::default();
        (0..1000).for_each(|id| messages.push(Label { tag: id, sender: 1 + id % 100 }, id));
        let mut visited = Vec::new();
        messages.retain_from(8, |id| {
            visited.push(*id);
            false
        });
        assert!(visited.into_iter().eq((7..1000).step_by(100)) && messages.len() == 990);
    }

    #[test]
    fn both_sides_agree_with_a_search_from_the_start() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut receives, mut messages) = (Receives::new(), Messages::default());
            let (mut plain_receives, mut plain_messages) = (Vec::new(), Vec::new());
            let (tags, masks) = (1 << rng.u32(0..8), 1 << rng.u32(0..8));
            for id in 0..2000 {
                let label = Label { tag: rng.u64(..tags), sender: rng.u64(1..4) };
                let pattern = Pattern { tag: rng.u64(..tags), mask: !rng.u64(..masks), sender: rng.u64(..4) };
                let old = rng.u64(id.max(20) - 20..=id);
                match rng.u32(..100) {
                    0..45 => {
                        let expected = take_first(&mut plain_receives, |(it, _)| Pattern::accepts(it, label));
                        assert_eq!(receives.take(label), expected, "seed {seed}");
                        if expected.is_none() {
                            messages.push(label, id);
                            plain_messages.push((label, id));
                        }
                    }
                    45..90 => {
                        let expected = take_first(&mut plain_messages, |(it, _)| pattern.accepts(*it));
                        assert_eq!(messages.peek(pattern).copied(), expected, "seed {seed}");
                        assert_eq!(messages.take(pattern), expected, "seed {seed}");
                        if expected.is_none() {
                            receives.push(pattern, id);
                            plain_receives.push((pattern, id));
                        }
                    }
                    90..99 => {
                        assert_eq!(
                            receives.remove_if((0, old), |_| true),
                            take_first(&mut plain_receives, |it| it.1 == old)
                        );
                        assert_eq!(
                            messages.remove((0, old)),
                            take_first(&mut plain_messages, |it| it.1 == old)
                        );
                    }
                    _ => {
                        let gone = plain_receives.extract_if(.., |(it, _)| it.sender == 1).map(|(_, id)| id);
                        assert_eq!(receives.remove_from(1), gone.collect::<Vec<_>>());
                        messages.retain_from(2, |id| *id % 3 > 0);
                        plain_messages.retain(|(label, id)| label.sender != 2 || id % 3 > 0);
                    }
                }
                assert_eq!(receives.is_empty(), plain_receives.is_empty());
                assert_eq!(messages.len(), plain_messages.len());
            }
            assert!(receives.remove_all().into_iter().eq(plain_receives.into_iter().map(|(_, id)| id)));
        }
    }
}
