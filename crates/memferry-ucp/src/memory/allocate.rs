//! The memory behind `UCP_MEM_MAP_ALLOCATE`.

use std::ffi::c_uint;
use std::fmt::Display;
use std::ptr::NonNull;

use memferry::{Buffer, Memory, SharedBuffer};
use memferry_cuda::{Allocation, Allocator, Context};

use super::buffer::RegionBuffer;
use crate::abi::*;
use crate::ffi::status::{Result, Status};

fn no_memory(length: usize, cause: impl Display) -> Status {
    Status::because(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {length} bytes: {cause}"))
}

/// Allocates memory of a `ucs_memory_type_t`.
///
/// Host memory is shareable, so that peers on this host can map it. GPU memory is on the GPU of the caller's context.
pub(super) fn anywhere(memory_type: Option<c_uint>, length: usize) -> Result<RegionBuffer> {
    let allocator = match memory_type {
        Some(UCS_MEMORY_TYPE_CUDA) => Allocator::Plain,
        Some(UCS_MEMORY_TYPE_CUDA_MANAGED) => Allocator::Managed,
        // Every other type means the host, because the value of `UCS_MEMORY_TYPE_UNKNOWN` differs between releases.
        // SAFETY: there is no address, so nothing is replaced.
        _ => return unsafe { on_host(None, length) },
    };
    let allocation = Context::any_or_first_gpu()
        .and_then(|context| Allocation::new(context, allocator, length))
        .map_err(|cause| no_memory(length, cause))?;
    Ok(RegionBuffer::owned(Memory::new(allocation.address() as _, length), allocation))
}

/// Allocates host memory at the address that the program chose with `UCP_MEM_MAP_FIXED`.
pub(super) fn at_address(address: Pointer, length: usize) -> Result<RegionBuffer> {
    if address.is_null() || !address.addr().is_multiple_of(rustix::param::page_size()) {
        return Err(Status::invalid("UCP_MEM_MAP_FIXED needs an address that starts a page"));
    }
    // SAFETY: with this flag, the program asks for whatever is mapped at the address to be replaced.
    unsafe { on_host(NonNull::new(address.cast()), length) }
}

/// # Safety
///
/// Whatever is mapped at the address is replaced, so nothing may use it any more.
unsafe fn on_host(address: Option<NonNull<u8>>, length: usize) -> Result<RegionBuffer> {
    // SAFETY: the caller vouches for the address.
    let buffer =
        unsafe { SharedBuffer::pooled(address, length) }.map_err(|cause| no_memory(length, cause))?;
    Ok(RegionBuffer::owned(buffer.memory(), buffer))
}

/// Says, for `ucp_mem_print_info`, where memory of the named type would be allocated.
pub(crate) fn describe_source(type_name: Option<&str>) -> &'static str {
    match type_name {
        Some("cuda") => "cuMemAlloc, which peers on this host map by CUDA IPC",
        Some("cuda-managed") => "cuMemAllocManaged, which is staged on the GPU",
        _ => "a memfd, which peers on this host map",
    }
}
