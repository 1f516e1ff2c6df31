//! What the driver knows about an address. None of this needs a context or initialises CUDA.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use crate::driver::{HANDLE_DESCRIPTOR, HANDLE_FABRIC, Handle, Location, loaded};
use crate::{Context, FabricHandle, Result, driver};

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

const MEMORY_TYPE_DEVICE: u64 = 2;

/// What an address points to.
#[derive(Clone, Debug)]
pub enum Pointee {
    /// Nothing that the driver knows, so ordinary host memory if anything.
    Pageable,
    /// A VMM reservation, where nothing is mapped.
    Hole,
    /// Page-locked host memory.
    Pinned(Range<u64>, Owner),
    /// Memory that only a GPU should work on.
    Device(DeviceMemory),
}

/// The context that memory belongs to and dies with, if any.
#[derive(Clone, Copy, Debug)]
pub struct Owner(Handle);

impl Owner {
    /// The driver must have named it just now.
    pub fn context(self) -> Result<Option<&'static Context>> {
        (self.0 != 0).then(|| Context::adopt(driver()?, self.0)).transpose()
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
    /// Where it came from.
    pub allocator: Allocator,
    /// Of its GPU.
    pub ordinal: i32,
    /// Its addresses.
    pub range: Range<u64>,
    /// The addresses reserved around a VMM chunk. For the rest it is `range`.
    pub reservation: Range<u64>,
    /// Never reused in this process, unlike the address.
    pub buffer_id: u64,
    /// Whether another process can map it: plain memory by a handle, the rest by a descriptor.
    pub exportable: bool,
    /// Whether it was created for export by a fabric handle.
    pub on_fabric: bool,
    /// Whether a network card can register it.
    pub registrable: bool,
    /// False for a VMM chunk that its GPU has not been given access to.
    pub accessible: bool,
    /// Pool and VMM memory have none.
    pub owner: Owner,
    pool: Handle,
}

impl Pointee {
    /// Asks the driver, if there is one and the application has initialised it.
    pub fn at(address: u64) -> Result<Self> {
        const ASKED: [c_int; 13] = [
            CONTEXT,
            MEMORY_TYPE,
            BUFFER_ID,
            IS_MANAGED,
            DEVICE_ORDINAL,
            IS_LEGACY_IPC_CAPABLE,
            RANGE_START,
            RANGE_SIZE,
            ALLOWED_HANDLE_TYPES,
            IS_RDMA_CAPABLE,
            POOL,
            MAPPING_SIZE,
            MAPPING_BASE,
        ];
        let Ok(driver) = loaded() else { return Ok(Self::Pageable) };
        let mut values = [0u64; ASKED.len()];
        let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // SAFETY: no attribute is wider than its value. CUDA is little-endian, so a narrower one reads right.
        if !unsafe { driver.query_pointer(ASKED, places, address)? } {
            return Ok(Self::Pageable);
        }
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
            rdma,
            pool,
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
        // The CPU may have no access to a chunk that lies on the host, so a GPU that has works on it.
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

/// The buffer id of the allocation at an address, which is the cheapest thing to ask about it.
pub fn buffer_id_at(address: u64) -> Option<u64> {
    let mut id = 0u64;
    // SAFETY: a buffer id has 64 bits.
    unsafe { loaded().as_ref().ok()?.cuPointerGetAttribute((&raw mut id).cast(), BUFFER_ID, address).ok()? };
    (id != 0).then_some(id)
}

impl DeviceMemory {
    /// The GPU allocation that `address` lies in, if any.
    pub fn containing(address: u64) -> Result<Option<Self>> {
        Ok(if let Pointee::Device(memory) = Pointee::at(address)? { Some(memory) } else { None })
    }

    /// The context in which to work on it: its owner, or else its GPU's primary one.
    pub fn context(&self) -> Result<&'static Context> {
        self.owner.context()?.map_or_else(|| Context::primary(self.ordinal), Ok)
    }

    /// What another process needs to map this chunk, or this allocation's pool.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        let mut descriptor: c_int = -1;
        // SAFETY: a descriptor is an int, and this one is new.
        unsafe {
            self.export((&raw mut descriptor).cast(), HANDLE_DESCRIPTOR)?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    /// The same, for a process that may be on another host.
    pub fn fabric_handle(&self) -> Result<FabricHandle> {
        let mut handle = FabricHandle([0; 64]);
        // SAFETY: the place has the type for that kind.
        unsafe { self.export((&raw mut handle).cast(), HANDLE_FABRIC)? };
        Ok(handle)
    }

    unsafe fn export(&self, place: *mut c_void, kind: c_int) -> Result<()> {
        let (driver, mut chunk) = (driver()?, 0);
        // SAFETY: the caller vouches for the place, `chunk` is writable, and the driver validates the rest.
        unsafe {
            if self.allocator == Allocator::Pool {
                return driver.cuMemPoolExportToShareableHandle(place, self.pool, kind, 0);
            }
            driver.cuMemRetainAllocationHandle(&mut chunk, self.range.start)?;
            let exported = driver.cuMemExportToShareableHandle(place, chunk, kind, 0);
            let _ = driver.cuMemRelease(chunk);
            exported
        }
    }
}
