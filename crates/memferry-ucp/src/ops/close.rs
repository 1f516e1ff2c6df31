//! Closing an endpoint. A graceful close flushes and then disconnects, and a forced one disconnects at once.

use std::ffi::c_uint;
use std::rc::Rc;

use super::{batching, connection, flush, submit};
use crate::ffi::status::StatusPointer;
use crate::state::barrier::Barrier;
use crate::state::call::Call;
use crate::state::closes::{CloseMode, PendingClose};
use crate::state::ep::Ep;
use crate::state::operations::{OnFinish, Operation};
use crate::state::outstanding::OpClass;
use crate::state::wakeup::RECHECK_INTERVAL;
use crate::state::work::Work;
use crate::state::worker::Worker;

pub(crate) fn close(worker: &Worker, ep: Rc<Ep>, call: &Call, mode: CloseMode) -> StatusPointer {
    ep.mark_closed();
    worker.eps.remove(&ep);
    // A failed endpoint has no peer to flush to.
    let mode = if ep.failure().is_some() { CloseMode::Forced } else { mode };
    worker.closes.add(ep.clone(), mode);
    schedule_recheck(worker);

    let request = worker.requests.request_for(call);
    let barrier = Barrier::for_close(request, (mode == CloseMode::Graceful).then(|| ep.clone()));
    match mode {
        CloseMode::Graceful => {
            flush::await_ep(worker, &barrier, &ep);
            disconnect_if_flushed(worker, &barrier);
        }
        CloseMode::Forced => {
            batching::submit_ep(worker, &ep);
            disconnect(worker, &ep, &barrier, mode);
        }
    }
    flush::status_or_request(worker, call, barrier)
}

/// Takes a graceful close to its second step, if the barrier is one's and nothing else holds the barrier any more.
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

/// Makes a sleeping worker wake up to check the deadlines of its closes.
pub(super) fn schedule_recheck(worker: &Worker) {
    if !worker.closes.is_empty() {
        worker.wakeup.wake_after(RECHECK_INTERVAL);
    }
}

/// Stops waiting for the peers of closes that are past their deadline, and returns how many there were.
#[inline]
pub(super) fn expire_overdue(worker: &Worker) -> c_uint {
    if worker.closes.is_empty() {
        return 0;
    }
    let overdue = worker.closes.take_overdue();
    for PendingClose { ep, mode, .. } in &overdue {
        match mode {
            CloseMode::Graceful => cancel_unmatched_sends(worker, ep),
            CloseMode::Forced => close_unused_connection(worker, ep),
        }
    }
    overdue.len() as c_uint
}

/// A send that has matched a receive ignores the cancellation, and runs to its end.
fn cancel_unmatched_sends(worker: &Worker, ep: &Ep) {
    for token in worker.operations.tokens_where(|operation| operation.class_on(ep) == Some(OpClass::Send)) {
        submit::cancel(worker, token);
    }
}

/// Closes a shared connection that no other endpoint of ours uses, because its peer does not acknowledge cancellations.
///
/// That finishes every operation, unless the peer is on this host and was stopped in the middle of a copy.
fn close_unused_connection(worker: &Worker, ep: &Ep) {
    if let Some(connection) =
        ep.link.connection().filter(|connection| worker.eps.first_on(connection).is_none())
    {
        drop(connection.close());
    }
}
