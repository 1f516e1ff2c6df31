//! What one connection expects to receive, and where each segment goes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::segment::{Header, MAX_SEGMENT, SEGMENT_ALIGNMENT};
use super::slots::{Slot, SlotPool};
use crate::error::{Error, Result};
use crate::events::JobId;
use crate::movers::packer::Packer;
use crate::protocol::fair_queue::Flow;
use crate::protocol::frame::JobLabel;

/// Where a segment's bytes go.
pub(super) enum Destination {
    /// Into the job's own host memory.
    Memory(JobId, Packer),
    Slot(FilledSlot),
    /// Nowhere, because the job has been stopped or was refused.
    Nowhere,
}

/// A slot that receives a segment, and the part of its job's memory that it is then unpacked into.
pub(super) struct FilledSlot {
    pub(super) job: JobId,
    pub(super) slot: Slot,
    pub(super) packer: Packer,
}

struct Job {
    id: JobId,
    flow: Flow,
    needs_slots: bool,
    /// The runs for which no segment has come, by their offsets. Lanes overtake each other, so there may be several.
    missing: BTreeMap<u64, Packer>,
    /// The segments that lanes are reading.
    in_flight: u32,
}

#[derive(Default)]
pub(super) struct Incoming {
    /// The jobs that expect bytes, by the labels that the peer gives them.
    jobs: FxHashMap<JobLabel, Job>,
    /// The highest job numbers that the worker has handled: of our own jobs, and of those that the peer asked for. A
    /// segment with a higher number has overtaken its job, and waits for it.
    pub(super) last_numbers: [u64; 2],
    pub(super) slots: SlotPool,
}

impl Incoming {
    pub(super) fn add(&mut self, id: JobId, label: JobLabel, flow: Flow, packer: Packer, needs_slots: bool) {
        self.jobs.insert(label, Job { id, flow, needs_slots, missing: [(0, packer)].into(), in_flight: 0 });
    }

    /// Finds a segment's destination, or returns `None` if it has none yet. Unless its destination is `Nowhere`, the
    /// lane must call `finish_segment`. An error is the peer's violation of the protocol.
    pub(super) fn place(&mut self, header: &Header) -> Result<Option<Destination>> {
        let (label, offset, length) = (header.label(), header.offset, header.length());
        let does_not_fit = || Error::protocol("a segment does not fit its copy");
        if !(1..=MAX_SEGMENT).contains(&length) || !offset.is_multiple_of(SEGMENT_ALIGNMENT) {
            return Err(does_not_fit());
        }
        let Some(job) = self.jobs.get_mut(&label) else {
            let has_ended = label.number <= self.last_numbers[usize::from(label.from_initiator)];
            return Ok(has_ended.then_some(Destination::Nowhere));
        };
        if job.needs_slots && self.slots.available(job.flow) == 0 {
            return Ok(None);
        }
        let packer = job.take_missing(offset, length).ok_or_else(does_not_fit)?;
        job.in_flight += 1;
        Ok(Some(match job.needs_slots.then(|| self.slots.take(job.flow)).flatten() {
            Some(slot) => Destination::Slot(FilledSlot { job: job.id, slot, packer }),
            None => Destination::Memory(job.id, packer),
        }))
    }

    /// A lane has read a segment of this job. Returns whether that was its last.
    pub(super) fn finish_segment(&mut self, label: JobLabel, id: JobId) -> bool {
        let Some(job) = self.jobs.get_mut(&label).filter(|job| job.id == id) else { return false };
        job.in_flight -= 1;
        job.in_flight == 0 && job.missing.is_empty() && self.jobs.remove(&label).is_some()
    }

    /// Forgets a job, and returns whether lanes are still reading into it. `None` if it has ended already.
    pub(super) fn stop(&mut self, label: JobLabel) -> Option<bool> {
        self.jobs.remove(&label).map(|job| job.in_flight > 0)
    }
}

impl Job {
    /// Removes these bytes from `missing`. Returns `None` unless all of them are missing, and they end at the job's end
    /// or at a multiple of `SEGMENT_ALIGNMENT`.
    fn take_missing(&mut self, offset: u64, length: u64) -> Option<Packer> {
        let end = offset.checked_add(length)?;
        let (&start, run) = self.missing.range(..=offset).next_back()?;
        if end > start + run.left() || !(end == self.flow.bytes || end.is_multiple_of(SEGMENT_ALIGNMENT)) {
            return None;
        }
        let mut run = self.missing.remove(&start)?;
        if start < offset {
            self.missing.insert(start, run.split_front(offset - start));
        }
        let taken = run.split_front(length);
        if run.left() > 0 {
            self.missing.insert(end, run);
        }
        Some(taken)
    }
}
