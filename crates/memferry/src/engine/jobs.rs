//! A job is one leg of a transfer, as one side runs it.
//!
//! It ends only when its own work has stopped, no GPU or network card has any of it queued, and a peer that was asked
//! to help has answered. That holds for failure and cancellation too, so a finished request is safe to reuse.

use std::collections::VecDeque;
use std::sync::Arc;

use memferry_verbs::Registration;

use super::gpu::Launch;
use super::replays::{self, Replay};
use super::transfers::Refusals;
use super::{Engine, Peer};
use crate::Error;
use crate::memory::imports::Import;
use crate::mover::Leg;
use crate::mover::direct::{self, Direct, HostCopy, STEP_BYTES};
use crate::mover::rails::CardCopy;
use crate::mover::staged::Stager;
use crate::protocol::frame::{Frame, Setback};
use crate::protocol::select::{Mover, Route};

/// A host copy up to this size is made by the call that starts it.
const COPY_AT_ONCE: u64 = 64 << 10;

/// Host copies with steps left. Each runs to its end before the next starts, except that short ones pass long ones.
#[derive(Default)]
pub(super) struct Runnable([VecDeque<u64>; 2]);

impl Runnable {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0[0].is_empty() & self.0[1].is_empty()
    }

    pub(super) fn push(&mut self, job: u64, bytes: u64) {
        self.0[usize::from(bytes > STEP_BYTES)].push_back(job);
    }
}

pub(super) enum Owner {
    Transfer {
        id: u64,
        route: Route,
        refusals: Refusals,
    },
    /// The peer asked for it, under this number.
    Peer(u64),
}

pub(super) enum Work {
    Done,
    Host(HostCopy),
    /// It waits for the descriptors of this many extents.
    Mapping {
        lacking: usize,
    },
    Staged {
        stager: Stager,
        area: u64,
    },
    GpuStaged(Stager),
    /// It waits for windows on the peer's side of these pieces.
    Exposing(Vec<usize>),
    OnRails(Box<CardCopy>),
    /// `slots` is where its GPU, if it has one, finds the pipe's.
    Piped {
        stager: Stager,
        slots: u64,
    },
}

pub(super) struct Job {
    pub(super) peer: Peer,
    pub(super) owner: Owner,
    pub(super) work: Work,
    pub(super) on_gpu: u32,
    /// A segment is being written from its buffer.
    pub(super) in_pipe: bool,
    /// Its chains that the network cards have not finished, and the registrations that are its own.
    pub(super) on_rails: u32,
    pub(super) pins: Vec<Registration>,
    pub(super) awaits_peer: bool,
    /// The peer was only invited, and we have not looked whether it came.
    pub(super) ticket: Option<u8>,
    pub(super) is_invitation: bool,
    pub(super) leg: Leg,
    pub(super) imports: Vec<Arc<[Import]>>,
    /// The kept launch that this job runs, which then holds its imports.
    pub(super) replay: Option<Arc<Replay>>,
    setback: Option<Setback>,
}

impl Job {
    fn new(peer: Peer, owner: Owner, leg: Leg, awaits_peer: bool) -> Self {
        Self {
            peer,
            owner,
            work: Work::Done,
            on_gpu: 0,
            in_pipe: false,
            on_rails: 0,
            pins: Vec::new(),
            awaits_peer,
            ticket: None,
            is_invitation: false,
            leg,
            imports: Vec::new(),
            replay: None,
            setback: None,
        }
    }

    pub(super) fn has_setback(&self) -> bool {
        self.setback.is_some()
    }

    /// How the peer knows the job with this id: the number in its `Assist`, and whether we sent that.
    pub(super) fn label(&self, id: u64) -> (u64, bool) {
        if let Owner::Peer(number) = self.owner { (number, false) } else { (id, true) }
    }
}

impl Engine {
    /// Numbers a job of this transfer.
    pub(super) fn add_job(&mut self, transfer: u64) -> u64 {
        let job = self.fresh_id();
        self.transfers.entry(transfer).and_modify(|transfer| transfer.jobs.push(job));
        job
    }

