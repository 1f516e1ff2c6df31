//! The memory of a [`SharedBuffer`](crate::SharedBuffer), which peers on this host can map.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::pool;
use crate::error::Result;
use crate::sys::blocking::{HOST_THREAD, MayBlock};
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::memfd::{self, Mapping};
use crate::sys::poll::Flag;

/// Every segment by its address, so that a slice or a raw pointer into a shared buffer is recognised too.
static SEGMENTS: PerProcess<RwLock<BTreeMap<u64, Weak<Segment>>>> = PerProcess::new();

/// Tells a worker that segments which it exported were freed. This has its own lock, because a segment can be freed on
/// any thread, with or without the worker's lock held.
pub(crate) struct FreedSegments {
    ids: Mutex<Vec<u64>>,
    /// Wakes the worker's service thread.
    wake_flag: Arc<Flag>,
}

impl FreedSegments {
    pub(crate) fn new(wake_flag: Arc<Flag>) -> Self {
        Self { ids: Mutex::default(), wake_flag }
    }

    pub(crate) fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.ids.lock())
    }
}

pub(crate) struct Segment {
    pub(crate) id: u64,
    pub(crate) file: Arc<OwnedFd>,
    /// Where the segment starts in its file, if it shares that with other segments.
    pool_offset: Option<u64>,
    mapping: Mapping,
    /// The workers that have exported the segment, and must hear when it is freed.
    exporters: Mutex<Vec<Weak<FreedSegments>>>,
    generation: Generation,
}

impl Segment {
    /// A segment with a file of its own.
    pub(crate) fn new(size: u64, may_block: &MayBlock) -> Result<Arc<Self>> {
        let file = memfd::create("memferry-buffer", size)?;
        let mapping = Mapping::new(&file, 0, size, may_block)?;
        Ok(Self::publish(Arc::new(file), None, mapping))
    }

    /// A segment in the process's [pool].
    ///
    /// # Safety
    ///
    /// As for [`Mapping::at`].
    pub(crate) unsafe fn pooled(
        address: Option<NonNull<u8>>,
        size: u64,
        may_block: &MayBlock,
    ) -> Result<Arc<Self>> {
        // SAFETY: the caller vouches for the address.
        let (file, offset, mapping) = unsafe { pool::allocate(address, size, may_block) }?;
        Ok(Self::publish(file, Some(offset), mapping))
    }

    fn publish(file: Arc<OwnedFd>, pool_offset: Option<u64>, mapping: Mapping) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let segment = Arc::new(Self {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            file,
            pool_offset,
            mapping,
            exporters: Mutex::default(),
            generation: Generation::current(),
        });
        SEGMENTS.write().insert(segment.address(), Arc::downgrade(&segment));
        segment
    }

    pub(crate) fn containing(address: u64, length: u64) -> Option<Arc<Self>> {
        let segment = SEGMENTS.read().range(..=address).next_back()?.1.upgrade()?;
        (address + length <= segment.address() + segment.mapping.length()).then_some(segment)
    }

    pub(crate) fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// The offset and length of the segment in its file.
    pub(crate) fn extent_in_file(&self) -> (u64, u64) {
        (self.pool_offset.unwrap_or(0), self.mapping.length())
    }

    pub(crate) fn report_free_to(&self, worker: &Arc<FreedSegments>) {
        let mut exporters = self.exporters.lock();
        exporters.retain(|exporter| exporter.strong_count() > 0 && exporter.as_ptr() != Arc::as_ptr(worker));
        exporters.push(Arc::downgrade(worker));
    }
}

/// A reference to a segment that may be dropped under a worker's lock, even if it is the last.
pub(super) struct SegmentRef(Option<Arc<Segment>>);

impl SegmentRef {
    pub(super) fn new(segment: Arc<Segment>) -> Self {
        Self(Some(segment))
    }

    pub(super) fn get(&self) -> Option<&Segment> {
        self.0.as_deref()
    }
}

impl Drop for SegmentRef {
    fn drop(&mut self) {
        if let Some(segment) = self.0.take().and_then(Arc::into_inner) {
            HOST_THREAD.run(|_| drop(segment));
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        SEGMENTS.write().remove(&self.address());
        if let Some(offset) = self.pool_offset {
            pool::free(&self.file, offset, self.mapping.length());
        }
        for exporter in self.exporters.get_mut().iter().filter_map(Weak::upgrade) {
            exporter.ids.lock().push(self.id);
            exporter.wake_flag.set();
        }
    }
}
