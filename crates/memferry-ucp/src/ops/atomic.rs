//! Atomics.

use memferry::{Atomic, Fetched, Word};

use super::one_sided::{OneSided, Target, access_if_idle, report};
use super::{gathering, submit};
use crate::abi::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
use crate::ffi::status::{Result, StatusPointer};
use crate::memory::word::ProgramWord;
use crate::state::call::Call;
use crate::state::completion::Completion;
use crate::state::ep::Ep;
use crate::state::order::RemoteAccess;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// Starts an atomic. `into_work` pairs the core's request with the program's reply buffer.
///
/// This is a hot path, so it builds the [`Call`] as [`tag::send`](super::tag::send) does.
#[inline(always)]
pub(crate) fn start<W: Word + 'static>(
    worker: &Worker,
    ep: &Ep,
    call: impl Fn() -> Call,
    target: Target,
    (atomic, reply): (Atomic<W>, ProgramWord<W>),
    into_work: fn(memferry::Request<Fetched<W>>, ProgramWord<W>) -> Work,
) -> Result<StatusPointer> {
    let length = size_of::<W>();
    let fetched = access_if_idle(
        ep,
        &target,
        length,
        #[inline(always)]
        |connection, word| connection.try_atomic(word, atomic),
    );
    if let Some(Fetched { previous, path, .. }) = fetched {
        reply.write(worker.core(), previous)?;
        return Ok(submit::complete_now(worker, &call(), Completion::success(0, length as u64, Some(path))));
    }
    start_general(worker, ep, &call(), target, (atomic, reply), into_work)
}

/// An atomic that cannot be made through a mapping at once. It stays out of line to keep [`start`] small.
#[inline(never)]
fn start_general<W: Word + 'static>(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    target: Target,
    (atomic, reply): (Atomic<W>, ProgramWord<W>),
    into_work: fn(memferry::Request<Fetched<W>>, ProgramWord<W>) -> Work,
) -> Result<StatusPointer> {
    // UCX returns no request for an atomic without a reply, so programs neither wait for one nor free it.
    let is_posted = matches!(reply, ProgramWord::Absent) && !call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    if is_posted && ep.link.is_holding() {
        gathering::wait_for_fence_if_many_held(worker, ep);
    }
    ep.outstanding.set_streaming_puts(false);
    let operation =
        OneSided { target, length: size_of::<W>(), access: RemoteAccess::Atomic(target.key()?.serial()) };
    let (work, constraints) = operation
        .start(worker, ep, move |connection, word| into_work(connection.atomic(word, atomic), reply))?;
    Ok(match is_posted {
        true => gathering::post_atomic(worker, ep, work).into(),
        false => report(worker, ep, call, work, constraints, std::ptr::null_mut()),
    })
}
