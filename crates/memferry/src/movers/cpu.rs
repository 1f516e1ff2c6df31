//! Copies by the processor: within this process, through a mapping of a shared buffer, or with `process_vm_*`.

use std::collections::VecDeque;

use rustix::io::Errno;

use super::{Job, Mover};
use crate::cx::Cx;
use crate::error::{Error, ErrorKind};
use crate::events::{Event, JobId};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{Frame, JobError};
use crate::protocol::select::PathKind;
use crate::protocol::shape::{Cursor, Run, Side};
use crate::sys::copy::{LINE, copy, copy_overlapping, copy_part_of, would_crawl};
use crate::sys::process::{self, MAX_RANGES, OtherProcess, VmCopy};

/// The most that a copy moves before the worker attends to other things.
const STEP_BYTES: u64 = 1 << 20;
/// A copy up to this size is made by the call that starts it.
const COPY_AT_ONCE: u64 = 64 << 10;
/// A bounce buffer of this size stays in the cache.
const BOUNCE_BYTES: u64 = 128 << 10;

#[derive(Default)]
pub(super) struct CpuMover {
    /// The copies that take one step, and the longer ones, each in the order of their jobs' starts. A copy runs to its
    /// end before the next in its queue begins, so only short ones pass long ones.
    queues: [VecDeque<CpuCopy>; 2],
    /// Where bytes pass through, if the kernel would crawl copying them directly.
    bounce: Vec<u8>,
}

impl Mover for CpuMover {
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError> {
        let (leg, link) = (job.leg, &cx.links[job.peer]);
        let process = link.process.filter(|_| job.kind == PathKind::ProcessVm && link.placement.own_vm.read);
        let place = |piece: &super::Piece| match (job.kind, piece.remote.segment()) {
            (PathKind::Mapped, Some((segment, offset))) => Ok(leg.place(piece, segment.address() + offset)),
            (PathKind::Mapped, None) => Err(JobError::refused("the shared buffer is not mapped")),
            (PathKind::ProcessVm, _) if process.is_none() => Err(JobError::refused("process_vm_* is denied")),
            _ => Ok(leg.place(piece, piece.remote.address)),
        };
        let (cursor, total) =
            (Cursor::new(leg.pieces.iter().map(place).collect::<Result<_, _>>()?), leg.bytes());
        let source = leg.direction.source();
        let mut copy = CpuCopy {
            job: job.id,
            peer: job.peer,
            cursor,
            total,
            left: total,
            source,
            ours: leg.side,
            process,
        };
        if total > COPY_AT_ONCE || !copy.step(&mut self.bounce, cx) {
            self.queues[usize::from(total > STEP_BYTES)].push_back(copy);
        }
        Ok(())
    }

    fn cancel(&mut self, id: JobId, cx: &mut Cx) {
        for queue in &mut self.queues {
            // From both ends, since many are cancelled oldest first or newest first.
            let mut indices = (0..queue.len().div_ceil(2)).flat_map(|index| [index, queue.len() - 1 - index]);
            if let Some(index) = indices.find(|&index| queue[index].job == id) {
                queue.remove(index);
                return cx.events.push(Event::JobDone(id, Ok(())));
            }
        }
    }

    fn has_work(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    fn poll(&mut self, cx: &mut Cx) {
        for queue in &mut self.queues {
            queue.pop_front_if(|copy| copy.step(&mut self.bounce, cx));
        }
    }
}

struct CpuCopy {
    job: JobId,
    peer: PeerIndex,
    cursor: Cursor,
    total: u64,
    left: u64,
    source: Side,
    ours: Side,
    /// Set if the kernel makes the copy.
    process: Option<OtherProcess>,
}

impl CpuCopy {
    /// Makes the next step. If that was the last, it reports the job as done and returns true.
    fn step(&mut self, bounce: &mut Vec<u8>, cx: &mut Cx) -> bool {
        // SAFETY: both sides' buffers are held until the job is done.
        let copied = unsafe {
            match self.process {
                Some(process) => self.step_through_kernel(process, bounce),
                None => Ok(self.step_directly()),
            }
        };
        match &copied {
            Ok(bytes) if *bytes < self.left => {
                self.left -= bytes;
                return false;
            }
            Err(JobError::Refused(Some(_))) => self.give_up_process_vm(cx),
            _ => {}
        }
        cx.events.push(Event::JobDone(self.job, copied.map(drop)));
        true
    }

