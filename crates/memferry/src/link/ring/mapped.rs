//! A ring in memory that two processes have mapped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::{Control, HEADER, LINE, MAX_IN_ONE_LINE, Reader, Storage, Word, Writer, record_size};
use crate::error::Result;
use crate::link::record::{MAX_PAYLOAD, Record};
use crate::memory::Mapped;
use crate::sys::copy::{copy_for_other_core, prefetch, prefetch_for_writing};

/// The spare room after the ring's end. A record that starts near the end runs on into it, and so never wraps.
const MAX_RECORD: u64 = Ring::CAPACITY / 4;
const CONTROL_SIZE: u64 = 64 << 10;
/// The most lines of a record that the reader prefetches before copying it.
const LINES_FETCHED_AHEAD: u64 = 20;
/// Records of this many lines or more get no prefetch for writing, since the processor's own prefetcher keeps up with
/// so long a copy.
const LINES_TOO_MANY_TO_PREFETCH: u64 = 140;

const _: () = assert!(HEADER + MAX_PAYLOAD as u64 <= MAX_RECORD && Ring::CAPACITY.is_multiple_of(LINE));
/// The size of one ring with its control words. It is a multiple of every page size.
pub(crate) const RING_SIZE: u64 = CONTROL_SIZE + Ring::CAPACITY + MAX_RECORD;

pub(crate) struct Ring {
    start: u64,
    _mapping: Arc<Mapped>,
}

impl Ring {
    /// The ring with this index, in a mapping of several.
    pub(crate) fn new(mapping: Arc<Mapped>, index: u64) -> Self {
        assert!((index + 1) * RING_SIZE <= mapping.length());
        Self { start: mapping.address() + index * RING_SIZE, _mapping: mapping }
    }

    /// The payload of the record at this position. `MAX_PAYLOAD` bytes from there are within the ring.
    #[inline(always)]
    fn payload(&self, position: u64) -> *mut u8 {
        (self.start + CONTROL_SIZE + position % Self::CAPACITY + HEADER) as *mut u8
    }
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
}

impl Storage for Ring {
    type Word = AtomicU64;
    const CAPACITY: u64 = 256 << 10;

    #[inline(always)]
    fn control(&self) -> &Control<AtomicU64> {
        // SAFETY: the ring starts on a page of the mapping that we hold, and any bytes are valid atomics.
        unsafe { &*(self.start as *const _) }
    }

    #[inline(always)]
    fn header(&self, position: u64) -> &[AtomicU64; 2] {
        // SAFETY: the address is aligned and within the mapping that we hold, and any bytes are valid atomics.
        unsafe { &*((self.payload(position) as u64 - HEADER) as *const _) }
    }

    #[inline(always)]
    unsafe fn write_payload(&self, position: u64, payload: *const u8, length: usize) {
        // SAFETY: any record fits from there, and the caller vouches for the source.
        unsafe { copy_for_other_core(payload, self.payload(position), length) };
    }

    /// The fence after each record waits for its store, which is slow unless this core owns the line. The reader's
    /// hardware prefetcher takes lines back as it catches up, so the nearest ones are prefetched again.
    #[inline(always)]
    fn prefetch(&self, position: u64, size: u64) {
        let line = |ahead: u64| prefetch_for_writing(self.payload(position + ahead * LINE));
        match size / LINE {
            1 => [1, 4, 16].into_iter().for_each(line),
            lines @ ..LINES_FETCHED_AHEAD => (1..=2 * lines).for_each(line),
            lines @ ..LINES_TOO_MANY_TO_PREFETCH => (lines..=2 * lines).for_each(line),
            _ => {}
        }
    }

    #[inline(always)]
    fn fence() {
        fence(Ordering::SeqCst);
    }
}

impl Writer {
    /// Starts taking ownership of the next line, which the reader is polling, so that this overlaps with preparing a
    /// record.
    #[inline(always)]
    pub(crate) fn fetch_head(&self) {
        prefetch_for_writing(self.ring.payload(self.head));
    }
}

impl Reader {
    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Option<Record<'_>>> {
        let Some((kind, tag, length)) = self.next_header()? else { return Ok(None) };
        if length as u64 > MAX_IN_ONE_LINE {
            self.prefetch_rest(length);
        }
        // SAFETY: that many bytes from there are within the ring, which the borrow keeps mapped.
        Ok(Some(unsafe { Record::new(kind, tag, self.ring.payload(self.tail), length) }))
    }

    /// Starts to fetch the lines that follow the next record's header. Inlined, its loop would take the registers that a
    /// one-line message needs.
    #[inline(never)]
    fn prefetch_rest(&self, length: usize) {
        let lines = (record_size(length) / LINE).min(LINES_FETCHED_AHEAD);
        (1..lines).for_each(|line| prefetch(self.ring.payload(self.tail + line * LINE)));
    }
}
