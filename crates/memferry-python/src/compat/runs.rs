//! Merging a list of descriptors into strided runs.
//!
//! vLLM and SGLang describe a paged cache with a descriptor for each block or each layer, and LMCache with one for each
//! page. Merged, a layer is one run, in which a block is found by multiplying its id.

use std::slice::ChunksExact;
use std::sync::Arc;

use super::fault::Fault;
use super::table::{AddressRange, Entry, Finder, Table};

/// `count` blocks of `size` bytes in one registered range, whose ids start at `first`.
pub(super) struct Run<R> {
    pub(super) entry: Arc<Entry<R>>,
    pub(super) first: u64,
    pub(super) count: u64,
    /// Where the first block starts in the range.
    pub(super) offset: u64,
    pub(super) stride: u64,
    pub(super) size: u64,
}

impl<R> Run<R> {
    pub(super) fn contains(&self, id: u64) -> bool {
        id.wrapping_sub(self.first) < self.count
    }

    pub(super) fn is_dense(&self) -> bool {
        self.stride == self.size
    }

    /// Takes in `count` blocks that are `stride` apart from `offset` on, if they continue the run.
    fn absorb(&mut self, offset: u64, stride: u64, count: u64) -> bool {
        let last = self.offset + (self.count - 1) * self.stride;
        let Some(step) = offset.checked_sub(last).filter(|&step| step > 0) else { return false };
        // A single block has no stride of its own, and so fits any.
        let fits = (self.count == 1 || self.stride == step) && (count == 1 || stride == step);
        if fits {
            self.stride = step;
            self.count += count;
        }
        fits
    }
}

/// The blocks of a prepared list, whose ids count through all of its descriptors.
pub(super) struct Runs<R> {
    runs: Vec<Run<R>>,
    pub(super) count: u64,
}

impl<R> Runs<R> {
    /// A descriptor is an address, a length and a device, and then perhaps a stride and a count. `missing` makes the
    /// error for one that is not in the table.
    pub(super) fn merge(
        table: &Table<R>,
        kind: u8,
        descriptors: ChunksExact<'_, i64>,
        missing: fn(AddressRange) -> Fault,
    ) -> Result<Self, Fault> {
        let (mut merged, mut finder) = (Self { runs: Vec::new(), count: 0 }, Finder::new(table));
        for (index, row) in descriptors.enumerate() {
            let block = AddressRange::from_row(kind, row);
            let (stride, count) = match *row {
                [_, _, _, stride, count] => (stride as u64, count as u64),
                _ => (block.length, 1),
            };
            if count == 0 || stride < block.length {
                return Err(Fault::Invalid(format!(
                    "descriptor {index} has a count of 0, or a stride that is shorter than its blocks"
                )));
            }
            if merged.count.saturating_add(count) > u32::MAX.into() {
                return Err(Fault::Invalid("a prepared list has at most 2^32 - 1 blocks".to_owned()));
            }
            let whole = AddressRange {
                length: stride.saturating_mul(count - 1).saturating_add(block.length),
                ..block
            };
            let (entry, offset) = finder.find(&whole).ok_or_else(|| missing(whole))?;
            merged.push(entry, offset, stride, block.length, count);
        }
        Ok(merged)
    }

    fn push(&mut self, entry: &Arc<Entry<R>>, offset: u64, stride: u64, size: u64, count: u64) {
        let alike = self.runs.last_mut().filter(|last| Arc::ptr_eq(&last.entry, entry) && last.size == size);
        if !alike.is_some_and(|last| last.absorb(offset, stride, count)) {
            self.runs.push(Run { entry: entry.clone(), first: self.count, count, offset, stride, size });
        }
        self.count += count;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Run<R>> {
        self.runs.iter()
    }

    /// The run that has this id. `hint` is the index of the last run found; that run and the next are tried first.
    pub(super) fn find(&self, id: u64, hint: &mut usize) -> Option<&Run<R>> {
        let is_it = |&index: &usize| self.runs.get(index).is_some_and(|run| run.contains(id));
        let search = || self.runs.partition_point(|run| run.first <= id).checked_sub(1).filter(is_it);
        *hint = (*hint..*hint + 2).find(is_it).or_else(search)?;
        Some(&self.runs[*hint])
    }
}
