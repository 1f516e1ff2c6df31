//! Mapping one allocation or chunk of another process.

use std::os::fd::BorrowedFd;

use memferry_cuda::{
    Chunk, Context, FabricHandle, IpcHandle, IpcMapping, PoolMapping, PoolPointer, Reservation, Shareable,
    status,
};

use crate::device::ImportError;
use crate::protocol::export::{Exported, Handle};

/// A peer's GPU memory, mapped until this is dropped. Dropping it can block.
pub(crate) enum ImportedMemory {
    Ipc(IpcMapping),
    Pool(PoolMapping),
    Chunk(Chunk),
}

impl From<memferry_cuda::Error> for ImportError {
    fn from(error: memferry_cuda::Error) -> Self {
        let cause = error.to_string();
        match error.status() {
            Some(status::PEER_ACCESS_UNSUPPORTED | status::INVALID_DEVICE) => Self::NoPeerAccess(cause),
            Some(status::INVALID_HANDLE) => Self::HandleRefused(cause),
            _ => Self::Other(cause),
        }
    }
}

impl ImportedMemory {
    pub(super) fn open(
        context: &'static Context,
        exported: &Exported,
        index: usize,
        descriptor: Option<BorrowedFd<'_>>,
        sibling: Option<&Self>,
    ) -> Result<Self, ImportError> {
        let fabric_handle = exported.fabric_handles.get(index).map(|handle| FabricHandle(**handle));
        let shareable =
            fabric_handle.as_ref().map(Shareable::Fabric).or(descriptor.map(Shareable::Descriptor));
        Ok(match (&exported.handle, shareable) {
            (Handle::Ipc(handle), _) => Self::Ipc(IpcMapping::open(context, IpcHandle(*handle))?),
            (Handle::Pool(pointer), Some(pool)) => {
                Self::Pool(PoolMapping::open(context, pool, PoolPointer(*pointer))?)
            }
            (Handle::Chunks { window }, Some(chunk)) => {
                let reservation = match sibling {
                    Some(Self::Chunk(sibling)) => sibling.reservation().clone(),
                    _ => Reservation::new(context, (window.end - window.start) as usize)?,
                };
                let extent = &exported.extents[index];
                let offset = extent.base - window.start;
                Self::Chunk(reservation.import(offset, extent.size as usize, chunk)?)
            }
            (_, None) => {
                return Err(ImportError::Other("mapping this memory takes its descriptor".to_owned()));
            }
        })
    }

    /// Where the first byte is mapped.
    pub(crate) fn address(&self) -> u64 {
        match self {
            Self::Ipc(mapping) => mapping.address(),
            Self::Pool(mapping) => mapping.address(),
            Self::Chunk(chunk) => chunk.address(),
        }
    }
}
