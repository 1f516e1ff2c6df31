//! The transfers that we start: gets, puts, and fetching the payload of a message.
//!
//! A transfer is checked as a whole, split into one job for each route, and finishes with the last of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use memferry_cuda::Mark;

use super::gates::Gated;
use super::outbox::Outgoing;
use super::regions::stale_key;
use super::requests::Cancel;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::batch::Plan;
use crate::buffer::read_only;
use crate::error::Result;
use crate::memory::{Local, Remote};
use crate::mover::{Leg, Piece};
use crate::protocol::frame::{Fault, Frame, Setback, Target};
use crate::protocol::order::Next;
use crate::protocol::sealed::RegionId;
use crate::protocol::select::{Detour, Facts, Mover, Route, select};
use crate::protocol::shape::{Direction, Run, Shape, Side};
use crate::{Error, ErrorKind, Path};

pub(super) struct Transfer {
    pub(super) peer: Peer,
    request: RequestKey,
    bytes: u64,
    purpose: Purpose,
    jobs: Vec<u64>,
    /// Callers that are in the middle of starting or stopping its jobs, so that it must not finish yet.
    holds: u32,
    slowest: Option<Mover>,
    error: Option<Error>,
}

enum Purpose {
    Fetch { origin: (PeerId, u64), offer: u64 },
    OneSided(OneSided),
}

struct OneSided {
    direction: Direction,
    plan: Arc<Plan>,
    buffer: Option<Arc<Local>>,
    /// What it counts as a user of. A region may be listed more than once.
    local_regions: Vec<RegionId>,
    remote_regions: Vec<RegionId>,
    notify: Option<Vec<u8>>,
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
    fn new(peer: Peer, request: RequestKey, bytes: u64, purpose: Purpose) -> Self {
        Self { peer, request, bytes, purpose, jobs: Vec::new(), holds: 0, slowest: None, error: None }
    }

    fn one_sided(&self) -> Option<&OneSided> {
        if let Purpose::OneSided(one_sided) = &self.purpose { Some(one_sided) } else { None }
    }

    fn one_sided_mut(&mut self) -> Option<&mut OneSided> {
        if let Purpose::OneSided(one_sided) = &mut self.purpose { Some(one_sided) } else { None }
    }

    pub(super) fn names(&self, remote: RegionId) -> bool {
        self.one_sided().is_some_and(|one_sided| one_sided.remote_regions.contains(&remote))
    }

    pub(super) fn local_regions(&self) -> &[RegionId] {
        self.one_sided().map_or(&[], |one_sided| &one_sided.local_regions)
    }
}

/// The routes that have not worked for some pieces, the first cause, and why the next route is slow.
#[derive(Clone, Default)]
pub(super) struct Refusals {
    routes: Vec<Route>,
    cause: Option<String>,
    detour: Option<Detour>,
}

impl Engine {
    pub(crate) fn submit(
        &mut self,
        endpoint: PeerId,
        direction: Direction,
        plan: Arc<Plan>,
        buffer: Option<Arc<Local>>,
        notify: Option<Vec<u8>>,
        mark: Option<Mark>,
    ) -> Result<RequestKey> {
        let peer = self.live(endpoint)?;
        if plan.peer.is_some_and(|opened_on| opened_on != endpoint) {
            return Err(Error::invalid("the remote region was opened on another endpoint"));
        }
        self.check_local_side(&plan, direction)?;
        let mut local_regions: Vec<_> =
            plan.entries.iter().filter_map(|entry| Some(entry.local?.region)).collect();
        let mut remote_regions: Vec<_> = plan.entries.iter().map(|entry| entry.remote.region).collect();
        local_regions.dedup();
        remote_regions.dedup();
        local_regions.iter().for_each(|&region| self.use_region(region));
        remote_regions.iter().for_each(|&region| self.use_grant(peer, region));

        let (id, bytes) = (self.fresh_id(), plan.bytes);
        let request = self.requests.insert(Cancel::Transfer(id));
        let (obstacles, confirmation) = (1 + u8::from(mark.is_some()), Confirmation::Settled);
        let one_sided = OneSided {
            direction,
            plan,
            buffer,
            local_regions,
            remote_regions,
            notify,
            obstacles,
            confirmation,
        };
        if let Some(mark) = mark {
            self.gate(mark, Gated::Transfer(id));
        }
        self.transfers.insert(id, Transfer::new(peer, request, bytes, Purpose::OneSided(one_sided)));
        self.connections[peer].order.push_transfer(id);
        self.advance_order(peer);
        Ok(request)
    }

