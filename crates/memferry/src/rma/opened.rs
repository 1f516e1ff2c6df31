//! The peers' regions that we opened.
//!
//! An entry outlives the application's handles, so that opening the key again costs no round trip. It lasts until its
//! owner revokes it or the connection closes.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::kept_launches::KeptLaunches;
use super::{Plan, direct, stale_key};
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::events::Wakeup;
use crate::memory::Remote;
use crate::movers::KeptLaunch;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{Frame, Place, RegionInfo, Rights};
use crate::protocol::sealed::RegionId;
use crate::protocol::select::PathKind;
use crate::protocol::shape::Direction;

/// Checking, routing and mapping a buffer takes as long as the GPU needs for half a megabyte. From this many entries on,
/// a batch's launch is kept, so that the batch can run again without that.
const WORTH_KEEPING: usize = 128;

type RemoteParts = Arc<[Arc<Remote>]>;

enum State {
    Opening,
    /// The region's shared buffers are being mapped. The field is the state to enter once they are.
    Mapping(Box<State>),
    Open {
        rights: Rights,
        parts: RemoteParts,
        is_lease: bool,
    },
    Stale,
}

impl State {
    fn has_unmapped_parts(&self) -> bool {
        matches!(self, Self::Open { parts, .. } if parts.iter().any(|part| part.is_being_mapped()))
    }
}

pub(super) struct OpenedRegion {
    state: State,
    /// Handles and unfinished operations. While there are any, its GPU mappings are not idle.
    users: u32,
    /// The unfinished operations, and how many of them have started.
    operations: FxHashSet<u64>,
    running: u32,
    /// For each `Revoke` that waits for those operations, the extents to unmap.
    releases_owed: Vec<Vec<u64>>,
    kept: KeptLaunches,
}

impl OpenedRegion {
    pub(super) fn is_lease(&self) -> bool {
        matches!(self.state, State::Open { is_lease: true, .. })
    }

    /// Lets its mappings become idle. A lease has none of its own: it shares those of its parent.
    fn forget_imports(&mut self) {
        self.kept = KeptLaunches::default();
        if let State::Open { parts, is_lease: false, .. } = &self.state {
            parts.iter().for_each(|part| part.forget_imports());
        }
    }
}

#[derive(Default)]
struct PeerRegions {
    regions: FxHashMap<RegionId, OpenedRegion>,
    /// The parts of the regions that we have had leases on, by their serials. They stay mapped until they are revoked.
    leased: FxHashMap<u64, RemoteParts>,
    /// The regions that were left in `State::Mapping`.
    being_mapped: Vec<RegionId>,
}

/// A part of a region that our processor reaches by itself.
#[derive(Clone, Copy)]
pub(super) struct PartInReach {
    /// The address of the part's first byte in our process.
    pub(super) start: u64,
    /// That byte's address in the owner's process.
    pub(super) owners_address: u64,
    pub(super) length: u64,
    pub(super) rights: Rights,
    pub(super) kind: PathKind,
}

#[derive(Default)]
pub(super) struct OpenedRegions {
    peers: PeerTable<PeerRegions>,
    /// The last part that `part_in_reach` found, with its peer, region and number. Looking it up again would take a fifth
    /// of a short put's time. Whatever makes an open region stale or removes it must clear this.
    last_in_reach: Cell<Option<(PeerIndex, RegionId, u64, PartInReach)>>,
    /// The regions that may have kept launches.
    to_sweep: FxHashSet<(PeerIndex, RegionId)>,
}

/// The one remote region of a plan that is worth keeping a launch for.
fn region_to_keep_for(plan: &Plan) -> Option<RegionId> {
    let ([region], WORTH_KEEPING..) = (&plan.remote_regions[..], plan.entries.len()) else { return None };
    Some(*region)
}

impl OpenedRegions {
    pub(super) fn get(&self, peer: PeerIndex, region: RegionId) -> Option<&OpenedRegion> {
        self.peers[peer].regions.get(&region)
    }

    /// Whether the region still waits for its owner's description, or for its shared buffers to be mapped.
    pub(super) fn is_opening(&self, peer: PeerIndex, region: RegionId) -> bool {
        self.get(peer, region)
            .is_some_and(|opened| matches!(opened.state, State::Opening | State::Mapping(_)))
    }

    pub(super) fn rights(&self, peer: PeerIndex, region: RegionId) -> Result<Rights> {
        match self.get(peer, region) {
            Some(OpenedRegion { state: State::Open { rights, .. }, .. }) => Ok(*rights),
            _ => Err(stale_key()),
        }
    }

