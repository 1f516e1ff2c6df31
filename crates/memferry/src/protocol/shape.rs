//! Which bytes of one buffer pair with which bytes of another.
//!
//! Pairs are indexed by [`Side`], so a shape reads the same in both processes and both directions.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ids::Ids;
use super::matrices::Matrices;
use crate::error::Result;
use crate::{Error, ErrorKind};

/// The most blocks, spans and matrices in one batch.
pub(crate) const MAX_ITEMS: u64 = 1 << 24;
/// Caps a shape's bytes so that every sum of them fits in 64 bits. Blocks may overlap, so their buffers' sizes are no
/// bound.
const MAX_BYTES: u64 = 1 << 43;
/// A contiguous copy is split at a multiple of this, so that both halves keep their offsets within a page.
const PAGE: u64 = 4096;
/// Up to this many blocks or rows are split as runs, because halves of whole blocks could be far from equal.
const FEW_RUNS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// The side that issued the get or put, or is receiving the message.
    Initiator,
    Target,
}

impl Side {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::Initiator => Self::Target,
            Self::Target => Self::Initiator,
        }
    }

    pub(crate) fn of<T>(self, pair: &[T; 2]) -> &T {
        &pair[self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Direction {
    Get,
    Put,
}

impl Direction {
    pub(crate) fn source(self) -> Side {
        match self {
            Self::Get => Side::Target,
            Self::Put => Side::Initiator,
        }
    }
}

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) offsets: [u64; 2],
    pub(crate) length: u64,
}

impl Run {
    /// Splits it in two, with as many whole pages in the first part as `wanted` bytes hold. That may be none.
    fn split(self, wanted: u64) -> [Self; 2] {
        let length = wanted - wanted % PAGE;
        let rest = Self { offsets: self.offsets.map(|offset| offset + length), length: self.length - length };
        [Self { length, ..self }, rest]
    }
}

