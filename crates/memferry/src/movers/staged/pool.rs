//! GPU memory that peers can map, in which we stage what they cannot.
//!
//! When two processes share a GPU, each switch between them costs as much as copying 200 MB. So the pool is large, and
//! a transfer takes all it can get at once, for one launch: between two launches, the GPU would switch processes.

use std::ops::Range;

use crate::device::{Device, DeviceAllocation, GPU_THREAD, Gpu};
use crate::error::{Error, Result};
use crate::events::{Event, Events, Pending};
use crate::memory::{Local, Memory};
use crate::sys::blocking::MayBlock;

const MAX_SLAB: u64 = 64 << 20;
/// The alignment at which the kernel copies fastest.
const ALIGNMENT: u64 = 256;

/// One allocation. It is handed out from front to back, and starts again when all of it has come back.
struct Slab {
    whole: Local,
    used: u64,
    /// How many of its ranges are out.
    ranges: u32,
    _allocation: DeviceAllocation,
}

impl Slab {
    fn new(gpu: Gpu, size: u64, on_fabric: bool, may_block: &MayBlock) -> Result<Self> {
        let allocation = gpu.allocate(size, on_fabric, may_block)?;
        let whole = Local::inspect(Memory::new(allocation.address() as *const u8, size as usize), may_block)?;
        Ok(Self { whole, used: 0, ranges: 0, _allocation: allocation })
    }
}

/// Some bytes of a slab.
pub(super) struct PoolRange {
    slab: usize,
    address: u64,
    length: u64,
}

impl PoolRange {
    pub(super) fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.length
    }
}

/// The slabs that could be allocated, and why the next could not.
type Growth = (Vec<Slab>, Option<Error>);

/// Dropping it waits for the GPU.
pub(super) struct StagingPool {
    gpu: Gpu,
    /// Its slabs are mapped by other hosts.
    on_fabric: bool,
    slabs: Vec<Slab>,
    slab_size: u64,
    max_slabs: usize,
    growth: Option<Pending<Growth>>,
}

impl StagingPool {
    /// It allocates nothing yet, and never more than `limit`.
    pub(super) fn new(gpu: Gpu, on_fabric: bool, limit: u64) -> Self {
        let granularity = gpu.granularity(on_fabric);
        let slab_size = limit.min(MAX_SLAB) / granularity * granularity;
        let max_slabs = limit.checked_div(slab_size).unwrap_or(0) as usize;
        Self { gpu, on_fabric, slabs: Vec::new(), slab_size, max_slabs, growth: None }
    }

    /// Room for as many of `wanted` bytes as there is. That is none while it is full, and while it grows, after which it
    /// reports `grown`. It fails only if there is no slab at all.
    pub(super) fn take(&mut self, wanted: u64, grown: Event, events: &mut Events) -> Result<Vec<PoolRange>> {
        if self.max_slabs == 0 {
            return Err(Error::invalid("gpu_staging is off"));
        }
        self.collect_growth()?;
        let places = self.plan(wanted);
        let needed = places.iter().map(|&(slab, _)| slab + 1).max().unwrap_or(0);
        if needed > self.slabs.len() {
            self.grow(needed - self.slabs.len(), grown, events);
            return Ok(Vec::new());
        }
        let take = |(index, length): (usize, u64)| {
            let slab = &mut self.slabs[index];
            let address = slab.whole.address + slab.used;
            slab.used = (slab.used + length).next_multiple_of(ALIGNMENT);
            slab.ranges += 1;
            PoolRange { slab: index, address, length }
        };
        Ok(places.into_iter().map(take).collect())
    }

    /// Where `wanted` bytes would go, as the index of a slab and a length. Slabs that may yet be allocated count too.
    fn plan(&self, mut wanted: u64) -> Vec<(usize, u64)> {
        let (mut used, mut places): (Vec<_>, _) =
            (self.slabs.iter().map(|slab| slab.used).collect(), Vec::new());
        while wanted > 0 {
            let length = wanted.min(self.slab_size);
            let index = match used.iter().position(|used| self.slab_size - used >= length) {
                Some(index) => index,
                None if used.len() == self.max_slabs => break,
                None => {
                    used.push(0);
                    used.len() - 1
                }
            };
            used[index] = (used[index] + length).next_multiple_of(ALIGNMENT);
            places.push((index, length));
            wanted -= length;
        }
        places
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
            Some(_) => self.max_slabs = self.slabs.len(),
            None => {}
        }
        Ok(())
    }

    pub(super) fn slab_of(&self, range: &PoolRange) -> &Local {
        &self.slabs[range.slab].whole
    }

    pub(super) fn give_back(&mut self, range: PoolRange) {
        let slab = &mut self.slabs[range.slab];
        slab.ranges -= 1;
        if slab.ranges == 0 {
            slab.used = 0;
        }
    }

    pub(super) fn is_growing(&self) -> bool {
        self.growth.as_ref().is_some_and(|growth| !growth.is_ready())
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.is_growing() && self.slabs.iter().all(|slab| slab.ranges == 0)
    }
}
