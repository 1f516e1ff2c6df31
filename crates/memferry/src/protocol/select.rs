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
    Staged,
}

impl Route {
    pub(crate) fn mover(self) -> Mover {
        match self {
            Self::Own(mover) | Self::Peer(mover) => mover,
            Self::Staged => Mover::Staged,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Heap,
    Shared,
    Gpu { context: u64, exportable: bool },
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
}

impl Detour {
    pub(crate) fn cause_and_cure(self) -> &'static str {
        match self {
            Self::ProcessVmDenied => {
                "heap memory takes two copies, because neither process may call process_vm_* on the other; \
                 use SharedBuffer, or set allow_ptrace, or give the container CAP_SYS_PTRACE"
            }
            Self::NotExportable => {
                "GPU memory is staged through the host, because neither buffer has a CUDA IPC handle, as pool, \
                 VMM and managed memory have not; allocate one side with cudaMalloc"
            }
            Self::OtherContext => {
                "GPU memory is staged through the host, because the buffers are in two CUDA contexts of one \
                 process; allocate both in one context, or use a process for each GPU"
            }
            Self::MappingFailed => {
                "GPU memory is staged through the host, because neither side could map the other's buffer; \
                 check that the GPUs have peer access (nvidia-smi topo -p2p r) and memory to spare"
            }
        }
    }
}

/// The fastest route that may work. Only the side that owns GPU memory ever works on it, so that a host-only
/// process never initialises CUDA and no context appears on a GPU that a process did not use.
pub(crate) fn select(facts: &Facts<'_>) -> (Route, Option<Detour>) {
    use Class::{Gpu, Heap, Shared};
    use Mover::{CudaIpc, InProcess, Mapped, ProcessVm};
    use Route::{Own, Peer};

    let first = |candidates: &[(bool, Route)], otherwise| {
        let open = candidates.iter().find(|(possible, route)| *possible && !facts.refused.contains(route));
        open.map_or((Route::Staged, Some(otherwise)), |(_, route)| (*route, None))
    };
    match (facts.near, facts.far) {
        (Gpu { context: near, .. }, Gpu { context: far, .. }) if facts.same_process => {
            first(&[(near == far, Own(InProcess))], Detour::OtherContext)
        }
        (Gpu { exportable: near, .. }, Gpu { exportable: far, .. }) => {
            let detour = if near || far { Detour::MappingFailed } else { Detour::NotExportable };
            first(&[(far, Own(CudaIpc)), (near, Peer(CudaIpc))], detour)
        }
        (Gpu { .. }, Shared) => first(&[(true, Own(Mapped))], Detour::MappingFailed),
        (Shared, Gpu { .. }) => first(&[(true, Peer(Mapped))], Detour::MappingFailed),
        // A GPU cannot reach pageable memory, so some copy through a pinned buffer is the best there is.
        (Gpu { .. }, Heap) | (Heap, Gpu { .. }) => (Route::Staged, None),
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
