//! Words in shared memory that decide which side makes a copy that either could make.
//!
//! The side that asks for help writes the job's number into a claim word. Whichever side swaps that number for 0 owns
//! the job. So the asking side can take a job back without a reply from a busy or stopped peer, and still knows that
//! the peer will never start it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use crate::memory::Mapped;
use crate::sys::copy::LINE;

const COUNT: u64 = u64::BITS as u64;
/// The size of both sides' words, at one cache line each.
pub(super) const CLAIMS_SIZE: u64 = 2 * COUNT * LINE;

pub(crate) struct ClaimWords {
    mapping: Arc<Mapped>,
    /// The offsets in the mapping of our words and of the peer's.
    ours: u64,
    theirs: u64,
    /// A bit for each of our words, set while the word is free.
    free: u64,
}

impl ClaimWords {
    /// `halves` are the indices of our words and of the peer's.
    pub(super) fn new(mapping: Arc<Mapped>, offset: u64, halves: [u64; 2]) -> Self {
        let offsets @ [ours, theirs] = halves.map(|half| offset + half * COUNT * LINE);
        assert!(offsets.iter().all(|offset| offset + COUNT * LINE <= mapping.length()));
        Self { mapping, ours, theirs, free: u64::MAX }
    }

    fn word(&self, start: u64, index: u8) -> &AtomicU64 {
        let offset = start + u64::from(index) % COUNT * LINE;
        // SAFETY: the word is aligned and within the mapping that we hold, and any bytes are a valid atomic.
        unsafe { &*((self.mapping.address() + offset) as *const AtomicU64) }
    }

    pub(crate) fn has_free(&self) -> bool {
        self.free != 0
    }

    /// Writes the job's number into a free word, and returns the word's index. The caller must have checked `has_free`.
    pub(crate) fn issue(&mut self, job: u64) -> u8 {
        let index = self.free.trailing_zeros() as u8;
        self.free &= !(1 << index);
        self.word(self.ours, index).store(job, Release);
        index
    }

    /// Tries to claim a job that the peer offered. Job numbers are never reused, so a stale request claims nothing.
    pub(crate) fn claim(&self, index: u8, job: u64) -> bool {
        self.word(self.theirs, index).compare_exchange(job, 0, AcqRel, Relaxed).is_ok()
    }

    /// Tries to take back a job that we offered, and returns false if the peer claimed it first. The word is freed
    /// either way.
    pub(crate) fn take_back(&mut self, index: u8, job: u64) -> bool {
        self.free |= 1 << index;
        self.word(self.ours, index).compare_exchange(job, 0, AcqRel, Relaxed).is_ok()
    }
}
