//! A batch as the engine sees it.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::gpu_ids;
use crate::peer_id::PeerId;
use crate::protocol::frame::Place;
use crate::protocol::ids::Ids;
use crate::protocol::overlap;
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::{Blocks, Layout, PlacedShape, Shape, Side, Size};
use crate::sys::blocking::MayBlock;

/// The copies between one local and one remote buffer.
#[derive(Clone)]
pub(crate) struct Entry {
    /// `None` is the unregistered buffer of a single get or put.
    pub(crate) local: Option<Place>,
    pub(crate) remote: Place,
    pub(crate) shape: Shape,
    pub(crate) size: Size,
}

impl Entry {
    /// Checks that one side fits in its buffer of `length` bytes.
    #[inline]
    pub(super) fn check_bounds(&self, side: Side, length: u64) -> Result<()> {
        self.size.check(side, length).map_err(|error| self.locate(error, side))
    }

    /// Fails if a copy between these two buffers of ours is seen to write bytes that it reads.
    fn check_overlap(&self, [source, destination]: &[Range<u64>; 2]) -> Result<()> {
        let Self { shape, size, .. } = self;
        // A shape that is out of bounds is not checked here, because it fails with `OutOfBounds` when it is submitted.
        let fits = size.check(Side::Initiator, source.end - source.start).is_ok()
            && size.check(Side::Target, destination.end - destination.start).is_ok();
        let bases = [source.start, destination.start];
        if size.bytes > 0 && fits && overlap::is_seen(PlacedShape { bases, shape: shape.clone() }) {
            return Err(Error::invalid(
                "the copy's source and destination overlap; copy by way of another buffer",
            ));
        }
        Ok(())
    }

    /// Adds the part, and the block or span that reaches furthest, to an error about bounds.
    #[cold]
    fn locate(&self, error: Error, side: Side) -> Error {
        match side.of(&[self.local, Some(self.remote)]) {
            Some(Place { part, .. }) if error.kind() == ErrorKind::OutOfBounds => {
                Error::new(error.kind(), format!("part {part}, {}: {error}", self.shape.name_furthest(side)))
            }
            _ => error,
        }
    }
}

/// The entries of a batch, and the regions that they use. A plan holds no handle whose drop would need the worker's
/// lock, so it can be dropped under that lock.
#[derive(Clone, Default)]
pub(crate) struct Plan {
    pub(crate) entries: Vec<Entry>,
    pub(crate) bytes: u64,
    /// The blocks and spans of all entries.
    pub(crate) items: u64,
    /// The endpoint on which its remote regions were opened.
    pub(crate) peer: Option<PeerId>,
    /// The regions that an operation on it holds. A region may be listed more than once.
    pub(crate) local_regions: Vec<RegionId>,
    pub(crate) remote_regions: Vec<RegionId>,
    /// Its lists of ids that are on a GPU. A list may be named more than once.
    pub(crate) gpu_ids: Vec<Arc<Ids>>,
    /// The entries that copy within one buffer by ids on a GPU, each with its source's and destination's addresses.
    /// Their ids must be fetched to see whether the blocks overlap.
    pub(crate) may_overlap: Vec<(usize, [Range<u64>; 2])>,
}

/// The error for an id that does not fit 32 bits.
pub(crate) fn id_out_of_range(side: Side, part: u64, index: usize) -> Error {
    let side = side.of(&["local", "remote"]);
    let message =
        format!("the {side} block id at index {index}, in part {part}, is negative or over 2^32 - 1");
    Error::new(ErrorKind::OutOfBounds, message)
}

impl Plan {
    /// Refuses the last entry, a copy between these buffers of ours, if it writes bytes that it reads. If its ids are on
    /// a GPU, `with_ids_on_host` makes that check.
    pub(crate) fn check_overlap_of_last(
        &mut self,
        source: Range<u64>,
        destination: Range<u64>,
    ) -> Result<()> {
        if source.end <= destination.start || destination.end <= source.start {
            return Ok(());
        }
        let (index, buffers) = (self.entries.len() - 1, [source, destination]);
        if self.entries[index].shape.has_ids_on_gpu() {
            self.may_overlap.push((index, buffers));
            return Ok(());
        }
        self.entries[index].check_overlap(&buffers)
    }

