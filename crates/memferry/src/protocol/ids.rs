//! A list of block ids.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::IntoBytes;

use crate::sys::with_wide_vectors;

/// `malloc` gives the pages of a long list back to the system, and faulting them in again takes several times as long as
/// the GPU needs for the blocks. So a few lists of these lengths are kept.
const KEPT_LENGTHS: std::ops::RangeInclusive<usize> = 1 << 14..=1 << 20;
const MAX_KEPT: usize = 4;
/// Each piece is checked, copied and searched while it is in the nearest cache.
const PIECE: usize = 2048;

/// It is only ever tried, so a child of `fork` cannot hang on it.
static KEPT: Mutex<Vec<Vec<u32>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(crate) struct Ids {
    list: Vec<u32>,
    highest: u32,
}

impl Ids {
    /// The error is the index of an id that is out of range.
    pub(crate) fn narrow<I: Copy + TryInto<u32>>(ids: &[I]) -> Result<Arc<Self>, usize> {
        let is_valid = |&id: &I| id.try_into().is_ok();
        // The loops have no early exit, so that they vectorise.
        let all_valid = |ids: &[I]| ids.iter().fold(true, |valid, id| valid & is_valid(id));
        let mut all_were = true;
        let narrowed =
            Self::convert(ids, |id| id.try_into().unwrap_or(0), |piece| all_were &= all_valid(piece));
        if all_were { Ok(narrowed) } else { Err(ids.iter().position(|id| !is_valid(id)).unwrap_or(0)) }
    }

    pub(crate) fn copy_of(ids: &[u32]) -> Arc<Self> {
        Self::convert(ids, |id| id, |_| {})
    }

    fn convert<I: Copy>(ids: &[I], convert: impl Fn(I) -> u32, mut inspect: impl FnMut(&[I])) -> Arc<Self> {
        let kept = KEPT_LENGTHS.contains(&ids.len()).then(|| KEPT.try_lock()?.pop()).flatten();
        let (mut list, mut highest) = (kept.unwrap_or_default(), 0);
        list.resize(ids.len(), 0);
        for (slots, piece) in list.chunks_mut(PIECE).zip(ids.chunks(PIECE)) {
            with_wide_vectors(|| inspect(piece));
            with_wide_vectors(|| slots.iter_mut().zip(piece).for_each(|(slot, &id)| *slot = convert(id)));
            highest = with_wide_vectors(|| slots.iter().fold(highest, |highest, &id| id.max(highest)));
        }
        Arc::new(Self { list, highest })
    }

    pub(crate) fn equals<I: Copy + TryInto<u32>>(&self, ids: &[I]) -> bool {
        let is = |id: I, known: u32| id.try_into().is_ok() & (id.try_into().unwrap_or(0) == known);
        let start_alike = |count: usize| {
            with_wide_vectors(|| {
                ids[..count].iter().zip(&self.list).fold(true, |all, (&id, &known)| all & is(id, known))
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
        &self.list
    }
}

impl AsRef<[u32]> for Ids {
    fn as_ref(&self) -> &[u32] {
        self
    }
}

impl Drop for Ids {
    fn drop(&mut self) {
        if KEPT_LENGTHS.contains(&self.list.capacity())
            && let Some(mut kept) = KEPT.try_lock().filter(|kept| kept.len() < MAX_KEPT)
        {
            kept.push(std::mem::take(&mut self.list));
        }
    }
}

/// They travel as plain words. Coding each as a varint would take longer than the GPU takes to copy its block.
pub(super) fn serialize<S: Serializer>(ids: &Ids, serializer: S) -> Result<S::Ok, S::Error> {
    serde_bytes::Bytes::new(ids.as_bytes()).serialize(serializer)
}

pub(super) fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Arc<Ids>, D::Error> {
    match <&[u8]>::deserialize(deserializer)?.as_chunks() {
        (words, []) => Ok(Ids::convert(words, u32::from_le_bytes, |_| {})),
        _ => Err(D::Error::custom("a list of ids ends in the middle of one")),
    }
}
