//! Giving back connections that open endpoints are not using at the moment. Such an endpoint connects again on its next use.
//!
//! That lets a worker talk to more peers than it has file descriptors for, as long as it is not busy with all of them
//! at once.

use std::rc::Rc;

use memferry::Endpoint;
use rustc_hash::FxHashSet;

use super::control::{self, Control};
use crate::abi::Pointer;
use crate::state::ep::Ep;
use crate::state::worker::Worker;

/// Ends the use of its connection by an endpoint that has no operations.
pub(super) fn remove_user(worker: &Worker, ep: &Ep) {
    if let Some(connection) = ep.set_used_connection(None) {
        worker.remotes.remove_user(&connection);
    }
}

/// Whether an endpoint would lose nothing with its connection. `busy` has the endpoints with operations.
fn is_idle(ep: &Ep, busy: &FxHashSet<Pointer>) -> bool {
    let has_unread_bytes = ep.link.connection().is_some_and(|connection| ep.readable_on(&connection) > 0);
    ep.remote().is_some()
        && ep.link.is_up()
        && ep.is_idle()
        && !busy.contains(&ep.handle())
        && !has_unread_bytes
}

fn disconnect(worker: &Worker, ep: &Ep) {
    worker.eps.detach(ep);
    ep.link.reset();
    // The endpoint needs no flush: its sends are all in the core's link, which the peer reads to the end.
    ep.outstanding.take_unflushed();
    remove_user(worker, ep);
    if ep.handles_errors() {
        worker.upkeep.watch(ep);
    }
}

/// The endpoints on a connection, if all of them are idle and have no keys to memory that they could map.
fn idle_eps_on(worker: &Worker, connection: &Endpoint, busy: &FxHashSet<Pointer>) -> Option<Vec<Rc<Ep>>> {
    let eps = worker.eps.all_on(connection);
    eps.iter().all(|ep| is_idle(ep, busy) && !ep.has_mappable_keys()).then_some(eps)
}

/// Lets go of idle connections if need be, and says whether another connection may be made now.
pub(super) fn make_room(worker: &Worker) -> bool {
    evict_if_crowded(worker);
    worker.descriptor_budget.admit(worker.remotes.connection_count())
}

/// If file descriptors are running short, lets go of every idle connection and asks its peer to do the same.
pub(super) fn evict_if_crowded(worker: &Worker) {
    if !worker.descriptor_budget.is_crowded(worker.remotes.connection_count()) {
        return;
    }
    worker.upkeep.schedule_round();
    if !worker.descriptor_budget.begin_eviction() {
        return;
    }
    let busy = worker.operations.busy_eps();
    for connection in worker.remotes.connections() {
        let Some(eps) = idle_eps_on(worker, &connection, &busy) else { continue };
        if worker.remotes.mark_crowded(&connection) {
            control::send(&connection, &Control::Crowded);
        }
        eps.iter().for_each(|ep| disconnect(worker, ep));
    }
}

/// Lets go of a connection for a peer that is short of file descriptors, as soon as it is idle.
pub(super) fn handle_crowded(worker: &Worker, connection: &Endpoint) {
    let eps = worker.eps.all_on(connection);
    if eps.iter().all(|ep| !ep.has_mappable_keys()) {
        retire(worker, eps);
    }
}

/// Disconnects the endpoints that are idle, and leaves the others for the next round of upkeep.
pub(super) fn retire(worker: &Worker, mut eps: Vec<Rc<Ep>>) {
    eps.retain(|ep| {
        !ep.is_closed() && ep.failure().is_none() && !ep.link.is_unused() && !ep.has_mappable_keys()
    });
    if eps.is_empty() {
        return;
    }
    let busy = worker.operations.busy_eps();
    for ep in eps {
        if is_idle(&ep, &busy) {
            disconnect(worker, &ep);
        } else if !ep.link.is_unused() {
            worker.upkeep.add_retiring(ep);
        }
    }
}

/// Closes the shared connection to a peer that does not answer, unless an endpoint has work on it. Says whether it did.
///
/// That finishes every operation, unless the peer is on this host and was stopped in the middle of a copy.
pub(super) fn close_unless_busy(worker: &Worker, connection: &Endpoint) -> bool {
    let (eps, busy) = (worker.eps.all_on(connection), worker.operations.busy_eps());
    if !eps.iter().all(|ep| is_idle(ep, &busy)) {
        return false;
    }
    drop(connection.close());
    eps.iter().for_each(|ep| disconnect(worker, ep));
    true
}
