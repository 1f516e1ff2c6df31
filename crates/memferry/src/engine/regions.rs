//! Our regions: who may reach them, and taking that back.
//!
//! A lease is a region of its own over the same parts. It counts as a use of its parent, and unmaps nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::requests::Cancel;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::error::Result;
use crate::memory::Local;
use crate::protocol::frame::{Frame, Place, Rights, Terms};
use crate::protocol::sealed::RegionId;
use crate::region::no_such_part;
use crate::{Error, ErrorKind};

/// A revocation that takes longer gets a warning.
const STALL: Duration = Duration::from_secs(2);

struct Revocation {
    requests: Vec<RequestKey>,
    /// Until the warning has been given.
    since: Option<Instant>,
}

enum Family {
    Lease {
        parent: RegionId,
    },
    /// Lessees are the peers that have been told the parts, under this serial.
    Parent {
        serial: u64,
        leases: FxHashSet<RegionId>,
        lessees: Vec<Peer>,
    },
}

pub(super) struct OwnedRegion {
    parts: Arc<[Arc<Local>]>,
    pub(super) rights: Rights,
    pub(super) writable: bool,
    family: Family,
    /// Our transfers and jobs that touch it, and its leases.
    uses: u32,
    /// Peers that opened it. During a revocation, one entry for each `Released` that is owed.
    holders: Vec<Peer>,
    /// Peers that were shown it under a lease or to make a copy for us, and may have kept the mapping.
    helpers: Vec<Peer>,
    revocation: Option<Revocation>,
}

impl OwnedRegion {
    fn new(parts: Arc<[Arc<Local>]>, rights: Rights, writable: bool, family: Family) -> Self {
        let (holders, helpers) = Default::default();
        Self { parts, rights, writable, family, uses: 0, holders, helpers, revocation: None }
    }

    fn leases(&self) -> Vec<RegionId> {
        match &self.family {
            Family::Parent { leases, .. } => leases.iter().copied().collect(),
            Family::Lease { .. } => Vec::new(),
        }
    }

    pub(super) fn part(&self, side: &str, place: Place) -> Result<&Arc<Local>> {
        self.parts.get(place.part as usize).ok_or_else(|| no_such_part(side, place.part, self.parts.len()))
    }
}

pub(super) fn stale_key() -> Error {
    Error::new(ErrorKind::Revoked, "the remote region was revoked, so its key is stale")
}

impl Engine {
    pub(crate) fn register(
        &mut self,
        id: RegionId,
        parts: Arc<[Arc<Local>]>,
        rights: Rights,
        writable: bool,
    ) {
        let family =
            Family::Parent { serial: self.fresh_id(), leases: FxHashSet::default(), lessees: Vec::new() };
        self.regions.insert(id, OwnedRegion::new(parts, rights, writable, family));
    }

    pub(crate) fn lease(&mut self, parent: RegionId, id: RegionId, rights: Rights) {
        if let Some(OwnedRegion { parts, writable, uses, family: Family::Parent { leases, .. }, .. }) =
            self.regions.get_mut(&parent)
        {
            *uses += 1;
            leases.insert(id);
            let lease = OwnedRegion::new(parts.clone(), rights, *writable, Family::Lease { parent });
            self.regions.insert(id, lease);
        }
    }

    /// A region that takes new work.
    pub(super) fn live_region(&self, id: RegionId) -> Option<&OwnedRegion> {
        self.regions.get(&id).filter(|region| region.revocation.is_none())
    }

    pub(super) fn use_region(&mut self, id: RegionId) {
        self.regions.entry(id).and_modify(|region| region.uses += 1);
    }

    pub(super) fn stop_using_region(&mut self, id: RegionId) {
        self.regions.entry(id).and_modify(|region| region.uses -= 1);
        self.advance_revocation(id);
    }

    pub(super) fn note_helper(&mut self, id: RegionId, peer: Peer) {
        if let Some(region) = self.regions.get_mut(&id).filter(|region| !region.helpers.contains(&peer)) {
            region.helpers.push(peer);
        }
    }

    pub(super) fn on_open(&mut self, peer: Peer, id: RegionId) {
        let grant = self.admit_to_region(peer, id);
        self.post(peer, &Frame::Opened { region: id, grant });
    }

    fn admit_to_region(&mut self, peer: Peer, id: RegionId) -> Option<Terms> {
        let region = self.regions.get_mut(&id).filter(|region| region.revocation.is_none())?;
        if !region.holders.contains(&peer) {
            region.holders.push(peer);
        }
        let (rights, mut parts, mut leased) = (region.rights, region.parts.clone(), None);
        if let Family::Lease { parent } = region.family
            && let Family::Parent { serial, lessees, .. } = &mut self.regions.get_mut(&parent)?.family
        {
            leased = Some(*serial);
            if lessees.contains(&peer) {
                parts = Arc::default();
            } else {
                lessees.push(peer);
                self.note_helper(parent, peer);
            }
        }
        Some(Terms { rights, leased, parts: parts.iter().map(|part| self.expose(peer, part)).collect() })
    }

    pub(crate) fn revoke(&mut self, id: RegionId) -> RequestKey {
        self.begin_revocation(id);
        let request = self.requests.insert(Cancel::Never);
        match self.regions.get_mut(&id).and_then(|region| region.revocation.as_mut()) {
            Some(revocation) => revocation.requests.push(request),
            None => self.requests.finish(request, Ok(Report::EMPTY)),
        }
        request
    }

