//! The life of an endpoint's connection: releasing held operations, and failing.

use memferry::{Counters, Endpoint};

use super::submit;
use crate::ffi::log::log;
use crate::ffi::status::{Result, Status};
use crate::state::ep::Ep;
use crate::state::operations::OnFinish;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// Tracks the first work on a new connection, and fails the connection if that work fails.
///
/// The core raises no event for a connection that was never made, so this is the only way to notice.
pub(super) fn check_connected(worker: &Worker, connection: &Endpoint, first: Work) {
    submit::track(worker, first, OnFinish::CheckConnected(connection.clone()), None);
}

/// Starts the operations that an endpoint holds on a connection, or fails them. Does nothing unless it is holding.
pub(super) fn release_held(worker: &Worker, ep: &Ep, outcome: Result<Endpoint>) {
    if !ep.link.is_holding() {
        return;
    }
    // A redirected client comes up on another connection than it waited on.
    worker.eps.detach(ep);
    let mut held = ep.link.resolve(outcome.clone()).into_iter();
    worker.eps.attach(ep);

    while let Some(token) = held.next() {
        submit::resume(worker, token, outcome.as_ref().map_err(|status| *status));
        if ep.link.take_held_fence(token) && outcome.is_ok() {
            return ep.link.hold_at_fence(token, held.collect());
        }
    }
}

/// Cancels the operations that an endpoint holds. An accepted endpoint keeps its connection, so that it can be closed.
pub(super) fn cancel_held(worker: &Worker, ep: &Ep) {
    let accepted = ep.link.accepted();
    release_held(worker, ep, Err(Status::CANCELLED));
    if let Some(connection) = accepted {
        ep.link.resolve(Ok(connection));
    }
}

/// Fails an endpoint's held operations, and calls its error handler.
pub(super) fn fail_ep(worker: &Worker, ep: &Ep, status: Status) {
    let status = ep.translate(status);
    release_held(worker, ep, Err(status));
    ep.report_failure(status);
}

/// Fails every endpoint on a connection that has ended.
pub(super) fn fail_connection(worker: &Worker, connection: &Endpoint, status: Status) {
    worker.remotes.remove_connection(connection);
    let Some(eps) = worker.eps.remove_connection(connection) else { return };
    log_traffic(connection);
    for ep in eps {
        fail_ep(worker, &ep, status);
    }
}

/// Describes what a connection has moved, in one line for each path.
pub(crate) fn describe_traffic(connection: &Endpoint) -> Vec<String> {
    let describe = |Counters { path, sent, received, .. }: &Counters| {
        format!(
            "by {path}, {} bytes sent in {} transfers and {} bytes received in {}",
            sent.bytes, sent.transfers, received.bytes, received.transfers
        )
    };
    connection.counters().iter().map(describe).collect()
}

pub(super) fn log_traffic(connection: &Endpoint) {
    for line in describe_traffic(connection) {
        log!(Info, "{connection:?} moved, {line}");
    }
}
