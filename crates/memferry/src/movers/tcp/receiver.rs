//! Receiving one connection's segments, each into its job.

use std::ops::Range;

use super::buffers::{BUFFER_SIZE, Buffer, Buffers};
use super::jobs::TcpJobs;
use super::lanes::{Flow, Lanes, MAX_SEGMENT};
use super::{broken, faulted};
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::events::JobId;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::JobError;

/// Where the bytes of the segment in hand go.
#[derive(Clone, Copy)]
enum Destination {
    /// Into the host memory of this job.
    Job(JobId),
    /// Into the buffer that is being filled.
    Buffer,
    /// Nowhere, because their job has stopped.
    Nowhere,
}

/// A buffer that collects a job's segments until it has enough to be worth a launch.
#[derive(Clone, Copy)]
struct Filling {
    job: JobId,
    buffer: Buffer,
    /// Where the job's GPU or CPU finds the first buffer.
    base: u64,
}

pub(super) struct Receiver {
    peer: PeerIndex,
    buffers: Buffers,
    filling: Option<Filling>,
    reading: Option<Destination>,
    /// The highest number that a copy request of the peer's has had. A segment can overtake its own request, and then
    /// has to wait for it.
    last_request: u64,
}

impl Receiver {
    pub(super) fn new(peer: PeerIndex) -> Self {
        Self { peer, buffers: Buffers::default(), filling: None, reading: None, last_request: 0 }
    }

    pub(super) fn handle_copy_request(&mut self, number: u64) {
        self.last_request = self.last_request.max(number);
    }

    pub(super) fn handle_unpacked(&mut self, buffer: Buffer) {
        self.buffers.give_back(buffer);
    }

    /// Makes one system call, and returns whether it moved anything.
    pub(super) fn read(&mut self, lanes: &mut Lanes, jobs: &mut TcpJobs, cx: &mut Cx) -> Result<bool> {
        if self.reading.is_none() {
            self.reading = self.begin_segment(lanes, jobs, cx)?;
        }
        let destination = match self.reading {
            None => return Ok(false),
            Some(Destination::Job(id)) if jobs.running(id).is_none() => {
                lanes.drop_the_rest();
                *self.reading.insert(Destination::Nowhere)
            }
            Some(destination) => destination,
        };
        // SAFETY: a job that is running holds its memory, and the buffers are ours.
        let flow = unsafe { lanes.read() }.map_err(broken)?;
        if flow == Flow::Finished {
            self.reading = None;
        }
        match (flow, destination) {
            (Flow::Blocked, _) => return Ok(false),
            (Flow::Faulted, Destination::Job(id)) => jobs.stop(id, faulted(), cx),
            (Flow::Finished, Destination::Job(id)) => jobs.complete_if_empty(id, cx),
            (Flow::Finished, Destination::Buffer) => {
                let wants_more = |filling: Filling| {
                    let job = jobs.running(filling.job);
                    job.is_some_and(|job| filling.buffer.length < job.packer.next_length(BUFFER_SIZE))
                };
                if !self.filling.is_some_and(wants_more) {
                    self.unpack(jobs, cx);
                }
            }
            _ => {}
        }
        Ok(true)
    }

    /// `None` if no segment has come, or there is nowhere to put it yet.
    fn begin_segment(
        &mut self,
        lanes: &mut Lanes,
        jobs: &mut TcpJobs,
        cx: &mut Cx,
    ) -> Result<Option<Destination>> {
        let Some(header) = lanes.header().map_err(broken)? else { return Ok(None) };
        let (label, length) = (header.label(), header.length());
        if label.from_initiator && label.number > self.last_request {
            return Ok(None);
        }
        let does_not_fit = || Err(Error::protocol("a segment does not fit its copy"));
        if !(1..=MAX_SEGMENT).contains(&length) {
            return does_not_fit();
        }
        let id = jobs.receiver_of(self.peer, label);
        if self
            .filling
            .is_some_and(|filling| Some(filling.job) != id || filling.buffer.length + length > BUFFER_SIZE)
        {
            self.unpack(jobs, cx);
        }
        let Some((id, job)) = id.and_then(|id| Some((id, jobs.running_mut(id)?))) else {
            // The job was stopped while the segment was on its way.
            lanes.begin_reading(None);
            return Ok(Some(Destination::Nowhere));
        };
        let filled = self.filling.map_or(0, |filling| filling.buffer.length);
        if filled + length > job.packer.left() {
            return does_not_fit();
        }
        let gpu = job.packer.gpu;
        if !job.needs_buffers() {
            lanes.begin_reading(Some(job.packer.next_ranges(length, usize::MAX)));
            return Ok(Some(Destination::Job(id)));
        }
        if self.filling.is_none() {
            match self.buffers.address_for(gpu, cx) {
                Ok(base) => {
                    self.filling =
                        base.and_then(|base| Some(Filling { job: id, buffer: self.buffers.take(0)?, base }))
                }
                Err(error) => {
                    jobs.stop(id, Err(JobError::Failed(error)), cx);
                    return self.begin_segment(lanes, jobs, cx);
                }
            }
        }
        let Some(Filling { buffer, .. }) = &mut self.filling else { return Ok(None) };
        buffer.length += length;
        let Range { start, end } = buffer.range(self.buffers.address());
        lanes.begin_reading(Some(std::iter::once(start + filled..end).collect()));
        Ok(Some(Destination::Buffer))
    }

    /// Has the buffer that is being filled unpacked.
    fn unpack(&mut self, jobs: &mut TcpJobs, cx: &mut Cx) {
        match self.filling.take() {
            Some(Filling { job, buffer, base }) if jobs.running(job).is_some() => {
                jobs.launch(job, buffer, base, cx)
            }
            Some(Filling { buffer, .. }) => self.buffers.give_back(buffer),
            None => {}
        }
    }
}
