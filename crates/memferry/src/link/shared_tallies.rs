//! Each side's count of its own gets, puts and atomics, kept in a link's shared memory.
//!
//! On one host, the owner of a region usually takes no part in a peer's access to it. It reads these words when it is asked
//! for its metrics, so counting for both sides costs no more than counting for one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::counters::Traffic;
use crate::memory::Mapped;
use crate::path::Path;

/// The layout has room for paths that later releases may add.
const MAX_PATHS: usize = 16;
const _: () = assert!(Path::ALL.len() <= MAX_PATHS);

#[repr(C)]
struct Tally {
    transfers: AtomicU64,
    bytes: AtomicU64,
}

/// One side's tallies, indexed by path and then by direction: gets, puts. Only that side writes them.
#[repr(C, align(128))]
struct Tallies([[Tally; 2]; MAX_PATHS]);

pub(super) struct SharedTallies {
    mapping: Arc<Mapped>,
    /// The offsets of our tallies and of the peer's.
    ours: u64,
    theirs: u64,
}

impl SharedTallies {
    /// `halves` says which of the two blocks of tallies is ours, and which is the peer's.
    pub(super) fn new(mapping: Arc<Mapped>, offset: u64, halves: [u64; 2]) -> Self {
        let size = size_of::<Tallies>() as u64;
        let offsets @ [ours, theirs] = halves.map(|half| offset + half * size);
        assert!(offsets.iter().all(|offset| offset % size == 0 && offset + size <= mapping.length()));
        Self { mapping, ours, theirs }
    }

    #[inline(always)]
    fn at(&self, offset: u64) -> &Tallies {
        // SAFETY: `new` checked that the tallies are aligned and within the mapping, and any bytes are valid atomics.
        unsafe { &*((self.mapping.address() + offset) as *const Tallies) }
    }

    #[inline(always)]
    pub(super) fn add(&self, path: Path, is_put: bool, transfers: u64, bytes: u64) {
        let tally = &self.at(self.ours).0[path as usize][usize::from(is_put)];
        // Each word has one writer, so it needs no atomic addition, which would cost as much as a short put.
        tally.transfers.store(tally.transfers.load(Relaxed).wrapping_add(transfers), Relaxed);
        tally.bytes.store(tally.bytes.load(Relaxed).wrapping_add(bytes), Relaxed);
    }

    /// Adds our accesses to `own`, where a put counts as sent.
    pub(super) fn read_ours(&self, own: &mut Traffic) {
        self.read(self.ours, [false, true], own);
    }

    /// Adds the peer's accesses to `served`, where its get counts as sent.
    pub(super) fn read_theirs(&self, served: &mut Traffic) {
        self.read(self.theirs, [true, false], served);
    }

    fn read(&self, offset: u64, counts_as_sent: [bool; 2], into: &mut Traffic) {
        for (path, tallies) in Path::ALL.into_iter().zip(&self.at(offset).0) {
            for (was_sent, tally) in counts_as_sent.into_iter().zip(tallies) {
                into.add(path, was_sent, tally.transfers.load(Relaxed), tally.bytes.load(Relaxed));
            }
        }
    }
}
