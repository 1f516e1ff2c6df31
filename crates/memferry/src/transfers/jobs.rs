//! A job is one leg of a transfer, as one side runs it.
//!
//! It finishes only when its mover is done with it and a peer that was asked to help has answered. That holds for
//! failure and cancellation too, so the buffer of a finished request is safe to reuse.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::routing::RouteHistory;
use crate::cx::Cx;
use crate::device::GPU_THREAD;
use crate::error::{Error, Result};
use crate::events::{Event, JobId, TransferId};
use crate::memory::Local;
use crate::movers::{self, KeptLaunch, Leg, MoverId, Movers, Piece, SummingLaunch};
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{Backing, BufferInfo, CopyItem, CopyRequest, Frame, JobError, JobLabel};
use crate::protocol::select::{PathKind, Route};

pub(super) enum Role {
    /// A leg of a transfer of ours. `peers_share` is the job for the share of it that the peer may claim.
    Own { transfer: TransferId, route: Route, history: RouteHistory, peers_share: Option<JobId> },
    /// The peer asked for it, under this number.
    Served { number: u64 },
}

pub(super) struct NewJob {
    pub(super) id: JobId,
    pub(super) peer: PeerIndex,
    pub(super) kind: PathKind,
    pub(super) leg: Leg,
    pub(super) role: Role,
    pub(super) is_in_regions: bool,
    pub(super) kept: Option<Arc<KeptLaunch>>,
    pub(super) summing: Option<Arc<SummingLaunch>>,
}

impl NewJob {
    /// The request that asks the peer to do its part. `describe` tells it how to map one of our buffers.
    fn request(&self, mut describe: impl FnMut(&Local) -> BufferInfo) -> CopyRequest {
        let item = |Piece { local, target, shape, .. }: &Piece| {
            let address = local.address;
            let length = local.length;
            let backing = Backing::Heap;
            let memory = match self.kind {
                PathKind::Mapped | PathKind::CudaIpc => describe(local),
                PathKind::ProcessVm => BufferInfo { address, length, backing },
                _ => BufferInfo { address: 0, length, backing },
            };
            CopyItem { target: *target, memory, shape: shape.clone() }
        };
        let items = self.leg.pieces.iter().map(item).collect();
        let Leg { direction, priority, .. } = self.leg;
        CopyRequest { job: self.id, direction, kind: self.kind, priority, items }
    }

    /// Whether our side reads or writes the peer's memory by itself.
    fn accesses_peer(&self) -> bool {
        matches!(self.kind, PathKind::InProcess | PathKind::Mapped | PathKind::ProcessVm | PathKind::CudaIpc)
    }
}

pub(super) struct FinishedJob {
    pub(super) peer: PeerIndex,
    pub(super) kind: PathKind,
    pub(super) leg: Leg,
    pub(super) role: Role,
    pub(super) error: Option<JobError>,
}

/// How far our side of a job is.
#[derive(Clone, Copy)]
enum OurPart {
    /// There is none, or it is over.
    Nothing,
    /// The job waits until we have handled the peer's pending revocations, or have mapped its shared buffers.
    Parked,
    Running(MoverId),
    /// The peer is to make the copy, and the GPU thread is fetching the handles to our buffers for it.
    FetchingHandles,
}

/// How far the peer's side of a job is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PeersPart {
    /// There is none, or it is over.
    Nothing,
    Asked,
    /// The peer may take the job by this claim word, and we have not looked whether it has.
    Invited(u8),
    Claimed,
}

struct Job {
    spec: NewJob,
    ours: OurPart,
    theirs: PeersPart,
    /// The peer was asked to take part, and our buffers are on a GPU.
    on_peers_gpu: bool,
    error: Option<JobError>,
}

#[derive(Default)]
struct PeerJobs {
    all: FxHashSet<JobId>,
    /// The jobs that the peer asked for, by its numbers for them.
    served: FxHashMap<u64, JobId>,
    parked: Vec<JobId>,
    /// The number of jobs in which our own part is not over.
    local: u32,
}

pub(super) struct Jobs {
    pub(super) movers: Movers,
    jobs: FxHashMap<JobId, Job>,
    peers: PeerTable<PeerJobs>,
    finished: VecDeque<FinishedJob>,
    /// How many of the jobs are `on_peers_gpu`.
    on_peers_gpus: usize,
}

