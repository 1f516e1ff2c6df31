//! Reading one byte stream of a connection.
//!
//! Each write travels like a message, inline or as an offer. An offer is fetched straight into the reads that wait for
//! it. Where none does, host memory is set aside for it, so that the writer need not wait. Many fetches run at once, so
//! that a stream does not pay a round trip for each write.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use zerocopy::FromZeros;

use super::budgets::Budgets;
use super::{Payload, settle};
use crate::cx::Cx;
use crate::device::StreamEvent;
use crate::error::{Error, Result};
use crate::events::{Dependent, TransferOwner};
use crate::memory::Local;
use crate::path::Path;
use crate::peer_id::ByteStreamId;
use crate::protocol::budget::{Account, OVERHEAD};
use crate::protocol::numbered_queue::NumberedQueue;
use crate::protocol::select::PathKind;
use crate::protocol::shape::Run;
use crate::requests::{Kind, Report, RequestKey};
use crate::sys::blocking::HOST_THREAD;
use crate::transfers::Transfers;

/// An offer is not set aside if the peer's streams would then hold more than this.
const MAX_SET_ASIDE: u64 = 256 << 20;
/// Over a network, offers are set aside ahead of their turn while less than this is being fetched into reads. That fills
/// a long link whose reader posts few reads, and spares a reader that posts enough the second copy.
const ENOUGH_FETCHING_INTO_READS: u64 = 8 << 20;
/// No further offer is set aside while this much is being fetched into memory of our own.
const MAX_FETCHING_ASIDE: u64 = 32 << 20;
/// Freeing more than this unmaps so many pages that it is left to the host thread.
const SLOW_TO_FREE: usize = 8 << 20;
/// The most moves into reads that run at once.
const MAX_MOVES: usize = 1024;

/// What is left of one write. A lost write stays at the end of the queue for good, because nothing after it may be
/// read.
struct Write {
    payload: Payload,
    taken: u64,
    /// The writer's CUDA stream has yet to fill the buffer.
    is_late: bool,
    /// The write counts against the budget, as every write that came inline does.
    is_charged: bool,
    is_being_set_aside: bool,
}

impl Drop for Write {
    fn drop(&mut self) {
        if let Payload::Inline(bytes, _) = &mut self.payload
            && bytes.len() > SLOW_TO_FREE
        {
            let bytes = std::mem::take(bytes);
            HOST_THREAD.run(|_| drop(bytes));
        }
    }
}

impl Write {
    fn new(payload: Payload) -> Self {
        Self { payload, taken: 0, is_late: false, is_charged: false, is_being_set_aside: false }
    }

    fn left(&self) -> u64 {
        self.payload.length() - self.taken
    }

    fn is_offered(&self) -> bool {
        self.payload.offer().is_some()
    }

    fn awaits_fetch(&self) -> bool {
        self.is_offered() && !self.is_being_set_aside
    }
}

struct Read {
    request: RequestKey,
    local: Arc<Local>,
    /// The read takes a multiple of this many bytes.
    unit: u64,
    /// How many bytes it will take, which is decided when it takes its first.
    wanted: Option<u64>,
    /// The bytes that it has been given, and those of them that have landed.
    assigned: u64,
    filled: u64,
    path: Path,
    /// The application's CUDA stream has not finished with its buffer.
    awaits_stream: bool,
}

impl Read {
    fn report(&self) -> Report {
        Report::moved(self.filled, self.path)
    }
}

/// Bytes that are being copied from a write into a read. Moves end in any order, but are counted in stream order.
struct Move {
    length: u64,
    /// The write, if these are its last bytes.
    write: Option<Write>,
    /// `None` until the copy is over. Then the kind of path, if the bytes came from the writer.
    result: Option<Result<Option<PathKind>>>,
}

/// The memory of our own into which an offer is being fetched.
struct Aside {
    bytes: Vec<u8>,
    /// The write and its error, if the stream has been cut before it meanwhile.
    orphan: Option<(Write, Error)>,
}

pub(super) struct ByteStream {
    pub(super) id: ByteStreamId,
    /// What the same peer's other streams hold, which counts against `MAX_SET_ASIDE` too.
    pub(super) held_elsewhere: u64,
    /// The writes that have bytes which no read has been given, and the number of the first.
    writes: VecDeque<Write>,
    first_write: u64,
    /// The bytes left in all writes.
    unread: u64,
    /// Those of the unread bytes that are still with the writer.
    offered: u64,
    /// No write before this index awaits a fetch.
    first_possible_offer: usize,
    /// `MAX_SET_ASIDE` does not apply to the writes whose numbers are below this.
    first_limited_write: u64,
    /// The number of each late write, by its offer.
    late_writes: FxHashMap<u64, u64>,

