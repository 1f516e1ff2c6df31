//! Lists of block ids, on the host or on a GPU.

use std::fmt;
use std::sync::Arc;

use super::inspect;
use crate::device::cuda::IdArray;
use crate::device::{Device, Gpu};
use crate::error::Result;
use crate::memory::gpu_ids;
use crate::memory::ids::narrow;
use crate::protocol::ids::Ids;
use crate::protocol::shape::Side;
use crate::rma::id_out_of_range;
use crate::sys::blocking::MayBlock;
use crate::{CudaStream, Error, Memory};

/// A list of block ids that no longer changes, for [`Batch::blocks_with_ids`](crate::Batch::blocks_with_ids). Any
/// number of batches can share it. A [snapshot](GpuIds::snapshot) is such a list in GPU memory.
#[derive(Clone)]
pub struct BlockIds(
    /// The error is the index of an id that does not fit 32 bits.
    Result<Arc<Ids>, usize>,
);

impl BlockIds {
    /// Copies ids from the host. One that is not between 0 and 2³² - 1 fails the requests that use the list.
    pub fn new<I: Copy + TryInto<u32>>(ids: &[I]) -> Self {
        Self(narrow(ids, &MayBlock::OUTSIDE_LOCK).map(Arc::new))
    }

    /// The ids, or the error for one that is out of range. `side` and `part` are only for that error's message.
    pub(super) fn for_side(&self, side: Side, part: usize) -> Result<Arc<Ids>> {
        self.0.clone().map_err(|index| id_out_of_range(side, part as u64, index))
    }
}

impl fmt::Debug for BlockIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockIds").field("length", &self.0.as_ref().map(|ids| ids.len())).finish()
    }
}

/// An array of block ids in GPU memory, which the application owns.
#[derive(Clone, Copy, Debug)]
pub struct GpuIds(IdArray);

impl GpuIds {
    /// Wraps an array of 32-bit ids.
    ///
    /// # Safety
    ///
    /// The array must stay allocated until the stream of each [`snapshot`](Self::snapshot) has passed that point, and
    /// until each [`PreparedBatch`](crate::PreparedBatch) that names it has been [closed](crate::PreparedBatch::close).
    pub unsafe fn from_i32(pointer: *const i32, length: usize) -> Self {
        Self(IdArray { address: pointer as u64, width: 4, length: length as u64 })
    }

    /// Wraps an array of 64-bit ids.
    ///
    /// # Safety
    ///
    /// As for [`from_i32`](Self::from_i32).
    pub unsafe fn from_i64(pointer: *const i64, length: usize) -> Self {
        Self(IdArray { address: pointer as u64, width: 8, length: length as u64 })
    }

    /// Takes the ids as they are once the work that is queued on the stream has finished. A kernel on that stream copies
    /// them within the GPU, so the call does not wait, and work that is queued later may change the array.
    pub fn snapshot(self, stream: CudaStream) -> Result<BlockIds> {
        if self.0.length == 0 {
            return Ok(BlockIds::new::<u32>(&[]));
        }
        let ((array, gpu), stream) = (self.locate()?, stream.inspect()?);
        if gpu.id() != stream.context.id() {
            return Err(Error::ids_in_other_context());
        }
        // SAFETY: `locate` has checked the array, and whoever wrapped it keeps it until the stream has passed the kernel.
        let ids = unsafe { gpu_ids::snapshot(array, &stream, &MayBlock::OUTSIDE_LOCK)? };
        Ok(BlockIds(Ok(Arc::new(ids))))
    }

    /// Checks that a kernel can read the whole array, which must not be empty, and finds its context.
    pub(super) fn locate(self) -> Result<(IdArray, Gpu)> {
        let array @ IdArray { address, width, length } = self.0;
        if !(1..=IdArray::MAX_LENGTH).contains(&length) {
            let limit = IdArray::MAX_LENGTH;
            return Err(Error::invalid(format!(
                "an array of ids on a GPU must have 1 to {limit} ids, not {length}"
            )));
        }
        if !address.is_multiple_of(width) {
            return Err(Error::invalid(format!("the array of ids is not aligned to their {width} bytes")));
        }
        let local = inspect(Memory::new(address as *const u8, (length * width) as usize))?;
        Ok((array, local.gpu().ok_or_else(|| Error::invalid("the array of ids is not in GPU memory"))?))
    }
}
