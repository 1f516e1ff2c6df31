//! How many requests are pending or have failed, and how long they took: for the worker, and for each connection.

use std::time::Duration;

use crate::error::ErrorKind;
use crate::metrics::{Histogram, Metrics};
use crate::peer_id::{PeerId, PeerTable};

#[derive(Default)]
struct Counts {
    pending: u64,
    failures: Vec<(ErrorKind, u64)>,
    durations: Histogram,
}

impl Counts {
    fn count_failure(&mut self, kind: ErrorKind) {
        match self.failures.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, count)) => *count += 1,
            None => self.failures.push((kind, 1)),
        }
    }

    fn fill(&self, metrics: &mut Metrics) {
        metrics.pending_requests = self.pending;
        metrics.failures = self.failures.clone();
        metrics.durations = self.durations.clone();
    }
}

#[derive(Default)]
pub(crate) struct Statistics {
    worker: Counts,
    /// By connection index. An index is reused, so each entry records which connection it counts.
    peers: PeerTable<Option<(PeerId, Box<Counts>)>>,
}

impl Statistics {
    #[inline(always)]
    pub(super) fn count_started(&mut self) {
        self.worker.pending += 1;
    }

    #[inline(always)]
    pub(super) fn count_finished(&mut self) {
        self.worker.pending -= 1;
    }

    pub(super) fn count_started_for_peer(&mut self, peer: PeerId) {
        if let Some(counts) = self.counts_of(peer) {
            counts.pending += 1;
        }
    }

    pub(super) fn count_finished_for_peer(&mut self, peer: PeerId) {
        if let Some(counts) = self.counts_of(peer) {
            counts.pending -= 1;
        }
    }

    pub(crate) fn count_failure(&mut self, peer: PeerId, kind: ErrorKind) {
        self.worker.count_failure(kind);
        if let Some(counts) = self.counts_of(peer) {
            counts.count_failure(kind);
        }
    }

    pub(super) fn record_duration(&mut self, peer: PeerId, duration: Duration) {
        self.worker.durations.record(duration);
        if let Some(counts) = self.counts_of(peer) {
            counts.durations.record(duration);
        }
    }

    /// Sets the fields that concern requests.
    pub(crate) fn fill_for_worker(&self, metrics: &mut Metrics) {
        self.worker.fill(metrics);
    }

    pub(crate) fn fill_for_peer(&self, peer: PeerId, metrics: &mut Metrics) {
        if let Some((_, counts)) = self.peers[peer.index()].as_ref().filter(|(id, _)| *id == peer) {
            counts.fill(metrics);
        }
    }

    /// `None` for `PeerId::NOBODY`, and for a connection whose index a later one has taken.
    fn counts_of(&mut self, peer: PeerId) -> Option<&mut Counts> {
        if peer == PeerId::NOBODY {
            return None;
        }
        let entry = &mut self.peers[peer.index()];
        if entry.as_ref().is_none_or(|(id, _)| *id < peer) {
            *entry = Some((peer, Box::default()));
        }
        entry.as_mut().filter(|(id, _)| *id == peer).map(|(_, counts)| &mut **counts)
    }
}
