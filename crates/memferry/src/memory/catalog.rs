//! The process-wide cache of pointer attributes.
//!
//! A miss proves nothing, so it queries the driver. A hit on reported memory is trusted, because the free will be
//! reported too. Any other hit is validated by its buffer id, which is the driver's cheapest query.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::RwLock;

use super::allocations;
use crate::device::GpuAllocation;
use crate::device::cuda::{Context, Pointee, attributes_of, buffer_id_at};
use crate::error::Result;
use crate::sys::fork::PerProcess;
use crate::{Attributes, Error, MemoryKind};

/// `SEEN` is emptied when it reaches this size, because nothing reports when its allocations are freed.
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

/// Disjoint address ranges, keyed by start. Each value is stored with its range's end.
struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Ranges<T> {
    fn containing(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    fn remove_overlapping(&mut self, range: &Range<u64>) -> Vec<(Range<u64>, T)> {
        let mut removed = Vec::new();
        while let Some((&start, (end, _))) = self.0.range(..range.end).next_back()
            && *end > range.start
        {
            removed.extend(self.0.remove(&start).map(|(end, value)| (start..end, value)));
        }
        removed
    }

    fn insert(&mut self, range: Range<u64>, value: T) {
        self.remove_overlapping(&range);
        self.0.insert(range.start, (range.end, value));
    }
}

#[derive(Clone)]
struct Report {
    found: Found,
    /// The context that owns the memory. Destroying a context frees its memory, and nothing reports that.
    owner: Option<&'static Context>,
}

type Table<T> = PerProcess<RwLock<Ranges<T>>>;

static REPORTED: Table<Report> = PerProcess::new();
/// GPU allocations that the driver has described, each with the buffer id that it had then.
static SEEN: Table<(u64, Arc<GpuAllocation>)> = PerProcess::new();

static ENABLED: AtomicBool = AtomicBool::new(true);

/// Turns the cache on or off. While it is off, lookups miss, but it is still updated so that it can be turned on again.
pub(crate) fn set_enabled(enabled: bool) {
    ENABLED.store(enabled, Relaxed);
}

/// Counts changes to `REPORTED`, which invalidate every thread's `RECENT_HOST_RANGES`.
static VERSION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The last two reported host ranges that this thread found, as start, end and `VERSION`. Two, because a program
    /// often has one send buffer and one receive buffer.
    static RECENT_HOST_RANGES: Cell<[[u64; 3]; 2]> = const { Cell::new([[0; 3]; 2]) };
}

/// True if the address is in a host range that this thread found recently. This takes no lock, because a lock would
/// cost as much as a small message.
#[inline]
pub(crate) fn was_just_found_on_host(address: u64) -> bool {
    let now = VERSION.load(Acquire);
    RECENT_HOST_RANGES
        .get()
        .iter()
        .any(|&[start, end, version]| (start..end).contains(&address) && version == now)
}

impl Attributes {
    /// Describes the allocation that a pointer lies in.
    ///
    /// Any thread may ask, under any CUDA context or none, and its context is left as it was. This never
    /// initialises CUDA. An address that CUDA does not know counts as host memory, whether or not it is valid;
    /// one in a VMM reservation where nothing is mapped fails with [`BadPointer`](crate::ErrorKind::BadPointer).
    pub fn of(pointer: *const u8) -> Result<Self> {
        find(pointer as u64).map(|found| found.attributes().clone())
    }
}

pub(crate) fn find(address: u64) -> Result<Found> {
    // The first call subscribes to the hooks' reports.
    allocations::are_hooked();
    // Reports of host memory are used even when the cache is off, since nothing else identifies a shared buffer.
    let is_used = |found: &Found| ENABLED.load(Relaxed) || found.attributes().kind == MemoryKind::Host;
    reported(address).filter(is_used).map_or_else(|| find_unreported(address), Ok)
}