/// One side of [`Blocks`]. [`View`](crate::View) gives the formula.
#[derive(Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(crate) offset: u64,
    pub(crate) block_stride: u64,
    pub(crate) row_size: u64,
    pub(crate) row_stride: u64,
    pub(crate) ids: Arc<Ids>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Blocks {
    pub(crate) size: u64,
    pub(crate) layouts: [Layout; 2],
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Shape {
    One(Run),
    Runs(Arc<[Run]>),
    Blocks(Arc<Blocks>),
    /// The lengths of its runs are in wire bytes, and their bytes need not be contiguous.
    Matrices(Arc<Matrices>),
}

/// What a shape consists of.
pub(crate) enum Items<'a> {
    Runs(&'a [Run]),
    Blocks(&'a Blocks),
    Rows(&'a Matrices),
}

/// What [`Shape::measure`] finds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    /// The number of blocks, runs or matrices.
    pub(crate) items: u64,
    pub(crate) bytes: u64,
    /// How long each side's buffer must be. An overflow leaves `u64::MAX`, which is longer than any buffer.
    ends: [u64; 2],
}

impl Size {
    /// Checks that one side of the shape fits in a buffer of `length` bytes.
    pub(crate) fn check(&self, side: Side, length: u64) -> Result<()> {
        let (end, name) = (*side.of(&self.ends), side.of(&["local", "remote"]));
        let message = match end {
            u64::MAX => format!("the offsets into the {name} buffer of {length} bytes overflow 64 bits"),
            _ if end > length => {
                format!("a copy ends at byte {end} of the {name} buffer, which has {length}")
            }
            _ if self.bytes > MAX_BYTES => {
                return Err(Error::invalid("blocks or spans added at once have over 8 TiB"));
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }
}

impl Layout {
    /// How many ids, from 0 on, name a block within a buffer of `length` bytes.
    pub(crate) fn id_limit(&self, block_size: u64, length: u64) -> u64 {
        let Some(room) = length.checked_sub(self.end_of(0, block_size)) else { return 0 };
        room.checked_div(self.block_stride).unwrap_or(u64::MAX).min(u32::MAX.into()) + 1
    }

    fn end_of(&self, id: u32, block_size: u64) -> u64 {
        let last_row = (block_size / self.row_size - 1).saturating_mul(self.row_stride);
        [u64::from(id).saturating_mul(self.block_stride), last_row, self.row_size]
            .into_iter()
            .fold(self.offset, u64::saturating_add)
    }

    fn offset_of(&self, block: usize, byte: u64) -> u64 {
        let within = if byte < self.row_size {
            byte
        } else {
            byte / self.row_size * self.row_stride + byte % self.row_size
        };
        self.offset + u64::from(self.ids[block]) * self.block_stride + within
    }
}

impl Blocks {
    /// The size of the longest equal pieces that divide a block without crossing a row on either side: the GCD of the
    /// row sizes.
    pub(crate) fn piece(&self) -> u64 {
        let [mut a, mut b] = self.layouts.each_ref().map(|layout| layout.row_size);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    }
}

impl Shape {
    #[inline]
    pub(crate) fn items(&self) -> Items<'_> {
        match self {
            Self::One(run) => Items::Runs(std::slice::from_ref(run)),
            Self::Runs(runs) => Items::Runs(runs),
            Self::Blocks(blocks) => Items::Blocks(blocks),
            Self::Matrices(matrices) => Items::Rows(matrices),
        }
    }

    pub(crate) fn as_blocks(&self) -> Option<&Blocks> {
        if let Self::Blocks(blocks) = self { Some(blocks) } else { None }
    }

    #[inline]
    pub(crate) fn has_ids_on_gpu(&self) -> bool {
        self.as_blocks().is_some_and(|blocks| blocks.layouts.iter().any(|layout| layout.ids.is_on_gpu()))
    }

    #[inline]
    pub(crate) fn as_matrices(&self) -> Option<&Matrices> {
        if let Self::Matrices(matrices) = self { Some(matrices) } else { None }
    }

    /// Checks that a buffer at this address has the alignment that one side's elements need.
    pub(crate) fn check_alignment(&self, side: Side, address: u64) -> Result<()> {
        match self.as_matrices().map(|matrices| side.of(&matrices.elements).kind.size()) {
            Some(size) if !address.is_multiple_of(size) => {
                let name = side.of(&["local", "remote"]);
                Err(Error::invalid(format!("the {name} buffer is not aligned to its elements' {size} bytes")))
            }
            _ => Ok(()),
        }
    }

    /// Validates the shape. A `Cursor` may only walk a shape that passed this check, is not empty, and fits both
    /// buffers.
    pub(crate) fn measure(&self) -> Result<Size> {
        let size = match self.items() {
            Items::Runs(runs) => {
                runs.iter().fold(Size { items: runs.len() as u64, ..Size::default() }, |size, run| Size {
                    bytes: size.bytes.saturating_add(run.length),
                    ends: [0, 1]
                        .map(|side| size.ends[side].max(run.offsets[side].saturating_add(run.length))),
                    ..size
                })
            }
            Items::Blocks(Blocks { size, layouts }) => {
                let items = layouts[0].ids.len() as u64;
                if layouts
                    .iter()
                    .any(|layout| layout.ids.len() as u64 != items || !size.is_multiple_of(layout.row_size))
                {
                    return Err(Error::invalid("the two sides of the blocks do not agree"));
                }
                match size.saturating_mul(items) {
                    0 => Size { items, ..Size::default() },
                    bytes => Size {
                        items,
                        bytes,
                        ends: layouts.each_ref().map(|layout| layout.end_of(layout.ids.highest(), *size)),
                    },
                }
            }
            Items::Rows(matrices) => {
                matrices.validate()?;
                let items = matrices.origins.len() as u64;
                match matrices.row_bytes().saturating_mul(matrices.row_count()) {
                    0 => Size { items, ..Size::default() },
                    bytes => Size {
                        items,
                        bytes,
                        ends: [Side::Initiator, Side::Target].map(|side| matrices.end(side)),
                    },
                }
            }
        };
        Ok(size)
    }

    /// Names the item that reaches furthest into one side's buffer, for an error about bounds.
    pub(crate) fn name_furthest(&self, side: Side) -> String {
        match self.items() {
            Items::Runs(runs) => {
                let end = |(_, run): &(usize, &Run)| side.of(&run.offsets).saturating_add(run.length);
                let name = |(index, run): (usize, &Run)| {
                    format!("span {index} of {} bytes at offset {}", run.length, side.of(&run.offsets))
                };
                runs.iter().enumerate().max_by_key(end).map(name).unwrap_or_default()
            }
            Items::Blocks(blocks) => {
                let ids = &side.of(&blocks.layouts).ids;
                format!("block {} at index {}", ids.highest(), ids.index_of_highest())
            }
            Items::Rows(matrices) => {
                let start = matrices.origins.iter().map(|origin| *side.of(origin)).min();
                format!("the tensor at offset {}", start.unwrap_or_default())
            }
        }
    }

    /// How many ranges a measured shape has that are contiguous on both sides.
    pub(crate) fn run_count(&self) -> u64 {
        match self.items() {
            Items::Runs(runs) => runs.len() as u64,
            Items::Blocks(blocks) => blocks.layouts[0].ids.len() as u64 * (blocks.size / blocks.piece()),
            Items::Rows(matrices) => matrices.row_count(),
        }
    }

    /// An upper bound on the bytes that the shape's runs or ids take in a frame.
    pub(crate) fn most_bytes_of_items(&self) -> usize {
        const MAX_BYTES_PER_RUN: usize = 30;
        match self.items() {
            Items::Runs(runs) => runs.len() * MAX_BYTES_PER_RUN,
            Items::Blocks(blocks) => blocks.layouts.iter().map(|layout| size_of_val(&**layout.ids)).sum(),
            Items::Rows(matrices) => matrices.origins.len() * MAX_BYTES_PER_RUN,
        }
    }

    /// Splits a measured shape in two, with at most `wanted` bytes in the first part. `wanted` must be less than the
    /// shape's total. Returns the first part's bytes and both parts, or `None` if the first part would be empty.
    pub(crate) fn split(&self, wanted: u64) -> Option<(u64, [Self; 2])> {
        let (bytes, parts) = match self {
            Self::One(run) => {
                let [front, back] = run.split(wanted);
                (front.length, [front, back].map(Self::One))
            }
            // Only `process_vm_*` copies are split, and they have no matrices.
            Self::Matrices(_) => return None,
            Self::Runs(runs) => {
                let mut left = wanted;
                let fits = |run: &&Run| left.checked_sub(run.length).map(|rest| left = rest).is_some();
                let whole = runs.iter().take_while(fits).count();
                let [front, back] = runs.get(whole)?.split(left);
                let first = runs[..whole].iter().copied().chain([front]).collect();
                let second = [back].into_iter().chain(runs[whole + 1..].iter().copied()).collect();
                (wanted - left + front.length, [first, second].map(Self::Runs))
            }
            Self::Blocks(blocks) if self.run_count() <= FEW_RUNS => {
                let mut cursor = Cursor::new(vec![PlacedShape { bases: [0, 0], shape: self.clone() }]);
                return Self::Runs(std::iter::from_fn(|| cursor.next(blocks.size)).collect()).split(wanted);
            }
            Self::Blocks(blocks) => {
                let (first, all) = ((wanted / blocks.size) as usize, blocks.layouts[0].ids.len());
                let part = |range: Range<usize>| {
                    let layouts = blocks
                        .layouts
                        .each_ref()
                        .map(|it| Layout { ids: Arc::new(Ids::new(it.ids[range.clone()].to_vec())), ..*it });
                    Self::Blocks(Arc::new(Blocks { size: blocks.size, layouts }))
                };
                (first as u64 * blocks.size, [part(0..first), part(first..all)])
            }
        };
        (bytes > 0).then_some((bytes, parts))
    }

    /// The contiguous run that starts at `byte` of an item, and the item's whole length. Returns `None` past the last
    /// item.
    #[inline]
    fn run_at(&self, item: usize, byte: u64) -> Option<(Run, u64)> {
        match self.items() {
            Items::Rows(matrices) => Some((matrices.run_at(item as u64, byte)?, matrices.row_bytes())),
            Items::Runs(runs) => {
                let run = runs.get(item)?;
                Some((
                    Run { offsets: run.offsets.map(|offset| offset + byte), length: run.length - byte },
                    run.length,
                ))
            }
            Items::Blocks(Blocks { size, layouts }) => (item < layouts[0].ids.len()).then(|| {
                let left_in_row =
                    |layout: &Layout| layout.row_size - if byte == 0 { 0 } else { byte % layout.row_size };
                let length = left_in_row(&layouts[0]).min(left_in_row(&layouts[1]));
                (
                    Run { offsets: layouts.each_ref().map(|layout| layout.offset_of(item, byte)), length },
                    *size,
                )
            }),
        }
    }
}

/// A shape, and the address that each side's offsets count from.
pub(crate) struct PlacedShape {
    pub(crate) bases: [u64; 2],
    pub(crate) shape: Shape,
}

/// Where a run starts among a cursor's shapes.
pub(crate) struct ItemPosition {
    pub(crate) shape: usize,
    /// The index of the block or span in that shape.
    pub(crate) item: usize,
    /// The offset in that item, and the item's length.
    pub(crate) byte: u64,
    pub(crate) length: u64,
}

/// Walks a list of shapes in steps of any size. Both sides of a transfer visit their bytes in the same order.
#[derive(Clone)]
pub(crate) struct Cursor {
    shapes: Arc<[PlacedShape]>,
    shape_index: usize,
    item: usize,
    byte: u64,
}

impl Cursor {
    pub(crate) fn new(shapes: Vec<PlacedShape>) -> Self {
        Self { shapes: shapes.into(), shape_index: 0, item: 0, byte: 0 }
    }

    /// The index of the shape that the latest run came from.
    pub(crate) fn shape_index(&self) -> usize {
        self.shape_index
    }

    /// The matrices that the latest run came from, or `None` if its shape is of another kind.
    #[inline]
    pub(crate) fn matrices(&self) -> Option<&Matrices> {
        self.shapes.get(self.shape_index)?.shape.as_matrices()
    }

    /// Steps over this many bytes, without visiting each block or row of them.
    pub(crate) fn skip(&mut self, mut bytes: u64) {
        while bytes > 0
            && let Some(placed) = self.shapes.get(self.shape_index)
        {
            let (size, count) = match placed.shape.items() {
                Items::Blocks(blocks) => (blocks.size, blocks.layouts[0].ids.len() as u64),
                Items::Rows(matrices) => (matrices.row_bytes(), matrices.row_count()),
                Items::Runs(_) => {
                    bytes -= self.next(bytes).map_or(bytes, |run| run.length);
                    continue;
                }
            };
            let (position, end) = (self.item as u64 * size + self.byte, count * size);
            if bytes < end - position {
                (self.item, self.byte) = (((position + bytes) / size) as usize, (position + bytes) % size);
                return;
            }
            bytes -= end - position;
            (self.shape_index, self.item, self.byte) = (self.shape_index + 1, 0, 0);
        }
    }

    /// The next run, of 1 to `limit` bytes. Its offsets are absolute addresses.
    #[inline]
    pub(crate) fn next(&mut self, limit: u64) -> Option<Run> {
        self.next_in_item(limit).map(|(run, _)| run)
    }

    /// Like `next`, with the run's position.
    #[inline(always)]
    pub(crate) fn next_in_item(&mut self, limit: u64) -> Option<(Run, ItemPosition)> {
        if limit == 0 {
            return None;
        }
        loop {
            let PlacedShape { bases, shape } = self.shapes.get(self.shape_index)?;
            let Some((run, item_length)) = shape.run_at(self.item, self.byte) else {
                (self.shape_index, self.item) = (self.shape_index + 1, 0);
                continue;
            };
            let length = run.length.min(limit);
            let position = ItemPosition {
                shape: self.shape_index,
                item: self.item,
                byte: self.byte,
                length: item_length,
            };
            self.byte += length;
            if self.byte == item_length {
                (self.item, self.byte) = (self.item + 1, 0);
            }
            if length > 0 {
                return Some((
                    Run { offsets: [0, 1].map(|side| bases[side] + run.offsets[side]), length },
                    position,
                ));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn random_shape(rng: &mut Rng) -> Shape {
        if rng.bool() {
            let run = |_| Run { offsets: [rng.u64(..99), rng.u64(..99)], length: rng.u64(..30) };
            return Shape::Runs((0..5).map(run).collect());
        }
        let layouts = [4, 6].map(|row_size| {
            let ids = Arc::new(Ids::new((0..3).map(|_| rng.u32(..9)).collect()));
            Layout { offset: 0, block_stride: 100, row_size, row_stride: 10, ids }
        });
        Shape::Blocks(Arc::new(Blocks { size: 24, layouts }))
    }

    fn runs_of(shapes: impl IntoIterator<Item = Shape>) -> Vec<([u64; 2], u64)> {
        let mut cursor =
            Cursor::new(shapes.into_iter().map(|shape| PlacedShape { bases: [0, 0], shape }).collect());
        std::iter::from_fn(|| cursor.next(PAGE)).map(|run| (run.offsets, run.length)).collect()
    }

    #[test]
    fn a_few_long_blocks_or_runs_split_into_equal_halves_of_the_same_bytes() {
        const SIZE: u64 = 16 * PAGE;
        for count in [1, 2, 3] {
            let layouts = [0, 7].map(|first| {
                let ids = Arc::new(Ids::new((first..first + count).rev().collect()));
                Layout { offset: 0, block_stride: SIZE, row_size: SIZE, row_stride: 0, ids }
            });
            let runs =
                (0..count.into()).map(|index| Run { offsets: [index * SIZE, 0], length: SIZE }).collect();
            for shape in [Shape::Blocks(Arc::new(Blocks { size: SIZE, layouts })), Shape::Runs(runs)] {
                let half = u64::from(count) * SIZE / 2;
                let (bytes, parts) = shape.split(half + 1).unwrap();
                assert_eq!([bytes, parts[0].measure().unwrap().bytes], [half; 2]);
                assert_eq!(runs_of(parts), runs_of([shape]));
            }
        }
    }

    fn next_byte(cursor: &mut Cursor) -> Option<[u64; 2]> {
        cursor.next(1).map(|run| run.offsets)
    }

    #[test]
    fn skipping_arrives_where_walking_does() {
        for seed in 0..200 {
            let mut rng = Rng::with_seed(seed);
            let shapes =
                (0..4).map(|index| PlacedShape { bases: [index << 20; 2], shape: random_shape(&mut rng) });
            let mut walker = Cursor::new(shapes.collect());
            let mut skipper = walker.clone();
            for _ in 0..10 {
                let bytes = rng.u64(..90);
                skipper.skip(bytes);
                (0..bytes).for_each(|_| _ = next_byte(&mut walker));
                assert_eq!(next_byte(&mut skipper), next_byte(&mut walker), "seed {seed}");
            }
        }
    }
}
