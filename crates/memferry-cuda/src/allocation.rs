//! GPU memory that we own.

use crate::driver::{AccessRights, ChunkProperties, Location};
use crate::{Context, Result};

/// As PyTorch's expandable segments use.
const VMM_CHUNK: usize = 20 << 20;

/// Another process maps a plain allocation with pages of this size only if it is a whole number of them.
pub const LARGE_PAGE: usize = 64 << 10;
/// The driver packs smaller plain allocations together, and gives larger ones whole blocks of this size.
const BLOCK: usize = 2 << 20;

const ATTACH_GLOBAL: u32 = 1;
const ALLOCATION_PINNED: i32 = 1;
const HANDLE_POSIX_DESCRIPTOR: i32 = 1;
const LOCATION_DEVICE: i32 = 1;
const ACCESS_READ_WRITE: i32 = 3;

/// The driver's ways to allocate GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// `cuMemAlloc`, which is `cudaMalloc`.
    Plain,
    /// `cuMemAllocAsync` from the default pool.
    Pool,
    /// `cuMemCreate` and `cuMemMap`, in chunks of 20 MiB.
    Vmm,
    /// `cuMemAllocManaged`.
    Managed,
}

/// GPU memory, freed on drop.
#[derive(Debug)]
pub struct Allocation {
    context: &'static Context,
    allocator: Allocator,
    address: u64,
    size: usize,
    mapped_chunks: usize,
}

impl Allocation {
    /// Allocates at least one byte, and leaves it as the driver gave it. A plain allocation of over 2 MiB
    /// is rounded up to whole [`LARGE_PAGE`]s, which it would occupy anyway.
    pub fn new(context: &'static Context, allocator: Allocator, size: usize) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let (mut address, mut size) = (0, size.max(1));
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
                    driver.cuMemAddressReserve(&mut address, size, 0, 0, 0)?;
                }
            }
        }
        let mut allocation = Self { context, allocator, address, size, mapped_chunks: 0 };
        if allocator == Allocator::Vmm {
            allocation.map_chunks()?;
        }
        Ok(allocation)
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

    fn map_chunks(&mut self) -> Result<()> {
        let driver = self.context.driver;
        let location = Location { kind: LOCATION_DEVICE, id: self.context.gpu().ordinal };
        let properties = ChunkProperties {
            kind: ALLOCATION_PINNED,
            handle_types: HANDLE_POSIX_DESCRIPTOR,
            location,
            unused: [0; 2],
        };
        for offset in (0..self.size).step_by(VMM_CHUNK) {
            let mut chunk = 0;
            // SAFETY: the range is in our reservation. The mapping keeps the chunk alive once released.
            unsafe {
                driver.cuMemCreate(&mut chunk, VMM_CHUNK, &properties, 0)?;
                let mapped = driver.cuMemMap(self.address + offset as u64, VMM_CHUNK, 0, chunk, 0);
                let _ = driver.cuMemRelease(chunk);
                mapped?;
            }
            self.mapped_chunks += 1;
        }
        // SAFETY: the whole range is mapped.
        unsafe {
            driver.cuMemSetAccess(
                self.address,
                self.size,
                &AccessRights { location, flags: ACCESS_READ_WRITE },
                1,
            )
        }
    }

    /// Its first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The context that it was allocated in.
    pub fn context(&self) -> &'static Context {
        self.context
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (driver, Ok(_entered)) = (self.context.driver, self.context.enter()) else { return };
        // SAFETY: the memory is ours, and its context still exists.
        unsafe {
            if self.allocator == Allocator::Vmm {
                for chunk in 0..self.mapped_chunks {
                    let _ = driver.cuMemUnmap(self.address + (chunk * VMM_CHUNK) as u64, VMM_CHUNK);
                }
                let _ = driver.cuMemAddressFree(self.address, self.size);
            } else {
                let _ = driver.cuMemFree_v2(self.address);
            }
        }
    }
}
