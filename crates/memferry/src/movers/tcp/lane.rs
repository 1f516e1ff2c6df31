//! One socket for bulk data. An I/O thread, or else the thread that drives the worker, gives it bounded turns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::incoming::{Destination, FilledSlot};
use super::outgoing::{Class, Segment, Source};
use super::segment::{Header, Remainder};
use super::shared::{Report, Shared};
use super::slots::Slot;
use crate::error::Error;
use crate::events::JobId;
use crate::link::{ByteChannel, LanePermit, TcpChannel};
use crate::movers::MIN_CHARGE;
use crate::sys::poll::Interest;

/// Sent in place of bytes that cannot be read, so that the stream stays in step.
static ZEROS: [u8; 4096] = [0; 4096];
const DRAIN_SIZE: usize = 64 << 10;

pub(super) struct Lane {
    pub(super) class: Class,
    /// `None` once the socket has been closed. Whoever holds this lock may be touching a job's memory.
    pub(super) io: Mutex<Option<LaneIo>>,
    /// How many bytes the lane may move each way in one turn.
    pub(super) quantum: AtomicUsize,
    /// These two are set under the shared lock, and ask the worker to wake the lane: when there is something to send, and
    /// when an incoming segment may have found its job or a slot.
    pub(super) awaits_segments: AtomicBool,
    pub(super) awaits_destination: AtomicBool,
}

#[derive(Clone)]
pub(super) enum Failure {
    Socket(Errno),
    /// The peer broke the protocol, or an I/O thread panicked.
    Fatal(Error),
}

impl From<Errno> for Failure {
    fn from(cause: Errno) -> Self {
        Self::Socket(cause)
    }
}

/// How a turn has ended.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) has_moved: bool,
    /// The quantum was used up, so another turn may do more.
    pub(super) has_more: bool,
    /// The socket took a whole quantum.
    pub(super) sends_freely: bool,
    /// What the socket must be ready for, before another turn is of use.
    pub(super) interest: Interest,
}

/// Why one direction's part of a turn has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pause {
    Quantum,
    Socket,
    Worker,
}

/// The segment that is being written.
struct Writing {
    job: JobId,
    slot: Option<Slot>,
}

/// The segment that is being read.
enum Reading {
    /// This many bytes of its header have come.
    Header(usize),
    IntoMemory(JobId),
    IntoSlot(FilledSlot),
    Dropping,
}

pub(super) struct LaneIo {
    pub(super) channel: TcpChannel,
    _permit: LanePermit,
    shared: Arc<Shared>,
    pub(super) has_thread: bool,
    pub(super) failure: Option<Failure>,
    /// The lane begins no further segment.
    pub(super) is_retiring: bool,
    /// The connection is closing, so the lane does nothing any more.
    is_stopped: bool,

    writing: Option<Writing>,
    /// Boxed, so that a range can point at it.
    sent_header: Box<Header>,
    unsent: Remainder,
    pub(super) bytes_sent: u64,

    reading: Reading,
    received_header: Header,
    unread: Remainder,
    /// Receives the bytes that are to be dropped.
    drain: Vec<u8>,
    pub(super) bytes_received: u64,
}

impl Lane {
    pub(super) fn new(class: Class, channel: TcpChannel, permit: LanePermit, shared: Arc<Shared>) -> Self {
        let io = LaneIo {
            channel,
            _permit: permit,
            shared,
            has_thread: false,
            failure: None,
            is_retiring: false,
            is_stopped: false,
            writing: None,
            sent_header: Box::default(),
            unsent: Remainder::default(),
            bytes_sent: 0,
            reading: Reading::Header(0),
            received_header: Header::default(),
            unread: Remainder::default(),
            drain: Vec::new(),
            bytes_received: 0,
        };
        Self {
            class,
            io: Mutex::new(Some(io)),
            quantum: AtomicUsize::new(0),
            awaits_segments: false.into(),
            awaits_destination: false.into(),
        }
    }
}

