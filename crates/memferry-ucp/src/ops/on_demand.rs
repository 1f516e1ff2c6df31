//! Endpoints that are made from a worker's address.
//!
//! An MPI job makes one for every rank and uses few, so such an endpoint connects only when it is first used. All of them
//! to one worker share a connection, which closes once neither side uses it. A side that begins to use it introduces
//! itself, because the other may have endpoints to that address which have not connected.

use std::ffi::c_uint;
use std::rc::Rc;

use memferry::Endpoint;

use super::control::{self, Control};
use super::{connection, idle, submit};
use crate::abi::*;
use crate::ffi::status::{Result, Status};
use crate::state::ep::{Ep, Origin};
use crate::state::link::Link;
use crate::state::remotes::Remote;
use crate::state::tasks::Task;
use crate::state::worker::Worker;

/// Makes an endpoint to the core worker with this address. `flags` are the `UCP_EP_PARAMS_FLAGS_*`.
pub(crate) fn create(worker: &Worker, address: &[u8], flags: c_uint, handles_errors: bool) -> Result<Rc<Ep>> {
    let is_near = worker.core().check_address(address)?;
    let remote = worker.remotes.at(address);
    remote.set_near(is_near);
    // On one host it is known at once whether the worker has gone, and UCX says so here.
    if is_near && !worker.remotes.is_connected(&remote) && !remote.has_program_eps() {
        worker.core().check_liveness(address)?;
    }
    let number = remote.add_program_ep();
    // A handler may already have been given this endpoint to reply on.
    let adopted = worker.eps.numbered(&remote, number).filter(|ep| ep.failure().is_none());
    let ep = adopted.unwrap_or_else(|| add_ep(worker, remote, number, flags));
    ep.set_reply(false);
    if handles_errors && !ep.is_loopback() {
        worker.upkeep.watch(&ep);
        // A thread that is asleep has to arm the worker again, which sets the timer for the check.
        worker.wakeup.wake();
    }
    Ok(ep)
}

fn add_ep(worker: &Worker, remote: Rc<Remote>, number: u32, flags: c_uint) -> Rc<Ep> {
    let is_loopback = remote.address() == worker.core().address();
    // An endpoint to its own worker is paired with itself. With `NO_LOOPBACK`, 0 pairs with 1, 2 with 3, and so on.
    let peer_number = number ^ u32::from(is_loopback && flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0);
    worker.add_ep(Link::unused(), Origin::Address { remote, number, peer_number, is_loopback })
}

/// The endpoint with this number, on which an active-message handler can answer the sender. It is created if need be.
pub(super) fn reply_ep(worker: &Worker, sender: &Endpoint, number: u32) -> Rc<Ep> {
    let remote = worker.remotes.on(sender);
    let existing = match &remote {
        Some(remote) => worker.eps.numbered(remote, number),
        None => worker.eps.first_on(sender),
    };
    existing.unwrap_or_else(|| {
        let ep = match remote {
            Some(remote) => add_ep(worker, remote, number, 0),
            None => worker.add_ep(Link::up(sender.clone()), Origin::Sender),
        };
        ep.set_reply(true);
        ep
    })
}

/// Gives an unused endpoint its connection, or makes it hold operations until it may have one.
#[cold]
pub(crate) fn connect(worker: &Worker, ep: &Ep) {
    ep.link.begin_waiting();
    if !try_connect(worker, ep) {
        worker.upkeep.add_waiting(ep);
    }
}

/// Like [`connect`], for a stream receive. If the peer has not introduced itself, connecting is left to a progress
/// call.
///
/// The peer may have written and exited since the last progress call, and then only its introduction leads to the
/// bytes.
#[cold]
pub(super) fn connect_to_read(worker: &Worker, ep: &Ep) {
    if ep.remote().is_some_and(|(remote, _)| remote.connection().is_some()) {
        return connect(worker, ep);
    }
    ep.link.begin_waiting();
    worker.upkeep.add_waiting(ep);
    worker.wakeup.wake();
}

