//! Our regions: who may reach them, and who has.
//!
//! A lease is a region of its own over the same parts. It counts as a use of its parent, and unmaps nothing.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::revocation::Revocation;
use super::{Engine, Peer};
use crate::error::Result;
use crate::memory::Local;
use crate::protocol::frame::{Frame, Place, Rights, Terms};
use crate::protocol::sealed::RegionId;
use crate::region::no_such_part;
use crate::{Error, ErrorKind};

pub(super) enum Family {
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
    pub(super) parts: Arc<[Arc<Local>]>,
    pub(super) rights: Rights,
    pub(super) writable: bool,
    pub(super) family: Family,
    /// Our transfers and jobs that touch it, and its leases.
    pub(super) uses: u32,
    /// Peers that opened it. During a revocation, one entry for each `Released` that is owed.
    pub(super) holders: Vec<Peer>,
    /// Peers that were shown it under a lease or to make a copy for us, and may have kept the mapping.
    pub(super) helpers: Vec<Peer>,
    pub(super) revocation: Option<Revocation>,
}

impl OwnedRegion {
    fn new(parts: Arc<[Arc<Local>]>, rights: Rights, writable: bool, family: Family) -> Self {
        let (holders, helpers) = Default::default();
        Self { parts, rights, writable, family, uses: 0, holders, helpers, revocation: None }
    }

    pub(super) fn leases(&self) -> Vec<RegionId> {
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

    /// A part of a region that one of our transfers already uses, even if its revocation has begun.
    pub(super) fn held_part(&self, place: Place) -> Result<&Arc<Local>> {
        self.regions.get(&place.region).ok_or_else(stale_key)?.part("local", place)
    }
}
