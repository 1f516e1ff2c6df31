//! How far each closing connection has come.
//!
//! Each side stops its jobs, waits for its GPU, drops its mappings, and only then says goodbye. So a goodbye, or the
//! process's exit, proves that the peer touches nothing of ours any more. A timeout proves nothing.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::peer_id::PeerIndex;
use crate::requests::RequestKey;

/// Our side of a close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CloseStage {
    /// Copies that touch the peer's memory are still running.
    Stopping,
    /// The peer's GPU memory is being unmapped.
    Unmapping,
    SaidGoodbye,
}

pub(super) struct Close {
    pub(super) stage: CloseStage,
    /// The peer can no longer touch our memory, and has no GPU memory of ours mapped.
    pub(super) is_peer_detached: bool,
    /// Our application asked for this close, and buffers are still held for a peer that may turn out to be idle.
    pub(super) awaits_idle_peer: bool,
    /// The end of the peer's TCP stream has been acted on.
    pub(super) has_hung_up: bool,
    /// When the peer's socket closed without a goodbye, while its kernels may still be running.
    pub(super) dying_since: Option<Instant>,
    /// The application's requests that finish when the connection is removed.
    pub(super) requests: Vec<RequestKey>,
}

#[derive(Default)]
pub(super) struct Closes {
    closes: FxHashMap<PeerIndex, Close>,
    /// The closes that may be able to advance. One may be listed more than once.
    due: Vec<PeerIndex>,
}

impl Closes {
    pub(super) fn begin(&mut self, peer: PeerIndex, has_link: bool) {
        let close = Close {
            stage: CloseStage::Stopping,
            is_peer_detached: !has_link,
            awaits_idle_peer: false,
            has_hung_up: false,
            dying_since: None,
            requests: Vec::new(),
        };
        self.closes.insert(peer, close);
    }

    pub(super) fn get(&self, peer: PeerIndex) -> Option<&Close> {
        self.closes.get(&peer)
    }

    pub(super) fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut Close> {
        self.closes.get_mut(&peer)
    }

    pub(super) fn remove(&mut self, peer: PeerIndex) -> Option<Close> {
        self.closes.remove(&peer)
    }

    pub(super) fn peers_where(&self, is_chosen: impl Fn(&Close) -> bool) -> Vec<PeerIndex> {
        self.closes.iter().filter(|(_, close)| is_chosen(close)).map(|(&peer, _)| peer).collect()
    }

    pub(super) fn mark_due(&mut self, peer: PeerIndex) {
        if self.closes.contains_key(&peer) && self.due.last() != Some(&peer) {
            self.due.push(peer);
        }
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn take_due(&mut self) -> Vec<PeerIndex> {
        std::mem::take(&mut self.due)
    }
}
