//! Tagged messages.
//!
//! [`send`] and [`receive`] are the hot paths. They take a closure that builds the [`Call`], and use it anew wherever they
//! need one. After inlining, each use reads only the parameters that it needs, and no `Call` is ever built in memory.

use memferry::{Filter, Memory, Message, PostOutcome};

use super::{fence, immediate, submit};
use crate::abi::*;
use crate::ffi::status::{Result, StatusPointer};
use crate::state::call::{Call, Items};
use crate::state::completion::Completion;
use crate::state::ep::Ep;
use crate::state::outstanding::OpClass;
use crate::state::request::Cancellable;
use crate::state::tasks::Task;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// On one host, UCX sends a message eagerly below this size if its call has `UCP_OP_ATTR_FLAG_FAST_CMPL`, as Open MPI's
/// `MPI_Send` does.
const FAST_COMPLETION_EAGER_LIMIT: usize = 256 << 10;
/// Measured on UCX 1.22 over TCP, a message of 256 KiB goes eagerly, and one of 512 KiB does not.
const NETWORK_EAGER_LIMIT: usize = 512 << 10;

#[inline(always)]
pub(crate) fn send(
    worker: &Worker,
    ep: &Ep,
    call: impl Fn() -> Call,
    items: Items,
    tag: u64,
) -> Result<StatusPointer> {
    call().register_handle(items, worker.shared_core());
    let contiguous = call().typed(items).contiguous();
    let Some((memory, connection)) =
        contiguous.and_then(|memory| Some((memory, fence::connection_for_message(ep)?)))
    else {
        return send_general(worker, ep, &call(), items, tag);
    };
    // SAFETY: UCP's contract makes the program keep its buffer for the operation.
    let path = unsafe { connection.try_send_inline(memory, tag) };
    drop(connection);
    match path {
        Some(path) => {
            Ok(submit::complete_now(worker, &call(), Completion::success(0, memory.len() as u64, Some(path))))
        }
        None => send_general(worker, ep, &call(), items, tag),
    }
}

/// A send that cannot go inline at once. It stays out of line to keep [`send`] small.
#[inline(never)]
fn send_general(worker: &Worker, ep: &Ep, call: &Call, items: Items, tag: u64) -> Result<StatusPointer> {
    if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return immediate::send(worker, ep, call, items, move |connection, copy| {
            connection.send_eager(copy, tag, usize::MAX)
        });
    }
    let payload = call.typed(items).source(worker.core())?;
    let limit = eager_limit(ep, call);
    Ok(fence::send_message(worker, ep, call, OpClass::Send, items.address(), move |connection| {
        Work::Send(connection.send_eager(payload, tag, limit))
    }))
}

/// Sends shorter than this must complete without a receive, as inline ones always do. Programs come to rely on UCX's
/// limits: two ranks may both send before they receive.
fn eager_limit(ep: &Ep, call: &Call) -> usize {
    if !ep.remote().is_some_and(|(remote, _)| remote.is_near()) {
        NETWORK_EAGER_LIMIT
    } else if call.has(UCP_OP_ATTR_FLAG_FAST_CMPL) {
        FAST_COMPLETION_EAGER_LIMIT
    } else {
        0
    }
}

/// A send that completes only once it has matched a receive.
///
/// As on UCX, only a progress call completes it. A program that sends to itself counts on its receive having completed
/// first, and the core's thread could otherwise finish both within this call.
pub(crate) fn send_sync(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    items: Items,
    tag: u64,
) -> Result<StatusPointer> {
    call.register_handle(items, worker.shared_core());
    let payload = call.typed(items).source(worker.core())?;
    let work =
        fence::start_message(worker, ep, move |connection| Work::Send(connection.send_sync(payload, tag)));
    Ok(submit::defer(worker, call, work, Some((ep, OpClass::Send)), items.address()))
}

#[inline(always)]
pub(crate) fn receive(
    worker: &Worker,
    call: impl Fn() -> Call,
    items: Items,
    tag: u64,
    mask: u64,
) -> StatusPointer {
    call().register_handle(items, worker.shared_core());
    match call().typed(items).contiguous() {
        Some(memory) if !call().has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => post(worker, call, memory, tag, mask),
        _ => receive_general(worker, &call(), items, Filter::tag(tag).mask(mask)),
    }
}

/// Posts a receive into contiguous memory.
#[inline(always)]
fn post(worker: &Worker, call: impl Fn() -> Call, memory: Memory, tag: u64, mask: u64) -> StatusPointer {
    let (token, buffer) = (worker.requests.next_address(&call()), memory.as_ptr() as Pointer);
    // SAFETY: UCP's contract makes the program keep the buffer until the receive has completed.
    match unsafe { worker.core().post_receive(memory, tag, mask, token) } {
        PostOutcome::Finished(result) => complete_receive(worker, &call(), result.into(), buffer),
        PostOutcome::Pending(id) => {
            let request = worker.requests.request_for(&call());
            request.set_operation(Cancellable::Posted(id), buffer);
            request.pointer()
        }
    }
}

/// Reports a receive that found its message within the call.
///
/// UCX takes messages in only during progress, while here they arrive at any time. Programs count on UCX's timing:
/// MPICH, for one, fills in a request after posting it, and hangs if the callback has run by then. So the callback
/// waits for a progress call.
#[inline(always)]
fn complete_receive(worker: &Worker, call: &Call, completion: Completion, buffer: Pointer) -> StatusPointer {
    if call.callback.is_none() || !call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        return submit::complete_now(worker, call, completion);
    }
    let request = worker.requests.request_for(call);
    request.set_operation(Cancellable::No, buffer);
    submit::queue(worker, Task::Complete(request, completion));
    request.pointer()
}

/// A receive that needs unpacking or must not stay pending. It stays out of line to keep [`receive`] small.
#[inline(never)]
fn receive_general(worker: &Worker, call: &Call, items: Items, filter: Filter<'_>) -> StatusPointer {
    if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
        && !worker
            .core()
            .probe(filter)
            .is_some_and(|message| immediate::is_short_enough_to_receive(message.length))
    {
        return immediate::REFUSED.into();
    }
    let layout = call.typed(items).destination();
    let work = layout
        .and_then(|layout| Ok(Work::Receive(worker.core().recv(layout.receive_buffer()?, filter), layout)));
    match work {
        Ok(work) if work.is_finished() => {
            complete_receive(worker, call, work.finish(worker.core()), items.address())
        }
        work => submit::submit(worker, call, work.unwrap_or_else(Work::Finished), None, items.address()),
    }
}

/// Receives a message that a probe has removed from the queue, or that a handler was given.
pub(crate) fn receive_message(
    worker: &Worker,
    call: &Call,
    items: Items,
    message: Message,
) -> Result<StatusPointer> {
    let work = start_receive(worker, call, items, message)?;
    Ok(submit::submit(worker, call, work, None, items.address()))
}

pub(super) fn start_receive(worker: &Worker, call: &Call, items: Items, message: Message) -> Result<Work> {
    call.register_handle(items, worker.shared_core());
    let layout = call.typed(items).destination()?;
    Ok(Work::Receive(message.recv(layout.receive_buffer()?), layout))
}
