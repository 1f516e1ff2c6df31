//! The ways that bytes travel.

use std::fmt;

use crate::protocol::select::Mover;

/// How a request's bytes travelled. A batch that took several paths reports the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// A whole word: copying the padding after a byte stalls the processor on every small message.
#[repr(u64)]
pub enum Path {
    /// Inside the link's own messages: a small payload, or none at all.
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
}

impl Path {
    pub(crate) fn by(mover: Option<Mover>) -> Self {
        match mover {
            None => Self::Inline,
            Some(Mover::InProcess) => Self::InProcess,
            Some(Mover::CudaIpc) => Self::CudaIpc,
            Some(Mover::GpuStaged) => Self::GpuStaged,
            Some(Mover::Mapped) => Self::Mapped,
            Some(Mover::ProcessVm) => Self::ProcessVm,
            Some(Mover::Staged) => Self::Staged,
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
        })
    }
}