    /// The reads that have been given all their bytes and wait for those to land, and the reads behind them.
    assigned_reads: VecDeque<Read>,
    reads: NumberedQueue<Read>,

    /// The moves that have not been counted, the number of the first, and their bytes.
    moves: VecDeque<Move>,
    first_move: u64,
    moving: u64,
    /// How many of the moves are not over.
    running_moves: usize,
    /// The fetches into memory of our own, by the numbers of their writes, and their total bytes.
    asides: FxHashMap<u64, Aside>,
    moving_aside: u64,
}

impl ByteStream {
    pub(super) fn new(id: ByteStreamId) -> Self {
        Self {
            id,
            held_elsewhere: 0,
            writes: VecDeque::new(),
            first_write: 0,
            unread: 0,
            offered: 0,
            first_possible_offer: 0,
            first_limited_write: 0,
            late_writes: FxHashMap::default(),
            assigned_reads: VecDeque::new(),
            reads: NumberedQueue::default(),
            moves: VecDeque::new(),
            first_move: 0,
            moving: 0,
            running_moves: 0,
            asides: FxHashMap::default(),
            moving_aside: 0,
        }
    }

    /// Whether the stream has no bytes and no reads.
    pub(super) fn is_drained(&self) -> bool {
        self.unread == 0 && !self.has_reads() && self.moves.is_empty() && self.asides.is_empty()
    }

    /// Whether the stream was [cut](Self::cut), and so takes no more writes.
    pub(super) fn is_cut(&self) -> bool {
        matches!(self.writes.back(), Some(Write { payload: Payload::Lost { .. }, .. }))
    }

    /// The unread bytes that are in our memory, or on their way there.
    pub(super) fn held(&self) -> u64 {
        self.unread - self.offered + self.moving_aside
    }

    /// Whether any of its bytes are with the writer, and not being fetched into memory of our own.
    pub(super) fn has_unfetched_offers(&self) -> bool {
        self.offered > self.moving_aside
    }

    /// Lets the writes that have arrived be set aside, however much that takes.
    pub(super) fn lift_limit(&mut self) {
        self.first_limited_write = self.first_write + self.writes.len() as u64;
    }

    /// The bytes left of the oldest write, or 0 if there is none or a read is pending.
    pub(super) fn readable(&self) -> u64 {
        self.writes.front().filter(|next| !self.has_reads() && !next.is_late).map_or(0, Write::left)
    }

    fn has_reads(&self) -> bool {
        !self.reads.is_empty() || !self.assigned_reads.is_empty()
    }

    pub(super) fn add_read(
        &mut self,
        local: Local,
        unit: u64,
        after: Option<StreamEvent>,
        cx: &mut Cx,
    ) -> RequestKey {
        let (from, number, awaits_stream) = (self.id, cx.fresh_id(), after.is_some());
        if let Some(event) = after {
            cx.dependencies.add(event, Dependent::Read { from, number });
        }
        let request = cx.requests.insert_for(from.sender, Kind::Read { from, number });
        let wanted = (local.length == 0).then_some(0);
        let (local, path) = (local.into_shared(), Path::Inline);
        self.reads
            .push(number, Read { request, local, unit, wanted, assigned: 0, filled: 0, path, awaits_stream });
        request
    }

    pub(super) fn add_write(
        &mut self,
        payload: Payload,
        is_late: bool,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) -> Result<()> {
        let length = payload.length();
        let offer = payload.offer();
        let is_charged = payload.inline_length().is_some();
        if is_charged {
            budgets.admit(self.id.sender.index(), Account::Bytes, length)?;
        } else if offer.is_some() {
            budgets.admit_envelope(self.id.sender.index(), Account::Bytes)?;
        }
        let write = Write { payload, taken: 0, is_late, is_charged, is_being_set_aside: false };
        match (self.writes.back().map(|last| &last.payload), &write.payload) {
            (Some(Payload::Lost { error, .. }), _) => self.finish_write(&write, Err(error), budgets, cx),
            _ if length == 0 => self.finish_write(&write, Ok(None), budgets, cx),
            (_, Payload::Lost { error, .. }) => self.cut(self.writes.len(), error.clone(), budgets, cx),
            _ => {
                let unread = self.unread.checked_add(length);
                self.unread =
                    unread.ok_or_else(|| Error::protocol("it writes more bytes than there can be"))?;
                self.offered += offer.map_or(0, |_| length);
                if let Some(offer) = offer.filter(|_| is_late) {
                    self.late_writes.insert(offer, self.first_write + self.writes.len() as u64);
                }
                self.writes.push_back(write);
                cx.requests.add_news();
            }
        }
        Ok(())
    }

