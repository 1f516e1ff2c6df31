//! The ways that bytes travel.

use std::fmt;

use crate::protocol::select::PathKind;

/// How a request's bytes travelled. A batch that took several paths reports the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// A whole word, because copying the padding after a single byte stalls the processor on every small message.
#[repr(u64)]
pub enum Path {
    /// A small payload, inside the messages of a shared-memory link. Requests without a payload report this on any
    /// link.
    Inline,
    /// One copy, between two workers of the same process.
    InProcess,
    /// One copy by the GPU, through a mapping of the other process's memory.
    CudaIpc,
    /// Two copies by the GPU, through a staging pool in its memory.
    GpuStaged,
    /// One copy, through a mapping of a [`SharedBuffer`](crate::SharedBuffer).
    Mapped,
    /// One copy by the operating system, with `process_vm_readv` or `process_vm_writev`.
    ProcessVm,
    /// Two pipelined copies, through shared host memory.
    Staged,
    /// A small payload, inside the messages of an RDMA link.
    RdmaInline,
    /// One copy by the NICs, directly between the two buffers.
    Rdma,
    /// RDMA, pipelined through pinned memory on both sides.
    RdmaStaged,
    /// A small payload, inside the messages of a TCP link.
    TcpInline,
    /// Over the sockets that a TCP link keeps for bulk data. GPU memory is pipelined through pinned memory.
    Tcp,
}

impl Path {
    /// Every path, in the order of the discriminants.
    pub(crate) const ALL: [Self; 12] = {
        use Path::*;
        [
            Inline, InProcess, CudaIpc, GpuStaged, Mapped, ProcessVm, Staged, RdmaInline, Rdma, RdmaStaged,
            TcpInline, Tcp,
        ]
    };

    pub(crate) fn by(kind: Option<PathKind>) -> Self {
        match kind {
            None => Self::Inline,
            Some(PathKind::InProcess) => Self::InProcess,
            Some(PathKind::CudaIpc) => Self::CudaIpc,
            Some(PathKind::GpuStaged) => Self::GpuStaged,
            Some(PathKind::Mapped) => Self::Mapped,
            Some(PathKind::ProcessVm) => Self::ProcessVm,
            Some(PathKind::Staged) => Self::Staged,
            Some(PathKind::Rdma) => Self::Rdma,
            Some(PathKind::RdmaStaged) => Self::RdmaStaged,
            Some(PathKind::Tcp) => Self::Tcp,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Inline => "inline",
            Self::InProcess => "in-process",
            Self::CudaIpc => "cuda-ipc",
            Self::GpuStaged => "gpu-staged",
            Self::Mapped => "mapped",
            Self::ProcessVm => "process-vm",
            Self::Staged => "staged",
            Self::RdmaInline => "rdma-inline",
            Self::Rdma => "rdma",
            Self::RdmaStaged => "rdma-staged",
            Self::TcpInline => "tcp-inline",
            Self::Tcp => "tcp",
        })
    }
}
