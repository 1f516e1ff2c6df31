//! Choosing how a transfer travels, as a pure function of what is known about its two ends.

use serde::{Deserialize, Serialize};

use super::obstacle::Obstacle;
use super::placement::{Distance, Handles, Membership, Mnnvl, Placement};
use super::shape::Direction;

/// Below this, a copy of our own through the kernel ends before a peer would have woken up for its faster one.
pub(crate) const WORTH_WAKING_THE_PEER: u64 = 64 << 10;

/// From the fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Mover {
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

/// A mover, and who runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Own(Mover),
    Peer(Mover),
    /// Each side runs its half.
    Both(Mover),
}

impl Route {
    /// Each link has one that always works.
    pub(crate) fn is_last_resort(self) -> bool {
        matches!(self, Self::Both(Mover::Staged | Mover::Tcp))
    }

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
    Gpu(GpuClass),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GpuClass {
    pub(crate) context: u64,
    pub(crate) origin: Origin,
    pub(crate) handles: Handles,
    pub(crate) is_registrable: bool,
    /// Looked up only where it matters.
    pub(crate) membership: Membership,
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
            Self::Gpu(gpu) => Some(gpu.context),
            _ => None,
        }
    }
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
    pub(crate) placement: &'a Placement,
    /// Routes that were tried for this transfer and did not work.
    pub(crate) refused: &'a [Route],
}

const MAX_CANDIDATES: usize = 7;

/// A route, and why each faster one lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Choice {
    pub(crate) route: Route,
    losers: [Option<(Mover, Obstacle)>; MAX_CANDIDATES],
    /// It is of a slower class than such memory, so placed, could take.
    pub(crate) is_slow: bool,
}

impl Choice {
    /// For each faster mover, the most telling reason.
    pub(crate) fn losers(&self) -> Vec<(Mover, Obstacle)> {
        use Obstacle::{NoFabricHandle, NotExportable, NotPreferred, NotShared};
        let mut losers: Vec<_> = self.losers.into_iter().flatten().collect();
        losers.retain(|(mover, _)| *mover != self.route.mover());
        // What is wrong with one buffer counts only if the other has nothing else to say.
        losers.sort_by_key(|&(mover, obstacle)| {
            (mover, obstacle == NotPreferred, matches!(obstacle, NotShared | NotExportable | NoFabricHandle))
        });
        losers.dedup_by_key(|(mover, _)| *mover);
        losers
    }
}

/// The fastest route that may work. Only the side that owns GPU memory ever works on it, so that a host-only
/// process never initialises CUDA and no context appears on a GPU that a process did not use.
pub(crate) fn select(facts: &Facts<'_>) -> Choice {
    let mut choice = by_class(facts);
    choice.is_slow |= match choice.route.mover() {
        Mover::RdmaStaged => bars_registration(facts) != Some(Obstacle::SoftwareCard),
        Mover::Tcp => facts.placement.over_rdma,
        _ => false,
    };
    choice
}

/// Why the cards cannot reach both buffers in place.
fn bars_registration(facts: &Facts<'_>) -> Option<Obstacle> {
    let bars = |(class, card_reaches_gpus)| match class {
        Class::Gpu(gpu) => unless(card_reaches_gpus, Obstacle::SoftwareCard)
            .or(unless(gpu.is_registrable, Obstacle::NotRegistrable)),
        _ => None,
    };
    [facts.near, facts.far].into_iter().zip(facts.placement.cards_reach_gpus).find_map(bars)
}

fn by_class(facts: &Facts<'_>) -> Choice {
    use Class::{Gpu, Heap, Shared};
    use Route::{Own, Peer};

    let placement = facts.placement;
    let no_sharing = placement.bars_shared_memory();
    let mut choice = match (facts.near, facts.far) {
        (Gpu(near), Gpu(far)) => return between_gpus(facts, near, far),
        (Gpu(_), Shared) => first_open(facts, &[(Own(Mover::Mapped), no_sharing)]),
        (Shared, Gpu(_)) => first_open(facts, &[(Peer(Mover::Mapped), no_sharing)]),
        // A GPU cannot reach pageable memory, so some copy through a pinned buffer is the best there is.
        (Gpu(_), Heap) | (Heap, Gpu(_)) => {
            return first_open(facts, &[(Own(Mover::Mapped), no_sharing.or(Some(Obstacle::NotShared)))]);
        }
        _ => on_the_host(facts),
    };
    // A link that is slow is reported when it is made.
    choice.is_slow = choice.route == Route::Both(Mover::Staged) && !placement.stands_in_for_tcp();
    choice
}

