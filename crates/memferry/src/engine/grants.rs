//! Peers' regions that we opened.
//!
//! A grant outlives its handles, so that opening the key again costs no round trip. It lasts until its
//! owner revokes it or the connection ends.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::regions::stale_key;
use super::replays::Replay;
use super::{Engine, Peer, PeerId};
use crate::error::Result;
use crate::memory::Remote;
use crate::protocol::frame::{Frame, Place, Rights, Terms};
use crate::protocol::sealed::{Key, RegionId};
use crate::protocol::shape::Direction;
use crate::region::no_such_part;
use crate::{Error, ErrorKind};

pub(super) type Parts = Arc<[Arc<Remote>]>;

enum State {
    Opening,
    Open { rights: Rights, parts: Parts, is_lease: bool },
    Stale,
}

pub(super) struct Grant {
    state: State,
    /// Handles and unfinished transfers. While there are any, the grant's GPU mappings are not idle.
    users: u32,
    /// Transfers that have started.
    running: u32,
    /// For each `Revoke` that waits for them, the extents to unmap.
    releases_owed: Vec<Vec<u64>>,
    pub(super) replays: Vec<Arc<Replay>>,
}

impl Grant {
    pub(super) fn is_opening(&self) -> bool {
        matches!(self.state, State::Opening)
    }

    pub(super) fn is_lease(&self) -> bool {
        matches!(self.state, State::Open { is_lease: true, .. })
    }

    pub(super) fn part(&self, place: Place, direction: Direction) -> Result<&Arc<Remote>> {
        let State::Open { rights, parts, .. } = &self.state else { return Err(stale_key()) };
        rights.check(direction)?;
        parts.get(place.part as usize).ok_or_else(|| no_such_part("remote", place.part, parts.len()))
    }

    /// A lease does not: it shares its parent region's mappings.
    pub(super) fn holds_its_mappings(&self) -> bool {
        matches!(self.state, State::Open { is_lease: false, .. })
    }

    pub(super) fn unpin(&mut self) {
        self.replays.clear();
        if let State::Open { parts, is_lease: false, .. } = &self.state {
            parts.iter().for_each(|part| part.unpin());
        }
    }
}

impl Engine {
    pub(crate) fn open_region(&mut self, endpoint: PeerId, key: &Key) -> Result<()> {
        let peer = self.live(endpoint)?;
        if self.connections[peer].worker.is_some_and(|worker| worker != key.worker) {
            let message =
                "the key is for another worker's region; if the peer restarted, ask it for a new key";
            return Err(Error::new(ErrorKind::InvalidKey, message));
        }
        self.use_grant(peer, key.region);
        Ok(())
    }

    pub(crate) fn close_region(&mut self, endpoint: PeerId, region: RegionId) {
        if let Ok(peer) = self.live(endpoint) {
            self.stop_using_grant(peer, region, false);
        }
    }

    pub(super) fn use_grant(&mut self, peer: Peer, region: RegionId) {
        match self.connections[peer].grants.entry(region) {
            Entry::Occupied(grant) => grant.into_mut().users += 1,
            Entry::Vacant(place) => {
                place.insert(Grant {
                    state: State::Opening,
                    users: 1,
                    running: 0,
                    releases_owed: Vec::new(),
                    replays: Vec::new(),
                });
                self.post(peer, &Frame::Open(region));
            }
        }
    }

    pub(super) fn start_running_on(&mut self, peer: Peer, region: RegionId) {
        self.connections[peer].grants.entry(region).and_modify(|grant| grant.running += 1);
    }

    pub(super) fn stop_using_grant(&mut self, peer: Peer, region: RegionId, was_running: bool) {
        if let Some(grant) = self.connections[peer].grants.get_mut(&region) {
            grant.users -= 1;
            grant.running -= u32::from(was_running);
            self.tidy_grant(peer, region);
        }
    }

    fn tidy_grant(&mut self, peer: Peer, region: RegionId) {
        let grants = &mut self.connections[peer].grants;
        let Some(grant) = grants.get_mut(&region).filter(|grant| grant.running == 0) else { return };
        let owed = std::mem::take(&mut grant.releases_owed);
        if grant.users == 0 {
            grant.unpin();
            if let State::Stale = grant.state {
                grants.remove(&region);
            }
        }
        owed.into_iter().for_each(|extents| self.release(peer, region, extents));
    }

    pub(super) fn on_opened(&mut self, peer: Peer, region: RegionId, terms: Option<Terms>) -> Result<()> {
        let state = match terms {
            Some(Terms { rights, leased, parts }) => {
                let mut parts: Parts = parts
                    .into_iter()
                    .map(|part| self.resolve(peer, part).map(Arc::new))
                    .collect::<Result<_>>()?;
                if let Some(serial) = leased {
                    parts = self.connections[peer].leased.entry(serial).or_insert(parts).clone();
                }
                State::Open { rights, parts, is_lease: leased.is_some() }
            }
            None => State::Stale,
        };
        if let Some(grant) = self.connections[peer].grants.get_mut(&region).filter(|grant| grant.is_opening())
        {
            grant.state = state;
            self.tidy_grant(peer, region);
            self.advance_order(peer);
        }
        Ok(())
    }

    pub(super) fn on_revoke(&mut self, peer: Peer, region: RegionId, leased: Option<u64>, extents: Vec<u64>) {
        leased.and_then(|serial| self.connections[peer].leased.remove(&serial));
        let Some(grant) = self.connections[peer].grants.get_mut(&region) else {
            return self.release(peer, region, extents);
        };
        grant.state = State::Stale;
        grant.replays.clear();
        grant.releases_owed.push(extents);
        if grant.users > 0 {
            self.stop_transfers(peer, &stale_key(), |transfer| transfer.names(region));
        }
        self.tidy_grant(peer, region);
    }

    fn release(&mut self, peer: Peer, region: RegionId, extents: Vec<u64>) {
        if extents.is_empty() {
            return self.post(peer, &Frame::Released(region));
        }
        self.unmap(peer, extents);
        self.post_when_unmapped(peer, Frame::Released(region));
    }
}