impl LaneIo {
    /// Sends and receives, each until the quantum is used up or nothing more can be done. Unless it `takes_segments`, it
    /// sends only the rest of the one in hand.
    pub(super) fn take_turn(&mut self, lane: &Lane, takes_segments: bool) -> Turn {
        if self.is_stopped || self.failure.is_some() {
            return Turn::default();
        }
        let (quantum, before) = (lane.quantum.load(Relaxed) as u64, self.bytes_sent + self.bytes_received);
        let sending = self.send(lane, quantum, takes_segments);
        match sending.and_then(|sending| Ok([sending, self.receive(lane, quantum)?])) {
            Ok(pauses @ [sending, receiving]) => Turn {
                has_moved: self.bytes_sent + self.bytes_received > before,
                has_more: pauses.contains(&Pause::Quantum),
                sends_freely: sending == Pause::Quantum,
                interest: Interest { writes: sending != Pause::Worker, reads: receiving != Pause::Worker },
            },
            Err(failure) => {
                self.fail(failure);
                Turn::default()
            }
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
        self.report(Report::LaneFailed);
    }

    pub(super) fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    pub(super) fn is_reading(&self) -> bool {
        !matches!(self.reading, Reading::Header(0))
    }

    /// Lets go of every job for good. The socket stays open, because the peer would take its closing for a failure.
    pub(super) fn stop(&mut self) {
        self.is_stopped = true;
        self.unsent.clear();
        self.finish_writing();
    }

    fn report(&self, report: Report) {
        let mut state = self.shared.lock();
        state.reports.push(report);
        self.shared.publish(state, self.has_thread);
    }
}

/// Sending.
impl LaneIo {
    fn send(&mut self, lane: &Lane, quantum: u64, takes_segments: bool) -> Result<Pause, Failure> {
        let mut spent = 0;
        while spent < quantum {
            if self.writing.is_none() && !self.begin_writing(lane, takes_segments) {
                return Ok(Pause::Worker);
            }
            // SAFETY: a job holds its memory and its slots until its segments are finished, and the header is ours.
            match unsafe { self.channel.write_ranges(self.unsent.next_ranges()) } {
                Err(Errno::AGAIN) => return Ok(Pause::Socket),
                Err(Errno::FAULT) => self.send_zeros_instead(),
                written => {
                    let written = written?;
                    self.unsent.advance(written);
                    self.bytes_sent += written;
                    spent += written.max(MIN_CHARGE);
                }
            }
            if self.unsent.bytes() == 0 {
                self.finish_writing();
            }
        }
        Ok(Pause::Quantum)
    }

    /// Returns whether there was a segment to begin.
    fn begin_writing(&mut self, lane: &Lane, takes_segments: bool) -> bool {
        if self.is_retiring {
            return false;
        }
        let mut state = self.shared.lock();
        let next = takes_segments.then(|| state.outgoing.next_segment(lane.class)).flatten();
        lane.awaits_segments.store(next.is_none(), Relaxed);
        drop(state);
        let Some(Segment { job, header, source }) = next else { return false };
        *self.sent_header = header;
        self.push_header(size_of::<Header>() as u64);
        let slot = match source {
            Source::Memory(packer) => {
                self.unsent.push_scattered(packer);
                None
            }
            Source::Slot(slot) => {
                self.unsent.push_range(slot, header.length());
                Some(slot)
            }
        };
        self.writing = Some(Writing { job, slot });
        true
    }

    /// Queues the last `bytes` of the header.
    fn push_header(&mut self, bytes: u64) {
        self.unsent.push_range(self.sent_header.as_bytes().as_ptr_range().end as u64 - bytes, bytes);
    }

    fn send_zeros_instead(&mut self) {
        let left = self.unsent.clear();
        let payload_left = left.min(self.sent_header.length());
        self.push_header(left - payload_left);
        self.unsent.push_repeated(ZEROS.as_ptr_range(), payload_left);
        if let Some(Writing { job, .. }) = self.writing {
            self.report(Report::Faulted(job));
        }
    }

