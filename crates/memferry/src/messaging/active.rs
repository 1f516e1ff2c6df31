//! Active messages that wait for their handlers to run.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::Arrival;
use crate::peer_id::PeerId;

#[derive(Default)]
pub(super) struct ActiveQueues {
    /// The ids that have a handler.
    handled: FxHashSet<u64>,
    ready: VecDeque<Arrival>,
    /// Those whose id has no handler yet.
    unhandled: VecDeque<Arrival>,
}

impl ActiveQueues {
    pub(super) fn push(&mut self, arrival: Arrival) {
        if self.handled.contains(&arrival.tag) { &mut self.ready } else { &mut self.unhandled }
            .push_back(arrival);
    }

    /// The id has a handler from now on. Returns whether any message was waiting for that.
    pub(super) fn accept(&mut self, id: u64) -> bool {
        self.handled.insert(id);
        let (accepted, rest): (VecDeque<_>, _) =
            self.unhandled.drain(..).partition(|arrival| arrival.tag == id);
        self.unhandled = rest;
        let has_any = !accepted.is_empty();
        self.ready.extend(accepted);
        has_any
    }

    #[inline]
    pub(super) fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn next_ready(&mut self) -> Option<Arrival> {
        self.ready.pop_front()
    }

    pub(super) fn remove_offer(&mut self, sender: PeerId, offer: u64) -> Option<Arrival> {
        let is_it = |arrival: &Arrival| arrival.peer == sender && arrival.payload.offer() == Some(offer);
        [&mut self.ready, &mut self.unhandled]
            .into_iter()
            .find_map(|queue| queue.remove(queue.iter().position(is_it)?))
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut Arrival) -> bool) {
        self.ready.retain_mut(&mut keep);
        self.unhandled.retain_mut(&mut keep);
    }
}
