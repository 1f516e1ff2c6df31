//! Moving bytes between our buffers and a peer's: the gets, puts and message payloads that we start, and the copies that
//! a peer asks of us.
//!
//! A transfer is split into a job for each route, or two where the peer shares it, and finishes with the last of them.

mod explain;
mod jobs;
mod routing;
mod serving;
mod sharing;
mod short_copies;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::jobs::{FinishedJob, Jobs, NewJob, Role};
use self::routing::{Refusals, Router};
use self::sharing::{Share, Sharing};
use self::short_copies::ShortCopies;
use crate::cx::Cx;
use crate::device::Gpu;
use crate::error::{Error, Result};
use crate::events::{Deregistered, Event, JobId, Launcher, TransferId, TransferOutcome, TransferOwner};
use crate::memory::{Local, Remote};
use crate::movers::{Leg, Movers, Piece, PreparedCopy};
use crate::path::Path;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{CopyRequest, Frame, JobError, Target};
use crate::protocol::select::{PathKind, Route};
use crate::protocol::shape::{Direction, Run, Shape, Side};

/// A transfer to start.
pub(crate) struct NewTransfer {
    pub(crate) peer: PeerIndex,
    pub(crate) owner: TransferOwner,
    pub(crate) direction: Direction,
    /// If `prepared` is ready, one piece stands for them all.
    pub(crate) pieces: Vec<Piece>,
    pub(crate) bytes: u64,
    /// Our buffers are parts of regions.
    pub(crate) is_in_regions: bool,
    pub(crate) prepared: Option<Arc<PreparedCopy>>,
}

struct Transfer {
    peer: PeerIndex,
    owner: TransferOwner,
    bytes: u64,
    is_in_regions: bool,
    prepared: Option<Arc<PreparedCopy>>,
    jobs: Vec<JobId>,
    slowest: Option<PathKind>,
    /// A bit for each kind of path under which it has been counted.
    counted: u32,
    peer_may_have_mapped: bool,
    error: Option<Error>,
}

const _: () = assert!(PathKind::COUNT <= u32::BITS as usize);

pub(crate) struct Transfers {
    transfers: FxHashMap<TransferId, Transfer>,
    router: Router,
    jobs: Jobs,
    sharing: Sharing,
    short_copies: ShortCopies,
}

impl Transfers {
    pub(crate) fn new() -> Self {
        let (transfers, router, sharing, short_copies) = Default::default();
        Self { transfers, router, jobs: Jobs::new(), sharing, short_copies }
    }

    /// `Event::TransferDone` follows, once nothing touches the buffers any more.
    pub(crate) fn start(&mut self, new: NewTransfer, cx: &mut Cx) -> TransferId {
        let NewTransfer { peer, owner, direction, pieces, bytes, is_in_regions, prepared } = new;
        let (id, is_prepared) =
            (cx.fresh_id(), prepared.as_ref().is_some_and(|prepared| prepared.is_ready()));
        let transfer = Transfer {
            peer,
            owner,
            bytes,
            is_in_regions,
            prepared,
            jobs: Vec::new(),
            slowest: None,
            counted: 0,
            peer_may_have_mapped: false,
            error: cx.links[peer].closing().cloned(),
        };
        let is_live = transfer.error.is_none();
        self.transfers.insert(id, transfer);
        let leg = Leg { side: Side::Initiator, direction, pieces };
        if !is_live || leg.pieces.is_empty() {
            drop(leg);
        } else if is_prepared {
            self.start_job(id, Route::Own(PathKind::CudaIpc), leg, Refusals::default(), None, cx);
        } else if let [Piece { local, remote, target: Target::Offer(_), .. }] = &leg.pieces[..]
            && let Some(kind) = self.router.plain_route(peer, local, remote, bytes, cx)
        {
            self.start_direct(id, kind, leg, cx);
        } else {
            self.route(id, leg, Refusals::default(), cx);
        }
        self.finish_if_over(id, cx);
        self.collect_jobs(cx);
        id
    }

