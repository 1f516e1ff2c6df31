//! How a transfer's legs become jobs, and what follows when those finish.

use super::jobs::{FinishedJob, NewJob, Role};
use super::pings::WaitingLeg;
use super::routing::RouteHistory;
use super::sharing::Share;
use super::{Transfer, Transfers, serving};
use crate::cx::Cx;
use crate::error::Error;
use crate::events::{Event, JobId, TransferId, TransferOutcome, TransferOwner};
use crate::movers::Leg;
use crate::path::Path;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{JobError, Target};
use crate::protocol::select::{PathKind, Route};
use crate::protocol::shape::Direction;

const STAGED: Route = Route::Both(PathKind::Staged);

impl Transfers {
    /// Starts a job for each route that the pieces take.
    pub(super) fn route(&mut self, id: TransferId, leg: Leg, history: RouteHistory, cx: &mut Cx) {
        let Some(&Transfer { peer, bytes, .. }) = self.transfers.get(&id) else { return };
        if let Some(error) = cx.links[peer].closing() {
            return self.stop_jobs(id, error.clone(), cx);
        }
        match self.router.plan(peer, bytes, leg, history, cx) {
            Ok(planned) => {
                if planned.iter().any(|(route, leg, _)| !leg.is_our_launch(*route) && leg.has_ids_on_gpu()) {
                    self.transfers.entry(id).and_modify(|transfer| transfer.needs_ids_on_host = true);
                    return self.stop_jobs(id, Error::cancelled(), cx);
                }
                for (route, leg, history) in planned {
                    match route {
                        Route::Own(kind) if history.is_first_choice() => self.start_direct(id, kind, leg, cx),
                        _ if history.needs_running_peer => {
                            self.start_after_ping(WaitingLeg { transfer: id, leg, history }, cx)
                        }
                        _ => self.start_job(id, route, leg, history, None, cx),
                    }
                }
            }
            Err(error) => self.stop_jobs(id, error, cx),
        }
    }

    fn start_after_ping(&mut self, leg: WaitingLeg, cx: &mut Cx) {
        let Some(transfer) = self.transfers.get_mut(&leg.transfer) else { return };
        let peer = transfer.peer;
        if self.pings.is_overdue(peer, cx) {
            return self.route_without_peer(peer, leg, cx);
        }
        transfer.waiting_legs += 1;
        self.pings.wait_for_answer(peer, leg, cx);
    }

    /// A leg has stopped waiting for the answer to a ping.
    pub(super) fn resume_leg(&mut self, leg: WaitingLeg, was_answered: bool, cx: &mut Cx) {
        let id = leg.transfer;
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.waiting_legs = transfer.waiting_legs.saturating_sub(1);
        let peer = transfer.peer;
        match transfer.error {
            Some(_) => drop(leg),
            None if was_answered => self.start_job(id, STAGED, leg.leg, leg.history, None, cx),
            None => self.route_without_peer(peer, leg, cx),
        }
        self.finish_if_over(id, cx);
    }

    fn route_without_peer(&mut self, peer: PeerIndex, mut leg: WaitingLeg, cx: &mut Cx) {
        self.router.add_refusal(peer, &mut leg.history, STAGED, None, cx);
        self.route(leg.transfer, leg.leg, leg.history, cx);
    }

    /// Starts a leg that we can copy by ourselves, with the peer's help where that pays.
    pub(super) fn start_direct(&mut self, id: TransferId, kind: PathKind, leg: Leg, cx: &mut Cx) {
        let Some(&Transfer { peer, .. }) = self.transfers.get(&id) else { return };
        let route = Route::Own(kind);
        match self.sharing.divide(peer, kind, leg, cx) {
            Share::Nothing(leg) => self.start_job(id, route, leg, RouteHistory::default(), None, cx),
            Share::Half { ours, theirs, urgent } => {
                let peers_share = self.invite_peer(id, kind, theirs, urgent, cx);
                self.start_job(id, route, ours, RouteHistory::default(), peers_share, cx);
            }
            Share::All(leg) => {
                if let Some(job) = self.invite_peer(id, kind, leg, false, cx) {
                    self.sharing.add_deadline(job, cx);
                }
            }
        }
    }

    /// `peers_share` is the job that we take back from the peer when this one is done, unless it has been claimed by then.
    pub(super) fn start_job(
        &mut self,
        id: TransferId,
        route: Route,
        leg: Leg,
        history: RouteHistory,
        peers_share: Option<JobId>,
        cx: &mut Cx,
    ) {
        let Some(job) = self.new_job(id, route, leg, history, peers_share, cx) else { return };
        match route {
            Route::Own(_) => self.jobs.start_here(job, cx),
            Route::Peer(_) => self.jobs.start_at_peer(job, cx),
            Route::Both(_) => self.jobs.start_on_both_sides(job, cx),
        }
    }

    fn invite_peer(
        &mut self,
        id: TransferId,
        kind: PathKind,
        leg: Leg,
        urgent: bool,
        cx: &mut Cx,
    ) -> Option<JobId> {
        let job = self.new_job(id, Route::Peer(kind), leg, RouteHistory::default(), None, cx)?;
        let job_id = job.id;
        self.jobs.invite(job, urgent, cx);
        Some(job_id)
    }

