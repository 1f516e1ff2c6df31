//! GPU back ends. The rest of memferry reaches a GPU through [`Device`], and no other folder names a GPU's crate.

mod attributes;
pub(crate) mod cuda;
mod release;

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

pub use self::attributes::{Attributes, Export, MemoryKind};
pub(crate) use self::cuda::{
    BlockIds, BlockSide, BusDirection, CopyList, CopyQueue, DeviceAllocation, ElementType, GpuAllocation,
    ImportedMemory, LARGE_PAGE, MatrixSide, PinnedRange, ProfilerRange, Span, StreamEvent, StreamWait,
    Supplies, Uuid, any_stream_waits, has_postponed_calls, when_no_stream_waits,
};
pub(crate) use self::release::{GPU_THREAD, drop_when_idle, finish_releases, is_any_gpu_busy, when_idle};
use crate::error::Result;
use crate::protocol::export::Exported;
use crate::protocol::placement::Membership;
use crate::sys::blocking::MayBlock;

/// The back end that this build uses.
pub(crate) type Gpu = cuda::CudaDevice;

/// Why a peer's memory could not be mapped. Each variant has the cause as text.
#[derive(Debug)]
pub(crate) enum ImportError {
    /// This GPU cannot reach the exporter's GPU.
    NoPeerAccess(String),
    /// The driver refused the handle, as it does while another context has that exporter's handles open.
    HandleRefused(String),
    Other(String),
}

impl ImportError {
    pub(crate) fn into_cause(self) -> String {
        match self {
            Self::NoPeerAccess(cause) | Self::HandleRefused(cause) | Self::Other(cause) => cause,
        }
    }
}

/// One of the application's contexts on a GPU. A method that takes no [`MayBlock`] is safe under a worker's lock.
pub(crate) trait Device: Copy + Send + Sync + 'static {
    /// Identifies the context. An id is never reused within the process.
    fn id(self) -> u64;

    /// Identifies the GPU, the same in every process.
    fn uuid(self) -> Uuid;

    /// False once the application has destroyed or reset the context.
    fn is_alive(self) -> bool;

    fn pci_address(self) -> Option<String>;

    /// The GPU's place in a multi-node NVLink domain, as far as that has been examined.
    fn membership(self) -> Membership;

    /// A queue whose kernels take at most `percent` of the GPU.
    fn queue<T>(self, percent: u8) -> CopyQueue<T>;

    /// Loads the copy kernel, so that the first batch need not wait for it.
    fn load_kernel(self, _: &MayBlock) -> Result<()>;

    /// Allocates memory that peers on this host can map, or with `on_fabric` all peers in its NVLink domain.
    fn allocate(self, size: u64, on_fabric: bool, _: &MayBlock) -> Result<DeviceAllocation>;

    /// The size that such an allocation must be a multiple of, to be mapped with large pages.
    fn granularity(self, on_fabric: bool) -> u64;

    /// Maps the extent with this index of a peer's buffer.
    ///
    /// A chunk or a pool needs its `descriptor`, unless the export has fabric handles. A chunk is placed beside its
    /// `sibling`, which is any mapped chunk of the same reservation.
    fn import(
        self,
        exported: &Exported,
        index: usize,
        descriptor: Option<BorrowedFd<'_>>,
        sibling: Option<&ImportedMemory>,
        _: &MayBlock,
    ) -> Result<ImportedMemory, ImportError>;

    /// Page-locks host memory, for every context.
    ///
    /// # Safety
    ///
    /// The range must stay mapped until the result has been dropped and no stream waits for a request.
    unsafe fn pin(self, range: Range<u64>, _: &MayBlock) -> Result<PinnedRange>;

    /// Where this context's kernels find the first byte of page-locked memory.
    fn address_of(self, pinned: &PinnedRange, _: &MayBlock) -> Result<u64>;

    /// Where this context's kernels find host memory that the application has page-locked, if all of it still is.
    fn address_of_pinned(self, range: Range<u64>) -> Option<u64>;

    /// Copies between any two kinds of memory, and waits for the copy.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and the destination must be free to be written.
    unsafe fn copy(self, source: u64, destination: u64, length: u64, _: &MayBlock) -> Result<()>;

    /// Whether this context may access an address now. For another GPU's memory that takes peer access.
    fn can_access(self, address: u64) -> bool;

    /// Whether the hardware allows this context peer access to the other's GPU.
    fn can_be_peer_of(self, other: Self) -> bool;

    /// Gives this context access to the other's plain allocations. The application sees the change.
    fn enable_peer_access(self, other: Self, _: &MayBlock) -> Result<()>;

    /// Prepares an allocation for a NIC. If the NIC `will_write`, it fails where kernels might not see those writes.
    fn prepare_for_nic(self, allocation: &GpuAllocation, will_write: bool, _: &MayBlock) -> Result<()>;

    /// A dma-buf of these addresses, which must be whole host pages.
    fn dma_buf(self, pages: &Range<u64>, _: &MayBlock) -> Result<OwnedFd>;

    /// Makes what a NIC has written visible to this context's kernels.
    fn flush_nic_writes(self) -> Result<()>;
}

#[cfg(test)]
pub(crate) mod fixture;
#[cfg(test)]
mod suite;
