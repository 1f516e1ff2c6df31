//! Pairing tagged messages with receives: on both sides, the oldest that fits wins.
//!
//! Most match in the order they came, so each side starts out in a plain queue. Whatever a search passes over moves
//! into hash tables, one for each mask, and is never passed over again.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::queues::KeyedQueues;

/// Waiting messages have a table for each mask that was asked for. Past this many, the oldest table goes.
const MAX_MESSAGE_TABLES: usize = 32;
/// An empty queue gives back the room of a flood.
const KEPT_CAPACITY: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    /// 0 for any.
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
    #[inline]
    pub(crate) fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & self.mask == 0 && (self.sender == 0 || self.sender == label.sender)
    }

    /// It accepts the labels that the mask turns into this one.
    fn split(&self) -> (Mask, Label) {
        let mask = Mask(Label { tag: self.mask, sender: if self.sender == 0 { 0 } else { u64::MAX } });
        (mask, mask.apply(Label { tag: self.tag, sender: self.sender }))
    }
}

/// What can be taken out of its turn, when it is cancelled.
pub(crate) trait Named {
    fn name(&self) -> Option<(u64, u64)>;
}

/// What was passed over. All of it is older than what is still in the queue.
struct Passed<T> {
    entries: Slab<T>,
    names: FxHashMap<(u64, u64), usize>,
}

impl<T> Default for Passed<T> {
    fn default() -> Self {
        Self { entries: Slab::new(), names: FxHashMap::default() }
    }
}

impl<T> Passed<T> {
    fn insert(&mut self, name: Option<(u64, u64)>, entry: T) -> usize {
        let slot = self.entries.insert(entry);
        self.names.extend(name.map(|name| (name, slot)));
        slot
    }

    /// Says whether a flood has just ended, and its room was given back.
    fn forget(&mut self, name: Option<(u64, u64)>) -> bool {
        name.and_then(|name| self.names.remove(&name));
        let is_over = self.entries.is_empty() && self.entries.capacity() > KEPT_CAPACITY;
        if is_over {
            *self = Self::default();
        }
        is_over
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

/// Where `Receives::find` found one.
#[derive(Clone, Copy)]
pub(crate) enum Spot {
    Front,
    Passed(usize),
}

/// Receives that wait for a message.
pub(crate) struct Receives<R> {
    queue: VecDeque<(Pattern, R)>,
    /// Each with its age.
    passed: Passed<(u64, Pattern, R)>,
    passes: u64,
    lines: KeyedQueues<(Mask, Label)>,
    /// Each with how many of those that were passed over have it.
    masks: Vec<(Mask, usize)>,
}

impl<R: Named> Receives<R> {
    pub(crate) fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            passed: Passed::default(),
            passes: 0,
            lines: KeyedQueues::default(),
            masks: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.passed.entries.is_empty()
    }

    #[inline]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: R) {
        self.queue.push_back((pattern, receive));
    }

    /// The receive that a message matches.
    #[inline]
    pub(crate) fn find(&mut self, label: Label) -> Option<(Spot, &R)> {
        if self.passed.entries.is_empty() && self.queue.front()?.0.accepts(label) {
            return Some((Spot::Front, &self.queue[0].1));
        }
        self.search(label)
    }

    #[inline(never)]
    fn search(&mut self, label: Label) -> Option<(Spot, &R)> {
        let firsts = self.masks.iter().filter_map(|&(mask, _)| self.lines.first(&(mask, mask.apply(label))));
        if let Some(slot) = firsts.min_by_key(|&slot| self.passed.entries[slot].0) {
            return Some((Spot::Passed(slot), &self.passed.entries[slot].2));
        }
        self.pass_until(|pattern, _| pattern.accepts(label));
        self.queue.front().map(|(_, receive)| (Spot::Front, receive))
    }

    fn pass_until(&mut self, is_wanted: impl Fn(&Pattern, &R) -> bool) {
        while let Some((pattern, receive)) = self.queue.pop_front_if(|(pattern, it)| !is_wanted(pattern, it))
        {
            let (mask, key) = pattern.split();
            self.passes += 1;
            self.lines.push((mask, key), self.passed.insert(receive.name(), (self.passes, pattern, receive)));
            match self.masks.iter_mut().find(|(known, _)| *known == mask) {
                Some((_, count)) => *count += 1,
                None => self.masks.push((mask, 1)),
            }
        }
    }

    #[inline]
    pub(crate) fn take_at(&mut self, spot: Spot) -> Option<R> {
        match spot {
            Spot::Front => self.queue.pop_front().map(|(_, receive)| receive),
            Spot::Passed(slot) => self.take_passed(slot),
        }
    }

    #[inline(never)]
    fn take_passed(&mut self, slot: usize) -> Option<R> {
        let (_, pattern, receive) = self.passed.entries.try_remove(slot)?;
        let (mask, key) = pattern.split();
        self.lines.remove((mask, key), slot);
        self.masks.retain_mut(|(known, count)| {
            *count -= usize::from(*known == mask);
            *count > 0
        });
        if self.passed.forget(receive.name()) {
            self.lines = KeyedQueues::default();
        }
        Some(receive)
    }

    pub(crate) fn take(&mut self, label: Label) -> Option<R> {
        let (spot, _) = self.find(label)?;
        self.take_at(spot)
    }

    pub(crate) fn remove(&mut self, name: (u64, u64)) -> Option<R> {
        let spot = self.passed.names.get(&name).map(|&slot| Spot::Passed(slot)).unwrap_or_else(|| {
            self.pass_until(|_, receive| receive.name() == Some(name));
            Spot::Front
        });
        self.take_at(spot)
    }

