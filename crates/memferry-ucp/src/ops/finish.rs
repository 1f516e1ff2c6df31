//! Completing an operation whose work has finished: its request, and the flushes and closes that waited for it.

use super::{active, close, fence, submit};
use crate::abi::UCS_ERR_CONNECTION_RESET;
use crate::ffi::status::Status;
use crate::state::completion::Completion;
use crate::state::operations::{OnFinish, Operation};
use crate::state::request::{Cancellable, Request};
use crate::state::tasks::Task;
use crate::state::token::Token;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// Completes the operation with this token. Does nothing if it is gone, because a token may be reported twice.
#[inline(never)]
pub(super) fn finish(worker: &Worker, token: Token) {
    let Some(Operation { work, on_finish, ep, barriers }) = worker.operations.remove(token) else { return };
    let mut completion = match work {
        Work::Prefetch(request, prefetch) => return active::finish_prefetch(worker, request, *prefetch),
        work => work.finish(worker.core()),
    };
    if let Some((ep, class)) = &ep {
        completion.status = ep.translate(completion.status);
        ep.outstanding.remove(*class, completion.status, !barriers.is_empty());
        if completion.status != Status::OK {
            // The next put may fail too, and its own request can report that only if the put is not gathered.
            ep.outstanding.set_streaming_puts(false);
        }
    }

    let counts_for_flush = ep.as_ref().is_some_and(|(_, class)| class.blocks_flush());
    let is_seen_by_program = matches!(on_finish, OnFinish::Complete(_) | OnFinish::CompleteAll(_))
        || (counts_for_flush && !barriers.is_empty());
    if let Some((ep, _)) = &ep
        && is_seen_by_program
        && completion.status == Status(UCS_ERR_CONNECTION_RESET)
    {
        // The core reports the connection's end only later. On UCX the error handler runs in the same progress call, and
        // so before the program can close the endpoint in response to this failure.
        submit::queue(worker, Task::FailEp(ep.clone(), completion.status));
    }

    match on_finish {
        OnFinish::Complete(request) => request.complete(completion),
        OnFinish::CompleteAll(requests) => {
            requests.into_iter().for_each(|request| request.complete(completion))
        }
        OnFinish::CheckConnected(connection) if completion.status != Status::OK => {
            submit::queue(worker, Task::FailConnection(connection, completion.status))
        }
        OnFinish::LeaveFence => ep.iter().for_each(|(ep, _)| fence::leave_fence(worker, ep)),
        OnFinish::CheckConnected(_) | OnFinish::Nothing => {}
    }

    for barrier in barriers {
        if counts_for_flush {
            barrier.record(completion.status);
        }
        close::release_barrier(worker, barrier);
    }
}

/// Cancels a receive that has not matched, and runs its callback within this call. Any other request runs on.
pub(crate) fn cancel_receive(worker: &Worker, request: Request) {
    match request.cancellable() {
        Cancellable::Posted(id) => {
            // UCX matches only during progress, so programs expect this call to complete the receive even if its message
            // has come since.
            let completion = (worker.core().cancel_receive(id, request.address()).map(Completion::from))
                .or_else(|| worker.polling.take_receive(worker.core(), request))
                .or_else(|| worker.tasks.take_receive(request));
            if let Some(completion) = completion {
                request.complete(completion);
            }
        }
        Cancellable::Operation(token) if submit::cancel(worker, token) => finish(worker, token),
        Cancellable::Operation(_) | Cancellable::No => {}
    }
}
