//! A `ucp_mem_h`. It belongs to a context, and becomes a region of each core worker that needs it.

use std::ffi::c_uint;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memferry::{Access, Buffer, Memory};
use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};

use super::allocate;
use super::buffer::{Region, RegionBuffer, memory_type_at};
use crate::abi::*;
use crate::context::Context;
use crate::context::workers::{CoreWorker, Exposed};
use crate::ffi::status::{Result, Status};

/// How long unmapping GPU memory waits for peers that can no longer touch it to drop their mappings as well. Only a
/// stopped peer takes that long.
const GPU_RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns a number that identifies a memory handle or a remote key. Unlike an address it is never reused, and never 0.
pub(super) fn next_serial() -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(1);
    SERIALS.fetch_add(1, Relaxed)
}

/// The same memory as a region of each core worker that needs it.
struct Regions {
    buffer: RegionBuffer,
    access: Access,
    /// The random id under which each region is registered, so that all have the same key.
    id: u128,
    by_worker: Mutex<Vec<(Weak<CoreWorker>, Arc<Region>)>>,
}

impl Regions {
    fn region_in(&self, worker: &Arc<CoreWorker>) -> Result<Arc<Region>> {
        let mut regions = self.by_worker.lock();
        if let Some((_, region)) = regions.iter().find(|(owner, _)| owner.as_ptr() == Arc::as_ptr(worker)) {
            return Ok(region.clone());
        }
        regions.retain(|(owner, _)| owner.strong_count() > 0);
        let region = Arc::new(worker.get().register_as(self.id, self.buffer.clone(), self.access)?);
        regions.push((Arc::downgrade(worker), region.clone()));
        Ok(region)
    }
}

impl Exposed for Regions {
    fn register(&self, worker: &Arc<CoreWorker>) -> Result<Vec<u8>> {
        Ok(self.region_in(worker)?.key().to_vec())
    }
}

pub(crate) struct MemoryHandle {
    context: Arc<Context>,
    serial: u64,
    memory: Memory,
    memory_type: c_uint,
    /// Peers may read or write the memory.
    has_remote_access: bool,
    regions: Arc<Regions>,
}

impl MemoryHandle {
    pub(crate) fn new(context: Arc<Context>, params: &Fields<ucp_mem_map_params_t>) -> Result<Self> {
        if params.exported_memh_buffer().is_selected() {
            return Err(Status::unsupported("exported memory handles"));
        }
        let buffer = buffer_for(params)?;
        let memory = buffer.memory();
        let memory_type =
            if memory.is_empty() { UCS_MEMORY_TYPE_HOST } else { memory_type_at(memory.as_ptr())? };
        let remote_access = remote_access_for(params);
        // The core has no region without rights. Memory without remote access is safe because its key is never packed.
        let access = remote_access.unwrap_or(Access::Read);
        let mut id = [0; size_of::<u128>()];
        getrandom(&mut id, GetRandomFlags::empty())?;
        Ok(Self {
            context,
            serial: next_serial(),
            memory,
            memory_type,
            has_remote_access: remote_access.is_some(),
            regions: Arc::new(Regions {
                buffer,
                access,
                id: u128::from_ne_bytes(id),
                by_worker: Mutex::default(),
            }),
        })
    }

    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    pub(crate) fn memory(&self) -> Memory {
        self.memory
    }

    #[inline]
    pub(crate) fn memory_type(&self) -> c_uint {
        self.memory_type
    }

    /// The offset of `bytes` within the mapping, or `None` if the mapping does not contain all of them.
    #[inline]
    pub(crate) fn offset_of(&self, bytes: Memory) -> Option<u64> {
        let offset = bytes.as_ptr().addr().checked_sub(self.memory().as_ptr().addr())?;
        (offset.checked_add(bytes.len())? <= self.memory().len()).then_some(offset as u64)
    }

    /// Returns the memory's region in one worker, and registers it there on first use.
    pub(crate) fn region_in(&self, worker: &Arc<CoreWorker>) -> Result<Arc<Region>> {
        self.regions.region_in(worker)
    }

    /// The core's key, which works through every worker of the context. `None` without remote access.
    pub(super) fn core_key(&self) -> Result<Option<Vec<u8>>> {
        self.has_remote_access
            .then(|| self.context.workers.expose(self.serial, self.regions.clone()))
            .transpose()
    }

    /// Revokes every region, and waits until no peer can touch them, because the program may free the memory next.
    pub(crate) fn unmap(self) {
        self.context.workers.withdraw(self.serial);
        let regions = std::mem::take(&mut *self.regions.by_worker.lock());
        let regions = regions.into_iter().filter_map(|(_, region)| Arc::into_inner(region));
        // All revocations start before the first wait, so that their round trips overlap.
        let revocations: Vec<_> = regions.map(Region::revoke).collect();
        for revocation in revocations {
            // A peer that was stopped in the middle of a copy holds this up, and the core logs which.
            while !revocation.wait_quiesced(Duration::MAX) {}
            if self.memory_type == UCS_MEMORY_TYPE_CUDA {
                let _ = revocation.wait_timeout(GPU_RELEASE_TIMEOUT);
            }
        }
    }
}

/// Wraps or allocates the memory that the parameters of `ucp_mem_map` describe.
fn buffer_for(params: &Fields<ucp_mem_map_params_t>) -> Result<RegionBuffer> {
    let length = params.length().get().ok_or_else(|| Status::invalid("ucp_mem_map needs a length"))?;
    let address = params.address().get().unwrap_or_default();
    let flags = params.flags().get().unwrap_or(0);
    match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
        _ if length == 0 => Ok(RegionBuffer::borrowed(Memory::host(address.cast(), 0))),
        (true, false) => allocate::anywhere(params.memory_type().get(), length),
        (true, true) => allocate::at_address(address, length),
        (false, false) if !address.is_null() => {
            Ok(RegionBuffer::borrowed(Memory::new(address.cast(), length)))
        }
        (false, _) => Err(Status::invalid("without ALLOCATE, ucp_mem_map needs an address, and not FIXED")),
    }
}

fn remote_access_for(params: &Fields<ucp_mem_map_params_t>) -> Option<Access> {
    let allows = |right| params.prot().get().is_none_or(|rights| rights & right != 0);
    // UCX allows atomics on write-only memory. The core's atomics need to read, so here writing implies reading.
    if allows(UCP_MEM_MAP_PROT_REMOTE_WRITE) {
        Some(Access::ReadWrite)
    } else {
        allows(UCP_MEM_MAP_PROT_REMOTE_READ).then_some(Access::Read)
    }
}
