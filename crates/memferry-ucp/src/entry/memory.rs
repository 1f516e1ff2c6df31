//! `ucp_mem_*`, `ucp_memh_*` and `ucp_rkey_*`: mapping memory, and the keys to it.

use std::ffi::c_int;
use std::sync::Arc;

use memferry::Memory;

use super::context::ContextHandle;
use super::locked::with_ep_without_connecting;
use crate::abi::*;
use crate::ffi::args::{CFile, CText, Handle, Out};
use crate::ffi::blob;
use crate::ffi::guard::{guard_status, guard_void};
use crate::ffi::status::Status;
use crate::memory::allocate;
use crate::memory::handle::MemoryHandle;
use crate::memory::key::{self, RemoteKey};
use crate::ops::on_demand;
use crate::state::ep::Ep;

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(
    context: ContextHandle,
    params: Fields<ucp_mem_map_params_t>,
    out: Out<Handle<MemoryHandle>>,
) -> Status {
    guard_status(|| {
        MemoryHandle::new(Arc::clone(&context), &params).map(|memory| out.set(Handle::boxed(memory)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Pointer, memory: Handle<MemoryHandle>) -> Status {
    guard_void(|| {
        // SAFETY: the handle came from `ucp_mem_map`, and the program gives it up.
        if let Some(memory) = unsafe { memory.into_box() } {
            memory.unmap();
        }
    });
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(memory: Handle<MemoryHandle>, attributes: Fields<ucp_mem_attr_t>) -> Status {
    guard_status(|| {
        attributes.address().set(memory.memory().as_ptr().cast_mut().cast());
        attributes.length().set(memory.memory().len());
        attributes.mem_type().set(memory.memory_type());
        Ok(())
    })
}

/// Only checks the range: the advice is about pinning, and mapping pins nothing.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Pointer,
    memory: Handle<MemoryHandle>,
    params: Fields<ucp_mem_advise_params_t>,
) -> Status {
    guard_status(|| {
        let range = params.address().get().zip(params.length().get());
        match range.and_then(|(address, length)| memory.offset_of(Memory::new(address.cast(), length))) {
            Some(_) => Ok(()),
            None => Err(Status::invalid("ucp_mem_advise needs a range within the mapping")),
        }
    })
}

/// The specification is a size, optionally followed by a comma and a memory type.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(specification: CText, _context: Pointer, file: CFile) {
    guard_void(|| {
        let specification = specification.get().unwrap_or_default();
        let source = allocate::describe_source(specification.split_once(',').map(|(_, type_name)| type_name));
        file.print(&format!(
            "#\n# UCP memory allocation\n#\n#  {specification} would come from {source}\n#\n"
        ));
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: Pointer,
    memory: Handle<MemoryHandle>,
    key_out: Out<Pointer>,
    length_out: Out<usize>,
) -> Status {
    ucp_memh_pack(memory, Fields::NONE, key_out, length_out)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    memory: Handle<MemoryHandle>,
    params: Fields<ucp_memh_pack_params_t>,
    key_out: Out<Pointer>,
    length_out: Out<usize>,
) -> Status {
    guard_status(|| {
        if params.flags().get().unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT != 0 {
            return Err(Status::unsupported("exported memory handles"));
        }
        let (key, length) = key::pack(&memory)?;
        key_out.set(key);
        length_out.set(length);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(packed: Pointer) {
    // SAFETY: the key came from `ucp_rkey_pack`, and the program gives it up.
    unsafe { blob::release(packed) };
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(packed: Pointer, _params: Pointer) {
    // SAFETY: the key came from `ucp_memh_pack`, and the program gives it up.
    unsafe { blob::release(packed) };
}

/// Opens the key at once if there is a connection, so that the round trip to its owner is over before the first put or
/// get.
///
/// A key on a loopback endpoint is opened only when it is used. NIXL unpacks every key of its own there and seldom uses
/// one, and each opened key costs messages to open it and again to revoke it. But `ucp_rkey_ptr` gets no endpoint, so a
/// key that it could map is opened there too.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(ep: Handle<Ep>, packed: *const u8, out: Out<Handle<RemoteKey>>) -> Status {
    with_ep_without_connecting(ep, |worker, ep| {
        // SAFETY: the program passes a whole packed key.
        let key = unsafe { RemoteKey::unpack(packed)? };
        on_demand::prepare_for_key(worker, ep, key.is_shareable());
        if let Some(connection) = ep.link.accepted().filter(|_| key.is_shareable() || !ep.is_loopback()) {
            key.open_ahead(&connection)?;
        }
        out.set(Handle::boxed(key));
        Ok(Status::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(key: Handle<RemoteKey>) {
    // SAFETY: the handle came from `ucp_ep_rkey_unpack`, and the program gives it up.
    guard_void(|| drop(unsafe { key.into_box() }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Pointer,
    one: Handle<RemoteKey>,
    other: Handle<RemoteKey>,
    _params: Pointer,
    out: Out<c_int>,
) -> Status {
    guard_status(|| {
        out.set(one.compare(&other) as c_int);
        Ok(())
    })
}

/// Answers `UCS_ERR_UNREACHABLE` unless the memory is on this host and libucp allocated it.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: Handle<RemoteKey>, address: u64, out: Out<Pointer>) -> Status {
    guard_status(|| key.pointer_to(address).map(|pointer| out.set(pointer)))
}
