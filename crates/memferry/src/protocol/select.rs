//! Choosing how a transfer travels, as a pure function of what is known about its two ends.

use serde::{Deserialize, Serialize};

use super::shape::Direction;

/// Below this, a copy of our own through the kernel ends before a peer would have woken up for its faster one.
const WORTH_WAKING_THE_PEER: u64 = 64 << 10;

/// From the fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Mover {
    InProcess,
    CudaIpc,
    GpuStaged,
    Mapped,
    ProcessVm,
    Staged,
}

/// A mover, and who runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Own(Mover),
    Peer(Mover),
    /// Each side runs its half.
    Both(Mover),
}

impl Route {
    /// It always works.
    pub(crate) const LAST_RESORT: Self = Self::Both(Mover::Staged);

    pub(crate) fn mover(self) -> Mover {
        match self {
            Self::Own(mover) | Self::Peer(mover) | Self::Both(mover) => mover,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Heap,
    Shared,
    Gpu { context: u64, exportable: bool, origin: Origin },
}

/// As much of a GPU buffer's allocator as bears on its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Origin {
    /// `cudaMalloc`.
    Plain,
    Pool,
    Other,
}

impl Class {
    pub(crate) fn context(self) -> Option<u64> {
        match self {
            Self::Gpu { context, .. } => Some(context),
            _ => None,
        }
    }
}

/// Which of `process_vm_readv` and `process_vm_writev` work from one process on another.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct VmRights {
    pub(crate) read: bool,
    pub(crate) write: bool,
}

/// A transfer, as the side that starts it sees it.
pub(crate) struct Facts<'a> {
    pub(crate) direction: Direction,
    pub(crate) bytes: u64,
    pub(crate) near: Class,
    pub(crate) far: Class,
    pub(crate) contiguous: bool,
    /// The far buffer is a region's, and so stays mapped from one transfer to the next.
    pub(crate) far_is_registered: bool,
    pub(crate) same_process: bool,
    pub(crate) own_vm: VmRights,
    pub(crate) peer_vm: VmRights,
    /// Routes that were tried for this transfer and did not work.
    pub(crate) refused: &'a [Route],
}

/// Why a transfer is staged although memory of its kinds could travel in one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detour {
    ProcessVmDenied,
    NotExportable,
    OtherContext,
    MappingFailed,
    OnlyStagingMaps,
    NoGpuStaging,
}

impl Detour {
    pub(crate) fn cause_and_cure(self) -> &'static str {
        match self {
            Self::ProcessVmDenied => {
                "heap memory takes two copies, because neither process may call process_vm_* on the other; \
                 use SharedBuffer, or set allow_ptrace, or give the container CAP_SYS_PTRACE"
            }
            Self::NotExportable => {
                "GPU memory takes two copies, because neither buffer can be exported, as the default pool and \
                 managed memory cannot; allocate one side with cudaMalloc, or as exportable VMM or pool memory"
            }
            Self::OnlyStagingMaps => {
                "GPU memory takes two copies, because neither side could map the other's buffer; check \
                 that the GPUs have peer access (nvidia-smi topo -p2p r) and that each process sees both"
            }
            Self::NoGpuStaging => {
                "GPU memory is staged through the host, because staging on the GPU did not work; check that the \
                 GPUs have peer access (nvidia-smi topo -p2p r), memory to spare, and a gpu_staging above 0"
            }
            Self::OtherContext => {
                "GPU memory is staged through the host, because the buffers are in two CUDA contexts of one \
                 process; allocate both in one context, or use a process for each GPU"
            }
            Self::MappingFailed => {
                "GPU memory is staged, because a shared buffer could not be mapped and page-locked; check the \
                 limits on open files and locked memory"
            }
        }
    }
}

/// The fastest route that may work. Only the side that owns GPU memory ever works on it, so that a host-only
/// process never initialises CUDA and no context appears on a GPU that a process did not use.
pub(crate) fn select(facts: &Facts<'_>) -> (Route, Option<Detour>) {
    use Class::{Gpu, Heap, Shared};
    use Mover::{CudaIpc, GpuStaged, InProcess, Mapped, ProcessVm};
    use Route::{Both, Own, Peer};

    let first = |candidates: &[(bool, Route)], otherwise| {
        let open = candidates.iter().find(|(possible, route)| *possible && !facts.refused.contains(route));
        open.map_or((Route::LAST_RESORT, Some(otherwise)), |(_, route)| (*route, None))
    };
    match (facts.near, facts.far) {
        (Gpu { context: near, origin, .. }, Gpu { context: far, origin: far_origin, .. })
            if facts.same_process =>
        {
            // Our kernel reaches one context. The driver's copy crosses them, but for plain memory alone.
            let driver_copies = facts.contiguous && [origin, far_origin] == [Origin::Plain; 2];
            first(&[(near == far || driver_copies, Own(InProcess))], Detour::OtherContext)
        }
        (Gpu { exportable: near, origin, .. }, Gpu { exportable: far, origin: far_origin, .. }) => {
            // Pool memory is mapped anew for each message, where ours would be mapped once.
            let ours_is_cheaper =
                near && origin != Origin::Pool && far_origin == Origin::Pool && !facts.far_is_registered;
            let candidates = [
                (ours_is_cheaper, Peer(CudaIpc)),
                (far, Own(CudaIpc)),
                (near, Peer(CudaIpc)),
                (true, Both(GpuStaged)),
            ];
            match first(&candidates, Detour::NoGpuStaging) {
                (route @ Both(GpuStaged), _) if near || far => (route, Some(Detour::OnlyStagingMaps)),
                (route @ Both(GpuStaged), _) => (route, Some(Detour::NotExportable)),
                choice => choice,
            }
        }
        (Gpu { .. }, Shared) => first(&[(true, Own(Mapped))], Detour::MappingFailed),
        (Shared, Gpu { .. }) => first(&[(true, Peer(Mapped))], Detour::MappingFailed),
        // A GPU cannot reach pageable memory, so some copy through a pinned buffer is the best there is.
        (Gpu { .. }, Heap) | (Heap, Gpu { .. }) => (Route::LAST_RESORT, None),
        (near, far) => {
            let (own_vm, peer_vm) = match facts.direction {
                Direction::Get => (facts.own_vm.read, facts.peer_vm.write),
                Direction::Put => (facts.own_vm.write, facts.peer_vm.read),
            };
            let candidates = [
                (facts.same_process, Own(InProcess)),
                (far == Shared, Own(Mapped)),
                (near == Shared && (facts.bytes >= WORTH_WAKING_THE_PEER || !own_vm), Peer(Mapped)),
                (own_vm, Own(ProcessVm)),
                (peer_vm, Peer(ProcessVm)),
            ];
            first(&candidates, Detour::ProcessVmDenied)
        }
    }
}
