//! Prepared batches, which the application launches on its own streams and may capture in graphs.
//!
//! We never learn when such a batch runs. So it holds its regions and mappings from the moment that it is prepared, and
//! counts as a running access to the peer's memory. Whatever takes that memory away stops the batch first.

use std::sync::{Arc, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Plan;
use super::indirect::{self, LiveIds};
use super::operation::Env;
use crate::device::GPU_THREAD;
use crate::device::cuda::IndirectCopy;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, Pending};
use crate::memory::Imported;
use crate::path::Path;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::sealed::RegionId;
use crate::protocol::select::PathKind;
use crate::protocol::shape::Direction;
use crate::requests::{Report, RequestKey};

/// What a prepared batch shares with the application.
pub(crate) struct PreparedCell {
    pub(crate) ids: LiveIds,
    /// The number of the operation that prepares it, by which the application stops it.
    pub(crate) operation: OnceLock<u64>,
    /// The copy, with the number of ids that fit our side and the peer's.
    pub(crate) copy: OnceLock<(IndirectCopy, [u64; 2])>,
    /// Why it was stopped. This is set before its launches begin to fail.
    pub(crate) stopped: OnceLock<Error>,
}

impl PreparedCell {
    pub(crate) fn new(ids: LiveIds) -> Self {
        Self { ids, operation: OnceLock::new(), copy: OnceLock::new(), stopped: OnceLock::new() }
    }
}

/// An operation whose turn has come, with its hold on its regions.
pub(super) struct NewPrepared {
    pub(super) peer: PeerIndex,
    pub(super) request: RequestKey,
    pub(super) direction: Direction,
    pub(super) plan: Arc<Plan>,
    pub(super) cell: Arc<PreparedCell>,
}

enum State {
    /// The peer's GPU memory is being mapped.
    Importing,
    /// The GPU thread is making the copy.
    Allocating(Pending<Result<()>>),
    /// The peer may already rely on a revocation that we have yet to handle.
    Parked,
    Ready,
    /// The GPU thread is stopping the copy.
    Stopping,
}

struct Prepared {
    spec: NewPrepared,
    kind: PathKind,
    state: State,
    imports: Vec<Imported>,
    /// The request that prepares it has not finished.
    is_awaited: bool,
    /// The requests that finish when it has stopped.
    closes: Vec<RequestKey>,
}

#[derive(Default)]
struct PeerBatches {
    all: FxHashSet<u64>,
    parked: Vec<u64>,
}

#[derive(Default)]
pub(super) struct PreparedBatches {
    batches: FxHashMap<u64, Prepared>,
    peers: PeerTable<PeerBatches>,
    by_local_region: FxHashMap<RegionId, FxHashSet<u64>>,
}

pub(super) fn local_region_revoked() -> Error {
    Error::new(ErrorKind::Revoked, "a local region of the prepared batch was revoked")
}

impl PreparedBatches {
    pub(super) fn start(&mut self, id: u64, spec: NewPrepared, env: &mut Env<'_>) {
        let (peer, gpu) = (spec.peer, spec.cell.ids.gpu);
        if let Some(access) = env.cx.links[peer].access() {
            access.begin();
        }
        self.peers[peer].all.insert(id);
        for &region in &spec.plan.local_regions {
            self.by_local_region.entry(region).or_default().insert(id);
        }
        let route = indirect::route(peer, &spec.plan, spec.direction, gpu, env);
        let kind = route.as_ref().map_or(PathKind::InProcess, |(kind, _)| *kind);
        let (state, imports, closes) = (State::Importing, Vec::new(), Vec::new());
        self.batches.insert(id, Prepared { spec, kind, state, imports, is_awaited: true, closes });
        match route {
            Ok((_, to_map)) if to_map.is_empty() => self.handle_unblocked(id, env),
            Ok((_, to_map)) => {
                let (cx, then) = (&mut *env.cx, Event::PreparedUnblocked(id));
                cx.mappings.start_import(id, (peer, gpu), to_map, then, &cx.links, &mut cx.events);
            }
            Err(error) => self.stop(id, error, env),
        }
    }

