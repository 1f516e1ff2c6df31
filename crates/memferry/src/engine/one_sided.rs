//! Gets and puts: checking a batch as a whole, starting it in its turn, and notifying once it has landed.

use std::sync::Arc;

use memferry_cuda::Mark;

use super::gates::Gated;
use super::outbox::Outgoing;
use super::regions::stale_key;
use super::requests::Cancel;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::batch::{Entry, Plan};
use crate::buffer::read_only;
use crate::error::Result;
use crate::memory::Local;
use crate::mover::Piece;
use crate::protocol::frame::{Frame, Target};
use crate::protocol::order::Next;
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::{Direction, Side};
use crate::protocol::update::Update;
use crate::{Error, ErrorKind, Path};

use super::transfers::{Purpose, Refusals, Transfer};

/// What a one-sided operation does, beside the copies of its plan or in their place.
pub(crate) enum Extra {
    Nothing,
    Notify(Vec<u8>),
    Atomic(Update),
}

pub(super) struct OneSided {
    request: RequestKey,
    direction: Direction,
    plan: Arc<Plan>,
    buffer: Option<Arc<Local>>,
    extra: Extra,
    /// What an atomic found, and how it got there.
    fetched: Option<(u64, Path)>,
    /// How many of two things it still waits for: its turn, and a stream.
    obstacles: u8,
    confirmation: Confirmation,
}

/// A get through a lease counts only once the owner has confirmed that the lease outlasted it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Confirmation {
    Settled,
    Due,
    Asked,
}

impl Transfer {
    fn one_sided(&self) -> Option<&OneSided> {
        if let Purpose::OneSided(one_sided) = &self.purpose { Some(one_sided) } else { None }
    }

    fn one_sided_mut(&mut self) -> Option<&mut OneSided> {
        if let Purpose::OneSided(one_sided) = &mut self.purpose { Some(one_sided) } else { None }
    }

    pub(super) fn plan(&self) -> Option<&Arc<Plan>> {
        self.one_sided().map(|one_sided| &one_sided.plan)
    }

    pub(super) fn names(&self, remote: RegionId) -> bool {
        self.one_sided().is_some_and(|one_sided| one_sided.plan.remote_regions.contains(&remote))
    }

    pub(super) fn local_regions(&self) -> &[RegionId] {
        self.one_sided().map_or(&[], |one_sided| &one_sided.plan.local_regions)
    }
}

impl Engine {
    pub(crate) fn submit(
        &mut self,
        endpoint: PeerId,
        direction: Direction,
        plan: Arc<Plan>,
        buffer: Option<Arc<Local>>,
        extra: Extra,
        mark: Option<Mark>,
    ) -> Result<RequestKey> {
        let peer = self.live(endpoint)?;
        if plan.peer.is_some_and(|opened_on| opened_on != endpoint) {
            return Err(Error::invalid("the remote region was opened on another endpoint"));
        }
        self.check_local_side(peer, &plan, direction)?;
        plan.local_regions.iter().for_each(|&region| self.use_region(region));
        plan.remote_regions.iter().for_each(|&region| self.use_grant(peer, region));

        let (id, bytes) = (self.fresh_id(), plan.bytes);
        let cancel = if let Extra::Atomic(_) = extra { Cancel::Never } else { Cancel::Transfer(id) };
        let request = self.requests.insert(cancel);
        let (obstacles, confirmation) = (1 + u8::from(mark.is_some()), Confirmation::Settled);
        let one_sided =
            OneSided { request, direction, plan, buffer, extra, fetched: None, obstacles, confirmation };
        if let Some(mark) = mark {
            self.gate(mark, Gated::Transfer(id));
        }
        self.transfers.insert(id, Transfer::new(peer, bytes, Purpose::OneSided(one_sided)));
        self.connections[peer].order.push_transfer(id);
        self.advance_order(peer);
        self.start_held_copies();
        Ok(request)
    }

    fn check_local_side(&self, peer: Peer, plan: &Arc<Plan>, direction: Direction) -> Result<()> {
        let is_live = |&region| self.live_region(region).is_some();
        if self.replay_of(peer, plan, direction).is_some() && plan.local_regions.iter().all(is_live) {
            return Ok(());
        }
        for entry in &plan.entries {
            let Some(place) = entry.local else { continue };
            let gone = || {
                Error::new(
                    ErrorKind::Revoked,
                    "a local region of the batch was revoked, or is another worker's",
                )
            };
            let region = self.live_region(place.region).ok_or_else(gone)?;
            if direction == Direction::Get && !region.writable {
                return Err(read_only());
            }
            entry.size.check(Side::Initiator, region.part("local", place)?.length)?;
        }
        Ok(())
    }

    pub(crate) fn fence(&mut self, endpoint: PeerId) {
        if let Ok(peer) = self.live(endpoint) {
            self.connections[peer].order.push_fence();
            self.advance_order(peer);
        }
    }

    pub(crate) fn flush(&mut self, endpoint: PeerId) -> Result<RequestKey> {
        let (peer, request) = (self.live(endpoint)?, self.requests.insert(Cancel::Never));
        self.connections[peer].order.push_flush(request);
        self.advance_order(peer);
        Ok(request)
    }

    /// Starts whatever may start. Transfers that finish on the spot come back here, which must not recurse.
    pub(super) fn advance_order(&mut self, peer: Peer) {
        if std::mem::replace(&mut self.connections[peer].advancing, true) {
            return;
        }
        loop {
            let connection = &mut self.connections[peer];
            let is_opening = |region| connection.grants.get(region).is_some_and(|grant| grant.is_opening());
            let ready = |id| {
                let one_sided = self.transfers.get(&id).and_then(Transfer::one_sided);
                one_sided.is_none_or(|one_sided| !one_sided.plan.remote_regions.iter().any(is_opening))
            };
            match connection.order.next(ready) {
                Some(Next::Start(id)) => self.ungate_transfer(id),
                Some(Next::Flushed(request)) => self.enqueue(peer, Outgoing::Flush(request)),
                None => break connection.advancing = false,
            }
        }
    }

