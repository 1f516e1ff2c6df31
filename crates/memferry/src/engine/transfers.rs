//! The transfers that we start: gets, puts, and fetching the payload of a message.
//!
//! A transfer is split into one job for each route, and finishes with the last of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::one_sided::OneSided;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::memory::{Local, Remote};
use crate::mover::{Leg, Piece};
use crate::protocol::frame::{Fault, Frame, Setback, Target};
use crate::protocol::select::{Detour, Facts, Mover, Route, select};
use crate::protocol::shape::{Direction, Run, Shape, Side};
use crate::{Error, Path};

pub(super) struct Transfer {
    pub(super) peer: Peer,
    request: RequestKey,
    bytes: u64,
    pub(super) purpose: Purpose,
    jobs: Vec<u64>,
    /// Callers that are in the middle of starting or stopping its jobs, so that it must not finish yet.
    pub(super) holds: u32,
    slowest: Option<Mover>,
    error: Option<Error>,
}

pub(super) enum Purpose {
    Fetch { origin: (PeerId, u64), offer: u64 },
    OneSided(OneSided),
}

impl Transfer {
    pub(super) fn new(peer: Peer, request: RequestKey, bytes: u64, purpose: Purpose) -> Self {
        Self { peer, request, bytes, purpose, jobs: Vec::new(), holds: 0, slowest: None, error: None }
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
    pub(super) fn route(&mut self, id: u64, direction: Direction, pieces: Vec<Piece>, refusals: &Refusals) {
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
                far_is_registered: matches!(piece.target, Target::Region(_)),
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
        // The peer has mapped our buffer to make the copy. Unless that is a region's, no revocation will undo it.
        if route == Route::Peer(Mover::CudaIpc) && transfer.local_regions().is_empty() {
            let peer = transfer.peer;
            pieces.iter().for_each(|piece| self.watch_for_free(peer, &piece.near));
        }
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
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

    pub(super) fn release_transfer(&mut self, id: u64) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.holds -= 1;
        if transfer.holds > 0 || !transfer.jobs.is_empty() {
            return;
        }
        if (transfer.error.is_some() || self.is_confirmed(id))
            && let Some(transfer) = self.transfers.remove(&id)
        {
            self.finish_transfer(id, transfer);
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
                self.post(peer, &Frame::Settle { offer, outcome });
                self.requests.finish(request, error.map_or(Ok(Report { sender, tag, ..report }), Err));
            }
            Purpose::OneSided(one_sided) => {
                self.finish_one_sided(peer, id, one_sided, request, error.map_or(Ok(report), Err))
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
