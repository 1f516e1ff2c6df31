//! One of this process's GPU allocations, and how it is exported to peers.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::OwnedFd;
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
    exported: OnceLock<(Extent, Handle)>,
    fabric_handle: OnceLock<FabricHandle>,
}

impl GpuAllocation {
    pub(crate) fn described(attributes: Attributes, memory: DeviceMemory) -> Result<Self> {
        let (accessible, owner) = (memory.accessible, memory.owner.context().map_err(Error::cuda)?);
        Ok(Self {
            attributes,
            accessible,
            owner,
            described: Some(memory),
            exported: OnceLock::new(),
            fabric_handle: OnceLock::new(),
        })
    }

    pub(crate) fn reported(attributes: Attributes, primary: &'static Context) -> Self {
        Self {
            attributes,
            accessible: true,
            owner: Some(primary),
            described: None,
            exported: OnceLock::new(),
            fabric_handle: OnceLock::new(),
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
        self.exported.get().map(|(extent, _)| *extent)
    }

    pub(crate) fn handles(&self) -> Handles {
        let mut handles = Handles::of(self.attributes.export);
        handles.descriptor |=
            handles.fabric && self.described.as_ref().is_some_and(|memory| memory.exportable);
        handles
    }

    fn described_by_driver(&self) -> Option<DeviceMemory> {
        self.described.clone().or_else(|| DeviceMemory::containing(self.range().start).ok()?)
    }

    pub(crate) fn fabric_handle(&self, gpu: CudaDevice) -> Option<[u8; 64]> {
        if self.fabric_handle.get().is_none() {
            let _entered = gpu.0.enter();
            let _ = self
                .fabric_handle
                .set(self.described_by_driver()?.fabric_handle().inspect_err(log_failure).ok()?);
        }
        self.fabric_handle.get().map(|handle| handle.0)
    }

    /// Exports the allocation, and caches the result. The bounds come from the driver, because a report may cover only
    /// a part.
    pub(crate) fn export(&self, CudaDevice(context): CudaDevice) -> Option<&(Extent, Handle)> {
        if self.exported.get().is_none() {
            let memory = self.described_by_driver().filter(|memory| memory.exportable || memory.on_fabric)?;
            let handle = match memory.allocator {
                Allocator::Vmm => Ok(Handle::Chunks { window: memory.reservation.clone() }),
                Allocator::Pool => PoolPointer::of(context, &memory).map(|data| Handle::Pool(data.0)),
                _ => IpcHandle::of(context, memory.range.start).map(|handle| Handle::Ipc(handle.0)),
            };
            let handle = handle.inspect_err(log_failure).ok()?;
            let Range { start: base, end } = memory.range;
            let _ = self
                .exported
                .set((Extent { name: name_of(memory.buffer_id), base, size: end - base }, handle));
        }
        self.exported.get()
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

fn log_failure(error: &memferry_cuda::Error) {
    log!(DEBUG, "cannot export GPU memory: {error}");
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
