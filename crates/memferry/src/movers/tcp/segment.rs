//! A segment is a run of one job's bytes on a lane. Its header says where they belong, so any lane may carry it.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::movers::packer::Packer;
use crate::protocol::frame::JobLabel;
use crate::sys::process::MAX_RANGES;

pub(super) const MAX_SEGMENT: u64 = 1 << 20;
/// Jobs are cut only at multiples of this. So no element is cut in two, and a peer cannot split a job into countless
/// tiny runs.
pub(super) const SEGMENT_ALIGNMENT: u64 = 64 << 10;
/// A job of up to this size is *short*: it is one segment, and may take the express lane.
pub(super) const SHORT_JOB: u64 = 256 << 10;

/// The size of the parts into which a job is cut, if none may exceed `limit`. Even a job of a few of them gets several,
/// so that lanes, or the GPU and the network, work on it at the same time.
pub(super) fn part_size(job_bytes: u64, limit: u64) -> u64 {
    (job_bytes / 8).next_multiple_of(SHORT_JOB).clamp(SHORT_JOB, limit)
}

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub(super) struct Header {
    /// The job's number in its `CopyRequest`.
    job: u64,
    /// The position of the first byte among all of the job's.
    pub(super) offset: u64,
    from_initiator: u32,
    length: u32,
    /// The kernel often starts a write at the start of a page. After a short header, a page-aligned payload would then be
    /// copied to just past its own offset in a page, where `rep movsb` on AMD's cores halves the rate of the whole lane.
    padding: [u64; 13],
}

impl Header {
    pub(super) fn new(label: JobLabel, offset: u64, length: u64) -> Self {
        let (job, from_initiator) = (label.number, label.from_initiator.into());
        Self { job, offset, from_initiator, length: length as u32, ..Self::default() }
    }

    pub(super) fn label(&self) -> JobLabel {
        JobLabel { number: self.job, from_initiator: self.from_initiator != 0 }
    }

    pub(super) fn length(&self) -> u64 {
        self.length.into()
    }
}

/// The memory that is left to be written to a socket, or to be filled from it.
#[derive(Default)]
pub(super) struct Remainder {
    ranges: VecDeque<Range<u64>>,
    /// Walks the bytes that follow those in `ranges`.
    scattered: Option<Packer>,
    bytes: u64,
}

impl Remainder {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn push_range(&mut self, start: u64, length: u64) {
        self.ranges.push_back(start..start + length);
        self.bytes += length;
    }

    /// Appends all the bytes that a packer has left. Nothing may be appended after them.
    pub(super) fn push_scattered(&mut self, packer: Packer) {
        self.bytes += packer.left();
        self.scattered = Some(packer);
    }

    /// Appends one buffer, as often as it takes to add `length` bytes.
    pub(super) fn push_repeated(&mut self, buffer: Range<*const u8>, length: u64) {
        let (start, size) = (buffer.start as u64, buffer.end as u64 - buffer.start as u64);
        (0..length).step_by(size as usize).for_each(|done| self.push_range(start, size.min(length - done)));
    }

    /// The next ranges, up to as many as one system call takes.
    pub(super) fn next_ranges(&mut self) -> &VecDeque<Range<u64>> {
        if let Some(packer) = self.scattered.as_mut().filter(|_| self.ranges.len() < MAX_RANGES / 2) {
            self.ranges.extend(packer.next_ranges(packer.left(), MAX_RANGES - self.ranges.len()));
            self.scattered.take_if(|packer| packer.left() == 0);
        }
        &self.ranges
    }

    /// Steps over bytes at the front of `next_ranges`.
    pub(super) fn advance(&mut self, mut bytes: u64) {
        while let Some(range) = self.ranges.front_mut().filter(|_| bytes > 0) {
            let step = bytes.min(range.end - range.start);
            (range.start, bytes, self.bytes) = (range.start + step, bytes - step, self.bytes - step);
            self.ranges.pop_front_if(|range| range.is_empty());
        }
    }

    /// Forgets everything, and returns how many bytes that was.
    pub(super) fn clear(&mut self) -> u64 {
        self.ranges.clear();
        self.scattered = None;
        std::mem::take(&mut self.bytes)
    }
}
