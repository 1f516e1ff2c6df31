//! Choosing how a transfer travels, as a pure function of what is known about its two ends.

use serde::{Deserialize, Serialize};

use super::obstacle::Obstacle;
use super::placement::{Distance, Handles, Membership, Mnnvl, Placement};
use super::shape::Direction;

/// Below this size, our own `process_vm_*` copy finishes before the peer could wake up to make its faster, mapped copy.
pub(crate) const WORTH_WAKING_THE_PEER: u64 = 64 << 10;
/// From this size on, the process that has pinned memory copies to or from the other's GPU. A shorter copy is staged,
/// because two processes that take turns on one GPU wait 150 µs for each turn.
pub(crate) const WORTH_MAPPING_THE_GPU: u64 = 256 << 10;
/// A message to or from a GPU that is shorter than this is staged, so that the NICs need not register its allocation.
pub(crate) const WORTH_REGISTERING: u64 = (8 << 10) + 1;
/// From this size on, staging between a GPU and host memory costs enough to deserve a warning.
const WORTH_PINNING: u64 = 32 << 20;

/// The number of pieces of this size from which staging a copy beats `process_vm_*`, or `None` if it never does. That
/// call pins the pages of each piece separately, whereas staging costs a round trip and a second copy.
pub(crate) fn pieces_worth_staging(piece_size: u64) -> Option<u64> {
    match piece_size {
        0..=2048 => Some(32),
        2049..=8192 => Some(128),
        _ => None,
    }
}

/// A way to move bulk data. Its position here is its code on the wire, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PathKind {
    InProcess,
    CudaIpc,
    GpuStaged,
    Mapped,
    ProcessVm,
    Staged,
    Rdma,
    RdmaStaged,
    Tcp,
}

/// Lists the variants of `Self`, and fails to compile if one is missing.
macro_rules! every_variant {
    ($($variant:ident),*) => {{
        let all = &[$(Self::$variant),*];
        let ($(Self::$variant)|*) = all[0];
        all
    }};
}

impl PathKind {
    pub(crate) const ALL: &[Self] =
        every_variant![InProcess, CudaIpc, GpuStaged, Mapped, ProcessVm, Staged, Rdma, RdmaStaged, Tcp];
    pub(crate) const COUNT: usize = Self::ALL.len();

    /// Orders the kinds by speed: 0 is the fastest.
    pub(crate) fn rank(self) -> u8 {
        match self {
            Self::InProcess => 0,
            Self::CudaIpc => 1,
            Self::GpuStaged => 2,
            Self::Mapped => 3,
            Self::ProcessVm => 4,
            Self::Staged => 5,
            Self::Rdma => 6,
            Self::RdmaStaged => 7,
            Self::Tcp => 8,
        }
    }
}

/// A kind of path, and who runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Own(PathKind),
    Peer(PathKind),
    /// Each side runs its half.
    Both(PathKind),
}

impl Route {
    /// True for the routes that always work. Every link has one of them.
    pub(crate) fn is_last_resort(self) -> bool {
        matches!(self, Self::Both(PathKind::Staged | PathKind::Tcp))
    }

    pub(crate) fn kind(self) -> PathKind {
        match self {
            Self::Own(kind) | Self::Peer(kind) | Self::Both(kind) => kind,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Heap,
    Shared,
    /// Page-locked host memory, which its owner's GPU reaches from the context with this id.
    Pinned(u64),
    Gpu(GpuClass),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GpuClass {
    pub(crate) context: u64,
    pub(crate) origin: Origin,
    pub(crate) handles: Handles,
    pub(crate) is_registrable: bool,
    /// Looked up only if `Placement::may_use_fabric`, and otherwise the default.
    pub(crate) membership: Membership,
}

/// How a GPU buffer was allocated, as far as that affects its route.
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
            Self::Gpu(gpu) => Some(gpu.context),
            _ => None,
        }
    }
}

/// A transfer, as the side that starts it sees it.
pub(crate) struct Facts<'a> {
    pub(crate) direction: Direction,
    pub(crate) bytes: u64,
    pub(crate) local: Class,
    pub(crate) remote: Class,
    pub(crate) contiguous: bool,
    /// How many contiguous pieces the whole transfer has.
    pub(crate) pieces: u64,
    /// The copy casts or transposes, so a CPU or GPU has to see each element.
    pub(crate) converts: bool,
    /// The remote buffer is part of a region, and so stays mapped from one transfer to the next.
    pub(crate) remote_is_registered: bool,
    pub(crate) placement: &'a Placement,
    /// Routes that were tried for this transfer and did not work.
    pub(crate) refused: &'a [Route],
}

