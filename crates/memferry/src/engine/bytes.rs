//! Reading a connection's byte stream.
//!
//! Each write travels like a message, inline or as an offer. An offer is fetched straight into the reads that wait for
//! it. Where none does, host memory is set aside, so that the writer need not wait.

use std::collections::VecDeque;
use std::sync::Arc;

use memferry_cuda::Mark;
use zerocopy::FromZeros;

use super::gates::Gated;
use super::gpu::Uploaded;
use super::requests::Cancel;
use super::teardown::worker_dropped;
use super::transfers::Purpose;
use super::{Engine, Payload, Peer, PeerId, Report, RequestKey};
use crate::error::Result;
use crate::memory::Local;
use crate::protocol::budget::{Account, OVERHEAD};
use crate::protocol::frame::{Body, Fault, Frame};
use crate::protocol::select::Mover;
use crate::protocol::shape::Run;
use crate::{Error, Memory, Path};

/// An offer is not set aside if the stream would then hold more than this.
const MAX_SET_ASIDE: u64 = 256 << 20;

/// What is left of one write. A lost one stays for good, because nothing after it may be read.
struct Segment {
    payload: Payload,
    taken: u64,
    /// The writer's CUDA stream has yet to fill it.
    is_late: bool,
    /// It came inline, and so counts against the budget.
    is_charged: bool,
}

struct Read {
    request: RequestKey,
    local: Arc<Local>,
    /// It takes a multiple of this.
    unit: u64,
    /// Settled when it takes its first byte.
    wanted: Option<u64>,
    filled: u64,
    path: Path,
    /// 0, unless it waits for a CUDA stream.
    gate: u64,
}

/// Bytes on their way.
enum Move {
    /// From the first segment into the first read.
    IntoRead,
    /// From the segment with this index.
    Aside(usize, Vec<u8>),
}

#[derive(Default)]
pub(super) struct ByteStream {
    segments: VecDeque<Segment>,
    reads: VecDeque<Read>,
    /// The bytes left in all segments, and those of them that are still with the writer.
    unread: u64,
    offered: u64,
    /// At least this many of the first segments are no offers.
    settled: usize,
    moving: Option<Move>,
    /// `advance_bytes` is on the stack.
    is_advancing: bool,
}

impl Segment {
    fn new(payload: Payload) -> Self {
        Self { payload, taken: 0, is_late: false, is_charged: false }
    }

    fn left(&self) -> u64 {
        self.payload.length() - self.taken
    }

    fn is_lost(&self) -> bool {
        matches!(self.payload, Payload::Lost { .. })
    }
}

impl ByteStream {
    fn is_busy_with(&self, read: usize) -> bool {
        read == 0 && matches!(self.moving, Some(Move::IntoRead))
    }

    /// Counts bytes that went from the first segment to the first read, and gives the segment if that was all of it.
    fn take(&mut self, length: u64) -> Option<Segment> {
        let (segment, read) = self.segments.front_mut().zip(self.reads.front_mut())?;
        segment.taken += length;
        read.filled += length;
        self.unread -= length;
        self.offered -= segment.payload.offer().map_or(0, |_| length);
        self.segments
            .pop_front_if(|segment| segment.left() == 0)
            .inspect(|_| self.settled = self.settled.saturating_sub(1))
    }

    /// Ends the stream at this segment, and gives the offers that go with it.
    fn cut(&mut self, index: usize, error: Error) -> Vec<u64> {
        let mut offers = Vec::new();
        for segment in self.segments.drain(index..).filter(|segment| !segment.is_lost()) {
            self.unread -= segment.left();
            self.offered -= segment.payload.offer().map_or(0, |_| segment.left());
            offers.extend(segment.payload.offer());
        }
        self.settled = self.settled.min(index);
        self.segments.push_back(Segment::new(Payload::Lost { length: 0, error }));
        offers
    }

    /// The index of the segment whose bytes are moving.
    fn in_use(&self) -> Option<usize> {
        self.moving.as_ref().map(|moving| if let Move::Aside(index, _) = moving { *index } else { 0 })
    }
}