    /// Fetches all of an offered payload, into a buffer that is long enough.
    pub(crate) fn fetch(
        &mut self,
        peer: PeerIndex,
        owner: TransferOwner,
        (offer, remote): (u64, Arc<Remote>),
        local: Local,
        cx: &mut Cx,
    ) {
        let may_be_short = local.is_on_gpu()
            && self.router.plain_route(peer, &local, &remote, remote.length, cx) == Some(PathKind::CudaIpc)
            && !self.sharing.peer_has_the_gpu(peer, &local, &remote, cx);
        if !(may_be_short && self.short_copies.try_fetch(peer, owner, &local, &remote, cx)) {
            let run = Run { offsets: [0, 0], length: remote.length };
            self.fetch_run(peer, owner, (offer, remote), (local.into_shared(), run), cx);
        }
    }

    /// Fetches some bytes of an offered payload.
    pub(crate) fn fetch_run(
        &mut self,
        peer: PeerIndex,
        owner: TransferOwner,
        (offer, remote): (u64, Arc<Remote>),
        (local, run): (Arc<Local>, Run),
        cx: &mut Cx,
    ) {
        let (bytes, direction) = (run.length, Direction::Get);
        let piece = Piece { local, remote, target: Target::Offer(offer), shape: Shape::One(run), bytes };
        let pieces = if bytes > 0 { vec![piece] } else { Vec::new() };
        self.start(
            NewTransfer { peer, owner, direction, pieces, bytes, is_in_regions: false, prepared: None },
            cx,
        );
    }

    /// Copies a payload that came inline to a GPU. `Event::TransferDone` follows.
    ///
    /// # Safety
    ///
    /// The destination must have room for it, and be held until then.
    pub(crate) unsafe fn upload(
        &mut self,
        owner: TransferOwner,
        payload: Vec<u8>,
        to: (Gpu, u64),
        cx: &mut Cx,
    ) {
        // SAFETY: the caller vouches for the destination.
        unsafe { self.short_copies.upload(owner, payload, to, cx) };
    }

    /// The transfer fails with this error once its jobs have let go.
    pub(crate) fn stop(&mut self, id: TransferId, error: Error, cx: &mut Cx) {
        self.stop_jobs(id, error, cx);
        self.collect_jobs(cx);
    }

    /// Checks a peer's request for a copy as far as that can be done without our buffers.
    pub(crate) fn check_request(&mut self, peer: PeerIndex, request: &CopyRequest, cx: &Cx) -> Result<()> {
        self.jobs.movers.of_kind(request.kind).handle_copy_request(peer, request.job);
        serving::check_request(
            request,
            &cx.links[peer].placement,
            self.jobs.served(peer, request.job).is_some(),
        )
    }

    /// Makes the copy that a peer asked for, with one of `buffers` for each of its items. It returns the targets that
    /// must be held until `Event::CopyServed`.
    pub(crate) fn serve(
        &mut self,
        peer: PeerIndex,
        request: CopyRequest,
        buffers: Result<Vec<Arc<Local>>>,
        cx: &mut Cx,
    ) -> Result<Vec<Target>> {
        let (number, kind) = (request.job, request.kind);
        let leg = match buffers.and_then(|buffers| serving::leg_of(peer, request, buffers, cx)) {
            Ok(leg) => leg,
            Err(error) => {
                serving::answer(peer, number, Some(JobError::Failed(error)), cx);
                return Ok(Vec::new());
            }
        };
        serving::check_one_context(&leg)?;
        let targets = leg.pieces.iter().map(|piece| piece.target).collect();
        let job = NewJob {
            id: cx.fresh_id(),
            peer,
            kind,
            leg,
            role: Role::Served { number },
            is_in_regions: false,
            prepared: None,
        };
        self.jobs.start_here(job, cx);
        self.collect_jobs(cx);
        Ok(targets)
    }

    /// Takes a copy that the peer offers to share. It returns the request if that is ours to serve now.
    pub(crate) fn handle_share(
        &mut self,
        peer: PeerIndex,
        claim: u8,
        request: CopyRequest,
        cx: &mut Cx,
    ) -> Option<CopyRequest> {
        self.sharing.handle_offer(peer, claim, request, cx)
    }

    /// Claims the oldest copy that a peer still offers to share, if the processor has none of our own to make.
    pub(crate) fn claim_shared_copy(&mut self, cx: &mut Cx) -> Option<(PeerIndex, CopyRequest)> {
        if self.jobs.movers.has_work() { None } else { self.sharing.claim_oldest(cx) }
    }

