//! Decoding the local and remote scatter-gather lists of a put or get with `UCP_DATATYPE_SGL`.

use memferry::Memory;

use crate::abi::*;
use crate::ffi::status::{Result, Status};
use crate::memory::handle::MemoryHandle;
use crate::memory::key::RemoteKey;
use crate::state::batch::Segment;
use crate::state::call::{Items, Params};
use crate::state::order::Extent;

fn malformed() -> Status {
    Status::invalid("the two scatter-gather lists are incomplete, or disagree")
}

/// The array that a field points to, or `None` if the field is null or not selected.
///
/// # Safety
///
/// Such an array must have `count` entries, and must outlive the result.
unsafe fn array<'a, T>(field: Field<*const T>, count: usize) -> Option<&'a [T]> {
    let start = field.get().filter(|start| !start.is_null())?;
    // SAFETY: the caller guarantees the length and the lifetime.
    Some(unsafe { std::slice::from_raw_parts(start, count) })
}

/// Returns the segments of the two lists, each checked against its key, and an extent that covers their remote side.
///
/// A local entry may repeat at a stride. Its repeats lie end to end at the peer.
///
/// # Safety
///
/// The buffer must be a `ucp_dt_local_sgl_t`, and the keys and memory handles in the lists must outlive the result.
pub(super) unsafe fn decode<'a>(items: Items, params: &Params) -> Result<(Vec<Segment<'a>>, Extent)> {
    let count = items.count;
    if params.remote_count().get().is_some_and(|remote_count| remote_count != count) {
        return Err(malformed());
    } else if count == 0 {
        return Ok((Vec::new(), Extent::EMPTY));
    }
    let remote = params.remote().get().filter(|_| params.remote_datatype().get() == Some(UCP_DATATYPE_SGL));
    // SAFETY: the caller guarantees the type of the local list, and the remote datatype gives that of the remote one.
    let (local, remote) = unsafe {
        (
            Fields::<ucp_dt_local_sgl_t>::at(items.address()),
            Fields::<ucp_dt_remote_sgl_t>::at(remote.unwrap_or_default()),
        )
    };
    // SAFETY: in both lists, every array has one entry for each of the `count` items.
    let (buffers, lengths, addresses, keys) = unsafe {
        (
            array(local.buffers(), count).ok_or_else(malformed)?,
            array(local.lengths(), count).ok_or_else(malformed)?,
            array(remote.remote_addrs(), count).ok_or_else(malformed)?,
            array(remote.rkeys(), count).ok_or_else(malformed)?,
        )
    };
    // SAFETY: the optional arrays also have one entry for each item.
    let (remote_lengths, handles, repeat_counts, strides) = unsafe {
        (
            array(remote.lengths(), count),
            array(local.memhs(), count),
            array(local.counts(), count),
            array(local.strides(), count),
        )
    };

    let mut segments = Vec::with_capacity(count);
    let mut extent = Extent::EMPTY;
    for (index, &length) in lengths.iter().enumerate().filter(|(_, length)| **length > 0) {
        let repeats = repeat_counts.map_or(1, |counts| counts[index]);
        let stride = strides.map_or(0, |strides| strides[index]);
        let total = length.checked_mul(repeats).ok_or_else(malformed)?;
        if remote_lengths.is_some_and(|lengths| lengths[index] != length && lengths[index] != total) {
            return Err(malformed());
        }
        // SAFETY: the entries are null, or a key and a memory handle whose lifetime the caller guarantees.
        let (key, memory_handle) = unsafe {
            (
                keys[index].cast::<RemoteKey>().as_ref().ok_or_else(malformed)?,
                handles.and_then(|handles| handles[index].cast::<MemoryHandle>().as_ref()),
            )
        };
        let start = key.offset_of(addresses[index], total)?;
        extent = extent.merge(Extent::new(addresses[index], total));
        segments.extend((0..repeats).map(|repeat| Segment {
            local: Memory::new(buffers[index].wrapping_byte_add(repeat.wrapping_mul(stride)).cast(), length),
            memory_handle,
            key,
            remote_offset: start + (repeat * length) as u64,
        }));
    }
    Ok((segments, extent))
}
