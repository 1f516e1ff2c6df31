//! A case's buffers, with guard bytes on both sides, and the check of their contents.

use anyhow::Result;
use memferry::RawBuffer;
use serde::{Deserialize, Serialize};

use super::case::Case;
use crate::memory_kind::Kind;
use crate::storage::{Storage, generate};

pub(super) const PAGE: u64 = 4096;
/// The number of poisoned bytes before and after the buffer, which no transfer may change.
const GUARD: u64 = PAGE;
pub(super) const POISON: u8 = 0xa5;
/// Filling and checking go through the host in chunks of this size.
const CHUNK: u64 = 4 << 20;

/// What a destination must hold: these blocks of the source with this seed, and poison everywhere else.
#[derive(Serialize, Deserialize)]
pub(super) struct Expectation {
    pub(super) seed: u64,
    /// Each block's id in the destination, and its id in the source.
    pub(super) blocks: Vec<(u32, u32)>,
}

pub(super) struct GuardedBuffer {
    storage: Storage,
    /// The offset of the first guard in `storage`.
    start: u64,
    length: u64,
    block_size: u64,
}

impl GuardedBuffer {
    fn new(case: &Case, kind: Kind, offset: u64) -> Result<Self> {
        let length = case.slots() * case.size;
        let storage = Storage::new(kind, (length + 2 * GUARD + PAGE) as usize)?;
        let start = offset.wrapping_sub(storage.part(0, 0).as_ptr() as u64) % PAGE;
        Ok(Self { storage, start, length, block_size: case.size })
    }

    pub(super) fn source(case: &Case, kind: Kind, seed: u64) -> Result<Self> {
        let buffer = Self::new(case, kind, case.offsets[0])?;
        buffer.fill(|start, chunk| generate(seed, start, chunk))?;
        Ok(buffer)
    }

    pub(super) fn destination(case: &Case, kind: Kind) -> Result<Self> {
        let buffer = Self::new(case, kind, case.offsets[1])?;
        buffer.poison()?;
        Ok(buffer)
    }

    /// The bytes between the guards.
    ///
    /// # Safety
    ///
    /// `self` must outlive every request and region that is given the result.
    pub(super) unsafe fn buffer(&self) -> RawBuffer {
        // SAFETY: the caller keeps `self` alive. Receives that overlap in the buffer all write the same bytes.
        unsafe { RawBuffer::new(self.storage.part(self.start + GUARD, self.length as usize)) }
    }

    pub(super) fn first_word(&self) -> Result<[u8; 8]> {
        let mut word = [0; 8];
        self.storage.read(self.start + GUARD, &mut word)?;
        Ok(word)
    }

    pub(super) fn poison(&self) -> Result<()> {
        self.fill(|_, chunk| chunk.fill(POISON))
    }

    pub(super) fn holds(&self, Expectation { seed, mut blocks }: Expectation) -> Result<bool> {
        blocks.sort_unstable();
        let start_of = |id: u32| GUARD + u64::from(id) * self.block_size;
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        for (start, length) in self.chunks() {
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
            self.storage.read(self.start + start, &mut actual)?;
            if actual != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn chunks(&self) -> impl Iterator<Item = (u64, usize)> {
        let whole = self.length + 2 * GUARD;
        (0..whole).step_by(CHUNK as usize).map(move |start| (start, CHUNK.min(whole - start) as usize))
    }

    fn fill(&self, produce: impl Fn(u64, &mut [u8])) -> Result<()> {
        let mut chunk = Vec::new();
        for (start, length) in self.chunks() {
            chunk.resize(length, 0);
            produce(start, &mut chunk);
            self.storage.write(self.start + start, &chunk)?;
        }
        Ok(())
    }
}

/// A random seed whose message does not end in the poison byte, so that a receiver can poll its last byte.
pub(super) fn fresh_seed(case: &Case) -> u64 {
    loop {
        let (seed, mut last) = (fastrand::u64(..), [0]);
        generate(seed, GUARD + case.size - 1, &mut last);
        if last != [POISON] {
            return seed;
        }
    }
}
