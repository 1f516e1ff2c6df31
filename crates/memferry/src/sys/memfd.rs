//! Anonymous shared memory, which is freed when its last descriptor and mapping are gone.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use super::blocking::MayBlock;
use crate::Error;
use crate::error::Result;

/// Zeroed memory whose size is sealed. Pages are allocated when first touched.
pub(crate) fn create(name: &str, size: u64) -> Result<OwnedFd> {
    let sealed = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).and_then(|file| {
        ftruncate(&file, size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    });
    sealed.map_err(|cause| Error::system(&format!("create {size} bytes of shared memory"), cause))
}

/// Empty memory that can grow, but not shrink.
pub(crate) fn create_growing(name: &str) -> Result<OwnedFd> {
    let sealed = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .and_then(|file| fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map(|()| file));
    sealed.map_err(|cause| Error::system("create shared memory", cause))
}

/// The size of a peer's memory. Fails unless it is sealed against shrinking, since the peer could otherwise make us
/// fault.
pub(crate) fn sealed_size(file: &OwnedFd) -> Result<u64> {
    let sealed = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let size = fstat(file).ok().filter(|_| sealed).map(|status| status.st_size as u64);
    size.ok_or_else(|| Error::protocol("its shared memory is not sealed"))
}

/// A readable and writable mapping. Dropping it can block, so that must not happen under a worker's lock.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: u64,
    length: u64,
}

impl Mapping {
    /// Takes the place of a mapping that is moved out of a value being dropped.
    pub(crate) const EMPTY: Self = Self { address: 0, length: 0 };

    pub(crate) fn new(file: &OwnedFd, offset: u64, length: u64, may_block: &MayBlock) -> Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        unsafe { Self::at(None, file, offset, length, may_block) }
    }

    /// Maps new memory, whose descriptor is not kept.
    pub(crate) fn zeroed(name: &str, size: u64, may_block: &MayBlock) -> Result<Self> {
        Self::new(&create(name, size)?, 0, size, may_block)
    }

    /// Like `new`, at the given address if there is one.
    ///
    /// # Safety
    ///
    /// Whatever is mapped at that address is replaced, so nothing may use it any more.
    pub(crate) unsafe fn at(
        address: Option<NonNull<u8>>,
        file: &OwnedFd,
        offset: u64,
        length: u64,
        _: &MayBlock,
    ) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let (start, flags) = match address {
            Some(address) => (address.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED),
            None => (std::ptr::null_mut(), MapFlags::SHARED),
        };
        // SAFETY: the caller vouches for a fixed address.
        let address = unsafe { mmap(start, length as usize, rights, flags, file, offset) }
            .map_err(|cause| Error::system(&format!("map {length} bytes of shared memory"), cause))?;
        Ok(Self { address: address as u64, length })
    }

    /// Keeps the mapping out of a child of `fork`, which would otherwise keep the memory from being freed.
    pub(crate) fn not_inherited(self) -> Self {
        // SAFETY: this is our mapping, and only an engine, which a child never touches, points into it.
        let _ = unsafe { madvise(self.address as *mut _, self.length as usize, Advice::LinuxDontFork) };
        self
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn length(&self) -> u64 {
        self.length
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.length > 0 {
            // SAFETY: this is our mapping, and whatever points into it holds it.
            let _ = unsafe { munmap(self.address as *mut _, self.length as usize) };
        }
    }
}
