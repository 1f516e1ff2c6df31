//! Closing connections and shutting down, in which every module has a part.

use super::Engine;
use crate::error::Error;
use crate::events::Wakeup;
use crate::memory::Local;
use crate::peer_id::{PeerId, PeerIndex};
use crate::peers::CloseStage;
use crate::requests::RequestKey;

impl Engine {
    pub(crate) fn close(&mut self, endpoint: PeerId) -> RequestKey {
        if let Ok(peer) = self.cx.links.live(endpoint) {
            self.call(|engine| engine.send_before_closing(peer));
        }
        let request = self.call(|engine| engine.peers.close(endpoint, &mut engine.cx));
        let reason = self.cx.links.reason(endpoint);
        self.call(|engine| {
            engine.messaging.discard_bytes(endpoint, reason, &mut engine.transfers, &mut engine.cx)
        });
        request
    }

    /// Moves what is still waiting for a peer into its link, which takes nothing once the close has begun.
    pub(super) fn send_before_closing(&mut self, peer: PeerIndex) {
        self.messaging.send_queued(peer, &mut self.cx);
        self.transfers.report_accesses(peer, &mut self.cx);
    }

    /// Fails what waits for the application or for a peer, and closes every connection.
    pub(crate) fn begin_shutdown(&mut self, reason: Error) {
        if self.shutdown.is_some() {
            return;
        }
        self.shutdown = Some(reason.clone());
        self.cx.dependencies.fail_all(&reason, &mut self.cx.events);
        self.dispatch_events();
        for peer in self.cx.links.indices() {
            self.send_before_closing(peer);
        }
        self.call(|engine| engine.peers.shut_down(&reason, &mut engine.cx));
        self.call(|engine| engine.messaging.shut_down(&reason, &mut engine.transfers, &mut engine.cx));
        self.call(|engine| engine.rma.shut_down(&reason, &mut engine.cx));
        self.cx.events.request(Wakeup::Poll);
    }

    /// Whether the worker has shut down. If so, this frees what endpoints and requests that outlive it do not need.
    pub(crate) fn finish_shutdown(&mut self) -> bool {
        let Self { cx, peers, messaging, transfers, .. } = self;
        let is_idle = cx.links.len() == 0 && cx.copy_queues.is_idle() && !cx.events.has_blocking_calls();
        if self.shutdown.is_none() || !is_idle {
            return false;
        }
        messaging.clear();
        peers.take_changes();
        transfers.movers().iter_mut().for_each(|mover| mover.shut_down(cx));
        cx.copy_queues.clear();
        true
    }

    /// Whether a peer has accepted an invitation to make part of one of our copies, and is still at work on it.
    pub(crate) fn has_claimed_shares(&self) -> bool {
        self.transfers.has_claimed_shares()
    }

    /// Calls `try_quiesce` on every connection of a worker that is shutting down, and returns those through which its
    /// memory can still be touched.
    pub(crate) fn try_quiesce_all(&mut self) -> Vec<PeerId> {
        let busy: Vec<_> =
            self.cx.links.indices().into_iter().filter(|&peer| !self.try_quiesce(peer)).collect();
        busy.into_iter().map(|peer| self.cx.links[peer].id).collect()
    }

    /// Returns whether nobody can touch our memory through a closing connection any more, though the peer may still
    /// have some mapped. If that is because the peer is idle, this also fails the requests that waited for the peer,
    /// and finishes the revocations that did.
    pub(super) fn try_quiesce(&mut self, peer: PeerIndex) -> bool {
        if self.peers.close_stage(peer).is_none_or(|stage| stage == CloseStage::Stopping) {
            return false;
        } else if self.peers.is_peer_detached(peer) {
            return true;
        }
        let has_our_gpu_memory = self.cx.mappings.may_use_our_gpu(peer);
        let Some(access) = self.cx.links[peer].access() else {
            // Over a network, a peer reaches by itself only what it has mapped.
            return !has_our_gpu_memory;
        };
        if !access.is_peer_idle() {
            return false;
        }
        // The link may still hold answers for what the peer finished before it fell idle, and those requests must
        // succeed.
        self.drain_link(peer);
        self.fail_requests_out_of_reach(peer, |_| true);
        // Freeing GPU memory that another process has mapped is undefined, so such a region still waits for the peer.
        self.release_regions_out_of_reach(peer, |buffer| !buffer.is_exported());
        self.peers.stop_awaiting_idle_peer(peer);
        if self.shutdown.is_some() && !has_our_gpu_memory {
            self.call(|engine| engine.peers.note_peer_detached(peer, &mut engine.cx));
        }
        true
    }

