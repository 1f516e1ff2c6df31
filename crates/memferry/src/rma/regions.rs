//! Our regions: who may reach them, who has, and taking them back.
//!
//! A lease is a region of its own over its parent's parts, and revoking it unmaps nothing. A revocation is over when our
//! own uses and the leases have ended, and every peer has answered or gone.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::stale_key;
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::events::{Deregistered, Wakeup};
use crate::memory::Local;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{Frame, Place, RegionInfo, Rights};
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::Direction;
use crate::requests::{Report, RequestKey};
use crate::transfers::Transfers;

/// A revocation that takes longer gets a warning.
pub(super) const STALL: Duration = Duration::from_secs(2);

enum Family {
    Lease {
        parent: RegionId,
    },
    Parent {
        /// Names the region to the holders of its leases, who must not learn its key.
        serial: u64,
        leases: FxHashSet<RegionId>,
        /// The peers that have been told its parts under that serial.
        lessees: FxHashSet<PeerIndex>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Live,
    Revoking,
    /// Nobody holds it any more, and its registrations with NICs are being undone.
    Deregistering,
}

/// A count for each peer. A peer whose count is 0 has no entry.
#[derive(Default)]
struct PeerCounts(FxHashMap<PeerIndex, u32>);

impl PeerCounts {
    fn add(&mut self, peer: PeerIndex) {
        *self.0.entry(peer).or_default() += 1;
    }

    /// Returns whether the peer had a count.
    fn subtract(&mut self, peer: PeerIndex) -> bool {
        let Entry::Occupied(mut count) = self.0.entry(peer) else { return false };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
        true
    }

    fn contains(&self, peer: PeerIndex) -> bool {
        self.0.contains_key(&peer)
    }

    fn peers(&self) -> impl Iterator<Item = PeerIndex> {
        self.0.keys().copied()
    }
}

pub(super) struct Region {
    parts: Arc<[Arc<Local>]>,
    pub(super) rights: Rights,
    pub(super) writable: bool,
    family: Family,
    state: State,
    /// How many of our operations, and of the copies that we make for peers, touch the region.
    uses: u32,
    /// How many of those uses are our operations with each peer.
    operations: PeerCounts,
    /// The peers that opened the region. During a revocation, each is counted once for every `Released` that it owes.
    holders: PeerCounts,
    /// The peers that were shown it under a lease, or to make a copy for us, and may have kept the mapping.
    mappers: FxHashSet<PeerIndex>,
    /// The requests that finish with its revocation.
    requests: Vec<RequestKey>,
    /// The application has been told that nobody can touch it any more.
    is_known_quiesced: bool,
}

impl Region {
    fn new(parts: Arc<[Arc<Local>]>, rights: Rights, writable: bool, family: Family) -> Self {
        let (operations, holders, mappers, requests) = Default::default();
        Self {
            parts,
            rights,
            writable,
            family,
            state: State::Live,
            uses: 0,
            operations,
            holders,
            mappers,
            requests,
            is_known_quiesced: false,
        }
    }

    /// Whether the application has the memory back, and does not wait for the revocation to finish.
    fn is_no_longer_awaited(&self, cx: &Cx) -> bool {
        self.is_known_quiesced && self.requests.iter().all(|&request| cx.requests.is_abandoned(request))
    }

    fn leases(&self) -> Vec<RegionId> {
        match &self.family {
            Family::Parent { leases, .. } => leases.iter().copied().collect(),
            Family::Lease { .. } => Vec::new(),
        }
    }

    /// `side` is what the error calls the region.
    pub(super) fn part(&self, side: &str, place: Place) -> Result<&Arc<Local>> {
        self.parts
            .get(place.part as usize)
            .ok_or_else(|| Error::no_such_part(side, place.part, self.parts.len()))
    }

    /// Tells peers to stop using it and to unmap it. Each owes a `Released`.
    fn ask_to_release(&mut self, id: RegionId, peers: impl IntoIterator<Item = PeerIndex>, cx: &mut Cx) {
        let (serial, to_unmap) = match self.family {
            Family::Parent { serial, .. } => (Some(serial), &self.parts[..]),
            Family::Lease { .. } => (None, &[][..]),
        };
        for peer in peers {
            for segment in to_unmap.iter().filter_map(|part| part.segment()) {
                cx.mappings.withdraw_segment(peer, segment.id, &mut cx.links, &mut cx.events);
            }
            if let Some(access) = cx.links[peer].access() {
                access.count_posted_revocation();
            }
            let extents = to_unmap.iter().flat_map(|part| part.extents()).map(|extent| extent.name).collect();
            cx.post(peer, &Frame::Revoke { region: id, serial, extents });
            self.holders.add(peer);
        }
    }

