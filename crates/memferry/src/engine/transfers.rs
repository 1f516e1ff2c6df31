//! The transfers that we start: gets, puts, atomics, and fetching the payload of a message.
//!
//! A transfer is split into a job for each route, or two where the peer shares it, and finishes with the last of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::one_sided::OneSided;
use super::replays::Replay;
use super::{Engine, Peer, PeerId, Report, RequestKey, routing};
use crate::memory::{Local, Remote};
use crate::mover::{Leg, Piece};
use crate::protocol::frame::{Fault, Frame, Setback, Target};
use crate::protocol::select::{Choice, Facts, Mover, Route, select};
use crate::protocol::shape::{Direction, Run, Shape, Side};
use crate::{Error, ErrorKind, Path};

/// Between containers, CUDA IPC may never work, and finding that out takes milliseconds. So it is tried this seldom.
const GPU_RETRY: Duration = Duration::from_secs(10);
const GPU_ROUTES: [Route; 3] =
    [Route::Own(Mover::CudaIpc), Route::Peer(Mover::CudaIpc), Route::Both(Mover::GpuStaged)];

pub(super) struct Transfer {
    pub(super) peer: Peer,
    bytes: u64,
    pub(super) purpose: Purpose,
    pub(super) jobs: Vec<u64>,
    /// Callers that are in the middle of starting or stopping its jobs, so that it must not finish yet.
    pub(super) holds: u32,
    slowest: Option<Mover>,
    /// A bit for each mover under which it has been counted.
    counted: u16,
    error: Option<Error>,
}

pub(super) enum Purpose {
    Fetch {
        request: RequestKey,
        origin: (PeerId, u64),
        offer: u64,
    },
    /// Some of a write to the byte stream from this peer.
    Bytes(PeerId),
    OneSided(OneSided),
}

impl Transfer {
    pub(super) fn new(peer: Peer, bytes: u64, purpose: Purpose) -> Self {
        Self { peer, bytes, purpose, jobs: Vec::new(), holds: 0, slowest: None, counted: 0, error: None }
    }
}

