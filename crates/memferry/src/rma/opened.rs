//! The peers' regions that we opened.
//!
//! An entry outlives the application's handles, so that opening the key again costs no round trip. It lasts until its
//! owner revokes it or the connection closes.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::{Plan, stale_key};
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::memory::Remote;
use crate::movers::PreparedCopy;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{Frame, Place, RegionInfo, Rights};
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::Direction;

/// Checking, routing and mapping a buffer takes as long as the GPU needs for half a megabyte. From this many entries on,
/// a batch's launch is kept, so that the batch can run again without that.
const WORTH_PREPARING: usize = 128;

type RemoteParts = Arc<[Arc<Remote>]>;

enum State {
    Opening,
    Open { rights: Rights, parts: RemoteParts, is_lease: bool },
    Stale,
}

/// The launch of a batch in one direction. Regions never change, so it holds for as long as they stay mapped.
struct Prepared {
    /// Identifies the batch. Adding to a batch gives it a plan at a new address, so a match means that it is unchanged.
    plan: Weak<Plan>,
    direction: Direction,
    copy: Arc<PreparedCopy>,
}

pub(super) struct OpenedRegion {
    state: State,
    /// Handles and unfinished operations. While there are any, its GPU mappings are not idle.
    users: u32,
    /// Operations that have started.
    running: u32,
    /// For each `Revoke` that waits for those operations, the extents to unmap.
    releases_owed: Vec<Vec<u64>>,
    prepared: Vec<Prepared>,
}

impl OpenedRegion {
    pub(super) fn is_opening(&self) -> bool {
        matches!(self.state, State::Opening)
    }

    pub(super) fn is_lease(&self) -> bool {
        matches!(self.state, State::Open { is_lease: true, .. })
    }

    /// Lets its mappings become idle. A lease has none of its own: it shares those of its parent.
    fn forget_imports(&mut self) {
        self.prepared.clear();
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
}

#[derive(Default)]
pub(super) struct OpenedRegions(PeerTable<PeerRegions>);

/// The one remote region of a plan that is worth preparing.
fn region_to_prepare(plan: &Plan) -> Option<RegionId> {
    let ([region], WORTH_PREPARING..) = (&plan.remote_regions[..], plan.entries.len()) else { return None };
    Some(*region)
}

impl OpenedRegions {
    pub(super) fn get(&self, peer: PeerIndex, region: RegionId) -> Option<&OpenedRegion> {
        self.0[peer].regions.get(&region)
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

    /// Where a batch's launch is kept, if the batch has run before.
    pub(super) fn prepared(
        &self,
        peer: PeerIndex,
        plan: &Arc<Plan>,
        direction: Direction,
    ) -> Option<&Arc<PreparedCopy>> {
        let is_it = |it: &&Prepared| it.plan.as_ptr() == Arc::as_ptr(plan) && it.direction == direction;
        self.get(peer, region_to_prepare(plan)?)?.prepared.iter().find(is_it).map(|prepared| &prepared.copy)
    }

    /// Like `prepared`, but makes a place for the launch of a batch that is worth it.
    pub(super) fn prepare(
        &mut self,
        peer: PeerIndex,
        plan: &Arc<Plan>,
        direction: Direction,
    ) -> Option<Arc<PreparedCopy>> {
        if let Some(copy) = self.prepared(peer, plan, direction) {
            return Some(copy.clone());
        }
        let region = self.0[peer].regions.get_mut(&region_to_prepare(plan)?)?;
        let State::Open { is_lease: false, .. } = region.state else { return None };
        region.prepared.retain(|prepared| prepared.plan.strong_count() > 0);
        let prepared = Prepared { plan: Arc::downgrade(plan), direction, copy: Arc::default() };
        Some(region.prepared.push_mut(prepared).copy.clone())
    }

    /// Asks the owner for the region, if it is new to us.
    pub(super) fn add_user(&mut self, peer: PeerIndex, region: RegionId, cx: &mut Cx) {
        match self.0[peer].regions.entry(region) {
            Entry::Occupied(opened) => opened.into_mut().users += 1,
            Entry::Vacant(place) => {
                let (releases_owed, prepared) = Default::default();
                place.insert(OpenedRegion {
                    state: State::Opening,
                    users: 1,
                    running: 0,
                    releases_owed,
                    prepared,
                });
                cx.post(peer, &Frame::Open(region));
            }
        }
    }

    /// One of its users has started to copy, so its revocation must wait.
    pub(super) fn start_running(&mut self, peer: PeerIndex, region: RegionId) {
        self.0[peer].regions.entry(region).and_modify(|opened| opened.running += 1);
    }

    pub(super) fn remove_user(&mut self, peer: PeerIndex, region: RegionId, was_running: bool, cx: &mut Cx) {
        if let Some(opened) = self.0[peer].regions.get_mut(&region) {
            opened.users -= 1;
            opened.running -= u32::from(was_running);
            if opened.users == 0 || !opened.releases_owed.is_empty() {
                self.release_if_idle(peer, region, cx);
            }
        }
    }

    /// Once nothing runs on a region, answers its revocations, and drops its mappings if it has no users.
    fn release_if_idle(&mut self, peer: PeerIndex, region: RegionId, cx: &mut Cx) {
        let regions = &mut self.0[peer].regions;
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
                    Ok(Arc::new(part))
                };
                let mut parts: RemoteParts = parts.into_iter().map(resolve).collect::<Result<_>>()?;
                if let Some(serial) = parent_serial {
                    parts = self.0[peer].leased.entry(serial).or_insert(parts).clone();
                }
                State::Open { rights, parts, is_lease: parent_serial.is_some() }
            }
            None => State::Stale,
        };
        if let Some(opened) = self.0[peer].regions.get_mut(&region).filter(|opened| opened.is_opening()) {
            opened.state = state;
            self.release_if_idle(peer, region, cx);
        }
        Ok(())
    }

    /// Returns whether the region has users, whose operations must now be stopped.
    pub(super) fn handle_revoke(
        &mut self,
        peer: PeerIndex,
        region: RegionId,
        serial: Option<u64>,
        extents: Vec<u64>,
        cx: &mut Cx,
    ) -> bool {
        let of_peer = &mut self.0[peer];
        serial.and_then(|serial| of_peer.leased.remove(&serial));
        let Some(opened) = of_peer.regions.get_mut(&region) else {
            cx.mappings.release_region(peer, region, extents, &mut cx.links, &mut cx.events);
            return false;
        };
        opened.state = State::Stale;
        opened.prepared.clear();
        opened.releases_owed.push(extents);
        let has_users = opened.users > 0;
        self.release_if_idle(peer, region, cx);
        has_users
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        // A job that only waits for the peer's answer may still hold a part.
        self.0.remove(peer).regions.values_mut().for_each(OpenedRegion::forget_imports);
    }
}
