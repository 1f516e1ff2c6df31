//! Copies in two steps: one side packs its buffers into slots, while the other unpacks the slots that are full.
//!
//! One mover does this for every kind of [`Slots`].

mod gpu_slots;
mod host_slots;
mod pool;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;

pub(super) use self::gpu_slots::GpuSlots;
pub(super) use self::host_slots::HostSlots;
use super::packer::Packer;
use super::{Job, MIN_CHARGE, Mover};
use crate::cx::Cx;
use crate::device::{BusDirection, Gpu};
use crate::error::{Error, Result};
use crate::events::{Event, JobId, Launcher};
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::{FairQueue, Flow};
use crate::protocol::frame::{Frame, JobError, JobLabel};
use crate::protocol::select::PathKind;

/// From this size on, the copy threads pack or unpack a job's slots. A shorter job is over before they have woken.
const WORTH_THREADS: u64 = 1 << 20;
/// A job of up to this size is packed or unpacked without waiting for a turn, which would cost more than the copy.
const COPY_AT_ONCE: u64 = 16 << 10;
/// One poll packs and unpacks slots until it has copied this many bytes.
const BYTES_PER_POLL: u64 = 64 << 10;

/// Who uses a slot: the connection, and the GPU that packs or unpacks it, if the processor does not.
#[derive(Clone, Copy)]
pub(super) struct User {
    peer: PeerIndex,
    gpu: Option<Gpu>,
}

/// A slot, with its memory at the addresses where its user finds it.
pub(super) struct Slot<T> {
    handle: T,
    ranges: Vec<Range<u64>>,
}

/// What a frame about slots means.
pub(super) enum Notice<S: Slots> {
    /// The peer has filled a slot with this many bytes of the job with this label.
    Filled(JobLabel, S::Incoming, u64),
    /// This pool has room again.
    Freed(S::Pool),
    Nothing,
}

/// Staging memory that two peers pass back and forth.
///
/// `acquire` and `open` may return `None` for "not yet". `Notice::Freed` or `Event::MoverUnblocked` then says when to
/// try again.
pub(super) trait Slots: Default + Send + 'static {
    /// The kind of path under which the mover's events come back to it.
    const KIND: PathKind;
    /// The slots are in host memory, so a GPU that packs or unpacks them copies across the bus.
    const IS_ON_HOST: bool;
    /// Names the slots for which some jobs compete.
    type Pool: Copy + Eq + Hash + Send;
    /// A slot of ours, from `acquire` until `publish` or `recycle`.
    type Outgoing: Send;
    /// A slot of the peer's, from its announcement until `release`.
    type Incoming: Send;

    fn pool_of(&self, user: User, cx: &Cx) -> Self::Pool;

    /// Gets the memory ready for a new job, and returns whether it is. Until it is, this is called again.
    fn prepare(&mut self, user: User, cx: &mut Cx) -> Result<bool, JobError>;

    /// Room for the packer's next bytes: at least one, and no more than are left.
    fn acquire(
        &mut self,
        user: User,
        packer: &Packer,
        cx: &mut Cx,
    ) -> Result<Option<Slot<Self::Outgoing>>, JobError>;

    /// Hands a packed slot to the peer.
    fn publish(&mut self, peer: PeerIndex, slot: Self::Outgoing, label: JobLabel, cx: &mut Cx);

    /// Takes back a slot that will not be published.
    fn recycle(&mut self, peer: PeerIndex, slot: Self::Outgoing, cx: &mut Cx);

    /// Where the bytes of the peer's slot are. They stay there until it is released.
    fn open(
        &mut self,
        user: User,
        slot: &mut Self::Incoming,
        cx: &mut Cx,
    ) -> Result<Option<Vec<Range<u64>>>, JobError>;

    /// Gives the peer its slot back, whether or not it was opened.
    fn release(&mut self, peer: PeerIndex, slot: Self::Incoming, cx: &mut Cx);

    fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<Notice<Self>>;

    /// Takes back all that the peer still had, and returns the pools in which that made room for other peers.
    fn remove_peer(&mut self, peer: PeerIndex, cx: &mut Cx) -> Vec<Self::Pool>;

    /// Whether a job that waits for a slot should give up, because stalled peers hold them all.
    fn is_starved(&self, _user: User, _cx: &Cx) -> bool {
        false
    }

    /// Frees what has gone unused, and returns whether anything is left to free later.
    fn sweep(&mut self, _cx: &mut Cx) -> bool {
        false
    }

    fn shut_down(&mut self) {}
}

