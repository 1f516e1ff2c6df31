//! Streams of small puts, and of atomics without replies, that cannot land within their calls, as over a network.
//!
//! Such a call completes at once, as on UCX, and its failure goes to the next flush. The core copies the bytes of the puts
//! and sends many together, so only each batch is an operation. Flushes, fences and closes wait for it like any other.

use std::time::Duration;

use super::{fence, finish, submit};
use crate::abi::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
use crate::ffi::status::{Status, StatusPointer};
use crate::memory::buffer::host_bytes;
use crate::state::batch::Segment;
use crate::state::call::Call;
use crate::state::ep::Ep;
use crate::state::in_flight::InFlight;
use crate::state::operations::{OnFinish, Operation};
use crate::state::order::RemoteAccess;
use crate::state::outstanding::OpClass;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// Copying a put of up to this length costs less, in time and in memory, than an operation of its own.
pub(super) const MAX_LENGTH: usize = 4 << 10;
/// With more batches than this under way, a put waits for the oldest. That bounds their memory to about 4 MiB.
const MAX_BATCHES: usize = 16;
/// With more atomics than this under way, the next atomic waits for the oldest. That bounds their memory to about 4 MiB.
const MAX_ATOMICS: usize = 4096;
/// With this many operations held behind a fence, a put or atomic waits for the fence.
const MAX_HELD: usize = 256;
/// How long a call waits for one operation or fence. It must not hang on a peer that is stopped.
const MAX_WAIT: Duration = Duration::from_millis(500);

/// Hands a copy of a small put to the core. Returns `None` unless its bytes are on the host and its key opens.
///
/// With `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`, it also returns `None` if too many batches are under way.
#[inline(never)]
pub(super) fn put(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    segment: &Segment<'_>,
    access: RemoteAccess,
) -> Option<StatusPointer> {
    let Segment { local, key, remote_offset, .. } = *segment;
    let batches = &ep.outstanding.put_batches;
    let may_wait = !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    if !may_wait {
        retire_finished(worker, batches, usize::MAX);
        if batches.len() > MAX_BATCHES {
            return None;
        }
    }
    // SAFETY: the program keeps its buffer readable during the call.
    let bytes = unsafe { host_bytes(local) }?;
    let connection = ep.link.borrow_if_up()?;
    let region = key.region_on(&connection).ok()?;
    let remote = region.view().offset(remote_offset);
    fence::order_access(worker, ep, access);
    ep.outstanding.mark_unflushed();
    // A program that has seen the put complete may announce it in a message, which on UCX arrives after it.
    ep.outstanding.set_fence_before_message(true);

    let join =
        |Operation { work, .. }: &mut Operation| connection.put_gathered(bytes, remote, work.as_plain());
    let joined = batches.newest().and_then(|newest| worker.operations.update(newest, join));
    let new_batch = joined.unwrap_or_else(|| connection.put_gathered(bytes, remote, None));
    drop(connection);

    let completion = match new_batch.map(Work::Plain) {
        None => Status::OK.into(),
        Some(work) if work.is_finished() => {
            ep.outstanding.set_streaming_puts(false);
            work.finish(worker.core())
        }
        Some(work) => {
            batches.push(submit::track(worker, work, OnFinish::Nothing, Some((ep, OpClass::Transfer))));
            ep.outstanding.set_streaming_puts(true);
            if may_wait {
                retire_finished(worker, batches, MAX_BATCHES);
            }
            Status::OK.into()
        }
    };
    Some(submit::complete_now(worker, call, completion))
}

/// Tracks an atomic that has no reply, and completes its call.
pub(super) fn post_atomic(worker: &Worker, ep: &Ep, work: Work) -> Status {
    if work.is_finished() {
        return ep.translate(work.finish(worker.core()).status);
    }
    let atomics = &ep.outstanding.posted_atomics;
    atomics.push(submit::track(worker, work, OnFinish::Nothing, Some((ep, OpClass::Transfer))));
    retire_finished(worker, atomics, MAX_ATOMICS);
    Status::OK
}

/// If [`MAX_HELD`] of an endpoint's operations are held behind a fence, waits for that fence and starts them.
///
/// Otherwise only a progress call ends the fence, and until then every put is an operation of its own.
#[cold]
pub(super) fn wait_for_fence_if_many_held(worker: &Worker, ep: &Ep) {
    let Some(flush) = ep.link.take_fence_holding(MAX_HELD) else { return };
    // Completing a barrier would call the program back, which is for a progress call to do.
    let wait =
        |Operation { work, barriers, .. }: &mut Operation| barriers.is_empty() && work.wait_timeout(MAX_WAIT);
    if worker.operations.update(flush, wait) == Some(true) {
        finish::finish(worker, flush);
    }
}

/// Removes the operations that have finished, since the program may make any number of calls without a progress call, and
/// waits for the oldest if there are more than `limit`.
fn retire_finished(worker: &Worker, in_flight: &InFlight, limit: usize) {
    while let Some(oldest) = in_flight.oldest() {
        let must_wait = in_flight.len() > limit && in_flight.claim_wait_for(oldest);
        let check = |Operation { work, barriers, .. }: &mut Operation| {
            let has_waited = must_wait && work.wait_timeout(MAX_WAIT);
            (has_waited || work.is_finished(), !barriers.is_empty())
        };
        match worker.operations.update(oldest, check) {
            Some((false, _)) => return,
            Some((true, false)) => {
                finish::finish(worker, oldest);
                worker.polling.count_stale_report(worker.core(), |token| worker.operations.contains(token));
            }
            // Completing a flush would call the program back, which is for a progress call to do.
            Some((true, true)) | None => {}
        }
        in_flight.forget_oldest();
    }
}
