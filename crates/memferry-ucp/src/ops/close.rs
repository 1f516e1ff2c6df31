//! Closing an endpoint. A graceful close flushes and then disconnects, and a forced one disconnects at once.
//!
//! A graceful close also waits for its sends to be received, for as long as the peer lives. But a peer that has closed all
//! its own endpoints may be waiting for us in turn, as in `MPI_Finalize`. Then the close completes and its sends *linger*.

use std::ffi::c_uint;
use std::rc::Rc;
use std::time::{Duration, Instant};

use memferry::{Endpoint, Filter};

use super::control::{self, Control};
use super::{batching, connection, flush, idle, on_demand, submit};
use crate::ffi::log::log;
use crate::ffi::status::{Result, Status, StatusPointer};
use crate::state::barrier::Barrier;
use crate::state::call::Call;
use crate::state::closes::{CloseMode, PendingClose, SLOW_AFTER, Stage};
use crate::state::ep::Ep;
use crate::state::operations::{OnFinish, Operation};
use crate::state::outstanding::OpClass;
use crate::state::token::Token;
use crate::state::wakeup::RECHECK_INTERVAL;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// Destroying a worker warns if it has waited this long for unmatched sends.
const DESTROY_WARNING_DELAY: Duration = Duration::from_secs(3);

pub(crate) fn close(worker: &Worker, ep: Rc<Ep>, call: &Call, mode: CloseMode) -> Result<StatusPointer> {
    if mode == CloseMode::Forced && !ep.handles_errors() && !ep.is_reply() {
        return Err(Status::invalid(
            "only an endpoint with UCP_ERR_HANDLING_MODE_PEER can be closed by force",
        ));
    }
    ep.mark_closed();
    worker.eps.remove(&ep);
    // An endpoint that has failed, or was never used, has nothing to flush.
    let must_flush = mode == CloseMode::Graceful && ep.failure().is_none() && !ep.link.is_unused();
    let barrier = Barrier::for_close(worker.requests.request_for(call), must_flush.then(|| ep.clone()));
    on_demand::announce_close(&ep);
    let mode = if must_flush { CloseMode::Graceful } else { CloseMode::Forced };
    match mode {
        CloseMode::Graceful => {
            flush::await_ep(worker, &barrier, &ep);
            disconnect_if_flushed(worker, &barrier);
        }
        CloseMode::Forced if ep.link.is_unused() => {}
        CloseMode::Forced => {
            batching::submit_ep(worker, &ep);
            disconnect(worker, &ep, &barrier, mode);
        }
    }
    keep_while_pending(worker, PendingClose { ep, stage: Stage::Recent(mode, Instant::now()) });
    Ok(flush::status_or_request(worker, call, barrier))
}

fn keep_while_pending(worker: &Worker, close: PendingClose) {
    if close.is_over() {
        idle::remove_user(worker, &close.ep);
    } else {
        worker.closes.add(close);
        worker.wakeup.wake_after(RECHECK_INTERVAL);
    }
}

/// Disconnects an endpoint once the barrier of its graceful close has nothing left to wait for.
pub(super) fn disconnect_if_flushed(worker: &Worker, barrier: &Rc<Barrier>) {
    if let Some(ep) = barrier.take_flushed_ep() {
        disconnect(worker, &ep, barrier, CloseMode::Graceful);
    }
}

/// Cancels an endpoint's operations and makes the barrier wait for them. Closes the connection if it is the endpoint's own.
///
/// A shared connection stays open for the other endpoints on it, both ours and the peer's.
fn disconnect(worker: &Worker, ep: &Ep, barrier: &Rc<Barrier>, mode: CloseMode) {
    let own_connection = ep.link.connection().filter(|_| ep.socket_addresses().is_some());
    worker.eps.detach(ep);
    connection::cancel_held(worker, ep);

    let cancels_all = mode == CloseMode::Forced || own_connection.is_some();
    let must_cancel = |operation: &Operation| {
        // Internal flushes and fences hold no buffer of the program's, so the close need not wait for them.
        !matches!(operation.on_finish, OnFinish::Nothing | OnFinish::LeaveFence)
            && operation.class_on(ep).is_some_and(|class| cancels_all || class == OpClass::StreamReceive)
    };
    worker.operations.attach_barrier(barrier, must_cancel);
    for token in worker.operations.tokens_where(must_cancel) {
        submit::cancel(worker, token);
    }

    if let Some(connection) = own_connection {
        let closing = connection.close();
        // Only a graceful close waits for the peer's answer, which shows that everything we sent has arrived.
        if mode == CloseMode::Graceful && ep.link.is_up() {
            submit::track_for_barrier(worker, barrier, Work::Plain(closing), ep);
        }
    }
}

