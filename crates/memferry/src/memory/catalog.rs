//! The attribute cache, for the whole process.
//!
//! A miss proves nothing, so it asks the driver. A hit on what was reported is trusted, because its free will
//! be reported too. Any other hit is checked by buffer id, the cheapest question that the driver answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use memferry_cuda::{Context, Pointee, buffer_id_at};
use parking_lot::RwLock;

use super::allocation::GpuAllocation;
use crate::error::Result;
use crate::{Attributes, Error};

/// Nobody tells us when these are freed, so the map is emptied when it has grown this large.
const MAX_SEEN: usize = 1 << 16;

#[derive(Clone)]
pub(crate) enum Found {
    Host(Attributes),
    Gpu(Arc<GpuAllocation>),
}

impl Found {
    pub(crate) fn attributes(&self) -> &Attributes {
        match self {
            Self::Host(attributes) => attributes,
            Self::Gpu(allocation) => &allocation.attributes,
        }
    }
}

/// Ranges that do not overlap, by their starts, each with its end.
struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Ranges<T> {
    fn containing(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    fn remove_overlapping(&mut self, range: &Range<u64>) {
        while let Some((&start, (end, _))) = self.0.range(..range.end).next_back()
            && *end > range.start
        {
            self.0.remove(&start);
        }
    }

    fn insert(&mut self, range: Range<u64>, value: T) {
        self.remove_overlapping(&range);
        self.0.insert(range.start, (range.end, value));
    }
}

/// `None` until a report that was incomplete has been completed.
static REPORTED: RwLock<Ranges<Option<Found>>> = RwLock::new(Ranges(BTreeMap::new()));
/// What the driver told us, with the buffer id that it had.
static SEEN: RwLock<Ranges<(u64, Arc<GpuAllocation>)>> = RwLock::new(Ranges(BTreeMap::new()));

pub(crate) fn find(address: u64) -> Result<Found> {
    crate::allocations::are_hooked();
    let reported = REPORTED.read().containing(address).map(|(range, found)| (range, found.clone()));
    match reported {
        // The end of a context frees its memory, and nobody reports that.
        Some((range, Some(Found::Gpu(allocation)))) if allocation.has_lost_its_context() => forget(range),
        Some((_, Some(found))) => return Ok(found),
        Some((range, None)) => {
            let found = ask_driver(address)?;
            if let Some((_, entry @ None)) = REPORTED.write().0.get_mut(&range.start)
                && !matches!(&found, Found::Gpu(allocation) if !allocation.accessible)
            {
                *entry = Some(found.clone());
            }
            return Ok(found);
        }
        None => {}
    }
    let seen = SEEN.read().containing(address).map(|(_, seen)| seen.clone());
    match seen {
        Some((buffer_id, allocation)) if buffer_id_at(address) == Some(buffer_id) => {
            Ok(Found::Gpu(allocation))
        }
        _ => ask_driver(address),
    }
}

fn ask_driver(address: u64) -> Result<Found> {
    let pointee = Pointee::at(address).map_err(Error::cuda)?;
    let attributes = Attributes::of_pointee(address, &pointee)?;
    let Pointee::Device(memory) = pointee else { return Ok(Found::Host(attributes)) };
    let (range, buffer_id) = (memory.range.clone(), memory.buffer_id);
    let allocation = Arc::new(GpuAllocation::described(attributes, memory)?);
    // Access is granted after a chunk is mapped, so its absence must not be remembered.
    if allocation.accessible {
        let mut seen = SEEN.write();
        if seen.0.len() >= MAX_SEEN {
            seen.0.clear();
        }
        seen.insert(range, (buffer_id, allocation.clone()));
    }
    Ok(Found::Gpu(allocation))
}

pub(crate) fn remember(range: Range<u64>, complete: Option<Attributes>) {
    let found = complete.and_then(|attributes| match attributes.gpu.filter(|_| attributes.is_on_gpu()) {
        None => Some(Found::Host(attributes)),
        Some(gpu) => {
            let primary = Context::active_primary(gpu.try_into().ok()?)?;
            Some(Found::Gpu(Arc::new(GpuAllocation::reported(attributes, primary))))
        }
    });
    REPORTED.write().insert(range, found);
}

pub(crate) fn forget(range: Range<u64>) {
    REPORTED.write().remove_overlapping(&range);
}

pub(crate) fn reported_range(address: u64) -> Option<Range<u64>> {
    REPORTED.read().containing(address).map(|(range, _)| range)
}
