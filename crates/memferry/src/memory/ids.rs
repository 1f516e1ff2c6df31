//! A list of block ids.
//!
//! With small blocks, each pass over a long list takes longer than the GPU's copy, and faulting in fresh pages longer still.
//! So such a list is written once, to memory that is kept for the purpose and from which the GPU fetches it.

use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;

use memferry_cuda::{Context, any_stream_waits};
use parking_lot::Mutex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};
use zerocopy::IntoBytes;

use super::mapped::Mapped;
use crate::sys::copy::copy_away;
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::memfd::{self, Mapping};
use crate::sys::with_wide_vectors;

/// Shorter lists stay in the cache, and longer ones are too rare to keep memory for.
const SHEET_LENGTHS: RangeInclusive<usize> = 1 << 15..=1 << 19;
const SHEET_SIZE: u64 = (*SHEET_LENGTHS.end() * size_of::<u32>()) as u64;
/// Those of four batches at once.
const MAX_SHEETS: usize = 8;
/// So many at a time are converted in the nearest cache, and go from there to their sheet.
const PIECE: usize = 4096;

/// How many there are, and those not in use. They are never freed.
static SHEETS: PerProcess<Mutex<(usize, Vec<Mapped>)>> = PerProcess::new();

pub(crate) struct Ids {
    sheet: Option<(Mapped, Generation)>,
    /// Empty, if there is a sheet.
    heap: Vec<u32>,
    length: usize,
    highest: u32,
}

fn take_sheet() -> Option<(Mapped, Generation)> {
    let (count, spare) = &mut *SHEETS.lock();
    if spare.is_empty() && *count < MAX_SHEETS {
        let mapping = Mapping::new(&memfd::create("memferry-ids", SHEET_SIZE).ok()?, 0, SHEET_SIZE).ok()?;
        spare.push(Mapped::new(mapping.not_inherited()));
        *count += 1;
    }
    Some((spare.pop()?, Generation::current()))
}

impl Ids {
    /// The error is the index of an id that is out of range.
    pub(crate) fn narrow<I: Copy + TryInto<u32>>(ids: &[I]) -> Result<Arc<Self>, usize> {
        match Self::convert(ids, |id| id.try_into().ok()) {
            (narrowed, true) => Ok(narrowed),
            _ => Err(ids.iter().position(|&id| id.try_into().is_err()).unwrap_or(0)),
        }
    }

    pub(crate) fn copy_of(ids: &[u32]) -> Arc<Self> {
        Self::convert(ids, Some).0
    }

    /// It also says whether every id could be converted.
    fn convert<I: Copy>(ids: &[I], convert: impl Fn(I) -> Option<u32>) -> (Arc<Self>, bool) {
        let (length, sheet) = (ids.len(), SHEET_LENGTHS.contains(&ids.len()).then(take_sheet).flatten());
        let mut heap = vec![0; if sheet.is_some() { PIECE } else { length }];
        let (mut highest, mut all_valid) = (0, true);
        for (index, piece) in ids.chunks(heap.len().max(1)).enumerate() {
            // The loop has no early exit, so that it vectorises.
            (highest, all_valid) = with_wide_vectors(|| {
                heap.iter_mut().zip(piece).fold((highest, all_valid), |(highest, all_valid), (slot, &id)| {
                    let id = convert(id);
                    *slot = id.unwrap_or(0);
                    (highest.max(*slot), all_valid & id.is_some())
                })
            });
            if let Some((sheet, _)) = &sheet {
                let (from, to) = (heap[..piece.len()].as_bytes(), sheet.address() as *mut u32);
                // SAFETY: the sheet has room for all the ids, and nobody else has it.
                unsafe { copy_away(from.as_ptr(), to.add(index * PIECE).cast(), from.len()) };
            }
        }
        let heap = if sheet.is_some() { Vec::new() } else { heap };
        (Arc::new(Self { sheet, heap, length, highest }), all_valid)
    }

    /// Where a GPU of this context can fetch them, if it can.
    pub(crate) fn pinned_for(&self, context: &'static Context) -> Option<u64> {
        // Pinning may wait for the device, which then waits for us.
        self.sheet.as_ref().filter(|_| !any_stream_waits())?.0.address_for(Some(context)).ok()
    }

    pub(crate) fn equals<I: Copy + TryInto<u32>>(&self, ids: &[I]) -> bool {
        let is = |id: I, known: u32| id.try_into().is_ok() & (id.try_into().unwrap_or(0) == known);
        let start_alike = |count: usize| {
            with_wide_vectors(|| {
                ids[..count].iter().zip(&**self).fold(true, |all, (&id, &known)| all & is(id, known))
            })
        };
        ids.len() == self.len() && start_alike(ids.len().min(4)) && start_alike(ids.len())
    }

    pub(crate) fn highest(&self) -> u32 {
        self.highest
    }
}

impl Deref for Ids {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match &self.sheet {
            // SAFETY: `convert` wrote that many there, and nothing has since.
            Some((sheet, generation)) if generation.is_current() => unsafe {
                std::slice::from_raw_parts(sheet.address() as *const u32, self.length)
            },
            _ => &self.heap,
        }
    }
}

impl AsRef<[u32]> for Ids {
    fn as_ref(&self) -> &[u32] {
        self
    }
}

impl Drop for Ids {
    fn drop(&mut self) {
        match self.sheet.take() {
            Some((sheet, generation)) if generation.is_current() => SHEETS.lock().1.push(sheet),
            // A child of `fork` does not have it.
            inherited => std::mem::forget(inherited),
        }
    }
}

/// They travel as plain words. Coding each as a varint would take longer than the GPU takes to copy its block.
pub(crate) fn serialize<S: Serializer>(ids: &Ids, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(ids.as_bytes())
}

pub(crate) fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Arc<Ids>, D::Error> {
    match <&[u8]>::deserialize(deserializer)?.as_chunks() {
        (words, []) => Ok(Ids::convert(words, |word| Some(u32::from_le_bytes(word))).0),
        _ => Err(D::Error::custom("a list of ids ends in the middle of one")),
    }
}
