//! One file for many segments, so that thousands of them take one descriptor.
//!
//! The file is sparse and only grows. Each segment takes the next range, and gives its pages back when it is freed. No
//! range is used twice, so a peer's stale mapping never reaches a later segment.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, ftruncate};
use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result};
use crate::sys::blocking::MayBlock;
use crate::sys::fork::PerProcess;
use crate::sys::memfd::{self, Mapping};

/// The file that the next segment comes from, and its size. It is closed with its last segment.
static CURRENT: PerProcess<Mutex<(Weak<OwnedFd>, u64)>> = PerProcess::new();

/// Maps a new range of zeroes. Returns its file, its offset there, and the mapping, which covers whole pages.
///
/// # Safety
///
/// As for [`Mapping::at`].
pub(super) unsafe fn allocate(
    address: Option<NonNull<u8>>,
    size: u64,
    may_block: &MayBlock,
) -> Result<(Arc<OwnedFd>, u64, Mapping)> {
    let size = size.checked_next_multiple_of(rustix::param::page_size() as u64).unwrap_or(size);
    // Growing a file past `ulimit -f` would kill the process.
    let max_size = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(i64::MAX as u64);
    let mut current = CURRENT.lock();
    let (file, offset) = match (current.0.upgrade(), current.1) {
        (Some(file), end) if end.saturating_add(size) <= max_size => (file, end),
        _ => (Arc::new(memfd::create_growing("memferry-pool")?), 0),
    };
    // Mapping comes first, so that an absurd size fails before it has used the file up.
    // SAFETY: the caller vouches for the address.
    let mapping = unsafe { Mapping::at(address, &file, offset, size, may_block) }?;
    ftruncate(&file, offset + size)
        .map_err(|cause| Error::system(&format!("create {size} bytes of shared memory"), cause))?;
    *current = (Arc::downgrade(&file), offset + size);
    Ok((file, offset, mapping))
}

/// Frees the pages of a range. If that fails, they are freed with the file.
pub(super) fn free(file: &OwnedFd, offset: u64, size: u64) {
    let _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, size);
}