/// A route, and why each faster one lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Choice {
    pub(crate) route: Route,
    /// For each kind of path that was tried and rejected, its most specific obstacle.
    losers: [Option<(PathKind, Obstacle)>; PathKind::COUNT],
    /// The route is of a slower class than this memory and placement could reach, which calls for a warning.
    pub(crate) is_slow: bool,
    /// The route is the best for this memory, but other memory would move several times faster. That calls for a
    /// warning too, though never for an error.
    pub(crate) is_far_from_bus: bool,
}

impl Choice {
    /// The faster kinds of path, the fastest first, each with the reason why it lost.
    pub(crate) fn losers(&self) -> Vec<(PathKind, Obstacle)> {
        let mut losers: Vec<_> = self.losers.into_iter().flatten().collect();
        losers.retain(|(kind, _)| *kind != self.route.kind());
        losers.sort_by_key(|(kind, _)| kind.rank());
        losers
    }

    /// Whether the route depends on the peer, though a slower one would work without it.
    pub(crate) fn needs_running_peer(&self) -> bool {
        self.losers[PathKind::ProcessVm as usize]
            .is_some_and(|(_, obstacle)| obstacle == Obstacle::SmallPieces)
    }

    /// Whether `process_vm_*` lost only because it cannot cast, and no mapping has failed.
    fn is_staged_to_convert(&self) -> bool {
        self.losers().iter().all(|(_, obstacle)| !obstacle.is_notable())
            && self.losers().contains(&(PathKind::ProcessVm, Obstacle::Converts))
    }

    fn add_loser(&mut self, kind: PathKind, obstacle: Obstacle) {
        use Obstacle::{NoFabricHandle, NotExportable, NotPreferred, NotShared};
        // A kind is tried from both sides. Report an obstacle that concerns only one buffer if there is no more
        // specific one.
        let vagueness = |obstacle| match obstacle {
            NotPreferred => 3,
            NotShared | NotExportable | NoFabricHandle => 2,
            Obstacle::SmallPieces => 0,
            _ => 1,
        };
        let loser = &mut self.losers[kind as usize];
        if loser.is_none_or(|(_, known)| vagueness(obstacle) < vagueness(known)) {
            *loser = Some((kind, obstacle));
        }
    }
}

/// The fastest route that may work. Only the side that owns GPU memory ever works on it, so that a host-only
/// process never initialises CUDA and no context appears on a GPU that a process did not use.
pub(crate) fn select(facts: &Facts<'_>) -> Choice {
    let mut choice = by_class(facts);
    choice.is_slow |= match choice.route.kind() {
        PathKind::RdmaStaged => !matches!(
            bars_registration(facts),
            Some(Obstacle::SoftwareNic | Obstacle::Converts | Obstacle::TooSmallToRegister)
        ),
        PathKind::Tcp => facts.placement.over_rdma,
        _ => false,
    };
    choice
}

/// Why the NICs should not reach both buffers in place, or `None` if they should.
fn bars_registration(facts: &Facts<'_>) -> Option<Obstacle> {
    let bars = |(class, nic_reaches_gpus)| match class {
        Class::Gpu(gpu) => unless(nic_reaches_gpus, Obstacle::SoftwareNic)
            .or(unless(gpu.is_registrable, Obstacle::NotRegistrable)),
        _ => None,
    };
    let mut sides = [facts.local, facts.remote].into_iter().zip(facts.placement.nics_reach_gpus);
    let is_short_gpu_message = !facts.remote_is_registered
        && facts.bytes < WORTH_REGISTERING
        && facts.local.context().or(facts.remote.context()).is_some()
        && !facts.refused.contains(&Route::Both(PathKind::RdmaStaged));
    unless(!facts.converts, Obstacle::Converts)
        .or(is_short_gpu_message.then_some(Obstacle::TooSmallToRegister))
        .or_else(|| sides.find_map(bars))
}

fn by_class(facts: &Facts<'_>) -> Choice {
    use Class::{Gpu, Shared};
    use Route::{Own, Peer};

    let placement = facts.placement;
    let no_sharing = placement.bars_shared_memory();
    let mut choice = match (facts.local, facts.remote) {
        (Gpu(local), Gpu(remote)) => return between_gpus(facts, local, remote),
        (Gpu(_), Shared) => first_usable(facts, &[(Own(PathKind::Mapped), no_sharing)]),
        (Shared, Gpu(_)) => first_usable(facts, &[(Peer(PathKind::Mapped), no_sharing)]),
        (Gpu(gpu), host) => return across_the_bus(facts, gpu, host, Peer(PathKind::CudaIpc)),
        (host, Gpu(gpu)) => return across_the_bus(facts, gpu, host, Own(PathKind::CudaIpc)),
        _ => on_the_host(facts),
    };
    // TCP is not marked slow here, because a slow link is reported when it is made.
    choice.is_slow = choice.route == Route::Both(PathKind::Staged)
        && !placement.stands_in_for_tcp()
        && !choice.needs_running_peer()
        && !choice.is_staged_to_convert();
    choice
}