    /// A part as its owner described it, which need not be what the key claimed.
    pub(super) fn part(&self, peer: PeerIndex, place: Place, direction: Direction) -> Result<&Arc<Remote>> {
        let Some(OpenedRegion { state: State::Open { rights, parts, .. }, .. }) =
            self.get(peer, place.region)
        else {
            return Err(stale_key());
        };
        rights.check(direction)?;
        parts.get(place.part as usize).ok_or_else(|| Error::no_such_part("remote", place.part, parts.len()))
    }

    /// A part of a region that is open and no lease, if our processor reaches it.
    #[inline(always)]
    pub(super) fn part_in_reach(&self, peer: PeerIndex, region: &RegionId, part: u64) -> Option<PartInReach> {
        match self.last_in_reach.get() {
            Some(last) if (last.0, last.1, last.2) == (peer, *region, part) => Some(last.3),
            _ => self.find_part_in_reach(peer, region, part),
        }
    }

    #[inline(never)]
    fn find_part_in_reach(&self, peer: PeerIndex, region: &RegionId, part: u64) -> Option<PartInReach> {
        let (remote, rights) = self.unleased_part(peer, region, part)?;
        let (start, kind) = remote.in_reach()?;
        let found =
            PartInReach { start, owners_address: remote.address, length: remote.length, rights, kind };
        self.last_in_reach.set(Some((peer, *region, part, found)));
        Some(found)
    }

    /// A part of a region that is open and no lease, with what we may do to it.
    #[inline]
    pub(super) fn unleased_part(
        &self,
        peer: PeerIndex,
        region: &RegionId,
        part: u64,
    ) -> Option<(&Remote, Rights)> {
        let State::Open { rights, parts, is_lease: false } = &self.peers[peer].regions.get(region)?.state
        else {
            return None;
        };
        Some((parts.get(part as usize)?, *rights))
    }

    /// Where a batch's launch is kept, if the batch has run before.
    pub(super) fn kept_launch(
        &self,
        peer: PeerIndex,
        plan: &Arc<Plan>,
        direction: Direction,
    ) -> Option<&Arc<KeptLaunch>> {
        self.get(peer, region_to_keep_for(plan)?)?.kept.get(plan, direction)
    }

    /// Like `kept_launch`, but makes a place for the launch of a batch that is worth it.
    pub(super) fn keep_launch(
        &mut self,
        peer: PeerIndex,
        plan: &Arc<Plan>,
        direction: Direction,
        cx: &mut Cx,
    ) -> Option<Arc<KeptLaunch>> {
        let region = region_to_keep_for(plan)?;
        let opened = self.peers[peer].regions.get_mut(&region)?;
        let State::Open { is_lease: false, .. } = opened.state else { return None };
        self.to_sweep.insert((peer, region));
        cx.events.request(Wakeup::Sweep);
        Some(opened.kept.get_or_insert(plan, direction, cx.now()))
    }

    /// Drops the kept launches that are idle, and returns whether any is left.
    pub(super) fn sweep(&mut self, now: Instant) -> bool {
        self.to_sweep.retain(|(peer, region)| {
            self.peers[*peer].regions.get_mut(region).is_some_and(|opened| opened.kept.sweep(now))
        });
        !self.to_sweep.is_empty()
    }

    /// Counts a handle or an operation, and asks the owner for the region if it is new to us.
    pub(super) fn add_user(&mut self, peer: PeerIndex, region: RegionId, cx: &mut Cx) -> &mut OpenedRegion {
        let opened = self.peers[peer].regions.entry(region).or_insert_with(|| {
            cx.post(peer, &Frame::Open(region));
            let (operations, releases_owed, kept) = Default::default();
            OpenedRegion { state: State::Opening, users: 0, operations, running: 0, releases_owed, kept }
        });
        opened.users += 1;
        opened
    }

    pub(super) fn add_operation(&mut self, peer: PeerIndex, region: RegionId, id: u64, cx: &mut Cx) {
        self.add_user(peer, region, cx).operations.insert(id);
    }

    /// An operation has started on the region, so the answer to a revocation must wait for it.
    pub(super) fn start_running(&mut self, peer: PeerIndex, region: RegionId) {
        self.peers[peer].regions.entry(region).and_modify(|opened| opened.running += 1);
    }