    /// The peer has fetched a message of ours by CUDA IPC.
    pub(crate) fn note_peer_used_gpu(&mut self, peer: PeerIndex, cx: &Cx) {
        self.sharing.note_peer_used_gpu(peer, Some(cx.now()));
    }

    pub(crate) fn movers(&mut self) -> &mut Movers {
        &mut self.jobs.movers
    }

    /// See `Mover::deregister`. Only one mover registers buffers, so at most one event follows.
    pub(crate) fn deregister(
        &mut self,
        peer: Option<PeerIndex>,
        buffers: &[Arc<Local>],
        whose: Deregistered,
        cx: &mut Cx,
    ) -> bool {
        peer.is_none_or(|peer| cx.links[peer].placement.over_rdma)
            && self.jobs.movers.iter_mut().any(|mover| mover.deregister(peer, buffers, whose, cx))
    }

    /// Whether the peer's NICs may still reach this buffer.
    pub(crate) fn has_window(&self, peer: PeerIndex, buffer: &Arc<Local>) -> bool {
        self.jobs.movers.iter().any(|mover| mover.has_window(peer, buffer))
    }

    pub(crate) fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<()> {
        match frame {
            Frame::Copied { job, outcome } => {
                self.jobs.handle_answer(peer, job, outcome.map_err(|error| error.map(Error::from)), cx)?
            }
            Frame::Abort { job: number } => {
                if let Some(id) = self.jobs.served(peer, number) {
                    self.jobs.stop(id, JobError::Failed(Error::cancelled()), cx);
                }
            }
            frame => self.jobs.movers.handle_frame(peer, frame, cx)?,
        }
        self.collect_jobs(cx);
        Ok(())
    }

    pub(crate) fn handle_job_done(&mut self, id: JobId, outcome: Result<(), JobError>, cx: &mut Cx) {
        self.jobs.handle_done(id, outcome, cx);
        self.collect_jobs(cx);
    }

    pub(crate) fn handle_launch(&mut self, launcher: Launcher, result: Result<()>, cx: &mut Cx) {
        match launcher {
            Launcher::Mover(kind, token) => self.jobs.movers.of_kind(kind).handle_launch(token, result, cx),
            Launcher::ShortFetch(key) => self.short_copies.finish_fetch(key, result, cx),
            Launcher::Upload(key) => self.short_copies.finish_upload(key, result, cx),
        }
    }

    /// Whatever one more of the peer's revocations forbids has been stopped, so the jobs that waited for it may begin.
    pub(crate) fn handle_revocation(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.jobs.handle_revocation(peer, cx);
        self.collect_jobs(cx);
    }

    /// Whether a copy by the processor, or a deadline, needs somebody to keep polling.
    pub(crate) fn has_work(&self) -> bool {
        self.jobs.movers.has_work() || self.has_deadlines()
    }

    pub(crate) fn has_deadlines(&self) -> bool {
        self.sharing.has_deadlines()
    }

    pub(crate) fn has_shared_copies(&self) -> bool {
        self.sharing.has_offers()
    }

    /// Whether a peer has been asked to copy on a GPU for us.
    pub(crate) fn awaits_peers_gpu(&self) -> bool {
        self.jobs.awaits_peers_gpu()
    }

    /// Whether a peer is at work on a share of one of our copies.
    pub(crate) fn has_claimed_shares(&self) -> bool {
        self.jobs.has_claimed_shares()
    }

    /// Takes back the GPU copies that a peer has not claimed in time, and returns whether there were any.
    pub(crate) fn poll_deadlines(&mut self, cx: &mut Cx) -> bool {
        let mut busy = false;
        while let Some(id) = self.sharing.next_overdue(|id| self.jobs.contains(id), cx) {
            busy = true;
            if let Some(peer) = self.jobs.take_back(id, cx) {
                self.sharing.note_peer_used_gpu(peer, None);
            }
        }
        self.collect_jobs(cx);
        busy
    }

