//! Flushing an endpoint or a worker.

use std::rc::Rc;

use super::{batching, submit};
use crate::abi::UCS_ERR_CONNECTION_RESET;
use crate::ffi::status::StatusPointer;
use crate::state::barrier::Barrier;
use crate::state::call::Call;
use crate::state::ep::Ep;
use crate::state::outstanding::OpClass;
use crate::state::work::Work;
use crate::state::worker::Worker;

pub(crate) fn flush_ep(worker: &Worker, ep: &Ep, call: &Call) -> StatusPointer {
    let barrier = Barrier::for_flush(worker.requests.request_for(call));
    await_ep(worker, &barrier, ep);
    status_or_request(worker, call, barrier)
}

pub(crate) fn flush_worker(worker: &Worker, call: &Call) -> StatusPointer {
    let barrier = Barrier::for_flush(worker.requests.request_for(call));
    let eps = worker.eps.open_where(|ep| ep.outstanding.needs_flush());
    for ep in &eps {
        batching::submit_ep(worker, ep);
    }
    if eps.iter().any(|ep| !ep.outstanding.is_empty()) {
        worker.operations.attach_barrier(&barrier, |operation| {
            operation.ep.as_ref().is_some_and(|(_, class)| class.blocks_flush())
        });
    }
    for ep in &eps {
        record_earlier_failure(&barrier, ep);
        if ep.outstanding.take_unflushed() {
            flush_connection(worker, &barrier, ep);
        }
    }
    status_or_request(worker, call, barrier)
}

/// Makes a barrier wait until an endpoint is flushed. The barrier of a close also waits for the endpoint's sends.
pub(super) fn await_ep(worker: &Worker, barrier: &Rc<Barrier>, ep: &Ep) {
    batching::submit_ep(worker, ep);
    if barrier.is_close() || !ep.outstanding.is_empty() {
        let is_awaited =
            |class: OpClass| class.blocks_flush() || (barrier.is_close() && class == OpClass::Send);
        worker.operations.attach_barrier(barrier, |operation| operation.class_on(ep).is_some_and(is_awaited));
    }
    record_earlier_failure(barrier, ep);
    // The connection is flushed even if nothing was sent, because programs flush a new endpoint to wait until it connects.
    ep.outstanding.take_unflushed();
    flush_connection(worker, barrier, ep);
}

/// A transfer without a request can report its failure only through the next flush.
fn record_earlier_failure(barrier: &Barrier, ep: &Ep) {
    if let Some(status) = ep.outstanding.take_unreported_failure() {
        barrier.record(status);
    }
}

fn flush_connection(worker: &Worker, barrier: &Rc<Barrier>, ep: &Ep) {
    let flush = ep.link.start(|connection| Work::Plain(connection.flush()));
    if ep.handles_errors() || !flush.is_finished() {
        return submit::track_for_barrier(worker, barrier, flush, ep);
    }
    // Without error handling, UCX does not notice on one host that a peer has taken its last message and left.
    let status = flush.finish(worker.core()).status;
    if status.0 != UCS_ERR_CONNECTION_RESET {
        barrier.record(ep.translate(status));
    }
}

/// Returns the barrier's status if it has nothing to wait for, and otherwise its request.
pub(super) fn status_or_request(worker: &Worker, call: &Call, barrier: Rc<Barrier>) -> StatusPointer {
    let request = barrier.request();
    let Some(barrier) = Rc::into_inner(barrier) else { return request.pointer() };
    request.recycle();
    submit::complete_now(worker, call, barrier.status().into())
}
