//! What the driver knows about an address. None of this needs a context or initialises CUDA.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::{HANDLE_DESCRIPTOR, HANDLE_FABRIC, Handle, Location, loaded};
use crate::{Context, Driver, FabricHandle, Result, driver};

const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const DEVICE_ORDINAL: c_int = 9;
const IS_LEGACY_IPC_CAPABLE: c_int = 10;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const ALLOWED_HANDLE_TYPES: c_int = 14;
const IS_RDMA_CAPABLE: c_int = 15;
const POOL: c_int = 17;
const MAPPING_SIZE: c_int = 18;
const MAPPING_BASE: c_int = 19;

/// The last three are not among those that the header of CUDA 12.0 lists for `cuPointerGetAttributes`.
const ATTRIBUTES: [c_int; 13] = [
    CONTEXT,
    MEMORY_TYPE,
    BUFFER_ID,
    IS_MANAGED,
    DEVICE_ORDINAL,
    IS_LEGACY_IPC_CAPABLE,
    RANGE_START,
    RANGE_SIZE,
    ALLOWED_HANDLE_TYPES,
    POOL,
    IS_RDMA_CAPABLE,
    MAPPING_SIZE,
    MAPPING_BASE,
];
const PROMISED_ATTRIBUTES: usize = 10;

const MEMORY_TYPE_DEVICE: u64 = 2;

/// What an address points to.
#[derive(Clone, Debug)]
pub enum Pointee {
    /// An address that the driver does not know. If it is valid, it is pageable host memory.
    Pageable,
    /// A part of a VMM reservation where nothing is mapped.
    Hole,
    /// Page-locked host memory.
    Pinned(Range<u64>, Owner),
    /// Memory that only a GPU should work on.
    Device(DeviceMemory),
}

/// The context that memory belongs to and dies with, if any.
#[derive(Clone, Copy, Debug)]
pub struct Owner(pub(crate) Handle);

impl Owner {
    /// The owning context. Call this right after the pointer query, because the handle dangles once the context
    /// is destroyed.
    pub fn context(self) -> Result<Option<&'static Context>> {
        (self.0 != 0).then(|| Context::from_handle(driver()?, self.0)).transpose()
    }
}

/// The driver's ways to allocate GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// `cuMemAlloc`, which is `cudaMalloc`. Device globals and IPC mappings look the same.
    Plain,
    /// `cuMemAllocAsync`.
    Pool,
    /// `cuMemCreate` and `cuMemMap`.
    Vmm,
    /// `cuMemAllocManaged`.
    Managed,
}

impl std::fmt::Display for Allocator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Plain => "device",
            Self::Pool => "pool",
            Self::Vmm => "vmm",
            Self::Managed => "managed",
        })
    }
}

/// An allocation in GPU memory. Each chunk of a VMM range is one.
#[derive(Clone, Debug)]
pub struct DeviceMemory {
    /// The allocator that made it.
    pub allocator: Allocator,
    /// The ordinal of the GPU that holds it.
    pub ordinal: i32,
    /// The allocation's address range.
    pub range: Range<u64>,
    /// The reservation that contains a VMM chunk. For other allocators it equals `range`.
    pub reservation: Range<u64>,
    /// The driver's id for the allocation. Unlike the address, it is never reused in this process.
    pub buffer_id: u64,
    /// Whether another process can map it: plain memory by an IPC handle, pool and VMM memory by a descriptor.
    pub exportable: bool,
    /// Whether it was created for export by a fabric handle.
    pub on_fabric: bool,
    /// Whether a NIC can register it for GPUDirect RDMA.
    pub registrable: bool,
    /// False for a VMM chunk that its GPU has not been given access to.
    pub accessible: bool,
    /// The owning context. Pool and VMM memory have none.
    pub owner: Owner,
    pool: Handle,
}

impl Pointee {
    /// Classifies an address. Without a driver, or before the application has initialised CUDA, every address
    /// is pageable.
    pub fn at(address: u64) -> Result<Self> {
        let Ok(driver) = loaded() else { return Ok(Self::Pageable) };
        let Some(values) = attributes_at(driver, address)? else { return Ok(Self::Pageable) };
        let [
            context,
            kind,
            buffer_id,
            managed,
            ordinal,
            ipc,
            start,
            size,
            handles,
            pool,
            rdma,
            chunk_size,
            chunk,
        ] = values;
        let (reservation, ordinal) = (start..start + size, (ordinal as i32).max(0));
        if buffer_id == 0 {
            return Ok(if reservation.contains(&address) { Self::Hole } else { Self::Pageable });
        }
        let owner = Owner(context as Handle);
        let has_descriptor = handles & HANDLE_DESCRIPTOR as u64 != 0;
        let (allocator, exportable) = match (managed, pool, context) {
            (1.., _, _) => (Allocator::Managed, false),
            (_, 1.., _) => (Allocator::Pool, has_descriptor),
            (_, _, 0) => (Allocator::Vmm, has_descriptor),
            _ => (Allocator::Plain, ipc != 0),
        };
        let (mut range, mut accessible) = (reservation.clone(), true);
        if allocator == Allocator::Vmm {
            let mut flags = 0;
            // SAFETY: the pointers are to a local and a temporary.
            let asked = unsafe { driver.cuMemGetAccess(&mut flags, &Location::gpu(ordinal), address) };
            (range, accessible) = (chunk..chunk + chunk_size, asked.is_err() || flags != 0);
        }
        // A VMM chunk in host memory may be inaccessible to the CPU. If a GPU has access to it, treat it as
        // device memory.
        let is_for_gpu = allocator == Allocator::Managed || (allocator == Allocator::Vmm && accessible);
        if kind != MEMORY_TYPE_DEVICE && !is_for_gpu {
            return Ok(Self::Pinned(range, owner));
        }
        Ok(Self::Device(DeviceMemory {
            allocator,
            ordinal,
            range,
            reservation,
            buffer_id,
            exportable,
            on_fabric: matches!(allocator, Allocator::Pool | Allocator::Vmm)
                && handles & HANDLE_FABRIC as u64 != 0,
            registrable: rdma != 0,
            accessible,
            owner,
            pool: pool as Handle,
        }))
    }
}

