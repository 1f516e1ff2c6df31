//! Moving bytes between our buffers and a peer's: the gets, puts and message payloads that we start, and the copies that
//! a peer asks of us.
//!
//! A transfer is split into a job for each route, or two where the peer shares it, and finishes with the last of them.

mod access_reports;
mod explain;
mod jobs;
mod legs;
mod pings;
mod routing;
mod serving;
mod sharing;
mod short_copies;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::access_reports::AccessReports;
use self::jobs::{Jobs, NewJob, Role};
use self::pings::Pings;
use self::routing::{RouteHistory, Router};
use self::sharing::Sharing;
use self::short_copies::ShortCopies;
use crate::cx::Cx;
use crate::device::Gpu;
use crate::error::{Error, Result};
use crate::events::{Deregistered, JobId, Launcher, TransferId, TransferOwner};
use crate::memory::{Local, Remote};
use crate::movers::{KeptLaunch, Leg, Movers, Piece, SummingLaunch};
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
    pub(crate) priority: i8,
    /// If `kept` is ready, one piece stands for them all.
    pub(crate) pieces: Vec<Piece>,
    pub(crate) bytes: u64,
    /// Our buffers are parts of regions.
    pub(crate) is_in_regions: bool,
    pub(crate) kept: Option<Arc<KeptLaunch>>,
    pub(crate) summing: Option<Arc<SummingLaunch>>,
}

struct Transfer {
    peer: PeerIndex,
    owner: TransferOwner,
    bytes: u64,
    is_in_regions: bool,
    kept: Option<Arc<KeptLaunch>>,
    summing: Option<Arc<SummingLaunch>>,
    /// Every job that it has had, and how many of those have not finished.
    jobs: Vec<JobId>,
    running_jobs: usize,
    /// How many of its legs wait for the answer to a ping, and so have no job yet.
    waiting_legs: usize,
    slowest: Option<PathKind>,
    /// A bit for each kind of path under which it has been counted.
    counted: u32,
    /// It has been counted as a slow one.
    was_slow: bool,
    peer_may_have_mapped: bool,
    was_copied_twice: bool,
    needs_ids_on_host: bool,
    error: Option<Error>,
}

const _: () = assert!(PathKind::COUNT <= u32::BITS as usize);

pub(crate) struct Transfers {
    transfers: FxHashMap<TransferId, Transfer>,
    router: Router,
    jobs: Jobs,
    pings: Pings,
    sharing: Sharing,
    short_copies: ShortCopies,
    access_reports: AccessReports,
}

impl Transfers {
    pub(crate) fn new() -> Self {
        Self {
            transfers: FxHashMap::default(),
            router: Router::default(),
            jobs: Jobs::new(),
            pings: Pings::default(),
            sharing: Sharing::default(),
            short_copies: ShortCopies::default(),
            access_reports: AccessReports::default(),
        }
    }

