//! Handing each frame and each event to the module that handles it.

use std::sync::Arc;

use super::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Dependent, Deregistered, Event, Launcher, PathFailure, TransferOwner};
use crate::memory::Local;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{CopyRequest, Frame, Rights, Target, WindowRequest};
use crate::protocol::select::PathKind;
use crate::protocol::shape::Direction;

/// Whether a connection that is closing still takes this frame. The others ask for work, which it does not take on.
fn is_taken_while_closing(frame: &Frame) -> bool {
    use Frame::*;
    matches!(
        frame,
        VmRights(_)
            | Message { .. }
            | Bytes { .. }
            | Notify(_)
            | Settle { .. }
            | Flushed
            | Fetched { .. }
            | Released(_)
            | Copied { .. }
            | Accessed { .. }
    )
}

impl Engine {
    /// An error is the peer's violation of the protocol.
    pub(super) fn dispatch_frame(&mut self, peer: PeerIndex, frame: Frame) -> Result<()> {
        use Frame::*;
        let Self { cx, messaging, rma, transfers, .. } = self;
        if cx.links[peer].closing().is_some() && !is_taken_while_closing(&frame) {
            return Ok(());
        }
        match frame {
            VmRights(rights) => cx.links[peer].placement.peer_vm = rights,
            Heartbeat => {}
            Ping => cx.post(peer, &Pong),
            Ports { reached_at, ports } => self.peers.handle_ports(peer, reached_at, ports, cx),
            LaneOpened { lane } => self.peers.handle_lane_opened(peer, lane, cx),
            Unneeded => {
                let has_unread_bytes = messaging.has_unread_bytes(cx.links[peer].id);
                self.peers.handle_unneeded(peer, has_unread_bytes, cx)
            }
            Kept => self.peers.handle_kept(peer, cx),
            Message { .. }
            | Bytes { .. }
            | Ready { .. }
            | Withdraw { .. }
            | Settle { .. }
            | Notify(_)
            | Demand { .. }
            | Supply { .. }
            | Flush
            | Flushed
            | Credit { .. } => messaging.handle_frame(peer, frame, transfers, cx)?,
            Open(_)
            | Opened { .. }
            | Revoke { .. }
            | Released(_)
            | Confirm { .. }
            | Confirmed { .. }
            | Atomic { .. }
            | Fetched { .. }
            | AwaitSignal { .. }
            | SetSignal { .. }
            | Signalled { .. }
            | Sum { .. }
            | Summed { .. }
            | Abandon { .. } => rma.handle_frame(peer, frame, transfers, cx)?,
            ForgetSegment { .. } | AskDescriptor { .. } | DescriptorSent { .. } | Unmap { .. } => {
                cx.mappings.handle_frame(peer, frame, &mut cx.links, &mut cx.events)?
            }
            Copy(request) => self.serve_copy(peer, request)?,
            Share { claim, request, .. } => {
                if let Some(request) = transfers.handle_share(peer, claim, request, cx) {
                    self.serve_copy(peer, request)?;
                    // Peers share GPU copies in a ping-pong, so no further copy will come to join this launch.
                    self.cx.copy_queues.start_held_copies(&mut self.cx.events);
                }
            }
            OpenWindows(request) => self.open_windows(peer, request)?,
            // The rest are about jobs, or are a mover's own.
            frame => transfers.handle_frame(peer, frame, cx)?,
        }
        Ok(())
    }

    /// Handles the queued events, and those that they cause, and notes what work is left.
    #[inline(never)]
    pub(crate) fn dispatch_events(&mut self) {
        while let Some(event) = self.cx.events.pop() {
            self.dispatch_event(event);
        }
        self.has_background_work =
            self.has_gpu_work() || self.transfers.has_work() || !self.cx.copy_threads.is_idle();
        self.has_work_besides_links = self.has_background_work
            || self.transfers.has_invitations()
            || self.peers.has_due_closes()
            || self.cx.events.has_blocking_calls();
    }