/// Between a GPU and host memory that is not a shared buffer. Only the process that has pinned the host memory can
/// reach it with a GPU. So between two processes, that process maps the other's GPU buffer, by the route `by_ipc`.
fn across_the_bus(facts: &Facts<'_>, gpu: GpuClass, host: Class, by_ipc: Route) -> Choice {
    let placement = facts.placement;
    let not_pinned = unless(matches!(host, Class::Pinned(_)), Obstacle::NotPinned);
    let direct = if placement.distance <= Distance::Process {
        let route = Route::Own(PathKind::InProcess);
        let was_unpinned = facts.refused.contains(&route).then_some(Obstacle::NotPinned);
        (route, bars_in_process(placement).or(not_pinned).or(was_unpinned))
    } else {
        let obstacle = (placement.bars_cuda_ipc(Default::default()))
            .or(not_pinned)
            .or(placement.shares_by_fabric(gpu.handles).err().map(|_| Obstacle::GpuNotExportable))
            .or(unless(facts.bytes >= WORTH_MAPPING_THE_GPU, Obstacle::TooSmallToMap));
        (by_ipc, obstacle)
    };
    let mapped = (Route::Own(PathKind::Mapped), placement.bars_shared_memory().or(Some(Obstacle::NotShared)));
    let mut choice = first_usable(facts, &[direct, mapped]);
    choice.is_far_from_bus = choice.route == Route::Both(PathKind::Staged)
        && facts.bytes >= WORTH_PINNING
        && !placement.stands_in_for_tcp();
    choice
}

fn first_usable(facts: &Facts<'_>, candidates: &[(Route, Option<Obstacle>)]) -> Choice {
    let last_resort = Route::Both(if facts.placement.over_tcp { PathKind::Tcp } else { PathKind::Staged });
    let mut choice = Choice {
        route: last_resort,
        losers: [None; PathKind::COUNT],
        is_slow: false,
        is_far_from_bus: false,
    };
    let by_rdma = (facts.placement.over_rdma).then(|| {
        [(Route::Own(PathKind::Rdma), bars_registration(facts)), (Route::Both(PathKind::RdmaStaged), None)]
    });
    for &(route, obstacle) in candidates.iter().chain(by_rdma.iter().flatten()) {
        let failure = facts.refused.contains(&route).then(|| match route.kind() {
            PathKind::InProcess => Obstacle::OtherContext,
            PathKind::CudaIpc => Obstacle::ImportFailed,
            PathKind::GpuStaged => Obstacle::GpuStagingFailed,
            PathKind::ProcessVm => Obstacle::ProcessVmDenied,
            PathKind::Rdma | PathKind::RdmaStaged => Obstacle::RegistrationFailed,
            _ => Obstacle::MappingFailed,
        });
        match obstacle.or(failure) {
            Some(obstacle) => choice.add_loser(route.kind(), obstacle),
            None => return Choice { route, ..choice },
        }
    }
    choice
}

fn unless(condition: bool, obstacle: Obstacle) -> Option<Obstacle> {
    (!condition).then_some(obstacle)
}

fn bars_in_process(placement: &Placement) -> Option<Obstacle> {
    match placement.distance {
        // Over TCP, the distance is only the peer's claim, so its addresses must not be used.
        Distance::Itself => {
            placement.bars_shared_memory().or(unless(placement.switches.to_itself, Obstacle::SelfOff))
        }
        Distance::Process => placement.bars_shared_memory(),
        Distance::Host | Distance::Network => Some(Obstacle::OtherProcess),
    }
}

