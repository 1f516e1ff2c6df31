//! The copies of one launch, and the table in which the kernel reads them (`kernel/tiles.h`).

use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use crate::matrices::{MatrixList, MatrixSide};
use crate::sums::BlockSums;

pub(crate) const TILE_BYTES: u64 = 4096;

/// One contiguous copy.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Span {
    /// The address of the first byte to read.
    pub source: u64,
    /// The address of the first byte to write.
    pub destination: u64,
    /// The length in bytes.
    pub length: u64,
}

impl Span {
    /// True if starting the copy takes longer than making it.
    pub fn is_short(&self) -> bool {
        self.length <= 1 << 20
    }
}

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
#[derive(Clone)]
pub struct BlockSide {
    /// The address of block 0.
    pub base: u64,
    /// The distance in bytes from one block to the next.
    pub block_stride: u64,
    /// The number of contiguous bytes in each row of a block.
    pub row_size: u64,
    /// The distance in bytes from one row to the next.
    pub row_stride: u64,
    /// The ids of the blocks to copy.
    pub ids: BlockIds,
}

impl BlockSide {
    fn address_of(&self, block: u64, byte: u64) -> u64 {
        let start = self.base + u64::from(self.ids.on_host()[block as usize]) * self.block_stride;
        start + byte / self.row_size * self.row_stride + byte % self.row_size
    }
}

/// A list of block ids.
#[derive(Clone)]
pub enum BlockIds {
    /// Ids that the CPU can read.
    Host {
        /// The ids.
        ids: Arc<dyn AsRef<[u32]> + Send + Sync>,
        /// An address at which the GPU can read them for as long as the copy runs. That saves the CPU a pass over them.
        pinned: Option<u64>,
    },
    /// 32-bit ids in GPU memory, which stay there for as long as the copy runs.
    Gpu {
        /// The address of the first id.
        address: u64,
        /// The number of ids.
        length: usize,
    },
}

impl BlockIds {
    fn len(&self) -> usize {
        if let Self::Gpu { length, .. } = self { *length } else { self.on_host().len() }
    }

    /// The ids that the CPU can read, which are none if the list is on a GPU.
    fn on_host(&self) -> &[u32] {
        if let Self::Host { ids, .. } = self { (**ids).as_ref() } else { &[] }
    }

    fn device_address(&self) -> Option<u64> {
        match *self {
            Self::Host { pinned, .. } => pinned,
            Self::Gpu { address, .. } => Some(address),
        }
    }

    fn is_same_list(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Host { ids, .. }, Self::Host { ids: others, .. }) => Arc::ptr_eq(ids, others),
            (Self::Gpu { address, .. }, Self::Gpu { address: others, .. }) => address == others,
            _ => false,
        }
    }
}

struct Blocks {
    run: usize,
    piece: u64,
    /// The source and the destination.
    sides: [BlockSide; 2],
    /// For each side, the index of its first id in the table. Consecutive entries that share an id list share it in the
    /// table too.
    ids_at: [usize; 2],
}

/// Which way a copy between a GPU and host memory goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BusDirection {
    /// From the GPU to host memory.
    ToHost,
    /// From host memory to the GPU.
    ToGpu,
}

/// How far a walk over a list's spans has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    run: usize,
    /// The index of the first `Blocks` that belongs to this run or a later one.
    blocks: usize,
    /// The bytes of this run that have been walked.
    bytes: u64,
}

/// Any number of copies, to be made by one launch.
#[derive(Default)]
pub struct CopyList {
    runs: Vec<Run>,
    blocks: Vec<Blocks>,
    id_count: usize,
    tiles: u64,
    /// The contiguous copies that the runs come to, and their bytes.
    spans: u64,
    bytes: u64,
    bus_direction: Option<BusDirection>,
    /// Matrices take a kernel and a table of their own.
    pub(crate) matrices: MatrixList,
    has_ids_on_gpu: bool,
    pub(crate) sums: Option<BlockSums>,
}

impl CopyList {
    /// An empty list. With a direction, all of its copies cross the bus that way, and so leave most of the GPU alone.
    pub fn new(bus_direction: Option<BusDirection>) -> Self {
        Self { bus_direction, ..Self::default() }
    }

