//! Remote memory access: our regions and their revocation, the peers' regions that we opened, and gets, puts and atomics.

mod atomics;
mod checksummer;
mod checksums;
mod direct;
mod gathering;
mod indirect;
mod kept_launches;
mod opened;
mod operation;
mod operations;
mod plan;
mod prepared;
mod preview;
mod regions;
mod signals;

use std::sync::Arc;

use self::atomics::AtomicServer;
use self::checksummer::Checksummer;
pub(crate) use self::checksums::ChecksumCell;
use self::checksums::ChecksumServer;
pub(crate) use self::direct::{Position, land_puts};
use self::gathering::Gathering;
pub(crate) use self::indirect::LiveIds;
use self::opened::OpenedRegions;
use self::operation::Env;
pub(crate) use self::operation::{Action, Options};
pub(crate) use self::operations::NewOperation;
use self::operations::Operations;
pub(crate) use self::plan::{Entry, Plan, id_out_of_range};
pub(crate) use self::prepared::PreparedCell;
use self::regions::Regions;
use self::signals::Signals;
use crate::cx::Cx;
use crate::device::StreamEvent;
use crate::error::{Error, ErrorKind, Result};
use crate::events::TransferOutcome;
use crate::memory::Local;
use crate::metrics::Metrics;
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::frame::{Frame, Place, Rights};
use crate::protocol::sealed::{ANY_WORKER, Key, RegionId};
use crate::protocol::shape::Direction;
use crate::requests::RequestKey;
use crate::transfers::Transfers;

fn stale_key() -> Error {
    let message = "the remote region was revoked, so its key is stale; its owner has revoked it, or has let it be \
        dropped or garbage-collected";
    Error::new(ErrorKind::Revoked, message)
}

#[derive(Default)]
pub(crate) struct Rma {
    regions: Regions,
    opened: OpenedRegions,
    operations: Operations,
    gathering: PeerTable<Gathering>,
    atomics: AtomicServer,
    signals: Signals,
    checksummer: Checksummer,
    checksums: ChecksumServer,
}

