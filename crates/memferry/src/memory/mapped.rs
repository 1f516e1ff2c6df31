//! Shared host memory, which is page-locked the first time that a GPU needs it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::{self, Device, Gpu, PinnedRange, when_no_stream_waits};
use crate::error::Result;
use crate::sys::blocking::{HOST_THREAD, MAPPING_THREAD, MayBlock};
use crate::sys::fork::Generation;
use crate::sys::memfd::Mapping;

/// Unmapping takes time for each page, so the host thread unmaps anything larger than this, and the mapping thread is
/// not delayed.
const SLOW_TO_UNMAP: u64 = 32 << 20;

/// A mapping that may be dropped anywhere, also under a worker's lock.
pub(crate) struct Mapped {
    /// This lock is never held across a call that can block.
    pinned: Mutex<Option<Pinned>>,
    mapping: Mapping,
    generation: Generation,
}

struct Pinned {
    range: Arc<PinnedRange>,
    /// The address of the first byte for each context that has used it, by the context's id.
    addresses: Vec<(u64, u64)>,
}

impl Mapped {
    pub(crate) fn new(mapping: Mapping) -> Self {
        Self { pinned: Mutex::new(None), mapping, generation: Generation::current() }
    }

    /// The address of the first byte, for the CPU.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub(crate) fn length(&self) -> u64 {
        self.mapping.length()
    }

    /// The address of the first byte, for a GPU's kernels. `None` until the memory is [pinned](Self::pin) for that GPU.
    pub(crate) fn device_address(&self, gpu: Gpu) -> Option<u64> {
        let pinned = self.pinned.lock();
        let pinned = pinned.as_ref().filter(|pinned| pinned.range.is_alive())?;
        pinned.addresses.iter().find(|(context, _)| *context == gpu.id()).map(|(_, address)| *address)
    }

    /// The address of the first byte for this GPU, or for the CPU if `gpu` is `None`.
    pub(crate) fn address_for(&self, gpu: Option<Gpu>) -> Option<u64> {
        gpu.map_or(Some(self.address()), |gpu| self.device_address(gpu))
    }

    /// Makes the memory reachable for a GPU. Only the GPU thread calls this, so it is never pinned twice.
    pub(crate) fn pin(&self, gpu: Gpu, may_block: &MayBlock) -> Result<()> {
        if self.device_address(gpu).is_some() {
            return Ok(());
        }
        // A registration ends with the context that made it.
        let stale = self.pinned.lock().take_if(|pinned| !pinned.range.is_alive());
        drop(stale);
        let known = self.pinned.lock().as_ref().map(|pinned| pinned.range.clone());
        let range = match known {
            Some(range) => range,
            // SAFETY: `drop` keeps the mapping until the pinning has been undone.
            None => Arc::new(unsafe { gpu.pin(self.address()..self.address() + self.length(), may_block) }?),
        };
        let address = gpu.address_of(&range, may_block);
        let mut pinned = self.pinned.lock();
        let pinned = pinned.get_or_insert(Pinned { range, addresses: Vec::new() });
        pinned.addresses.push((gpu.id(), address?));
        Ok(())
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let pinned = self.pinned.get_mut().take();
        let mapping = std::mem::replace(&mut self.mapping, Mapping::EMPTY);
        match pinned {
            // A child of `fork` may lack the mapping, and have something else at its address.
            _ if !self.generation.is_current() => std::mem::forget((pinned, mapping)),
            Some(pinned) => device::when_idle(|_| when_no_stream_waits(|| drop((pinned, mapping)))),
            None if mapping.length() > SLOW_TO_UNMAP => HOST_THREAD.run(|_| drop(mapping)),
            None => MAPPING_THREAD.run(|_| drop(mapping)),
        }
    }
}
