//! A `ucp_mem_h`. It belongs to a context, and becomes a region of each core worker that needs it.

use std::ffi::c_uint;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memferry::{Access, Buffer, Memory};
use parking_lot::Mutex;

use super::allocate;
use super::buffer::{Region, RegionBuffer, memory_type_at};
use crate::abi::*;
use crate::context::Context;
use crate::context::workers::CoreWorker;
use crate::ffi::status::{Result, Status};

/// How long unmapping GPU memory waits for peers that can no longer touch it to drop their mappings as well. Only a
/// stopped peer takes that long.
const GPU_RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns a number that identifies a memory handle or a remote key. Unlike an address it is never reused, and never 0.
pub(super) fn next_serial() -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(1);
    SERIALS.fetch_add(1, Relaxed)
}

pub(crate) struct MemoryHandle {
    context: Arc<Context>,
    serial: u64,
    buffer: RegionBuffer,
    memory_type: c_uint,
    /// What peers may do with the memory. `None` if they may neither read nor write it.
    remote_access: Option<Access>,
    regions: Mutex<Vec<(Weak<CoreWorker>, Arc<Region>)>>,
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
        Ok(Self {
            context,
            serial: next_serial(),
            buffer,
            memory_type,
            remote_access: remote_access_for(params),
            regions: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    pub(crate) fn memory(&self) -> Memory {
        self.buffer.memory()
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
        let mut regions = self.regions.lock();
        if let Some((_, region)) = regions.iter().find(|(owner, _)| owner.as_ptr() == Arc::as_ptr(worker)) {
            return Ok(region.clone());
        }
        regions.retain(|(owner, _)| owner.strong_count() > 0);
        // The core has no region without rights. Memory without remote access is safe because its key is never packed.
        let access = self.remote_access.unwrap_or(Access::Read);
        let region = Arc::new(worker.get().register(self.buffer.clone(), access)?);
        regions.push((Arc::downgrade(worker), region.clone()));
        Ok(region)
    }

    /// The core's key for each worker that a peer might reach the memory through. Empty without remote access.
    pub(super) fn core_keys(&self) -> Result<Vec<Vec<u8>>> {
        if self.remote_access.is_none() {
            return Ok(Vec::new());
        }
        self.context.workers.map_for_key(|worker| Ok(self.region_in(worker)?.key().to_vec()))
    }

    /// Revokes every region, and waits until no peer can touch them, because the program may free the memory next.
    pub(crate) fn unmap(self) {
        let regions = self.regions.into_inner().into_iter().filter_map(|(_, region)| Arc::into_inner(region));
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
    match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
        (true, true) => Some(Access::ReadWrite),
        (true, false) => Some(Access::Read),
        (false, true) => Some(Access::Write),
        (false, false) => None,
    }
}
