//! What is remembered of the connections that have begun to close.

use std::collections::BTreeMap;

use super::PeerLink;
use crate::counters::{Counters, TransferCounts};
use crate::error::Error;
use crate::peer_id::PeerId;
use crate::peer_info::PeerInfo;

/// How many connections are remembered one by one.
const MAX_HISTORY: usize = 1 << 16;

pub(super) struct Closed {
    pub(super) reason: Error,
    pub(super) peer: Option<PeerInfo>,
    /// The final `Metrics::counters` and `Metrics::served`. They are empty until the connection is removed.
    pub(super) counters: Vec<Counters>,
    pub(super) served: Vec<Counters>,
}

#[derive(Default)]
pub(super) struct History {
    closed: BTreeMap<PeerId, Closed>,
    /// The total of every connection that has been removed.
    counts: TransferCounts,
}

impl History {
    pub(super) fn note_closing(&mut self, link: &PeerLink, reason: Error) {
        let closed = Closed { reason, peer: link.peer_info(), counters: Vec::new(), served: Vec::new() };
        self.closed.insert(link.id, closed);
        if self.closed.len() > MAX_HISTORY {
            self.closed.pop_first();
        }
    }

    pub(super) fn note_removed(&mut self, link: &PeerLink) {
        let counts = link.counts();
        self.counts.merge(&counts);
        if let Some(closed) = self.closed.get_mut(&link.id) {
            closed.counters = counts.own.counters();
            closed.served = counts.served.counters();
        }
    }

    pub(super) fn amend_reason(&mut self, id: PeerId, reason: Error) {
        self.closed.entry(id).and_modify(|closed| closed.reason = reason);
    }

    pub(super) fn get(&self, id: PeerId) -> Option<&Closed> {
        self.closed.get(&id)
    }

    pub(super) fn counts(&self) -> &TransferCounts {
        &self.counts
    }
}