impl Jobs {
    pub(super) fn new() -> Self {
        Self {
            movers: Movers::new(),
            jobs: FxHashMap::default(),
            peers: PeerTable::default(),
            finished: VecDeque::new(),
            on_peers_gpus: 0,
        }
    }

    pub(super) fn start_here(&mut self, job: NewJob, cx: &mut Cx) {
        let id = self.insert(job, PeersPart::Nothing, cx);
        self.begin_our_part(id, cx);
    }

    /// Asks the peer to make the copy. If the peer needs GPU handles that we lack, the GPU thread fetches them first.
    pub(super) fn start_at_peer(&mut self, job: NewJob, cx: &mut Cx) {
        let lacking =
            if job.kind == PathKind::CudaIpc { job.leg.buffers_lacking_handles() } else { Vec::new() };
        if lacking.is_empty() {
            return self.ask_peer(job, cx);
        }
        cx.events.run_blocking(&GPU_THREAD, Event::HandlesFetched(job.id), move |may_block| {
            lacking.iter().for_each(|buffer| buffer.fetch_handles(may_block))
        });
        self.peers[job.peer].local += 1;
        let id = self.insert(job, PeersPart::Nothing, cx);
        self.jobs.entry(id).and_modify(|job| job.ours = OurPart::FetchingHandles);
    }

    /// Asks the peer once the GPU thread has fetched the handles, unless the job was stopped meanwhile.
    pub(super) fn resume_with_handles(&mut self, id: JobId, cx: &mut Cx) {
        self.end_our_part(id, cx);
        match self.jobs.entry(id) {
            Entry::Occupied(job) if job.get().error.is_none() => {
                let spec = job.remove().spec;
                cx.links.count_ended_job(spec.peer);
                self.ask_peer(spec, cx);
            }
            _ => self.finish_if_over(id, cx),
        }
    }

    fn ask_peer(&mut self, job: NewJob, cx: &mut Cx) {
        let request = job.request(|buffer| cx.describe(job.peer, buffer));
        cx.post(job.peer, &Frame::Copy(request));
        self.insert(job, PeersPart::Asked, cx);
    }

    pub(super) fn start_on_both_sides(&mut self, job: NewJob, cx: &mut Cx) {
        let id = job.id;
        self.ask_peer(job, cx);
        self.begin_our_part(id, cx);
    }

    /// Lets the peer claim a job that we could run ourselves. The link must have a free claim word.
    pub(super) fn invite(&mut self, job: NewJob, urgent: bool, cx: &mut Cx) {
        let claim = cx.links[job.peer].shm().map_or(0, |link| link.claims.issue(job.id));
        let request = job.request(|buffer| cx.describe_or_reference(job.peer, buffer));
        cx.post(job.peer, &Frame::Share { claim, urgent, request });
        self.insert(job, PeersPart::Invited(claim), cx);
    }

    /// Withdraws an invitation and runs its job here, unless the peer has claimed it. Returns the peer if the job now
    /// runs here.
    pub(super) fn take_back(&mut self, id: JobId, cx: &mut Cx) -> Option<PeerIndex> {
        let job = self.jobs.get_mut(&id)?;
        if !job.withdraw_invitation(cx) {
            return None;
        }
        if let Role::Own { route, .. } = &mut job.spec.role {
            *route = Route::Own(job.spec.kind);
        }
        let peer = job.spec.peer;
        self.begin_our_part(id, cx);
        Some(peer)
    }

    /// The job finishes with this error, or with an earlier one, once neither side touches its buffers.
    pub(super) fn stop(&mut self, id: JobId, error: JobError, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.withdraw_invitation(cx);
        if job.error.is_none() {
            job.error = Some(error);
            if job.theirs != PeersPart::Nothing {
                cx.post(job.spec.peer, &Frame::Abort { job: id });
            }
            match job.ours {
                OurPart::Nothing | OurPart::FetchingHandles => {}
                OurPart::Parked => self.end_our_part(id, cx),
                OurPart::Running(mover) => self.movers.get(mover).cancel(id, cx),
            }
        }
        self.finish_if_over(id, cx);
    }

    /// The job's mover is done with it.
    pub(super) fn handle_done(&mut self, id: JobId, outcome: Result<(), JobError>, cx: &mut Cx) {
        self.end_our_part(id, cx);
        match outcome {
            Ok(()) => self.finish_if_over(id, cx),
            Err(error) => self.stop(id, error, cx),
        }
    }