    /// `Event::TransferDone` follows, once nothing touches the buffers any more.
    pub(crate) fn start(&mut self, new: NewTransfer, cx: &mut Cx) -> TransferId {
        let NewTransfer { peer, owner, direction, priority, pieces, bytes, is_in_regions, kept, summing } =
            new;
        let id = cx.fresh_id();
        let is_kept = kept.as_ref().is_some_and(|kept| kept.is_ready());
        let transfer = Transfer {
            peer,
            owner,
            bytes,
            is_in_regions,
            kept,
            summing,
            jobs: Vec::new(),
            running_jobs: 0,
            waiting_legs: 0,
            slowest: None,
            counted: 0,
            was_slow: false,
            peer_may_have_mapped: false,
            was_copied_twice: false,
            needs_ids_on_host: false,
            error: cx.links[peer].closing().cloned(),
        };
        let is_live = transfer.error.is_none();
        self.transfers.insert(id, transfer);
        let leg = Leg { side: Side::Initiator, direction, priority, pieces };
        if !is_live || leg.pieces.is_empty() {
            drop(leg);
        } else if is_kept {
            self.start_job(id, Route::Own(PathKind::CudaIpc), leg, RouteHistory::default(), None, cx);
        } else if let [Piece { local, remote, target: Target::Offer(_), .. }] = &leg.pieces[..]
            && let Some(kind) = self.router.direct_fetch_path(peer, local, remote, bytes, cx)
        {
            self.start_direct(id, kind, leg, cx);
        } else {
            self.route(id, leg, RouteHistory::default(), cx);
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
            && !self.sharing.should_leave_to_peer(peer, &local, &remote, cx)
            && self.router.direct_fetch_path(peer, &local, &remote, remote.length, cx)
                == Some(PathKind::CudaIpc);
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
        let (bytes, direction, priority) = (run.length, Direction::Get, remote.priority);
        let piece = Piece { local, remote, target: Target::Offer(offer), shape: Shape::One(run), bytes };
        let pieces = if bytes > 0 { vec![piece] } else { Vec::new() };
        self.start(
            NewTransfer {
                peer,
                owner,
                direction,
                priority,
                pieces,
                bytes,
                is_in_regions: false,
                kept: None,
                summing: None,
            },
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

    /// The transfer fails with this error once its jobs have finished.
    pub(crate) fn stop(&mut self, id: TransferId, error: Error, cx: &mut Cx) {
        self.stop_jobs(id, error, cx);
        self.finish_if_over(id, cx);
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
        let buffers = serving::check_room(self.jobs.served_count(peer)).and(buffers);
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
            kept: None,
            summing: None,
        };
        self.jobs.start_here(job, cx);
        self.collect_jobs(cx);
        Ok(targets)
    }

    /// Takes an invitation to share a copy. It returns the request if that is ours to serve now.
    pub(crate) fn handle_share(
        &mut self,
        peer: PeerIndex,
        claim: u8,
        request: CopyRequest,
        cx: &mut Cx,
    ) -> Option<CopyRequest> {
        self.sharing.handle_invitation(peer, claim, request, cx)
    }

    /// Claims the oldest copy that a peer still invites us to share, if the processor has none of our own to make.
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

    /// See `Mover::begin_revocation`.
    pub(crate) fn begin_revocation(&mut self, parts: &[Arc<Local>]) {
        self.jobs.movers.of_kind(PathKind::Rdma).begin_revocation(parts);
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
            Frame::Accessed { kind, direction, transfers, bytes } => cx.links[peer].count_served(
                Path::by(Some(kind)),
                direction == Direction::Put,
                transfers,
                bytes,
            ),
            Frame::Pong => {
                for leg in self.pings.take_waiting(peer) {
                    self.resume_leg(leg, true, cx);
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

    pub(crate) fn resume_with_handles(&mut self, id: JobId, cx: &mut Cx) {
        self.jobs.resume_with_handles(id, cx);
        self.collect_jobs(cx);
    }

    pub(crate) fn handle_launch(&mut self, launcher: Launcher, result: Result<()>, cx: &mut Cx) {
        match launcher {
            Launcher::Mover(kind, token) => self.jobs.movers.of_kind(kind).handle_launch(token, result, cx),
            Launcher::ShortFetch(key) => self.short_copies.finish_fetch(key, result, cx),
            Launcher::Upload(key) => self.short_copies.finish_upload(key, result, cx),
            Launcher::Sum(_) => debug_assert!(false, "the launch is not for Transfers"),
        }
    }

    /// We have handled a `Revoke` from the peer and stopped the operations on that region, so parked jobs may begin.
    pub(crate) fn handle_revocation(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.jobs.handle_revocation(peer, cx);
        self.collect_jobs(cx);
    }

    pub(crate) fn handle_segment_mapped(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.jobs.resume_parked(peer, cx);
        self.collect_jobs(cx);
    }

    /// Whether a copy by the processor, or a deadline, needs somebody to keep polling.
    pub(crate) fn has_work(&self) -> bool {
        self.jobs.movers.has_work() || self.has_deadlines()
    }

    pub(crate) fn has_deadlines(&self) -> bool {
        self.sharing.has_deadlines()
    }

    pub(crate) fn has_invitations(&self) -> bool {
        self.sharing.has_invitations()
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

    /// Looks at the movers' deadlines and at unanswered pings, and returns whether it needs another sweep.
    pub(crate) fn sweep(&mut self, cx: &mut Cx) -> bool {
        self.access_reports.send_all(cx);
        let (overdue, mut needs_another) = self.pings.take_overdue(cx.now());
        for leg in overdue {
            self.resume_leg(leg, false, cx);
        }
        self.collect_jobs(cx);
        for mover in self.jobs.movers.iter_mut() {
            needs_another |= mover.sweep(cx);
        }
        needs_another
    }

    /// Tells a peer of our gets and puts that it has not counted yet, before we close its connection.
    pub(crate) fn report_accesses(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.access_reports.send(peer, cx);
    }

    /// Stops everything on a connection that has begun to close.
    pub(crate) fn close_peer(&mut self, peer: PeerIndex, error: &Error, cx: &mut Cx) {
        for leg in self.pings.take_waiting(peer) {
            self.resume_leg(leg, false, cx);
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
    pub(crate) fn stop_awaiting(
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
        self.access_reports.remove_peer(peer);
        self.sharing.note_peer_used_gpu(peer, None);
        self.jobs.remove_peer(peer, cx);
    }
}

#[cfg(test)]
mod tests;