impl Engine {
    pub(crate) fn read(
        &mut self,
        sender: PeerId,
        local: Local,
        unit: u64,
        mark: Option<Mark>,
    ) -> Result<RequestKey> {
        if self.shut_down {
            return Err(worker_dropped());
        }
        let (request, gate) =
            (self.requests.insert(Cancel::Read(sender)), mark.as_ref().map_or(0, |_| self.fresh_id()));
        if let Some(mark) = mark {
            self.gate(mark, Gated::Read { from: sender, gate });
        }
        let (wanted, local) = ((local.length == 0).then_some(0), local.into_shared());
        let read = Read { request, local, unit, wanted, filled: 0, path: Path::Inline, gate };
        self.byte_streams.entry(sender).or_default().reads.push_back(read);
        // The application is keeping up, so the service thread must not set more of the ring aside.
        self.attention.polls += 1;
        self.advance_bytes(sender);
        Ok(request)
    }

    pub(crate) fn readable(&self, sender: PeerId) -> u64 {
        let stream = self.byte_streams.get(&sender).filter(|stream| stream.reads.is_empty());
        stream
            .and_then(|stream| stream.segments.front())
            .filter(|next| !next.is_late)
            .map_or(0, Segment::left)
    }

    pub(super) fn on_bytes(&mut self, peer: Peer, body: Body) -> Result<()> {
        let (sender, is_late, payload) =
            (self.connections[peer].id, body.is_late(), self.payload_of(peer, body)?);
        let is_charged = payload.inline_length().is_some();
        if is_charged {
            self.connections[peer].holdings.admit(Account::Bytes, payload.length())?;
        }
        let (stream, length, offer) =
            (self.byte_streams.entry(sender).or_default(), payload.length(), payload.offer());
        match (stream.segments.back().map(|last| &last.payload), payload) {
            (Some(Payload::Lost { error, .. }), _) => {
                let error = error.clone();
                self.settle_write(sender, offer, Err(&error));
            }
            _ if length == 0 && is_charged => self.release_budget(sender, Account::Bytes, 0),
            _ if length == 0 => self.settle_write(sender, offer, Ok(None)),
            (_, Payload::Lost { error, .. }) => drop(stream.cut(stream.segments.len(), error)),
            (_, payload) => {
                let unread = stream.unread.checked_add(length);
                stream.unread =
                    unread.ok_or_else(|| Error::protocol("it writes more bytes than there can be"))?;
                stream.offered += offer.map_or(0, |_| length);
                stream.segments.push_back(Segment { is_late, is_charged, ..Segment::new(payload) });
                self.requests.news += 1;
            }
        }
        self.advance_bytes(sender);
        Ok(())
    }

    fn settle_write(&mut self, sender: PeerId, offer: Option<u64>, outcome: Result<Option<Mover>, &Error>) {
        if let (Some(offer), Ok(peer)) = (offer, self.live(sender)) {
            self.post(peer, &Frame::Settle { offer, outcome: outcome.map_err(Fault::from) });
        }
    }

    fn on_segment_read(&mut self, sender: PeerId, segment: Segment, mover: Option<Mover>) {
        if segment.is_charged {
            self.release_budget(sender, Account::Bytes, segment.payload.length());
        }
        self.settle_write(sender, segment.payload.offer(), Ok(mover));
    }

    /// A move that ends on the spot comes back here, which must not recurse.
    pub(super) fn advance_bytes(&mut self, sender: PeerId) {
        let Some(stream) = self.byte_streams.get_mut(&sender).filter(|stream| !stream.is_advancing) else {
            return;
        };
        stream.is_advancing = true;
        while self.step_bytes(sender).is_some() {}
        let has_ended = self.expect_more_from(sender).is_err();
        let Some(stream) = self.byte_streams.get_mut(&sender) else { return };
        stream.is_advancing = false;
        if has_ended && stream.unread == 0 && stream.reads.is_empty() && stream.moving.is_none() {
            self.byte_streams.remove(&sender);
        }
    }

