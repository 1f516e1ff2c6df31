//! The table of the gets, puts and atomics that we start: giving each its turn, passing it its events, and finishing it.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::operation::{Action, Env, Landed, Operation, Options, Stage, check_local_side};
use super::prepared::{NewPrepared, PreparedBatches};
use super::{Plan, atomics};
use crate::device::StreamEvent;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Dependent, Event, TransferOutcome};
use crate::memory::{Local, gpu_ids};
use crate::path::Path;
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::frame::Frame;
use crate::protocol::order::{Next, Order};
use crate::protocol::placement::Distance;
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::Direction;
use crate::requests::{Kind, Report, RequestKey};

pub(crate) struct NewOperation {
    pub(crate) endpoint: PeerId,
    pub(crate) direction: Direction,
    pub(crate) plan: Arc<Plan>,
    /// The unregistered buffer of a single get or put.
    pub(crate) buffer: Option<Arc<Local>>,
    pub(crate) action: Action,
    pub(crate) options: Options,
    /// The application's work that it must follow.
    pub(crate) after: Option<StreamEvent>,
    pub(crate) priority: i8,
}

#[derive(Default)]
pub(super) struct Operations {
    operations: FxHashMap<u64, Operation>,
    order: PeerTable<Order<RequestKey>>,
    /// An operation that prepares a batch moves here when its turn has come, and so holds up no fence or flush.
    pub(super) prepared: PreparedBatches,
    /// The operations that follow a signal, by the regions of ours that they hold.
    following_signals: FxHashMap<RegionId, FxHashSet<u64>>,
}

impl Operations {
    pub(super) fn submit(&mut self, new: NewOperation, env: &mut Env<'_>) -> Result<RequestKey> {
        let NewOperation { endpoint, direction, plan, buffer, action, options, after, priority } = new;
        let peer = env.cx.links.live(endpoint)?;
        if plan.peer.is_some_and(|opened_on| opened_on != endpoint) {
            let message = "the remote region was opened on another endpoint, or is our own, which needs the worker's `copy`";
            return Err(Error::invalid(message));
        }
        check_local_side(peer, &plan, direction, env)?;
        let id = env.cx.fresh_id();
        env.hold_regions(id, peer, &plan);

        let kind = if let Action::Atomic(_) = action { Kind::Other } else { Kind::Operation(id) };
        let request = match action {
            Action::CopyGathered(request) => request,
            _ => env.cx.requests.insert_for(endpoint, kind),
        };
        if let Some(what) = action.transfer_name(direction).filter(|_| plan.bytes > 0) {
            env.cx.requests.start_clock(request, what, plan.bytes);
        }
        if let Action::Prepare(cell) = &action {
            cell.operation.get_or_init(|| id);
        }
        if options.after_signal.is_some() {
            for &region in &plan.local_regions {
                self.following_signals.entry(region).or_default().insert(id);
            }
        }
        let mut for_streams = 0;
        for event in plan.gpu_ids.iter().filter_map(|ids| gpu_ids::event(ids)).chain(after.map(Arc::new)) {
            env.cx.dependencies.add(event, Dependent::Operation(id));
            for_streams += 1;
        }
        let operation = Operation {
            peer,
            request,
            direction,
            priority,
            plan,
            opened_regions: 0,
            buffer,
            action,
            options,
            needs_confirming: false,
            stage: Stage::Waiting { for_turn: true, for_streams },
            summing_launch: None,
            landed: None,
            error: None,
        };
        self.operations.insert(id, operation);
        self.order[peer].push_transfer(id);
        self.advance(peer, env);
        Ok(request)
    }

    pub(super) fn fence(&mut self, peer: PeerIndex, env: &mut Env<'_>) {
        self.order[peer].push_fence();
        self.advance(peer, env);
    }

    pub(super) fn flush(&mut self, peer: PeerIndex, request: RequestKey, env: &mut Env<'_>) {
        self.order[peer].push_flush(request);
        self.advance(peer, env);
    }

    /// Starts whatever may start. Every public method that can finish an operation calls this last.
    pub(super) fn advance(&mut self, peer: PeerIndex, env: &mut Env<'_>) {
        loop {
            let is_opening = |region| env.opened.is_opening(peer, region);
            let is_ready = |id| self.operations.get_mut(&id).is_none_or(|it| !it.awaits_a_region(is_opening));
            match self.order[peer].next(is_ready) {
                Some(Next::Start(id)) => self.start_unless_waiting(id, |for_turn, _| *for_turn = false, env),
                Some(Next::Flushed(request)) => env.cx.events.push(Event::OperationsFlushed(peer, request)),
                None => break,
            }
        }
    }

    pub(super) fn handle_stream_passed(&mut self, id: u64, env: &mut Env<'_>) {
        if let Some(&Operation { peer, .. }) = self.operations.get(&id) {
            self.start_unless_waiting(id, |_, for_streams| *for_streams -= 1, env);
            self.advance(peer, env);
        }
    }