fn first_open(facts: &Facts<'_>, candidates: &[(Route, Option<Obstacle>)]) -> Choice {
    let last_resort = Route::Both(if facts.placement.over_tcp { Mover::Tcp } else { Mover::Staged });
    let mut choice = Choice { route: last_resort, losers: [None; MAX_CANDIDATES], is_slow: false };
    let by_rdma = (facts.placement.over_rdma).then(|| {
        [(Route::Own(Mover::Rdma), bars_registration(facts)), (Route::Both(Mover::RdmaStaged), None)]
    });
    for (&(route, obstacle), loser) in
        candidates.iter().chain(by_rdma.iter().flatten()).zip(&mut choice.losers)
    {
        let failure = facts.refused.contains(&route).then(|| match route.mover() {
            Mover::InProcess => Obstacle::OtherContext,
            Mover::CudaIpc => Obstacle::ImportFailed,
            Mover::GpuStaged => Obstacle::GpuStagingFailed,
            Mover::ProcessVm => Obstacle::ProcessVmDenied,
            Mover::Rdma | Mover::RdmaStaged => Obstacle::RegistrationFailed,
            _ => Obstacle::MappingFailed,
        });
        match obstacle.or(failure) {
            Some(obstacle) => *loser = Some((route.mover(), obstacle)),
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
        // Over TCP, the distance is only the peer's claim.
        Distance::Itself => {
            placement.bars_shared_memory().or(unless(placement.switches.to_itself, Obstacle::SelfOff))
        }
        Distance::Process => placement.bars_shared_memory(),
        Distance::Host | Distance::Network => Some(Obstacle::OtherProcess),
    }
}

fn on_the_host(facts: &Facts<'_>) -> Choice {
    use Mover::{InProcess, Mapped, ProcessVm};
    use Route::{Own, Peer};

    let Facts { placement, near, far, .. } = *facts;
    let (own_vm, peer_vm) = match facts.direction {
        Direction::Get => (placement.own_vm.read, placement.peer_vm.write),
        Direction::Put => (placement.own_vm.write, placement.peer_vm.read),
    };
    let no_sharing = placement.bars_shared_memory();
    let mapping = |class| no_sharing.or(unless(class == Class::Shared, Obstacle::NotShared));
    let too_small = unless(facts.bytes >= WORTH_WAKING_THE_PEER || !own_vm, Obstacle::TooSmallToWakeThePeer);
    let no_vm =
        if placement.switches.process_vm { Obstacle::ProcessVmDenied } else { Obstacle::ProcessVmOff };
    let candidates = [
        (Own(InProcess), bars_in_process(placement)),
        (Own(Mapped), mapping(far)),
        (Peer(Mapped), mapping(near).or(too_small)),
        (Own(ProcessVm), no_sharing.or(unless(own_vm, no_vm))),
        (Peer(ProcessVm), no_sharing.or(unless(peer_vm, no_vm))),
    ];
    // A process does not call `process_vm_*` on itself.
    first_open(facts, &candidates[..if placement.distance <= Distance::Process { 3 } else { 5 }])
}

fn between_gpus(facts: &Facts<'_>, near: GpuClass, far: GpuClass) -> Choice {
    use Mover::{CudaIpc, GpuStaged, InProcess};
    use Route::{Both, Own, Peer};

    let Placement { distance, switches, .. } = *facts.placement;
    let barrier = facts.placement.bars_cuda_ipc([near.membership, far.membership]);
    let mapping = |gpu: GpuClass| barrier.or(facts.placement.shares_by_fabric(gpu.handles).err());
    // Our kernel reaches one context. The driver's copy crosses them, but for plain memory alone.
    let one_copy_does =
        near.context == far.context || (facts.contiguous && [near.origin, far.origin] == [Origin::Plain; 2]);
    // Pool memory is mapped anew for each message, where ours would be mapped once.
    let ours_is_cheaper =
        near.origin != Origin::Pool && far.origin == Origin::Pool && !facts.far_is_registered;
    let candidates = [
        (Own(InProcess), bars_in_process(facts.placement).or(unless(one_copy_does, Obstacle::OtherContext))),
        (Peer(CudaIpc), unless(ours_is_cheaper, Obstacle::NotPreferred).or(mapping(near))),
        (Own(CudaIpc), mapping(far)),
        (Peer(CudaIpc), mapping(near)),
        (Both(GpuStaged), barrier.or(unless(switches.gpu_staging, Obstacle::GpuStagingOff))),
    ];
    let mut choice = first_open(facts, &candidates[..if distance <= Distance::Process { 1 } else { 5 }]);

    let is_as_asked = match barrier {
        // Whoever switches shared memory off wants the network.
        Some(Obstacle::CudaIpcOff | Obstacle::ShmOff) if !switches.shm && facts.placement.over_tcp => true,
        _ if facts.placement.stands_in_for_tcp() => true,
        None | Some(Obstacle::NoImex) => false,
        Some(_) => distance == Distance::Network && switches.mnnvl != Mnnvl::Yes,
    };
    choice.is_slow = matches!(choice.route, Both(_) | Own(Mover::Rdma)) && !is_as_asked;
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
            for near @ far in [Class::Heap, Class::Shared, gpu] {
                let facts = Facts {
                    direction: Direction::Put,
                    bytes: 1,
                    near,
                    far,
                    contiguous: true,
                    far_is_registered: true,
                    placement,
                    refused: &[],
                };
                assert_eq!(select(&facts).route, Route::Both(Mover::Tcp), "{distance:?} {near:?}");
            }
        }
    }
}
