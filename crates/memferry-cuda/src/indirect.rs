//! Indirect copies, which read their ids and count from GPU memory each time that they run (`kernel/indirect.h`).
//!
//! The kernels have constant arguments, so a graph can capture and replay them. The host then no longer knows when a
//! copy runs, and stops it through a word in GPU memory instead.

use std::mem::{ManuallyDrop, offset_of};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::kernels::Grid;
use crate::list::TILE_BYTES;
use crate::stream::is_capturing;
use crate::{Allocation, Allocator, Context, Error, IdArray, Result, bus};

/// How often `stop` looks whether the launch that was running has finished.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Up to this many ids, it is quicker for every thread block to check them all than for another kernel to do so once.
const MAX_IDS_CHECKED_BY_EACH_BLOCK: u64 = 8192;

/// One side of an [`IndirectBlocks`]. Byte `b` of a block is at `id * block_stride + b / row_size * row_stride +
/// b % row_size` in each part.
#[derive(Clone, Copy)]
pub struct IndirectSide {
    /// The ids.
    pub ids: IdArray,
    /// The ids below this are within every part.
    pub id_limit: u64,
    /// The distance in bytes from one block to the next.
    pub block_stride: u64,
    /// The number of contiguous bytes in each row of a block.
    pub row_size: u64,
    /// The distance in bytes from one row to the next.
    pub row_stride: u64,
}

/// What an [`IndirectCopy`] copies: the same blocks of several parts.
pub struct IndirectBlocks {
    /// The source and the destination. Their arrays of ids must have the same length.
    pub sides: [IndirectSide; 2],
    /// For each part, the addresses of block 0 in the source and in the destination.
    pub parts: Vec<[u64; 2]>,
    /// One integer that says how many of the ids to take. Without it, all are taken.
    pub count: Option<IdArray>,
    /// The size of a block in bytes, which both row sizes must divide.
    pub block_size: u64,
    /// A number of bytes that divides both row sizes.
    pub piece: u64,
    /// One side is host memory.
    pub crosses_bus: bool,
}

/// Why a launch copied nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The id at this index is out of bounds.
    BadId {
        /// The id is the source's, and not the destination's.
        is_source: bool,
        /// Its index in the array.
        index: u32,
    },
    /// The count is negative, or larger than the arrays of ids.
    BadCount,
    /// The copy had been stopped. A launch that was running at that moment may have copied some of its bytes.
    Stopped,
}

/// The kernels' `IndirectCopy`.
#[repr(C)]
struct Arguments {
    state: u64,
    count: u64,
    count_width: u64,
    capacity: u64,
    part_count: u64,
    block_size: u64,
    piece: u64,
    is_prechecked: u64,
    crosses_bus: u64,
    /// Each is an `IndirectSide` of the kernels.
    sides: [[u64; 6]; 2],
}

/// The kernels' `IndirectState`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct State {
    is_stopped: u32,
    running_blocks: u32,
    votes: u32,
    failures: u32,
    fault: u64,
    last_fault: u64,
}

/// A copy that can be launched on any stream of its context, or be captured in a graph.
pub struct IndirectCopy {
    /// A `State`, followed by the parts' addresses.
    state: ManuallyDrop<Allocation>,
    arguments: Arguments,
    grid: Grid,
    was_captured: AtomicBool,
}

impl IndirectCopy {
    /// Allocates the copy's state, and loads the kernels if that has not been done. A launch takes at most `percent` of
    /// the GPU's multiprocessors.
    pub fn new(context: &'static Context, blocks: &IndirectBlocks, percent: u8) -> Result<Self> {
        context.load_kernel()?;
        let bytes = [State::new_zeroed().as_bytes(), blocks.parts.as_bytes()].concat();
        let state = Allocation::new(context, Allocator::Plain, bytes.len())?;
        // SAFETY: both ranges have that length, and are ours.
        unsafe { context.copy(bytes.as_ptr() as u64, state.address(), bytes.len() as u64)? };

        let &IndirectBlocks { block_size, piece, count, .. } = blocks;
        let (capacity, part_count) = (blocks.sides[0].ids.length, blocks.parts.len() as u64);
        let pieces = (part_count * capacity).saturating_mul(block_size / piece);
        let tiles = pieces.saturating_mul(piece.div_ceil(TILE_BYTES));
        let mut max_blocks = context.gpu().share_of_multiprocessors(percent);
        if blocks.crosses_bus {
            max_blocks = max_blocks.min(bus::blocks_for(1, piece));
        }
        let side = |IndirectSide { ids, id_limit, block_stride, row_size, row_stride }| {
            [ids.address, ids.width, id_limit, block_stride, row_size, row_stride]
        };
        Ok(Self {
            arguments: Arguments {
                state: state.address(),
                count: count.map_or(0, |count| count.address),
                count_width: count.map_or(0, |count| count.width),
                capacity,
                part_count,
                block_size,
                piece,
                is_prechecked: (capacity > MAX_IDS_CHECKED_BY_EACH_BLOCK).into(),
                crosses_bus: blocks.crosses_bus.into(),
                sides: blocks.sides.map(side),
            },
            state: ManuallyDrop::new(state),
            grid: Grid::for_tiles(tiles, max_blocks),
            was_captured: AtomicBool::new(false),
        })
    }

