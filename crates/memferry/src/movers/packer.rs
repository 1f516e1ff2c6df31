//! Walking our side of a leg as one stream of bytes, for the movers that pass it on in pieces.

use std::ops::Range;

use super::Leg;
use crate::device::{CopyList, Gpu};
use crate::protocol::shape::{Cursor, Side};
use crate::sys::copy::{copy_for_other_core, copy_part_of};

/// A short leg is cut into about this many chunks, so that both sides still work at once.
const CHUNKS: u64 = 8;
const MIN_CHUNK: u64 = 64 << 10;

/// Packs our buffers into staging memory, or unpacks them from there.
pub(super) struct Packer {
    cursor: Cursor,
    side: Side,
    total: u64,
    left: u64,
    pub(super) gpu: Option<Gpu>,
    /// Our side is the source.
    pub(super) packs: bool,
}

impl Packer {
    pub(super) fn new(leg: &Leg) -> Self {
        Self {
            cursor: Cursor::new(leg.pieces.iter().map(|piece| leg.place(piece, 0)).collect()),
            side: leg.side,
            total: leg.bytes(),
            left: leg.bytes(),
            gpu: leg.gpu(),
            packs: leg.is_outgoing(),
        }
    }

    pub(super) fn left(&self) -> u64 {
        self.left
    }

    /// How much to put into the next slot of this size.
    pub(super) fn next_length(&self, slot_size: u64) -> u64 {
        (self.total / CHUNKS).next_multiple_of(MIN_CHUNK).clamp(MIN_CHUNK, slot_size).min(self.left)
    }

    /// Steps over the next bytes of host memory and returns where they are: `limit` of them, unless that takes more
    /// than `max_ranges` ranges.
    pub(super) fn next_ranges(&mut self, mut limit: u64, max_ranges: usize) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        while ranges.len() < max_ranges
            && let Some(run) = self.cursor.next(limit)
        {
            let start = *self.side.of(&run.offsets);
            match ranges.last_mut().filter(|last| last.end == start) {
                Some(last) => last.end += run.length,
                None => ranges.push(start..start + run.length),
            }
            limit -= run.length;
            self.left -= run.length;
        }
        ranges
    }

    /// Packs the next bytes into these ranges, one after another, or unpacks them from there. On a GPU it copies
    /// nothing, and returns the launch that does.
    ///
    /// # Safety
    ///
    /// The leg's buffers and the ranges must be held, and the ranges must have no more bytes than are left.
    pub(super) unsafe fn advance(&mut self, staging: &[Range<u64>]) -> Option<(Gpu, CopyList)> {
        let mut list = CopyList::default();
        for Range { start: mut staged, end } in staging.iter().cloned() {
            while let Some(run) = self.cursor.next(end - staged) {
                let (ours, length) = (*self.side.of(&run.offsets), run.length as usize);
                match (self.gpu, self.packs) {
                    (Some(_), true) => list.push_span(ours, staged, run.length),
                    (Some(_), false) => list.push_span(staged, ours, run.length),
                    // SAFETY: the run is within the buffer and the staging memory, which the caller vouches for.
                    (None, true) => unsafe { copy_for_other_core(ours as _, staged as _, length) },
                    // SAFETY: as above.
                    (None, false) => unsafe { copy_part_of(self.total, staged as _, ours as _, length) },
                }
                staged += run.length;
                self.left -= run.length;
            }
        }
        self.gpu.map(|gpu| (gpu, list))
    }
}