    fn check_local_side(&self, plan: &Plan, direction: Direction) -> Result<()> {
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
                one_sided.is_none_or(|one_sided| !one_sided.remote_regions.iter().any(is_opening))
            };
            match connection.order.next(ready) {
                Some(Next::Start(id)) => self.ungate_transfer(id),
                Some(Next::Flushed(request)) => self.enqueue(peer, Outgoing::marker(request)),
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
        if one_sided.direction == Direction::Get && one_sided.remote_regions.iter().any(is_lease) {
            one_sided.confirmation = Confirmation::Due;
        }
        let (direction, plan, buffer) =
            (one_sided.direction, one_sided.plan.clone(), one_sided.buffer.clone());
        for region in one_sided.remote_regions.clone() {
            self.start_running_on(peer, region);
        }
        match self.pieces_of(peer, &plan, direction, buffer.as_ref()) {
            Ok(pieces) => self.route(id, direction, pieces, &Refusals::default()),
            Err(error) => self.stop_transfer(id, error),
        }
    }

    /// Checks the remote side against what its owner granted, not against what the key claimed.
    fn pieces_of(
        &self,
        peer: Peer,
        plan: &Plan,
        direction: Direction,
        buffer: Option<&Arc<Local>>,
    ) -> Result<Vec<Piece>> {
        let connection = &self.connections[peer];
        self.live(connection.id)?;
        let mut pieces = Vec::with_capacity(plan.entries.len());
        for entry in &plan.entries {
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

    /// Fetches an offered payload into a buffer that is long enough.
    pub(super) fn fetch(
        &mut self,
        request: RequestKey,
        origin: (PeerId, u64),
        offer: u64,
        far: Arc<Remote>,
        near: Local,
    ) {
        let peer = match self.live(origin.0) {
            Ok(peer) => peer,
            Err(error) => return self.requests.finish(request, Err(error)),
        };
        let (id, bytes) = (self.fresh_id(), far.length);
        self.transfers.insert(id, Transfer::new(peer, request, bytes, Purpose::Fetch { origin, offer }));
        let shape = Shape::One(Run { offsets: [0, 0], length: bytes });
        let piece = Piece { near: near.into_shared(), far, target: Target::Offer(offer), shape, bytes };
        self.route(
            id,
            Direction::Get,
            if bytes > 0 { vec![piece] } else { Vec::new() },
            &Refusals::default(),
        );
    }

    /// Starts a job for each route that the pieces take.
    fn route(&mut self, id: u64, direction: Direction, pieces: Vec<Piece>, refusals: &Refusals) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.holds += 1;
        let (peer, bytes) = (transfer.peer, transfer.bytes);
        let process = &self.connections[peer].process;
        let mut legs: Vec<(_, Leg)> = Vec::new();
        for piece in pieces {
            let (near, far) = (piece.near.class(), piece.far.class());
            let (route, detour) = select(&Facts {
                direction,
                bytes,
                near,
                far,
                contiguous: matches!(piece.shape, Shape::One(_)),
                same_process: process.incarnation == self.process.incarnation,
                own_vm: process.own_vm,
                peer_vm: process.peer_vm,
                refused: &refusals.routes,
            });
            // Whichever side runs a job does so in one context. Between two, the driver copies one piece at a time.
            let crosses_contexts = route == Route::Own(Mover::InProcess) && near.context() != far.context();
            let far = far.context().filter(|_| crosses_contexts || !matches!(route, Route::Own(_)));
            let key = (route, detour, near.context(), far);
            match legs.iter_mut().find(|(known, _)| *known == key && !crosses_contexts) {
                Some((_, leg)) => leg.pieces.push(piece),
                None => legs.push((key, Leg { side: Side::Initiator, direction, pieces: vec![piece] })),
            }
        }
        for ((route, detour, ..), leg) in legs {
            let job = self.fresh_id();
            if let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.error.is_none()) {
                transfer.jobs.push(job);
                self.start_own_job(job, peer, id, route, leg, Refusals { detour, ..refusals.clone() });
            }
        }
        self.release_transfer(id);
    }

