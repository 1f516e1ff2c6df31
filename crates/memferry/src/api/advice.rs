//! Hints about where managed memory should live.

use std::fmt;
use std::sync::Once;

use super::inspect;
use crate::device::cuda::{Context, GpuInfo};
use crate::error::Result;
use crate::logging;
use crate::memory::Local;
use crate::memory::catalog::{self, Found};
use crate::sys::blocking::MayBlock;
use crate::{Buffer, CudaStream, Error, ErrorKind, Memory, MemoryKind};

/// A processor that managed memory can be placed at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// The CPU.
    Host,
    /// The GPU with this ordinal.
    Gpu(u32),
}

/// A hint for [`advise`]. No hint changes the memory's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hint {
    /// Keep a copy of the memory at every processor that reads it.
    ReadMostly,
    /// Undoes `ReadMostly`.
    UnsetReadMostly,
    /// Keep the memory at this location where possible.
    PreferredLocation(Location),
    /// Undoes `PreferredLocation`.
    UnsetPreferredLocation,
    /// Keep the memory mapped at this location, so that access from there does not fault.
    AccessedBy(Location),
    /// Undoes `AccessedBy`.
    UnsetAccessedBy(Location),
    /// Migrate the memory to this location, in order with the work on this stream.
    Prefetch(Location, CudaStream),
}

/// The outcome of one [`Hint`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advised {
    /// The driver accepted the hint.
    Applied,
    /// The hint does not apply to this memory or GPU, and nothing was done.
    Skipped(SkipReason),
}

/// Why a [`Hint`] cannot apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// The memory does not migrate.
    NotManaged,
    /// The GPU cannot use managed memory while the CPU does.
    NoConcurrentManagedAccess,
    /// The memory is ordinary host memory, which the GPU cannot reach.
    NoPageableAccess,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotManaged => "the memory is not managed",
            Self::NoConcurrentManagedAccess => "the GPU lacks concurrent managed access",
            Self::NoPageableAccess => "the memory is not managed, and the GPU lacks pageable memory access",
        })
    }
}

/// Gives the driver hints about a buffer, in order, and returns the outcome of each.
///
/// A hint that the memory or the GPU cannot take is skipped, with one warning for each reason. The others still
/// apply, and the work around a skipped prefetch keeps its order. A buffer that runs past its allocation, a GPU
/// that does not exist and a stream that cannot be used are errors, and then no hint applies. An empty buffer
/// takes any hint.
pub fn advise(buffer: &impl Buffer, hints: &[Hint]) -> Result<Vec<Advised>> {
    let memory = buffer.memory();
    if memory.is_empty() {
        return Ok(vec![Advised::Applied; hints.len()]);
    }
    let local = inspect(Memory::new(memory.as_ptr(), memory.len()))?;
    let found = catalog::find(local.address)?;
    if let Found::Host(attributes) = &found
        && !attributes.range.is_empty()
        && local.address + local.length > attributes.range.end as u64
    {
        return Err(Error::new(ErrorKind::BadPointer, "the buffer runs past its allocation"));
    }
    let Some(context) = local.gpu().map(Into::into).or_else(Context::any) else {
        return Ok(hints.iter().map(|_| skip(SkipReason::NotManaged)).collect());
    };
    let kind = found.attributes().kind;
    let obstacles: Vec<_> = hints.iter().map(|hint| hint.obstacle(kind, context)).collect::<Result<_>>()?;
    let give = |(hint, obstacle): (&Hint, Option<SkipReason>)| match obstacle {
        Some(reason) => Ok(skip(reason)),
        None => hint.apply(&local, context).map(|()| Advised::Applied),
    };
    hints.iter().zip(obstacles).map(give).collect()
}

fn skip(reason: SkipReason) -> Advised {
    static WARNED: [Once; 3] = [const { Once::new() }; 3];
    WARNED[reason as usize].call_once(|| log!(WARN, "a memory hint was skipped: {reason}"));
    logging::flush(&MayBlock::OUTSIDE_LOCK);
    Advised::Skipped(reason)
}

impl Hint {
    /// The ordinal of the GPU that the hint names, if it names one.
    fn target(self) -> Option<i32> {
        use Hint::{AccessedBy, PreferredLocation, Prefetch, UnsetAccessedBy};
        match self {
            PreferredLocation(Location::Gpu(gpu))
            | AccessedBy(Location::Gpu(gpu))
            | UnsetAccessedBy(Location::Gpu(gpu))
            | Prefetch(Location::Gpu(gpu), _) => Some(gpu.try_into().unwrap_or(i32::MAX)),
            _ => None,
        }
    }

    /// Why the hint cannot apply, by the rules that `cuda.h` gives for `cuMemAdvise` and `cuMemPrefetchAsync`.
    fn obstacle(self, kind: MemoryKind, context: &Context) -> Result<Option<SkipReason>> {
        let describe = |ordinal| {
            GpuInfo::with_ordinal(ordinal)
                .map_err(|cause| Error::invalid(format!("there is no GPU {ordinal}: {cause}")))
        };
        let target = self.target().map(describe).transpose()?;
        let (stream_gpu, needs_concurrency) = match self {
            Self::Prefetch(_, stream) => (Some(stream.inspect()?.context.gpu()), true),
            Self::PreferredLocation(_) | Self::AccessedBy(_) => (None, target.is_some()),
            _ => (None, false),
        };
        let mut involved: Vec<_> = target.iter().chain(stream_gpu).collect();
        if involved.is_empty() {
            involved.push(context.gpu());
        }
        Ok(match kind {
            MemoryKind::Host if !involved.iter().all(|gpu| gpu.pageable_access) => {
                Some(SkipReason::NoPageableAccess)
            }
            MemoryKind::Host | MemoryKind::Managed => (needs_concurrency
                && !involved.iter().all(|gpu| gpu.concurrent_managed_access))
            .then_some(SkipReason::NoConcurrentManagedAccess),
            _ => Some(SkipReason::NotManaged),
        })
    }

    fn apply(self, local: &Local, context: &Context) -> Result<()> {
        let (address, size) = (local.address, local.length as usize);
        // The values of `CUmem_advise`.
        let advice = match self {
            Self::ReadMostly => 1,
            Self::UnsetReadMostly => 2,
            Self::PreferredLocation(_) => 3,
            Self::UnsetPreferredLocation => 4,
            Self::AccessedBy(_) => 5,
            Self::UnsetAccessedBy(_) => 6,
            Self::Prefetch(_, stream) => {
                return stream.inspect()?.prefetch(address, size, self.target()).map_err(Error::cuda);
            }
        };
        context.advise(address, size, advice, self.target()).map_err(Error::cuda)
    }
}