    pub(super) fn start_own_job(
        &mut self,
        peer: Peer,
        transfer: u64,
        route: Route,
        leg: Leg,
        refusals: Refusals,
    ) {
        let (id, awaits_peer) = (self.add_job(transfer), !matches!(route, Route::Own(_)));
        if awaits_peer {
            let assist = self.describe_job(id, peer, transfer, route.mover(), &leg, Self::expose);
            self.post(peer, &Frame::Assist(assist));
        }
        let own_part = (!matches!(route, Route::Peer(_))).then(|| route.mover());
        self.start_job(
            id,
            peer,
            Owner::Transfer { id: transfer, route, refusals },
            leg,
            own_part,
            awaits_peer,
        );
    }

    /// The job may have ended by the time this returns.
    pub(super) fn start_job(
        &mut self,
        id: u64,
        peer: Peer,
        owner: Owner,
        leg: Leg,
        mover: Option<Mover>,
        awaits_peer: bool,
    ) {
        self.rouse(peer);
        self.jobs.insert(id, Job::new(peer, owner, leg, awaits_peer));
        match mover {
            Some(mover) => self.resume_job(id, mover),
            None => self.settle_job(id),
        }
    }

    /// The leg only tells the direction, the context and the bytes: a launch may fail, but is never refused.
    pub(super) fn start_replay_job(
        &mut self,
        id: u64,
        peer: Peer,
        transfer: u64,
        leg: Leg,
        replay: Arc<Replay>,
    ) {
        let owner = Owner::Transfer { id: transfer, route: replays::ROUTE, refusals: Refusals::default() };
        let (context, list) = (replay.context, replay.list.clone());
        self.jobs.insert(id, Job { on_gpu: 1, replay: Some(replay), ..Job::new(peer, owner, leg, false) });
        // SAFETY: the transfer holds the regions, and the job the imports, until the launch has come back.
        unsafe { self.launch(context, list, Launch::Copy { job: id }) };
    }

    pub(super) fn resume_job(&mut self, id: u64, mover: Mover) {
        self.begin_work(id, mover).unwrap_or_else(|setback| self.set_back(id, setback));
    }