    /// The plan with all its ids fetched from the GPU.
    pub(super) fn with_ids_on_host(&self, may_block: &MayBlock) -> Result<Self> {
        let mut plan = self.with_gpu_ids_replaced(|ids, _, _| gpu_ids::download(ids, may_block))?;
        for (index, buffers) in std::mem::take(&mut plan.may_overlap) {
            plan.entries[index].check_overlap(&buffers)?;
        }
        Ok(plan)
    }

    /// The plan with its true sizes, for when the snapshots of all its ids on a GPU have been taken.
    pub(super) fn with_highest_ids(&self) -> Result<Self> {
        self.with_gpu_ids_replaced(|ids, side, part| {
            gpu_ids::with_highest(ids, |index| id_out_of_range(side, part, index))
        })
    }

    /// Calls `replace` once for each list of ids on a GPU, with the side and the part where it is first used.
    fn with_gpu_ids_replaced(&self, mut replace: impl FnMut(&Ids, Side, u64) -> Result<Ids>) -> Result<Self> {
        let (mut plan, mut replaced) = (self.clone(), FxHashMap::<*const Ids, Arc<Ids>>::default());
        for entry in plan.entries.iter_mut().filter(|entry| entry.shape.has_ids_on_gpu()) {
            let Some(blocks) = entry.shape.as_blocks() else { continue };
            let mut layout_of = |side: Side| -> Result<Layout> {
                let (layout, part) = (
                    side.of(&blocks.layouts),
                    side.of(&[entry.local, Some(entry.remote)]).map_or(0, |at| at.part),
                );
                let key = Arc::as_ptr(&layout.ids);
                if layout.ids.is_on_gpu() && !replaced.contains_key(&key) {
                    replaced.insert(key, Arc::new(replace(&layout.ids, side, part)?));
                }
                Ok(Layout { ids: replaced.get(&key).unwrap_or(&layout.ids).clone(), ..*layout })
            };
            let layouts = [layout_of(Side::Initiator)?, layout_of(Side::Target)?];
            entry.shape = Shape::Blocks(Arc::new(Blocks { size: blocks.size, layouts }));
            entry.size = entry.shape.measure()?;
        }
        plan.gpu_ids = replaced.into_values().filter(|ids| ids.is_on_gpu()).collect();
        Ok(plan)
    }

    /// Given the checksums of the entries that have bytes, returns those of all. An empty item's is 0.
    pub(super) fn with_empty_items(&self, mut of_others: &[u64]) -> Vec<u64> {
        let mut checksums = Vec::with_capacity(self.items as usize);
        for Entry { size, .. } in &self.entries {
            match (size.bytes > 0).then(|| of_others.split_off(..size.items as usize)).flatten() {
                Some(made) => checksums.extend(made),
                None => checksums.resize(checksums.len() + size.items as usize, 0),
            }
        }
        checksums
    }

    /// Names the block or span with this index among all of the plan's, for an error.
    pub(super) fn name_item(&self, mut index: u64) -> String {
        let has_it = |entry: &&Entry| index.checked_sub(entry.size.items).map(|rest| index = rest).is_none();
        let Some(entry) = self.entries.iter().find(has_it) else { return String::new() };
        let part = entry.local.unwrap_or(entry.remote).part;
        match entry
            .shape
            .as_blocks()
            .map(|blocks| blocks.layouts.each_ref().map(|it| it.ids.get(index as usize)))
        {
            Some([Some(local), Some(remote)]) => {
                format!("the block at index {index} of part {part} (local id {local}, remote id {remote})")
            }
            Some(_) => format!("the block at index {index} of part {part}"),
            None => format!("span {index} of part {part}"),
        }
    }
}