    /// Stops everything on a connection that has begun to close.
    pub(crate) fn close_peer(&mut self, peer: PeerIndex, error: &Error, cx: &mut Cx) {
        for transfer in self.transfers.values_mut().filter(|transfer| transfer.peer == peer) {
            transfer.error.get_or_insert_with(|| error.clone());
        }
        self.jobs.close_peer(peer, error, cx);
        self.collect_jobs(cx);
    }

    /// Whether we may still touch the peer's memory, or ours on its behalf. When that ends on a connection that is
    /// closing, `Event::CloseMayAdvance` follows.
    pub(crate) fn has_local_work(&self, peer: PeerIndex) -> bool {
        self.jobs.has_local_work(peer) || self.short_copies.has_fetches(peer)
    }

    /// Stops waiting for a closing peer's part in the jobs whose buffers it can no longer reach.
    pub(crate) fn take_back(
        &mut self,
        peer: PeerIndex,
        is_out_of_reach: impl Fn(&Local) -> bool,
        cx: &mut Cx,
    ) {
        self.jobs.stop_awaiting(peer, is_out_of_reach, cx);
        self.collect_jobs(cx);
    }

    pub(crate) fn remove_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.router.remove_peer(peer);
        self.sharing.note_peer_used_gpu(peer, None);
        self.jobs.remove_peer(peer, cx);
    }
}

/// How a transfer comes to its jobs, and back.
impl Transfers {
    /// Starts a job for each route that the pieces take.
    fn route(&mut self, id: TransferId, leg: Leg, refusals: Refusals, cx: &mut Cx) {
        let Some(&Transfer { peer, bytes, .. }) = self.transfers.get(&id) else { return };
        match self.router.plan(peer, bytes, leg, refusals, cx) {
            Ok(planned) => {
                for (route, leg, refusals) in planned {
                    match route {
                        Route::Own(kind) if refusals.is_first_choice() => {
                            self.start_direct(id, kind, leg, cx)
                        }
                        _ => self.start_job(id, route, leg, refusals, None, cx),
                    }
                }
            }
            Err(error) => self.stop_jobs(id, error, cx),
        }
    }

    /// Starts a leg that we can copy by ourselves, with the peer's help where that pays.
    fn start_direct(&mut self, id: TransferId, kind: PathKind, leg: Leg, cx: &mut Cx) {
        let Some(&Transfer { peer, .. }) = self.transfers.get(&id) else { return };
        let route = Route::Own(kind);
        match self.sharing.divide(peer, kind, leg, cx) {
            Share::Nothing(leg) => self.start_job(id, route, leg, Refusals::default(), None, cx),
            Share::Half { ours, theirs, urgent } => {
                let offered = self.offer_job(id, kind, theirs, urgent, cx);
                self.start_job(id, route, ours, Refusals::default(), offered, cx);
            }
            Share::All(leg) => {
                if let Some(job) = self.offer_job(id, kind, leg, false, cx) {
                    self.sharing.add_deadline(job, cx);
                }
            }
        }
    }

    /// `offered` is the job that we take back from the peer when this one is done, unless it has been claimed by then.
    fn start_job(
        &mut self,
        id: TransferId,
        route: Route,
        leg: Leg,
        refusals: Refusals,
        offered: Option<JobId>,
        cx: &mut Cx,
    ) {
        let Some(job) = self.new_job(id, route, leg, refusals, offered, cx) else { return };
        match route {
            Route::Own(_) => self.jobs.start_here(job, cx),
            Route::Peer(_) => self.jobs.start_at_peer(job, cx),
            Route::Both(_) => self.jobs.start_on_both_sides(job, cx),
        }
    }

    fn offer_job(
        &mut self,
        id: TransferId,
        kind: PathKind,
        leg: Leg,
        urgent: bool,
        cx: &mut Cx,
    ) -> Option<JobId> {
        let job = self.new_job(id, Route::Peer(kind), leg, Refusals::default(), None, cx)?;
        let job_id = job.id;
        self.jobs.offer(job, urgent, cx);
        Some(job_id)
    }