/// Like `find`, but it ignores reports, which may cover only a part of an allocation.
pub(crate) fn find_unreported(address: u64) -> Result<Found> {
    let seen =
        SEEN.read().containing(address).map(|(_, seen)| seen.clone()).filter(|_| ENABLED.load(Relaxed));
    match seen {
        Some((buffer_id, allocation)) if buffer_id_at(address) == Some(buffer_id) => {
            Ok(Found::Gpu(allocation))
        }
        _ => describe_and_cache(address, Pointee::at(address).map_err(Error::cuda)?),
    }
}

fn reported(address: u64) -> Option<Found> {
    let version = VERSION.load(Acquire);
    // Most programs report nothing, and taking the lock is a good part of the cost of a short message.
    if version == 0 {
        return None;
    }
    let (range, Report { found, owner }) =
        REPORTED.read().containing(address).map(|(range, report)| (range, report.clone()))?;
    if let (Found::Host(_), None) = (&found, owner) {
        RECENT_HOST_RANGES.set([[range.start, range.end, version], RECENT_HOST_RANGES.get()[0]]);
    }
    if owner.is_none_or(Context::is_alive) {
        return Some(found);
    }
    forget(range);
    None
}

fn describe_and_cache(address: u64, pointee: Pointee) -> Result<Found> {
    let attributes = attributes_of(address, &pointee)?;
    let Pointee::Device(memory) = pointee else { return Ok(Found::Host(attributes)) };
    let (range, buffer_id) = (memory.range.clone(), memory.buffer_id);
    let allocation = Arc::new(GpuAllocation::described(attributes, memory)?);
    // Access to a VMM chunk is granted after it is mapped, so an inaccessible chunk must not be cached.
    if allocation.accessible {
        let mut seen = SEEN.write();
        if seen.0.len() >= MAX_SEEN {
            seen.0.clear();
        }
        seen.insert(range, (buffer_id, allocation.clone()));
    }
    Ok(Found::Gpu(allocation))
}

/// Records a reported allocation, querying the driver if its attributes are incomplete. A report that cannot be trusted
/// is dropped.
pub(crate) fn remember(range: Range<u64>, claimed: Option<Attributes>) {
    let report = claimed
        .and_then(|claimed| report_from_claim(claimed.within(&range)))
        .or_else(|| report_from_driver(&range));
    match report {
        Some(report) => REPORTED.write().insert(range, report),
        None => drop(forget(range)),
    }
    VERSION.fetch_add(1, Release);
}

/// Makes a report from the caller's attributes alone. Returns `None` if the driver must be queried: only it knows a VMM
/// range's chunks, and the context of pinned memory.
fn report_from_claim(claimed: Attributes) -> Option<Report> {
    match claimed.kind {
        MemoryKind::Host => Some(Report { found: Found::Host(claimed), owner: None }),
        MemoryKind::Pinned | MemoryKind::Vmm => None,
        _ => {
            let primary = Context::active_primary(claimed.gpu?.try_into().ok()?)?;
            Some(Report {
                found: Found::Gpu(Arc::new(GpuAllocation::reported(claimed, primary))),
                owner: Some(primary),
            })
        }
    }
}

/// Makes a report by querying the driver. Returns `None` unless the answer holds for the whole range until it is freed,
/// which is not so for a VMM chunk whose access is yet to be granted.
fn report_from_driver(range: &Range<u64>) -> Option<Report> {
    let pointee = Pointee::at(range.start).ok()?;
    let pinned_in = if let Pointee::Pinned(_, owner) = &pointee { owner.context().ok()? } else { None };
    let found = describe_and_cache(range.start, pointee).ok()?;
    let owner = match &found {
        Found::Gpu(allocation) if allocation.accessible => allocation.owner,
        _ => Some(pinned_in?),
    };
    (range.end <= found.attributes().range.end as u64).then_some(Report { found, owner })
}

/// Drops the reports that overlap the range, and returns their attributes in address order.
pub(crate) fn forget(range: Range<u64>) -> Vec<Attributes> {
    let removed = REPORTED.write().remove_overlapping(&range).into_iter().rev();
    VERSION.fetch_add(1, Release);
    let live = removed.filter(|(_, report)| report.owner.is_none_or(Context::is_alive));
    live.map(|(range, report)| report.found.attributes().clone().within(&range)).collect()
}
