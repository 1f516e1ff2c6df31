//! Mapped memory. It belongs to a context, and becomes a region of each worker that needs it.

use std::any::Any;
use std::ffi::c_uint;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memferry::{Access, Attributes, Buffer, Memory, MemoryKind, SharedBuffer};
use memferry_cuda::{Allocation, Allocator};
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::abi::*;
use crate::context::{Context, ContextHandle, Member};
use crate::ffi::{File, Handle, Out, Text, quietly, status_of};
use crate::status::{Result, Status};

/// How long unmapping waits for peers to let go. Only a stopped one takes that long, and the core then names it.
const PATIENCE: Duration = Duration::from_secs(3);

type Owner = Arc<dyn Any + Send + Sync>;
pub(crate) type Region = memferry::Region<Lent>;

/// Memory of the program's, or what we allocated for it.
#[derive(Clone)]
pub(crate) struct Lent {
    memory: Memory,
    _owner: Option<Owner>,
}

impl Lent {
    pub(crate) fn by_the_program(memory: Memory) -> Self {
        Self { memory, _owner: None }
    }
}

// SAFETY: the owner keeps the memory, or else UCP's contract has the program do so.
unsafe impl Buffer for Lent {
    fn memory(&self) -> Memory {
        self.memory
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory)
    }
}

/// Pages at an address that the program chose.
struct Fixed(Memory);

impl Drop for Fixed {
    fn drop(&mut self) {
        // SAFETY: they are ours, and no region has them any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast_mut().cast(), self.0.len()) };
    }
}

pub(crate) struct Mapped {
    pub(crate) context: Arc<Context>,
    /// Unlike its address, this is never another's.
    pub(crate) serial: u64,
    lent: Lent,
    pub(crate) memory_type: c_uint,
    /// `None` if peers may do nothing.
    pub(crate) access: Option<Access>,
    regions: Mutex<Vec<(Weak<Member>, Arc<Region>)>>,
}

pub(crate) fn fresh_serial() -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(1);
    SERIALS.fetch_add(1, Relaxed)
}

pub(crate) fn memory_type_at(address: *const u8) -> Result<c_uint> {
    Ok(match Attributes::of(address)?.kind {
        MemoryKind::Host | MemoryKind::Pinned => UCS_MEMORY_TYPE_HOST,
        MemoryKind::Managed => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_CUDA,
    })
}

impl Mapped {
    fn new(context: Arc<Context>, params: &Fields<ucp_mem_map_params_t>) -> Result<Self> {
        if params.exported_memh_buffer().is_selected() {
            return Err(Status::unsupported("exported memory handles"));
        }
        let length = params.length().get().ok_or_else(|| Status::invalid("ucp_mem_map needs a length"))?;
        let (address, flags) =
            (params.address().get().unwrap_or_default(), params.flags().get().unwrap_or(0));
        let lent = match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            _ if length == 0 => Lent::by_the_program(Memory::host(address.cast(), 0)),
            (true, false) => allocate(params.memory_type().get(), length)?,
            (true, true) => allocate_at(address, length)?,
            (false, false) if !address.is_null() => Lent::by_the_program(Memory::new(address.cast(), length)),
            (false, _) => {
                return Err(Status::invalid("without ALLOCATE, ucp_mem_map needs an address, and not FIXED"));
            }
        };
        let allows = |right| params.prot().get().is_none_or(|rights| rights & right != 0);
        let access = match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
            (true, true) => Some(Access::ReadWrite),
            (true, false) => Some(Access::Read),
            (false, true) => Some(Access::Write),
            (false, false) => None,
        };
        let memory_type =
            if length == 0 { UCS_MEMORY_TYPE_HOST } else { memory_type_at(lent.memory.as_ptr())? };
        Ok(Self { context, serial: fresh_serial(), lent, memory_type, access, regions: Mutex::default() })
    }

    pub(crate) fn memory(&self) -> Memory {
        self.lent.memory
    }

    /// Where these bytes start in it, if it has them all.
    #[inline]
    pub(crate) fn offset_of(&self, bytes: Memory) -> Option<u64> {
        let offset = bytes.as_ptr().addr().checked_sub(self.memory().as_ptr().addr())?;
        (offset.checked_add(bytes.len())? <= self.memory().len()).then_some(offset as u64)
    }

    pub(crate) fn region_in(&self, member: &Arc<Member>) -> Result<Arc<Region>> {
        let mut regions = self.regions.lock();
        if let Some((_, region)) = regions.iter().find(|(owner, _)| owner.as_ptr() == Arc::as_ptr(member)) {
            return Ok(region.clone());
        }
        regions.retain(|(owner, _)| owner.strong_count() > 0);
        let region = Arc::new(member.core.register(self.lent.clone(), self.access.unwrap_or(Access::Read))?);
        regions.push((Arc::downgrade(member), region.clone()));
        Ok(region)
    }

    /// The program will free the memory next, so peers must have let go of it.
    fn unmap(self) {
        let regions = self.regions.into_inner().into_iter().filter_map(|(_, region)| Arc::into_inner(region));
        for revocation in regions.map(Region::revoke).collect::<Vec<_>>() {
            let _ = revocation.wait_timeout(PATIENCE);
        }
    }
}