struct StagedJob<S: Slots> {
    user: User,
    flow: Flow,
    label: JobLabel,
    packer: Packer,
    is_prepared: bool,
    /// The peer's slots that wait to be unpacked, oldest first.
    arrived: VecDeque<S::Incoming>,
    /// For a job that unpacks, the bytes that the peer has yet to announce.
    unannounced: u64,
    /// The slots that the driving thread is to pack or unpack in the job's turn, oldest first.
    steps: VecDeque<Step<S>>,
    /// Slots that a GPU or the copy threads are packing or unpacking.
    launches: u32,
    /// Set once it has failed or been cancelled.
    stopped: Option<Result<(), JobError>>,
}

/// A slot that is being packed or unpacked.
enum InUse<S: Slots> {
    Packing(S::Outgoing),
    Unpacking(S::Incoming),
}

/// The copy of one slot by the processor.
struct Step<S: Slots> {
    slot: InUse<S>,
    ranges: Vec<Range<u64>>,
    packer: Packer,
}

fn length_of(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

pub(super) struct StagedMover<S: Slots> {
    slots: S,
    jobs: FxHashMap<JobId, StagedJob<S>>,
    /// The jobs that unpack, by the label that the peer gives them.
    unpackers: FxHashMap<(PeerIndex, JobLabel), JobId>,
    /// For each pool, the jobs that have bytes left to pack, and so compete for its slots.
    packers: FxHashMap<S::Pool, FairQueue>,
    /// The jobs that have steps, and so compete for the driving thread.
    runnable: FairQueue,
    /// The jobs that wait for a blocking call, other than for a pool to grow.
    blocked: Vec<JobId>,
    launches: Slab<(JobId, InUse<S>)>,
}

impl<S: Slots> Default for StagedMover<S> {
    fn default() -> Self {
        let (slots, jobs, unpackers, packers, runnable, blocked, launches) = Default::default();
        Self { slots, jobs, unpackers, packers, runnable, blocked, launches }
    }
}

impl<S: Slots> Mover for StagedMover<S> {
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError> {
        let packer = Packer::new(job.leg);
        if !packer.packs {
            self.unpackers.insert((job.peer, job.label.reversed()), job.id);
        }
        let staged = StagedJob {
            user: User { peer: job.peer, gpu: packer.gpu },
            flow: job.flow(),
            label: job.label,
            is_prepared: false,
            arrived: VecDeque::new(),
            unannounced: if packer.packs { 0 } else { packer.left() },
            steps: VecDeque::new(),
            launches: 0,
            stopped: None,
            packer,
        };
        self.jobs.insert(job.id, staged);
        self.advance(job.id, cx);
        Ok(())
    }

    fn cancel(&mut self, id: JobId, cx: &mut Cx) {
        self.stop(id, Ok(()), cx);
    }

    fn needs_peer(&self, id: JobId) -> bool {
        let is_unfinished =
            |job: &StagedJob<S>| if job.packer.packs { job.packer.left() } else { job.unannounced } > 0;
        self.jobs.get(&id).is_some_and(|job| job.stopped.is_none() && is_unfinished(job))
    }

    fn has_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    fn poll(&mut self, cx: &mut Cx) {
        let mut spent = 0;
        while spent < BYTES_PER_POLL
            && let Some(id) = self.runnable.front()
            && let Some(job) = self.jobs.get_mut(&id)
            && let Some(Step { slot, ranges, mut packer }) = job.steps.pop_front()
        {
            // SAFETY: the job holds its buffers, the slot is ours until it is passed on, and its length has been checked.
            unsafe { packer.advance(&ranges) };
            let charge = length_of(&ranges).max(MIN_CHARGE);
            self.runnable.charge(id, charge);
            spent += charge;
            if job.steps.is_empty() {
                self.runnable.remove(id);
            }
            self.pass_on(id, slot, cx);
        }
    }

    fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<()> {
        match self.slots.handle_frame(peer, frame, cx)? {
            Notice::Filled(label, slot, length) => {
                let id = self.unpackers.get(&(peer, label)).copied();
                let job = id.and_then(|id| self.jobs.get_mut(&id)).filter(|job| job.stopped.is_none());
                let (Some(id), Some(job)) = (id, job) else {
                    // The job was stopped while the slot was on its way.
                    self.slots.release(peer, slot, cx);
                    return Ok(());
                };
                if !(1..=job.unannounced).contains(&length) {
                    return Err(Error::protocol("a staged chunk does not fit its copy"));
                }
                job.unannounced -= length;
                job.arrived.push_back(slot);
                // A job that is not prepared, or has earlier slots waiting, is in `blocked` and will be resumed from
                // there.
                if job.is_prepared && job.arrived.len() == 1 {
                    self.unpack(id, cx);
                }
            }
            Notice::Freed(pool) => self.pack(pool, cx),
            Notice::Nothing => {}
        }
        Ok(())
    }

    fn handle_launch(&mut self, token: u64, result: Result<()>, cx: &mut Cx) {
        self.handle_task(token, result.map_err(JobError::Failed), cx);
    }

    fn handle_task(&mut self, token: u64, outcome: Result<(), JobError>, cx: &mut Cx) {
        let (id, slot) = self.launches.remove(token as usize);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.launches -= 1;
        let user = job.user;
        if outcome.is_err() {
            self.halt(id, outcome, cx);
        }
        self.pass_on(id, slot, cx);
        // The slot is free again if it was being packed, and its job has stopped.
        self.pack(self.slots.pool_of(user, cx), cx);
    }

    fn handle_unblocked(&mut self, _token: u64, cx: &mut Cx) {
        for id in std::mem::take(&mut self.blocked) {
            self.advance(id, cx);
        }
        self.pack_all(cx);
    }

    fn remove_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        for pool in self.slots.remove_peer(peer, cx) {
            self.pack(pool, cx);
        }
    }

    fn sweep(&mut self, cx: &mut Cx) -> bool {
        while let Some(id) = self.starved_job(cx) {
            self.stop(id, Err(JobError::refused("stalled peers hold the staging pool")), cx);
        }
        self.slots.sweep(cx)
    }

    fn shut_down(&mut self, _cx: &mut Cx) {
        self.slots.shut_down();
    }
}

