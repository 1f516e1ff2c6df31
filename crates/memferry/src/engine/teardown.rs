//! Ending connections.
//!
//! Each side stops its jobs, waits for its GPU, drops its mappings, and only then ends its half of the
//! socket. So the end of the stream, or the process's exit, proves that the peer touches nothing any more.
//! Only that finishes a request whose buffer the peer could reach: no timeout does.

use std::time::{Duration, Instant};

use super::connection::Ending;
use super::requests::Cancel;
use super::{Engine, MAX_HISTORY, Peer, PeerId, Report, RequestKey};
use crate::link::HangUp;
use crate::memory::imports;
use crate::sys::poll::is_readable;
use crate::{Error, ErrorKind};

/// A dying process closes its socket before the driver has stopped its kernels, so we wait for the exit.
/// One that called `exec` has lost both, but never exits, and from another host or PID namespace we see no exit.
const EXEC_GRACE: Duration = Duration::from_secs(2);

pub(super) fn worker_dropped() -> Error {
    Error::new(ErrorKind::Closed, "the worker was dropped")
}

impl Engine {
    pub(crate) fn close(&mut self, endpoint: PeerId) -> RequestKey {
        let request = self.requests.insert(Cancel::Never);
        if let Ok(peer) = self.live(endpoint) {
            self.end(peer, Error::new(ErrorKind::Closed, "the connection was closed"));
        }
        let connection =
            self.connections.get_mut(endpoint.index()).filter(|connection| connection.id == endpoint);
        match connection.and_then(|connection| connection.ending.as_mut()) {
            Some(ending) => ending.closes.push(request),
            None => self.requests.finish(request, Ok(Report::EMPTY)),
        }
        request
    }

    /// Begins to end a connection, unless that has begun. The connection stays until `advance_endings`.
    pub(super) fn end(&mut self, peer: Peer, error: Error) {
        if self.connections[peer].ending.is_some() {
            return;
        }
        self.flush_outbox(peer);
        let connection = &mut self.connections[peer];
        log!(DEBUG, "Endpoint({}) is ending: {error}", connection.id.serial());
        self.ended.insert(connection.id, (error.clone(), Vec::new()));
        if self.ended.len() > MAX_HISTORY {
            self.ended.pop_first();
        }
        connection.dial = None;
        connection.ending = Some(Ending {
            error: error.clone(),
            we_let_go: false,
            peer_let_go: connection.link.is_none(),
            dying_since: None,
            closes: Vec::new(),
        });
        let endpoint = connection.id;
        if let Some(worker) = connection.worker.filter(|worker| self.by_worker.get(worker) == Some(&peer)) {
            self.by_worker.remove(&worker);
        }
        self.ending.push(peer);
        self.attention.left_over = true;

        self.discard_outbox(peer, &error);
        self.lose_offers_of(endpoint, &error);
        self.stop_transfers(peer, &error, |_| true);
        for job in self.jobs_of(peer) {
            self.stop_job(job, error.clone());
        }
        self.leave_pipe(peer);
        self.advance_order(peer);
    }

    /// Ends a connection whose link can no longer be trusted.
    pub(super) fn break_off(&mut self, peer: Peer, violation: Error) {
        log!(WARN, "closing a connection: {violation}");
        match self.connections[peer].tcp() {
            Some(link) => link.distrust(),
            None => self.linked.retain(|&linked| linked != peer),
        }
        self.end(peer, violation);
    }

    /// Acts on the end of a TCP link's stream, and says whether that is news.
    pub(super) fn notice_hang_up(&mut self, peer: Peer) -> bool {
        let connection = &mut self.connections[peer];
        let Some(hang_up) = connection.tcp().and_then(|link| link.hang_up()) else { return false };
        if std::mem::replace(&mut connection.has_hung_up, true) {
            return false;
        }
        connection.said_goodbye = hang_up == HangUp::Goodbye;
        if let HangUp::Silence(cause) = hang_up {
            let (endpoint, may_use_our_gpu) = (connection.id.serial(), connection.may_use_our_gpu);
            let cause = std::io::Error::from(cause);
            self.end(
                peer,
                Error::new(ErrorKind::PeerLost, format!("the network to the peer broke: {cause}")),
            );
            if may_use_our_gpu {
                log!(
                    WARN,
                    "Endpoint({endpoint}) fell silent, and may still have our GPU memory mapped, so what it could reach stays held"
                );
                return true;
            }
        }
        self.on_hang_up(peer, false);
        true
    }