    pub(super) fn remove_operation(
        &mut self,
        peer: PeerIndex,
        region: RegionId,
        id: u64,
        was_running: bool,
        cx: &mut Cx,
    ) {
        if let Some(opened) = self.peers[peer].regions.get_mut(&region) {
            opened.operations.remove(&id);
            opened.running -= u32::from(was_running);
            self.remove_user(peer, region, cx);
        }
    }

    pub(super) fn remove_user(&mut self, peer: PeerIndex, region: RegionId, cx: &mut Cx) {
        if let Some(opened) = self.peers[peer].regions.get_mut(&region) {
            opened.users -= 1;
            if opened.users == 0 || !opened.releases_owed.is_empty() {
                self.release_if_idle(peer, region, cx);
            }
        }
    }

    /// Once nothing runs on a region, answers its revocations, and drops its mappings if it has no users.
    fn release_if_idle(&mut self, peer: PeerIndex, region: RegionId, cx: &mut Cx) {
        let regions = &mut self.peers[peer].regions;
        let Some(opened) = regions.get_mut(&region).filter(|opened| opened.running == 0) else { return };
        let owed = std::mem::take(&mut opened.releases_owed);
        if opened.users == 0 {
            opened.forget_imports();
            if let State::Stale = opened.state {
                regions.remove(&region);
            }
        }
        for extents in owed {
            cx.mappings.release_region(peer, region, extents, &mut cx.links, &mut cx.events);
        }
    }

    pub(super) fn handle_opened(
        &mut self,
        peer: PeerIndex,
        region: RegionId,
        info: Option<RegionInfo>,
        cx: &mut Cx,
    ) -> Result<()> {
        let state = match info {
            Some(RegionInfo { rights, parent_serial, parts }) => {
                let resolve = |part| {
                    let mut part = cx.resolve(peer, part)?;
                    part.is_registered = true;
                    part.direct_path = direct::path_to(&part, &cx.links[peer].placement);
                    Ok(Arc::new(part))
                };
                let mut parts: RemoteParts = parts.into_iter().map(resolve).collect::<Result<_>>()?;
                if let Some(serial) = parent_serial {
                    parts = self.peers[peer].leased.entry(serial).or_insert(parts).clone();
                }
                State::Open { rights, parts, is_lease: parent_serial.is_some() }
            }
            None => State::Stale,
        };
        if self.get(peer, region).is_some_and(|opened| matches!(opened.state, State::Opening)) {
            self.finish_opening(peer, region, state, cx);
        }
        Ok(())
    }

    pub(super) fn handle_segment_mapped(&mut self, peer: PeerIndex, cx: &mut Cx) {
        for region in std::mem::take(&mut self.peers[peer].being_mapped) {
            if let Some(OpenedRegion { state: State::Mapping(next), .. }) =
                self.peers[peer].regions.get_mut(&region)
            {
                let state = std::mem::replace(&mut **next, State::Opening);
                self.finish_opening(peer, region, state, cx);
            }
        }
    }

    /// Gives a region the state that its owner described, now or when its parts are mapped.
    fn finish_opening(&mut self, peer: PeerIndex, region: RegionId, state: State, cx: &mut Cx) {
        let PeerRegions { regions, being_mapped, .. } = &mut self.peers[peer];
        let Some(opened) = regions.get_mut(&region) else { return };
        if state.has_unmapped_parts() {
            opened.state = State::Mapping(Box::new(state));
            being_mapped.push(region);
        } else {
            opened.state = state;
            self.release_if_idle(peer, region, cx);
        }
    }

    /// Returns the operations on the region, oldest first, which must now be stopped.
    pub(super) fn handle_revoke(
        &mut self,
        peer: PeerIndex,
        region: RegionId,
        serial: Option<u64>,
        extents: Vec<u64>,
        cx: &mut Cx,
    ) -> Vec<u64> {
        self.last_in_reach.set(None);
        let of_peer = &mut self.peers[peer];
        serial.and_then(|serial| of_peer.leased.remove(&serial));
        let Some(opened) = of_peer.regions.get_mut(&region) else {
            cx.mappings.release_region(peer, region, extents, &mut cx.links, &mut cx.events);
            return Vec::new();
        };
        opened.state = State::Stale;
        opened.kept = KeptLaunches::default();
        opened.releases_owed.push(extents);
        let mut operations: Vec<_> = std::mem::take(&mut opened.operations).into_iter().collect();
        operations.sort_unstable();
        self.release_if_idle(peer, region, cx);
        operations
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.last_in_reach.set(None);
        // A job that only waits for the peer's answer may still hold a part.
        self.peers.remove(peer).regions.values_mut().for_each(OpenedRegion::forget_imports);
    }
}
