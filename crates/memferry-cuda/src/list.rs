//! The copies of one launch, and the table in which the kernel reads them (`kernel/tiles.h`).

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

const TILE_BYTES: u64 = 4096;

#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Run {
    first_tile: u64,
    source: u64,
    destination: u64,
    length: u64,
    pattern: u64,
}

#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Layout {
    block_stride: u64,
    row_size: u64,
    row_stride: u64,
    ids: u64,
}

#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Pattern {
    piece: u64,
    source: Layout,
    destination: Layout,
}

/// Where equal blocks lie on one side of a copy. Byte `b` of block `i` is at
/// `base + ids[i] * block_stride + b / row_size * row_stride + b % row_size`.
#[derive(Clone, Debug)]
pub struct BlockSide {
    /// The address of block 0.
    pub base: u64,
    /// From one block to the next.
    pub block_stride: u64,
    /// The contiguous bytes of a block.
    pub row_size: u64,
    /// From one row to the next.
    pub row_stride: u64,
    /// The blocks to copy.
    pub ids: Arc<[u32]>,
}

struct Blocks {
    run: usize,
    piece: u64,
    source: BlockSide,
    destination: BlockSide,
}

/// Any number of copies, to be made by one launch.
#[derive(Default)]
pub struct CopyList {
    runs: Vec<Run>,
    blocks: Vec<Blocks>,
    id_count: usize,
    tiles: u64,
}

impl CopyList {
    /// Adds one contiguous copy.
    pub fn push_span(&mut self, source: u64, destination: u64, length: u64) {
        if length > 0 {
            self.runs.push(Run { first_tile: self.tiles, source, destination, length, pattern: 0 });
            self.tiles += length.div_ceil(TILE_BYTES);
        }
    }

    /// Adds a copy of equal blocks. Both sides list as many ids, and `piece` divides both row sizes,
    /// which divide `block_size`.
    pub fn push_blocks(&mut self, source: BlockSide, destination: BlockSide, block_size: u64, piece: u64) {
        let count = source.ids.len();
        if count == 0 || block_size == 0 {
            return;
        }
        debug_assert!(count == destination.ids.len() && block_size.is_multiple_of(piece));
        self.runs.push(Run {
            first_tile: self.tiles,
            source: source.base,
            destination: destination.base,
            length: block_size,
            pattern: 0,
        });
        self.blocks.push(Blocks { run: self.runs.len() - 1, piece, source, destination });
        self.id_count += 2 * count;
        self.tiles += count as u64 * (block_size / piece) * piece.div_ceil(TILE_BYTES);
    }

    pub(crate) fn run_count(&self) -> u64 {
        self.runs.len() as u64
    }

    pub(crate) fn tile_count(&self) -> u64 {
        self.tiles
    }

    /// Source, destination and length, if the list is one contiguous copy and so needs no kernel.
    pub(crate) fn as_one_span(&self) -> Option<(u64, u64, u64)> {
        match (&self.runs[..], &self.blocks[..]) {
            ([run], []) => Some((run.source, run.destination, run.length)),
            _ => None,
        }
    }

    pub(crate) fn table_size(&self) -> usize {
        self.runs.len() * size_of::<Run>()
            + self.blocks.len() * size_of::<Pattern>()
            + self.id_count * size_of::<u32>()
    }

    /// Writes the runs, then the patterns, then the ids.
    pub(crate) fn write_table(&mut self, table: &mut [u8]) {
        let mut append = |at: &mut usize, bytes: &[u8]| {
            let start = *at;
            *at += bytes.len();
            table[start..*at].copy_from_slice(bytes);
            start as u64
        };
        let mut next_pattern = self.runs.len() * size_of::<Run>();
        let mut next_ids = next_pattern + self.blocks.len() * size_of::<Pattern>();
        for blocks in &self.blocks {
            let [source, destination] = [&blocks.source, &blocks.destination].map(|side| Layout {
                block_stride: side.block_stride,
                row_size: side.row_size,
                row_stride: side.row_stride,
                ids: append(&mut next_ids, side.ids.as_bytes()),
            });
            let pattern = Pattern { piece: blocks.piece, source, destination };
            self.runs[blocks.run].pattern = append(&mut next_pattern, pattern.as_bytes());
        }
        append(&mut 0, self.runs.as_bytes());
    }
}