fn no_memory(length: usize, cause: impl std::fmt::Display) -> Status {
    Status::because(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {length} bytes: {cause}"))
}

/// On the host, peers can map it. On a GPU, it is on that of the caller's context.
fn allocate(memory_type: Option<c_uint>, length: usize) -> Result<Lent> {
    let allocator = match memory_type {
        Some(UCS_MEMORY_TYPE_CUDA) => Allocator::Plain,
        Some(UCS_MEMORY_TYPE_CUDA_MANAGED) => Allocator::Managed,
        // The code for an unknown type differs between releases.
        _ => {
            let buffer = SharedBuffer::new(length).map_err(|cause| no_memory(length, cause))?;
            return Ok(Lent { memory: buffer.memory(), _owner: Some(Arc::new(buffer)) });
        }
    };
    let context = memferry_cuda::Context::any().map_or_else(|| memferry_cuda::Context::primary(0), Ok);
    let allocation = context.and_then(|context| Allocation::new(context, allocator, length));
    let allocation = allocation.map_err(|cause| no_memory(length, cause))?;
    Ok(Lent { memory: Memory::new(allocation.address() as _, length), _owner: Some(Arc::new(allocation)) })
}

fn allocate_at(address: Pointer, length: usize) -> Result<Lent> {
    if address.is_null() || !address.addr().is_multiple_of(rustix::param::page_size()) {
        return Err(Status::invalid("UCP_MEM_MAP_FIXED needs an address that starts a page"));
    }
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: the program asks for whatever is there to be replaced.
    unsafe { mmap_anonymous(address, length, rights, flags) }.map_err(|cause| no_memory(length, cause))?;
    let memory = Memory::host(address.cast(), length);
    Ok(Lent { memory, _owner: Some(Arc::new(Fixed(memory))) })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(
    context: ContextHandle,
    params: Fields<ucp_mem_map_params_t>,
    out: Out<Handle<Mapped>>,
) -> Status {
    status_of(|| Mapped::new(Arc::clone(&context), &params).map(|mapped| out.set(Handle::boxed(mapped))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Pointer, mapped: Handle<Mapped>) -> Status {
    // SAFETY: the program gives back what `ucp_mem_map` gave it.
    quietly(|| unsafe { mapped.into_box() }.map_or((), |mapped| mapped.unmap()));
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(mapped: Handle<Mapped>, attributes: Fields<ucp_mem_attr_t>) -> Status {
    status_of(|| {
        attributes.address().set(mapped.memory().as_ptr().cast_mut().cast());
        attributes.length().set(mapped.memory().len());
        attributes.mem_type().set(mapped.memory_type);
        Ok(())
    })
}

/// The advice is about pinning, and nothing is pinned.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Pointer,
    mapped: Handle<Mapped>,
    params: Fields<ucp_mem_advise_params_t>,
) -> Status {
    status_of(|| {
        let range = params.address().get().zip(params.length().get());
        let within =
            range.and_then(|(address, length)| mapped.offset_of(Memory::new(address.cast(), length)));
        within.map(drop).ok_or_else(|| Status::invalid("ucp_mem_advise needs a range within the mapping"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(request: Text, _context: Pointer, file: File) {
    quietly(|| {
        let request = request.get().unwrap_or_default();
        let source = match request.split_once(',').map(|(_, kind)| kind) {
            Some("cuda") => "cuMemAlloc, which peers on this host map by CUDA IPC",
            Some("cuda-managed") => "cuMemAllocManaged, which is staged on the GPU",
            _ => "a memfd, which peers on this host map",
        };
        file.print(&format!("#\n# UCP memory allocation\n#\n#  {request} would come from {source}\n#\n"));
    });
}
