//! Dividing a transfer's pieces by the route that each takes, and remembering the routes that did not work.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::explain;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::logging;
use crate::memory::{Local, Remote};
use crate::movers::Leg;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::Target;
use crate::protocol::placement::Placement;
use crate::protocol::select::{Choice, Class, Facts, PathKind, Route, select};
use crate::protocol::shape::{Direction, Shape};

/// Between containers, CUDA IPC may never work, and finding that out takes milliseconds. So after a failure it is not
/// tried again for this long.
const GPU_RETRY: Duration = Duration::from_secs(10);
const GPU_ROUTES: [Route; 3] =
    [Route::Own(PathKind::CudaIpc), Route::Peer(PathKind::CudaIpc), Route::Both(PathKind::GpuStaged)];

/// How a leg came to its route: the routes that were refused, and what `select` said of the one that it has.
#[derive(Clone, Default)]
pub(super) struct RouteHistory {
    /// The routes that have not worked for its pieces.
    routes: Vec<Route>,
    /// What the system or the driver said about the first of them.
    cause: Option<String>,
    /// The choice of its route, if that is a slow one.
    slow: Option<Choice>,
    /// See `Choice::needs_running_peer`.
    pub(super) needs_running_peer: bool,
}

impl RouteHistory {
    /// Whether the route is a fast one, and no other was tried before it.
    pub(super) fn is_first_choice(&self) -> bool {
        self.slow.is_none() && self.routes.is_empty()
    }

    /// Whether a slow route deserves a warning. It does not if a faster one was refused without a cause, as happens
    /// when the peer is exiting.
    fn is_worth_telling(&self) -> bool {
        self.routes.is_empty() || self.cause.is_some()
    }

    pub(super) fn is_slow(&self) -> bool {
        self.slow.is_some()
    }

    pub(super) fn warn_if_slow(&self, peer: PeerIndex, cx: &Cx) {
        if let Some(slow) = self.slow.as_ref().filter(|_| self.is_worth_telling()) {
            explain::warn_once(slow, self.cause.as_deref(), || cx.links.label(cx.links[peer].id));
        }
    }
}

/// What the pieces of one leg have in common.
#[derive(PartialEq, Eq)]
struct LegKey {
    route: Route,
    slow: Option<Choice>,
    needs_running_peer: bool,
    /// Whichever side runs a job does so in one context, and in one direction across the bus.
    residences: [Residence; 2],
    /// The wire size of the elements of its matrices. A leg that is cut into steps has only such matrices or none, so that
    /// no step ends within an element.
    element_size: Option<u64>,
}

/// Where one side of a leg is, as far as that matters to its mover. The numbers are the ids of contexts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Residence {
    Host,
    Pinned(u64),
    Gpu(u64),
    AnyGpu,
}

/// Where our side is, and where the peer's.
fn residences(route: Route, local: Class, remote: Class) -> [Residence; 2] {
    let residence = |class| match class {
        Class::Gpu(gpu) => Residence::Gpu(gpu.context),
        Class::Pinned(context) if route.kind() == PathKind::CudaIpc => Residence::Pinned(context),
        _ => Residence::Host,
    };
    match [local, remote].map(residence) {
        // Our context can map buffers from any of the peer's contexts, so those can share a leg.
        [ours, Residence::Gpu(_)] if route == Route::Own(PathKind::CudaIpc) => [ours, Residence::AnyGpu],
        residences => residences,
    }
}

#[derive(Default)]
struct PeerRoutes {
    /// When every way of mapping the peer's GPU memory last failed, and why.
    gpu_refusal: Option<(Instant, Option<String>)>,
    /// What the `explain` setting has already said about this peer.
    explained: FxHashSet<String>,
}

#[derive(Default)]
pub(super) struct Router(PeerTable<PeerRoutes>);

impl Router {
    /// How we can fetch a message by ourselves, if we can and there is nothing to tell the user. That holds for most
    /// messages, which then skip `plan`.
    pub(super) fn direct_fetch_path(
        &self,
        peer: PeerIndex,
        local: &Local,
        remote: &Remote,
        bytes: u64,
        cx: &Cx,
    ) -> Option<PathKind> {
        if cx.settings.explain || self.0[peer].gpu_refusal.is_some() || bytes == 0 {
            return None;
        }
        let placement = &cx.links[peer].placement;
        let choice = select(&Facts {
            direction: Direction::Get,
            bytes,
            local: local.class(placement),
            remote: remote.class(),
            contiguous: true,
            pieces: 1,
            converts: false,
            remote_is_registered: false,
            placement,
            refused: &[],
        });
        if let (Route::Own(kind), false) = (choice.route, choice.is_slow) { Some(kind) } else { None }
    }