impl Rma {
    /// The operations, and what they work with.
    fn split<'a>(
        &'a mut self,
        transfers: &'a mut Transfers,
        cx: &'a mut Cx,
    ) -> (&'a mut Operations, Env<'a>) {
        let Self { regions, opened, operations, checksummer, .. } = self;
        (operations, Env { regions, opened, checksummer, transfers, cx })
    }

    pub(crate) fn register(
        &mut self,
        id: RegionId,
        parts: Arc<[Arc<Local>]>,
        rights: Rights,
        writable: bool,
    ) {
        self.regions.register(id, parts, rights, writable);
    }

    /// Sets the fields that concern regions: all of ours, or those that one peer has been shown.
    pub(crate) fn fill_metrics(&self, peer: Option<PeerIndex>, metrics: &mut Metrics) {
        for buffer in self.regions.buffers(peer) {
            metrics.registered_bytes += buffer.length;
            if buffer.pinned_by().is_some() {
                metrics.pinned_bytes += buffer.length;
            }
        }
    }

    pub(crate) fn lease(&mut self, parent: RegionId, id: RegionId, rights: Rights) {
        self.regions.lease(parent, id, rights);
    }

    /// Revokes a region or lease, unless that has begun. The request, if there is one, finishes when it is over.
    pub(crate) fn revoke(
        &mut self,
        id: RegionId,
        request: Option<RequestKey>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        self.regions.live_with_leases(id).for_each(|key| self.signals.remove_region(key, cx));
        self.regions.revoke(id, request, transfers, cx);
        let (operations, mut env) = self.split(transfers, cx);
        operations.stop_on_local_region(id, &mut env);
    }

    /// Sets a signal of one of our regions or leases, after the application's work on a stream if there is any.
    pub(crate) fn set_signal(
        &mut self,
        id: RegionId,
        signal: u64,
        after: Option<StreamEvent>,
        cx: &mut Cx,
    ) -> RequestKey {
        self.signals.set_own((id, signal), after, &self.regions, cx)
    }

    pub(crate) fn handle_deferred_signal(&mut self, id: u64, result: Result<()>, cx: &mut Cx) {
        self.signals.handle_stream_passed(id, result, &self.regions, cx);
    }

    pub(crate) fn await_signal(&mut self, id: RegionId, signal: u64, cx: &mut Cx) -> Result<RequestKey> {
        self.signals.await_own(id, signal, &self.regions, cx)
    }

    /// Fails the application's waits for signals. Everything else ends with its connection.
    pub(crate) fn shut_down(&mut self, reason: &Error, cx: &mut Cx) {
        self.signals.shut_down(reason, cx);
    }

    /// The peers that the revocation with this request waits for.
    pub(crate) fn holders_of(&self, request: RequestKey) -> Vec<PeerIndex> {
        self.regions.revoked_by(request).map_or_else(Vec::new, |id| self.peers_holding(id))
    }

    /// Whether the request is a revocation, whose memory neither we nor any peer can touch any more.
    pub(crate) fn is_quiesced(&mut self, request: RequestKey, transfers: &Transfers, cx: &mut Cx) -> bool {
        self.regions.revoked_by(request).is_some_and(|id| self.regions.report_quiesced(id, transfers, cx))
    }

    fn peers_holding(&self, id: RegionId) -> Vec<PeerIndex> {
        let mut peers = self.regions.holders(id);
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// A part of one of our regions that a peer names, with what the peer may do to it.
    pub(crate) fn target(&self, place: Place, direction: Direction) -> Result<(Arc<Local>, Rights)> {
        self.regions.target(place, direction)
    }

    /// Keeps the revocation of one of our regions from finishing, while we copy for a peer.
    pub(crate) fn hold(&mut self, id: RegionId) {
        self.regions.hold(id);
    }

    pub(crate) fn release(&mut self, id: RegionId, transfers: &mut Transfers, cx: &mut Cx) {
        self.regions.release(id, transfers, cx);
    }

    pub(crate) fn open(&mut self, endpoint: PeerId, key: &Key, cx: &mut Cx) -> Result<()> {
        let peer = cx.links.live(endpoint)?;
        if cx.links[peer].worker.is_some_and(|worker| ![worker, ANY_WORKER].contains(&key.worker)) {
            let message =
                "the key is for another worker's region; if the peer restarted, ask it for a new key";
            return Err(Error::new(ErrorKind::InvalidKey, message));
        }
        self.opened.add_user(peer, key.region, cx);
        Ok(())
    }

    /// The application has dropped a handle that `open` gave it.
    pub(crate) fn close(&mut self, endpoint: PeerId, region: RegionId, cx: &mut Cx) {
        if let Ok(peer) = cx.links.live(endpoint) {
            self.opened.remove_user(peer, region, cx);
        }
    }

    pub(crate) fn submit(
        &mut self,
        new: NewOperation,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> Result<RequestKey> {
        let (operations, mut env) = self.split(transfers, cx);
        operations.submit(new, &mut env)
    }

    pub(crate) fn fence(&mut self, peer: PeerIndex, transfers: &mut Transfers, cx: &mut Cx) {
        land_puts();
        self.start_gathered_puts(peer, transfers, cx);
        let (operations, mut env) = self.split(transfers, cx);
        operations.fence(peer, &mut env);
    }

    /// `Event::OperationsFlushed` follows, once all earlier operations have finished.
    pub(crate) fn flush(
        &mut self,
        peer: PeerIndex,
        request: RequestKey,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        land_puts();
        self.start_gathered_puts(peer, transfers, cx);
        let (operations, mut env) = self.split(transfers, cx);
        operations.flush(peer, request, &mut env);
    }

    /// Stops the batch that this operation prepared. The request finishes when that touches nothing any more.
    pub(crate) fn close_prepared(
        &mut self,
        id: u64,
        request: RequestKey,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let (operations, mut env) = self.split(transfers, cx);
        operations.stop_all([id], &Error::new(ErrorKind::Closed, "the prepared batch was closed"), &mut env);
        operations.prepared.await_stop(id, request, &mut env);
    }

    pub(crate) fn handle_prepared_unblocked(&mut self, id: u64, transfers: &mut Transfers, cx: &mut Cx) {
        let (operations, mut env) = self.split(transfers, cx);
        operations.prepared.handle_unblocked(id, &mut env);
    }

    pub(crate) fn handle_prepared_stopped(&mut self, id: u64, transfers: &mut Transfers, cx: &mut Cx) {
        let (operations, mut env) = self.split(transfers, cx);
        operations.prepared.handle_stopped(id, &mut env);
    }

    pub(crate) fn handle_ids_fetched(&mut self, id: u64, transfers: &mut Transfers, cx: &mut Cx) {
        let (operations, mut env) = self.split(transfers, cx);
        operations.handle_ids_fetched(id, &mut env);
    }

    /// See `Checksummer::handle_progress`.
    pub(crate) fn handle_sum_advanced(
        &mut self,
        job: u64,
        thread: Option<usize>,
        result: Result<()>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let Some(checksums) = self.checksummer.handle_progress(job, thread, result, cx) else { return };
        if self.checksums.has_job(job) {
            for region in self.checksums.finish(job, checksums, cx) {
                self.regions.release(region, transfers, cx);
            }
        } else {
            let (operations, mut env) = self.split(transfers, cx);
            operations.handle_summed(job, checksums, &mut env);
        }
    }

    /// The operation, or the wait for a signal, fails with this error once nothing touches its buffers.
    pub(crate) fn stop(&mut self, id: u64, error: Error, transfers: &mut Transfers, cx: &mut Cx) {
        self.signals.end_wait(id, Err(error.clone()), cx);
        let (operations, mut env) = self.split(transfers, cx);
        operations.stop_all([id], &error, &mut env);
    }

    pub(crate) fn handle_segment_mapped(&mut self, peer: PeerIndex, transfers: &mut Transfers, cx: &mut Cx) {
        self.opened.handle_segment_mapped(peer, cx);
        let (operations, mut env) = self.split(transfers, cx);
        operations.advance(peer, &mut env);
    }

    pub(crate) fn handle_stream_passed(&mut self, id: u64, transfers: &mut Transfers, cx: &mut Cx) {
        let (operations, mut env) = self.split(transfers, cx);
        operations.handle_stream_passed(id, &mut env);
    }

    pub(crate) fn handle_transfer_done(
        &mut self,
        id: u64,
        outcome: TransferOutcome,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let (operations, mut env) = self.split(transfers, cx);
        operations.handle_transfer_done(id, outcome, &mut env);
    }

    pub(crate) fn handle_deregistered(&mut self, id: RegionId, transfers: &mut Transfers, cx: &mut Cx) {
        self.regions.finish_revocation(id, transfers, cx);
    }

    pub(crate) fn handle_atomic_applied(&mut self, token: u64, transfers: &mut Transfers, cx: &mut Cx) {
        if let Some(region) = self.atomics.finish(token, cx) {
            self.regions.release(region, transfers, cx);
        }
    }

    pub(crate) fn handle_frame(
        &mut self,
        peer: PeerIndex,
        frame: Frame,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> Result<()> {
        match frame {
            Frame::Open(region) => self.regions.handle_open(peer, region, cx),
            Frame::Released(region) => self.regions.handle_released(peer, region, transfers, cx),
            Frame::Confirm { operation } => cx.post(peer, &Frame::Confirmed { operation }),
            Frame::Atomic { operation, place, offset, update } => {
                self.atomics.handle_request(peer, operation, (place, offset, update), &mut self.regions, cx)
            }
            Frame::Opened { region, info } => {
                self.opened.handle_opened(peer, region, info, cx)?;
                let (operations, mut env) = self.split(transfers, cx);
                operations.advance(peer, &mut env);
            }
            Frame::Revoke { region, serial, extents } => {
                let ids = self.opened.handle_revoke(peer, region, serial, extents, cx);
                let (operations, mut env) = self.split(transfers, cx);
                operations.stop_all(ids, &stale_key(), &mut env);
                env.transfers.handle_revocation(peer, env.cx);
                operations.prepared.handle_revocation(peer, &mut env);
            }
            Frame::AwaitSignal { operation, region, signal } => {
                self.signals.handle_await((peer, operation), (region, signal), &self.regions, cx)?
            }
            Frame::SetSignal { operation, region, signal } => {
                self.signals.handle_set((peer, operation), (region, signal), &self.regions, cx)
            }
            Frame::Sum { operation, items } => self.checksums.handle_request(
                (peer, operation),
                items,
                (&mut self.regions, &mut self.checksummer),
                cx,
            )?,
            Frame::Abandon { operation } => {
                self.signals.handle_abandon(peer, operation);
                self.checksums.handle_abandon(peer, operation, &mut self.checksummer, cx);
            }
            Frame::Confirmed { operation }
            | Frame::Fetched { operation, .. }
            | Frame::Signalled { operation, .. }
            | Frame::Summed { operation, .. } => {
                let (operations, mut env) = self.split(transfers, cx);
                operations.handle_answer(peer, operation, frame, &mut env)?;
            }
            _ => debug_assert!(false, "the frame is not for Rma"),
        }
        Ok(())
    }

    /// Fails the operations on a connection that has begun to close.
    pub(crate) fn close_peer(
        &mut self,
        peer: PeerIndex,
        error: &Error,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        self.signals.close_peer(peer);
        self.checksums.close_peer(peer, &mut self.checksummer, cx);
        self.gathering[peer].fail(error, cx);
        let (operations, mut env) = self.split(transfers, cx);
        operations.stop_all(operations.ids_of(peer), error, &mut env);
        operations.prepared.close_peer(peer, error, &mut env);
    }

    /// Whether a prepared batch or a sum may still touch memory for this connection. When that ends on one that is
    /// closing, `Event::CloseMayAdvance` follows.
    pub(crate) fn has_local_work(&self, peer: PeerIndex) -> bool {
        self.operations.prepared.has_any(peer) || self.checksummer.has_jobs(peer)
    }

    /// Forgets the regions of a closing peer, which we no longer touch.
    pub(crate) fn forget_opened(&mut self, peer: PeerIndex) {
        self.opened.remove_peer(peer);
    }

    /// Stops waiting for a closing peer to release those of our regions that it can no longer reach.
    pub(crate) fn stop_awaiting(
        &mut self,
        peer: PeerIndex,
        is_out_of_reach: impl Fn(&Local) -> bool,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        self.regions.stop_awaiting(peer, is_out_of_reach, transfers, cx);
    }

    pub(crate) fn remove_peer(&mut self, peer: PeerIndex) {
        self.operations.remove_peer(peer);
        self.gathering.remove(peer);
        self.regions.remove_peer(peer);
    }

    /// Returns whether it needs another sweep.
    pub(crate) fn sweep(&mut self, cx: &Cx) -> bool {
        self.warn_of_stalls(cx) | self.opened.sweep(cx.now())
    }

    /// Names the peers that stall a revocation, once for each. It returns whether any may yet need that.
    fn warn_of_stalls(&mut self, cx: &Cx) -> bool {
        let (stalled, any_left) = self.regions.take_stalled(cx);
        let mut peers: Vec<_> = stalled.into_iter().flat_map(|id| self.peers_holding(id)).collect();
        peers.sort_unstable();
        peers.dedup();
        for peer in peers {
            log!(
                WARN,
                "a revocation has waited {} s for {}; the memory stays held until that peer answers or dies",
                regions::STALL.as_secs(),
                cx.links.label(cx.links[peer].id),
            );
        }
        any_left
    }
}

#[cfg(test)]
mod tests;
