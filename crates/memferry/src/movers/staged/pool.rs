//! GPU memory that peers can map, in which we stage what they cannot.
//!
//! When two processes share a GPU, each switch between them costs as much as copying 200 MB. So the pool is large, and
//! a transfer takes all it may at once, for one launch: between two launches, the GPU would switch processes.
//!
//! A peer may hold half of what the other peers leave. So one that is stopped, or greedy, always leaves room for the next.

use std::ops::Range;

use rangemap::RangeSet;

use crate::device::{Device, DeviceAllocation, GPU_THREAD, Gpu};
use crate::error::{Error, Result};
use crate::events::{Event, Events, Pending};
use crate::memory::{Local, Memory};
use crate::peer_id::{PeerIndex, PeerTable};
use crate::sys::blocking::MayBlock;

const MAX_SLAB: u64 = 64 << 20;
/// The alignment at which the kernel copies fastest.
const ALIGNMENT: u64 = 256;
/// A peer's share is never less than this, if there is room. Smaller rounds would be slower than staging on the host.
const MIN_SHARE: u64 = 2 << 20;

/// One allocation.
struct Slab {
    whole: Local,
    _allocation: DeviceAllocation,
}

impl Slab {
    fn new(gpu: Gpu, size: u64, on_fabric: bool, may_block: &MayBlock) -> Result<Self> {
        let allocation = gpu.allocate(size, on_fabric, may_block)?;
        let whole = Local::inspect(Memory::new(allocation.address() as *const u8, size as usize), may_block)?;
        whole.fetch_handles(may_block);
        Ok(Self { whole, _allocation: allocation })
    }
}

/// Some bytes of a slab.
pub(super) struct PoolRange {
    /// Where they start, with the slabs laid end to end.
    offset: u64,
    address: u64,
    length: u64,
}

impl PoolRange {
    pub(super) fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.length
    }

    /// The offsets that it keeps from being handed out.
    fn reserved(&self) -> Range<u64> {
        self.offset..self.offset + self.length.next_multiple_of(ALIGNMENT)
    }
}

/// The slabs that could be allocated, and why the next could not.
type Growth = (Vec<Slab>, Option<Error>);

/// One context's staging memory, which grows a slab at a time. Dropping it waits for the GPU.
pub(super) struct StagingPool {
    gpu: Gpu,
    /// Its slabs are mapped by other hosts.
    on_fabric: bool,
    slabs: Vec<Slab>,
    slab_size: u64,
    /// The bytes of all slabs, also those that may yet be allocated.
    capacity: u64,
    /// The offsets that are handed out, and their bytes: in all, and for each peer.
    reserved: RangeSet<u64>,
    held: u64,
    held_by: PeerTable<u64>,
    growth: Option<Pending<Growth>>,
}

impl StagingPool {
    /// An empty pool, which never grows beyond `limit` bytes.
    pub(super) fn new(gpu: Gpu, on_fabric: bool, limit: u64) -> Self {
        let granularity = gpu.granularity(on_fabric);
        let slab_size = limit.min(MAX_SLAB) / granularity * granularity;
        let capacity = limit.checked_div(slab_size).unwrap_or(0) * slab_size;
        let (slabs, reserved, held_by) = Default::default();
        Self { gpu, on_fabric, slabs, slab_size, capacity, reserved, held: 0, held_by, growth: None }
    }

    /// Room for as many of `wanted` bytes as the peer's share allows. That is none while the share is used up, and while
    /// the pool grows, after which it reports `grown`. It fails only if there is no slab at all.
    pub(super) fn take(
        &mut self,
        peer: PeerIndex,
        wanted: u64,
        grown: Event,
        events: &mut Events,
    ) -> Result<Vec<PoolRange>> {
        if self.capacity == 0 {
            return Err(Error::invalid("gpu_staging is off"));
        }
        self.collect_growth()?;
        let room = self.room_for(peer);
        // A peer that is about to give ranges back does better to wait for those than to spend a launch on a few bytes.
        if room < wanted && room < self.held_by[peer] {
            return Ok(Vec::new());
        }
        let places = self.plan(wanted.min(room));
        let needed = places.last().map_or(0, |place| place.end.div_ceil(self.slab_size) as usize);
        if needed > self.slabs.len() {
            self.grow(needed - self.slabs.len(), grown, events);
            return Ok(Vec::new());
        }
        Ok(places.into_iter().map(|place| self.reserve(peer, place)).collect())
    }

    /// How many more bytes the peer may hold.
    fn room_for(&self, peer: PeerIndex) -> u64 {
        let left_by_others = self.capacity - (self.held - self.held_by[peer]);
        let share = (left_by_others / 2).next_multiple_of(ALIGNMENT).max(MIN_SHARE).min(left_by_others);
        share.saturating_sub(self.held_by[peer])
    }

    /// The lowest free offsets for `wanted` bytes, as ranges that each lie within one slab.
    fn plan(&self, mut wanted: u64) -> Vec<Range<u64>> {
        let mut places = Vec::new();
        for Range { mut start, end } in self.reserved.gaps(&(0..self.capacity)) {
            while wanted > 0 && start < end {
                let length = wanted.min(end - start).min(self.slab_size - start % self.slab_size);
                places.push(start..start + length);
                start += length;
                wanted -= length;
            }
        }
        places
    }

    fn reserve(&mut self, peer: PeerIndex, place: Range<u64>) -> PoolRange {
        let address = self.slab_at(place.start).address + place.start % self.slab_size;
        let range = PoolRange { offset: place.start, address, length: place.end - place.start };
        let reserved = range.reserved();
        self.held += reserved.end - reserved.start;
        self.held_by[peer] += reserved.end - reserved.start;
        self.reserved.insert(reserved);
        range
    }

    fn grow(&mut self, count: usize, grown: Event, events: &mut Events) {
        let Self { gpu, slab_size, on_fabric, growth: None, .. } = *self else { return };
        self.growth = Some(events.run_blocking(&GPU_THREAD, grown, move |may_block| {
            let mut slabs = Vec::new();
            let allocate = |_| Slab::new(gpu, slab_size, on_fabric, may_block).map(|slab| slabs.push(slab));
            let failure = (0..count).try_for_each(allocate).err();
            (slabs, failure)
        }));
    }

    fn collect_growth(&mut self) -> Result<()> {
        let Some((slabs, failure)) = self.growth.as_ref().and_then(Pending::take) else { return Ok(()) };
        self.growth = None;
        self.slabs.extend(slabs);
        match failure {
            Some(error) if self.slabs.is_empty() => return Err(error),
            // The GPU is full. What we have will do.
            Some(_) => self.capacity = self.slabs.len() as u64 * self.slab_size,
            None => {}
        }
        Ok(())
    }

    pub(super) fn slab_of(&self, range: &PoolRange) -> &Local {
        self.slab_at(range.offset)
    }

    fn slab_at(&self, offset: u64) -> &Local {
        &self.slabs[(offset / self.slab_size) as usize].whole
    }

    pub(super) fn give_back(&mut self, peer: PeerIndex, range: PoolRange) {
        let reserved = range.reserved();
        self.held -= reserved.end - reserved.start;
        self.held_by[peer] -= reserved.end - reserved.start;
        self.reserved.remove(reserved);
    }

    pub(super) fn is_growing(&self) -> bool {
        self.growth.as_ref().is_some_and(|growth| !growth.is_ready())
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.is_growing() && self.held == 0
    }
}
