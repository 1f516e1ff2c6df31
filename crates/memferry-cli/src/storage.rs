//! Buffers of each memory kind, and test data that another process can reproduce from a seed.

use anyhow::{Context as _, Result, ensure};
use memferry::{Buffer, Memory, SharedBuffer};
use memferry_cuda::{Allocation, Allocator, Context, PinnedBuffer};

use crate::memory_kind::Kind;

enum Owner {
    Host { _buffer: Box<dyn Send + Sync> },
    Gpu(Allocation),
}

pub(crate) struct Storage {
    owner: Owner,
    address: u64,
    length: usize,
}

impl Storage {
    /// GPU and pinned memory is in the context that the process already has, as a rank of `check` has on its own GPU,
    /// or else in the first GPU's.
    pub(crate) fn new(kind: Kind, length: usize) -> Result<Self> {
        let on_host = |mut buffer: Box<dyn Buffer + Sync>| {
            let address = buffer.memory_mut().map_or(0, |memory| memory.as_ptr() as u64);
            Ok(Self { owner: Owner::Host { _buffer: buffer }, address, length })
        };
        let on_gpu = |allocator| {
            let allocation =
                Context::any_or_first_gpu().and_then(|context| Allocation::new(context, allocator, length));
            let allocation =
                allocation.with_context(|| format!("cannot allocate {length} bytes on the GPU"))?;
            Ok(Self { address: allocation.address(), owner: Owner::Gpu(allocation), length })
        };
        if matches!(kind, Kind::Host | Kind::Shared | Kind::Pinned) && length > 16 << 20 {
            ensure_host_has(length as u64)?;
        }
        match kind {
            Kind::Host => on_host(Box::new(vec![0u8; length])),
            Kind::Shared => on_host(Box::new(SharedBuffer::new(length)?)),
            Kind::Pinned => {
                let buffer = Context::any_or_first_gpu()
                    .and_then(|context| PinnedBuffer::zeroed(context, length.max(1)))
                    .with_context(|| format!("cannot allocate {length} bytes of pinned memory"))?;
                Ok(Self {
                    address: buffer.address(),
                    owner: Owner::Host { _buffer: Box::new(buffer) },
                    length,
                })
            }
            Kind::Cuda => on_gpu(Allocator::Plain),
            Kind::CudaVmm => on_gpu(Allocator::Vmm),
            Kind::CudaPool => on_gpu(Allocator::Pool),
            Kind::CudaManaged => on_gpu(Allocator::Managed),
        }
    }

    pub(crate) fn part(&self, offset: u64, length: usize) -> Memory {
        assert!(offset as usize + length <= self.length);
        let describe = if let Owner::Host { .. } = self.owner { Memory::host } else { Memory::new };
        describe((self.address + offset) as *const u8, length)
    }

    pub(crate) fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: `part` checks our side, and the other is a slice.
        unsafe { self.copy(self.part(offset, out.len()).as_ptr(), out.as_mut_ptr(), out.len()) }
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: `part` checks our side, to which nobody has a reference, and the other is a slice.
        unsafe { self.copy(bytes.as_ptr(), self.part(offset, bytes.len()).as_ptr().cast_mut(), bytes.len()) }
    }

    /// # Safety
    ///
    /// Both ranges must be valid for `length` bytes, and must not overlap.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, length: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match &self.owner {
                Owner::Host { .. } => from.copy_to_nonoverlapping(to, length),
                Owner::Gpu(allocation) => allocation.context().copy(from as u64, to as u64, length as u64)?,
            }
        }
        Ok(())
    }
}

// SAFETY: the owner keeps the memory in place, and lends no references to it.
unsafe impl Buffer for Storage {
    fn memory(&self) -> Memory {
        self.part(0, self.length)
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory())
    }
}

/// Fills `bytes` from offset `start` of a seeded random stream. It uses SplitMix64, which can start at any
/// offset.
pub(crate) fn generate(seed: u64, start: u64, bytes: &mut [u8]) {
    let word = |index: u64| {
        let mut bits = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits ^ bits >> 31).to_le_bytes()
    };
    let (head, rest) = bytes.split_at_mut(bytes.len().min((start.next_multiple_of(8) - start) as usize));
    head.copy_from_slice(&word(start / 8)[start as usize % 8..][..head.len()]);
    let (words, tail) = rest.as_chunks_mut();
    let first = start.div_ceil(8);
    tail.copy_from_slice(&word(first + words.len() as u64)[..tail.len()]);
    (first..).zip(words).for_each(|(index, bytes)| *bytes = word(index));
}

/// Refuses a buffer that does not fit in free memory. Linux overcommits, so the allocation would succeed and
/// the OOM killer would end the run.
fn ensure_host_has(bytes: u64) -> Result<()> {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB"));
    let available = line.and_then(|kib| kib.parse::<u64>().ok()).map_or(u64::MAX, |kib| kib << 10);
    ensure!(
        bytes <= available,
        "a buffer of {} MiB does not fit the {} MiB of free host memory",
        bytes >> 20,
        available >> 20
    );
    Ok(())
}