    fn new_job(
        &mut self,
        id: TransferId,
        route: Route,
        leg: Leg,
        history: RouteHistory,
        peers_share: Option<JobId>,
        cx: &mut Cx,
    ) -> Option<NewJob> {
        let transfer = self.transfers.get_mut(&id)?;
        let job = cx.fresh_id();
        transfer.jobs.push(job);
        transfer.running_jobs += 1;
        transfer.peer_may_have_mapped |= matches!(route, Route::Peer(PathKind::Mapped | PathKind::CudaIpc));
        transfer.was_copied_twice |= matches!(route, Route::Both(_));
        let is_whole_launch = || leg.is_our_launch(route) && leg.bytes() == transfer.bytes;
        Some(NewJob {
            id: job,
            peer: transfer.peer,
            kind: route.kind(),
            role: Role::Own { transfer: id, route, history, peers_share },
            is_in_regions: transfer.is_in_regions,
            kept: transfer.kept.take().filter(|_| route.kind() == PathKind::CudaIpc && is_whole_launch()),
            summing: transfer.summing.take().filter(|_| is_whole_launch()),
            leg,
        })
    }

    pub(super) fn stop_jobs(&mut self, id: TransferId, error: Error, cx: &mut Cx) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.error.is_none()) else {
            return;
        };
        for &job in &transfer.jobs {
            self.jobs.stop(job, JobError::Failed(error.clone()), cx);
        }
        if std::mem::take(&mut transfer.waiting_legs) > 0 {
            self.pings.forget(transfer.peer, id);
        }
        transfer.error = Some(error);
    }

    /// Deals with the jobs that have finished. Every public method that can end a job calls this last.
    pub(super) fn collect_jobs(&mut self, cx: &mut Cx) {
        while let Some(FinishedJob { peer, kind, leg, role, error }) = self.jobs.next_finished() {
            match role {
                Role::Own { transfer, route, history, peers_share } => {
                    peers_share.and_then(|peers_share| self.jobs.take_back(peers_share, cx));
                    self.transfers.entry(transfer).and_modify(|transfer| transfer.running_jobs -= 1);
                    self.finish_leg(transfer, route, leg, history, error, cx);
                    self.finish_if_over(transfer, cx);
                }
                Role::Served { number } => {
                    // A message is counted when it is settled.
                    if error.is_none()
                        && leg.pieces.iter().all(|piece| matches!(piece.target, Target::Region(_)))
                    {
                        let is_put = leg.direction == Direction::Put;
                        cx.links[peer].count_served(Path::by(Some(kind)), is_put, 1, leg.bytes());
                    }
                    serving::answer(peer, number, error, cx);
                    let targets = leg.pieces.into_iter().map(|piece| piece.target).collect();
                    cx.events.push(Event::CopyServed(peer, targets));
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
        mut history: RouteHistory,
        error: Option<JobError>,
        cx: &mut Cx,
    ) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        let (peer, kind) = (transfer.peer, route.kind());
        // The peer has mapped our buffer to make the copy. Unless the buffer is part of a region, no revocation will
        // undo that mapping.
        if route == Route::Peer(PathKind::CudaIpc) && !transfer.is_in_regions {
            leg.pieces.iter().for_each(|piece| cx.watch_for_free(peer, &piece.local));
        }
        match error {
            None => {
                transfer.slowest = transfer.slowest.into_iter().chain([kind]).max_by_key(|kind| kind.rank());
                self.count_leg(id, route, &leg, history.is_slow(), cx);
                history.warn_if_slow(peer, cx);
            }
            // Copying is idempotent, so another route starts from the beginning.
            Some(JobError::Refused(cause)) if !route.is_last_resort() && transfer.error.is_none() => {
                log!(DEBUG, "{route:?} did not work, so another route is tried: {cause:?}");
                self.router.add_refusal(peer, &mut history, route, cause, cx);
                self.route(id, leg, history, cx);
            }
            Some(JobError::Refused(_)) => {
                let closing = cx.links[peer].closing().cloned();
                self.stop_jobs(id, closing.unwrap_or_else(|| Error::protocol("it refused a staged copy")), cx)
            }
            Some(JobError::Failed(error)) => self.stop_jobs(id, error, cx),
        }
    }

    /// Counts the bytes of a leg that has landed. Its transfer is counted once for each path.
    fn count_leg(&mut self, id: TransferId, route: Route, leg: &Leg, is_slow: bool, cx: &mut Cx) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        let (link, kind) = (&mut cx.links[transfer.peer], route.kind());
        if is_slow && !std::mem::replace(&mut transfer.was_slow, true) {
            link.counted.slow += 1;
        }
        let transfers = u64::from(transfer.counted & 1 << kind as u32 == 0);
        transfer.counted |= 1 << kind as u32;

        let (path, is_put, bytes) = (Path::by(Some(kind)), leg.direction == Direction::Put, leg.bytes());
        let TransferOwner::Operation(_) = transfer.owner else {
            return link.counted.own.add(path, is_put, transfers, bytes);
        };
        link.count_access(path, is_put, transfers, bytes);
        if link.placement.over_tcp && matches!(route, Route::Own(_)) {
            self.access_reports.add(transfer.peer, (kind, leg.direction), transfers, bytes, cx);
        }
    }

    pub(super) fn finish_if_over(&mut self, id: TransferId, cx: &mut Cx) {
        if self
            .transfers
            .get(&id)
            .is_some_and(|transfer| transfer.running_jobs == 0 && transfer.waiting_legs == 0)
            && let Some(Transfer {
                owner,
                slowest,
                error,
                peer_may_have_mapped,
                was_copied_twice,
                needs_ids_on_host,
                ..
            }) = self.transfers.remove(&id)
        {
            let result = error.map_or(Ok(slowest), Err);
            let outcome =
                TransferOutcome { result, peer_may_have_mapped, was_copied_twice, needs_ids_on_host };
            cx.events.push(Event::TransferDone(owner, outcome));
        }
    }
}
