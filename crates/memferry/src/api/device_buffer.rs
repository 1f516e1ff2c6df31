//! GPU memory for programs that have no CUDA library of their own.

use std::mem::ManuallyDrop;

use super::inspect;
use crate::device::cuda::{Allocator, Context, DeviceAllocation};
use crate::error::Result;
use crate::sys::blocking::MayBlock;
use crate::sys::fork::Generation;
use crate::{Buffer, Error, Memory, allocations};

/// Zeroed GPU memory, as from `cudaMalloc`, in the GPU's primary context. Peers can always map it.
///
/// After a reset of that context, and in a child of `fork`, every use fails with
/// [`BadPointer`](crate::ErrorKind::BadPointer).
#[derive(Debug)]
pub struct DeviceBuffer {
    allocation: ManuallyDrop<DeviceAllocation>,
    generation: Generation,
    length: usize,
}

impl DeviceBuffer {
    /// Allocates `length` bytes on the GPU with this ordinal. This initialises CUDA, and fails with
    /// [`ErrorKind::Cuda`](crate::ErrorKind::Cuda) where there is no driver or no such GPU.
    pub fn new(gpu: u32, length: usize) -> Result<Self> {
        let hooks_report_it = allocations::are_hooked();
        let context = Context::primary(i32::try_from(gpu).unwrap_or(i32::MAX));
        let allocation =
            context.and_then(|context| DeviceAllocation::zeroed(context, Allocator::Plain, length));
        let buffer = Self {
            allocation: ManuallyDrop::new(allocation.map_err(Error::cuda)?),
            generation: Generation::current(),
            length,
        };
        if !hooks_report_it {
            // SAFETY: `drop` reports the free.
            unsafe { allocations::report(buffer.memory(), None) };
        }
        Ok(buffer)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Copies bytes to the host, and waits for the copy.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the memory is ours.
        unsafe { inspect(self.memory())?.read(offset, out, &MayBlock::OUTSIDE_LOCK) }
    }

    /// Copies bytes from the host, and waits for the copy.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the memory is ours, and nobody else is using it.
        unsafe { inspect(self.memory())?.write(offset, bytes, &MayBlock::OUTSIDE_LOCK) }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        if !allocations::are_hooked() && self.allocation.context().is_alive() {
            allocations::report_free(self.memory());
        }
        // SAFETY: the allocation is not used after `drop`.
        unsafe { ManuallyDrop::drop(&mut self.allocation) };
    }
}

// SAFETY: the allocation stays in place until the buffer is dropped. If its context has gone, the buffer describes it
// as null, which every operation refuses.
unsafe impl Buffer for DeviceBuffer {
    fn memory(&self) -> Memory {
        // After a context reset, the address may belong to another allocation.
        let is_valid = self.generation.is_current() && self.allocation.context().is_alive();
        let address = if is_valid { self.allocation.address() } else { 0 };
        Memory::new(address as *const u8, self.length)
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory())
    }
}
