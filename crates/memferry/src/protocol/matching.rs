//! Pairing tagged messages with receives: on both sides, the oldest that fits wins.

use std::collections::VecDeque;

#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    /// 0 for any.
    pub(crate) sender: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub(crate) tag: u64,
    pub(crate) sender: u64,
}

impl Pattern {
    #[inline]
    fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & self.mask == 0 && (self.sender == 0 || self.sender == label.sender)
    }
}

/// Receives `R` that wait for a message, and messages `M` that wait for a receive.
pub(crate) struct Matcher<R, M> {
    receives: VecDeque<(Pattern, R)>,
    messages: VecDeque<(Label, M)>,
}

impl<R, M> Matcher<R, M> {
    pub(crate) fn new() -> Self {
        Self { receives: VecDeque::new(), messages: VecDeque::new() }
    }

    #[inline]
    pub(crate) fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    #[inline]
    pub(crate) fn push_receive(&mut self, pattern: Pattern, receive: R) {
        self.receives.push_back((pattern, receive));
    }

    pub(crate) fn push_message(&mut self, label: Label, message: M) {
        self.messages.push_back((label, message));
    }

    /// The receive that a message matches, and its place for `take_receive_at`.
    #[inline]
    pub(crate) fn find_receive(&self, label: Label) -> Option<(usize, &R)> {
        let index = self.receives.iter().position(|(pattern, _)| pattern.accepts(label))?;
        Some((index, &self.receives[index].1))
    }

    #[inline]
    pub(crate) fn take_receive_at(&mut self, index: usize) -> Option<R> {
        if index == 0 { self.receives.pop_front() } else { self.receives.remove(index) }
            .map(|(_, receive)| receive)
    }

    pub(crate) fn take_receive(&mut self, label: Label) -> Option<R> {
        self.take_receive_at(self.find_receive(label)?.0)
    }

    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }

    #[inline]
    pub(crate) fn take_message(&mut self, pattern: Pattern) -> Option<M> {
        take_first(&mut self.messages, |(label, _)| pattern.accepts(*label)).map(|(_, message)| message)
    }

    pub(crate) fn peek_message(&self, pattern: Pattern) -> Option<&M> {
        self.messages.iter().find(|(label, _)| pattern.accepts(*label)).map(|(_, message)| message)
    }

    pub(crate) fn remove_receive(&mut self, chosen: impl Fn(&R) -> bool) -> Option<R> {
        take_first(&mut self.receives, |(_, receive)| chosen(receive)).map(|(_, receive)| receive)
    }

    pub(crate) fn remove_receives(&mut self, chosen: impl Fn(&Pattern) -> bool) -> Vec<R> {
        let (removed, kept): (VecDeque<_>, _) =
            self.receives.drain(..).partition(|(pattern, _)| chosen(pattern));
        self.receives = kept;
        removed.into_iter().map(|(_, receive)| receive).collect()
    }

    pub(crate) fn retain_messages(&mut self, mut keep: impl FnMut(&mut M) -> bool) {
        self.messages.retain_mut(|(_, message)| keep(message));
    }
}

#[inline]
fn take_first<T>(queue: &mut VecDeque<T>, chosen: impl Fn(&T) -> bool) -> Option<T> {
    if chosen(queue.front()?) { queue.pop_front() } else { queue.remove(queue.iter().position(chosen)?) }
}