    pub(crate) fn begin_revocation(&mut self, id: RegionId) {
        let Some(region) = self.regions.get_mut(&id).filter(|region| region.revocation.is_none()) else {
            return;
        };
        region.revocation = Some(Revocation { requests: Vec::new(), since: Some(Instant::now()) });
        let (holders, leases) = (std::mem::take(&mut region.holders), region.leases());
        self.ask_to_release(id, holders);
        leases.into_iter().for_each(|lease| self.begin_revocation(lease));
        self.advance_revocation(id);
        if self.regions.contains_key(&id) {
            self.schedule_sweep();
        }
    }

    fn ask_to_release(&mut self, id: RegionId, peers: Vec<Peer>) {
        let Some(region) = self.regions.get_mut(&id) else { return };
        region.holders.extend(&peers);
        let (leased, to_unmap) = match region.family {
            Family::Parent { serial, .. } => (Some(serial), region.parts.clone()),
            Family::Lease { .. } => (None, Arc::default()),
        };
        for peer in peers {
            for segment in to_unmap.iter().filter_map(|part| part.segment()) {
                self.recall(peer, segment.id);
            }
            let extents = to_unmap.iter().flat_map(|part| part.extents()).map(|extent| extent.name).collect();
            self.post(peer, &Frame::Revoke { region: id, leased, extents });
        }
    }

    fn advance_revocation(&mut self, id: RegionId) {
        let is_due = |region: &&mut OwnedRegion| region.uses == 0 && region.revocation.is_some();
        let Some(region) = self.regions.get_mut(&id).filter(is_due) else { return };
        // Helpers are asked last, because until now one of our batches could have shown it to them again.
        let helpers = std::mem::take(&mut region.helpers);
        if !helpers.is_empty() {
            self.ask_to_release(id, helpers);
        } else if region.holders.is_empty()
            && let Some(OwnedRegion { revocation: Some(revocation), family, .. }) = self.regions.remove(&id)
        {
            revocation
                .requests
                .into_iter()
                .for_each(|request| self.requests.finish(request, Ok(Report::EMPTY)));
            if let Family::Lease { parent } = family {
                if let Some(OwnedRegion { family: Family::Parent { leases, .. }, .. }) =
                    self.regions.get_mut(&parent)
                {
                    leases.remove(&id);
                }
                self.stop_using_region(parent);
            }
        }
    }

    /// The peers that the revocation with this request waits for.
    pub(crate) fn holders_of(&self, request: RequestKey) -> Vec<PeerId> {
        let is_it = |region: &OwnedRegion| {
            region.revocation.as_ref().is_some_and(|it| it.requests.contains(&request))
        };
        let peers =
            self.regions.iter().find(|(_, region)| is_it(region)).map(|(&id, _)| self.peers_holding(id));
        peers.into_iter().flatten().map(|peer| self.connections[peer].id).collect()
    }

    fn peers_holding(&self, id: RegionId) -> Vec<Peer> {
        let Some(region) = self.regions.get(&id) else { return Vec::new() };
        let in_our_batches =
            self.transfers.values().filter(|transfer| transfer.local_regions().contains(&id));
        let mut peers: Vec<_> = in_our_batches.map(|transfer| transfer.peer).collect();
        peers.extend(region.leases().into_iter().flat_map(|lease| self.peers_holding(lease)));
        peers.extend(&region.holders);
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Names the peers that stall, once for each revocation. It says whether any may yet need that.
    pub(super) fn sweep_revocations(&mut self) -> bool {
        let (mut stalled, mut any_left) = (Vec::new(), false);
        for (&id, region) in &mut self.regions {
            let Some(Revocation { since, .. }) = &mut region.revocation else { continue };
            stalled.extend(since.take_if(|since| since.elapsed() >= STALL).map(|_| id));
            any_left |= since.is_some();
        }
        let peers: FxHashSet<_> = stalled.into_iter().flat_map(|id| self.peers_holding(id)).collect();
        for connection in peers.into_iter().map(|peer| &self.connections[peer]) {
            tracing::warn!(
                pid = connection.process.pid.map(|pid| pid.as_raw_pid()),
                "a revocation has waited {} s for Endpoint({}); the memory stays held until that peer answers or dies",
                STALL.as_secs(),
                connection.id.serial(),
            );
        }
        any_left
    }

    pub(super) fn on_released(&mut self, peer: Peer, id: RegionId) {
        if let Some(region) = self.regions.get_mut(&id).filter(|region| region.revocation.is_some())
            && let Some(index) = region.holders.iter().position(|&holder| holder == peer)
        {
            region.holders.swap_remove(index);
            self.advance_revocation(id);
        }
    }

    /// The peer has let go of everything.
    pub(super) fn release_regions(&mut self, peer: Peer) {
        let mut revoking = Vec::new();
        for (&id, region) in &mut self.regions {
            region.holders.retain(|&holder| holder != peer);
            region.helpers.retain(|&helper| helper != peer);
            if let Family::Parent { lessees, .. } = &mut region.family {
                lessees.retain(|&lessee| lessee != peer);
            }
            revoking.extend(region.revocation.as_ref().map(|_| id));
        }
        revoking.into_iter().for_each(|id| self.advance_revocation(id));
    }

    /// A part of a region that one of our transfers already uses, even if its revocation has begun.
    pub(super) fn held_part(&self, place: Place) -> Result<&Arc<Local>> {
        self.regions.get(&place.region).ok_or_else(stale_key)?.part("local", place)
    }
}