    /// The kernel has denied a call. Whoever may not read may not write either.
    fn give_up_process_vm(&self, cx: &mut Cx) {
        let rights = &mut cx.links[self.peer].placement.own_vm;
        rights.read &= self.source == self.ours;
        rights.write = false;
        let frame = Frame::VmRights(*rights);
        cx.post(self.peer, &frame);
    }

    fn source_and_destination(&self, run: &Run) -> [u64; 2] {
        [self.source, self.source.other()].map(|side| *side.of(&run.offsets))
    }

    /// # Safety
    ///
    /// The buffers on both sides must still be held.
    unsafe fn step_directly(&mut self) -> u64 {
        let mut bytes = 0;
        for _ in 0..MAX_RANGES {
            let Some(run) = self.cursor.next(STEP_BYTES - bytes) else { break };
            let [from, to] = self.source_and_destination(&run);
            let (overlaps, length) = (from.abs_diff(to) < run.length, run.length as usize);
            let (from, to) = (from as *const u8, to as *mut u8);
            // SAFETY: the run is within buffers that the caller vouches for.
            unsafe {
                if overlaps {
                    copy_overlapping(from, to, length)
                } else {
                    copy_part_of(self.total, from, to, length)
                }
            };
            bytes += run.length;
        }
        bytes
    }

    /// # Safety
    ///
    /// As for `step_directly`.
    unsafe fn step_through_kernel(
        &mut self,
        process: OtherProcess,
        bounce: &mut Vec<u8>,
    ) -> Result<u64, JobError> {
        let (mut ranges, mut bytes, writes) = (VmCopy::new(), 0, self.source == self.ours);
        // Each as its place in our buffer, its place in the bounce buffer, and its length.
        let (mut bounced, mut bounce_used) = (Vec::new(), 0);
        while !ranges.is_full()
            && bounce_used < BOUNCE_BYTES
            && let Some(run) = self.cursor.next((STEP_BYTES - bytes).min(BOUNCE_BYTES))
        {
            let [from, to] = self.source_and_destination(&run);
            let (mut ours, theirs) = if writes { (from, to) } else { (to, from) };
            // A bad pointer must still meet the kernel, which reports it.
            if would_crawl(from, to, run.length) && process::is_accessible(ours, run.length, !writes) {
                bounce.resize((2 * BOUNCE_BYTES + LINE) as usize, 0);
                let free = bounce.as_mut_ptr() as u64 + bounce_used;
                let aligned = free + theirs.wrapping_sub(free) % LINE;
                bounce_used += aligned - free + run.length;
                bounced.push((ours as *mut u8, aligned as *mut u8, run.length as usize));
                ours = aligned;
            }
            ranges.push(ours, theirs, run.length);
            bytes += run.length;
        }
        // SAFETY: the ranges are within the bounce buffer, or within buffers that the caller vouches for.
        unsafe {
            if writes {
                bounced.iter().for_each(|&(ours, bounce, length)| copy(ours, bounce, length));
            }
            match ranges.run(process, writes) {
                Ok(copied) if copied == bytes => {}
                Ok(_) => {
                    let message = "part of the buffer, on one side or the other, is unmapped or read-only";
                    return Err(JobError::Failed(Error::new(ErrorKind::BadPointer, message)));
                }
                // The peer is exiting. Its socket will say so, and that deserves no warning about speed.
                Err(Errno::SRCH) => return Err(JobError::Refused(None)),
                Err(cause) => return Err(JobError::refused(format_args!("process_vm_*: {cause}"))),
            }
            if !writes {
                bounced.iter().for_each(|&(ours, bounce, length)| copy(bounce, ours, length));
            }
        }
        Ok(bytes)
    }
}