    /// An empty list whose launch makes a checksum of each block and span. Unless it `also_copies`, it only reads the
    /// sources. It takes no matrices.
    pub fn with_checksums(bus_direction: Option<BusDirection>, also_copies: bool) -> Self {
        Self { sums: Some(BlockSums::new(also_copies)), ..Self::new(bus_direction) }
    }

    /// The Fletcher-64 checksums, in the order in which the blocks and spans were added, once the launch has made them.
    pub fn checksums(&self) -> Option<&[u64]> {
        self.sums.as_ref()?.checksums()
    }

    /// Which way all of the copies cross the bus, if they do.
    pub fn bus_direction(&self) -> Option<BusDirection> {
        self.bus_direction
    }

    /// Declares that all of the copies cross the bus this way.
    pub fn set_bus_direction(&mut self, direction: BusDirection) {
        self.bus_direction = Some(direction);
    }

    /// Adds one contiguous copy.
    pub fn push_span(&mut self, source: u64, destination: u64, length: u64) {
        if let Some(sums) = &mut self.sums {
            sums.add_blocks(1, length > 0);
        }
        if length > 0 {
            self.runs.push(Run { first_tile: self.tiles, source, destination, length, pattern: 0 });
            self.tiles += length.div_ceil(TILE_BYTES);
            self.spans += 1;
            self.bytes += length;
        }
    }

    /// Adds a copy of equal blocks. Both sides must list the same number of ids, and `piece` must divide both row
    /// sizes, which must divide `block_size`.
    pub fn push_blocks(&mut self, source: BlockSide, destination: BlockSide, block_size: u64, piece: u64) {
        let count = source.ids.len();
        if let Some(sums) = &mut self.sums {
            sums.add_blocks(count as u64, count > 0 && block_size > 0);
        }
        if count == 0 || block_size == 0 {
            return;
        }
        debug_assert!(count == destination.ids.len() && block_size.is_multiple_of(piece));
        self.has_ids_on_gpu |=
            [&source, &destination].iter().any(|side| matches!(side.ids, BlockIds::Gpu { .. }));
        self.runs.push(Run {
            first_tile: self.tiles,
            source: source.base,
            destination: destination.base,
            length: block_size,
            pattern: 0,
        });
        let earlier = self.blocks.last();
        let ids_at = [(0, &source), (1, &destination)].map(|(index, side)| match earlier {
            Some(earlier) if earlier.sides[index].ids.is_same_list(&side.ids) => earlier.ids_at[index],
            _ => {
                self.id_count += count;
                self.id_count - count
            }
        });
        self.blocks.push(Blocks { run: self.runs.len() - 1, piece, sides: [source, destination], ids_at });
        let pieces = count as u64 * (block_size / piece);
        self.tiles += pieces * piece.div_ceil(TILE_BYTES);
        self.spans += pieces;
        self.bytes += pieces * piece;
    }

    /// Adds a copy of a matrix that casts its elements, or whose rows are not contiguous. Unless both types are
    /// floating-point ones, they must be the same.
    pub fn push_matrix(&mut self, source: MatrixSide, destination: MatrixSide, rows: u64, columns: u64) {
        self.matrices.push(source, destination, rows, columns);
    }

    /// The bytes of all copies, with each tile of a matrix counted as a full one.
    pub fn approximate_bytes(&self) -> u64 {
        self.bytes + self.matrices.tile_count() * TILE_BYTES
    }

    pub(crate) fn run_count(&self) -> u64 {
        self.runs.len() as u64
    }

