//! Page-locking host memory on request.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::inspect;
use crate::device::{Device, Gpu, PinnedRange, when_no_stream_waits};
use crate::error::{Error, Result};
use crate::sys::blocking::MayBlock;
use crate::sys::fork::{Generation, PerProcess};
use crate::{Buffer, Memory, logging};

/// The bytes that all `Pinned` buffers of the process have page-locked.
static PINNED_BYTES: PerProcess<AtomicU64> = PerProcess::new();

/// A host buffer that [`Worker::pin`](crate::Worker::pin) has page-locked, so that GPUs copy to and from it directly.
///
/// Dropping it unlocks the pages, which waits for the kernels that are running, and then drops the buffer.
pub struct Pinned<B: Buffer> {
    buffer: ManuallyDrop<B>,
    /// `None` if the memory needed no page-locking, or could not get it.
    pinning: Option<Pinning>,
    is_pinned: bool,
}

struct Pinning {
    _range: PinnedRange,
    _quota: Quota,
    generation: Generation,
}

/// A part of `PINNED_BYTES`, which is given back on drop.
struct Quota(u64);

impl Quota {
    fn take(bytes: u64, limit: u64) -> Result<Self> {
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= limit);
        match PINNED_BYTES.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(bytes)),
            Err(_) => {
                Err(Error::invalid(format!("it would exceed the pin_limit of {limit} bytes; raise that")))
            }
        }
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

impl<B: Buffer> Pinned<B> {
    pub(super) fn new(buffer: B, limit: u64) -> Self {
        // SAFETY: we keep the buffer in place, and drop it only after the pinning has been undone.
        let pinning = unsafe { pin(buffer.memory(), limit) }.inspect_err(|cause| {
            logging::warn_if_new(format!(
                "slow path: a buffer was not pinned, so GPUs reach it by staging: {cause}"
            ));
            logging::flush(&MayBlock::OUTSIDE_LOCK);
        });
        Self {
            buffer: ManuallyDrop::new(buffer),
            is_pinned: pinning.is_ok(),
            pinning: pinning.ok().flatten(),
        }
    }

    /// False if pinning failed, which a warning has explained. The buffer then works as it did before.
    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }
}

/// Returns `None` for memory that a GPU reaches already.
///
/// # Safety
///
/// The memory must stay mapped until the result has been dropped and no stream waits for a request.
unsafe fn pin(memory: Memory, limit: u64) -> Result<Option<Pinning>> {
    let local = inspect(memory)?.into_shared();
    if memory.is_empty() || local.is_on_gpu() || local.pinned_by().is_some() || local.segment().is_some() {
        return Ok(None);
    }
    let quota = Quota::take(local.length, limit)?;
    let gpu = Gpu::any().map_or_else(|| Gpu::first(&MayBlock::OUTSIDE_LOCK), Ok)?;
    // SAFETY: the caller vouches for the memory.
    let range = unsafe { gpu.pin(local.range(), &MayBlock::OUTSIDE_LOCK) }?;
    Ok(Some(Pinning { _range: range, _quota: quota, generation: Generation::current() }))
}

impl<B: Buffer> Drop for Pinned<B> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
        match self.pinning.take() {
            Some(pinning) if pinning.generation.is_current() => {
                when_no_stream_waits(|| drop((pinning, buffer)))
            }
            // A child of `fork` must not call the driver.
            inherited => std::mem::forget(inherited),
        }
    }
}

impl<B: Buffer + Deref> Deref for Pinned<B> {
    type Target = B::Target;

    fn deref(&self) -> &B::Target {
        &self.buffer
    }
}

/// Gives access to the elements only, because growing the buffer would move it off its pinned pages.
impl<T, B: Buffer + DerefMut<Target = [T]>> DerefMut for Pinned<B> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.buffer
    }
}

// SAFETY: the inner buffer upholds the contract.
unsafe impl<B: Buffer> Buffer for Pinned<B> {
    fn memory(&self) -> Memory {
        self.buffer.memory()
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        self.buffer.memory_mut()
    }
}

impl<B: Buffer> fmt::Debug for Pinned<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned")
            .field("length", &self.memory().len())
            .field("is_pinned", &self.is_pinned)
            .finish()
    }
}
