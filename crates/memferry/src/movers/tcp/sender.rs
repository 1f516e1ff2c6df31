//! Sending one connection's jobs, a segment at a time.

use std::collections::VecDeque;

use super::buffers::{BUFFER_SIZE, Buffer, Buffers};
use super::jobs::TcpJobs;
use super::lanes::{Flow, Lanes, MAX_SEGMENT};
use super::{broken, faulted};
use crate::cx::Cx;
use crate::error::Result;
use crate::events::JobId;
use crate::protocol::frame::{JobError, JobLabel};
use crate::sys::process::MAX_RANGES;

/// Where the bytes of the segment in hand are.
#[derive(Clone, Copy)]
enum Source {
    /// In the host memory of this job.
    Job(JobId),
    /// In the oldest packed buffer.
    Buffer,
}

#[derive(Default)]
pub(super) struct Sender {
    /// The jobs that have bytes left to send, oldest first. Direct ones send from their own memory, and
    /// the others through the buffers. They may list some that have ended.
    direct_jobs: VecDeque<JobId>,
    buffered_jobs: VecDeque<JobId>,
    buffers: Buffers,
    /// The buffers that have been packed, each with its job's label.
    packed: VecDeque<(Buffer, JobLabel)>,
    /// How much of the oldest packed buffer has gone into segments.
    dealt: u64,
    writing: Option<Source>,
    /// The last segment came from a buffer. The two kinds of job take turns, so that neither starves the other.
    wrote_a_buffer: bool,
}

impl Sender {
    pub(super) fn add(&mut self, job: JobId, needs_buffers: bool) {
        if needs_buffers { &mut self.buffered_jobs } else { &mut self.direct_jobs }.push_back(job);
    }

    /// Has one more buffer packed, and returns whether there was one to pack.
    pub(super) fn pack(&mut self, jobs: &mut TcpJobs, cx: &mut Cx) -> bool {
        while let Some(&id) = self.buffered_jobs.front() {
            let Some(packer) = jobs.running(id).map(|job| &job.packer) else {
                self.buffered_jobs.pop_front();
                continue;
            };
            match self.buffers.address_for(packer.gpu, cx) {
                Ok(Some(base)) if let Some(buffer) = self.buffers.take(packer.next_length(BUFFER_SIZE)) => {
                    jobs.launch(id, buffer, base, cx);
                    return true;
                }
                Ok(_) => break,
                Err(error) => jobs.stop(id, Err(JobError::Failed(error)), cx),
            }
        }
        false
    }

    /// Without a label, the buffer is not to be sent.
    pub(super) fn handle_packed(&mut self, buffer: Buffer, label: Option<JobLabel>) {
        match label {
            Some(label) => self.packed.push_back((buffer, label)),
            None => self.buffers.give_back(buffer),
        }
    }

    /// Makes one system call, and returns whether it moved anything.
    pub(super) fn write(&mut self, lanes: &mut Lanes, jobs: &mut TcpJobs, cx: &mut Cx) -> Result<bool> {
        if self.writing.is_none() {
            self.writing = self.begin_segment(lanes, jobs, cx);
        }
        let Some(source) = self.writing else { return Ok(false) };
        // SAFETY: a job is not done while its segment is being written, and the buffers are ours.
        match (unsafe { lanes.write() }.map_err(broken)?, source) {
            (Flow::Blocked, _) => return Ok(false),
            (Flow::Faulted, Source::Job(id)) => jobs.stop(id, faulted(), cx),
            (Flow::Finished, _) => self.end_segment(jobs, cx),
            _ => {}
        }
        Ok(true)
    }

    fn begin_segment(&mut self, lanes: &mut Lanes, jobs: &mut TcpJobs, cx: &mut Cx) -> Option<Source> {
        while self.direct_jobs.pop_front_if(|id| jobs.running(*id).is_none()).is_some() {}
        let is_direct_turn = self.wrote_a_buffer && !self.direct_jobs.is_empty();
        if let Some(&(buffer, label)) = self.packed.front().filter(|_| !is_direct_turn) {
            let (start, end) =
                (buffer.range(self.buffers.address()).start, buffer.length.min(self.dealt + MAX_SEGMENT));
            lanes.begin_writing(label, std::iter::once(start + self.dealt..start + end).collect());
            (self.dealt, self.wrote_a_buffer) = (end, true);
            return Some(Source::Buffer);
        }
        let id = *self.direct_jobs.front()?;
        let job = jobs.running_mut(id)?;
        // The segment's header takes one range.
        lanes.begin_writing(job.label, job.packer.next_ranges(MAX_SEGMENT, MAX_RANGES - 1));
        self.wrote_a_buffer = false;
        // The header promises the peer these bytes, so they are sent even if the job is stopped.
        jobs.begin_use(id);
        jobs.complete_if_empty(id, cx);
        Some(Source::Job(id))
    }

    /// The segment in hand has been written, or never will be.
    pub(super) fn end_segment(&mut self, jobs: &mut TcpJobs, cx: &mut Cx) {
        match self.writing.take() {
            Some(Source::Job(id)) => jobs.end_use(id, cx),
            Some(Source::Buffer)
                if let Some((buffer, _)) =
                    self.packed.pop_front_if(|(buffer, _)| buffer.length == self.dealt) =>
            {
                self.dealt = 0;
                self.buffers.give_back(buffer);
            }
            _ => {}
        }
    }
}
