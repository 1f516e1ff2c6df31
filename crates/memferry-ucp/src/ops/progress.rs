//! Progress: collecting the core's events, and delivering them to the program in the order that they happened.

use std::ffi::c_uint;

use memferry::{Event, Message};

use super::control::{CONTROL_ID, Control};
use super::{active, batching, client_server, close, connection, finish, idle, on_demand, upkeep};
use crate::ffi::log::log;
use crate::ffi::status::Status;
use crate::state::polling::FinishedWork;
use crate::state::request::Request;
use crate::state::tasks::Task;
use crate::state::worker::Worker;

/// A progress call runs one active-message handler, plus one for every `TASKS_PER_FURTHER_HANDLER` queued tasks.
///
/// Puts complete without the target's progress here, so peers run further ahead than on UCX. MPICH counts the messages that
/// open an epoch, and hangs if one call also delivers a message of the next epoch.
const TASKS_PER_FURTHER_HANDLER: usize = 16;

/// Makes progress, and returns a count that is zero only if nothing happened. It takes the worker's lock itself.
#[inline]
pub(crate) fn progress(worker: &Worker) -> c_uint {
    let Some(lock) = worker.lock_outside_burst() else { return 0 };
    let has_submitted = batching::submit_all(worker);
    let polled = worker.polling.poll(worker.core());
    let mut count = c_uint::from(has_submitted | polled.was_busy);
    if polled.has_messages_or_events || !worker.tasks.is_empty() {
        queue_tasks(worker);
    }
    // With nothing else to keep in order, finished work skips the queue of tasks.
    while let Some(finished) = worker.polling.pop_finished() {
        match finished {
            FinishedWork::Receive(request, completion) => request.complete(completion),
            FinishedWork::Operation(token) => finish::finish(worker, token),
        }
        count += 1;
    }

    // Tasks are taken one at a time, because a callback may make a blocking call, which makes progress too.
    let mut handlers_left = 1 + worker.tasks.len() / TASKS_PER_FURTHER_HANDLER;
    while !worker.tasks.is_empty()
        && handlers_left > 0
        && let Some(task) = worker.tasks.pop()
    {
        let is_for_handler = matches!(&task, Task::Deliver(message) if message.envelope().tag != CONTROL_ID);
        handlers_left -= usize::from(is_for_handler);
        run(worker, task);
        count += 1;
    }
    count += upkeep::run(worker);
    if worker.polling.count_towards_loan() {
        // The program may be waiting for a message that is behind many which it has not asked for yet.
        worker.core().lend_credit();
    }
    if worker.polling.count_call(count == 0) {
        drop(lock);
        std::thread::yield_now();
    }
    count
}

/// Queues a task for each finished operation, each active message and each peer that has left, in that order.
///
/// So the program learns that a peer has left only after everything that the peer sent, and after the operations that
/// failed with it.
#[inline(never)]
fn queue_tasks(worker: &Worker) {
    let events = worker.core().events();
    if !events.is_empty() {
        // This runs the core's handlers on the peer's last messages, and collects the operations that failed with it.
        worker.polling.poll(worker.core());
    }
    while let Some(finished) = worker.polling.pop_finished() {
        worker.tasks.push(match finished {
            FinishedWork::Receive(request, completion) => Task::Complete(request, completion),
            FinishedWork::Operation(token) => Task::Finish(token),
        });
    }
    worker.active.drain_arrivals(|message| worker.tasks.push(Task::Deliver(message)));
    for event in events {
        if let Event::Left(connection, cause) = event {
            log!(Info, "{connection:?} has ended: {cause}");
            worker.tasks.push(Task::FailConnection(connection, cause.into()));
        }
    }
}

#[inline(never)]
fn run(worker: &Worker, task: Task) {
    match task {
        Task::Finish(token) => finish::finish(worker, token),
        Task::Complete(request, completion) => request.complete(completion),
        Task::Deliver(message) if message.envelope().tag == CONTROL_ID => handle_control(worker, &message),
        Task::Deliver(message) => active::deliver(worker, message),
        Task::FailConnection(connection, status) => connection::fail_connection(worker, &connection, status),
        Task::FailEp(ep, status) => connection::fail_ep(worker, &ep, status),
    }
}

/// Passes a message from the peer's libucp to the module that handles it. One that is malformed is ignored.
fn handle_control(worker: &Worker, message: &Message) {
    let sender = &message.envelope().peer;
    match postcard::from_bytes(message.header()) {
        Ok(Control::Handshake(message)) => client_server::handle_handshake(worker, sender, message),
        Ok(Control::Introduction { address }) => on_demand::handle_introduction(worker, sender, &address),
        Ok(Control::Crowded) => idle::handle_crowded(worker, sender),
        Ok(Control::ClosedAll) => {
            on_demand::handle_closed_all(worker, sender);
            close::handle_peer_closing(worker, sender);
        }
        Err(_) => {}
    }
}

/// Makes progress until a request completes, then frees it and returns its status. It needs no lock from the caller.
pub(crate) fn wait(worker: &Worker, request: Request) -> Status {
    while request.status() == Status::IN_PROGRESS {
        if progress(worker) == 0 {
            std::thread::yield_now();
        }
    }
    let status = request.status();
    request.free();
    status
}
