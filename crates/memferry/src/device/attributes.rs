//! What kind of memory a pointer points to.

use std::ops::Range;

/// Where memory lies, and which allocator it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
    /// Page-locked host memory: `cudaMallocHost`, `cudaHostRegister`.
    Pinned,
    /// `cudaMalloc`, and a module's global variables.
    Device,
    /// `cuMemCreate` and `cuMemMap`, as in PyTorch's expandable segments.
    Vmm,
    /// `cudaMallocAsync`.
    Pool,
    /// `cudaMallocManaged`.
    Managed,
}

/// How another process can map memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Export {
    /// By a CUDA IPC handle.
    IpcHandle,
    /// By a file descriptor: of a VMM chunk, of a pool, or of a [`SharedBuffer`](crate::SharedBuffer).
    Descriptor,
    /// By a fabric handle, from other hosts of its NVLink domain too. It may have a descriptor as well.
    Fabric,
}

/// What is known about an allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The ordinal of the memory's GPU in this process. For managed memory, it is the GPU of the context that allocated
    /// it.
    pub gpu: Option<u32>,
    /// The addresses of the allocation, or for VMM memory of one chunk. For heap memory the bounds are unknown, and the
    /// range is empty.
    pub range: Range<usize>,
    /// Whether a NIC can register the memory and reach it directly.
    pub registrable: bool,
    /// How another process can map the memory, if it can.
    pub export: Option<Export>,
}

impl Attributes {
    /// Attributes to [report](crate::allocations::report), with no GPU and no export until they are set.
    pub fn new(kind: MemoryKind) -> Self {
        let registrable = matches!(kind, MemoryKind::Host | MemoryKind::Pinned);
        Self { kind, gpu: None, range: 0..0, registrable, export: None }
    }

    pub(crate) fn within(self, range: &Range<u64>) -> Self {
        Self { range: range.start as usize..range.end as usize, ..self }
    }
}
