//! Active messages that wait for their handlers to run.

use rustc_hash::FxHashSet;

use super::Arrival;
use crate::peer_id::PeerId;
use crate::protocol::matching::{Messages, Pattern};

#[derive(Default)]
pub(super) struct ActiveQueues {
    /// The ids that have a handler.
    handled: FxHashSet<u64>,
    /// A default handler takes every other id.
    handles_all: bool,
    ready: Messages<Arrival>,
    /// The messages whose id has no handler yet.
    unhandled: Messages<Arrival>,
}

impl ActiveQueues {
    pub(super) fn push(&mut self, arrival: Arrival) {
        let is_handled = self.handles_all || self.handled.contains(&arrival.tag);
        let queue = if is_handled { &mut self.ready } else { &mut self.unhandled };
        queue.push(arrival.label(), arrival);
    }

    /// The id, or with `None` every id, has a handler from now on. Returns whether any message was waiting for that.
    pub(super) fn accept(&mut self, id: Option<u64>) -> bool {
        self.handled.extend(id);
        self.handles_all |= id.is_none();
        let pattern = id.map_or(Pattern::ANY, |tag| Pattern { tag, mask: u64::MAX, sender: 0 });
        let ready_before = self.ready.len();
        while let Some(arrival) = self.unhandled.take(pattern) {
            self.ready.push(arrival.label(), arrival);
        }
        self.ready.len() > ready_before
    }

    #[inline]
    pub(super) fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn next_ready(&mut self) -> Option<Arrival> {
        self.ready.take(Pattern::ANY)
    }

    pub(super) fn remove_offer(&mut self, sender: PeerId, offer: u64) -> Option<Arrival> {
        self.ready.remove((sender.0, offer)).or_else(|| self.unhandled.remove((sender.0, offer)))
    }

    pub(super) fn retain_from(&mut self, sender: PeerId, mut keep: impl FnMut(&mut Arrival) -> bool) {
        self.ready.retain_from(sender.0, &mut keep);
        self.unhandled.retain_from(sender.0, &mut keep);
    }

    pub(super) fn clear(&mut self) {
        (self.ready, self.unhandled) = Default::default();
    }
}