    /// Its turn has come, or its stream's work is done. After both, it starts.
    pub(super) fn ungate_transfer(&mut self, id: u64) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        let peer = transfer.peer;
        let Some(one_sided) = transfer.one_sided_mut() else { return };
        one_sided.obstacles -= 1;
        if one_sided.obstacles > 0 {
            return;
        }
        let is_lease =
            |region| self.connections[peer].grants.get(region).is_some_and(|grant| grant.is_lease());
        if one_sided.direction == Direction::Get && one_sided.plan.remote_regions.iter().any(is_lease) {
            one_sided.confirmation = Confirmation::Due;
        }
        let (direction, plan, buffer) =
            (one_sided.direction, one_sided.plan.clone(), one_sided.buffer.clone());
        let update = if let Extra::Atomic(update) = one_sided.extra { Some(update) } else { None };
        for region in &plan.remote_regions {
            self.start_running_on(peer, *region);
        }
        if let Some(update) = update {
            let outcome = self.start_atomic(peer, id, &plan.entries[0], update).transpose();
            return outcome.map_or((), |outcome| self.finish_atomic(peer, id, outcome));
        }
        let replay = self.replay_of(peer, &plan, direction);
        let first = replay.as_ref().and_then(|_| plan.entries.iter().find(|entry| entry.size.bytes > 0));
        let entries = first.map_or(&plan.entries[..], std::slice::from_ref);
        match (self.pieces_of(peer, entries, direction, buffer.as_ref()), replay) {
            (Ok(ref pieces), Some(replay)) if let [piece] = &pieces[..] => {
                self.replay(id, direction, piece.clone(), replay)
            }
            (Ok(pieces), _) => self.route(id, direction, pieces, &Refusals::default()),
            (Err(error), _) => self.stop_transfer(id, error),
        }
    }

    /// Checks the remote side against what its owner granted, not against what the key claimed.
    fn pieces_of(
        &self,
        peer: Peer,
        entries: &[Entry],
        direction: Direction,
        buffer: Option<&Arc<Local>>,
    ) -> Result<Vec<Piece>> {
        let connection = &self.connections[peer];
        self.live(connection.id)?;
        let mut pieces = Vec::with_capacity(entries.len());
        for entry in entries {
            let far = connection
                .grants
                .get(&entry.remote.region)
                .ok_or_else(stale_key)?
                .part(entry.remote, direction)?;
            entry.size.check(Side::Target, far.length)?;
            let near = entry.local.map(|place| self.held_part(place)).transpose()?.or(buffer);
            if let Some(near) = near.filter(|_| entry.size.bytes > 0) {
                let (target, shape) = (Target::Region(entry.remote), entry.shape.clone());
                pieces.push(Piece {
                    near: near.clone(),
                    far: far.clone(),
                    target,
                    shape,
                    bytes: entry.size.bytes,
                });
            }
        }
        Ok(pieces)
    }

    pub(super) fn finish_atomic(&mut self, peer: Peer, id: u64, outcome: Result<(u64, Path)>) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.peer == peer) else {
            return;
        };
        let Some(OneSided { extra: Extra::Atomic(update), fetched, .. }) = transfer.one_sided_mut() else {
            return;
        };
        match outcome {
            Ok((previous, path)) => {
                *fetched = Some((previous, path));
                self.connections[peer].ledger.count(path, true, update.width());
                transfer.holds += 1;
                self.release_transfer(id);
            }
            Err(error) => self.stop_transfer(id, error),
        }
    }

    pub(super) fn on_confirmed(&mut self, peer: Peer, id: u64) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.peer == peer) else {
            return;
        };
        if let Some(OneSided { confirmation: confirmation @ Confirmation::Asked, .. }) =
            transfer.one_sided_mut()
        {
            *confirmation = Confirmation::Settled;
            transfer.holds += 1;
            self.release_transfer(id);
        }
    }

    /// If not, the owner has been asked.
    pub(super) fn is_confirmed(&mut self, id: u64) -> bool {
        let Some(transfer) = self.transfers.get_mut(&id) else { return true };
        let peer = transfer.peer;
        match transfer.one_sided_mut().map(|one_sided| &mut one_sided.confirmation) {
            None | Some(Confirmation::Settled) => return true,
            Some(Confirmation::Asked) => {}
            Some(due) => {
                *due = Confirmation::Asked;
                self.post(peer, &Frame::Confirm { transfer: id });
            }
        }
        false
    }

    pub(super) fn finish_one_sided(
        &mut self,
        peer: Peer,
        id: u64,
        one_sided: OneSided,
        result: Result<Report>,
    ) {
        let OneSided { request, plan, extra, fetched, obstacles, .. } = one_sided;
        match (result, extra) {
            (Ok(report), _) if let Some((previous, path)) = fetched => {
                self.requests.finish(request, Ok(Report { tag: previous, path, ..report }))
            }
            (Ok(report), Extra::Notify(bytes)) => {
                self.requests.set_cancel(request, Cancel::Notification(peer));
                self.enqueue(peer, Outgoing::Notification(bytes, request, report))
            }
            (result, _) => self.requests.finish(request, result),
        }
        plan.local_regions.iter().for_each(|&region| self.stop_using_region(region));
        plan.remote_regions.iter().for_each(|&region| self.stop_using_grant(peer, region, obstacles == 0));
        self.connections[peer].order.remove(id);
        self.advance_order(peer);
    }
}