impl<S: Slots> StagedMover<S> {
    /// Takes a job that is new, or was blocked, as far as it can go.
    fn advance(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.stopped.is_none()) else { return };
        if !job.is_prepared {
            match self.slots.prepare(job.user, cx) {
                Ok(true) => job.is_prepared = true,
                Ok(false) => return self.blocked.push(id),
                Err(error) => return self.stop(id, Err(error), cx),
            }
        }
        if job.packer.packs {
            let pool = self.slots.pool_of(job.user, cx);
            self.packers.entry(pool).or_default().push(id, job.flow);
            self.pack(pool, cx);
        } else {
            self.unpack(id, cx);
        }
    }

    fn pack_all(&mut self, cx: &mut Cx) {
        for pool in self.packers.keys().copied().collect::<Vec<_>>() {
            self.pack(pool, cx);
        }
    }

    fn starved_job(&self, cx: &Cx) -> Option<JobId> {
        let mut waiting = self.packers.values().flat_map(FairQueue::fronts);
        waiting.find(|id| self.slots.is_starved(self.jobs[id].user, cx))
    }

    /// Gives the free slots of a pool to the jobs whose turn it is, passing over the peers that may take no more.
    fn pack(&mut self, pool: S::Pool, cx: &mut Cx) {
        while let Some(queue) = self.packers.get_mut(&pool) {
            let acquire = |id| {
                let job = &self.jobs[&id];
                let acquired = self.slots.acquire(job.user, &job.packer, cx).transpose()?;
                Some((id, job.packer.left(), acquired))
            };
            let Some((id, left, acquired)) = queue.fronts().find_map(acquire) else { return };
            match acquired {
                Ok(Slot { handle, ranges }) => {
                    queue.charge(id, length_of(&ranges).max(MIN_CHARGE));
                    if length_of(&ranges) == left {
                        self.stop_packing(pool, id);
                    }
                    self.copy(id, InUse::Packing(handle), ranges, cx);
                }
                Err(error) => {
                    self.halt(id, Err(error), cx);
                    self.finish_if_over(id, cx);
                }
            }
        }
    }

    fn stop_packing(&mut self, pool: S::Pool, id: JobId) {
        if let Entry::Occupied(mut queue) = self.packers.entry(pool) {
            queue.get_mut().remove(id);
            if queue.get().is_empty() {
                queue.remove();
            }
        }
    }

    /// Unpacks the slots that have arrived for a job, in order.
    fn unpack(&mut self, id: JobId, cx: &mut Cx) {
        while let Some(job) = self.jobs.get_mut(&id)
            && let Some(mut slot) = job.arrived.pop_front()
        {
            match self.slots.open(job.user, &mut slot, cx) {
                Ok(Some(ranges)) => self.copy(id, InUse::Unpacking(slot), ranges, cx),
                not_open => {
                    job.arrived.push_front(slot);
                    return match not_open {
                        Err(error) => self.stop(id, Err(error), cx),
                        Ok(_) => self.blocked.push(id),
                    };
                }
            }
        }
    }

    /// Has a slot packed or unpacked: by the copy threads, by the driving thread, or by the GPU.
    fn copy(&mut self, id: JobId, slot: InUse<S>, ranges: Vec<Range<u64>>, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.user.gpu.is_none() && job.packer.total() >= WORTH_THREADS && cx.copy_threads.count() > 0 {
            let mut packer = job.packer.split_front(length_of(&ranges));
            job.launches += 1;
            let token = self.launches.insert((id, slot)) as u64;
            return cx.copy_threads.start(S::KIND, token, move || {
                // SAFETY: the job is not done, and the slot not passed on, before the task is over. The slot's length
                // has been checked.
                unsafe { packer.advance(&ranges) };
                Ok(())
            });
        } else if job.user.gpu.is_none() && job.packer.total() > COPY_AT_ONCE {
            let packer = job.packer.split_front(length_of(&ranges));
            job.steps.push_back(Step { slot, ranges, packer });
            return self.runnable.push(id, job.flow);
        }
        // SAFETY: the job holds its buffers, the slot is ours until it is passed on, and its length has been checked.
        let Some((gpu, mut list)) = (unsafe { job.packer.advance(&ranges) }) else {
            return self.pass_on(id, slot, cx);
        };
        if S::IS_ON_HOST {
            list.set_bus_direction(if job.packer.packs { BusDirection::ToHost } else { BusDirection::ToGpu });
        }
        job.launches += 1;
        let launcher = Launcher::Mover(S::KIND, self.launches.insert((id, slot)) as u64);
        // SAFETY: the job is not done, and the slot not passed on, before the launch is over.
        unsafe { cx.copy_queues.launch(gpu, list, job.flow, launcher, &mut cx.events) };
    }

    /// A slot has been packed or unpacked.
    fn pass_on(&mut self, id: JobId, slot: InUse<S>, cx: &mut Cx) {
        let Some(job) = self.jobs.get(&id) else { return };
        match slot {
            InUse::Packing(slot) if job.stopped.is_none() => {
                self.slots.publish(job.user.peer, slot, job.label, cx)
            }
            InUse::Packing(slot) => self.slots.recycle(job.user.peer, slot, cx),
            InUse::Unpacking(slot) => self.slots.release(job.user.peer, slot, cx),
        }
        self.finish_if_over(id, cx);
    }

    fn stop(&mut self, id: JobId, outcome: Result<(), JobError>, cx: &mut Cx) {
        let Some(&StagedJob { user, .. }) = self.jobs.get(&id) else { return };
        self.halt(id, outcome, cx);
        self.finish_if_over(id, cx);
        if cx.links[user.peer].closing().is_none() {
            self.pack(self.slots.pool_of(user, cx), cx);
        }
    }

    /// Marks a job as stopped, and gives up the slots whose copies have not begun.
    fn halt(&mut self, id: JobId, outcome: Result<(), JobError>, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.stopped.get_or_insert(outcome);
        let unopened = job.arrived.drain(..).map(InUse::Unpacking);
        for slot in job.steps.drain(..).map(|step| step.slot).chain(unopened) {
            match slot {
                InUse::Packing(slot) => self.slots.recycle(job.user.peer, slot, cx),
                InUse::Unpacking(slot) => self.slots.release(job.user.peer, slot, cx),
            }
        }
        let pool = self.slots.pool_of(job.user, cx);
        self.runnable.remove(id);
        self.stop_packing(pool, id);
    }

    fn finish_if_over(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.jobs.get(&id) else { return };
        if job.launches == 0
            && job.steps.is_empty()
            && (job.stopped.is_some() || job.packer.left() == 0)
            && let Some(job) = self.jobs.remove(&id)
        {
            self.unpackers.remove(&(job.user.peer, job.label.reversed()));
            cx.events.push(Event::JobDone(id, job.stopped.unwrap_or(Ok(()))));
        }
    }
}

#[cfg(test)]
mod suite;