    /// Whether a peer that has been asked to release it is sure never to touch it again, answer or not.
    fn is_out_of_reach_of(&self, peer: PeerIndex, transfers: &Transfers, cx: &mut Cx) -> bool {
        match cx.links[peer].access() {
            Some(access) => access.is_peer_idle(),
            // Over a network, a peer reaches by itself only what it has mapped or has a window on.
            None => self.parts.iter().all(|part| !part.is_exported() && !transfers.has_window(peer, part)),
        }
    }
}

#[derive(Default)]
pub(super) struct Regions {
    regions: FxHashMap<RegionId, Region>,
    /// The regions of which each peer is a holder or a mapper.
    by_peer: PeerTable<FxHashSet<RegionId>>,
    last_serial: u64,
    by_request: FxHashMap<RequestKey, RegionId>,
    /// The revocations that have had no warning, oldest first, each with when it began. Some may be over.
    unwarned: VecDeque<(RegionId, Instant)>,
}

impl Regions {
    pub(super) fn register(
        &mut self,
        id: RegionId,
        parts: Arc<[Arc<Local>]>,
        rights: Rights,
        writable: bool,
    ) {
        self.last_serial += 1;
        let family = Family::Parent {
            serial: self.last_serial,
            leases: FxHashSet::default(),
            lessees: FxHashSet::default(),
        };
        self.regions.insert(id, Region::new(parts, rights, writable, family));
    }

    pub(super) fn lease(&mut self, parent: RegionId, id: RegionId, rights: Rights) {
        if let Some(Region { parts, writable, family: Family::Parent { leases, .. }, .. }) =
            self.regions.get_mut(&parent)
        {
            leases.insert(id);
            let lease = Region::new(parts.clone(), rights, *writable, Family::Lease { parent });
            self.regions.insert(id, lease);
        }
    }

    /// The region with this id, unless its revocation has begun.
    pub(super) fn live(&self, id: RegionId) -> Option<&Region> {
        self.regions.get(&id).filter(|region| region.state == State::Live)
    }

    /// The ids of a region and its leases, unless its revocation has begun.
    pub(super) fn live_with_leases(&self, id: RegionId) -> impl Iterator<Item = RegionId> + use<> {
        self.live(id).map(Region::leases).map(|leases| leases.into_iter().chain([id])).into_iter().flatten()
    }

    /// The buffers of every region, or of those that a peer has been shown. A lease stands for its region.
    pub(super) fn buffers(&self, shown_to: Option<PeerIndex>) -> impl Iterator<Item = &Arc<Local>> {
        let ids: Vec<_> = match shown_to {
            Some(peer) => self.by_peer[peer].iter().collect(),
            None => self.regions.keys().collect(),
        };
        let parent_of = |id: &RegionId| match self.regions.get(id)?.family {
            Family::Lease { parent } => Some(parent),
            Family::Parent { .. } => Some(*id),
        };
        let parents: FxHashSet<_> = ids.into_iter().filter_map(parent_of).collect();
        parents.into_iter().filter_map(|id| self.regions.get(&id)).flat_map(|region| region.parts.iter())
    }

    /// A part that a peer names, with what the peer may do to it.
    pub(super) fn target(&self, place: Place, direction: Direction) -> Result<(Arc<Local>, Rights)> {
        let region = self.live(place.region).ok_or_else(stale_key)?;
        region.rights.check(direction)?;
        Ok((region.part("remote", place)?.clone(), region.rights))
    }

    /// A part of a region that is being [held](Self::hold), even if its revocation has begun.
    pub(super) fn held_part(&self, place: Place) -> Result<&Arc<Local>> {
        self.regions.get(&place.region).ok_or_else(stale_key)?.part("local", place)
    }

    pub(super) fn hold(&mut self, id: RegionId) {
        self.regions.entry(id).and_modify(|region| region.uses += 1);
    }