    fn dispatch_event(&mut self, event: Event) {
        let Self { cx, peers, messaging, rma, transfers, .. } = self;
        match event {
            Event::Connected(peer) => {
                transfers.movers().iter_mut().for_each(|mover| mover.add_peer(peer, cx));
                messaging.add_peer(peer, cx);
            }
            Event::Closing(peer) => self.stop_work_with(peer),
            Event::InputEnded(peer) => messaging.end_input(peer, transfers, cx),
            Event::CloseMayAdvance(peer) => self.schedule_close(peer),
            Event::PathFailed(peer, failure) => self.handle_path_failure(peer, failure),
            Event::LanesWanted(peer, count) => peers.open_lanes(peer, count, cx),
            Event::LinkMemoryCreated => peers.handle_link_memory_created(cx),
            Event::LinkPrepared(id) => peers.handle_link_prepared(id, cx),
            Event::LinkFreed(id) => {
                peers.handle_link_freed(id, cx);
                if self.shutdown.is_some() {
                    // The service thread finishes the shutdown.
                    cx.alarm.set();
                }
            }

            Event::Sent(request, result) => cx.requests.finish(request, result),
            Event::Mappings(event) => cx.mappings.handle_event(event, &mut cx.links, &mut cx.events),
            Event::SegmentMapped(id) => {
                if let Some(peer) = cx.links.find(id) {
                    cx.links[peer].shm().inspect(|link| link.make_room_for_descriptor());
                    transfers.handle_segment_mapped(peer, cx);
                    rma.handle_segment_mapped(peer, transfers, cx);
                }
            }
            Event::QueueSupplied { context } => cx.copy_queues.handle_supplies(context, &mut cx.events),
            Event::Launched(Launcher::Sum(job), result) => {
                rma.handle_sum_advanced(job, None, result, transfers, cx)
            }
            Event::Launched(launcher, result) => transfers.handle_launch(launcher, result, cx),
            Event::StreamPassed(Dependent::Operation(id), Ok(())) => {
                rma.handle_stream_passed(id, transfers, cx)
            }
            Event::StreamPassed(Dependent::Operation(id), Err(error)) => rma.stop(id, error, transfers, cx),
            Event::StreamPassed(Dependent::Signal(id), result) => rma.handle_deferred_signal(id, result, cx),
            Event::StreamPassed(dependent, result) => {
                messaging.handle_stream_passed(dependent, result, transfers, cx)
            }

            Event::MoverUnblocked(kind, token) => {
                transfers.movers().of_kind(kind).handle_unblocked(token, cx)
            }
            Event::TaskDone(kind, token, outcome) => {
                transfers.movers().of_kind(kind).handle_task(token, outcome, cx)
            }
            Event::HandlesFetched(job) => transfers.resume_with_handles(job, cx),
            Event::JobDone(job, outcome) => transfers.handle_job_done(job, outcome, cx),
            Event::TransferDone(TransferOwner::Operation(id), outcome) => {
                rma.handle_transfer_done(id, outcome, transfers, cx)
            }
            Event::TransferDone(owner, outcome) => {
                messaging.handle_transfer_done(owner, outcome.result, transfers, cx)
            }
            Event::CopyServed(peer, targets) => {
                for target in targets {
                    match target {
                        Target::Region(place) => rma.release(place.region, transfers, cx),
                        Target::Offer(offer) => messaging.release_offer(peer, offer),
                    }
                }
            }
            Event::Landed { peer, request, report, notification } => {
                messaging.notify(peer, notification, request, report, cx)
            }
            Event::GatheredPutsDone(peer) => rma.handle_gathered_puts_done(peer, transfers, cx),
            Event::OperationsFlushed(peer, request) => messaging.flush(peer, request, cx),
            Event::Deregistered(Deregistered::Region(id)) => rma.handle_deregistered(id, transfers, cx),
            Event::Deregistered(Deregistered::Offer(peer, offer)) => {
                messaging.handle_deregistered(peer, offer, cx)
            }
            Event::AtomicApplied(token) => rma.handle_atomic_applied(token, transfers, cx),
            Event::OfferDownloaded(peer, offer) => {
                messaging.handle_offer_downloaded(peer, offer, transfers, cx)
            }
            Event::IdsFetched(id) => rma.handle_ids_fetched(id, transfers, cx),
            Event::SumAdvanced { job, thread } => rma.handle_sum_advanced(job, thread, Ok(()), transfers, cx),
            Event::PreparedUnblocked(id) => rma.handle_prepared_unblocked(id, transfers, cx),
            Event::PreparedStopped(id) => rma.handle_prepared_stopped(id, transfers, cx),

            Event::Panicked => self.fail("a helper thread"),
        }
    }

