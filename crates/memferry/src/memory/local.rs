//! A buffer of this process.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::Locality;
use super::catalog::{self, Found};
use super::segment::{Segment, SegmentRef};
use crate::device::{Device, Gpu, GpuAllocation, cuda};
use crate::error::Result;
use crate::protocol::export::{Exported, Extent, Handle};
use crate::protocol::placement::{Handles, Placement};
use crate::protocol::select::{Class, GpuClass, Origin};
use crate::sys::blocking::MayBlock;
use crate::sys::{copy, process};
use crate::{Error, ErrorKind, Memory, MemoryKind};

enum Kind {
    Host,
    /// A copy of the application's bytes, on the heap.
    Owned {
        _bytes: Box<[u8]>,
    },
    Shared(SegmentRef),
    /// Page-locked host memory, with a context that reaches it.
    Pinned(Gpu),
    Gpu(Gpu, Arc<GpuAllocation>),
    /// A buffer that spans several VMM chunks.
    Chunks(Box<(Gpu, Vec<Arc<GpuAllocation>>)>),
}

/// An address range of this process, and its kind of memory. The request or region that owns the buffer keeps it valid.
pub(crate) struct Local {
    pub(crate) address: u64,
    pub(crate) length: u64,
    kind: Kind,
}

impl Local {
    /// Validates the range, and finds out whether it is host or GPU memory.
    #[inline]
    pub(crate) fn inspect(
        Memory { address, length, locality }: Memory,
        may_block: &MayBlock,
    ) -> Result<Self> {
        if length == 0 {
            // Even an empty copy must not be given a null pointer.
            return Ok(Self { address: 1, length, kind: Kind::Host });
        }
        if address == 0 {
            return Err(bad_pointer(
                "the buffer's pointer is null, or its CUDA context was reset or left behind by fork"
                    .to_owned(),
            ));
        }
        if address.checked_add(length).is_none() {
            return Err(bad_pointer(format!("{length} bytes at {address:#x} cannot be valid memory")));
        }
        let kind = if locality == Locality::Host || needs_no_lookup(address) {
            Kind::Host
        } else {
            classify(address, length, may_block)?
        };
        Ok(Self { address, length, kind })
    }

    /// Whether it is clear, without a lookup, that `inspect` would find host memory.
    #[inline]
    pub(crate) fn is_plainly_host(Memory { address, length, locality }: Memory) -> bool {
        address != 0
            && address.checked_add(length).is_some()
            && (locality == Locality::Host || needs_no_lookup(address))
    }

    /// Whether it is a plain host range, which owns nothing and needs no drop.
    #[inline(always)]
    pub(crate) fn is_bare_host_range(&self) -> bool {
        matches!(self.kind, Kind::Host)
    }