    /// `None` if nothing can be done now.
    fn step_bytes(&mut self, sender: PeerId) -> Option<()> {
        let (goes_on, live) = (self.expect_more_from(sender), self.live(sender));
        let stream = self.byte_streams.get_mut(&sender).filter(|stream| stream.moving.is_none())?;
        let Some(read) = stream.reads.front_mut().filter(|read| read.gate == 0) else {
            return self.set_aside(live.ok()?, sender);
        };
        let ending = match stream.segments.front() {
            _ if read.wanted == Some(read.filled) => Ok(Report::moved(read.filled, read.path)),
            None => Err(goes_on.err()?),
            Some(Segment { payload: Payload::Lost { error, .. }, .. }) => Err(error.clone()),
            Some(Segment { is_late: true, .. }) => return None,
            Some(segment) => {
                let whole_units = (stream.unread.min(read.local.length) / read.unit).max(1) * read.unit;
                let length = segment.left().min(*read.wanted.get_or_insert(whole_units) - read.filled);
                return self.fill_read(live.ok(), sender, length);
            }
        };
        self.requests.finish(stream.reads.pop_front()?.request, ending);
        Some(())
    }

    /// From the first segment into the first read.
    fn fill_read(&mut self, peer: Option<Peer>, sender: PeerId, length: u64) -> Option<()> {
        let stream = self.byte_streams.get_mut(&sender)?;
        let (Segment { payload, taken, .. }, read) = stream.segments.front().zip(stream.reads.front_mut())?;
        match payload {
            Payload::Inline(bytes, path) => {
                let (bytes, to) =
                    (&bytes[*taken as usize..][..length as usize], read.local.address + read.filled);
                read.path = *path;
                if let Some(context) = read.local.context() {
                    let bytes = bytes.to_vec();
                    stream.moving = Some(Move::IntoRead);
                    self.upload(context, bytes, to, Uploaded::Bytes(sender));
                } else {
                    // SAFETY: the pending read holds host memory with that much room.
                    unsafe { bytes.as_ptr().copy_to_nonoverlapping(to as *mut u8, bytes.len()) };
                    stream
                        .take(length)
                        .into_iter()
                        .for_each(|segment| self.on_segment_read(sender, segment, None));
                }
            }
            Payload::Offered { offer, memory } => {
                let (peer, offer, far, near) = (peer?, *offer, memory.clone(), read.local.clone());
                let run = Run { offsets: [read.filled, *taken], length };
                stream.moving = Some(Move::IntoRead);
                self.fetch_run(peer, Purpose::Bytes(sender), offer, far, near, run);
            }
            Payload::Lost { .. } => return None,
        }
        Some(())
    }

    fn set_aside(&mut self, peer: Peer, sender: PeerId) -> Option<()> {
        let stream = self.byte_streams.get_mut(&sender).filter(|stream| stream.offered > 0)?;
        stream.settled +=
            stream.segments.range(stream.settled..).position(|it| it.payload.offer().is_some())?;
        let index = stream.settled;
        let segment @ Segment { payload: Payload::Offered { offer, memory }, taken, is_late: false, .. } =
            &stream.segments[index]
        else {
            return None;
        };
        let length = segment.left();
        let held = stream.unread - stream.offered + index as u64 * OVERHEAD;
        if memory.class().context().is_some() || held.saturating_add(length) > MAX_SET_ASIDE {
            return None;
        }
        // Without the memory, the write waits for its read.
        let mut bytes = u8::new_vec_zeroed(length as usize).ok()?;
        let near = Local::inspect(Memory::host(bytes.as_mut_ptr(), bytes.len())).ok()?.into_shared();
        let (offer, far, run) = (*offer, memory.clone(), Run { offsets: [0, *taken], length });
        stream.moving = Some(Move::Aside(index, bytes));
        self.fetch_run(peer, Purpose::Bytes(sender), offer, far, near, run);
        Some(())
    }