    /// The import, or the making of the copy, is over.
    pub(super) fn handle_unblocked(&mut self, id: u64, env: &mut Env<'_>) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        let result = match &batch.state {
            State::Importing => batch.allocate(id, env),
            State::Allocating(made) => made.take().unwrap_or(Ok(())).map(|()| self.hand_over(id, env)),
            _ => Ok(()),
        };
        if let Err(error) = result {
            self.stop(id, error, env);
        }
    }

    /// We have handled a `Revoke` from the peer, and stopped the batches on that region.
    pub(super) fn handle_revocation(&mut self, peer: PeerIndex, env: &mut Env<'_>) {
        for id in std::mem::take(&mut self.peers[peer].parked) {
            if self.batches.get(&id).is_some_and(|batch| matches!(batch.state, State::Parked)) {
                self.hand_over(id, env);
            }
        }
    }

    /// Lets the application launch the batch, unless it must be parked.
    fn hand_over(&mut self, id: u64, env: &mut Env<'_>) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        if env.cx.links[batch.spec.peer].access().is_some_and(|access| !access.may_access()) {
            batch.state = State::Parked;
            return self.peers[batch.spec.peer].parked.push(id);
        }
        (batch.state, batch.is_awaited) = (State::Ready, false);
        env.cx.requests.finish(batch.spec.request, Ok(Report::moved(0, Path::by(Some(batch.kind)))));
    }

    /// Stops a batch for good, if there is one with this id. `Event::PreparedStopped` follows.
    pub(super) fn stop(&mut self, id: u64, reason: Error, env: &mut Env<'_>) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        if let State::Stopping = std::mem::replace(&mut batch.state, State::Stopping) {
            return;
        }
        drop(env.cx.mappings.finish_import(id));
        let cell = batch.spec.cell.clone();
        cell.stopped.get_or_init(|| reason);
        // The GPU thread takes calls in order, so any import or allocation for the batch is over by then.
        env.cx.events.run_blocking(&GPU_THREAD, Event::PreparedStopped(id), move |_| {
            // This fails only in a context that has been destroyed or has faulted, where nothing runs any more.
            let _ = cell.copy.get().map(|(copy, _)| copy.stop());
        });
    }

    /// Has the request finish when the batch, which is being stopped, touches nothing any more.
    pub(super) fn await_stop(&mut self, id: u64, request: RequestKey, env: &mut Env<'_>) {
        match self.batches.get_mut(&id) {
            Some(batch) => batch.closes.push(request),
            None => env.cx.requests.finish(request, Ok(Report::EMPTY)),
        }
    }

    pub(super) fn stop_on_local_region(&mut self, region: RegionId, env: &mut Env<'_>) {
        for id in self.by_local_region.remove(&region).unwrap_or_default() {
            self.stop(id, local_region_revoked(), env);
        }
    }

    pub(super) fn close_peer(&mut self, peer: PeerIndex, reason: &Error, env: &mut Env<'_>) {
        for id in self.peers[peer].all.clone() {
            self.stop(id, reason.clone(), env);
        }
    }

    pub(super) fn has_any(&self, peer: PeerIndex) -> bool {
        !self.peers[peer].all.is_empty()
    }

    pub(super) fn handle_stopped(&mut self, id: u64, env: &mut Env<'_>) {
        let Some(Prepared { spec, imports, is_awaited, closes, .. }) = self.batches.remove(&id) else {
            return;
        };
        let NewPrepared { peer, request, plan, cell, .. } = spec;
        drop(imports);
        self.peers[peer].all.remove(&id);
        for region in &plan.local_regions {
            if self.by_local_region.get_mut(region).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.by_local_region.remove(region);
            }
        }
        if let Some(access) = env.cx.links[peer].access() {
            access.end();
        }
        env.release_regions(id, peer, &plan, true);
        if is_awaited {
            env.cx
                .requests
                .finish(request, Err(cell.stopped.get().cloned().unwrap_or_else(Error::cancelled)));
        }
        closes.into_iter().for_each(|request| env.cx.requests.finish(request, Ok(Report::EMPTY)));
        if env.cx.links[peer].closing().is_some() {
            env.cx.events.push(Event::CloseMayAdvance(peer));
        }
    }
}

impl Prepared {
    /// Has the GPU thread make the copy, now that the peer's memory is mapped.
    fn allocate(&mut self, id: u64, env: &mut Env<'_>) -> Result<()> {
        let NewPrepared { peer, direction, ref plan, ref cell, .. } = self.spec;
        // The import keeps the memory mapped until `imports` does.
        let _import =
            env.cx.mappings.finish_import(id).map_err(|cause| {
                indirect::refusal(&format!("our GPU cannot map the peer's memory: {cause}"))
            })?;
        let (blocks, limits) =
            indirect::describe((peer, self.kind), plan, direction, &cell.ids, &mut self.imports, env)?;
        let (cell, percent) = (cell.clone(), env.cx.settings.gpu_share);
        self.state = State::Allocating(env.cx.events.run_blocking(
            &GPU_THREAD,
            Event::PreparedUnblocked(id),
            move |_| {
                let copy = IndirectCopy::new(cell.ids.gpu.into(), &blocks, percent).map_err(Error::cuda)?;
                cell.copy.get_or_init(|| (copy, limits));
                Ok(())
            },
        ));
        Ok(())
    }
}

/// Leaves the freeing of the copy to another thread, because it waits for the GPU, and the cell may be dropped under a
/// worker's lock.
impl Drop for PreparedCell {
    fn drop(&mut self) {
        if let Some(copy) = self.copy.take() {
            crate::device::drop_when_idle(copy);
        }
    }
}
