//! Our regions: who may reach them, and taking that back.

use std::sync::Arc;

use super::requests::Cancel;
use super::{Engine, Peer, Report, RequestKey};
use crate::error::Result;
use crate::memory::Local;
use crate::protocol::frame::{Frame, Place, Rights};
use crate::protocol::sealed::RegionId;
use crate::region::no_such_part;
use crate::{Error, ErrorKind};

pub(super) struct OwnedRegion {
    parts: Arc<[Arc<Local>]>,
    pub(super) rights: Rights,
    pub(super) writable: bool,
    /// Our transfers and jobs that touch it.
    uses: u32,
    /// Peers that opened it. During a revocation, one entry for each `Released` that is owed.
    holders: Vec<Peer>,
    /// Peers that were shown it to make a copy for us, and may have kept the mapping.
    helpers: Vec<Peer>,
    revocation: Option<RequestKey>,
}

impl OwnedRegion {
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
        let (holders, helpers) = Default::default();
        self.regions
            .insert(id, OwnedRegion { parts, rights, writable, uses: 0, holders, helpers, revocation: None });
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
        let region = self.regions.get_mut(&id).filter(|region| region.revocation.is_none());
        let granted = region.map(|region| {
            if !region.holders.contains(&peer) {
                region.holders.push(peer);
            }
            (region.rights, region.parts.clone())
        });
        let grant = granted
            .map(|(rights, parts)| (rights, parts.iter().map(|part| self.expose(peer, part)).collect()));
        self.post(peer, &Frame::Opened { region: id, grant });
    }

    pub(crate) fn revoke(&mut self, id: RegionId) -> RequestKey {
        let (request, mut holders) = (self.requests.insert(Cancel::Never), Vec::new());
        if let Some(region) = self.regions.get_mut(&id) {
            region.revocation = Some(request);
            holders = std::mem::take(&mut region.holders);
        }
        self.ask_to_release(id, holders);
        self.advance_revocation(id);
        request
    }

    fn ask_to_release(&mut self, id: RegionId, peers: Vec<Peer>) {
        let Some(region) = self.regions.get_mut(&id) else { return };
        region.holders.extend(&peers);
        let parts = region.parts.clone();
        for peer in peers {
            for segment in parts.iter().filter_map(|part| part.segment()) {
                self.recall(peer, segment.id);
            }
            let buffer_ids =
                parts.iter().filter_map(|part| part.gpu()).map(|memory| memory.buffer_id).collect();
            self.post(peer, &Frame::Revoke { region: id, buffer_ids });
        }
    }

    fn advance_revocation(&mut self, id: RegionId) {
        let Some(region) = self.regions.get_mut(&id).filter(|region| region.uses == 0) else { return };
        let Some(request) = region.revocation else { return };
        // Helpers are asked last, because until now one of our batches could have shown it to them again.
        let helpers = std::mem::take(&mut region.helpers);
        if !helpers.is_empty() {
            self.ask_to_release(id, helpers);
        } else if region.holders.is_empty() {
            self.regions.remove(&id);
            self.requests.finish(request, Ok(Report::EMPTY));
        }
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
            revoking.extend(region.revocation.map(|_| id));
        }
        revoking.into_iter().for_each(|id| self.advance_revocation(id));
    }

    /// A part of a region that one of our transfers already uses, even if its revocation has begun.
    pub(super) fn held_part(&self, place: Place) -> Result<&Arc<Local>> {
        self.regions.get(&place.region).ok_or_else(stale_key)?.part("local", place)
    }
}