/// Connects a waiting endpoint and starts what it holds. Returns false if it has to go on waiting.
pub(super) fn try_connect(worker: &Worker, ep: &Ep) -> bool {
    let Some((remote, _)) = ep.remote().filter(|_| ep.link.is_holding()) else { return true };
    if !remote.may_connect() || !(worker.remotes.is_connected(remote) || idle::make_room(worker)) {
        return false;
    }
    let connected = worker.core().connect(remote.address());
    // Unread stream bytes keep a connection open. So if the core did not return the connection that has them, the peer
    // has gone.
    let unread = remote.connection().filter(|earlier| ep.readable_on(earlier) > 0);
    let outcome = match (connected, unread) {
        (connected, Some(earlier)) if connected.as_ref().ok() != Some(&earlier) => {
            submit::queue(worker, Task::FailEp(ep.to_rc(), Status(UCS_ERR_CONNECTION_RESET)));
            Ok(earlier)
        }
        (Ok(connection), _) => {
            add_user(worker, ep, remote, &connection);
            Ok(connection)
        }
        (Err(error), _) => {
            let status = ep.translate(error.into());
            submit::queue(worker, Task::FailEp(ep.to_rc(), status));
            Err(status)
        }
    };
    connection::release_held(worker, ep, outcome);
    true
}

fn add_user(worker: &Worker, ep: &Ep, remote: &Rc<Remote>, connection: &Endpoint) {
    worker.remotes.add_connection(remote, connection);
    ep.set_used_connection(Some(connection.clone()));
    if worker.remotes.add_user(connection) {
        let introduction = Control::Introduction { address: worker.core().address().to_vec() };
        connection::check_connected(worker, connection, control::send(connection, &introduction));
    }
    if ep.is_reply() && remote.has_closed_all() {
        worker.upkeep.add_retiring(ep.to_rc());
    }
}

/// Prepares for a remote key. The memory behind it is mapped only through the connection that it is first used on.
///
/// MPI unpacks a key for every rank too. So the endpoint connects now only if the program could ask for a pointer next.
pub(crate) fn prepare_for_key(worker: &Worker, ep: &Ep, is_shareable: bool) {
    let Some((remote, _)) = ep.remote() else { return };
    let is_mappable = is_shareable && remote.is_near();
    if is_mappable {
        ep.note_mappable_key();
    }
    if ep.link.is_unused() && (is_mappable || worker.remotes.is_connected(remote)) {
        connect(worker, ep);
    }
}

/// Counts a close, and tells the peer if that was the program's last endpoint to it and there is a connection.
pub(super) fn announce_close(ep: &Ep) {
    let Some((remote, _)) = ep.remote().filter(|_| !ep.is_reply()) else { return };
    remote.remove_program_ep();
    if let Some(connection) = remote.connection().filter(|_| remote.is_finished_with()) {
        control::send(&connection, &Control::ClosedAll);
    }
}

pub(super) fn handle_introduction(worker: &Worker, sender: &Endpoint, address: &[u8]) {
    let remote = worker.remotes.at(address);
    remote.set_near(worker.core().check_address(address).unwrap_or(false));
    worker.remotes.add_connection(&remote, sender);
    remote.set_closed_all(false);
    idle::evict_if_crowded(worker);
    // Our closes could not be announced while there was no connection.
    if remote.is_finished_with() {
        control::send(sender, &Control::ClosedAll);
    }
}

/// No program closes a reply endpoint, so one gives the connection back when its peer is done.
pub(super) fn handle_closed_all(worker: &Worker, sender: &Endpoint) {
    if let Some(remote) = worker.remotes.on(sender) {
        remote.set_closed_all(true);
        for ep in worker.eps.all_on(sender).into_iter().filter(|ep| ep.is_reply()) {
            worker.upkeep.add_retiring(ep);
        }
    }
}