/// The routes that have not worked for some pieces, the first cause, and the next choice if that is slow.
#[derive(Clone, Default)]
pub(super) struct Refusals {
    routes: Vec<Route>,
    cause: Option<String>,
    slow: Option<Choice>,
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
        if near.is_on_gpu()
            && self.plain_mover(peer, &near, &far, far.length) == Some(Mover::CudaIpc)
            && !self.peer_has_the_gpu(peer, &near, &far)
            && self.start_short_fetch(request, (peer, origin.1), offer, &near, &far).is_some()
        {
            return;
        }
        let run = Run { offsets: [0, 0], length: far.length };
        self.fetch_run(peer, Purpose::Fetch { request, origin, offer }, offer, far, near.into_shared(), run);
    }

    pub(super) fn fetch_run(
        &mut self,
        peer: Peer,
        purpose: Purpose,
        offer: u64,
        far: Arc<Remote>,
        near: Arc<Local>,
        run: Run,
    ) {
        let (id, bytes, direction) = (self.fresh_id(), run.length, Direction::Get);
        let mover = self.plain_mover(peer, &near, &far, bytes);
        self.transfers.insert(id, Transfer { holds: 1, ..Transfer::new(peer, bytes, purpose) });
        let pieces = vec![Piece { near, far, target: Target::Offer(offer), shape: Shape::One(run), bytes }];
        match mover {
            Some(mover) => {
                self.start_direct(peer, id, mover, Leg { side: Side::Initiator, direction, pieces })
            }
            None if bytes > 0 => self.route(id, direction, pieces, &Refusals::default()),
            None => drop(pieces),
        }
        self.release_transfer(id);
    }

    /// Starts a job for each route that the pieces take.
    pub(super) fn route(&mut self, id: u64, direction: Direction, pieces: Vec<Piece>, refusals: &Refusals) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.holds += 1;
        let (peer, bytes) = (transfer.peer, transfer.bytes);
        let (placement, mut refusals) = (self.connections[peer].placement, refusals.clone());
        let is_recent = |(when, _): &&(Instant, _)| when.elapsed() < GPU_RETRY && refusals.routes.is_empty();
        if let Some((_, cause)) = self.connections[peer].gpu_refusal.as_ref().filter(is_recent) {
            (refusals.routes, refusals.cause) = (GPU_ROUTES.into(), cause.clone());
        }
        let may_fall_back = placement.switches.tcp || !placement.over_tcp;
        let mut legs: Vec<(_, Leg)> = Vec::new();
        // Thousands of pieces, as in a model's weights, are usually all alike. So a choice serves until one differs.
        let (mut latest, count) = (None, pieces.len());
        for piece in pieces {
            let (near, far) = (piece.near.class(&placement), piece.far.class());
            let facts = Facts {
                direction,
                bytes,
                near,
                far,
                contiguous: matches!(piece.shape, Shape::One(_)),
                far_is_registered: matches!(piece.target, Target::Region(_)),
                placement: &placement,
                refused: &refusals.routes,
            };
            let kind = (near, far, facts.contiguous, facts.far_is_registered);
            let choice @ Choice { route, .. } = match latest {
                Some((known, choice)) if known == kind => choice,
                _ => {
                    let choice = latest.insert((kind, select(&facts))).1;
                    if self.settings.explain {
                        self.explain_once(peer, &facts, &choice, refusals.cause.as_deref());
                    }
                    choice
                }
            };
            // Whichever side runs a job does so in one context. Between two, the driver copies one piece at a time.
            let crosses_contexts = route == Route::Own(Mover::InProcess) && near.context() != far.context();
            let far_matters = crosses_contexts || !matches!(route, Route::Own(mover) if mover != Mover::Rdma);
            let far = far.context().filter(|_| far_matters);
            let key = (
                route,
                (choice.is_slow && !(piece.far.is_throttled && may_fall_back)).then_some(choice),
                near.context(),
                far,
            );
            match legs.iter_mut().find(|(known, _)| *known == key && !crosses_contexts) {
                Some((_, leg)) => leg.pieces.push(piece),
                None => {
                    let mut pieces = Vec::with_capacity(if legs.is_empty() { count } else { 1 });
                    pieces.push(piece);
                    legs.push((key, Leg { side: Side::Initiator, direction, pieces }));
                }
            }
        }
        if placement.switches.strict
            && refusals.are_worth_telling()
            && let Some(slow) = legs.iter().find_map(|((_, slow, ..), _)| slow.as_ref())
        {
            let account = routing::describe(slow, true, refusals.cause.as_deref());
            self.stop_transfer(id, Error::slow_path(&format!("memory would move {account}")));
        }
        if !placement.switches.tcp
            && let Some(((_, Some(choice), ..), _)) =
                legs.iter().find(|((route, ..), _)| route.mover() == Mover::Tcp)
        {
            let account = routing::describe(choice, true, refusals.cause.as_deref());
            let message = format!("transports switches TCP off, and memory would move {account}");
            self.stop_transfer(id, Error::new(ErrorKind::SlowPath, message));
        }
        for ((route, slow, ..), leg) in legs {
            match route {
                _ if self.transfers.get(&id).is_none_or(|transfer| transfer.error.is_some()) => {}
                Route::Own(mover) if slow.is_none() && refusals.routes.is_empty() => {
                    self.start_direct(peer, id, mover, leg)
                }
                _ => self.start_own_job(peer, id, route, leg, Refusals { slow, ..refusals.clone() }),
            }
        }
        self.release_transfer(id);
    }

    /// Starts the one job that the transfer came to before. `piece` stands for all of it.
    pub(super) fn replay(&mut self, id: u64, direction: Direction, piece: Piece, replay: Arc<Replay>) {
        let job = self.fresh_id();
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.error.is_none()) else {
            return;
        };
        transfer.jobs.push(job);
        let (peer, pieces) = (transfer.peer, vec![Piece { bytes: transfer.bytes, ..piece }]);
        self.start_replay_job(job, peer, id, Leg { side: Side::Initiator, direction, pieces }, replay);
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
        let (peer, bytes, Leg { direction, pieces, .. }) = (transfer.peer, leg.bytes(), leg);
        // The peer has mapped our buffer to make the copy. Unless that is a region's, no revocation will undo it.
        if route == Route::Peer(Mover::CudaIpc) && transfer.local_regions().is_empty() {
            pieces.iter().for_each(|piece| self.watch_for_free(peer, &piece.near));
        }
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        match setback {
            // Copying is idempotent, so another route starts from the beginning.
            Some(Setback::Refused(cause)) if !route.is_last_resort() && transfer.error.is_none() => {
                log!(DEBUG, "{route:?} did not work, so another route is tried: {cause:?}");
                refusals.routes.push(route);
                refusals.cause = refusals.cause.or(cause);
                let connection = &mut self.connections[peer];
                let could_not_map = refusals.routes.iter().any(|route| route.mover() == Mover::CudaIpc);
                if connection.placement.over_tcp && route.mover() == Mover::GpuStaged && could_not_map {
                    connection.gpu_refusal = Some((Instant::now(), refusals.cause.clone()));
                }
                self.route(id, direction, pieces, &refusals);
            }
            outcome => {
                // Before a revocation is acknowledged, no piece may hold a mapping.
                drop(pieces);
                match outcome {
                    None => {
                        transfer.slowest = transfer.slowest.max(Some(route.mover()));
                        let path = Path::by(Some(route.mover()));
                        let (ledger, bit) = (&mut self.connections[peer].ledger, 1 << route.mover() as u8);
                        let is_first = transfer.counted & bit == 0;
                        transfer.counted |= bit;
                        ledger.add(path, direction == Direction::Put, is_first.into(), bytes);
                        if let Some(slow) = refusals.slow.as_ref().filter(|_| refusals.are_worth_telling()) {
                            routing::warn_once(slow, refusals.cause.as_deref());
                        }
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

    fn finish_transfer(&mut self, id: u64, Transfer { peer, bytes, purpose, slowest, error, .. }: Transfer) {
        let report = Report::moved(bytes, Path::by(slowest));
        match purpose {
            Purpose::Fetch { request, origin: (sender, tag), offer } => {
                let outcome = error.as_ref().map_or(Ok(slowest), |error| Err(Fault::from(error)));
                self.post(peer, &Frame::Settle { offer, outcome });
                self.requests.finish(request, error.map_or(Ok(Report { sender, tag, ..report }), Err));
            }
            Purpose::Bytes(sender) => self.on_bytes_moved(sender, bytes, error.map_or(Ok(slowest), Err)),
            Purpose::OneSided(one_sided) => {
                self.finish_one_sided(peer, id, one_sided, error.map_or(Ok(report), Err))
            }
        }
    }
}

impl Refusals {
    /// A route that was given up for no cause worth naming was given up because the peer is exiting.
    fn are_worth_telling(&self) -> bool {
        self.routes.is_empty() || self.cause.is_some()
    }
}
