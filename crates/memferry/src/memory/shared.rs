//! Host memory that peers can map.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::error::Result;
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::memfd::{self, Mapping};
use crate::sys::poll::Flag;
use crate::{Attributes, Buffer, Export, Memory, MemoryKind, allocations};

/// By address, so that a slice or a raw pointer into a shared buffer is recognised too.
static SEGMENTS: PerProcess<RwLock<BTreeMap<u64, Weak<Segment>>>> = PerProcess::new();

/// Where a worker learns of freed segments that it lent. It is apart from the engine's lock, because a
/// segment can be freed on any thread, with that lock held or not.
pub(crate) struct Recalls {
    pub(crate) segments: Mutex<Vec<u64>>,
    /// Wakes the worker's service thread.
    pub(crate) alarm: Flag,
}

pub(crate) struct Segment {
    pub(crate) id: u64,
    pub(crate) file: Arc<OwnedFd>,
    mapping: Mapping,
    lenders: Mutex<Vec<Weak<Recalls>>>,
    generation: Generation,
}

impl Segment {
    pub(crate) fn containing(address: u64, length: u64) -> Option<Arc<Self>> {
        let segment = SEGMENTS.read().range(..=address).next_back()?.1.upgrade()?;
        (address + length <= segment.address() + segment.mapping.length()).then_some(segment)
    }

    pub(crate) fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub(crate) fn recall_when_freed(&self, recalls: &Arc<Recalls>) {
        let mut lenders = self.lenders.lock();
        lenders.retain(|lender| lender.strong_count() > 0 && lender.as_ptr() != Arc::as_ptr(recalls));
        lenders.push(Arc::downgrade(recalls));
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        SEGMENTS.write().remove(&self.address());
        for lender in self.lenders.get_mut().iter().filter_map(Weak::upgrade) {
            lender.segments.lock().push(self.id);
            lender.alarm.set();
        }
    }
}

/// Zeroed host memory that peers on this host map, so that it moves by one plain copy and needs no
/// permission to trace. It holds a file descriptor, so prefer few large buffers to many small ones.
///
/// A child of `fork` shares the bytes with its parent, and gets no copy.
pub struct SharedBuffer {
    segment: Arc<Segment>,
    length: usize,
}

impl SharedBuffer {
    /// Allocates `length` bytes, starting on a page.
    pub fn new(length: usize) -> Result<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let size = length.max(1) as u64;
        let file = memfd::create("memferry-buffer", size)?;
        let (id, mapping) = (IDS.fetch_add(1, Ordering::Relaxed), Mapping::new(&file, 0, size)?);
        let segment = Arc::new(Segment {
            id,
            file: Arc::new(file),
            mapping,
            lenders: Mutex::default(),
            generation: Generation::current(),
        });
        SEGMENTS.write().insert(segment.address(), Arc::downgrade(&segment));
        let buffer = Self { segment, length };
        let attributes = Attributes { export: Some(Export::Descriptor), ..Attributes::new(MemoryKind::Host) };
        // SAFETY: the attributes are true, and `drop` reports the free.
        unsafe { allocations::report(buffer.memory(), Some(attributes)) };
        Ok(buffer)
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        allocations::report_free(self.memory());
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours, and peers write it only while a request or region owns the buffer.
        unsafe { std::slice::from_raw_parts(self.segment.address() as *const u8, self.length) }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and peers touch it only while a request or region owns the buffer.
        unsafe { std::slice::from_raw_parts_mut(self.segment.address() as *mut u8, self.length) }
    }
}

// SAFETY: the mapping stays in place until the buffer is dropped.
unsafe impl Buffer for SharedBuffer {
    fn memory(&self) -> Memory {
        Memory::host(self.segment.address() as *const u8, self.length)
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory())
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("length", &self.length).finish_non_exhaustive()
    }
}