    /// Takes the peer's answer, after which it touches nothing of the job.
    pub(super) fn handle_answer(
        &mut self,
        peer: PeerIndex,
        id: JobId,
        outcome: Result<(), JobError>,
        cx: &mut Cx,
    ) -> Result<()> {
        let is_awaited = |job: &&mut Job| job.spec.peer == peer && job.theirs != PeersPart::Nothing;
        let Some(job) = self.jobs.get_mut(&id).filter(is_awaited) else {
            // A connection that is closing may have given the job up.
            let unknown = || Error::protocol("it names a job that it has no part in");
            return cx.links[peer].closing().map(drop).ok_or_else(unknown);
        };
        job.withdraw_invitation(cx);
        if std::mem::replace(&mut job.theirs, PeersPart::Nothing) == PeersPart::Claimed && outcome.is_ok() {
            log!(TRACE, "Endpoint({}) made its share of a copy", cx.links[peer].id.serial());
        }
        let needs_peer = matches!(job.ours, OurPart::Running(mover) if self.movers.get(mover).needs_peer(id));
        match outcome {
            Err(error) => self.stop(id, error, cx),
            Ok(()) if needs_peer => {
                self.stop(id, JobError::Failed(Error::protocol("it ended a staged copy early")), cx)
            }
            Ok(()) => self.finish_if_over(id, cx),
        }
        Ok(())
    }

    /// Counts one of the peer's revocations as handled, and lets the parked jobs go if that was the last they needed.
    pub(super) fn handle_revocation(&mut self, peer: PeerIndex, cx: &mut Cx) {
        let Some(access) = cx.links[peer].access() else { return };
        access.count_handled_revocation();
        self.resume_parked(peer, cx);
    }

    /// Runs the parked jobs that need wait no longer.
    pub(super) fn resume_parked(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if cx.links[peer].access().is_some_and(|access| access.may_access()) {
            for id in std::mem::take(&mut self.peers[peer].parked) {
                if self.jobs.get(&id).is_some_and(|job| matches!(job.ours, OurPart::Parked)) {
                    self.run(id, cx);
                }
            }
        }
    }

    pub(super) fn close_peer(&mut self, peer: PeerIndex, error: &Error, cx: &mut Cx) {
        for id in self.ids_of(peer) {
            self.stop(id, JobError::Failed(error.clone()), cx);
        }
        self.movers.iter_mut().for_each(|mover| mover.close_peer(peer, cx));
    }