    pub(super) fn handle_transfer_done(&mut self, id: u64, outcome: TransferOutcome, env: &mut Env<'_>) {
        let Some(operation) = self.operations.get_mut(&id) else { return };
        if outcome.peer_may_have_mapped {
            operation
                .plan
                .local_regions
                .iter()
                .for_each(|&region| env.regions.add_mapper(region, operation.peer));
        }
        if outcome.needs_ids_on_host && operation.error.is_none() {
            return operation.fetch_ids(id, env);
        }
        let landed = outcome.result.map(|kind| {
            let report = Report::moved(operation.plan.bytes, Path::by(kind));
            operation.landed = Some(Landed { report, was_copied_twice: outcome.was_copied_twice });
        });
        self.end_stage(id, landed, env);
    }

    pub(super) fn handle_ids_fetched(&mut self, id: u64, env: &mut Env<'_>) {
        if let Some(Operation { stage: Stage::FetchingIds(fetched), plan, .. }) = self.operations.get_mut(&id)
            && let Some(fetched) = fetched.take()
        {
            let result = fetched.map(|fetched| *plan = Arc::new(fetched));
            self.end_stage(id, result, env);
        }
    }

    /// The `Checksummer` has finished with our side.
    pub(super) fn handle_summed(&mut self, id: u64, checksums: Result<Vec<u64>>, env: &mut Env<'_>) {
        let Some(Operation { stage: Stage::Verifying(verification), plan, error, .. }) =
            self.operations.get_mut(&id)
        else {
            return;
        };
        let verdict = match checksums.and_then(|checksums| error.take().map_or(Ok(checksums), Err)) {
            Ok(checksums) => {
                verification.ours = Some(checksums);
                verification.conclude(plan)
            }
            Err(error) => Some(Err(error)),
        };
        verdict.into_iter().for_each(|verdict| self.end_stage(id, verdict, env));
    }

