//! Staging on the host: passing slots back and forth. Staging on the GPU and piping share the first three methods.

use std::ops::Range;
use std::slice;

use super::dispatch::unknown_job;
use super::gpu::Launch;
use super::jobs::{Job, Work};
use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::mover::staged::{Chunk, SLOT_SIZE, SLOTS, Staging};
use crate::protocol::frame::Frame;

/// A slot that a job has begun to pack or unpack.
#[derive(Clone, Copy)]
pub(super) struct Filling {
    pub(super) job: u64,
    peer: Peer,
    slot: u8,
    length: u64,
    packs: bool,
}

impl Engine {
    /// Of a job that still runs.
    pub(super) fn label_for_peer(&self, id: u64) -> Option<(u64, bool)> {
        self.jobs.get(&id).filter(|job| !job.has_setback()).map(|job| job.label(id))
    }

    /// `None` if it has ended.
    pub(super) fn job_with_label(
        &self,
        peer: Peer,
        (number, from_initiator): (u64, bool),
    ) -> Result<Option<u64>> {
        let id =
            if from_initiator { self.connections[peer].assists.get(&number).copied() } else { Some(number) };
        match id.and_then(|id| self.jobs.get(&id)) {
            Some(job) if job.peer != peer => Err(unknown_job()),
            job => Ok(job.and(id)),
        }
    }

    /// Packs a job's next bytes to `staging`, or unpacks them from there. `on_launch_finished` follows, and
    /// at once if the CPU did it.
    ///
    /// # Safety
    ///
    /// The ranges must be held until then, and have no more bytes than are left of the job.
    pub(super) unsafe fn advance_stager(&mut self, id: u64, staging: &[Range<u64>], launch: Launch) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (Work::Staged { stager, .. } | Work::Piped { stager, .. } | Work::GpuStaged(stager)) =
            &mut job.work
        else {
            return;
        };
        // SAFETY: the job holds its buffer, and the caller vouches for the rest.
        let chunk = unsafe { stager.advance(staging) };
        if stager.left == 0 {
            job.work = Work::Done;
        }
        job.on_gpu += 1;
        match chunk {
            Chunk::Copied => self.on_launch_finished(launch, Ok(())),
            // SAFETY: as above; the job does not end before the launch has come back.
            Chunk::Launch(context, list) => unsafe { self.launch(context, list, launch) },
        }
    }

    fn staging(&mut self, peer: Peer) -> Option<&mut Staging> {
        self.connections[peer].staging()
    }

    pub(super) fn start_packing(&mut self, peer: Peer, job: u64) {
        if let Some(staging) = self.staging(peer) {
            staging.packers.push_back(job);
        }
        self.pack(peer);
    }

    pub(super) fn on_slot_free(&mut self, peer: Peer, slot: u8) {
        if let Some(staging) = self.staging(peer) {
            staging.free_slot(slot);
        }
        self.pack(peer);
    }

    /// Fills every free slot, for the oldest jobs.
    fn pack(&mut self, peer: Peer) {
        while let Some(staging) = self.connections[peer].staging()
            && let Some(&job) = staging.packers.front()
        {
            let Some(&Work::Staged { ref stager, area }) = self.jobs.get(&job).map(|job| &job.work) else {
                staging.packers.pop_front();
                continue;
            };
            let Some(slot) = staging.take_slot() else { return };
            self.stage(area, Filling { job, peer, slot, length: stager.next_length(SLOT_SIZE), packs: true });
        }
    }

    pub(super) fn on_chunk(&mut self, peer: Peer, label: (u64, bool), slot: u8, length: u64) -> Result<()> {
        match self.job_with_label(peer, label)?.map(|id| (id, &self.jobs[&id])) {
            Some((job, &Job { work: Work::Staged { ref stager, area }, .. })) => {
                if stager.packs || slot >= SLOTS || length > stager.left.min(SLOT_SIZE) {
                    return Err(Error::protocol("a staged chunk does not fit its copy"));
                }
                self.stage(area, Filling { job, peer, slot, length, packs: false });
            }
            // The job was stopped while the chunk was on its way.
            _ => self.post(peer, &Frame::SlotFree { slot }),
        }
        Ok(())
    }

    fn stage(&mut self, area: u64, filling: Filling) {
        let slot = area + u64::from(filling.slot) * SLOT_SIZE;
        // SAFETY: the job keeps the connection and so its slots, and the callers checked slot and length.
        unsafe {
            self.advance_stager(
                filling.job,
                slice::from_ref(&(slot..slot + filling.length)),
                Launch::Stage(filling),
            )
        };
    }

    pub(super) fn on_staged(&mut self, Filling { job, peer, slot, length, packs }: Filling, succeeded: bool) {
        match (packs, self.label_for_peer(job).filter(|_| succeeded)) {
            (false, _) => self.post(peer, &Frame::SlotFree { slot }),
            (true, Some((job, from_initiator))) => {
                self.write_slot(peer, slot, length);
                self.post(peer, &Frame::Chunk { job, from_initiator, slot, length })
            }
            (true, None) => self.staging(peer).into_iter().for_each(|staging| staging.free_slot(slot)),
        }
    }

    /// After a launch, which may have left its slot unused.
    pub(super) fn resume_packing(&mut self, filling: Filling) {
        if filling.packs {
            self.pack(filling.peer);
        }
    }
}