    /// Moves whatever bytes can move, and finishes the reads that are over.
    pub(super) fn advance(&mut self, budgets: &mut Budgets, transfers: &mut Transfers, cx: &mut Cx) {
        while self.count_moves(budgets, cx) && self.moves.len() < MAX_MOVES {
            let Some(read) = self.reads.front_mut().filter(|read| !read.awaits_stream) else { break };
            let error = match (self.writes.front(), cx.links.expect_more_from(self.id.sender)) {
                _ if read.wanted == Some(read.assigned) => {
                    self.assigned_reads.extend(self.reads.pop().map(|(_, read)| read));
                    continue;
                }
                (None, Ok(())) | (Some(Write { is_late: true, .. }), _) => return,
                (Some(Write { is_being_set_aside: true, .. }), _) => break,
                (None, Err(error)) => error,
                (Some(Write { payload: Payload::Lost { error, .. }, .. }), _) => error.clone(),
                (Some(write), _) => {
                    let whole_units = (self.unread.min(read.local.length) / read.unit).max(1) * read.unit;
                    let length = write.left().min(*read.wanted.get_or_insert(whole_units) - read.assigned);
                    self.fill_read(length, budgets, transfers, cx);
                    continue;
                }
            };
            if !self.moves.is_empty() {
                return;
            }
            cx.requests.finish(read.request, Err(error));
            self.reads.pop();
        }
        while self.set_aside(transfers, cx).is_some() {}
    }

    /// Copies from the first write into the first read that wants more, or begins to.
    fn fill_read(&mut self, length: u64, budgets: &mut Budgets, transfers: &mut Transfers, cx: &mut Cx) {
        let (Write { payload, taken, .. }, Some(read)) = (&self.writes[0], self.reads.front_mut()) else {
            return;
        };
        let number = self.first_move + self.moves.len() as u64;
        let owner = TransferOwner::ByteStream { from: self.id, number, is_aside: false };
        let mut result = None;
        match (payload, cx.links.live(self.id.sender)) {
            (Payload::Inline(bytes, path), _) => {
                let bytes = &bytes[*taken as usize..][..length as usize];
                let to = read.local.address + read.assigned;
                read.path = *path;
                if let Some(gpu) = read.local.gpu() {
                    // SAFETY: the read has that much room, and does not finish while its bytes are moving.
                    unsafe { transfers.upload(owner, bytes.to_vec(), (gpu, to), cx) };
                } else {
                    // SAFETY: the pending read holds host memory with that much room.
                    unsafe { bytes.as_ptr().copy_to_nonoverlapping(to as *mut u8, bytes.len()) };
                    result = Some(Ok(None));
                }
            }
            (Payload::Offered { offer, memory }, Ok(peer)) => {
                cx.requests.start_clock(read.request, "read", length);
                let run = Run { offsets: [read.assigned, *taken], length };
                transfers.fetch_run(peer, owner, (*offer, memory.clone()), (read.local.clone(), run), cx);
                self.offered -= length;
            }
            (Payload::Offered { .. }, Err(error)) => return self.cut(0, error, budgets, cx),
            (Payload::Lost { error, .. }, _) => return self.cut(0, error.clone(), budgets, cx),
        }
        read.assigned += length;
        self.writes[0].taken += length;
        self.unread -= length;
        let write = self.writes.pop_front_if(|write| write.left() == 0);
        if write.is_some() {
            self.first_write += 1;
            self.first_possible_offer = self.first_possible_offer.saturating_sub(1);
        }
        self.moving += length;
        self.running_moves += usize::from(result.is_none());
        self.moves.push_back(Move { length, write, result });
    }

    /// The copy of the move with this number is over.
    pub(super) fn handle_moved(&mut self, number: u64, result: Result<Option<PathKind>>) {
        self.moves[(number - self.first_move) as usize].result = Some(result);
        self.running_moves -= 1;
    }