    pub(super) fn release(&mut self, id: RegionId, transfers: &mut Transfers, cx: &mut Cx) {
        if let Some(region) = self.regions.get_mut(&id) {
            region.uses -= 1;
            if region.state == State::Revoking {
                self.advance_revocation(id, transfers, cx);
            }
        }
    }

    /// Like `hold`, for an operation of ours with this peer.
    pub(super) fn hold_for_operation(&mut self, id: RegionId, peer: PeerIndex) {
        if let Some(region) = self.regions.get_mut(&id) {
            region.uses += 1;
            region.operations.add(peer);
        }
    }

    pub(super) fn release_for_operation(
        &mut self,
        id: RegionId,
        peer: PeerIndex,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        if let Some(region) = self.regions.get_mut(&id) {
            region.operations.subtract(peer);
            self.release(id, transfers, cx);
        }
    }

    /// The peer may have mapped the region without having opened it.
    pub(super) fn add_mapper(&mut self, id: RegionId, peer: PeerIndex) {
        if let Some(region) = self.regions.get_mut(&id) {
            region.mappers.insert(peer);
            self.by_peer[peer].insert(id);
        }
    }

    pub(super) fn handle_open(&mut self, peer: PeerIndex, id: RegionId, cx: &mut Cx) {
        let info = self.admit(peer, id, cx);
        cx.post(peer, &Frame::Opened { region: id, info });
    }

    fn admit(&mut self, peer: PeerIndex, id: RegionId, cx: &mut Cx) -> Option<RegionInfo> {
        let region = self.regions.get_mut(&id).filter(|region| region.state == State::Live)?;
        if !region.holders.contains(peer) {
            region.holders.add(peer);
            self.by_peer[peer].insert(id);
        }
        let rights = region.rights;
        let mut parts = region.parts.clone();
        let mut parent_serial = None;
        if let Family::Lease { parent } = region.family
            && let Family::Parent { serial, lessees, .. } = &mut self.regions.get_mut(&parent)?.family
        {
            parent_serial = Some(*serial);
            if lessees.insert(peer) {
                self.add_mapper(parent, peer);
            } else {
                parts = Arc::default();
            }
        }
        Some(RegionInfo {
            rights,
            parent_serial,
            parts: parts.iter().map(|part| cx.describe(peer, part)).collect(),
        })
    }

    pub(super) fn revoke(
        &mut self,
        id: RegionId,
        request: Option<RequestKey>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let Some(region) = self.regions.get_mut(&id) else {
            return request.map_or((), |request| cx.requests.finish(request, Ok(Report::EMPTY)));
        };
        region.requests.extend(request);
        self.by_request.extend(request.map(|request| (request, id)));
        if region.state != State::Live {
            return;
        }
        region.state = State::Revoking;
        if let Family::Parent { .. } = region.family {
            transfers.begin_revocation(&region.parts);
        }
        let holders = std::mem::take(&mut region.holders);
        region.ask_to_release(id, holders.peers(), cx);
        for lease in region.leases() {
            self.revoke(lease, None, transfers, cx);
        }
        self.advance_revocation(id, transfers, cx);
        if self.regions.contains_key(&id) {
            while self.unwarned.pop_front_if(|(id, _)| !self.regions.contains_key(id)).is_some() {}
            self.unwarned.push_back((id, cx.now()));
            cx.events.request(Wakeup::Sweep);
        }
    }

    pub(super) fn handle_released(
        &mut self,
        peer: PeerIndex,
        id: RegionId,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        if let Some(region) = self.regions.get_mut(&id).filter(|region| region.state == State::Revoking)
            && region.holders.subtract(peer)
        {
            if !region.holders.contains(peer) && !region.mappers.contains(&peer) {
                self.by_peer[peer].remove(&id);
            }
            self.advance_revocation(id, transfers, cx);
        }
    }