    /// Divides pieces of a transfer of `bytes` into a leg for each route. It fails if the settings forbid one of those.
    pub(super) fn plan(
        &mut self,
        peer: PeerIndex,
        bytes: u64,
        Leg { side, direction, priority, pieces }: Leg,
        mut history: RouteHistory,
        cx: &Cx,
    ) -> Result<Vec<(Route, Leg, RouteHistory)>> {
        let (placement, state) = (&cx.links[peer].placement, &mut self.0[peer]);
        let is_recent = |(when, _): &&(Instant, _)| history.routes.is_empty() && cx.now() - *when < GPU_RETRY;
        if let Some((_, cause)) = state.gpu_refusal.as_ref().filter(is_recent) {
            history.routes = GPU_ROUTES.into();
            history.cause = cause.clone();
        }
        let may_fall_back = placement.switches.tcp || !placement.over_tcp;
        let run_count =
            pieces.iter().fold(0, |count: u64, piece| count.saturating_add(piece.shape.run_count()));
        let mut legs: Vec<(LegKey, Leg)> = Vec::new();
        // Thousands of pieces, as in a model's weights, are usually all alike. So a choice serves until one differs.
        let (mut latest, count) = (None, pieces.len());
        for piece in pieces {
            let facts = Facts {
                direction,
                bytes,
                local: piece.local.class(placement),
                remote: piece.remote.class(),
                contiguous: matches!(piece.shape, Shape::One(_)),
                pieces: run_count,
                converts: piece.shape.as_matrices().is_some(),
                remote_is_registered: matches!(piece.target, Target::Region(_)),
                placement,
                refused: &history.routes,
            };
            let likeness =
                (facts.local, facts.remote, facts.contiguous, facts.converts, facts.remote_is_registered);
            let choice @ Choice { route, .. } = match latest {
                Some((known, choice)) if known == likeness => choice,
                _ => {
                    let choice = latest.insert((likeness, select(&facts))).1;
                    if cx.settings.explain {
                        state.explain_once(explain::route(
                            cx.links[peer].id,
                            &facts,
                            &choice,
                            history.cause.as_deref(),
                        ));
                    }
                    choice
                }
            };
            let residences = residences(route, facts.local, facts.remote);
            // Between two contexts of one process, the driver copies one piece at a time.
            let goes_alone = route == Route::Own(PathKind::InProcess)
                && matches!(residences, [Residence::Gpu(ours), Residence::Gpu(theirs)] if ours != theirs);
            let is_slow = choice.is_slow && !(piece.remote.is_throttled && may_fall_back);
            let slow = (is_slow || choice.is_far_from_bus).then_some(choice);
            let is_one_launch = !matches!(route, Route::Both(_)) && residences != [Residence::Host; 2];
            let matrices = piece.shape.as_matrices().filter(|_| !is_one_launch);
            let element_size = matrices.map(|matrices| matrices.wire_element().size());
            let key = LegKey {
                element_size,
                route,
                slow,
                needs_running_peer: choice.needs_running_peer(),
                residences,
            };
            match legs.iter_mut().take_while(|_| !goes_alone).find(|(known, _)| *known == key) {
                Some((_, leg)) => leg.pieces.push(piece),
                None => {
                    let mut pieces = Vec::with_capacity(if legs.is_empty() { count } else { 1 });
                    pieces.push(piece);
                    legs.push((key, Leg { side, direction, priority, pieces }));
                }
            }
        }
        legs.iter().try_for_each(|(key, _)| check_allowed(key, &history, placement))?;
        let with_history = |(LegKey { route, slow, needs_running_peer, .. }, leg)| {
            (route, leg, RouteHistory { slow, needs_running_peer, ..history.clone() })
        };
        Ok(legs.into_iter().map(with_history).collect())
    }

    pub(super) fn add_refusal(
        &mut self,
        peer: PeerIndex,
        history: &mut RouteHistory,
        route: Route,
        cause: Option<String>,
        cx: &Cx,
    ) {
        history.routes.push(route);
        history.cause = history.cause.take().or(cause);
        let could_not_map = history.routes.iter().any(|route| route.kind() == PathKind::CudaIpc);
        if cx.links[peer].placement.over_tcp && route.kind() == PathKind::GpuStaged && could_not_map {
            self.0[peer].gpu_refusal = Some((cx.now(), history.cause.clone()));
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.0.remove(peer);
    }
}

impl PeerRoutes {
    fn explain_once(&mut self, text: String) {
        if self.explained.insert(text.clone()) {
            logging::explain(text);
        }
    }
}

fn check_allowed(leg: &LegKey, history: &RouteHistory, placement: &Placement) -> Result<()> {
    let Some(slow) = leg.slow.as_ref().filter(|choice| choice.is_slow) else { return Ok(()) };
    let account = || explain::slow_route(slow, history.cause.as_deref());
    if placement.switches.strict && history.is_worth_telling() {
        Err(Error::slow_path(&format!("memory would move {}", account())))
    } else if !placement.switches.tcp && leg.route.kind() == PathKind::Tcp {
        let message = format!("transports switches TCP off, and memory would move {}", account());
        Err(Error::new(ErrorKind::SlowPath, message))
    } else {
        Ok(())
    }
}
