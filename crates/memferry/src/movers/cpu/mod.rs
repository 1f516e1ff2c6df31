//! Copies by the CPU: within this process, through a mapping of a shared buffer, or with `process_vm_*`.

mod copy;

use std::collections::VecDeque;

use self::copy::{CpuCopy, STEP_BYTES};
use super::{Job, Mover, Piece};
use crate::cx::Cx;
use crate::events::{Event, JobId};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{Frame, JobError};
use crate::protocol::select::PathKind;
use crate::protocol::shape::{Cursor, Shape};
use crate::sys::copy::PAGE;

/// The kind of path under which this mover's events come back to it.
const KIND: PathKind = PathKind::ProcessVm;
/// A copy up to this size is made by the call that starts it.
const COPY_AT_ONCE: u64 = 64 << 10;
/// A copy thread's task has at least this many bytes, so that handing it over costs little beside it.
const MIN_TASK_BYTES: u64 = 256 << 10;
/// With a second task queued for each thread, none idles until the worker has seen its last one finish.
const TASKS_PER_THREAD: usize = 2;

#[derive(Default)]
pub(super) struct CpuMover {
    /// The jobs that the driving thread copies: those that take one step, and the longer ones, each in the order they
    /// were started. A job runs to its end before the next in its queue begins, so only short ones pass long ones.
    queues: [VecDeque<CpuJob>; 2],
    /// The jobs that the copy threads copy, in the order they were started.
    threaded: VecDeque<ThreadedJob>,
    /// The unfinished tasks of all those jobs.
    tasks: usize,
}

struct CpuJob {
    id: JobId,
    peer: PeerIndex,
    copy: CpuCopy,
}

struct ThreadedJob {
    job: CpuJob,
    tasks: usize,
    /// Set once the job has failed or been cancelled.
    stopped: Option<Result<(), JobError>>,
}

impl Mover for CpuMover {
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError> {
        let (leg, link) = (job.leg, &cx.links[job.peer]);
        let process = link.process.filter(|_| job.kind == PathKind::ProcessVm && link.placement.own_vm.read);
        let place = |piece: &Piece| match (job.kind, piece.remote.segment()) {
            (PathKind::Mapped, Some((segment, offset))) => Ok(leg.place(piece, segment.address() + offset)),
            (PathKind::Mapped, None) => Err(JobError::refused("the shared buffer is not mapped")),
            (PathKind::ProcessVm, _) if piece.shape.as_matrices().is_some() => Err(JobError::Refused(None)),
            (PathKind::ProcessVm, _) if process.is_none() => Err(JobError::refused("process_vm_* is denied")),
            _ => Ok(leg.place(piece, piece.remote.address)),
        };
        let cursor = Cursor::new(leg.pieces.iter().map(place).collect::<Result<_, _>>()?);
        let mut started = CpuJob { id: job.id, peer: job.peer, copy: CpuCopy::new(cursor, leg, process) };
        let is_long = started.copy.left() > STEP_BYTES;
        if is_long && cx.copy_threads.count() > 0 && !overlaps_itself(job) {
            self.threaded.push_back(ThreadedJob { job: started, tasks: 0, stopped: None });
            self.start_tasks(cx);
        } else if started.copy.left() > COPY_AT_ONCE || !started.step(cx) {
            self.queues[usize::from(is_long)].push_back(started);
        }
        Ok(())
    }

    fn cancel(&mut self, id: JobId, cx: &mut Cx) {
        for queue in &mut self.queues {
            if let Some(index) = find(queue, |job| job.id == id) {
                queue.remove(index);
                return cx.events.push(Event::JobDone(id, Ok(())));
            }
        }
        if let Some(index) = find(&self.threaded, |threaded| threaded.job.id == id) {
            self.threaded[index].stopped.get_or_insert(Ok(()));
            self.finish_if_over(index, cx);
        }
    }