    /// Counts the oldest moves that are over, and finishes the reads that they fill. Returns false while a move that has
    /// failed waits for the end of those behind it.
    fn count_moves(&mut self, budgets: &mut Budgets, cx: &mut Cx) -> bool {
        loop {
            while let Some(read) = self.assigned_reads.pop_front_if(|read| read.filled == read.assigned) {
                cx.requests.finish(read.request, Ok(read.report()));
            }
            match self.moves.front().and_then(|next| next.result.clone()) {
                None => return true,
                Some(Err(_)) if self.running_moves > 0 => return false,
                Some(Err(error)) => self.fail_moves(error, budgets, cx),
                Some(Ok(kind)) => {
                    let length = self.finish_move(Ok(kind), budgets, cx);
                    let oldest_read = self.assigned_reads.front_mut().or(self.reads.front_mut());
                    if let Some(read) = oldest_read.filter(|_| length > 0) {
                        read.filled += length;
                        read.path = if kind.is_some() { Path::by(kind) } else { read.path };
                    }
                }
            }
        }
    }

    /// Removes the first move, and returns its length.
    fn finish_move(
        &mut self,
        outcome: Result<Option<PathKind>, &Error>,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) -> u64 {
        let Some(Move { length, write, .. }) = self.moves.pop_front() else { return 0 };
        self.first_move += 1;
        self.moving -= length;
        write.iter().for_each(|write| self.finish_write(write, outcome, budgets, cx));
        length
    }

    /// Ends the stream before the first move, which has failed. No move may be running.
    fn fail_moves(&mut self, error: Error, budgets: &mut Budgets, cx: &mut Cx) {
        while !self.moves.is_empty() {
            self.finish_move(Err(&error), budgets, cx);
        }
        for read in self.assigned_reads.drain(..) {
            let result = if read.filled == read.assigned { Ok(read.report()) } else { Err(error.clone()) };
            cx.requests.finish(read.request, result);
        }
        if let Some(read) = self.reads.front_mut() {
            read.assigned = read.filled;
        }
        self.cut(0, error, budgets, cx);
    }

    /// Takes the oldest offer that is not being fetched, and begins to fetch it into memory of our own, if that is allowed.
    fn set_aside(&mut self, transfers: &mut Transfers, cx: &mut Cx) -> Option<()> {
        let peer = cx.links.live(self.id.sender).ok().filter(|_| self.has_unfetched_offers())?;
        let [into_reads, aside] = if cx.links[peer].placement.over_tcp {
            [ENOUGH_FETCHING_INTO_READS, MAX_FETCHING_ASIDE]
        } else {
            [1, 1]
        };
        if self.moving >= into_reads || self.moving_aside >= aside || self.asides.len() >= MAX_MOVES {
            return None;
        }
        let index = self.next_offer()?;
        let write @ Write { payload: Payload::Offered { offer, memory }, taken, is_late: false, .. } =
            &self.writes[index]
        else {
            return None;
        };
        let length = write.left();
        let held = self.held() + self.held_elsewhere + index as u64 * OVERHEAD;
        let number = self.first_write + index as u64;
        let is_over_limit = number >= self.first_limited_write && held.saturating_add(length) > MAX_SET_ASIDE;
        if memory.gpu_backing().is_some() || is_over_limit {
            return None;
        }
        // Without the memory, the write waits for its read.
        let mut bytes = u8::new_vec_zeroed(length as usize).ok()?;
        let local = Arc::new(Local::on_host(bytes.as_mut_ptr() as u64, length));
        let owner = TransferOwner::ByteStream { from: self.id, number, is_aside: true };
        let run = Run { offsets: [0, *taken], length };
        transfers.fetch_run(peer, owner, (*offer, memory.clone()), (local, run), cx);
        self.asides.insert(number, Aside { bytes, orphan: None });
        self.moving_aside += length;
        self.writes[index].is_being_set_aside = true;
        Some(())
    }

    /// The index of the first write that awaits a fetch.
    fn next_offer(&mut self) -> Option<usize> {
        let found = self.writes.range(self.first_possible_offer..).position(Write::awaits_fetch);
        self.first_possible_offer =
            found.map_or(self.writes.len(), |found| self.first_possible_offer + found);
        found.map(|_| self.first_possible_offer)
    }

    /// The fetch of the write with this number into memory of our own is over.
    pub(super) fn handle_set_aside(
        &mut self,
        number: u64,
        result: Result<Option<PathKind>>,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) {
        let Some(Aside { bytes, orphan }) = self.asides.remove(&number) else { return };
        self.moving_aside -= bytes.len() as u64;
        if let Some((write, error)) = orphan {
            return self.finish_after_moves(write, Err(error), budgets, cx);
        }
        let index = (number - self.first_write) as usize;
        self.writes[index].is_being_set_aside = false;
        match result {
            Err(error) => self.cut(index, error, budgets, cx),
            Ok(kind) => {
                self.offered -= bytes.len() as u64;
                let inline = Write::new(Payload::Inline(bytes, Path::by(kind)));
                let offered = std::mem::replace(&mut self.writes[index], inline);
                self.finish_after_moves(offered, Ok(kind), budgets, cx);
            }
        }
    }