    fn advance_revocation(&mut self, id: RegionId, transfers: &mut Transfers, cx: &mut Cx) {
        let Some(region) = self.regions.get_mut(&id).filter(|region| region.state == State::Revoking) else {
            return;
        };
        if region.uses > 0 || matches!(&region.family, Family::Parent { leases, .. } if !leases.is_empty()) {
            return;
        }
        // The mappers are asked last, because until now one of our batches could have shown it to them again.
        let mappers = std::mem::take(&mut region.mappers);
        region.ask_to_release(id, mappers, cx);
        if !region.holders.0.is_empty() {
            return;
        }
        region.state = State::Deregistering;
        let is_parent = matches!(region.family, Family::Parent { .. });
        if !(is_parent && transfers.deregister(None, &region.parts, Deregistered::Region(id), cx)) {
            self.finish_revocation(id, transfers, cx);
        }
    }

    pub(super) fn finish_revocation(&mut self, id: RegionId, transfers: &mut Transfers, cx: &mut Cx) {
        let Some(Region { requests, family, .. }) = self.regions.remove(&id) else { return };
        for request in requests {
            self.by_request.remove(&request);
            cx.requests.finish(request, Ok(Report::EMPTY));
        }
        if let Family::Lease { parent } = family
            && let Some(Region { family: Family::Parent { leases, .. }, .. }) = self.regions.get_mut(&parent)
        {
            leases.remove(&id);
            self.advance_revocation(parent, transfers, cx);
        }
    }

    /// The region that this pending request revokes.
    pub(super) fn revoked_by(&self, request: RequestKey) -> Option<RegionId> {
        self.by_request.get(&request).copied()
    }

    /// The peers that have a region or one of its leases open, or with which we have operations on it. One may be
    /// listed more than once.
    pub(super) fn holders(&self, id: RegionId) -> Vec<PeerIndex> {
        let Some(region) = self.regions.get(&id) else { return Vec::new() };
        let of_leases = region.leases().into_iter().flat_map(|lease| self.holders(lease));
        of_leases.chain(region.holders.peers()).chain(region.operations.peers()).collect()
    }

    /// Whether nobody can touch a region that is being revoked any more, though a peer may still have it mapped.
    fn is_quiesced(&self, id: RegionId, transfers: &Transfers, cx: &mut Cx) -> bool {
        self.regions.get(&id).is_none_or(|region| {
            region.uses == 0
                && region.holders.peers().all(|peer| region.is_out_of_reach_of(peer, transfers, cx))
                && region.leases().into_iter().all(|lease| self.is_quiesced(lease, transfers, cx))
        })
    }

    /// Like `is_quiesced`, and records that the application has been told the answer.
    pub(super) fn report_quiesced(&mut self, id: RegionId, transfers: &Transfers, cx: &mut Cx) -> bool {
        let is_quiesced = self.is_quiesced(id, transfers, cx);
        self.regions.entry(id).and_modify(|region| region.is_known_quiesced = is_quiesced);
        is_quiesced
    }

    /// The revocations that have just become overdue, and whether any other may yet.
    pub(super) fn take_stalled(&mut self, cx: &Cx) -> (Vec<RegionId>, bool) {
        let (now, mut stalled) = (cx.now(), Vec::new());
        let is_due =
            |(id, since): &mut (RegionId, Instant)| now - *since >= STALL || !self.regions.contains_key(id);
        while let Some((id, _)) = self.unwarned.pop_front_if(is_due) {
            stalled
                .extend(self.regions.get(&id).filter(|region| !region.is_no_longer_awaited(cx)).map(|_| id));
        }
        (stalled, !self.unwarned.is_empty())
    }

    /// Forgets a closing peer in every region whose parts it can no longer reach.
    pub(super) fn stop_awaiting(
        &mut self,
        peer: PeerIndex,
        is_out_of_reach: impl Fn(&Local) -> bool,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let is_forgotten = |id: &RegionId| {
            self.regions.get(id).is_none_or(|region| region.parts.iter().all(|part| is_out_of_reach(part)))
        };
        let forgotten: Vec<_> = self.by_peer[peer].extract_if(is_forgotten).collect();
        for id in &forgotten {
            let Some(region) = self.regions.get_mut(id) else { continue };
            region.holders.0.remove(&peer);
            region.mappers.remove(&peer);
            if let Family::Parent { lessees, .. } = &mut region.family {
                lessees.remove(&peer);
            }
        }
        for id in forgotten {
            self.advance_revocation(id, transfers, cx);
        }
    }

    /// `stop_awaiting` must have forgotten the peer in every region.
    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.by_peer.remove(peer);
    }
}