    fn new_job(
        &mut self,
        id: TransferId,
        route: Route,
        leg: Leg,
        refusals: Refusals,
        offered: Option<JobId>,
        cx: &mut Cx,
    ) -> Option<NewJob> {
        let transfer = self.transfers.get_mut(&id)?;
        let job = cx.fresh_id();
        transfer.jobs.push(job);
        transfer.peer_may_have_mapped |= matches!(route, Route::Peer(PathKind::Mapped | PathKind::CudaIpc));
        let is_whole_launch = |_: &_| route == Route::Own(PathKind::CudaIpc) && leg.bytes() == transfer.bytes;
        Some(NewJob {
            id: job,
            peer: transfer.peer,
            kind: route.kind(),
            role: Role::Own { transfer: id, route, refusals, offered },
            is_in_regions: transfer.is_in_regions,
            prepared: transfer.prepared.take().filter(is_whole_launch),
            leg,
        })
    }

    fn stop_jobs(&mut self, id: TransferId, error: Error, cx: &mut Cx) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.error.is_none()) else {
            return;
        };
        for &job in &transfer.jobs {
            self.jobs.stop(job, JobError::Failed(error.clone()), cx);
        }
        transfer.error = Some(error);
    }

    /// Deals with the jobs that have finished. Every public method that can end a job calls this last.
    fn collect_jobs(&mut self, cx: &mut Cx) {
        while let Some(FinishedJob { id, peer, leg, role, error }) = self.jobs.next_finished() {
            match role {
                Role::Own { transfer, route, refusals, offered } => {
                    offered.and_then(|offered| self.jobs.take_back(offered, cx));
                    self.transfers
                        .entry(transfer)
                        .and_modify(|transfer| transfer.jobs.retain(|&job| job != id));
                    self.finish_leg(transfer, route, leg, refusals, error, cx);
                    self.finish_if_over(transfer, cx);
                }
                Role::Served { number } => {
                    let targets = leg.pieces.into_iter().map(|piece| piece.target).collect();
                    cx.events.push(Event::CopyServed(peer, targets));
                    serving::answer(peer, number, error, cx);
                }
            }
        }
    }

    /// Counts a leg that has landed, tries another route for one that was refused, or fails its transfer.
    fn finish_leg(
        &mut self,
        id: TransferId,
        route: Route,
        leg: Leg,
        mut refusals: Refusals,
        error: Option<JobError>,
        cx: &mut Cx,
    ) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        let (peer, kind) = (transfer.peer, route.kind());
        // The peer has mapped our buffer to make the copy. Unless that is a region's, no revocation will undo it.
        if route == Route::Peer(PathKind::CudaIpc) && !transfer.is_in_regions {
            leg.pieces.iter().for_each(|piece| cx.watch_for_free(peer, &piece.local));
        }
        match error {
            None => {
                transfer.slowest = transfer.slowest.into_iter().chain([kind]).max_by_key(|kind| kind.rank());
                let is_first = transfer.counted & 1 << kind as u32 == 0;
                transfer.counted |= 1 << kind as u32;
                let was_sent = leg.direction == Direction::Put;
                cx.links[peer].traffic.add(Path::by(Some(kind)), was_sent, is_first.into(), leg.bytes());
                refusals.warn_if_slow();
            }
            // Copying is idempotent, so another route starts from the beginning.
            Some(JobError::Refused(cause)) if !route.is_last_resort() && transfer.error.is_none() => {
                log!(DEBUG, "{route:?} did not work, so another route is tried: {cause:?}");
                self.router.add_refusal(peer, &mut refusals, route, cause, cx);
                self.route(id, leg, refusals, cx);
            }
            Some(JobError::Refused(_)) => self.stop_jobs(id, Error::protocol("it refused a staged copy"), cx),
            Some(JobError::Failed(error)) => self.stop_jobs(id, error, cx),
        }
    }

    fn finish_if_over(&mut self, id: TransferId, cx: &mut Cx) {
        if self.transfers.get(&id).is_some_and(|transfer| transfer.jobs.is_empty())
            && let Some(Transfer { owner, slowest, error, peer_may_have_mapped, .. }) =
                self.transfers.remove(&id)
        {
            let outcome = TransferOutcome { result: error.map_or(Ok(slowest), Err), peer_may_have_mapped };
            cx.events.push(Event::TransferDone(owner, outcome));
        }
    }
}

#[cfg(test)]
mod tests;