    fn has_work(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    fn poll(&mut self, cx: &mut Cx) {
        for queue in &mut self.queues {
            queue.pop_front_if(|job| job.step(cx));
        }
    }

    fn handle_task(&mut self, id: JobId, outcome: Result<(), JobError>, cx: &mut Cx) {
        let Some(index) = find(&self.threaded, |threaded| threaded.job.id == id) else { return };
        let threaded = &mut self.threaded[index];
        threaded.tasks -= 1;
        self.tasks -= 1;
        if outcome.is_err() {
            threaded.stopped.get_or_insert(outcome);
        }
        self.finish_if_over(index, cx);
        self.start_tasks(cx);
    }
}

impl CpuMover {
    /// Gives the copy threads the next parts of the oldest jobs.
    fn start_tasks(&mut self, cx: &mut Cx) {
        let threads = cx.copy_threads.count();
        for ThreadedJob { job, tasks, stopped } in &mut self.threaded {
            let task_bytes = job
                .copy
                .total()
                .div_ceil(threads as u64)
                .next_multiple_of(PAGE)
                .clamp(MIN_TASK_BYTES, STEP_BYTES);
            while stopped.is_none() && job.copy.left() > 0 {
                if self.tasks == threads * TASKS_PER_THREAD {
                    return;
                }
                let part = job.copy.split_front(task_bytes);
                // SAFETY: both sides' buffers are held until the job is done, which waits for its tasks.
                cx.copy_threads.start(KIND, job.id, move || unsafe { part.run_to_end() });
                *tasks += 1;
                self.tasks += 1;
            }
        }
    }

    fn finish_if_over(&mut self, index: usize, cx: &mut Cx) {
        let ThreadedJob { job, tasks, stopped } = &self.threaded[index];
        if *tasks == 0
            && (stopped.is_some() || job.copy.left() == 0)
            && let Some(ThreadedJob { job, stopped, .. }) = self.threaded.remove(index)
        {
            job.finish(stopped.unwrap_or(Ok(())), cx);
        }
    }
}

impl CpuJob {
    /// Makes the next step. If that was the last, it reports the job as done and returns true.
    fn step(&mut self, cx: &mut Cx) -> bool {
        // SAFETY: both sides' buffers are held until the job is done.
        let outcome = unsafe { self.copy.step() };
        let is_over = outcome.is_err() || self.copy.left() == 0;
        if is_over {
            self.finish(outcome, cx);
        }
        is_over
    }

    fn finish(&self, outcome: Result<(), JobError>, cx: &mut Cx) {
        if let Err(JobError::Refused(Some(_))) = outcome {
            // The kernel has denied a call. A process that may not read may not write either.
            let rights = &mut cx.links[self.peer].placement.own_vm;
            rights.read &= self.copy.is_outgoing();
            rights.write = false;
            let frame = Frame::VmRights(*rights);
            cx.post(self.peer, &frame);
        }
        cx.events.push(Event::JobDone(self.id, outcome));
    }
}

/// Searches from both ends, since jobs tend to be cancelled oldest first or newest first.
fn find<T>(queue: &VecDeque<T>, is_it: impl Fn(&T) -> bool) -> Option<usize> {
    let mut indices = (0..queue.len().div_ceil(2)).flat_map(|index| [index, queue.len() - 1 - index]);
    indices.find(|&index| is_it(&queue[index]))
}

/// Whether the job shifts a range onto part of itself, so that the order of its steps matters.
fn overlaps_itself(job: Job<'_>) -> bool {
    let overlaps = |piece: &Piece| {
        let Shape::One(run) = &piece.shape else { return false };
        let ours = piece.local.address + job.leg.side.of(&run.offsets);
        let theirs = piece.remote.address + job.leg.side.other().of(&run.offsets);
        ours.abs_diff(theirs) < run.length
    };
    job.kind == PathKind::InProcess && job.leg.pieces.iter().any(overlaps)
}
