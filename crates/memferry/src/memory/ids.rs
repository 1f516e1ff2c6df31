//! Converting the application's block ids, and keeping long lists where a GPU can fetch them.
//!
//! With small blocks, each pass over a long list takes longer than the GPU's copy, and faulting in fresh pages takes
//! longer still. So a long list is written once, into a reusable pinned buffer.

use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::Mapped;
use crate::device::{GPU_THREAD, Gpu, any_stream_waits};
use crate::protocol::ids::{IdStorage, Ids};
use crate::sys::blocking::MayBlock;
use crate::sys::copy::Streaming;
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::memfd::Mapping;
use crate::sys::with_wide_vectors;

/// The lengths of the lists that get a pinned buffer. Shorter lists stay in the CPU's cache, and longer ones are too
/// rare to keep memory for.
const PINNED_LENGTHS: RangeInclusive<usize> = 1 << 15..=1 << 19;
const BUFFER_SIZE: u64 = (*PINNED_LENGTHS.end() * size_of::<u32>()) as u64;
/// One id buffer for each side of four concurrent batches.
const MAX_BUFFERS: usize = 8;
/// Ids are converted in steps of this many, and each step is then streamed to the pinned buffer. The steps are short, so
/// that the stores of one overlap the loads of the next.
const IDS_PER_STEP: usize = 256;

/// The id buffers of the process. They are never freed.
#[derive(Default)]
struct Buffers {
    count: usize,
    spare: Vec<Arc<Mapped>>,
}

static BUFFERS: PerProcess<Mutex<Buffers>> = PerProcess::new();

/// A list of ids in a pinned buffer. Dropping it returns the buffer to `BUFFERS`.
struct PinnedIds {
    buffer: Arc<Mapped>,
    length: usize,
    /// A child of `fork` does not inherit the buffer's memory.
    generation: Generation,
}

impl PinnedIds {
    /// Takes a buffer for `length` ids, if that length is in `PINNED_LENGTHS` and a buffer is free.
    fn reserve(length: usize, may_block: &MayBlock) -> Option<Self> {
        if !PINNED_LENGTHS.contains(&length) {
            return None;
        }
        let mut buffers = BUFFERS.lock();
        let buffer = match buffers.spare.pop() {
            Some(buffer) => buffer,
            None if buffers.count < MAX_BUFFERS => {
                buffers.count += 1;
                // A buffer may be returned under a worker's lock, so this lock is not held while mapping.
                drop(buffers);
                let mapping = Mapping::zeroed("memferry-ids", BUFFER_SIZE, may_block);
                let mapping = mapping.inspect_err(|_| BUFFERS.lock().count -= 1).ok()?;
                Arc::new(Mapped::new(mapping.not_inherited()))
            }
            None => return None,
        };
        Some(Self { buffer, length, generation: Generation::current() })
    }
}

impl IdStorage for PinnedIds {
    fn ids(&self) -> &[u32] {
        if !self.generation.is_current() {
            return &[];
        }
        // SAFETY: `narrow` wrote that many ids there, and nothing has written the buffer since.
        unsafe { std::slice::from_raw_parts(self.buffer.address() as *const u32, self.length) }
    }
}

impl Drop for PinnedIds {
    fn drop(&mut self) {
        if self.generation.is_current() {
            BUFFERS.lock().spare.push(self.buffer.clone());
        } else {
            // Leak the mapping: in a child of `fork`, its addresses may hold something else by now.
            std::mem::forget(self.buffer.clone());
        }
    }
}

/// Converts ids to 32 bits. The error is the index of one that is out of range.
pub(crate) fn narrow<I: Copy + TryInto<u32>>(ids: &[I], may_block: &MayBlock) -> Result<Ids, usize> {
    let pinned = PinnedIds::reserve(ids.len(), may_block);
    let mut converted = vec![0; if pinned.is_some() { IDS_PER_STEP } else { ids.len() }];
    let mut highest = 0;
    let streaming = pinned.as_ref().map(|pinned| (Streaming, pinned.buffer.address() as *mut u32));
    for (index, step) in ids.chunks(converted.len().max(1)).enumerate() {
        // The loop has no early exit, so that it vectorises. An id that is out of range shows as the highest one.
        highest = with_wide_vectors(|| {
            converted.iter_mut().zip(step).fold(highest, |highest, (slot, &id)| {
                *slot = id.try_into().unwrap_or(u32::MAX);
                highest.max(*slot)
            })
        });
        if let Some((streaming, to)) = &streaming {
            let from = converted[..step.len()].as_bytes();
            // SAFETY: the buffer has room for all the ids, and nobody else has it before `streaming` is dropped.
            unsafe { streaming.copy(from.as_ptr(), to.add(index * IDS_PER_STEP).cast(), from.len()) };
        }
    }
    drop(streaming);
    if highest == u32::MAX
        && let Some(index) = ids.iter().position(|&id| id.try_into().is_err())
    {
        return Err(index);
    }
    Ok(match pinned {
        Some(pinned) => Ids::stored_in(pinned, highest),
        None => Ids::on_heap(converted, highest),
    })
}

/// Whether narrowing `ids` would give the `known` list.
pub(crate) fn are_equal<I: Copy + TryInto<u32>>(ids: &[I], known: &[u32]) -> bool {
    let is = |id: I, known: u32| id.try_into().is_ok() & (id.try_into().unwrap_or(0) == known);
    let prefix_matches = |count: usize| {
        with_wide_vectors(|| {
            ids[..count].iter().zip(known).fold(true, |all, (&id, &known)| all & is(id, known))
        })
    };
    ids.len() == known.len() && prefix_matches(ids.len().min(4)) && prefix_matches(ids.len())
}

/// The address at which a GPU can read the ids, if there is one. A buffer that is not pinned yet is pinned in the
/// background, for later launches.
pub(crate) fn device_address(ids: &Ids, gpu: Gpu) -> Option<u64> {
    let buffer = &ids.storage::<PinnedIds>()?.buffer;
    let address = buffer.device_address(gpu);
    if address.is_none() && !GPU_THREAD.is_busy() {
        let buffer = buffer.clone();
        GPU_THREAD.run(move |may_block| {
            // Pinning may wait for the device, which deadlocks if a stream is waiting for us. Skipping it only makes
            // launches slower.
            if !any_stream_waits() {
                let _ = buffer.pin(gpu, may_block);
            }
        });
    }
    address
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_id_is_told_from_one_that_is_out_of_range() {
        for length in [3, PINNED_LENGTHS.start() + 3] {
            let mut ids: Vec<i64> = (0..length as i64).collect();
            ids[1] = u32::MAX.into();
            let narrowed = narrow(&ids, &MayBlock::OUTSIDE_LOCK).unwrap();
            assert!(narrowed.highest() == u32::MAX && are_equal(&ids, &narrowed));
            for wrong in [-1, 1 << 32] {
                ids[length - 1] = wrong;
                assert_eq!(narrow(&ids, &MayBlock::OUTSIDE_LOCK).err(), Some(length - 1));
            }
        }
    }
}
