//! Host memory that peers can map.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::Result;
use crate::memory::Segment;
use crate::sys::blocking::MayBlock;
use crate::{Attributes, Buffer, Export, Memory, MemoryKind, allocations};

/// Zeroed host memory that peers on this host map, so that it moves by one plain copy and needs no
/// permission to trace. It holds a file descriptor, so prefer few large buffers to many small ones.
///
/// A child of `fork` shares the bytes with its parent, and gets no copy.
pub struct SharedBuffer {
    segment: Arc<Segment>,
    length: usize,
}

impl SharedBuffer {
    /// Allocates `length` bytes, aligned to a page.
    pub fn new(length: usize) -> Result<Self> {
        Ok(Self::from_segment(Segment::new(length.max(1) as u64, &MayBlock::OUTSIDE_LOCK)?, length))
    }

    /// Like [`new`](Self::new), at `address` if there is one. All such buffers share one descriptor, so a peer that is
    /// given one could map the others, and a child of `fork` loses the bytes when its parent drops the buffer. It is for
    /// libucp, and may change in any release.
    ///
    /// # Safety
    ///
    /// Whatever is mapped at the address is replaced, so nothing may use it any more.
    #[doc(hidden)]
    pub unsafe fn pooled(address: Option<NonNull<u8>>, length: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the address.
        Ok(Self::from_segment(
            unsafe { Segment::pooled(address, length.max(1) as u64, &MayBlock::OUTSIDE_LOCK) }?,
            length,
        ))
    }

    fn from_segment(segment: Arc<Segment>, length: usize) -> Self {
        let buffer = Self { segment, length };
        let attributes = Attributes { export: Some(Export::Descriptor), ..Attributes::new(MemoryKind::Host) };
        // SAFETY: the attributes are true, and `drop` reports the free.
        unsafe { allocations::report(buffer.memory(), Some(attributes)) };
        buffer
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
