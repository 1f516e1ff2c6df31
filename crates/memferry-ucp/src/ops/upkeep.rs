//! A worker's periodic work: timeouts, and checks of conditions that raise no event.

use std::ffi::c_uint;
use std::time::Duration;

use super::control::CONTROL_ID;
use super::{active, client_server, close, idle, on_demand};
use crate::state::wakeup::RECHECK_INTERVAL;
use crate::state::worker::Worker;

/// Does what is due, and returns a count that is zero only if the program has nothing new to see.
///
/// It may run callbacks.
#[inline]
pub(super) fn run(worker: &Worker) -> c_uint {
    if is_idle(worker) { 0 } else { run_due(worker) }
}

#[inline]
fn is_idle(worker: &Worker) -> bool {
    worker.upkeep.is_empty() && worker.closes.is_empty() && !worker.listeners.has_redirects()
}

#[inline(never)]
fn run_due(worker: &Worker) -> c_uint {
    if worker.upkeep.begin_round() {
        check_unused_peers(worker);
        active::expire_unhandled(worker);
        idle::retire(worker, worker.upkeep.take_retiring());
        idle::evict_if_crowded(worker);
    }
    connect_waiting(worker) + client_server::fail_abandoned_redirects(worker) + close::advance(worker)
}

/// Makes a worker that has just been armed wake up for its next upkeep.
pub(super) fn schedule(worker: &Worker) {
    if worker.upkeep.has_waiting() || !worker.closes.is_empty() || worker.listeners.has_redirects() {
        worker.wakeup.wake_after(RECHECK_INTERVAL);
    } else if let Some(delay) = worker.upkeep.time_to_round() {
        worker.wakeup.wake_after(delay.max(Duration::from_millis(1)));
    }
}

/// Connects the waiting endpoints that can connect now, and returns how many there were. It runs no callback.
pub(super) fn connect_waiting(worker: &Worker) -> c_uint {
    // A queued introduction may be what leads an endpoint to its connection.
    if !worker.upkeep.has_waiting() || worker.tasks.has_message(CONTROL_ID) {
        return 0;
    }
    let mut count = 0;
    for ep in worker.upkeep.take_waiting() {
        match on_demand::try_connect(worker, &ep) {
            true => count += 1,
            false => worker.upkeep.add_waiting(&ep),
        }
    }
    count
}

/// Stands in for UCX's keep-alives on endpoints that have no connection.
///
/// An endpoint whose peer did not answer the last round's liveness check connects, and so fails if that peer is dead.
fn check_unused_peers(worker: &Worker) {
    for (ep, check) in worker.upkeep.take_liveness_checks() {
        if check.is_answered() {
            worker.upkeep.watch(&ep);
        } else if ep.link.is_unused() && !ep.is_closed() {
            on_demand::connect(worker, &ep);
        }
    }
    for ep in worker.upkeep.take_watched() {
        let Some((remote, _)) = ep.remote() else { continue };
        if worker.remotes.is_connected(remote) {
            worker.upkeep.watch(&ep);
            continue;
        }
        match worker.core().check_liveness(remote.address()) {
            Ok(check) => worker.upkeep.add_liveness_check(ep, check),
            Err(_) => on_demand::connect(worker, &ep),
        }
    }
}
