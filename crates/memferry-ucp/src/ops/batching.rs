//! Collecting successive puts, or gets, into one batch, and submitting it.
//!
//! A batch is submitted when it is full, or by the next progress call, flush, fence, close or arming.

use super::submit;
use crate::abi::*;
use crate::ffi::status::{Result, StatusPointer};
use crate::state::batch::{Direction, Segment};
use crate::state::burst::MAX_BURST;
use crate::state::call::Call;
use crate::state::ep::Ep;
use crate::state::operations::OnFinish;
use crate::state::outstanding::OpClass;
use crate::state::request::Cancellable;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// Adds the segments of one operation to the endpoint's batch, and returns the operation's request.
///
/// If one segment is refused, none is added.
#[inline]
pub(super) fn add(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    direction: Direction,
    segments: &[Segment<'_>],
) -> Result<StatusPointer> {
    if let Some(status) = ep.failure() {
        return Err(status);
    }
    ep.batches.add_segments(direction, worker.shared_core(), &ep.link, segments)?;
    if ep.batches.is_empty() {
        worker.eps.mark_batching(ep);
    }
    let request = worker.requests.request_for(call);
    let buffer = segments.last().map(|segment| segment.local.as_ptr() as Pointer);
    request.set_operation(Cancellable::No, buffer.unwrap_or_default());
    ep.batches.add_request(direction, request);
    ep.outstanding.mark_unflushed();

    // The program may rely on a sleeping thread to make the progress call that submits the batch.
    if ep.batches.is_full(direction) {
        submit_ep(worker, ep);
    } else if call.has(UCP_OP_ATTR_FLAG_MULTI_SEND) {
        worker.burst.begin();
        worker.wakeup.wake_after(MAX_BURST);
    } else {
        worker.burst.end();
        worker.wakeup.wake();
    }
    Ok(request.pointer())
}

/// Submits an endpoint's batches. Their order does not matter, because conflicting ones are separated by a fence.
pub(super) fn submit_ep(worker: &Worker, ep: &Ep) {
    for direction in [Direction::Get, Direction::Put] {
        let Some((copies, requests)) = ep.batches.take(direction) else { continue };
        let core = worker.shared_core().clone();
        let work = ep.link.start(move |connection| {
            copies.start(core.get(), connection, direction).unwrap_or_else(Work::Finished)
        });
        submit::track(worker, work, OnFinish::CompleteAll(requests), Some((ep, OpClass::Transfer)));
    }
    worker.burst.end();
}

/// Submits the batches of all endpoints, and says whether there may have been any.
#[inline(always)]
pub(super) fn submit_all(worker: &Worker) -> bool {
    let has_any = worker.eps.any_is_batching();
    if has_any {
        worker.eps.take_batching().iter().for_each(|ep| submit_ep(worker, ep));
    }
    has_any
}