    /// Queues the copy on a stream, which may be capturing a graph. A default stream is that of the copy's context.
    ///
    /// # Safety
    ///
    /// The handle must be a `CUstream`. The parts, the ids and the count must stay valid until [`stop`](Self::stop) has
    /// returned.
    pub unsafe fn launch(&self, stream: usize) -> Result<()> {
        let context = self.state.context();
        let (driver, kernels, _entered) = (context.driver, context.kernels()?, context.enter()?);
        let parameters = [(&raw const self.arguments).cast()];
        // SAFETY: the caller vouches for the stream and for the memory, and the parameter is that of both kernels.
        unsafe {
            let mut streams_context = 0;
            driver.cuStreamGetCtx(stream, &mut streams_context)?;
            if Context::from_handle(driver, streams_context)?.id() != context.id() {
                return Err(Error::OtherContext);
            }
            self.was_captured.fetch_or(is_capturing(driver, stream)?, Relaxed);
            if self.arguments.is_prechecked != 0 {
                let grid = Grid::for_ids(self.arguments.capacity);
                grid.launch(driver, kernels.check_indirect, stream, &parameters)?;
            }
            self.grid.launch(driver, kernels.copy_indirect, stream, &parameters)
        }
    }

    /// How many launches have failed so far, wrapping around, and why the latest of those did. It waits for no stream.
    pub fn failures(&self) -> Result<(u32, Option<Fault>)> {
        let State { failures, last_fault, .. } = self.read_state()?;
        let index = !(last_fault as u32);
        let fault = match last_fault >> 32 {
            0 => None,
            kind @ (1 | 2) => Some(Fault::BadId { is_source: kind == 2, index }),
            3 => Some(Fault::BadCount),
            _ => Some(Fault::Stopped),
        };
        Ok((failures, fault))
    }

    /// Makes every later launch fail without touching any memory but the copy's own, and waits for one that is running.
    /// It does not wait for launches that are only queued.
    pub fn stop(&self) -> Result<()> {
        let (yes, flag) = (1u32, self.state.address() + offset_of!(State, is_stopped) as u64);
        loop {
            let State { is_stopped, running_blocks, .. } = self.read_state()?;
            if is_stopped == 0 {
                // CUDA does not promise that this write survives a kernel's wider atomic, so the loop reads it back.
                // SAFETY: both ranges have that length.
                unsafe {
                    self.state.context().copy(
                        yes.as_bytes().as_ptr() as u64,
                        flag,
                        size_of::<u32>() as u64,
                    )?
                };
            } else if running_blocks > 0 {
                std::thread::sleep(POLL_INTERVAL);
            } else {
                return Ok(());
            }
        }
    }

    fn read_state(&self) -> Result<State> {
        let mut state = State::new_zeroed();
        let to = state.as_mut_bytes().as_mut_ptr() as u64;
        // SAFETY: both ranges have that length, and any bytes are a valid `State`.
        unsafe { self.state.context().copy(self.state.address(), to, size_of::<State>() as u64)? };
        Ok(state)
    }
}

impl Drop for IndirectCopy {
    /// A graph that has captured the copy can be replayed at any later time, and must still find that it was stopped.
    /// So the state of such a copy lasts as long as its context.
    fn drop(&mut self) {
        if !*self.was_captured.get_mut() {
            // SAFETY: the field is not used after `drop`. The free waits for the launches that are queued.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}
