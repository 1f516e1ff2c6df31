//! A queue of records in shared memory, with one writer and one reader.
//!
//! A record starts on a cache line with a word that holds its position, kind and length. The reader polls
//! that word, so a small message costs one cache line. The other process can write anything here at any
//! time: whatever is read is read once, and checked before use.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::record::{MAX_PAYLOAD, Record};
use crate::Error;
use crate::error::Result;
use crate::sys::memfd::Mapping;

const LINE: u64 = 64;
const CAPACITY: u64 = 256 << 10;
/// A record that starts near the end runs on into this much spare room, and so never wraps.
const MAX_RECORD: u64 = CAPACITY / 4;
const HEADER: u64 = 16;
/// Far enough ahead that a line is ours by the time a stream of small records reaches it.
const PREFETCH_DISTANCE: u64 = 16 * LINE;
const CONTROL_SIZE: u64 = 64 << 10;

const _: () = assert!(HEADER + MAX_PAYLOAD as u64 <= MAX_RECORD);
/// A multiple of every page size.
pub(super) const RING_SIZE: u64 = CONTROL_SIZE + CAPACITY + MAX_RECORD;

/// What a reader wants to be woken for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wake {
    /// Only for what the writer is waiting on.
    Urgent = 1,
    Always = 2,
}

/// Processors fetch lines in pairs.
#[repr(align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Control {
    /// Where the reader was when it last said so.
    tail: Apart<AtomicU64>,
    /// A `Wake`, or 0. The writer that acts on it clears it.
    wake: Apart<AtomicU32>,
    /// The writer found no room, and wants to hear when there is some.
    stalled: Apart<AtomicU32>,
}

#[derive(Clone)]
pub(super) struct Ring {
    start: u64,
    _mapping: Arc<Mapping>,
}

impl Ring {
    /// The ring with this index, in a mapping of several.
    pub(super) fn new(mapping: Arc<Mapping>, index: u64) -> Self {
        assert!((index + 1) * RING_SIZE <= mapping.length());
        Self { start: mapping.address() + index * RING_SIZE, _mapping: mapping }
    }

    #[inline]
    fn control(&self) -> &Control {
        // SAFETY: the ring starts on a page of the mapping that we hold, and any bytes are valid atomics.
        unsafe { &*(self.start as *const Control) }
    }

    /// The two words that start the record at a position, which is a multiple of the line.
    #[inline]
    fn header(&self, position: u64) -> &[AtomicU64; 2] {
        // SAFETY: the address is aligned and within the mapping that we hold, and any bytes are valid atomics.
        unsafe { &*((self.payload(position) as u64 - HEADER) as *const [AtomicU64; 2]) }
    }

    /// `MAX_PAYLOAD` bytes from here are within the ring.
    #[inline]
    fn payload(&self, position: u64) -> *mut u8 {
        (self.start + CONTROL_SIZE + position % CAPACITY + HEADER) as *mut u8
    }
}

#[inline]
fn stamp(position: u64) -> u32 {
    (position / LINE) as u32
}

#[inline]
fn record_size(payload: usize) -> u64 {
    (HEADER + payload as u64).next_multiple_of(LINE)
}

/// The fence after each record waits for its store, which is slow if the reader's cache still has the line.
#[inline]
fn prefetch_for_writing(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

pub(super) struct Writer {
    ring: Ring,
    head: u64,
    known_tail: u64,
    /// Up to here, a line may start with old payload that could pass for a header.
    dirty_until: u64,
}

impl Writer {
    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, head: 0, known_tail: 0, dirty_until: 0 }
    }

    /// Appends a record whose kind is not 0, unless there is no room.
    ///
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable, and be no more than `MAX_PAYLOAD`.
    #[inline]
    pub(super) unsafe fn write(&mut self, kind: u8, tag: u64, payload: *const u8, length: usize) -> bool {
        let end = self.head + record_size(length);
        if !self.has_room(end) && !self.look_for_room(end) {
            return false;
        }
        if self.head < self.dirty_until {
            self.ring.header(end)[0].store(0, Relaxed);
        }
        if end - self.head > LINE {
            self.dirty_until = end + CAPACITY;
        }
        // SAFETY: the reader has left these bytes, and the caller vouches for the source.
        unsafe { payload.copy_to_nonoverlapping(self.ring.payload(self.head), length) };
        let [word, tag_word] = self.ring.header(self.head);
        tag_word.store(tag, Relaxed);
        word.store(u64::from(stamp(self.head)) << 32 | u64::from(kind) << 24 | length as u64, Release);
        self.head = end;
        prefetch_for_writing(self.ring.payload(end + PREFETCH_DISTANCE));
        true
    }

    /// The line after the record must be free too, as it may have to be cleared.
    #[inline]
    fn has_room(&self, end: u64) -> bool {
        (end + LINE).wrapping_sub(self.known_tail) <= CAPACITY
    }

    #[cold]
    fn look_for_room(&mut self, end: u64) -> bool {
        self.known_tail = self.ring.control().tail.0.load(Acquire);
        if !self.has_room(end) && self.ring.control().stalled.0.load(Relaxed) == 0 {
            self.ring.control().stalled.0.store(1, Relaxed);
            // Pairs with the fence in `Reader::advance`: we see its tail, or it sees the stall.
            fence(SeqCst);
            self.known_tail = self.ring.control().tail.0.load(Acquire);
        }
        self.has_room(end)
    }

    /// Whether it falls to us to wake the reader, which asked for that from `level` on.
    #[inline]
    pub(super) fn must_wake(&self, level: Wake) -> bool {
        // Pairs with the fence in `Reader::arm`: we see its wish, or it sees our record.
        fence(SeqCst);
        let wake = &self.ring.control().wake.0;
        wake.load(Relaxed) >= level as u32 && wake.swap(0, AcqRel) != 0
    }
}

pub(super) struct Reader {
    ring: Ring,
    tail: u64,
    told_tail: u64,
}

impl Reader {
    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, tail: 0, told_tail: 0 }
    }

    #[inline]
    pub(super) fn peek(&self) -> Result<Option<Record<'_>>> {
        let [word, tag] = self.ring.header(self.tail);
        let word = word.load(Acquire);
        let (kind, length) = ((word >> 24) as u8, word as usize & 0xff_ffff);
        if (word >> 32) as u32 != stamp(self.tail) || kind == 0 {
            return Ok(None);
        }
        if length > MAX_PAYLOAD {
            return Err(Error::protocol("a record is longer than the ring allows"));
        }
        // SAFETY: that many bytes from there are within the ring, which the borrow keeps mapped.
        Ok(Some(unsafe { Record::new(kind, tag.load(Relaxed), self.ring.payload(self.tail), length) }))
    }

    /// Moves past a record of this length, and says whether the writer was waiting for the room.
    #[inline]
    pub(super) fn advance(&mut self, length: usize) -> bool {
        self.tail += record_size(length);
        // Telling it seldom keeps that line from bouncing. An empty ring still has room for any record.
        if self.tail - self.told_tail < CAPACITY / 4 {
            return false;
        }
        self.told_tail = self.tail;
        let control = self.ring.control();
        control.tail.0.store(self.tail, Release);
        fence(SeqCst);
        control.stalled.0.load(Relaxed) != 0 && control.stalled.0.swap(0, AcqRel) != 0
    }

    /// Asks to be woken. The caller must look at the ring once more before it sleeps.
    pub(super) fn arm(&self, level: Wake) {
        self.ring.control().wake.0.store(level as u32, Relaxed);
        fence(SeqCst);
    }
}
