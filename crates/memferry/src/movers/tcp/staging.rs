//! Packing one connection's outgoing jobs into slots, and unpacking its incoming ones, while other slots are on the wire.
//!
//! That is for the jobs whose memory a socket cannot use as it is. A GPU does the copies, or for a cast on the host a copy
//! thread.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::incoming::FilledSlot;
use super::jobs::TcpJobs;
use super::outgoing::PackedSlot;
use super::segment::{MAX_SEGMENT, SHORT_JOB, part_size};
use super::shared::Shared;
use super::slots::{ExtraSets, Slot, SlotMemory};
use crate::cx::Cx;
use crate::device::{BusDirection, CopyList, Gpu};
use crate::error::{Error, Result};
use crate::events::{JobId, Launcher};
use crate::movers::MIN_CHARGE;
use crate::movers::packer::Packer;
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::{FairQueue, Flow};
use crate::protocol::frame::JobError;
use crate::protocol::select::PathKind;

/// A launch may have to wait for its turn on a GPU that others use, so it packs several slots: up to their number
/// divided by this.
const PACKED_SHARE: usize = 3;

struct StagedJob {
    flow: Flow,
    gpu: Option<Gpu>,
    /// Walks the bytes that have yet to be packed, if the job sends.
    packer: Option<Packer>,
    /// The slots that have yet to be unpacked, if it receives.
    filled: Vec<FilledSlot>,
    /// The bytes that are in no launch yet. Stopping the job makes this 0.
    left: u64,
    launches: u32,
}

/// The slots of a launch, or of a copy thread's task.
enum Launch {
    Packs(JobId, Vec<PackedSlot>),
    Unpacks(JobId, Vec<Slot>),
}

/// The slots and the queue of jobs for one direction.
#[derive(Default)]
struct Half {
    memory: SlotMemory,
    /// Why the slots could not be made. The next job tries again.
    failure: Option<Error>,
    /// The jobs that have bytes to pack, or slots to unpack.
    turns: FairQueue,
}

pub(super) struct Staging {
    peer: PeerIndex,
    shared: Arc<Shared>,
    jobs: FxHashMap<JobId, StagedJob>,
    sending: Half,
    receiving: Half,
    launches: Slab<Launch>,
    /// How many of the launches unpack.
    unpacking: usize,
}

/// The connection that a launch's token belongs to.
pub(super) fn peer_of(token: u64) -> PeerIndex {
    (token >> u32::BITS) as PeerIndex
}

impl Staging {
    pub(super) fn new(peer: PeerIndex, shared: Arc<Shared>) -> Self {
        let (jobs, sending, receiving, launches) = Default::default();
        Self { peer, shared, jobs, sending, receiving, launches, unpacking: 0 }
    }

    pub(super) fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub(super) fn has_memory(&self) -> bool {
        self.sending.memory.exists() || self.receiving.memory.exists()
    }

    /// Frees the slots. No job may be left, here or on the lanes.
    pub(super) fn free_memory(&mut self) {
        let mut state = self.shared.lock();
        (state.outgoing.slots, state.incoming.slots) = Default::default();
        drop(state);
        (self.sending.memory, self.receiving.memory) = Default::default();
    }

    /// `bytes_under_way` is the size of all the connection's jobs, with this one.
    pub(super) fn add(
        &mut self,
        (id, flow, packer): (JobId, Flow, &Packer),
        bytes_under_way: u64,
        extra_sets: &ExtraSets,
        cx: &mut Cx,
    ) -> Result<()> {
        let half = if packer.packs { &mut self.sending } else { &mut self.receiving };
        let extra_sets = Some(extra_sets).filter(|_| cx.settings.io_threads > 0 && packer.gpu.is_some());
        half.failure = None;
        half.memory.grow(bytes_under_way, extra_sets, self.peer, cx);
        // The job may be the first on its GPU, for which existing slots must be pinned.
        half.memory.addresses(packer.gpu, self.peer, cx)?;
        if packer.packs {
            half.turns.push(id, flow);
        }
        let (gpu, packer) = (packer.gpu, packer.packs.then(|| packer.clone()));
        self.jobs
            .insert(id, StagedJob { flow, gpu, packer, filled: Vec::new(), left: flow.bytes, launches: 0 });
        Ok(())
    }

