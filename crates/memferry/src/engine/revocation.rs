//! Taking a region or a lease back. It is over when our own uses have ended and every peer has answered or gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::requests::Cancel;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::memory::Local;
use crate::protocol::frame::Frame;
use crate::protocol::sealed::RegionId;

use super::regions::{Family, OwnedRegion};

/// A revocation that takes longer gets a warning.
const STALL: Duration = Duration::from_secs(2);

pub(super) struct Revocation {
    requests: Vec<RequestKey>,
    /// Until the warning has been given.
    since: Option<Instant>,
}

impl Engine {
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

    pub(super) fn advance_revocation(&mut self, id: RegionId) {
        let is_due = |region: &&mut OwnedRegion| region.uses == 0 && region.revocation.is_some();
        let Some(region) = self.regions.get_mut(&id).filter(is_due) else { return };
        // Helpers are asked last, because until now one of our batches could have shown it to them again.
        let helpers = std::mem::take(&mut region.helpers);
        if !helpers.is_empty() {
            self.ask_to_release(id, helpers);
        } else if region.holders.is_empty()
            && let Some(OwnedRegion { revocation: Some(revocation), family, parts, .. }) =
                self.regions.remove(&id)
        {
            if let Family::Parent { .. } = family {
                self.unpin_everywhere(&parts);
            }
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
            let pid = connection.process.pid.map(|pid| format!(", pid={pid}")).unwrap_or_default();
            log!(
                WARN,
                "a revocation has waited {} s for Endpoint({}){pid}; the memory stays held until that peer answers or dies",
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

    /// The peer cannot touch these buffers any more.
    pub(super) fn release_regions(&mut self, peer: Peer, is_safe: fn(&Local) -> bool) {
        let mut revoking = Vec::new();
        for (&id, region) in &mut self.regions {
            if !region.parts.iter().all(|part| is_safe(part)) {
                continue;
            }
            region.holders.retain(|&holder| holder != peer);
            region.helpers.retain(|&helper| helper != peer);
            if let Family::Parent { lessees, .. } = &mut region.family {
                lessees.retain(|&lessee| lessee != peer);
            }
            revoking.extend(region.revocation.as_ref().map(|_| id));
        }
        revoking.into_iter().for_each(|id| self.advance_revocation(id));
    }
}
