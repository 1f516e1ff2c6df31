//! Patches that turn one version of a chunk of weights into the next.
//!
//! A patch is the XXH3-128 of the new bytes, and then, for each 16-bit word that changed, the number of unchanged words
//! before it as a LEB128 varint and its new value. The hash shows whether the patch was applied to the right bytes.

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use crate::errors::invalid;

/// Words are compared in blocks of this many, one for each bit of a mask.
const BLOCK_WORDS: usize = 32;

/// The patch from `baseline` to `current`, unless it is longer than `limit`.
fn encode(baseline: &[u8], current: &[u8], limit: usize) -> Option<Vec<u8>> {
    let (mut patch, mut next) = (xxh3_128(current).to_le_bytes().to_vec(), 0);
    let [old_words, new_words] = [baseline, current].map(|bytes| bytes.as_chunks::<2>().0);
    for (block, (old, new)) in old_words.chunks(BLOCK_WORDS).zip(new_words.chunks(BLOCK_WORDS)).enumerate() {
        let differences = old.iter().zip(new).map(|(old, new)| u32::from(old != new));
        let mut changed = differences.enumerate().fold(0, |mask, (bit, differs)| mask | differs << bit);
        while changed != 0 {
            let index = block * BLOCK_WORDS + changed.trailing_zeros() as usize;
            let mut gap = index - next;
            while gap >= 0x80 {
                patch.push(gap as u8 | 0x80);
                gap >>= 7;
            }
            patch.extend([gap as u8, new_words[index][0], new_words[index][1]]);
            (next, changed) = (index + 1, changed & (changed - 1));
        }
        if patch.len() > limit {
            return None;
        }
    }
    Some(patch)
}

/// `Some` only if the patch is well formed and `bytes` have become what it was made for.
fn apply(bytes: &mut [u8], patch: &[u8]) -> Option<()> {
    let (hash, mut rest) = patch.split_first_chunk()?;
    let (words, mut next) = (bytes.as_chunks_mut::<2>().0, 0usize);
    while !rest.is_empty() {
        let (gap, word): (usize, [u8; 2]);
        ((gap, word), rest) = postcard::take_from_bytes(rest).ok()?;
        let index = next.checked_add(gap)?;
        *words.get_mut(index)? = word;
        next = index + 1;
    }
    (xxh3_128(bytes) == u128::from_le_bytes(*hash)).then_some(())
}

/// # Safety
///
/// Nothing else may touch the buffer while the slice is in use.
unsafe fn contents(buffer: &mut PyBuffer<u8>) -> PyResult<&mut [u8]> {
    if buffer.readonly() || !buffer.is_c_contiguous() || !buffer.len_bytes().is_multiple_of(2) {
        return Err(invalid("a chunk must be writable, contiguous and of an even length"));
    }
    // SAFETY: the export keeps these bytes in place, and the caller vouches that they are ours alone.
    Ok(unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), buffer.len_bytes()) })
}

/// Returns the patch from `baseline` to `current`, or `None` if it is longer than `limit`. Either way `baseline` becomes
/// `current`. The buffers must be distinct, and in no other use.
#[pyfunction]
pub(crate) fn make_patch(
    py: Python<'_>,
    mut baseline: PyBuffer<u8>,
    mut current: PyBuffer<u8>,
    limit: usize,
) -> PyResult<Option<Vec<u8>>> {
    if baseline.len_bytes() != current.len_bytes() {
        return Err(invalid("the chunk and its baseline have different lengths"));
    }
    // SAFETY: the package passes two scratch buffers that it holds a lock on.
    let (baseline, current) = unsafe { (contents(&mut baseline)?, contents(&mut current)?) };
    Ok(py.detach(|| {
        let patch = encode(baseline, current, limit);
        baseline.copy_from_slice(current);
        patch
    }))
}

/// Patches a buffer that is in no other use, and returns whether it now holds what the patch was made for.
#[pyfunction]
pub(crate) fn apply_patch(py: Python<'_>, mut chunk: PyBuffer<u8>, patch: &[u8]) -> PyResult<bool> {
    // SAFETY: the package passes a scratch buffer that it holds a lock on.
    let bytes = unsafe { contents(&mut chunk)? };
    Ok(py.detach(|| apply(bytes, patch).is_some()))
}