    /// Oldest first.
    pub(crate) fn remove_all(&mut self, is_chosen: impl Fn(&Pattern, &R) -> bool) -> Vec<R> {
        self.pass_until(|_, _| false);
        let chosen =
            self.passed.entries.iter().filter(|(_, (_, pattern, receive))| is_chosen(pattern, receive));
        let mut chosen: Vec<_> = chosen.map(|(slot, (age, ..))| (*age, slot)).collect();
        chosen.sort_unstable();
        chosen.into_iter().filter_map(|(_, slot)| self.take_passed(slot)).collect()
    }
}

/// Messages that wait for a receive.
pub(crate) struct Messages<M> {
    queue: VecDeque<(Label, M)>,
    passed: Passed<(Label, M)>,
    /// Each has all that were passed over. The first one's mask is `NOTHING`, so its one line gives their order.
    tables: Vec<(Mask, KeyedQueues<Label>)>,
}

impl<M: Named> Messages<M> {
    pub(crate) fn new() -> Self {
        Self { queue: VecDeque::new(), passed: Passed::default(), tables: Vec::new() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.passed.entries.is_empty()
    }

    pub(crate) fn push(&mut self, label: Label, message: M) {
        self.queue.push_back((label, message));
    }

    pub(crate) fn peek(&mut self, pattern: Pattern) -> Option<&M> {
        match self.find(pattern) {
            Spot::Front => self.queue.front(),
            Spot::Passed(slot) => self.passed.entries.get(slot),
        }
        .map(|(_, message)| message)
    }

    pub(crate) fn take(&mut self, pattern: Pattern) -> Option<M> {
        let spot = self.find(pattern);
        self.take_at(spot)
    }

    pub(crate) fn remove(&mut self, name: (u64, u64)) -> Option<M> {
        let spot = self.passed.names.get(&name).map(|&slot| Spot::Passed(slot)).unwrap_or_else(|| {
            self.pass_until(|_, message| message.name() == Some(name));
            Spot::Front
        });
        self.take_at(spot)
    }

    /// Visits them in order. It may take a message's name away.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&mut M) -> bool) {
        for slot in self.slots_in_order() {
            let message = &mut self.passed.entries[slot].1;
            let (name, is_kept) = (message.name(), keep(message));
            if message.name() != name {
                self.passed.forget(name);
            }
            if !is_kept {
                self.take_at(Spot::Passed(slot));
            }
        }
        self.queue.retain_mut(|(_, message)| keep(message));
    }

    /// If none fits, the queue is left empty.
    fn find(&mut self, pattern: Pattern) -> Spot {
        if !self.passed.entries.is_empty() {
            let (mask, key) = pattern.split();
            let table = self
                .tables
                .iter()
                .position(|(known, _)| *known == mask)
                .unwrap_or_else(|| self.add_table(mask));
            if let Some(slot) = self.tables[table].1.first(&key) {
                return Spot::Passed(slot);
            }
        }
        self.pass_until(|label, _| pattern.accepts(label));
        Spot::Front
    }

    fn slots_in_order(&self) -> Vec<usize> {
        self.tables.first().map(|(_, all)| all.members(&Mask::NOTHING.0).collect()).unwrap_or_default()
    }

    #[cold]
    fn add_table(&mut self, mask: Mask) -> usize {
        if self.tables.len() > MAX_MESSAGE_TABLES {
            self.tables.remove(1);
        }
        let mut lines = KeyedQueues::default();
        for slot in self.slots_in_order() {
            lines.push(mask.apply(self.passed.entries[slot].0), slot);
        }
        self.tables.push((mask, lines));
        self.tables.len() - 1
    }

    fn pass_until(&mut self, is_wanted: impl Fn(Label, &M) -> bool) {
        while self.queue.front().is_some_and(|(label, message)| !is_wanted(*label, message))
            && let Some((label, message)) = pop_and_shrink(&mut self.queue)
        {
            if self.tables.is_empty() {
                self.add_table(Mask::NOTHING);
            }
            let slot = self.passed.insert(message.name(), (label, message));
            self.tables.iter_mut().for_each(|(mask, lines)| lines.push(mask.apply(label), slot));
        }
    }

    fn take_at(&mut self, spot: Spot) -> Option<M> {
        let Spot::Passed(slot) = spot else {
            return pop_and_shrink(&mut self.queue).map(|(_, message)| message);
        };
        let (label, message) = self.passed.entries.try_remove(slot)?;
        self.tables.iter_mut().for_each(|(mask, lines)| lines.remove(mask.apply(label), slot));
        if self.passed.forget(message.name()) {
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
    fn both_sides_agree_with_a_search_from_the_start() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut receives, mut messages) = (Receives::new(), Messages::new());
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
                            receives.remove((0, old)),
                            take_first(&mut plain_receives, |it| it.1 == old)
                        );
                        assert_eq!(
                            messages.remove((0, old)),
                            take_first(&mut plain_messages, |it| it.1 == old)
                        );
                    }
                    _ => {
                        let gone = plain_receives.extract_if(.., |(it, _)| it.sender == 1).map(|(_, id)| id);
                        assert_eq!(receives.remove_all(|it, _| it.sender == 1), gone.collect::<Vec<_>>());
                        messages.retain(|id| *id % 3 > 0);
                        plain_messages.retain(|(_, id)| id % 3 > 0);
                    }
                }
                assert_eq!(receives.is_empty(), plain_receives.is_empty());
                assert_eq!(messages.is_empty(), plain_messages.is_empty());
            }
        }
    }
}
