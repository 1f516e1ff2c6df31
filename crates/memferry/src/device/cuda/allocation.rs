//! One of this process's GPU allocations, and how it is exported to peers.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};

use memferry_cuda::{
    Allocator, Context, DeviceMemory, FabricHandle, IpcHandle, Pointee, PoolPointer, buffer_id_at,
};

use super::{CudaDevice, fabric};
use crate::error::Result;
use crate::protocol::export::{Extent, Handle};
use crate::protocol::placement::Handles;
use crate::sys::blocking::MayBlock;
use crate::{Attributes, Error, ErrorKind, Export, MemoryKind};

/// A plain, pool or managed allocation, or one VMM chunk.
pub(crate) struct GpuAllocation {
    pub(crate) attributes: Attributes,
    /// False for a VMM chunk that its GPU would fault on.
    pub(crate) accessible: bool,
    /// The context whose destruction frees the allocation, if there is one.
    pub(crate) owner: Option<&'static Context>,
    /// The driver's description. `None` if the allocation was reported, and the driver was not asked.
    described: Option<DeviceMemory>,
    handle: OnceLock<(Extent, Handle)>,
    fabric_handle: OnceLock<FabricHandle>,
    /// The handle has been given to a peer.
    is_exported: AtomicBool,
}

impl GpuAllocation {
    /// An allocation that the driver has described.
    pub(crate) fn described(attributes: Attributes, memory: DeviceMemory) -> Result<Self> {
        let owner = memory.owner.context().map_err(Error::cuda)?;
        Ok(Self::new(attributes, owner, Some(memory)))
    }

    /// An allocation in a primary context, known only from the application's report.
    pub(crate) fn reported(attributes: Attributes, primary: &'static Context) -> Self {
        Self::new(attributes, Some(primary), None)
    }