/// Takes each close that is due to its next stage, and returns how many there were.
pub(super) fn advance(worker: &Worker) -> c_uint {
    let now = Instant::now();
    let due = worker.closes.take_where(|close| match close.stage {
        _ if close.is_over() => true,
        Stage::Recent(_, began) => now - began >= SLOW_AFTER,
        Stage::AwaitingReceives => close.ep.remote().is_some_and(|(remote, _)| remote.has_closed_all()),
        Stage::Lingering | Stage::Unacknowledged => false,
    });
    let count = due.len() as c_uint;
    for mut close in due {
        close.stage = match close.stage {
            stage if close.is_over() => stage,
            Stage::Recent(CloseMode::Graceful, _) => begin_awaiting_receives(worker, &close.ep),
            Stage::Recent(CloseMode::Forced, _) => match close.ep.link.connection() {
                Some(connection) if !idle::close_unless_busy(worker, &connection) => {
                    Stage::Recent(CloseMode::Forced, now)
                }
                _ => Stage::Unacknowledged,
            },
            _ => {
                stop_awaiting_sends(worker, &close.ep);
                Stage::Lingering
            }
        };
        keep_while_pending(worker, close);
    }
    count
}

fn sends_of(worker: &Worker, ep: &Ep) -> Vec<Token> {
    worker.operations.tokens_where(|operation| operation.class_on(ep) == Some(OpClass::Send))
}

fn begin_awaiting_receives(worker: &Worker, ep: &Ep) -> Stage {
    if let (count @ 1.., Some(connection)) = (sends_of(worker, ep).len(), ep.link.accepted()) {
        let peer = connection.peer_info().map(|peer| format!(" [peer {peer}]")).unwrap_or_default();
        log!(
            Warn,
            "closing an endpoint waits for {count} of its sends, until the peer receives them or exits{peer}"
        );
        if ep.socket_addresses().is_some() {
            control::send(&connection, &Control::ClosedAll);
        }
    }
    Stage::AwaitingReceives
}

/// Ends a deadlock on a connection through a listener, where both sides are closing and each waits for the other to receive.
///
/// A send that has matched a receive ignores the cancellation, and runs to its end.
pub(super) fn handle_peer_closing(worker: &Worker, connection: &Endpoint) {
    let ep = worker.eps.first_on(connection).filter(|ep| ep.is_closed() && ep.socket_addresses().is_some());
    for token in ep.iter().flat_map(|ep| sends_of(worker, ep)) {
        submit::cancel(worker, token);
    }
}

/// Lets the close of an endpoint complete without its sends.
fn stop_awaiting_sends(worker: &Worker, ep: &Ep) {
    for token in sends_of(worker, ep) {
        let barriers = worker.operations.update(token, |operation| std::mem::take(&mut operation.barriers));
        barriers.into_iter().flatten().for_each(|barrier| release_barrier(worker, barrier));
    }
}

/// Gives up one operation's hold on a barrier. If that was the last, the barrier's request completes.
pub(super) fn release_barrier(worker: &Worker, barrier: Rc<Barrier>) {
    disconnect_if_flushed(worker, &barrier);
    if let Some(barrier) = Rc::into_inner(barrier) {
        barrier.request().complete(barrier.status().into());
    }
}

/// Makes a worker that is being destroyed wait for its lingering sends. It runs no callback.
///
/// The peers may be doing the same, so everything that they have sent to us is discarded meanwhile.
pub(super) fn await_lingering_sends(worker: &Worker) {
    let lingering = worker.closes.take_where(|close| close.stage == Stage::Lingering);
    let mut warning_due = Some(Instant::now() + DESTROY_WARNING_DELAY);
    for token in lingering.iter().flat_map(|close| sends_of(worker, &close.ep)) {
        while worker.operations.update(token, |operation| operation.work.is_finished()) == Some(false) {
            if warning_due.take_if(|due| *due <= Instant::now()).is_some() {
                log!(
                    Warn,
                    "destroying a worker waits until its peers have received its sends, or have exited"
                );
            }
            while worker.core().claim(Filter::any()).is_some() || worker.tasks.pop().is_some() {}
            worker.active.drain_arrivals(drop);
            worker.descriptors.clear();
            worker.unhandled.take(|_| true);
            worker.core().wait(Some(RECHECK_INTERVAL));
        }
    }
}