/// The values of [`ATTRIBUTES`], or `None` if CUDA is not initialised.
///
/// Driver 580 answers them all in one call. A driver that refuses is from then on asked only for those that its header
/// lists, and for the rest one by one.
fn attributes_at(driver: &Driver, address: u64) -> Result<Option<[u64; ATTRIBUTES.len()]>> {
    static HAS_REFUSED: AtomicBool = AtomicBool::new(false);
    if !HAS_REFUSED.load(Relaxed)
        && let Ok(values) = query(driver, ATTRIBUTES.len(), address)
    {
        return Ok(values);
    }
    let Some(mut values) = query(driver, PROMISED_ATTRIBUTES, address)? else { return Ok(None) };
    HAS_REFUSED.store(true, Relaxed);
    let [context, kind, buffer_id, managed, .., pool, rdma, chunk_size, chunk] = &mut values;
    let has_no_owner = (*context, *managed, *pool) == (0, 0, 0);
    if *kind == MEMORY_TYPE_DEVICE {
        // Without an answer, `cudaMalloc` memory is assumed to be registrable. If it is not, registering it fails.
        let is_plain = *context != 0 && (*managed, *pool) == (0, 0);
        *rdma = attribute_at(driver, IS_RDMA_CAPABLE, address).unwrap_or(is_plain.into());
    }
    if *buffer_id != 0 && has_no_owner {
        *chunk_size = attribute_at(driver, MAPPING_SIZE, address)?;
        *chunk = attribute_at(driver, MAPPING_BASE, address)?;
    }
    Ok(Some(values))
}

/// Asks for the first `count` of [`ATTRIBUTES`] in one call. The other values are 0.
fn query(driver: &Driver, count: usize, address: u64) -> Result<Option<[u64; ATTRIBUTES.len()]>> {
    let mut values = [0u64; ATTRIBUTES.len()];
    let outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: no attribute is wider than 64 bits. CUDA is little-endian, so a narrower one reads correctly
    // from a zeroed value.
    let is_initialised = unsafe { driver.query_pointer(&ATTRIBUTES[..count], &outputs, address)? };
    Ok(is_initialised.then_some(values))
}

pub(crate) fn attribute_at(driver: &Driver, attribute: c_int, address: u64) -> Result<u64> {
    let mut value = 0u64;
    // SAFETY: as in `query`.
    unsafe { driver.cuPointerGetAttribute((&raw mut value).cast(), attribute, address)? };
    Ok(value)
}

/// The buffer id of the allocation at an address. This is the cheapest query that the driver has about a
/// pointer.
pub fn buffer_id_at(address: u64) -> Option<u64> {
    attribute_at(loaded().as_ref().ok()?, BUFFER_ID, address).ok().filter(|&id| id != 0)
}

impl DeviceMemory {
    /// The GPU allocation that `address` lies in, if any.
    pub fn containing(address: u64) -> Result<Option<Self>> {
        Ok(if let Pointee::Device(memory) = Pointee::at(address)? { Some(memory) } else { None })
    }

    /// The context in which to work on this memory: its owner, or else its GPU's primary context.
    pub fn context(&self) -> Result<&'static Context> {
        self.owner.context()?.map_or_else(|| Context::primary(self.ordinal), Ok)
    }

    /// Exports this chunk, or this allocation's pool, as a descriptor that another process can import.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        let mut descriptor: c_int = -1;
        // SAFETY: a descriptor is an int, and this one is new.
        unsafe {
            self.export((&raw mut descriptor).cast(), HANDLE_DESCRIPTOR)?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    /// Exports this chunk or pool as a fabric handle, which a process on another host can import too.
    pub fn fabric_handle(&self) -> Result<FabricHandle> {
        let mut handle = FabricHandle([0; 64]);
        // SAFETY: the output has the type that this kind of handle needs.
        unsafe { self.export((&raw mut handle).cast(), HANDLE_FABRIC)? };
        Ok(handle)
    }

    /// # Safety
    ///
    /// `output` must be writable, and have the type of this kind of handle.
    unsafe fn export(&self, output: *mut c_void, kind: c_int) -> Result<()> {
        let driver = driver()?;
        let mut chunk = 0;
        // SAFETY: the caller vouches for `output`, `chunk` is writable, and the driver validates the rest.
        unsafe {
            if self.allocator == Allocator::Pool {
                return driver.cuMemPoolExportToShareableHandle(output, self.pool, kind, 0);
            }
            driver.cuMemRetainAllocationHandle(&mut chunk, self.range.start)?;
            let exported = driver.cuMemExportToShareableHandle(output, chunk, kind, 0);
            let _ = driver.cuMemRelease(chunk);
            exported
        }
    }
}
