//! Ending connections.
//!
//! Each side stops its jobs, waits for its GPU, drops its mappings, and only then ends its half of the
//! socket. So the end of the stream, or the process's exit, proves that the peer touches nothing any more.
//! Only that finishes a request whose buffer the peer could reach: no timeout does.

use super::connection::{Connection, Ending};
use super::requests::Cancel;
use super::{Engine, MAX_HISTORY, Peer, PeerId, Report, RequestKey};
use crate::link::HangUp;
use crate::memory::{Local, imports};
use crate::{Error, ErrorKind};

pub(super) fn worker_dropped() -> Error {
    Error::new(ErrorKind::Closed, "the worker was dropped")
}

impl Engine {
    pub(crate) fn close(&mut self, endpoint: PeerId) -> RequestKey {
        let request = self.requests.insert(Cancel::Never);
        if let Ok(peer) = self.live(endpoint) {
            self.end(peer, Error::new(ErrorKind::Closed, "the connection was closed"));
        }
        if let Err(error) = self.live(endpoint) {
            self.discard_bytes(endpoint, error);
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
        self.rouse(peer);
        self.flush_outbox(peer);
        let connection = &mut self.connections[peer];
        log!(DEBUG, "Endpoint({}) is ending: {error}", connection.id.serial());
        self.ended.insert(connection.id, (error.clone(), Vec::new()));
        if self.ended.len() > MAX_HISTORY {
            self.ended.pop_first();
        }
        // Their sender may have counted on them as on any small send, and dropped the requests.
        let throttled = connection.offers.values().filter(|offer| offer.throttled).count();
        if throttled > 0 && error.kind() == ErrorKind::Closed {
            log!(
                WARN,
                "Endpoint({}) is closing with {throttled} small sends pending, which were past its receive_budget; \
                 wait for each send, since a flush does not wait for them to be received",
                connection.id.serial(),
            );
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

        self.close_rails(peer);
        self.discard_outbox(peer, &error);
        self.lose_offers_of(endpoint, &error);
        self.lose_writes_of(endpoint, &error);
        self.stop_transfers(peer, &error, |_| true);
        for job in self.jobs_of(peer) {
            self.stop_job(job, error.clone());
        }
        self.leave_pipe(peer);
        self.advance_order(peer);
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
        connection.grants.drain().for_each(|(_, mut grant)| grant.unpin());
        connection.leased.clear();
        connection.loans.drop_borrowed();
        if let Some(link) = &mut connection.link {
            imports::evict(connection.process.incarnation, |_| true);
            link.say_goodbye();
        }
        if let Some(ending) = &mut connection.ending {
            ending.we_let_go = true;
        }
        // Over TCP it reaches only what it may have mapped, so the rest need not wait for its word.
        if connection.placement.over_tcp {
            self.take_back(peer, |buffer| buffer.extents().next().is_none());
        }
    }

    /// Finishes what waits for the peer to leave these buffers alone.
    fn take_back(&mut self, peer: Peer, is_safe: fn(&Local) -> bool) {
        for job in self.jobs_of(peer) {
            if self.jobs.get(&job).is_some_and(|job| job.leg.pieces.iter().all(|piece| is_safe(&piece.near)))
            {
                self.on_peer_finished(job, Ok(()));
            }
        }
        self.release_regions(peer, is_safe);
        let Connection { offers, ending: Some(ending), .. } = &mut self.connections[peer] else { return };
        for (_, offer) in offers.extract_if(|_, offer| is_safe(&offer.local)) {
            self.requests.finish(offer.request, Err(ending.error.clone()));
        }
    }

    /// Nothing more will be read from the peer, so what waits for a word of its fails.
    pub(super) fn give_up_listening(&mut self, peer: Peer) {
        let connection = &mut self.connections[peer];
        let Some(error) = connection.ending.as_ref().map(|ending| ending.error.clone()) else { return };
        let endpoint = connection.id;
        connection.is_unheard = true;
        // A peer that closes answers no flush, but reads on until our goodbye.
        let flushed = if connection.said_goodbye { Ok(Report::EMPTY) } else { Err(error.clone()) };
        connection.flushes.drain(..).for_each(|request| self.requests.finish(request, flushed.clone()));
        self.forget_last_losses(endpoint);
        self.advance_bytes(endpoint);
        for posted in self.receives.remove_all(|pattern, _| pattern.sender == endpoint.0) {
            self.requests.finish(posted.request, Err(error.clone()));
        }
    }

    fn remove_connection(&mut self, peer: Peer) {
        // What had wholly arrived is still delivered.
        self.drain_link(peer);
        self.take_back(peer, |_| true);
        self.give_up_listening(peer);
        self.free_parcels_of(peer);
        self.stop_polling(peer);
        self.network.peers.retain(|&linked| linked != peer);
        let connection = self.connections.remove(peer);
        self.ended.entry(connection.id).and_modify(|(_, counters)| *counters = connection.ledger.counters());
        let Some(Ending { error, closes, .. }) = connection.ending else { return };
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
        for posted in self.receives.remove_all(|_, _| true) {
            self.requests.finish(posted.request, Err(worker_dropped()));
        }
        for peer in self.connections.iter().map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.end(peer, worker_dropped());
        }
        self.abandon_reads();
        self.call_service();
    }

    /// Endpoints and requests can keep the engine for long after its worker, but need none of this.
    pub(super) fn finish_shutdown(&mut self) {
        self.retain_arrivals(|_| false);
        self.notifications.clear();
        self.events.clear();
        self.gpu_queues.clear();
        self.cards = Default::default();
        self.parcels = Default::default();
    }
}
