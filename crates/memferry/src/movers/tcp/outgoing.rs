//! What one connection has to send, and whose segment goes next.
//!
//! A lane that has room takes the next segment, so a slow lane carries less. Short jobs have a queue and a lane of their
//! own, since on any other lane they would wait behind the megabytes in the kernel's buffers.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::segment::{Header, MAX_SEGMENT, SHORT_JOB, part_size};
use super::slots::{Slot, SlotPool};
use crate::events::JobId;
use crate::movers::MIN_CHARGE;
use crate::movers::packer::Packer;
use crate::protocol::fair_queue::{FairQueue, Flow};
use crate::protocol::frame::JobLabel;

/// Once the express queue holds this much, further short jobs join the long ones, where more lanes serve them.
const MAX_EXPRESS_BACKLOG: u64 = 1 << 20;

/// A queue of jobs, and the lanes that serve it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Express,
    Bulk,
}

pub(super) enum Source {
    /// The job's own host memory.
    Memory(Packer),
    Slot(Slot),
}

pub(super) struct Segment {
    pub(super) job: JobId,
    pub(super) header: Header,
    pub(super) source: Source,
}

/// A slot that holds a job's bytes from `offset` on.
#[derive(Clone, Copy)]
pub(super) struct PackedSlot {
    pub(super) slot: Slot,
    pub(super) offset: u64,
    pub(super) length: u64,
}

struct Job {
    label: JobLabel,
    flow: Flow,
    class: Class,
    /// `None` if the job's bytes come in slots, or it has been stopped.
    memory: Option<Packer>,
    packed: VecDeque<PackedSlot>,
    /// The bytes that no lane has taken yet. Stopping the job makes this 0.
    left: u64,
    /// The segments that lanes are writing.
    in_flight: u32,
}

impl Job {
    /// The bytes that lanes could take now.
    fn ready(&self) -> u64 {
        self.memory
            .as_ref()
            .map_or_else(|| self.packed.iter().map(|packed| packed.length).sum(), Packer::left)
    }
}

#[derive(Default)]
struct Queue {
    /// The jobs that have bytes ready, and the total of those bytes.
    turns: FairQueue,
    bytes: u64,
    lanes: usize,
}

#[derive(Default)]
pub(super) struct Outgoing {
    jobs: FxHashMap<JobId, Job>,
    /// By `Class`.
    queues: [Queue; 2],
    pub(super) slots: SlotPool,
}

impl Outgoing {
    /// Without `memory`, the job's bytes follow by `add_packed`.
    pub(super) fn add(&mut self, id: JobId, label: JobLabel, flow: Flow, memory: Option<Packer>) {
        let express = &self.queues[Class::Express as usize];
        let passes_express =
            express.turns.front().is_some_and(|next| self.jobs[&next].flow.priority < flow.priority);
        let is_express = flow.bytes <= SHORT_JOB && (express.bytes < MAX_EXPRESS_BACKLOG || passes_express);
        let class = if is_express { Class::Express } else { Class::Bulk };
        if memory.is_some() {
            self.queues[class as usize].push(id, flow, flow.bytes);
        }
        self.jobs.insert(
            id,
            Job { label, flow, class, memory, packed: VecDeque::new(), left: flow.bytes, in_flight: 0 },
        );
    }

    pub(super) fn add_packed(&mut self, id: JobId, packed: PackedSlot) {
        match self.jobs.get_mut(&id).filter(|job| job.left > 0) {
            Some(job) => {
                job.packed.push_back(packed);
                self.queues[job.class as usize].push(id, job.flow, packed.length);
            }
            None => self.slots.give_back(packed.slot),
        }
    }

    /// Says how many lanes of each class take segments.
    pub(super) fn set_lanes(&mut self, counts: [usize; 2]) {
        self.queues.iter_mut().zip(counts).for_each(|(queue, count)| queue.lanes = count);
    }

    /// Whether a lane of this class serves a queue: its own, or one that has no lanes.
    fn serves(&self, lane: Class, queue: Class) -> bool {
        lane == queue || self.queues[queue as usize].lanes == 0
    }

    /// About how many lanes of each class could take a segment now.
    pub(super) fn demand(&self) -> [u64; 2] {
        [Class::Express, Class::Bulk].map(|lane| {
            let served = [Class::Express, Class::Bulk].into_iter().filter(|&queue| self.serves(lane, queue));
            served.map(|queue| self.queues[queue as usize].bytes.div_ceil(SHORT_JOB)).sum()
        })
    }

    /// The next segment for a lane of this class, which must call `finish_segment` for it.
    pub(super) fn next_segment(&mut self, lane: Class) -> Option<Segment> {
        let mut served = [Class::Express, Class::Bulk].into_iter().filter(|&queue| self.serves(lane, queue));
        let id = served.find_map(|queue| self.queues[queue as usize].turns.front())?;
        let job = self.jobs.get_mut(&id)?;
        let (offset, length, source) = match &mut job.memory {
            Some(packer) => {
                let length = part_size(job.flow.bytes, MAX_SEGMENT).min(job.left);
                (job.flow.bytes - job.left, length, Source::Memory(packer.split_front(length)))
            }
            None => job.packed.pop_front().map(|it| (it.offset, it.length, Source::Slot(it.slot)))?,
        };
        job.left -= length;
        job.in_flight += 1;
        let queue = &mut self.queues[job.class as usize];
        queue.bytes -= length;
        queue.turns.charge(id, length.max(MIN_CHARGE));
        if job.ready() == 0 {
            queue.turns.remove(id);
        }
        Some(Segment { job: id, header: Header::new(job.label, offset, length), source })
    }

    /// A lane has finished with a segment. Returns whether the lanes have thereby finished with its job.
    pub(super) fn finish_segment(&mut self, id: JobId, slot: Option<Slot>) -> bool {
        slot.into_iter().for_each(|slot| self.slots.give_back(slot));
        self.jobs.entry(id).and_modify(|job| job.in_flight -= 1);
        self.remove_if_over(id)
    }

    /// Sends no further segment of a job, and returns whether the lanes have thereby finished with it. A segment that
    /// has begun is still sent, because its header has promised the peer its bytes.
    pub(super) fn stop(&mut self, id: JobId) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let queue = &mut self.queues[job.class as usize];
        queue.bytes -= job.ready();
        queue.turns.remove(id);
        job.packed.drain(..).for_each(|packed| self.slots.give_back(packed.slot));
        (job.memory, job.left) = (None, 0);
        self.remove_if_over(id)
    }

    /// Whether a job has bytes that no lane has taken, so that the peer cannot have them.
    pub(super) fn has_unsent(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.left > 0)
    }

    fn remove_if_over(&mut self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.left == 0 && job.in_flight == 0)
            && self.jobs.remove(&id).is_some()
    }
}

impl Queue {
    fn push(&mut self, id: JobId, flow: Flow, bytes: u64) {
        self.turns.push(id, flow);
        self.bytes += bytes;
    }
}