    /// Shuts the worker down after a panic in one of its threads. Buffers that a peer can reach stay held.
    pub(crate) fn fail(&mut self, culprit: &str) {
        if self.shutdown.is_none() {
            let message =
                format!("the worker has failed, because {culprit} panicked; this is a bug in memferry");
            log!(ERROR, "{message}");
            self.begin_shutdown(Error::new(ErrorKind::System, message));
        }
    }

    /// Starts a copy that a peer asks for. `rma` or `messaging` checks and holds each buffer, and `transfers` copies.
    pub(super) fn serve_copy(&mut self, peer: PeerIndex, request: CopyRequest) -> Result<()> {
        self.transfers.check_request(peer, &request, &self.cx)?;
        let buffer_of = |target| self.buffer_of(peer, target, request.direction).map(|(buffer, _)| buffer);
        let buffers = request.items.iter().map(|item| buffer_of(item.target)).collect();
        for target in self.transfers.serve(peer, request, buffers, &mut self.cx)? {
            match target {
                Target::Region(place) => self.rma.hold(place.region),
                Target::Offer(offer) => self.messaging.hold_offer(peer, offer),
            }
        }
        Ok(())
    }

    fn open_windows(&mut self, peer: PeerIndex, request: WindowRequest) -> Result<()> {
        let buffers =
            request.targets.iter().map(|&target| self.buffer_of(peer, target, request.direction)).collect();
        self.transfers.movers().of_kind(PathKind::Rdma).open_windows(peer, request, buffers, &mut self.cx)
    }

    /// A buffer of ours that a peer names, with what the peer may do to it.
    fn buffer_of(
        &self,
        peer: PeerIndex,
        target: Target,
        direction: Direction,
    ) -> Result<(Arc<Local>, Rights)> {
        match target {
            Target::Region(place) => self.rma.target(place, direction),
            Target::Offer(offer) => match self.messaging.offered(peer, offer) {
                Some(buffer) if direction == Direction::Get => {
                    Ok((buffer, Rights { read: true, write: false }))
                }
                _ => Err(Error::protocol("it names a message that was not offered")),
            },
        }
    }

    fn handle_path_failure(&mut self, peer: PeerIndex, failure: PathFailure) {
        // The link may hold a goodbye or an error that says more precisely why the path has broken.
        if let PathFailure::SocketLost(_) | PathFailure::RdmaBroke(_) = failure {
            self.read_link_now(peer);
            self.peers.check_tcp_hang_up(peer, &mut self.cx);
        }
        let Self { cx, peers, .. } = self;
        match failure {
            _ if cx.links[peer].closing().is_some() => {}
            PathFailure::Unavailable(error) => peers.begin_close(peer, error, cx),
            PathFailure::SocketLost(error) | PathFailure::Violation(error) => peers.abort(peer, error, cx),
            PathFailure::RdmaBroke(cause) => {
                let error = cx.links[peer].tcp().map_or(cause.clone(), |link| link.abort(&cause.to_string()));
                peers.abort(peer, error, cx);
            }
        }
    }
}