    fn begin_work(&mut self, id: u64, mover: Mover) -> Result<(), Setback> {
        match (mover, self.jobs.get(&id)) {
            (Mover::Rdma, _) => return self.begin_card_copy(id),
            (Mover::RdmaStaged, Some(job)) => {
                self.open_slots(job.peer).map_err(|error| Setback::Refused(Some(error.to_string())))?
            }
            _ => {}
        }
        let Some(Job { peer, leg, work, imports, on_gpu, .. }) = self.jobs.get_mut(&id) else {
            return Ok(());
        };
        let (peer, packs, connection) = (*peer, leg.is_outgoing(), &mut self.connections[*peer]);
        match (mover, leg.context()) {
            (Mover::Tcp, context) if let Some(piping) = &mut connection.piping => {
                let slots = context
                    .map_or(Ok(0), |_| piping.slots(packs).address_for(context))
                    .map_err(Setback::Failed)?;
                *work = Work::Piped { stager: Stager::new(leg), slots };
                self.start_piping(peer, id, packs, context.is_some());
            }
            (Mover::Staged | Mover::RdmaStaged, _) => {
                let area = connection
                    .staging()
                    .ok_or(Setback::Refused(None))?
                    .area_for(leg)
                    .map_err(Setback::Failed)?;
                *work = Work::Staged { stager: Stager::new(leg), area };
                if packs {
                    self.start_packing(peer, id);
                }
            }
            (Mover::GpuStaged, Some(context)) => {
                *work = Work::GpuStaged(Stager::new(leg));
                if packs {
                    self.start_packing_parcels(peer, context, id);
                }
            }
            _ => {
                let process = &connection.process;
                let far = (process.incarnation, process.pid.filter(|_| connection.placement.own_vm.read));
                match direct::prepare(leg, mover, far, imports)? {
                    Direct::Host(copy) => {
                        *work = Work::Host(copy);
                        let bytes = leg.bytes();
                        if bytes > COPY_AT_ONCE || !self.step_job(id) {
                            self.runnable.push(id, bytes);
                        }
                    }
                    Direct::GpuSpan(context, span) => {
                        (*work, *on_gpu) = (Work::Done, 1);
                        // SAFETY: the job holds both sides and the imports until the launch has come back.
                        unsafe { self.launch_with_others(context, span, Launch::Copy { job: id }) };
                    }
                    Direct::Unmapped(extents) => {
                        *work = Work::Mapping { lacking: extents.len() };
                        self.start_mapping(peer, id, extents);
                    }
                    Direct::Gpu(context, list) => {
                        (*work, *on_gpu) = (Work::Done, 1);
                        let list = Arc::new(list);
                        self.keep_replay(id, context, &list);
                        // SAFETY: the job holds both sides and the imports until the launch has come back.
                        unsafe { self.launch(context, list, Launch::Copy { job: id }) };
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes a step of the first short copy and of the first long one, and says whether there was any.
    pub(super) fn step_jobs(&mut self) -> bool {
        let busy = !self.runnable.is_empty();
        for queue in 0..2 {
            if let Some(job) = self.runnable.0[queue].pop_front()
                && !self.step_job(job)
            {
                self.runnable.0[queue].push_front(job);
            }
        }
        busy
    }

    /// Says whether that was the last.
    fn step_job(&mut self, id: u64) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return true };
        let Work::Host(copy) = &mut job.work else {
            self.take_job_back(id);
            return true;
        };
        // SAFETY: our buffers are held until the job ends. The peer's are held until we answer its revocation,
        // settle its offer or let go of the connection, each of which waits for the job too.
        match unsafe { copy.step(&mut self.stopover) } {
            Ok(false) => return false,
            Ok(true) => {
                job.work = Work::Done;
                self.settle_job(id);
            }
            Err(setback) => {
                if let (Setback::Refused(Some(_)), peer, writes) = (&setback, job.peer, job.leg.is_outgoing())
                {
                    let rights = &mut self.connections[peer].placement.own_vm;
                    (rights.read, rights.write) = (rights.read && writes, false);
                    let abilities = Frame::Abilities(*rights);
                    self.post(peer, &abilities);
                }
                self.set_back(id, setback);
            }
        }
        true
    }

    pub(super) fn stop_job(&mut self, id: u64, error: Error) {
        self.set_back(id, Setback::Failed(error));
    }

    pub(super) fn set_back(&mut self, id: u64, setback: Setback) {
        self.withdraw_invitation(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.work = Work::Done;
        if job.setback.is_none() {
            job.setback = Some(setback);
            if let (true, peer) = (job.awaits_peer, job.peer) {
                self.post(peer, &Frame::Abort { job: id });
            }
        }
        self.settle_job(id);
    }

    /// The peer touches nothing of the job any more.
    pub(super) fn on_peer_finished(&mut self, id: u64, outcome: Result<(), Setback>) {
        self.withdraw_invitation(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.awaits_peer = false;
        let needs_peer = match &job.work {
            // What it has put into the pipe may still be on its way.
            Work::Piped { stager, .. } => stager.packs,
            work => matches!(work, Work::Staged { .. } | Work::GpuStaged(_)),
        };
        match outcome {
            Err(setback) => self.set_back(id, setback),
            Ok(()) if needs_peer => self.stop_job(id, Error::protocol("it ended a staged copy early")),
            Ok(()) => self.settle_job(id),
        }
    }

    /// Ends the job if nothing of it is left.
    pub(super) fn settle_job(&mut self, id: u64) {
        let is_over = |job: &Job| {
            matches!(job.work, Work::Done)
                && job.on_gpu + job.on_rails == 0
                && !job.in_pipe
                && !job.awaits_peer
        };
        if self.jobs.get(&id).is_some_and(is_over)
            && let Some(Job { peer, owner, leg, imports, replay, pins, setback, .. }) = self.jobs.remove(&id)
        {
            drop((imports, replay, pins));
            match owner {
                Owner::Transfer { id: transfer, route, refusals } => {
                    self.on_job_finished(transfer, id, route, leg, refusals, setback)
                }
                Owner::Peer(number) => self.finish_assist(peer, number, leg, setback),
            }
        }
    }

    pub(super) fn jobs_of(&self, peer: Peer) -> Vec<u64> {
        self.jobs.iter().filter(|(_, job)| job.peer == peer).map(|(&id, _)| id).collect()
    }

    pub(super) fn has_gpu_work_for(&self, peer: Peer) -> bool {
        self.connections[peer].short_fetches > 0
            || self.jobs.values().any(|job| job.peer == peer && job.on_gpu > 0)
    }
}