    fn new(attributes: Attributes, owner: Option<&'static Context>, described: Option<DeviceMemory>) -> Self {
        Self {
            attributes,
            accessible: described.as_ref().is_none_or(|memory| memory.accessible),
            owner,
            described,
            handle: OnceLock::new(),
            fabric_handle: OnceLock::new(),
            is_exported: AtomicBool::new(false),
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.attributes.range.start as u64..self.attributes.range.end as u64
    }

    /// The context in which to work on the allocation. Memory that has none uses the primary context, which lives
    /// longest.
    pub(crate) fn gpu(&self, may_block: &MayBlock) -> Result<CudaDevice> {
        let primary = || Context::primary(self.attributes.gpu.unwrap_or(0) as i32).map_err(Error::cuda);
        let context = self.owner.map_or_else(primary, Ok)?;
        fabric::examine_if_needed(context, may_block);
        Ok(CudaDevice(context))
    }

    /// The extent by which peers know the allocation, or `None` if it has never been exported.
    pub(crate) fn extent(&self) -> Option<Extent> {
        self.handle.get().filter(|_| self.is_exported.load(Relaxed)).map(|(extent, _)| *extent)
    }

    /// The kinds of handle that the allocation supports, whether or not they have been fetched.
    pub(crate) fn handles(&self) -> Handles {
        let mut handles = Handles::of(self.attributes.export);
        handles.descriptor |=
            handles.fabric && self.described.as_ref().is_some_and(|memory| memory.exportable);
        handles
    }

    /// Whether the allocation can be exported, and the driver has not yet given the handles for that.
    #[inline]
    pub(crate) fn lacks_handles(&self) -> bool {
        match self.attributes.export {
            None => false,
            Some(Export::Fabric) => self.fabric_handle.get().is_none(),
            Some(_) => self.handle.get().is_none(),
        }
    }

    /// Asks the driver for the handles, unless they are cached. A failure is not cached, so the next call asks again.
    #[inline]
    pub(crate) fn fetch_handles(&self, gpu: CudaDevice, may_block: &MayBlock) {
        if self.lacks_handles()
            && let Err(error) = self.ask_for_handles(gpu, may_block)
        {
            log!(DEBUG, "cannot export GPU memory: {error}");
        }
    }

    #[cold]
    fn ask_for_handles(&self, CudaDevice(context): CudaDevice, _: &MayBlock) -> memferry_cuda::Result<()> {
        // The bounds come from the driver, because a report may cover only a part of the allocation.
        let memory = match &self.described {
            Some(memory) => Some(memory.clone()),
            None => DeviceMemory::containing(self.range().start)?,
        };
        let Some(memory) = memory.filter(|memory| memory.exportable || memory.on_fabric) else {
            return Ok(());
        };
        let handle = match memory.allocator {
            Allocator::Vmm => Handle::Chunks { window: memory.reservation.clone() },
            Allocator::Pool => Handle::Pool(PoolPointer::of(context, &memory)?.0),
            _ => Handle::Ipc(IpcHandle::of(context, memory.range.start)?.0),
        };
        let Range { start: base, end } = memory.range;
        let _ = self.handle.set((Extent { name: name_of(memory.buffer_id), base, size: end - base }, handle));
        if memory.on_fabric {
            let _entered = context.enter();
            let _ = self.fabric_handle.set(memory.fabric_handle()?);
        }
        Ok(())
    }

    /// The extent and handle to give to a peer, or `None` if [`fetch_handles`](Self::fetch_handles) got none. From then
    /// on the allocation counts as exported.
    pub(crate) fn export(&self) -> Option<&(Extent, Handle)> {
        self.handle.get().inspect(|_| self.is_exported.store(true, Relaxed))
    }

    pub(crate) fn fabric_handle(&self) -> Option<[u8; 64]> {
        self.fabric_handle.get().map(|handle| handle.0)
    }
}

/// Describes what the driver found at an address.
pub(crate) fn attributes_of(address: u64, pointee: &Pointee) -> Result<Attributes> {
    match pointee {
        Pointee::Pageable => Ok(Attributes::new(MemoryKind::Host).within(&(address..address))),
        Pointee::Pinned(range, _) => Ok(Attributes::new(MemoryKind::Pinned).within(range)),
        Pointee::Device(memory) => Ok(attributes_of_device_memory(memory)),
        Pointee::Hole => Err(Error::new(
            ErrorKind::BadPointer,
            format!("{address:#x} is in a CUDA address reservation, but nothing is mapped there"),
        )),
    }
}

fn attributes_of_device_memory(memory: &DeviceMemory) -> Attributes {
    let (kind, export) = match memory.allocator {
        Allocator::Plain => (MemoryKind::Device, Export::IpcHandle),
        Allocator::Vmm => (MemoryKind::Vmm, Export::Descriptor),
        Allocator::Pool => (MemoryKind::Pool, Export::Descriptor),
        Allocator::Managed => (MemoryKind::Managed, Export::Descriptor),
    };
    let export = if memory.on_fabric { Some(Export::Fabric) } else { memory.exportable.then_some(export) };
    let gpu = Some(memory.ordinal as u32);
    Attributes { gpu, export, registrable: memory.registrable, ..Attributes::new(kind) }.within(&memory.range)
}

impl Handles {
    pub(crate) fn of(export: Option<Export>) -> Self {
        let is = |kind| export == Some(kind);
        Self { ipc: is(Export::IpcHandle), descriptor: is(Export::Descriptor), fabric: is(Export::Fabric) }
    }
}

/// The name under which an allocation is exported. A buffer id is a counter, but this hash of it cannot be guessed, so
/// knowing it proves that a peer was shown the memory.
fn name_of(buffer_id: u64) -> u64 {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SECRET.hash_one(buffer_id)
}

/// Whether the extent's address still holds the allocation that was exported under its name.
pub(crate) fn is_allocated(extent: &Extent) -> bool {
    buffer_id_at(extent.base).map(name_of) == Some(extent.name)
}

/// The file descriptor of a VMM chunk, or of an allocation's pool. The error is a cause to show the user.
pub(crate) fn descriptor_of(extent: &Extent, _: &MayBlock) -> Result<OwnedFd, String> {
    let memory = DeviceMemory::containing(extent.base).map_err(|error| error.to_string())?;
    let memory =
        memory.filter(|memory| name_of(memory.buffer_id) == extent.name).ok_or("it has been freed")?;
    memory.descriptor().map_err(|error| error.to_string())
}
