//! The mover that always works: one side packs into slots of shared memory while the other unpacks.

use std::collections::VecDeque;
use std::ops::Range;

use memferry_cuda::{Context, CopyList};

use super::Leg;
use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::protocol::shape::{Cursor, Side};
use crate::sys::copy::{copy_part_of, hand_over};

pub(crate) const SLOTS: u8 = 8;
pub(crate) const SLOT_SIZE: u64 = 512 << 10;
pub(crate) const AREA_SIZE: u64 = SLOTS as u64 * SLOT_SIZE;
/// A short transfer is cut finer than the slots, so that both sides still work at once.
const MIN_CHUNK: u64 = 64 << 10;

/// A link's two staging areas. Their pages are allocated when first used.
pub(crate) struct Staging {
    areas: Mapped,
    outgoing: u64,
    incoming: u64,
    /// A bit for each outgoing slot.
    free: u8,
    /// The jobs that have bytes left to pack, oldest first.
    pub(crate) packers: VecDeque<u64>,
}

impl Staging {
    /// `outgoing` and `incoming` are the areas' indices.
    pub(crate) fn new(areas: Mapped, outgoing: u64, incoming: u64) -> Self {
        Self { areas, outgoing, incoming, free: u8::MAX, packers: VecDeque::new() }
    }

    /// With no slot free, until `free_slot` says so.
    pub(crate) fn closed(self) -> Self {
        Self { free: 0, ..self }
    }

    pub(crate) fn take_slot(&mut self) -> Option<u8> {
        let slot = self.free.trailing_zeros() as u8;
        (slot < SLOTS).then(|| {
            self.free &= !(1 << slot);
            slot
        })
    }

    pub(crate) fn free_slot(&mut self, slot: u8) {
        self.free |= 1 << (slot % SLOTS);
    }

    /// The address of the first slot that a leg packs into or unpacks from.
    pub(crate) fn area_for(&self, leg: &Leg) -> Result<u64> {
        let index = if leg.is_outgoing() { self.outgoing } else { self.incoming };
        Ok(self.areas.address_for(leg.context())? + index * AREA_SIZE)
    }
}

/// What to do for one chunk.
pub(crate) enum Chunk {
    Copied,
    Launch(&'static Context, CopyList),
}

/// One side's half of a staged leg.
pub(crate) struct Stager {
    cursor: Cursor,
    side: Side,
    context: Option<&'static Context>,
    total: u64,
    pub(crate) packs: bool,
    pub(crate) left: u64,
}

impl Stager {
    pub(crate) fn new(leg: &Leg) -> Self {
        Self {
            cursor: Cursor::new(leg.pieces.iter().map(|piece| leg.stretch(piece, 0)).collect()),
            side: leg.side,
            context: leg.context(),
            total: leg.bytes(),
            packs: leg.is_outgoing(),
            left: leg.bytes(),
        }
    }

    /// How much to pack into the next slot on the host.
    pub(crate) fn next_length(&self, slot_size: u64) -> u64 {
        (self.total / u64::from(SLOTS)).next_multiple_of(MIN_CHUNK).clamp(MIN_CHUNK, slot_size).min(self.left)
    }

    /// Where the next bytes are in host memory: `limit` of them, unless that takes over `max_ranges` ranges.
    pub(crate) fn next_ranges(&mut self, mut limit: u64, max_ranges: usize) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        while ranges.len() < max_ranges
            && let Some(run) = self.cursor.next(limit)
        {
            let start = *self.side.of(&run.offsets);
            match ranges.last_mut().filter(|last| last.end == start) {
                Some(last) => last.end += run.length,
                None => ranges.push(start..start + run.length),
            }
            (limit, self.left) = (limit - run.length, self.left - run.length);
        }
        ranges
    }

    /// Packs the next bytes into these ranges, one after another, or unpacks them from there.
    ///
    /// # Safety
    ///
    /// The leg's buffer and the ranges must be held, and as many bytes be left as they have.
    pub(crate) unsafe fn advance(&mut self, staging: &[Range<u64>]) -> Chunk {
        let mut list = CopyList::default();
        for Range { start: mut staged, end } in staging.iter().cloned() {
            while let Some(run) = self.cursor.next(end - staged) {
                let ours = *self.side.of(&run.offsets);
                let (from, to) = if self.packs { (ours, staged) } else { (staged, ours) };
                match self.context {
                    Some(_) => list.push_span(from, to, run.length),
                    // SAFETY: the run is within the buffer and the staging, which the caller vouches for.
                    None => unsafe {
                        let (from, to, length) = (from as *const u8, to as *mut u8, run.length as usize);
                        if self.packs {
                            hand_over(from, to, length)
                        } else {
                            copy_part_of(self.total, from, to, length)
                        }
                    },
                }
                (staged, self.left) = (staged + run.length, self.left - run.length);
            }
        }
        self.context.map_or(Chunk::Copied, |context| Chunk::Launch(context, list))
    }
}