fn on_the_host(facts: &Facts<'_>) -> Choice {
    use PathKind::{InProcess, Mapped, ProcessVm};
    use Route::{Own, Peer};

    let Facts { placement, local, remote, .. } = *facts;
    let (own_vm, peer_vm) = match facts.direction {
        Direction::Get => (placement.own_vm.read, placement.peer_vm.write),
        Direction::Put => (placement.own_vm.write, placement.peer_vm.read),
    };
    let no_sharing = placement.bars_shared_memory();
    let mapping = |class| no_sharing.or(unless(class == Class::Shared, Obstacle::NotShared));
    let too_small = unless(facts.bytes >= WORTH_WAKING_THE_PEER || !own_vm, Obstacle::TooSmallToWakeThePeer);
    let no_vm =
        if placement.switches.process_vm { Obstacle::ProcessVmDenied } else { Obstacle::ProcessVmOff };
    let is_better_staged = facts.pieces > 1
        && pieces_worth_staging(facts.bytes / facts.pieces).is_some_and(|enough| facts.pieces >= enough)
        && !facts.refused.contains(&Route::Both(PathKind::Staged));
    let by_kernel = |is_allowed| {
        no_sharing
            .or(unless(!facts.converts, Obstacle::Converts))
            .or(unless(is_allowed, no_vm))
            .or(is_better_staged.then_some(Obstacle::SmallPieces))
    };
    let candidates = [
        (Own(InProcess), bars_in_process(placement)),
        (Own(Mapped), mapping(remote)),
        (Peer(Mapped), mapping(local).or(too_small)),
        (Own(ProcessVm), by_kernel(own_vm)),
        (Peer(ProcessVm), by_kernel(peer_vm)),
    ];
    // A process does not call `process_vm_*` on itself.
    first_usable(facts, &candidates[..if placement.distance <= Distance::Process { 3 } else { 5 }])
}

fn between_gpus(facts: &Facts<'_>, local: GpuClass, remote: GpuClass) -> Choice {
    use PathKind::{CudaIpc, GpuStaged, InProcess};
    use Route::{Both, Own, Peer};

    let Placement { distance, switches, .. } = *facts.placement;
    let barrier = facts.placement.bars_cuda_ipc([local.membership, remote.membership]);
    let mapping = |gpu: GpuClass| barrier.or(facts.placement.shares_by_fabric(gpu.handles).err());
    // Our kernel works within one context. The driver's copy can cross contexts, but only for `cudaMalloc` memory.
    let one_copy_suffices = local.context == remote.context
        || (facts.contiguous && [local.origin, remote.origin] == [Origin::Plain; 2]);
    // The peer's pool memory would be mapped anew for each message, whereas the peer would map ours only once.
    let ours_is_cheaper =
        local.origin != Origin::Pool && remote.origin == Origin::Pool && !facts.remote_is_registered;
    let candidates = [
        (
            Own(InProcess),
            bars_in_process(facts.placement).or(unless(one_copy_suffices, Obstacle::OtherContext)),
        ),
        (Peer(CudaIpc), unless(ours_is_cheaper, Obstacle::NotPreferred).or(mapping(local))),
        (Own(CudaIpc), mapping(remote)),
        (Peer(CudaIpc), mapping(local)),
        (Both(GpuStaged), barrier.or(unless(switches.gpu_staging, Obstacle::GpuStagingOff))),
    ];
    let mut choice = first_usable(facts, &candidates[..if distance <= Distance::Process { 1 } else { 5 }]);

    let is_as_asked = match barrier {
        // A user who switches shared memory off has asked for the network.
        Some(Obstacle::CudaIpcOff | Obstacle::ShmOff) if !switches.shm && facts.placement.over_tcp => true,
        _ if facts.placement.stands_in_for_tcp() => true,
        Some(Obstacle::Encrypted) => true,
        None | Some(Obstacle::NoImex) => false,
        Some(_) => distance == Distance::Network && switches.mnnvl != Mnnvl::Yes,
    };
    choice.is_slow = matches!(choice.route, Both(_) | Own(PathKind::Rdma)) && !is_as_asked;
    choice
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::placement::{Switches, VmRights};

    #[test]
    fn whatever_a_tcp_peer_claims_its_addresses_are_not_used() {
        let gpu = Class::Gpu(GpuClass {
            context: 1,
            origin: Origin::Plain,
            handles: Handles::default(),
            is_registrable: true,
            membership: Membership::default(),
        });
        let (rights, switches) = (
            VmRights { read: true, write: true },
            Switches { to_itself: true, shm: true, ..Switches::default() },
        );
        for distance in [Distance::Itself, Distance::Process, Distance::Host, Distance::Network] {
            let placement = &Placement {
                distance,
                over_tcp: true,
                switches,
                own_vm: rights,
                peer_vm: rights,
                ..Placement::default()
            };
            for local @ remote in [Class::Heap, Class::Shared, Class::Pinned(1), gpu] {
                let facts = Facts {
                    direction: Direction::Put,
                    bytes: 1,
                    local,
                    remote,
                    contiguous: true,
                    pieces: 1,
                    converts: false,
                    remote_is_registered: true,
                    placement,
                    refused: &[],
                };
                assert_eq!(select(&facts).route, Route::Both(PathKind::Tcp), "{distance:?} {local:?}");
            }
        }
    }
}
