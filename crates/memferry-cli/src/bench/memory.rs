//! Buffers of each kind, filled with bytes that the other process can work out from a seed.

use anyhow::{Context as _, Result, ensure};
use memferry::{Buffer, Memory, RawBuffer, SharedBuffer};
use memferry_cuda::{Allocation, Allocator, Context};
use serde::{Deserialize, Serialize};

use super::case::Case;
use crate::memory_kind::Kind;

/// Poison before and after the buffer, which no transfer may change. It keeps the buffer's alignment.
const GUARD: u64 = 4096;
pub(super) const POISON: u8 = 0xa5;
/// Filling and checking go through the host in pieces of this size.
const WINDOW: u64 = 4 << 20;

/// What a destination must hold: these blocks of the source with this seed, and poison everywhere else.
#[derive(Serialize, Deserialize)]
pub(super) struct Expectation {
    pub(super) seed: u64,
    /// The id in the destination, and the id in the source.
    pub(super) blocks: Vec<(u32, u32)>,
}

enum Storage {
    Host { _owner: Box<dyn Buffer> },
    Gpu(Allocation),
}

pub(super) struct Area {
    storage: Storage,
    /// Of the first guard.
    address: u64,
    length: u64,
    block_size: u64,
}

impl Area {
    fn new(case: &Case, kind: Kind) -> Result<Self> {
        let length = case.slots() * case.size;
        let whole = (length + 2 * GUARD) as usize;
        let on_host = |mut owner: Box<dyn Buffer>| {
            let address = owner.memory_mut().map_or(0, |memory| memory.as_ptr() as u64);
            (Storage::Host { _owner: owner }, address)
        };
        let on_gpu = |allocator| {
            let allocation =
                Context::primary(0).and_then(|context| Allocation::new(context, allocator, whole));
            let allocation =
                allocation.with_context(|| format!("cannot allocate {whole} bytes on the GPU"))?;
            let address = allocation.address();
            anyhow::Ok((Storage::Gpu(allocation), address))
        };
        if !kind.is_gpu() {
            ensure_host_has(whole as u64)?;
        }
        let (storage, address) = match kind {
            Kind::Host => on_host(Box::new(vec![0u8; whole])),
            Kind::Shared => on_host(Box::new(SharedBuffer::new(whole)?)),
            Kind::Cuda => on_gpu(Allocator::Plain)?,
            Kind::CudaVmm => on_gpu(Allocator::Vmm)?,
            Kind::CudaPool => on_gpu(Allocator::Pool)?,
            Kind::CudaManaged => on_gpu(Allocator::Managed)?,
        };
        Ok(Self { storage, address, length, block_size: case.size })
    }

    pub(super) fn source(case: &Case, kind: Kind, seed: u64) -> Result<Self> {
        let area = Self::new(case, kind)?;
        area.fill(|start, window| generate(seed, start, window))?;
        Ok(area)
    }

    pub(super) fn destination(case: &Case, kind: Kind) -> Result<Self> {
        let area = Self::new(case, kind)?;
        area.poison()?;
        Ok(area)
    }

    /// The bytes between the guards.
    ///
    /// # Safety
    ///
    /// The area must outlive every request and region that is given this.
    pub(super) unsafe fn buffer(&self) -> RawBuffer {
        let describe = if let Storage::Host { .. } = self.storage { Memory::host } else { Memory::new };
        // SAFETY: the caller keeps the area. Receives that overlap in it all write the same bytes.
        unsafe { RawBuffer::new(describe((self.address + GUARD) as *const u8, self.length as usize)) }
    }

    pub(super) fn first_word(&self) -> Result<[u8; 8]> {
        let mut word = [0; 8];
        // SAFETY: the area has that many bytes, with its guard.
        unsafe { self.copy(self.address + GUARD, word.as_mut_ptr() as u64, word.len())? };
        Ok(word)
    }

    pub(super) fn poison(&self) -> Result<()> {
        self.fill(|_, window| window.fill(POISON))
    }

    pub(super) fn holds(&self, Expectation { seed, mut blocks }: Expectation) -> Result<bool> {
        blocks.sort_unstable();
        let start_of = |id: u32| GUARD + u64::from(id) * self.block_size;
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        for (start, length) in self.windows() {
            let end = start + length as u64;
            expected.clear();
            expected.resize(length, POISON);
            let first = blocks.partition_point(|&(to, _)| start_of(to) + self.block_size <= start);
            for &(to, from) in blocks[first..].iter().take_while(|&&(to, _)| start_of(to) < end) {
                let (low, high) = (start_of(to).max(start), (start_of(to) + self.block_size).min(end));
                generate(
                    seed,
                    start_of(from) + low - start_of(to),
                    &mut expected[(low - start) as usize..(high - start) as usize],
                );
            }
            actual.resize(length, 0);
            // SAFETY: the window is within the area, and the vector is as long.
            unsafe { self.copy(self.address + start, actual.as_mut_ptr() as u64, length)? };
            if actual != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn windows(&self) -> impl Iterator<Item = (u64, usize)> {
        let whole = self.length + 2 * GUARD;
        (0..whole).step_by(WINDOW as usize).map(move |start| (start, WINDOW.min(whole - start) as usize))
    }

    fn fill(&self, produce: impl Fn(u64, &mut [u8])) -> Result<()> {
        let mut window = Vec::new();
        for (start, length) in self.windows() {
            window.resize(length, 0);
            produce(start, &mut window);
            // SAFETY: the window is within the area, and the vector is as long.
            unsafe { self.copy(window.as_ptr() as u64, self.address + start, length)? };
        }
        Ok(())
    }

    unsafe fn copy(&self, from: u64, to: u64, length: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and no transfer runs between repetitions.
        unsafe {
            match &self.storage {
                Storage::Host { .. } => (from as *const u8).copy_to_nonoverlapping(to as *mut u8, length),
                Storage::Gpu(allocation) => allocation.context().copy(from, to, length as u64)?,
            }
        }
        Ok(())
    }
}

/// One whose message does not end in poison, so that a receiver can watch for its last byte.
pub(super) fn fresh_seed(case: &Case) -> u64 {
    loop {
        let (seed, mut last) = (fastrand::u64(..), [0]);
        generate(seed, GUARD + case.size - 1, &mut last);
        if last != [POISON] {
            return seed;
        }
    }
}

/// The bytes from `start` on of an endless random stream: SplitMix64, which can start anywhere.
fn generate(seed: u64, start: u64, bytes: &mut [u8]) {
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

/// Linux promises more memory than it has, and kills whoever then uses it.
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