    /// Stops the transfers, operations and messages of a connection that has begun to close.
    pub(super) fn stop_work_with(&mut self, peer: PeerIndex) {
        let Self { cx, messaging, rma, transfers, .. } = self;
        let Some(reason) = cx.links[peer].closing().cloned() else { return };
        transfers.close_peer(peer, &reason, cx);
        rma.close_peer(peer, &reason, transfers, cx);
        messaging.close_peer(peer, &reason, transfers, cx);
    }

    /// Schedules a close's next stage for the end of this round of progress. It cannot run sooner, since it may remove
    /// its link from among those being polled.
    pub(super) fn schedule_close(&mut self, peer: PeerIndex) {
        self.peers.mark_close_due(peer);
        self.cx.events.request(Wakeup::Poll);
    }

    /// Returns whether any close has advanced.
    pub(super) fn advance_closes(&mut self) -> bool {
        let mut has_advanced = false;
        for peer in self.peers.take_due_closes() {
            let stage = self.peers.close_stage(peer);
            self.call(|engine| engine.advance_close(peer));
            has_advanced |= self.peers.close_stage(peer) != stage;
        }
        has_advanced
    }

    fn advance_close(&mut self, peer: PeerIndex) {
        if self.peers.close_stage(peer) == Some(CloseStage::Stopping)
            && !self.transfers.has_local_work(peer)
            && !self.rma.has_local_work(peer)
            && !self.messaging.has_local_work(peer)
        {
            self.rma.forget_opened(peer);
            self.cx.mappings.unmap_all(peer, &self.cx.links, &mut self.cx.events);
            self.peers.enter_close_stage(peer, CloseStage::Unmapping, &mut self.cx);
            // Over a network the peer reaches only what it may have mapped, so the rest need not wait for its goodbye.
            if self.cx.links[peer].placement.over_tcp {
                self.fail_requests_out_of_reach(peer, |buffer| !buffer.is_exported());
                self.release_regions_out_of_reach(peer, |buffer| !buffer.is_exported());
            }
        }
        if self.peers.close_stage(peer) == Some(CloseStage::Unmapping) && !self.cx.mappings.is_unmapping(peer)
        {
            self.peers.enter_close_stage(peer, CloseStage::SaidGoodbye, &mut self.cx);
        }
        if self.peers.close_stage(peer).is_some() && self.peers.is_close_over(peer, &mut self.cx) {
            self.remove_peer(peer);
        }
    }

    /// Fails the operations and sends that wait for a closing peer, where it can no longer reach their buffers.
    fn fail_requests_out_of_reach(&mut self, peer: PeerIndex, is_out_of_reach: fn(&Local) -> bool) {
        self.call(|engine| engine.transfers.stop_awaiting(peer, is_out_of_reach, &mut engine.cx));
        self.call(|engine| engine.messaging.stop_awaiting(peer, is_out_of_reach, &mut engine.cx));
    }

    /// Finishes the revocations that wait for a closing peer, where it can no longer reach their buffers.
    fn release_regions_out_of_reach(&mut self, peer: PeerIndex, is_out_of_reach: fn(&Local) -> bool) {
        self.call(|engine| {
            engine.rma.stop_awaiting(peer, is_out_of_reach, &mut engine.transfers, &mut engine.cx)
        });
    }

    fn remove_peer(&mut self, peer: PeerIndex) {
        // What had wholly arrived is still delivered.
        self.drain_link(peer);
        self.fail_requests_out_of_reach(peer, |_| true);
        self.release_regions_out_of_reach(peer, |_| true);
        self.cx.links.end_input(peer);
        self.call(|engine| engine.messaging.end_input(peer, &mut engine.transfers, &mut engine.cx));

        let Self { cx, messaging, rma, transfers, .. } = self;
        messaging.remove_peer(peer, transfers, cx);
        rma.remove_peer(peer);
        transfers.remove_peer(peer, cx);
        cx.mappings.remove_peer(peer);
        // No event may name the index once it is free.
        self.dispatch_events();
        self.peers.remove(peer, &mut self.cx);
    }
}