    /// Stops waiting for a closing peer's answers to the jobs whose buffers it cannot reach. All of its jobs must have
    /// been stopped.
    pub(super) fn stop_awaiting(
        &mut self,
        peer: PeerIndex,
        is_out_of_reach: impl Fn(&Local) -> bool,
        cx: &mut Cx,
    ) {
        for id in self.ids_of(peer) {
            let is_safe =
                |job: &&mut Job| job.spec.leg.pieces.iter().all(|piece| is_out_of_reach(&piece.local));
            if let Some(job) = self.jobs.get_mut(&id).filter(is_safe) {
                job.theirs = PeersPart::Nothing;
                self.finish_if_over(id, cx);
            }
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.peers.remove(peer);
        self.movers.iter_mut().for_each(|mover| mover.remove_peer(peer, cx));
    }

    pub(super) fn next_finished(&mut self) -> Option<FinishedJob> {
        self.finished.pop_front()
    }

    pub(super) fn contains(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    /// The job that the peer asked for under this number.
    pub(super) fn served(&self, peer: PeerIndex, number: u64) -> Option<JobId> {
        self.peers[peer].served.get(&number).copied()
    }

    pub(super) fn served_count(&self, peer: PeerIndex) -> usize {
        self.peers[peer].served.len()
    }

    pub(super) fn has_local_work(&self, peer: PeerIndex) -> bool {
        self.peers[peer].local > 0 || self.movers.iter().any(|mover| mover.is_closing(peer))
    }

    pub(super) fn awaits_peers_gpu(&self) -> bool {
        self.on_peers_gpus > 0
    }

    pub(super) fn has_claimed_shares(&self) -> bool {
        self.jobs.values().any(|job| job.theirs == PeersPart::Claimed)
    }

    /// A peer's jobs, in the order they were started.
    fn ids_of(&self, peer: PeerIndex) -> Vec<JobId> {
        let mut ids: Vec<_> = self.peers[peer].all.iter().copied().collect();
        ids.sort_unstable();
        ids
    }

    fn insert(&mut self, spec: NewJob, theirs: PeersPart, cx: &mut Cx) -> JobId {
        let id = spec.id;
        cx.links.count_started_job(spec.peer, &mut cx.events);
        if let Role::Served { number } = spec.role {
            self.peers[spec.peer].served.insert(number, id);
        }
        self.peers[spec.peer].all.insert(id);
        let on_peers_gpu = theirs != PeersPart::Nothing && spec.leg.gpu().is_some();
        self.on_peers_gpus += usize::from(on_peers_gpu);
        self.jobs.insert(id, Job { spec, ours: OurPart::Nothing, theirs, on_peers_gpu, error: None });
        id
    }

    fn begin_our_part(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let peer = job.spec.peer;
        job.ours = OurPart::Parked;
        self.peers[peer].local += 1;
        if let Some(access) = cx.links[peer].access().filter(|_| job.spec.accesses_peer()) {
            access.begin();
            if !access.may_access() {
                return self.peers[peer].parked.push(id);
            }
        }
        self.run(id, cx);
    }

    /// Hands a job to its mover, or leaves it parked until the peer's buffers are mapped.
    fn run(&mut self, id: JobId, cx: &mut Cx) {
        let Some(Job { spec, ours, .. }) = self.jobs.get_mut(&id) else { return };
        if spec.kind == PathKind::Mapped && spec.leg.pieces.iter().any(|piece| piece.remote.is_being_mapped())
        {
            return self.peers[spec.peer].parked.push(id);
        }
        let label = match spec.role {
            Role::Own { .. } => JobLabel { number: id, from_initiator: true },
            Role::Served { number } => JobLabel { number, from_initiator: false },
        };
        let NewJob { peer, kind, ref leg, is_in_regions, ref kept, ref summing, .. } = *spec;
        let job = movers::Job {
            id,
            peer,
            label,
            kind,
            leg,
            is_in_regions,
            kept: kept.as_ref(),
            summing: summing.as_ref(),
        };
        match self.movers.start(job, cx) {
            Ok(mover) => *ours = OurPart::Running(mover),
            Err(error) => self.handle_done(id, Err(error), cx),
        }
    }

    fn end_our_part(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !matches!(job.ours, OurPart::Nothing)) else {
            return;
        };
        let peer = job.spec.peer;
        let link = &mut cx.links[peer];
        let has_begun_access = job.spec.accesses_peer() && !matches!(job.ours, OurPart::FetchingHandles);
        job.ours = OurPart::Nothing;
        if let Some(access) = link.access().filter(|_| has_begun_access) {
            access.end();
        }
        self.peers[peer].local -= 1;
        if self.peers[peer].local == 0 && link.closing().is_some() {
            cx.events.push(Event::CloseMayAdvance(peer));
        }
    }

    fn finish_if_over(&mut self, id: JobId, cx: &mut Cx) {
        let is_over = |job: &Job| matches!(job.ours, OurPart::Nothing) && job.theirs == PeersPart::Nothing;
        if self.jobs.get(&id).is_some_and(is_over)
            && let Some(Job { spec: NewJob { peer, kind, leg, role, .. }, on_peers_gpu, error, .. }) =
                self.jobs.remove(&id)
        {
            self.peers[peer].all.remove(&id);
            self.on_peers_gpus -= usize::from(on_peers_gpu);
            cx.links.count_ended_job(peer);
            if let Role::Served { number } = role {
                self.peers[peer].served.remove(&number);
            }
            self.finished.push_back(FinishedJob { peer, kind, leg, role, error });
        }
    }
}

impl Job {
    /// Frees the claim word of a job that the peer was invited to, and returns whether we were first to it.
    fn withdraw_invitation(&mut self, cx: &mut Cx) -> bool {
        let (PeersPart::Invited(claim), Some(link)) = (self.theirs, cx.links[self.spec.peer].shm()) else {
            return false;
        };
        let is_ours = link.claims.take_back(claim, self.spec.id);
        self.theirs = if is_ours { PeersPart::Nothing } else { PeersPart::Claimed };
        is_ours
    }
}
