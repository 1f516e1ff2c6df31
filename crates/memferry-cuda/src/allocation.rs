//! GPU memory that we own.

use crate::driver::HANDLE_FABRIC;
use crate::fabric::CHUNK_GRANULARITY;
use crate::{Allocator, Chunk, Context, Reservation, Result};

/// The size of a VMM chunk, the same as in PyTorch's expandable segments.
const VMM_CHUNK: usize = 20 << 20;

/// A `cuMemAlloc` allocation gets pages of this size in another process only if its size is a multiple of it.
pub const LARGE_PAGE: usize = 64 << 10;
/// The driver packs smaller `cuMemAlloc` allocations together, and gives larger ones whole blocks of this size.
const BLOCK: usize = 2 << 20;

const ATTACH_GLOBAL: u32 = 1;

/// GPU memory, freed on drop.
#[derive(Debug)]
pub struct Allocation {
    context: &'static Context,
    address: u64,
    size: usize,
    /// The mapped chunks of a VMM allocation. Empty for other allocators.
    chunks: Vec<Chunk>,
}

impl Allocation {
    /// Allocates at least one byte, without initialising it. A plain allocation of over 2 MiB is rounded up to
    /// whole [`LARGE_PAGE`]s, which it would occupy anyway.
    pub fn new(context: &'static Context, allocator: Allocator, size: usize) -> Result<Self> {
        let driver = context.driver;
        let _entered = context.enter()?;
        let (mut address, mut size, mut chunks) = (0, size.max(1), Vec::new());
        // SAFETY: `address` is writable.
        unsafe {
            match allocator {
                Allocator::Plain => {
                    if size > BLOCK {
                        size = size.checked_next_multiple_of(LARGE_PAGE).unwrap_or(size);
                    }
                    driver.cuMemAlloc_v2(&mut address, size)?
                }
                Allocator::Managed => driver.cuMemAllocManaged(&mut address, size, ATTACH_GLOBAL)?,
                Allocator::Pool => {
                    context.run_blocking(|stream| driver.cuMemAllocAsync(&mut address, size, stream))?
                }
                Allocator::Vmm => {
                    size = size.div_ceil(VMM_CHUNK).saturating_mul(VMM_CHUNK);
                    let reservation = Reservation::new(context, size)?;
                    address = reservation.address();
                    for offset in (0..size as u64).step_by(VMM_CHUNK) {
                        chunks.push(reservation.create(offset, VMM_CHUNK)?);
                    }
                }
            }
        }
        Ok(Self { context, address, size, chunks })
    }

    /// Allocates one VMM chunk that can be exported by a fabric handle. Its size is rounded up to 2 MiB.
    pub fn on_fabric(context: &'static Context, size: usize) -> Result<Self> {
        let size = size.max(1).next_multiple_of(CHUNK_GRANULARITY);
        let chunk = Reservation::new(context, size)?.create_for(0, size, HANDLE_FABRIC)?;
        Ok(Self { context, address: chunk.address(), size, chunks: vec![chunk] })
    }

    /// Allocates, and fills with zeros.
    pub fn zeroed(context: &'static Context, allocator: Allocator, size: usize) -> Result<Self> {
        let allocation = Self::new(context, allocator, size)?;
        // SAFETY: the range is the allocation.
        context.run_blocking(|stream| unsafe {
            context.driver.cuMemsetD8Async(allocation.address, 0, allocation.size, stream)
        })?;
        Ok(allocation)
    }

    /// The allocation's first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The context in which the memory was allocated.
    pub fn context(&self) -> &'static Context {
        self.context
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let (true, address) = (self.chunks.is_empty(), self.address) {
            // SAFETY: the memory is ours.
            self.context.release(move |driver| unsafe { driver.cuMemFree_v2(address) });
        }
    }
}