    /// Takes the peer's answer to what an operation has asked. One that comes too late is ignored.
    pub(super) fn handle_answer(
        &mut self,
        peer: PeerIndex,
        id: u64,
        answer: Frame,
        env: &mut Env<'_>,
    ) -> Result<()> {
        let Some(Operation { stage, plan, .. }) = self.operations.get_mut(&id).filter(|it| it.peer == peer)
        else {
            return Ok(());
        };
        match (stage, answer) {
            (Stage::Confirming, Frame::Confirmed { .. }) => self.end_stage(id, Ok(()), env),
            (Stage::AwaitingSignal | Stage::Signalling, Frame::Signalled { outcome, .. }) => {
                self.end_stage(id, outcome.map_err(Error::from), env)
            }
            (Stage::Verifying(verification), Frame::Summed { outcome: Ok(checksums), .. }) => {
                verification.set_theirs(&checksums, plan)?;
                if let Some(verdict) = verification.conclude(plan) {
                    self.end_stage(id, verdict, env);
                }
            }
            (Stage::Verifying(_), Frame::Summed { outcome: Err(error), .. }) => {
                self.stop_all([id], &error.into(), env)
            }
            (Stage::AwaitingAtomic, Frame::Fetched { outcome, .. }) => {
                let path = env.cx.links[peer].inline_path();
                self.finish_atomic(id, outcome.map(|previous| (previous, path)).map_err(Error::from), env);
                self.advance(peer, env);
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether a new operation on the connection would have to wait for its turn.
    #[inline]
    pub(super) fn any_is_queued(&self, peer: PeerIndex) -> bool {
        self.order[peer].has_queued()
    }

    /// The operations on a connection, in the order they were submitted.
    pub(super) fn ids_of(&self, peer: PeerIndex) -> Vec<u64> {
        self.order[peer].transfers()
    }

    /// Fails some operations of one connection, each once nothing touches its buffers. It stops prepared batches too.
    pub(super) fn stop_all(&mut self, ids: impl IntoIterator<Item = u64>, error: &Error, env: &mut Env<'_>) {
        let mut their_peer = None;
        for id in ids {
            let Some(operation) = self.operations.get_mut(&id) else {
                self.prepared.stop(id, error.clone(), env);
                continue;
            };
            their_peer = Some(operation.peer);
            let error = operation.error.get_or_insert_with(|| error.clone()).clone();
            match &operation.stage {
                Stage::Transferring(transfer) => env.transfers.stop(*transfer, error, env.cx),
                Stage::Verifying(verification) if verification.ours.is_none() => {
                    env.checksummer.stop(id, error, env.cx)
                }
                _ => self.finish(id, Err(error), env),
            }
        }
        if let Some(peer) = their_peer {
            self.advance(peer, env);
        }
    }

    /// Stops what could hold one of our regions for any length of time, because its revocation has begun: the prepared
    /// batches, and the operations whose signal has not come.
    pub(super) fn stop_on_local_region(&mut self, region: RegionId, env: &mut Env<'_>) {
        self.prepared.stop_on_local_region(region, env);
        for id in self.following_signals.remove(&region).unwrap_or_default() {
            if self.operations.get(&id).is_some_and(Operation::awaits_signal) {
                let message = "a local region of the batch was revoked before the signal was set";
                self.stop_all([id], &Error::new(ErrorKind::Revoked, message), env);
            }
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.order.remove(peer);
    }

    /// `clear` marks what the operation no longer waits for: its turn, or one of its streams.
    fn start_unless_waiting(
        &mut self,
        id: u64,
        clear: impl FnOnce(&mut bool, &mut usize),
        env: &mut Env<'_>,
    ) {
        let Some(operation) = self.operations.get_mut(&id) else { return };
        let Stage::Waiting { for_turn, for_streams } = &mut operation.stage else { return };
        clear(for_turn, for_streams);
        if *for_turn || *for_streams > 0 {
            return;
        }
        let &mut Operation { peer, request, direction, .. } = operation;
        operation.plan.remote_regions.iter().for_each(|&region| env.opened.start_running(peer, region));
        match &operation.action {
            &Action::Atomic(update) => {
                operation.stage = Stage::AwaitingAtomic;
                if let Some(outcome) =
                    atomics::start(peer, id, &operation.plan.entries[0], update, env).transpose()
                {
                    self.finish_atomic(id, outcome, env);
                }
            }
            Action::Prepare(cell) => {
                let spec = NewPrepared {
                    peer,
                    request,
                    direction,
                    plan: operation.plan.clone(),
                    cell: cell.clone(),
                };
                self.operations.remove(&id);
                self.order[peer].remove(id);
                self.prepared.start(id, spec, env);
            }
            action => {
                if let Action::Sum = action {
                    let report = Report::moved(operation.plan.bytes, Path::InProcess);
                    operation.landed = Some(Landed { report, was_copied_twice: false });
                }
                let started = operation.check_at_start(env).and_then(|()| operation.advance(id, env));
                if let Some(result) = started.transpose() {
                    self.finish(id, result, env);
                }
            }
        }
    }

    /// An operation's stage has ended with this result, so it goes on to its next one, or finishes.
    fn end_stage(&mut self, id: u64, result: Result<()>, env: &mut Env<'_>) {
        let Some(operation) = self.operations.get_mut(&id) else { return };
        // It may have been stopped between the stage's end and the event that reports it.
        let result = operation.error.take().map_or(result, Err).and_then(|()| operation.advance(id, env));
        if let Some(result) = result.transpose() {
            let peer = operation.peer;
            self.finish(id, result, env);
            self.advance(peer, env);
        }
    }

    fn finish_atomic(&mut self, id: u64, outcome: Result<(u64, Path)>, env: &mut Env<'_>) {
        let Some(operation) = self.operations.get(&id) else { return };
        let result = outcome.map(|(previous, path)| {
            env.cx.links[operation.peer].count_access(path, true, 1, operation.plan.bytes);
            Report { tag: previous, ..Report::moved(operation.plan.bytes, path) }
        });
        self.finish(id, result, env);
    }

    fn finish(&mut self, id: u64, result: Result<Report>, env: &mut Env<'_>) {
        let Some(Operation { peer, request, direction, plan, action, stage, .. }) =
            self.operations.remove(&id)
        else {
            return;
        };
        if let Action::CopyGathered(_) = action {
            env.cx.events.push(Event::GatheredPutsDone(peer));
        }
        for region in &plan.local_regions {
            if let Some(ids) = self.following_signals.get_mut(region) {
                ids.remove(&id);
            }
        }
        let may_have_asked = match &stage {
            Stage::Verifying(verification) => verification.asks_peer,
            stage => matches!(stage, Stage::AwaitingSignal),
        };
        if may_have_asked && result.is_err() {
            env.cx.post(peer, &Frame::Abandon { operation: id });
        }
        let is_own_destination =
            direction == Direction::Put && env.cx.links[peer].placement.distance == Distance::Itself;
        match (result, action) {
            (Ok(report), Action::CopyAndNotify(bytes)) => {
                env.cx.events.push(Event::Landed { peer, request, report, notification: bytes })
            }
            // The caller of `Worker::copy` has seen no remote region and no key.
            (Err(error), _) if error.kind() == ErrorKind::Revoked && is_own_destination => {
                let error = Error::new(ErrorKind::Revoked, "the destination region was revoked");
                env.cx.requests.finish(request, Err(error))
            }
            (result, _) => env.cx.requests.finish(request, result),
        }
        let has_started =
            !matches!(stage, Stage::Waiting { for_turn, for_streams } if for_turn || for_streams > 0);
        env.release_regions(id, peer, &plan, has_started);
        self.order[peer].remove(id);
    }
}
