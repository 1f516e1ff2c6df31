//! Walking our side of a leg as one stream of bytes, for the movers that pass it on in pieces.

use std::ops::Range;

use super::convert::{Conversion, Converter};
use super::gather::{self, ByteCopy};
use super::gpu::matrix_side;
use super::{Leg, Piece};
use crate::device::{CopyList, Gpu};
use crate::protocol::matrices::{Elements, Matrices};
use crate::protocol::shape::{Cursor, PlacedShape, Shape, Side};
use crate::sys::copy::{LARGER_THAN_ANY_CACHE, Streaming, copy, copy_for_other_core};

/// A short leg is cut into about this many chunks, so that both sides still work at once.
const CHUNKS: u64 = 8;
const MIN_CHUNK: u64 = 64 << 10;
/// Shorter pieces gain more from prefetching their destinations than from bypassing the caches.
const MIN_STREAMED_PIECE: u64 = 2 << 10;

/// Packs our buffers into staging memory, or unpacks them from there.
#[derive(Clone)]
pub(super) struct Packer {
    cursor: Cursor,
    side: Side,
    total: u64,
    left: u64,
    /// The processor unpacks with non-temporal stores.
    bypasses_caches: bool,
    pub(super) gpu: Option<Gpu>,
    /// Our side is the source.
    pub(super) packs: bool,
    /// Our side casts or transposes some of its elements, so its memory cannot be handed to a socket as it is.
    pub(super) converts: bool,
}

impl Packer {
    pub(super) fn new(leg: &Leg) -> Self {
        let mut matrices = leg.pieces.iter().filter_map(|piece| piece.shape.as_matrices());
        let runs = || leg.pieces.iter().map(|piece| piece.shape.run_count()).fold(0, u64::saturating_add);
        Self {
            cursor: Cursor::new(leg.pieces.iter().map(|piece| our_side_of(piece, leg)).collect()),
            side: leg.side,
            total: leg.bytes(),
            left: leg.bytes(),
            bypasses_caches: leg.bytes() >= LARGER_THAN_ANY_CACHE
                && leg.bytes() / MIN_STREAMED_PIECE >= runs(),
            gpu: leg.gpu(),
            packs: leg.is_outgoing(),
            converts: matrices.any(|matrices| conversion_of(matrices, leg.side, true).is_some()),
        }
    }

    pub(super) fn left(&self) -> u64 {
        self.left
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }

    /// Takes this many of the bytes that are left off the front, so that they can be copied later or by another thread.
    pub(super) fn split_front(&mut self, bytes: u64) -> Self {
        let front = Self { left: bytes, ..self.clone() };
        self.cursor.skip(bytes);
        self.left -= bytes;
        front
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
        // SAFETY: the caller vouches for the buffers and the ranges.
        unsafe { self.advance_with(staging, &mut list) };
        self.gpu.map(|gpu| (gpu, list))
    }

    /// Like `advance`, but a GPU's copies are added to this list.
    ///
    /// # Safety
    ///
    /// As for `advance`.
    pub(super) unsafe fn advance_with(&mut self, staging: &[Range<u64>], list: &mut CopyList) {
        let (gpu, packs, bypasses_caches) = (self.gpu, self.packs, self.bypasses_caches);
        for range in staging {
            if self.converts {
                // SAFETY: the caller vouches for the buffers and the range.
                unsafe { self.convert(range.clone(), list) };
                continue;
            }
            let mut range = range.clone();
            let copies = std::iter::from_fn(|| self.next_copy(&mut range));
            match (gpu, packs) {
                (Some(_), _) => copies.for_each(|copy| list.push_span(copy.from, copy.to, copy.length)),
                // SAFETY: each copy is within the buffers and the staging memory, which the caller vouches for.
                (None, true) => gather::with_prefetch(copies, |copy| unsafe {
                    copy_for_other_core(copy.from as _, copy.to as _, copy.length as usize)
                }),
                (None, false) if bypasses_caches => {
                    let streaming = Streaming;
                    for ByteCopy { from, to, length } in copies {
                        // SAFETY: as above, and nobody hears of the bytes before this returns.
                        unsafe { streaming.copy(from as _, to as _, length as usize) };
                    }
                }
                // SAFETY: as above.
                (None, false) => gather::with_prefetch(copies, |ByteCopy { from, to, length }| unsafe {
                    copy(from as _, to as _, length as usize)
                }),
            }
        }
    }

    /// Like `advance` for one range, if our side casts or transposes. A GPU's copies are added to the list.
    ///
    /// # Safety
    ///
    /// As for `advance`.
    unsafe fn convert(&mut self, mut staging: Range<u64>, list: &mut CopyList) {
        let mut converter = Converter::new();
        while let Some(run) = self.next_copy(&mut staging) {
            let staged = if self.packs { run.to } else { run.from };
            let conversion =
                self.cursor.matrices().and_then(|matrices| conversion_of(matrices, self.side, self.packs));
            match (self.gpu, conversion) {
                // Only a peer that breaks the protocol cuts its bytes within an element. A GPU would fault on those.
                (_, Some(conversion)) if !staged.is_multiple_of(conversion.wire_size()) => {}
                (Some(_), Some(conversion)) => {
                    let from = matrix_side(run.from, 0, conversion.from);
                    let to = matrix_side(run.to, 0, conversion.to);
                    list.push_matrix(from, to, 1, conversion.count(run.length));
                }
                (Some(_), None) => list.push_span(run.from, run.to, run.length),
                // SAFETY: the run is within the buffers and the staging memory, and is aligned on both sides.
                (None, Some(conversion)) => unsafe { converter.convert(conversion, run) },
                // SAFETY: the run is within the buffers and the staging memory.
                (None, None) => unsafe { copy(run.from as _, run.to as _, run.length as usize) },
            }
        }
    }

    /// Steps over the next bytes that pair with the front of a range of staging memory, and shortens that range.
    #[inline(always)]
    fn next_copy(&mut self, staging: &mut Range<u64>) -> Option<ByteCopy> {
        let run = self.cursor.next(staging.end - staging.start)?;
        let (ours, staged) = (*self.side.of(&run.offsets), staging.start);
        staging.start += run.length;
        self.left -= run.length;
        let (from, to) = if self.packs { (ours, staged) } else { (staged, ours) };
        Some(ByteCopy { from, to, length: run.length })
    }
}

/// A piece as a packer walks it. Rows that have gaps only at the peer are one run here, which copies faster.
fn our_side_of(piece: &Piece, leg: &Leg) -> PlacedShape {
    let mut placed = leg.place(piece, 0);
    if let Some(joined) = piece.shape.as_matrices().and_then(|matrices| matrices.with_rows_joined(leg.side)) {
        placed.shape = Shape::Matrices(joined.into());
    }
    placed
}

/// What one side does between its own elements and those in staging memory, unless it only copies their bytes.
fn conversion_of(matrices: &Matrices, side: Side, packs: bool) -> Option<Conversion> {
    let (ours, staged) = (*side.of(&matrices.elements), Elements::contiguous(matrices.wire_element()));
    if packs { Conversion::between(ours, staged) } else { Conversion::between(staged, ours) }
}
