//! A ring in memory that two processes have mapped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::{Control, HEADER, LINE, Reader, Storage, Word};
use crate::error::Result;
use crate::link::record::{MAX_PAYLOAD, Record};
use crate::sys::memfd::Mapping;

/// A record that starts near the end runs on into this much spare room, and so never wraps.
const MAX_RECORD: u64 = Ring::CAPACITY / 4;
const CONTROL_SIZE: u64 = 64 << 10;
/// Far enough ahead that a line is ours by the time a stream of small records reaches it.
#[cfg(target_arch = "x86_64")]
const PREFETCH_DISTANCE: u64 = 16 * LINE;

const _: () = assert!(HEADER + MAX_PAYLOAD as u64 <= MAX_RECORD && Ring::CAPACITY.is_multiple_of(LINE));
/// A multiple of every page size.
pub(crate) const RING_SIZE: u64 = CONTROL_SIZE + Ring::CAPACITY + MAX_RECORD;

pub(crate) struct Ring {
    start: u64,
    _mapping: Arc<Mapping>,
}

impl Ring {
    /// The ring with this index, in a mapping of several.
    pub(crate) fn new(mapping: Arc<Mapping>, index: u64) -> Self {
        assert!((index + 1) * RING_SIZE <= mapping.length());
        Self { start: mapping.address() + index * RING_SIZE, _mapping: mapping }
    }

    /// `MAX_PAYLOAD` bytes from here are within the ring.
    #[inline]
    fn payload(&self, position: u64) -> *mut u8 {
        (self.start + CONTROL_SIZE + position % Self::CAPACITY + HEADER) as *mut u8
    }
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
}

impl Storage for Ring {
    type Word = AtomicU64;
    const CAPACITY: u64 = 256 << 10;

    #[inline]
    fn control(&self) -> &Control<AtomicU64> {
        // SAFETY: the ring starts on a page of the mapping that we hold, and any bytes are valid atomics.
        unsafe { &*(self.start as *const _) }
    }

    #[inline]
    fn header(&self, position: u64) -> &[AtomicU64; 2] {
        // SAFETY: the address is aligned and within the mapping that we hold, and any bytes are valid atomics.
        unsafe { &*((self.payload(position) as u64 - HEADER) as *const _) }
    }

    #[inline]
    unsafe fn write_payload(&self, position: u64, payload: *const u8, length: usize) {
        // SAFETY: any record fits from there, and the caller vouches for the source.
        unsafe { payload.copy_to_nonoverlapping(self.payload(position), length) };
    }

    /// The fence after each record waits for its store, which is slow if the reader's cache still has the line.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn prefetch(&self, position: u64) {
        let address = self.payload(position + PREFETCH_DISTANCE);
        // SAFETY: a prefetch is a hint, and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
        };
    }

    #[inline]
    fn fence() {
        fence(Ordering::SeqCst);
    }
}

impl Reader {
    #[inline]
    pub(crate) fn peek(&self) -> Result<Option<Record<'_>>> {
        // SAFETY: that many bytes from there are within the ring, which the borrow keeps mapped.
        let record =
            |(kind, tag, length)| unsafe { Record::new(kind, tag, self.ring.payload(self.tail), length) };
        Ok(self.next_header()?.map(record))
    }
}
