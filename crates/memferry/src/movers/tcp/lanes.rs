//! Bulk data over TCP: a stream of *segments* each way, sent round-robin over a few sockets, the *lanes*.
//!
//! Both ends follow the same rotation, so segments arrive in order, while each lane has its own congestion window.

use std::collections::VecDeque;
use std::ops::Range;

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::protocol::frame::JobLabel;
use crate::sys::socket::Socket;

pub(super) const MAX_SEGMENT: u64 = 1 << 20;

/// Sent in place of bytes that cannot be read.
static ZEROS: [u8; 4096] = [0; 4096];

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub(super) struct Header {
    /// The job's number in its `CopyRequest`.
    job: u64,
    from_initiator: u32,
    length: u32,
}

impl Header {
    pub(super) fn label(&self) -> JobLabel {
        JobLabel { number: self.job, from_initiator: self.from_initiator != 0 }
    }

    pub(super) fn length(&self) -> u64 {
        self.length.into()
    }
}

/// What one system call achieved.
#[derive(PartialEq, Eq)]
pub(super) enum Flow {
    Blocked,
    Moved,
    /// The segment is complete.
    Finished,
    /// The segment's memory faulted. The rest of it is sent as zeros, or dropped on receipt, so that the stream stays
    /// in step.
    Faulted,
}

/// The state of one direction: sending or receiving.
#[derive(Default)]
struct Half {
    lane: usize,
    /// Boxed, so that a range can point at it.
    header: Box<Header>,
    /// The address ranges that are left of the current segment.
    ranges: VecDeque<Range<u64>>,
    /// True from when the lane returns `AGAIN` until the poller reports it ready.
    is_blocked: bool,
}

pub(super) struct Lanes {
    pub(super) sockets: Vec<Socket>,
    out: Half,
    into: Half,
    /// How many bytes of the next incoming header have arrived.
    header_bytes: usize,
    /// A buffer for receiving bytes that are to be dropped.
    drain: Vec<u8>,
}

impl Half {
    fn left(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// Replaces the segment's remaining ranges with repetitions of one buffer.
    fn redirect(&mut self, start: u64, size: usize) {
        let left = self.left();
        self.ranges =
            (0..left).step_by(size).map(|done| start..start + (left - done).min(size as u64)).collect();
    }

    unsafe fn step(&mut self, lanes: &[Socket], sends: bool) -> Result<Flow, Errno> {
        if self.is_blocked {
            return Ok(Flow::Blocked);
        }
        // SAFETY: the caller vouches for the ranges.
        let mut moved = match unsafe { lanes[self.lane].transfer(sends, self.ranges.iter()) } {
            Err(Errno::AGAIN) => {
                self.is_blocked = true;
                return Ok(Flow::Blocked);
            }
            Err(Errno::FAULT) => return Ok(Flow::Faulted),
            Ok(0) => return Err(Errno::CONNRESET),
            moved => moved?,
        };
        while let Some(range) = self.ranges.pop_front_if(|range| range.end - range.start <= moved) {
            moved -= range.end - range.start;
        }
        let Some(range) = self.ranges.front_mut() else {
            self.lane = (self.lane + 1) % lanes.len();
            return Ok(Flow::Finished);
        };
        range.start += moved;
        Ok(Flow::Moved)
    }
}

impl Lanes {
    pub(super) fn new(sockets: Vec<Socket>) -> Self {
        Self { sockets, out: Half::default(), into: Half::default(), header_bytes: 0, drain: Vec::new() }
    }

    pub(super) fn on_ready(&mut self) {
        (self.out.is_blocked, self.into.is_blocked) = (false, false);
    }

    /// Starts a segment of 1 to `MAX_SEGMENT` bytes from these ranges. The previous segment must have been written.
    pub(super) fn begin_writing(
        &mut self,
        JobLabel { number: job, from_initiator }: JobLabel,
        ranges: Vec<Range<u64>>,
    ) {
        self.out.ranges = ranges.into();
        *self.out.header =
            Header { job, from_initiator: from_initiator.into(), length: self.out.left() as u32 };
        let header = self.out.header.as_bytes().as_ptr_range();
        self.out.ranges.push_front(header.start as u64..header.end as u64);
    }

    /// # Safety
    ///
    /// The segment's memory must still be held.
    pub(super) unsafe fn write(&mut self) -> Result<Flow, Errno> {
        // SAFETY: the caller vouches for the payload, and the header is ours.
        let flow = unsafe { self.out.step(&self.sockets, true) }?;
        if flow == Flow::Faulted {
            let end_of_header = self.out.header.as_bytes().as_ptr_range().end as u64;
            let header = self.out.ranges.pop_front_if(|range| range.end == end_of_header);
            self.out.redirect(ZEROS.as_ptr() as u64, ZEROS.len());
            if let Some(header) = header {
                self.out.ranges.push_front(header);
            }
        }
        Ok(flow)
    }

    /// The header of the next incoming segment. Call only once the previous segment has been read. It returns the same
    /// header until `begin_reading`.
    pub(super) fn header(&mut self) -> Result<Option<Header>, Errno> {
        while self.header_bytes < size_of::<Header>() {
            if self.into.is_blocked {
                return Ok(None);
            }
            match self.sockets[self.into.lane].read(&mut self.into.header.as_mut_bytes()[self.header_bytes..])
            {
                Err(Errno::AGAIN) => self.into.is_blocked = true,
                Ok(0) => return Err(Errno::CONNRESET),
                length => self.header_bytes += length?,
            }
        }
        Ok(Some(*self.into.header))
    }

    /// Starts reading the segment into ranges that add up to its length. With `None`, the segment is dropped.
    pub(super) fn begin_reading(&mut self, ranges: Option<Vec<Range<u64>>>) {
        self.header_bytes = 0;
        match ranges {
            Some(ranges) => self.into.ranges = ranges.into(),
            None => {
                self.into.ranges.push_back(0..self.into.header.length());
                self.drop_the_rest();
            }
        }
    }

    /// Drops the rest of the segment that is being read, so that its memory is not touched again.
    pub(super) fn drop_the_rest(&mut self) {
        self.drain.resize(64 << 10, 0);
        self.into.redirect(self.drain.as_mut_ptr() as u64, self.drain.len());
    }

    /// # Safety
    ///
    /// Unless the rest was dropped, the segment's memory must still be held, and be free to be written.
    pub(super) unsafe fn read(&mut self) -> Result<Flow, Errno> {
        // SAFETY: the caller vouches for the payload, and the drain is ours.
        let flow = unsafe { self.into.step(&self.sockets, false) }?;
        if flow == Flow::Faulted {
            self.drop_the_rest();
        }
        Ok(flow)
    }
}