    pub(super) fn add_filled(&mut self, filled: FilledSlot) {
        match self.jobs.get_mut(&filled.job).filter(|job| job.left > 0) {
            Some(job) => {
                self.receiving.turns.push(filled.job, job.flow);
                job.filled.push(filled);
            }
            None => self.shared.lock().incoming.slots.give_back(filled.slot),
        }
    }

    pub(super) fn stop(&mut self, id: JobId, jobs: &mut TcpJobs, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.left = 0;
        job.filled.drain(..).for_each(|filled| self.shared.lock().incoming.slots.give_back(filled.slot));
        self.sending.turns.remove(id);
        self.receiving.turns.remove(id);
        self.release_if_over(id, jobs, cx);
    }

    /// Starts the launches that can start. After an error, the caller must stop the job that it names and call again.
    pub(super) fn advance(&mut self, cx: &mut Cx) -> Result<(), (JobId, JobError)> {
        self.add_new_slots(true, cx)?;
        self.add_new_slots(false, cx)?;
        while let Some(id) = self.sending.turns.front()
            && self.pack(id, cx).map_err(|error| (id, JobError::Failed(error)))?
        {}
        while let Some(id) = self.receiving.turns.front()
            && self.unpack(id, cx).map_err(|error| (id, JobError::Failed(error)))?
        {}
        Ok(())
    }

    /// Gives the lanes the slots that have been made for one direction.
    fn add_new_slots(&mut self, is_sending: bool, cx: &mut Cx) -> Result<(), (JobId, JobError)> {
        let half = if is_sending { &mut self.sending } else { &mut self.receiving };
        let slots = half.memory.take_new_slots().unwrap_or_else(|error| {
            half.failure = Some(error);
            Vec::new()
        });
        let mut jobs = self.jobs.iter().filter(|(_, job)| job.packer.is_some() == is_sending && job.left > 0);
        if let Some(error) = &half.failure {
            return jobs.next().map_or(Ok(()), |(&id, _)| Err((id, JobError::Failed(error.clone()))));
        } else if slots.is_empty() {
            return Ok(());
        }
        match is_sending {
            true => self.shared.lock().outgoing.slots.add(slots),
            false => self.shared.lock().incoming.slots.add(slots),
        }
        // Pinning begins now, while the first bytes are still on their way.
        jobs.try_for_each(|(&id, job)| {
            half.memory
                .addresses(job.gpu, self.peer, cx)
                .map(drop)
                .map_err(|error| (id, JobError::Failed(error)))
        })
    }

    /// Has a job's next bytes packed, and returns whether that was possible.
    fn pack(&mut self, id: JobId, cx: &mut Cx) -> Result<bool> {
        let Some(job) = self.jobs.get_mut(&id) else { return Ok(false) };
        let addresses = self.sending.memory.addresses(job.gpu, self.peer, cx)?;
        let (Some(addresses), Some(packer)) = (addresses, &mut job.packer) else { return Ok(false) };
        let mut state = self.shared.lock();
        let slots = &mut state.outgoing.slots;
        let most = if job.gpu.is_some() { slots.capacity() / PACKED_SHARE } else { 1 };
        let wanted =
            part_size(job.flow.bytes, most as u64 * MAX_SEGMENT).min(job.left).div_ceil(MAX_SEGMENT) as usize;
        // A job that may use the reserved slots does not wait for a full launch: one slot is enough.
        if slots.available(job.flow) < if slots.may_pass(job.flow) { 1 } else { wanted } {
            return Ok(false);
        }
        let taken: Vec<_> = std::iter::from_fn(|| slots.take(job.flow)).take(wanted).collect();
        drop(state);

        let (mut packed, mut copies) = (Vec::new(), Vec::new());
        for slot in taken {
            let length = part_size(job.flow.bytes, MAX_SEGMENT).min(job.left);
            packed.push(PackedSlot { slot, offset: job.flow.bytes - job.left, length });
            copies.push((packer.split_front(length), addresses.of(slot)));
            job.left -= length;
            self.sending.turns.charge(id, length.max(MIN_CHARGE));
        }
        if job.left == 0 {
            self.sending.turns.remove(id);
        }
        self.launch(id, Launch::Packs(id, packed), copies, cx);
        Ok(true)
    }

