//! Passing staging slots back and forth.

use super::dispatch::unknown_job;
use super::gpu::Launch;
use super::jobs::{Owner, Work};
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
    fn staging(&mut self, peer: Peer) -> Option<&mut Staging> {
        self.connections[peer].link.as_mut().map(|link| &mut link.staging)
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
        while let Some(link) = &mut self.connections[peer].link
            && let Some(&job) = link.staging.packers.front()
        {
            let Some(Work::Staged(stager)) = self.jobs.get(&job).map(|job| &job.work) else {
                link.staging.packers.pop_front();
                continue;
            };
            let Some(slot) = link.staging.take_slot() else { return };
            self.stage(Filling { job, peer, slot, length: stager.next_length(), packs: true });
        }
    }

    pub(super) fn on_chunk(
        &mut self,
        peer: Peer,
        number: u64,
        from_initiator: bool,
        slot: u8,
        length: u64,
    ) -> Result<()> {
        let id =
            if from_initiator { self.connections[peer].assists.get(&number).copied() } else { Some(number) };
        match id.and_then(|id| Some((id, self.jobs.get(&id)?))) {
            Some((_, job)) if job.peer != peer => return Err(unknown_job()),
            Some((id, job)) if let Work::Staged(stager) = &job.work => {
                if stager.packs || slot >= SLOTS || length > stager.left.min(SLOT_SIZE) {
                    return Err(Error::protocol("a staged chunk does not fit its copy"));
                }
                self.stage(Filling { job: id, peer, slot, length, packs: false });
            }
            // The job was stopped while the chunk was on its way.
            _ => self.post(peer, &Frame::SlotFree { slot }),
        }
        Ok(())
    }

    fn stage(&mut self, filling: Filling) {
        let Some(job) = self.jobs.get_mut(&filling.job) else { return };
        let Work::Staged(stager) = &mut job.work else { return };
        // SAFETY: the job holds its buffer and keeps the connection, and the callers checked slot and length.
        let chunk = unsafe { stager.advance(filling.slot, filling.length) };
        if stager.left == 0 {
            job.work = Work::Done;
        }
        match chunk {
            Chunk::Copied => self.on_staged(filling, Ok(())),
            Chunk::Launch(context, list) => {
                job.on_gpu += 1;
                // SAFETY: as above; the job does not end before the launch has come back.
                if let Err(error) = unsafe { self.launch(context, list, Launch::Stage(filling)) } {
                    self.on_launch_finished(Launch::Stage(filling), Err(error));
                }
            }
        }
    }

    pub(super) fn on_staged(
        &mut self,
        Filling { job, peer, slot, length, packs }: Filling,
        result: Result<()>,
    ) {
        let owner =
            self.jobs.get(&job).filter(|job| !job.has_setback() && result.is_ok()).map(|job| &job.owner);
        match (packs, owner) {
            (false, _) => self.post(peer, &Frame::SlotFree { slot }),
            (true, Some(&Owner::Peer(job))) => {
                self.post(peer, &Frame::Chunk { job, from_initiator: false, slot, length })
            }
            (true, Some(_)) => self.post(peer, &Frame::Chunk { job, from_initiator: true, slot, length }),
            (true, None) => self.staging(peer).into_iter().for_each(|staging| staging.free_slot(slot)),
        }
        match result {
            Ok(()) => self.settle_job(job),
            Err(error) => self.stop_job(job, error),
        }
    }

    /// After a launch, which may have left its slot unused.
    pub(super) fn resume_packing(&mut self, filling: Filling) {
        if filling.packs {
            self.pack(filling.peer);
        }
    }
}