    pub(super) fn on_bytes_moved(&mut self, sender: PeerId, length: u64, outcome: Result<Option<Mover>>) {
        let Some(stream) = self.byte_streams.get_mut(&sender) else { return };
        let index = stream.in_use().unwrap_or(0);
        match (stream.moving.take(), outcome) {
            (_, Err(error)) => self.cut_bytes(sender, index, error),
            (Some(Move::Aside(_, bytes)), Ok(mover)) => {
                let here = Segment::new(Payload::Inline(bytes, Path::by(mover)));
                let offer = std::mem::replace(&mut stream.segments[index], here).payload.offer();
                stream.offered -= length;
                self.settle_write(sender, offer, Ok(mover));
            }
            (_, Ok(mover)) => {
                if let (Some(read), Some(_)) = (stream.reads.front_mut(), mover) {
                    read.path = Path::by(mover);
                }
                stream
                    .take(length)
                    .into_iter()
                    .for_each(|segment| self.on_segment_read(sender, segment, mover));
            }
        }
        if let Err(error) = self.live(sender) {
            self.lose_writes_of(sender, &error);
        }
        self.advance_bytes(sender);
    }

    fn cut_bytes(&mut self, sender: PeerId, index: usize, error: Error) {
        let offers = self.byte_streams.get_mut(&sender).map(|stream| stream.cut(index, error.clone()));
        offers.into_iter().flatten().for_each(|offer| self.settle_write(sender, Some(offer), Err(&error)));
    }

    /// What is still with this writer will never come. A move that is under way calls this again when it ends.
    pub(super) fn lose_writes_of(&mut self, sender: PeerId, error: &Error) {
        let stream = self.byte_streams.get(&sender).filter(|stream| stream.moving.is_none());
        let is_offered = |segment: &Segment| segment.payload.offer().is_some();
        if let Some(index) = stream.and_then(|stream| stream.segments.iter().position(is_offered)) {
            self.cut_bytes(sender, index, error.clone());
            self.advance_bytes(sender);
        }
    }

    /// Nobody will read on.
    pub(super) fn discard_bytes(&mut self, sender: PeerId, error: Error) {
        if let Some(stream) = self.byte_streams.get(&sender) {
            self.cut_bytes(sender, stream.in_use().map_or(0, |index| index + 1), error);
            self.advance_bytes(sender);
        }
    }

    pub(super) fn on_write_ready(&mut self, sender: PeerId, offer: u64, outcome: Result<()>) {
        let Some(stream) = self.byte_streams.get_mut(&sender) else { return };
        let is_it = |segment: &Segment| segment.is_late && segment.payload.offer() == Some(offer);
        let Some(index) = stream.segments.iter().position(is_it) else { return };
        stream.segments[index].is_late = false;
        if let Err(error) = outcome {
            self.cut_bytes(sender, index, error);
        }
        self.requests.news += 1;
        self.advance_bytes(sender);
    }

    pub(super) fn ungate_read(&mut self, sender: PeerId, gate: u64, outcome: Result<()>) {
        let Some(ByteStream { reads, .. }) = self.byte_streams.get_mut(&sender) else { return };
        let Some(index) = reads.iter().position(|read| read.gate == gate) else { return };
        match outcome {
            Ok(()) => reads[index].gate = 0,
            Err(error) => {
                reads.remove(index).map_or((), |read| self.requests.finish(read.request, Err(error)))
            }
        }
        self.advance_bytes(sender);
    }

    /// A read that has taken bytes ends with those, so that none is lost.
    pub(super) fn cancel_read(&mut self, sender: PeerId, request: RequestKey) {
        let Some(stream) = self.byte_streams.get_mut(&sender) else { return };
        let Some(index) = stream.reads.iter().position(|read| read.request == request) else { return };
        let in_flight =
            stream.segments.front().filter(|_| stream.is_busy_with(index)).map_or(0, Segment::left);
        let read = &mut stream.reads[index];
        match read.filled + in_flight {
            0 => {
                stream.reads.remove(index);
                self.requests.finish(request, Err(Error::cancelled()));
            }
            taken => read.wanted = read.wanted.map(|wanted| wanted.min(taken)),
        }
        self.advance_bytes(sender);
    }

    /// The marks that reads wait for have been dropped with the worker.
    pub(super) fn abandon_reads(&mut self) {
        for sender in self.byte_streams.keys().copied().collect::<Vec<_>>() {
            self.byte_streams
                .entry(sender)
                .and_modify(|stream| stream.reads.iter_mut().for_each(|read| read.gate = 0));
            self.discard_bytes(sender, worker_dropped());
        }
    }
}