    fn finish_writing(&mut self) {
        let Some(Writing { job, slot }) = self.writing.take() else { return };
        let mut state = self.shared.lock();
        if state.outgoing.finish_segment(job, slot) {
            state.reports.push(Report::Finished(job));
        }
        state.reports.extend(slot.map(|_| Report::SlotSent));
        self.shared.publish(state, self.has_thread);
    }
}

/// Receiving.
impl LaneIo {
    fn receive(&mut self, lane: &Lane, quantum: u64) -> Result<Pause, Failure> {
        let mut spent = 0;
        while spent < quantum {
            let read = match &mut self.reading {
                Reading::Header(filled) if *filled == size_of::<Header>() => {
                    match self.begin_reading(lane)? {
                        true => continue,
                        false => return Ok(Pause::Worker),
                    }
                }
                Reading::Header(filled) => {
                    let read = self.channel.read(&mut self.received_header.as_mut_bytes()[*filled..]);
                    read.inspect(|length| *filled += length).map(|length| length as u64)
                }
                _ => {
                    // SAFETY: a job holds its memory and its slots until `abandon` or its last segment, and the drain is
                    // ours.
                    let read = unsafe { self.channel.read_ranges(self.unread.next_ranges()) };
                    read.inspect(|&length| self.unread.advance(length))
                }
            };
            match (read, &self.reading) {
                (Err(Errno::AGAIN), _) => return Ok(Pause::Socket),
                (Err(Errno::FAULT), &Reading::IntoMemory(job)) => {
                    self.abandon(job);
                    self.report(Report::Faulted(job));
                }
                (Ok(0), _) => return Err(Errno::CONNRESET.into()),
                (length, _) => {
                    self.bytes_received += length?;
                    spent += length?.max(MIN_CHARGE);
                }
            }
            if !matches!(self.reading, Reading::Header(_)) && self.unread.bytes() == 0 {
                self.finish_reading();
            }
        }
        Ok(Pause::Quantum)
    }

    /// Finds the place for the segment whose header has come, and returns whether there is one yet.
    fn begin_reading(&mut self, lane: &Lane) -> Result<bool, Failure> {
        let mut state = self.shared.lock();
        let destination = state.incoming.place(&self.received_header).map_err(Failure::Fatal)?;
        lane.awaits_destination.store(destination.is_none(), Relaxed);
        drop(state);
        let length = self.received_header.length();
        match destination {
            None => return Ok(false),
            Some(Destination::Memory(job, packer)) => {
                self.unread.push_scattered(packer);
                self.reading = Reading::IntoMemory(job);
            }
            Some(Destination::Slot(filled)) => {
                self.unread.push_range(filled.slot, length);
                self.reading = Reading::IntoSlot(filled);
            }
            Some(Destination::Nowhere) => self.drop_next(length),
        }
        Ok(true)
    }

    fn drop_next(&mut self, bytes: u64) {
        self.drain.resize(DRAIN_SIZE, 0);
        let drain = self.drain.as_mut_ptr_range();
        self.unread.push_repeated(drain.start.cast_const()..drain.end.cast_const(), bytes);
        self.reading = Reading::Dropping;
    }

    /// If the segment being read is this job's, drops the rest of it, so that the job's memory is not touched again.
    pub(super) fn abandon(&mut self, job: JobId) {
        match &self.reading {
            Reading::IntoMemory(reading) if *reading == job => {}
            Reading::IntoSlot(filled) if filled.job == job => {
                self.shared.lock().incoming.slots.give_back(filled.slot)
            }
            _ => return,
        }
        let left = self.unread.clear();
        self.drop_next(left);
    }

    fn finish_reading(&mut self) {
        let (job, filled) = match std::mem::replace(&mut self.reading, Reading::Header(0)) {
            Reading::IntoMemory(job) => (job, None),
            Reading::IntoSlot(filled) => (filled.job, Some(filled)),
            Reading::Header(_) | Reading::Dropping => return,
        };
        let mut state = self.shared.lock();
        state.reports.extend(filled.map(Report::Filled));
        if state.incoming.finish_segment(self.received_header.label(), job) {
            state.reports.push(Report::Finished(job));
        }
        self.shared.publish(state, self.has_thread);
    }
}