    pub(super) fn on_job_finished(
        &mut self,
        id: u64,
        job: u64,
        route: Route,
        leg: Leg,
        mut refusals: Refusals,
        setback: Option<Setback>,
    ) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.jobs.retain(|&other| other != job);
        transfer.holds += 1;
        let Leg { direction, pieces, .. } = leg;
        match setback {
            // Copying is idempotent, so another route starts from the beginning.
            Some(Setback::Refused(cause)) if route != Route::LAST_RESORT && transfer.error.is_none() => {
                tracing::debug!(?route, cause, "trying another route");
                refusals.routes.push(route);
                refusals.cause = refusals.cause.or(cause);
                self.route(id, direction, pieces, &refusals);
            }
            outcome => {
                // Before a revocation is acknowledged, no piece may hold a mapping.
                drop(pieces);
                match outcome {
                    None => {
                        transfer.slowest = transfer.slowest.max(Some(route.mover()));
                        refusals.warn_once();
                    }
                    Some(Setback::Failed(error)) => self.stop_transfer(id, error),
                    Some(Setback::Refused(_)) => {
                        self.stop_transfer(id, Error::protocol("it refused a staged copy"))
                    }
                }
            }
        }
        self.release_transfer(id);
    }

    pub(super) fn stop_transfers(&mut self, peer: Peer, error: &Error, chosen: impl Fn(&Transfer) -> bool) {
        let theirs = self.transfers.iter().filter(|(_, transfer)| transfer.peer == peer && chosen(transfer));
        let mut ids: Vec<_> = theirs.map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.stop_transfer(id, error.clone()));
    }

    /// The transfer fails once its jobs have let go.
    pub(super) fn stop_transfer(&mut self, id: u64, error: Error) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.error.is_none()) else {
            return;
        };
        transfer.error = Some(error.clone());
        transfer.holds += 1;
        for job in transfer.jobs.clone() {
            self.stop_job(job, error.clone());
        }
        self.release_transfer(id);
    }

    fn release_transfer(&mut self, id: u64) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.holds -= 1;
        if transfer.holds > 0 || !transfer.jobs.is_empty() {
            return;
        }
        let (peer, has_failed) = (transfer.peer, transfer.error.is_some());
        match transfer.one_sided_mut().filter(|_| !has_failed).map(|one_sided| &mut one_sided.confirmation) {
            Some(Confirmation::Asked) => {}
            Some(confirmation @ Confirmation::Due) => {
                *confirmation = Confirmation::Asked;
                self.post(peer, &Frame::Confirm { transfer: id });
            }
            _ => {
                self.transfers.remove(&id).into_iter().for_each(|transfer| self.finish_transfer(id, transfer))
            }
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

    fn finish_transfer(
        &mut self,
        id: u64,
        Transfer { peer, request, bytes, purpose, slowest, error, .. }: Transfer,
    ) {
        let report = Report::moved(bytes, Path::by(slowest));
        match purpose {
            Purpose::Fetch { origin: (sender, tag), offer } => {
                let outcome = error.as_ref().map_or(Ok(slowest), |error| Err(Fault::from(error)));
                self.post_completion(peer, Frame::Settle { offer, outcome });
                self.requests.finish(request, error.map_or(Ok(Report { sender, tag, ..report }), Err));
            }
            Purpose::OneSided(OneSided {
                local_regions, remote_regions, notify, obstacles, buffer, ..
            }) => {
                // The peer has mapped it if it made the copy.
                buffer.into_iter().for_each(|buffer| self.watch_for_free(peer, &buffer));
                match (error, notify) {
                    (Some(error), _) => self.requests.finish(request, Err(error)),
                    (None, None) => self.requests.finish(request, Ok(report)),
                    (None, Some(bytes)) => self.enqueue(
                        peer,
                        Outgoing::frame(&Frame::Notify(bytes.into()), Some((request, report))),
                    ),
                }
                local_regions.into_iter().for_each(|region| self.stop_using_region(region));
                remote_regions
                    .into_iter()
                    .for_each(|region| self.stop_using_grant(peer, region, obstacles == 0));
                self.connections[peer].order.remove(id);
                self.advance_order(peer);
            }
        }
    }
}

impl Refusals {
    /// A route that was given up for no cause worth naming was given up because the peer is exiting.
    fn warn_once(&self) {
        static WARNED: AtomicU8 = AtomicU8::new(0);
        let Some(detour) = self.detour.filter(|_| self.routes.is_empty() || self.cause.is_some()) else {
            return;
        };
        let bit = 1 << detour as u8;
        if WARNED.load(Ordering::Relaxed) & bit == 0 && WARNED.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            tracing::warn!(cause = self.cause, "slow path: {}", detour.cause_and_cure());
        }
    }
}
