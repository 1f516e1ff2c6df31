//! Fabric handles, by which a process on another host of one NVLink domain maps a chunk or a pool.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::driver::{ChunkProperties, HANDLE_DESCRIPTOR, HANDLE_FABRIC};
use crate::{Gpu, Result, driver};

/// The size of a VMM chunk must be a multiple of this.
pub const CHUNK_GRANULARITY: usize = 2 << 20;

/// `CUmemFabricHandle`. It is valid for as long as its memory is.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug)]
pub struct FabricHandle(pub [u8; 64]);

/// What a chunk or a pool is imported from.
#[derive(Clone, Copy, Debug)]
pub enum Shareable<'a> {
    /// A POSIX descriptor, which only a Unix socket can carry between processes.
    Descriptor(BorrowedFd<'a>),
    /// A fabric handle, which needs an IMEX channel on both sides.
    Fabric(&'a FabricHandle),
}

impl Shareable<'_> {
    /// The driver takes a descriptor by value, and a fabric handle by its address.
    pub(crate) fn as_argument(self) -> (usize, c_int) {
        match self {
            Self::Descriptor(descriptor) => (descriptor.as_raw_fd() as usize, HANDLE_DESCRIPTOR),
            Self::Fabric(handle) => (std::ptr::from_ref(handle) as usize, HANDLE_FABRIC),
        }
    }
}

/// Tests whether IMEX works, by creating and exporting a chunk. The device attribute cannot tell: a GPU claims
/// to support fabric handles even where they are not permitted.
pub fn try_imex(gpu: &Gpu) -> Result<()> {
    let driver = driver()?;
    let mut chunk = 0;
    let mut handle = FabricHandle([0; 64]);
    // SAFETY: the pointers are to locals of the types that the calls fill, and the chunk is ours.
    unsafe {
        driver.cuMemCreate(
            &mut chunk,
            CHUNK_GRANULARITY,
            &ChunkProperties::on_gpu(gpu.ordinal, HANDLE_FABRIC),
            0,
        )?;
        let exported = driver.cuMemExportToShareableHandle((&raw mut handle).cast(), chunk, HANDLE_FABRIC, 0);
        exported.and(driver.cuMemRelease(chunk))
    }
}