    /// Copies all of its bytes to the heap.
    ///
    /// # Safety
    ///
    /// The buffer must be held.
    pub(crate) unsafe fn to_vec(&self, may_block: &MayBlock) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length as usize];
        // SAFETY: the caller holds the buffer.
        unsafe { self.read(0, &mut bytes, may_block) }.map(|()| bytes)
    }

    /// Wraps memory that is already known to be on the host, as by `is_plainly_host`.
    #[inline]
    pub(crate) fn on_host(address: u64, length: u64) -> Self {
        Self { address, length, kind: Kind::Host }
    }

    /// Bytes to be read by a transfer, which last for as long as the result does.
    pub(crate) fn owning(bytes: Vec<u8>) -> Self {
        let bytes = bytes.into_boxed_slice();
        Self {
            address: bytes.as_ptr() as u64,
            length: bytes.len() as u64,
            kind: Kind::Owned { _bytes: bytes },
        }
    }

    /// Prepares the buffer for a mover, which also needs to know whether host memory lies in a segment that peers can
    /// map, or is page-locked.
    pub(crate) fn into_shared(mut self) -> Arc<Self> {
        if let Kind::Host = self.kind {
            if let Some(segment) = Segment::containing(self.address, self.length) {
                self.kind = Kind::Shared(SegmentRef::new(segment));
            } else if let Some(gpu) = Gpu::that_pinned(self.range()) {
                self.kind = Kind::Pinned(gpu);
            }
        }
        Arc::new(self)
    }

    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        matches!(self.kind, Kind::Gpu(..) | Kind::Chunks(_))
    }

    pub(crate) fn gpu(&self) -> Option<Gpu> {
        match &self.kind {
            Kind::Gpu(gpu, _) => Some(*gpu),
            Kind::Chunks(chunks) => Some(chunks.0),
            _ => None,
        }
    }

    /// For page-locked host memory, a context that reached it when the buffer was prepared. The application may have
    /// unlocked it since.
    pub(crate) fn pinned_by(&self) -> Option<Gpu> {
        if let Kind::Pinned(gpu) = self.kind { Some(gpu) } else { None }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address + self.length
    }

    pub(crate) fn allocations(&self) -> &[Arc<GpuAllocation>] {
        match &self.kind {
            Kind::Gpu(_, allocation) => std::slice::from_ref(allocation),
            Kind::Chunks(chunks) => &chunks.1,
            _ => &[],
        }
    }

    /// The name by which peers know the buffer's allocation, if the buffer lies in a single exported one.
    pub(crate) fn only_extent(&self) -> Option<u64> {
        if let Kind::Gpu(_, allocation) = &self.kind { Some(allocation.extent()?.name) } else { None }
    }

    /// The buffer's allocations that some peer may have mapped.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.allocations().iter().filter_map(|allocation| allocation.extent())
    }

    /// True if a peer may have mapped the buffer on a GPU, and so has to unmap it.
    pub(crate) fn is_exported(&self) -> bool {
        self.extents().next().is_some()
    }

    pub(crate) fn segment(&self) -> Option<&Segment> {
        if let Kind::Shared(segment) = &self.kind { segment.get() } else { None }
    }

    pub(crate) fn class(&self, placement: &Placement) -> Class {
        let (Some(gpu), allocations) = (self.gpu(), self.allocations()) else {
            return match self.kind {
                Kind::Shared(_) => Class::Shared,
                Kind::Pinned(gpu) => Class::Pinned(gpu.id()),
                _ => Class::Heap,
            };
        };
        let all = |has: fn(Handles) -> bool| allocations.iter().all(|allocation| has(allocation.handles()));
        Class::Gpu(GpuClass {
            context: gpu.id(),
            origin: Origin::of(allocations[0].attributes.kind),
            handles: Handles {
                ipc: all(|handles| handles.ipc),
                descriptor: all(|handles| handles.descriptor),
                fabric: all(|handles| handles.fabric),
            },
            is_registrable: allocations.iter().all(|allocation| allocation.attributes.registrable),
            membership: if placement.may_use_fabric() { gpu.membership() } else { Default::default() },
        })
    }

    /// Whether [`fetch_handles`](Self::fetch_handles) has anything to do.
    #[inline]
    pub(crate) fn lacks_handles(&self) -> bool {
        self.allocations().iter().any(|allocation| allocation.lacks_handles())
    }

    /// Asks the driver for the handles by which peers map a buffer on a GPU. Call it before describing the buffer to a
    /// peer.
    #[inline]
    pub(crate) fn fetch_handles(&self, may_block: &MayBlock) {
        if let Some(gpu) = self.gpu() {
            self.allocations().iter().for_each(|allocation| allocation.fetch_handles(gpu, may_block));
        }
    }

    /// What a peer needs to map the buffer, or `None` if the driver has not given handles to all of it.
    pub(crate) fn export(&self, by_fabric: bool) -> Option<Exported> {
        let gpu = self.gpu()?;
        let each: Vec<_> =
            self.allocations().iter().map(|allocation| allocation.export()).collect::<Option<_>>()?;
        let handle = match (&each.first()?.1, &each.last()?.1) {
            (Handle::Chunks { window: first }, Handle::Chunks { window: last }) => {
                Handle::Chunks { window: first.start..last.end }
            }
            (handle, _) => handle.clone(),
        };
        let extents = each.iter().map(|(extent, _)| *extent).collect();
        let fabric_handles = (self.allocations().iter().filter(|_| by_fabric))
            .map(|allocation| allocation.fabric_handle().map(Into::into))
            .collect::<Option<_>>()?;
        let exported = Exported { gpu: gpu.uuid(), handle, extents, fabric_handles };
        exported.covers(&self.range()).then_some(exported)
    }

    /// Copies bytes out of the buffer, and waits for the copy.
    ///
    /// # Safety
    ///
    /// The range must still be valid.
    pub(crate) unsafe fn read(&self, offset: u64, out: &mut [u8], may_block: &MayBlock) -> Result<()> {
        // SAFETY: `at` checks our side, and the other is a slice.
        unsafe { self.copy(self.at(offset, out.len())?, out.as_mut_ptr() as u64, out.len(), may_block) }
    }

    /// Copies bytes into the buffer, and waits for the copy.
    ///
    /// # Safety
    ///
    /// The range must still be valid, and be free to be written.
    pub(crate) unsafe fn write(&self, offset: u64, bytes: &[u8], may_block: &MayBlock) -> Result<()> {
        // SAFETY: `at` checks our side, and the other is a slice.
        unsafe { self.copy(bytes.as_ptr() as u64, self.at(offset, bytes.len())?, bytes.len(), may_block) }
    }

    /// The address at `offset`, if `length` bytes from there lie within the buffer.
    pub(crate) fn at(&self, offset: u64, length: usize) -> Result<u64> {
        if offset.checked_add(length as u64).is_some_and(|end| end <= self.length) {
            return Ok(self.address + offset);
        }
        let message = format!("{length} bytes at offset {offset} are not within a buffer of {}", self.length);
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    /// # Safety
    ///
    /// Both ranges must be valid, and the destination must be free to be written.
    unsafe fn copy(&self, source: u64, destination: u64, length: usize, may_block: &MayBlock) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match self.gpu() {
                Some(gpu) => gpu.copy(source, destination, length as u64, may_block)?,
                None => copy::copy_overlapping(source as *const u8, destination as *mut u8, length),
            }
        }
        Ok(())
    }
}

