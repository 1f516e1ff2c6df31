//! The CUDA back end. It also re-exports what the diagnostics and the CUDA-specific parts of the public API need.

mod allocation;
pub(crate) mod fabric;
mod import;

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

pub(crate) use memferry_cuda::{
    Alarm, Allocation as DeviceAllocation, Allocator, BlockIds, BlockSide, BusDirection, Context, CopyList,
    CopyQueue, ElementType, Fault, Gpu as GpuInfo, IdArray, IdSnapshot, IndirectBlocks, IndirectCopy,
    IndirectSide, LARGE_PAGE, LargestId, MatrixSide, Pointee, ProfilerRange, Registration as PinnedRange,
    Span, Stream, StreamEvent, Supplies, Uuid, Wait as StreamWait, any_stream_waits, buffer_id_at,
    driver_version, gpus, has_driver, has_postponed_calls, run_watchdog, uuid_text, when_no_stream_waits,
};

pub(crate) use self::allocation::{GpuAllocation, attributes_of, descriptor_of, is_allocated};
pub(crate) use self::import::ImportedMemory;
use super::{Device, ImportError, MemoryKind};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::export::Exported;
use crate::protocol::placement::Membership;
use crate::sys::blocking::MayBlock;

impl Error {
    pub(crate) fn ids_in_other_context() -> Self {
        Self::cuda(memferry_cuda::Error::OtherContext)
    }

    pub(crate) fn cuda(cause: memferry_cuda::Error) -> Self {
        use memferry_cuda::Error::{Capturing, OtherContext, TooManyWaits};
        let is_misuse = matches!(cause, Capturing | OtherContext | TooManyWaits(_));
        Self::new(if is_misuse { ErrorKind::InvalidArgument } else { ErrorKind::Cuda }, cause.to_string())
    }
}

/// A CUDA context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CudaDevice(&'static Context);

impl CudaDevice {
    /// The calling thread's context, or else any active primary one. This never initialises CUDA.
    pub(crate) fn any() -> Option<Self> {
        Context::any().map(Self)
    }

    /// The PCI address of the GPU that [`any`](Self::any) would find. Unlike `any`, this never blocks.
    pub(crate) fn pci_address_of_any() -> Option<String> {
        GpuInfo::in_use()?.pci_address().ok()
    }

    /// The first GPU's primary context, which this creates if need be.
    pub(crate) fn first(_: &MayBlock) -> Result<Self> {
        Context::primary(0).map(Self).map_err(Error::cuda)
    }

    /// The context with this id, if memferry has used it.
    pub(crate) fn with_id(id: u64) -> Option<Self> {
        Context::with_id(id).map(Self)
    }

    /// If the whole range is page-locked, a context of the application's that reaches it. This never blocks.
    pub(crate) fn that_pinned(range: Range<u64>) -> Option<Self> {
        Context::that_pinned(range).map(Self)
    }
}

impl From<&'static Context> for CudaDevice {
    fn from(context: &'static Context) -> Self {
        Self(context)
    }
}

impl From<CudaDevice> for &'static Context {
    fn from(device: CudaDevice) -> Self {
        device.0
    }
}

impl Device for CudaDevice {
    fn id(self) -> u64 {
        self.0.id()
    }

    fn uuid(self) -> Uuid {
        self.0.gpu().uuid
    }

    fn is_alive(self) -> bool {
        self.0.is_alive()
    }

    fn pci_address(self) -> Option<String> {
        self.0.gpu().pci_address().ok()
    }

    fn membership(self) -> Membership {
        fabric::membership(self.0)
    }

    fn queue<T>(self, percent: u8) -> CopyQueue<T> {
        CopyQueue::new(self.0, percent)
    }

    fn load_kernel(self, _: &MayBlock) -> Result<()> {
        self.0.load_kernel().map_err(Error::cuda)
    }

    fn allocate(self, size: u64, on_fabric: bool, _: &MayBlock) -> Result<DeviceAllocation> {
        let allocation = match on_fabric {
            true => DeviceAllocation::on_fabric(self.0, size as usize),
            false => DeviceAllocation::new(self.0, Allocator::Plain, size as usize),
        };
        allocation.map_err(Error::cuda)
    }

    fn granularity(self, on_fabric: bool) -> u64 {
        (if on_fabric { memferry_cuda::CHUNK_GRANULARITY } else { LARGE_PAGE }) as u64
    }

    fn import(
        self,
        exported: &Exported,
        index: usize,
        descriptor: Option<BorrowedFd<'_>>,
        sibling: Option<&ImportedMemory>,
        _: &MayBlock,
    ) -> Result<ImportedMemory, ImportError> {
        ImportedMemory::open(self.0, exported, index, descriptor, sibling)
    }

    unsafe fn pin(self, range: Range<u64>, _: &MayBlock) -> Result<PinnedRange> {
        // SAFETY: the caller keeps the range mapped for as long as the registration needs it.
        unsafe { PinnedRange::new(self.0, range.start, (range.end - range.start) as usize) }
            .map_err(Error::cuda)
    }

    fn address_of(self, pinned: &PinnedRange, _: &MayBlock) -> Result<u64> {
        pinned.device_address(self.0).map_err(Error::cuda)
    }

    fn address_of_pinned(self, range: Range<u64>) -> Option<u64> {
        self.0.address_of_pinned(range)
    }

    unsafe fn copy(self, source: u64, destination: u64, length: u64, _: &MayBlock) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.0.copy(source, destination, length) }.map_err(Error::cuda)
    }

    fn can_access(self, address: u64) -> bool {
        self.0.can_access(address)
    }

    fn can_be_peer_of(self, other: Self) -> bool {
        self.0.gpu().reaches(other.0.gpu()).unwrap_or(false)
    }

    fn enable_peer_access(self, other: Self, _: &MayBlock) -> Result<()> {
        self.0.enable_peer_access(other.0).map_err(Error::cuda)
    }

    fn prepare_for_nic(self, allocation: &GpuAllocation, will_write: bool, _: &MayBlock) -> Result<()> {
        if allocation.attributes.kind == MemoryKind::Device {
            self.0.keep_copies_synchronous(allocation.range().start).map_err(Error::cuda)?;
        }
        if will_write { self.flush_nic_writes() } else { Ok(()) }
    }

    fn dma_buf(self, pages: &Range<u64>, _: &MayBlock) -> Result<OwnedFd> {
        self.0.dma_buf(pages).map_err(Error::cuda)
    }

    fn flush_nic_writes(self) -> Result<()> {
        self.0.flush_remote_writes().map_err(Error::cuda)
    }
}