    /// The peer's half of the socket has ended, or its process has.
    pub(super) fn on_hang_up(&mut self, peer: Peer, exited: bool) {
        let connection = &self.connections[peer];
        let (said_goodbye, could_run_kernels) = (connection.said_goodbye, connection.may_use_our_gpu);
        let error = match said_goodbye {
            true => Error::new(ErrorKind::Closed, "the peer closed the connection"),
            false => {
                Error::new(ErrorKind::PeerLost, "the peer's process exited without closing the connection")
            }
        };
        // First, so that nothing is started on the word of a peer that has already let its buffers go.
        self.end(peer, error);
        let Some(ending) = &mut self.connections[peer].ending else { return };
        let dying_for = ending.dying_since.get_or_insert_with(Instant::now).elapsed();
        if exited || said_goodbye || !could_run_kernels || dying_for > EXEC_GRACE {
            ending.peer_let_go = true;
            self.attention.left_over = true;
        } else {
            self.has_timers = true;
        }
    }

    pub(super) fn check_deaths(&mut self) {
        for peer in self.ending.clone() {
            if self.connections[peer].ending.as_ref().is_some_and(|ending| ending.dying_since.is_some()) {
                self.on_hang_up(peer, self.has_exited(peer));
            }
        }
    }

    pub(super) fn has_exited(&self, peer: Peer) -> bool {
        self.connections[peer]
            .process
            .pidfd
            .as_ref()
            .is_some_and(|pidfd| is_readable(pidfd, Some(Duration::ZERO)))
    }

    pub(super) fn advance_endings(&mut self) -> bool {
        let mut advanced = false;
        for peer in std::mem::take(&mut self.ending) {
            let Some(&Ending { mut we_let_go, peer_let_go, .. }) = self.connections[peer].ending.as_ref()
            else {
                continue;
            };
            if !we_let_go && !self.has_gpu_work_for(peer) {
                self.let_go(peer);
                (we_let_go, advanced) = (true, true);
            }
            // A peer that closed first still takes what we had sent.
            let has_backlog = self.connections[peer]
                .tcp()
                .is_some_and(|link| link.has_backlog() && link.hang_up() == Some(HangUp::Goodbye));
            if we_let_go && peer_let_go && !has_backlog {
                self.remove_connection(peer);
                advanced = true;
            } else {
                self.ending.push(peer);
            }
        }
        advanced
    }

    fn let_go(&mut self, peer: Peer) {
        let connection = &mut self.connections[peer];
        connection.grants.drain().for_each(|(_, grant)| grant.unpin());
        connection.leased.clear();
        connection.loans.drop_borrowed();
        if let Some(link) = &mut connection.link {
            imports::evict(connection.process.incarnation, |_| true);
            link.say_goodbye();
        }
        if let Some(ending) = &mut connection.ending {
            ending.we_let_go = true;
        }
    }

    fn remove_connection(&mut self, peer: Peer) {
        // What had wholly arrived is still delivered.
        self.drain_link(peer);
        self.forget_last_losses(self.connections[peer].id);
        for job in self.jobs_of(peer) {
            self.on_peer_finished(job, Ok(()));
        }
        self.release_regions(peer);
        self.free_parcels_of(peer);
        self.linked.retain(|&linked| linked != peer);
        self.network.peers.retain(|&linked| linked != peer);
        let connection = self.connections.remove(peer);
        self.ended.entry(connection.id).and_modify(|(_, counters)| *counters = connection.ledger.counters());
        let Some(Ending { error, closes, .. }) = connection.ending else { return };

        let sender = connection.id.0;
        let receives = self
            .matcher
            .remove_receives(|pattern| pattern.sender == sender)
            .into_iter()
            .map(|posted| posted.request);
        let sends = connection.offers.into_values().map(|offer| offer.request);
        for request in receives.chain(sends).chain(connection.flushes) {
            self.requests.finish(request, Err(error.clone()));
        }
        for request in closes {
            self.requests.finish(request, Ok(Report::EMPTY));
        }
        if connection.link.is_some() {
            self.report(connection.id, Some(error));
        }
        if self.shut_down {
            self.call_service();
        }
    }

    pub(super) fn begin_shutdown(&mut self) {
        self.shut_down = true;
        self.door.close();
        self.abandon_gates(&worker_dropped());
        for posted in self.matcher.remove_receives(|_| true) {
            self.requests.finish(posted.request, Err(worker_dropped()));
        }
        for peer in self.connections.iter().map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.end(peer, worker_dropped());
        }
        self.call_service();
    }

    /// Endpoints and requests can keep the engine for long after its worker, but need none of this.
    pub(super) fn finish_shutdown(&mut self) {
        self.retain_arrivals(|_| false);
        self.notifications.clear();
        self.events.clear();
        self.gpu_queues.clear();
        self.parcels = Default::default();
    }
}