impl Origin {
    pub(crate) fn of(kind: MemoryKind) -> Self {
        match kind {
            MemoryKind::Device => Self::Plain,
            MemoryKind::Pool => Self::Pool,
            _ => Self::Other,
        }
    }
}

#[inline(always)]
fn needs_no_lookup(address: u64) -> bool {
    !cuda::has_driver() || is_known_to_be_on_host(address)
}

#[inline]
fn is_known_to_be_on_host(address: u64) -> bool {
    process::is_in_main_heap(address) || catalog::was_just_found_on_host(address)
}

fn classify(address: u64, length: u64, may_block: &MayBlock) -> Result<Kind> {
    let Found::Gpu(mut allocation) = catalog::find(address)? else { return Ok(Kind::Host) };
    // A report may cover only part of an allocation. If the buffer is longer, ask the driver for the whole.
    if allocation.range().end < address + length
        && let Found::Gpu(whole) = catalog::find_unreported(address)?
    {
        allocation = whole;
    }
    let gpu = allocation.gpu(may_block)?;
    let mut allocations = Vec::new();
    let is_chunk = |allocation: &GpuAllocation| allocation.attributes.kind == MemoryKind::Vmm;
    loop {
        let Range { start, end } = allocation.range();
        if !allocation.accessible {
            return Err(bad_pointer(format!(
                "the GPU has no access to the chunk at {start:#x}: cuMemSetAccess gives it"
            )));
        }
        let may_go_on = is_chunk(&allocation);
        let is_last = end >= address + length;
        if is_last && allocations.is_empty() {
            return Ok(Kind::Gpu(gpu, allocation));
        }
        allocations.push(allocation);
        if is_last {
            return Ok(Kind::Chunks(Box::new((gpu, allocations))));
        }
        allocation = match may_go_on.then(|| catalog::find_unreported(end)) {
            Some(Ok(Found::Gpu(next))) if is_chunk(&next) && next.range().start == end => next,
            _ => {
                let available = end.saturating_sub(address);
                return Err(bad_pointer(format!(
                    "the buffer claims {length} bytes, but its GPU allocation ends after {available}"
                )));
            }
        };
    }
}

fn bad_pointer(message: String) -> Error {
    Error::new(ErrorKind::BadPointer, message)
}
