//! Which bytes of one buffer pair with which bytes of another.
//!
//! Pairs are indexed by [`Side`], so a shape reads the same in both processes and both directions.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ids::Ids;
use crate::error::Result;
use crate::{Error, ErrorKind};

/// Blocks may overlap, so their buffers do not bound their total. This keeps every sum of them in 64 bits.
const MAX_BYTES: u64 = 1 << 43;
/// A contiguous copy is split at a multiple of this, so that both halves keep their offsets within a page.
const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// Issued the get or put, or is receiving the message.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
}

/// What [`Shape::measure`] finds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    /// Blocks or runs.
    pub(crate) items: u64,
    pub(crate) bytes: u64,
    /// How long each side's buffer must be. An overflow leaves `u64::MAX`, which none is.
    ends: [u64; 2],
}

impl Size {
    /// Checks one side against its buffer.
    pub(crate) fn check(&self, side: Side, length: u64) -> Result<()> {
        let (end, name) = (*side.of(&self.ends), side.of(&["local", "remote"]));
        let message = match end {
            u64::MAX => format!("the offsets into the {name} buffer of {length} bytes overflow 64 bits"),
            _ if end > length => {
                format!("a block or span ends at byte {end} of the {name} buffer, which has {length}")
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
    fn end(&self, block_size: u64) -> u64 {
        let last_id = u64::from(self.ids.highest());
        let last_row = (block_size / self.row_size - 1).saturating_mul(self.row_stride);
        [last_id.saturating_mul(self.block_stride), last_row, self.row_size]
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
    /// The longest equal pieces into which a block can be cut so that none crosses a row on either side.
    pub(crate) fn piece(&self) -> u64 {
        let [mut a, mut b] = self.layouts.each_ref().map(|layout| layout.row_size);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    }
}

impl Shape {
    pub(crate) fn as_runs(&self) -> Result<&[Run], &Blocks> {
        match self {
            Self::One(run) => Ok(std::slice::from_ref(run)),
            Self::Runs(runs) => Ok(runs),
            Self::Blocks(blocks) => Err(blocks),
        }
    }

    /// Validates the shape. Only one that passed this, has bytes, and fits both buffers may be walked.
    pub(crate) fn measure(&self) -> Result<Size> {
        let size = match self.as_runs() {
            Ok(runs) => {
                runs.iter().fold(Size { items: runs.len() as u64, ..Size::default() }, |size, run| Size {
                    bytes: size.bytes.saturating_add(run.length),
                    ends: [0, 1]
                        .map(|side| size.ends[side].max(run.offsets[side].saturating_add(run.length))),
                    ..size
                })
            }
            Err(Blocks { size, layouts }) => {
                let items = layouts[0].ids.len() as u64;
                if layouts
                    .iter()
                    .any(|layout| layout.ids.len() as u64 != items || !size.is_multiple_of(layout.row_size))
                {
                    return Err(Error::invalid("the two sides of the blocks do not agree"));
                }
                match size.saturating_mul(items) {
                    0 => Size { items, ..Size::default() },
                    bytes => Size { items, bytes, ends: layouts.each_ref().map(|layout| layout.end(*size)) },
                }
            }
        };
        Ok(size)
    }

    /// A bound on what its runs or ids take in a frame.
    pub(crate) fn most_bytes_of_items(&self) -> usize {
        const MOST_FOR_A_RUN: usize = 30;
        self.as_runs().map_or_else(
            |blocks| blocks.layouts.iter().map(|layout| size_of_val(&**layout.ids)).sum(),
            |runs| runs.len() * MOST_FOR_A_RUN,
        )
    }

    /// Cuts a measured shape in two, after no more than `wanted` of its bytes and fewer than all. It gives how many
    /// the first part has, and nothing if that would be none.
    pub(crate) fn split(&self, wanted: u64) -> Option<(u64, [Self; 2])> {
        let (bytes, parts) = match self {
            Self::One(run) => {
                let length = wanted - wanted % PAGE;
                let rest =
                    Run { offsets: run.offsets.map(|offset| offset + length), length: run.length - length };
                (length, [Run { length, ..*run }, rest].map(Self::One))
            }
            Self::Runs(runs) => {
                let ends = runs.iter().scan(0, |end, run| {
                    *end += run.length;
                    Some(*end)
                });
                let (last, bytes) = ends.take_while(|&end| end <= wanted).enumerate().last()?;
                (bytes, [&runs[..=last], &runs[last + 1..]].map(|runs| Self::Runs(runs.into())))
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

    /// What is contiguous from `byte` of an item on, and the item's length. `None` is past the last item.
    fn run_at(&self, item: usize, byte: u64) -> Option<(Run, u64)> {
        match self.as_runs() {
            Ok(runs) => {
                let run = runs.get(item)?;
                Some((
                    Run { offsets: run.offsets.map(|offset| offset + byte), length: run.length - byte },
                    run.length,
                ))
            }
            Err(Blocks { size, layouts }) => (item < layouts[0].ids.len()).then(|| {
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

/// Walks stretches in steps of any size. Both sides of a transfer meet their bytes in the same order.
pub(crate) struct Cursor {
    stretches: Vec<PlacedShape>,
    stretch: usize,
    item: usize,
    byte: u64,
}

impl Cursor {
    pub(crate) fn new(stretches: Vec<PlacedShape>) -> Self {
        Self { stretches, stretch: 0, item: 0, byte: 0 }
    }

    /// The index of the stretch that the latest run was of.
    pub(crate) fn stretch(&self) -> usize {
        self.stretch
    }

    /// The next 1 to `limit` contiguous bytes, with addresses for offsets.
    pub(crate) fn next(&mut self, limit: u64) -> Option<Run> {
        if limit == 0 {
            return None;
        }
        loop {
            let PlacedShape { bases, shape } = self.stretches.get(self.stretch)?;
            let Some((run, item_length)) = shape.run_at(self.item, self.byte) else {
                (self.stretch, self.item) = (self.stretch + 1, 0);
                continue;
            };
            let length = run.length.min(limit);
            self.byte += length;
            if self.byte == item_length {
                (self.item, self.byte) = (self.item + 1, 0);
            }
            if length > 0 {
                return Some(Run { offsets: [0, 1].map(|side| bases[side] + run.offsets[side]), length });
            }
        }
    }
}