    /// Has a job's filled slots unpacked, and returns whether that was possible.
    fn unpack(&mut self, id: JobId, cx: &mut Cx) -> Result<bool> {
        let Some(job) = self.jobs.get_mut(&id) else { return Ok(false) };
        // While a launch is unpacking, the slots of long jobs gather to share the next one.
        let gathers = job.gpu.is_some() && job.flow.bytes > SHORT_JOB && self.unpacking > 0;
        let Some(addresses) = self.receiving.memory.addresses(job.gpu, self.peer, cx)?.filter(|_| !gathers)
        else {
            return Ok(false);
        };
        // Each copy thread takes one slot.
        let first = if job.gpu.is_some() { 0 } else { job.filled.len() - 1 };
        let (mut slots, mut copies) = (Vec::new(), Vec::new());
        for FilledSlot { slot, packer, .. } in job.filled.drain(first..) {
            job.left -= packer.left();
            self.receiving.turns.charge(id, packer.left().max(MIN_CHARGE));
            slots.push(slot);
            copies.push((packer, addresses.of(slot)));
        }
        if job.filled.is_empty() {
            self.receiving.turns.remove(id);
        }
        self.unpacking += 1;
        self.launch(id, Launch::Unpacks(id, slots), copies, cx);
        Ok(true)
    }

    /// Copies between each packer's bytes and the slot at the address beside it.
    fn launch(&mut self, id: JobId, launch: Launch, copies: Vec<(Packer, u64)>, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.launches += 1;
        let direction =
            if let Launch::Packs(..) = launch { BusDirection::ToHost } else { BusDirection::ToGpu };
        let token = (self.peer as u64) << u32::BITS | self.launches.insert(launch) as u64;
        let copy = move || {
            let mut list = CopyList::new(Some(direction));
            for (mut packer, address) in copies {
                let slot = address..address + packer.left();
                // SAFETY: the job holds its buffers, and keeps its connection and that one's slots from being freed. It is
                // not done before the launch or task is over.
                unsafe { packer.advance_with(&[slot], &mut list) };
            }
            list
        };
        match job.gpu {
            // SAFETY: as above.
            Some(gpu) => unsafe {
                cx.copy_queues.launch(
                    gpu,
                    copy(),
                    job.flow,
                    Launcher::Mover(PathKind::Tcp, token),
                    &mut cx.events,
                )
            },
            None => cx.copy_threads.start(PathKind::Tcp, token, move || {
                copy();
                Ok(())
            }),
        }
    }

    /// The job of a launch that has not been finished.
    pub(super) fn job_of(&self, token: u64) -> JobId {
        let (Launch::Packs(id, _) | Launch::Unpacks(id, _)) = self.launches[token as u32 as usize];
        id
    }

    /// A launch is over. If it failed, its job must have been stopped.
    pub(super) fn finish_launch(&mut self, token: u64, jobs: &mut TcpJobs, cx: &mut Cx) {
        let (id, mut state) = (self.job_of(token), self.shared.lock());
        match self.launches.remove(token as u32 as usize) {
            Launch::Packs(_, packed) => {
                packed.into_iter().for_each(|packed| state.outgoing.add_packed(id, packed))
            }
            Launch::Unpacks(_, slots) => {
                slots.into_iter().for_each(|slot| state.incoming.slots.give_back(slot));
                self.unpacking -= 1;
            }
        }
        drop(state);
        self.jobs.entry(id).and_modify(|job| job.launches -= 1);
        self.release_if_over(id, jobs, cx);
    }

    fn release_if_over(&mut self, id: JobId, jobs: &mut TcpJobs, cx: &mut Cx) {
        if self.jobs.get(&id).is_some_and(|job| job.left == 0 && job.launches == 0) {
            self.jobs.remove(&id);
            jobs.release(id, cx);
        }
    }
}