    /// Like `finish_write`, but not before the moves that may still be fetching the write's first bytes are over.
    fn finish_after_moves(
        &mut self,
        write: Write,
        outcome: Result<Option<PathKind>>,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) {
        match write.taken > 0 && !self.moves.is_empty() {
            true => self.moves.push_back(Move { length: 0, write: Some(write), result: Some(outcome) }),
            false => self.finish_write(&write, outcome.as_ref().copied(), budgets, cx),
        }
    }

    /// Returns credit to the writer for an inline write, or settles an offered one.
    fn finish_write(
        &self,
        write: &Write,
        outcome: Result<Option<PathKind>, &Error>,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) {
        // A stream that has been cut gives no credit, so that later writes come as offers and can be failed.
        if write.is_charged && (outcome.is_ok() || cx.links.live(self.id.sender).is_err()) {
            budgets.release(self.id.sender, Account::Bytes, write.payload.length(), cx);
        }
        if write.is_offered() {
            budgets.release_envelope(self.id.sender, Account::Bytes, cx);
        }
        settle(self.id.sender, write.payload.offer(), outcome, cx);
    }

    /// Ends the stream before the write with this index.
    fn cut(&mut self, index: usize, error: Error, budgets: &mut Budgets, cx: &mut Cx) {
        for (number, write) in (self.first_write + index as u64..).zip(self.writes.split_off(index)) {
            self.unread -= write.left();
            self.offered -= if write.is_offered() { write.left() } else { 0 };
            match self.asides.get_mut(&number).filter(|_| write.is_being_set_aside) {
                Some(aside) => aside.orphan = Some((write, error.clone())),
                None => self.finish_after_moves(write, Err(error.clone()), budgets, cx),
            }
        }
        self.first_possible_offer = self.first_possible_offer.min(index);
        self.writes.push_back(Write::new(Payload::Lost { length: 0, error }));
    }

    /// Cuts the stream before the first offer that is not being fetched, since its writer is leaving. The fetches that
    /// are under way fail by themselves.
    pub(super) fn lose_offers(&mut self, error: &Error, budgets: &mut Budgets, cx: &mut Cx) {
        if let Some(index) = self.next_offer() {
            self.cut(index, error.clone(), budgets, cx);
        }
    }

    /// Drops the unread bytes, and fails every further read.
    pub(super) fn discard(&mut self, error: Error, budgets: &mut Budgets, cx: &mut Cx) {
        self.cut(0, error, budgets, cx);
    }

    /// For a writer that has left: counts what was set aside as held for it, and returns how much that is.
    pub(super) fn charge_set_aside(&mut self) -> u64 {
        let mut total = 0;
        for write in self.writes.iter_mut().filter(|write| !write.is_charged) {
            if let Some(length) = write.payload.inline_length() {
                write.is_charged = true;
                total += length + OVERHEAD;
            }
        }
        total
    }

    /// The writer's stream has filled an offer, or failed.
    pub(super) fn handle_ready(
        &mut self,
        offer: u64,
        outcome: Result<()>,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) {
        let Some(number) = self.late_writes.remove(&offer) else { return };
        // The stream may have been cut before the write.
        let index = (number - self.first_write) as usize;
        let Some(write) = self.writes.get_mut(index).filter(|write| write.is_late) else { return };
        write.is_late = false;
        if let Err(error) = outcome {
            self.cut(index, error, budgets, cx);
        }
        cx.requests.add_news();
    }

    /// Our stream has finished with a read's buffer, or failed.
    pub(super) fn handle_stream_passed(&mut self, number: u64, outcome: Result<()>, cx: &mut Cx) {
        match (self.reads.get_mut(number), outcome) {
            (Some(read), Ok(())) => read.awaits_stream = false,
            (Some(_), Err(error)) => self.fail_read(number, error, cx),
            (None, _) => {}
        }
    }

    /// Cancels a read. A partly filled read succeeds with the bytes that it has, so that none is lost.
    pub(super) fn cancel_read(&mut self, number: u64, cx: &mut Cx) {
        match self.reads.get_mut(number) {
            Some(read) if read.assigned > 0 => read.wanted = Some(read.assigned),
            _ => self.fail_read(number, Error::cancelled(), cx),
        }
    }

    fn fail_read(&mut self, number: u64, error: Error, cx: &mut Cx) {
        if let Some(read) = self.reads.remove(number) {
            cx.requests.finish(read.request, Err(error));
        }
    }
}