    pub(crate) fn span_count(&self) -> u64 {
        self.spans
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the CPU can turn the list into spans, and those are all that it asks for.
    pub(crate) fn is_plain_spans(&self) -> bool {
        self.matrices.count() == 0 && !self.has_ids_on_gpu && self.sums.is_none()
    }

    pub(crate) fn is_at_end(&self, position: Position) -> bool {
        position.run == self.runs.len()
    }

    /// Returns the span at `position`, and advances `position` past it.
    pub(crate) fn next_span(&self, position: &mut Position) -> Option<Span> {
        let &Run { source, destination, length, .. } = self.runs.get(position.run)?;
        let Some(Blocks { piece, sides, .. }) =
            self.blocks.get(position.blocks).filter(|blocks| blocks.run == position.run)
        else {
            position.run += 1;
            return Some(Span { source, destination, length });
        };
        let (block, byte) = (position.bytes / length, position.bytes % length);
        let [source, destination] = sides.each_ref().map(|side| side.address_of(block, byte));
        position.bytes += piece;
        if position.bytes == length * sides[0].ids.len() as u64 {
            *position = Position { run: position.run + 1, blocks: position.blocks + 1, bytes: 0 };
        }
        Some(Span { source, destination, length: *piece })
    }

    pub(crate) fn tile_count(&self) -> u64 {
        self.tiles
    }

    /// The list's only copy, if it is a single contiguous one and so needs no kernel.
    pub fn as_one_span(&self) -> Option<Span> {
        match (&self.runs[..], &self.blocks[..], self.is_plain_spans()) {
            (&[Run { source, destination, length, .. }], [], true) => {
                Some(Span { source, destination, length })
            }
            _ => None,
        }
    }

    fn start_of_ids(&self) -> usize {
        self.runs.len() * size_of::<Run>() + self.blocks.len() * size_of::<Pattern>()
    }

    /// Where the table has the input of `sums`, and where its output.
    pub(crate) fn offsets_of_sums(&self) -> [usize; 2] {
        let input =
            (self.start_of_ids() + self.id_count * size_of::<u32>()).next_multiple_of(size_of::<u64>());
        [input, input + self.sums.as_ref().map_or(0, |sums| sums.input().len())]
    }

    pub(crate) fn table_size(&self) -> usize {
        self.offsets_of_sums()[1] + self.sums.as_ref().map_or(0, BlockSums::output_size)
    }

    /// Writes the runs, then the patterns, then the ids that the GPU cannot read where they are, then the input of `sums`,
    /// to `table`, which is at `address`. Returns the copies that assemble the whole table on the GPU, with destinations
    /// relative to its start.
    pub(crate) fn write_table(&self, table: &mut [u8], address: u64) -> Vec<Span> {
        let mut write = |at: usize, bytes: &[u8]| table[at..at + bytes.len()].copy_from_slice(bytes);
        write(0, self.runs.as_bytes());
        let patterns = self.runs.len() * size_of::<Run>();
        let ids = self.start_of_ids();
        let mut ids_placed = 0;
        let mut uploads = vec![Span { source: address, destination: 0, length: ids as u64 }];
        for (index, blocks) in self.blocks.iter().enumerate() {
            let [source, destination] = [0, 1].map(|side| {
                let (first, side) = (blocks.ids_at[side], &blocks.sides[side]);
                let at = ids + first * size_of::<u32>();
                if first == ids_placed {
                    let source = side.ids.device_address().unwrap_or_else(|| {
                        write(at, side.ids.on_host().as_bytes());
                        address + at as u64
                    });
                    let length = (side.ids.len() * size_of::<u32>()) as u64;
                    match uploads.last_mut().filter(|last| {
                        side.ids.device_address().is_none() && last.source == address + last.destination
                    }) {
                        Some(last) => last.length += length,
                        None => uploads.push(Span { source, destination: at as u64, length }),
                    }
                    ids_placed += side.ids.len();
                }
                Layout {
                    block_stride: side.block_stride,
                    row_size: side.row_size,
                    row_stride: side.row_stride,
                    ids: at as u64,
                }
            });
            let pattern = patterns + index * size_of::<Pattern>();
            write(pattern, Pattern { piece: blocks.piece, source, destination }.as_bytes());
            write(blocks.run * size_of::<Run>() + offset_of!(Run, pattern), (pattern as u64).as_bytes());
        }
        if let Some(sums) = &self.sums {
            let [at, _] = self.offsets_of_sums();
            write(at, sums.input());
            uploads.push(Span {
                source: address + at as u64,
                destination: at as u64,
                length: sums.input().len() as u64,
            });
        }
        uploads
    }
}
