//! Closing a connection: because we chose to, or because the peer closed, died, fell silent or broke the protocol.

use std::time::Duration;

use super::{CloseStage, Peers};
use crate::cx::Cx;
use crate::error::{Error, ErrorKind};
use crate::events::{Event, Wakeup};
use crate::link::HangUp;
use crate::peer_id::{PeerId, PeerIndex};
use crate::requests::{Kind, Report, RequestKey};
use crate::sys::poll::is_readable;

/// A dying process closes its socket before the driver has stopped its kernels, so we wait for its exit, but no longer
/// than this. A process that called `exec` never exits, and from another host or PID namespace we see no exit.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// Beginning to close.
impl Peers {
    /// Closes a connection for the application. The request finishes when the peer can no longer touch our memory, and
    /// has unmapped our GPU memory.
    pub(crate) fn close(&mut self, id: PeerId, cx: &mut Cx) -> RequestKey {
        let request = cx.requests.insert(Kind::Other);
        let Some(peer) = cx.links.find(id) else {
            match self.freeing.get_mut(&id) {
                Some(closes) => closes.push(request),
                None => cx.requests.finish(request, Ok(Report::EMPTY)),
            }
            return request;
        };
        self.close_by_choice(peer, Error::new(ErrorKind::Closed, "the connection was closed"), cx);
        cx.requests.set_kind(request, Kind::Close(peer));
        if let Some(close) = self.closes.get_mut(peer) {
            close.requests.push(request);
        }
        request
    }

    /// Stops accepting callers, and closes every connection.
    pub(crate) fn shut_down(&mut self, reason: &Error, cx: &mut Cx) {
        self.acceptor.close();
        self.waiting_callers.drop_all();
        for peer in cx.links.indices() {
            self.close_by_choice(peer, reason.clone(), cx);
        }
    }

    /// Begins to close a connection, unless that has begun. `Event::Closing` follows.
    pub(crate) fn begin_close(&mut self, peer: PeerIndex, reason: Error, cx: &mut Cx) {
        if cx.links[peer].closing().is_some() {
            return;
        }
        // The peer may have its link already, and without a goodbye on it would take this close for a death.
        let _ = self.end_preparation(peer, cx);
        let link = &cx.links[peer];
        log!(DEBUG, "Endpoint({}) is closing: {reason}", link.id.serial());
        if let Some(worker) = link.worker.filter(|worker| self.by_worker.get(worker) == Some(&peer)) {
            self.by_worker.remove(&worker);
        }
        self.connectors.remove(&peer);
        self.lanes.remove_peer(peer);
        self.closes.begin(peer, link.has_link());
        self.holds.close_peer(peer, cx);
        cx.links.begin_closing(peer, reason, &mut cx.events);
        cx.events.push(Event::Closing(peer));
        cx.events.push(Event::CloseMayAdvance(peer));
    }

    /// Closes a connection whose link can no longer be trusted, or waited for.
    pub(crate) fn abort(&mut self, peer: PeerIndex, reason: Error, cx: &mut Cx) {
        warn_of_close(peer, &reason, cx);
        match cx.links[peer].tcp() {
            Some(link) => link.discard_input(reason.to_string()),
            None => cx.links.stop_reading(peer, &mut cx.events),
        }
        self.begin_close(peer, reason, cx);
        // Over a network, a peer that has mapped nothing can reach us only through the sockets.
        if cx.links[peer].placement.over_tcp && !cx.mappings.may_use_our_gpu(peer) {
            self.note_peer_detached(peer, cx);
        }
        self.end_input(peer, cx);
    }

    fn close_by_choice(&mut self, peer: PeerIndex, reason: Error, cx: &mut Cx) {
        self.begin_close(peer, reason, cx);
        if let Some(close) = self.closes.get_mut(peer).filter(|_| cx.links[peer].access().is_some()) {
            close.awaits_idle_peer = true;
            cx.events.request(Wakeup::Sweep);
        }
    }

    fn end_input(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.heartbeats.remove_peer(peer);
        cx.links.end_input(peer);
        cx.events.push(Event::InputEnded(peer));
    }
}

/// Learning that the peer has gone.
impl Peers {
    /// The service thread was woken by `Token::Peer`: by a handshake, a signal on the socket, or the process's exit.
    pub(crate) fn handle_wakeup(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if cx.links.get_mut(peer).is_none() {
            return;
        }
        cx.links.activate(peer, &mut cx.events);
        // If connecting fails, the endpoint's requests report that.
        let _ = self.advance_connector(peer, cx);
        self.lanes.advance(peer, &self.identity, cx);
        // The exit is looked at first, so that a goodbye sent just before it is not missed.
        let has_exited = self.has_exited(peer);
        if cx.mappings.read_socket(peer, &mut cx.links, &mut cx.events) || has_exited {
            self.handle_hang_up(peer, has_exited, cx);
        }
    }

    /// Acts on the end of a TCP link's stream, and returns whether that is new.
    pub(crate) fn check_tcp_hang_up(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        let Some(hang_up) = cx.links[peer].tcp().and_then(|link| link.hang_up()) else { return false };
        if self.closes.get(peer).is_some_and(|close| close.has_hung_up) {
            return false;
        }
        match hang_up {
            HangUp::Silence(cause) => {
                let message = format!("the network to the peer broke: {}", std::io::Error::from(cause));
                self.begin_close(peer, Error::new(ErrorKind::PeerLost, message), cx);
            }
            HangUp::CallAbandoned => {
                // If our application asked for this connection, it is told that connecting failed.
                let kind = if self.holds.is_held(peer) { ErrorKind::Unreachable } else { ErrorKind::Closed };
                let message = "the peer closed or exited while the connection was being made";
                self.begin_close(peer, Error::new(kind, message), cx);
                self.note_peer_detached(peer, cx);
            }
            HangUp::Goodbye | HangUp::Closed => {}
        }
        if matches!(hang_up, HangUp::Silence(_)) && cx.mappings.may_use_our_gpu(peer) {
            log!(
                WARN,
                "{} fell silent, and may still have our GPU memory mapped, so that memory stays held",
                cx.links.label(cx.links[peer].id),
            );
        } else {
            self.handle_hang_up(peer, false, cx);
        }
        if let Some(close) = self.closes.get_mut(peer) {
            close.has_hung_up = true;
        }
        self.end_input(peer, cx);
        true
    }

    pub(super) fn check_dying_peers(&mut self, cx: &mut Cx) {
        for peer in self.closes.peers_where(|close| close.dying_since.is_some() && !close.is_peer_detached) {
            self.handle_hang_up(peer, self.has_exited(peer), cx);
        }
    }

    /// The peer has not been heard for our `answer_timeout`.
    pub(super) fn handle_silence(&mut self, peer: PeerIndex, cx: &mut Cx) {
        let timeout = cx.settings.answer_timeout.unwrap_or_default();
        let message = format!(
            "the peer has not been heard for the answer_timeout of {timeout:?}: its process is stopped, or the \
             network to it broke"
        );
        let reason = Error::new(ErrorKind::PeerLost, message);
        if cx.links[peer].placement.over_tcp {
            return self.abort(peer, reason, cx);
        }
        // A peer that resumes counts what it puts in the ring as delivered, so the ring is still read.
        warn_of_close(peer, &reason, cx);
        self.begin_close(peer, reason, cx);
        self.end_input(peer, cx);
    }

    /// The peer's half of the socket has ended, or its process has.
    fn handle_hang_up(&mut self, peer: PeerIndex, has_exited: bool, cx: &mut Cx) {
        let said_goodbye = cx.links[peer].heard_goodbye();
        let death = "the peer's process exited without closing the connection";
        let reason = if said_goodbye {
            Error::new(ErrorKind::Closed, "the peer closed the connection")
        } else if cx.links[peer].placement.over_tcp {
            // A host that has stopped hearing us resets the connection too.
            Error::new(ErrorKind::PeerLost, format!("{death}, or the network to it broke"))
        } else {
            Error::new(ErrorKind::PeerLost, death)
        };
        self.begin_close(peer, reason, cx);
        let Some(close) = self.closes.get_mut(peer) else { return };
        let dying_for = cx.now() - *close.dying_since.get_or_insert(cx.now());
        if has_exited || said_goodbye || !cx.mappings.may_use_our_gpu(peer) || dying_for > EXIT_GRACE {
            self.note_peer_detached(peer, cx);
        } else {
            cx.events.request(Wakeup::Retry);
        }
    }

    fn has_exited(&self, peer: PeerIndex) -> bool {
        self.pidfds.get(&peer).is_some_and(|pidfd| is_readable(pidfd, Some(Duration::ZERO)))
    }
}

/// Taking a close through its stages. The engine drives this, since every module has a part in it.
impl Peers {
    /// Puts a connection among those that `take_due_closes` returns, if it is closing.
    pub(crate) fn mark_close_due(&mut self, peer: PeerIndex) {
        self.closes.mark_due(peer);
    }

    pub(crate) fn has_due_closes(&self) -> bool {
        self.closes.has_due()
    }

    pub(crate) fn take_due_closes(&mut self) -> Vec<PeerIndex> {
        self.closes.take_due()
    }

    /// `None` unless the connection is closing.
    pub(crate) fn close_stage(&self, peer: PeerIndex) -> Option<CloseStage> {
        self.closes.get(peer).map(|close| close.stage)
    }

    pub(crate) fn enter_close_stage(&mut self, peer: PeerIndex, stage: CloseStage, cx: &mut Cx) {
        if let Some(close) = self.closes.get_mut(peer) {
            close.stage = stage;
        }
        if let Some(link) = cx.links[peer].link().filter(|_| stage == CloseStage::SaidGoodbye) {
            link.say_goodbye();
        }
    }

    /// The peer can no longer touch our memory, and has no GPU memory of ours mapped. It may still map host memory,
    /// which is safe to free regardless.
    pub(crate) fn note_peer_detached(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if let Some(close) = self.closes.get_mut(peer) {
            close.is_peer_detached = true;
            cx.events.push(Event::CloseMayAdvance(peer));
        }
    }

    pub(crate) fn is_peer_detached(&self, peer: PeerIndex) -> bool {
        self.closes.get(peer).is_some_and(|close| close.is_peer_detached)
    }

    /// The connections that our application closed, and that still hold buffers for a peer on this host.
    pub(crate) fn closes_awaiting_idle_peers(&self) -> Vec<PeerIndex> {
        self.closes.peers_where(|close| close.awaits_idle_peer)
    }

    pub(crate) fn stop_awaiting_idle_peer(&mut self, peer: PeerIndex) {
        if let Some(close) = self.closes.get_mut(peer) {
            close.awaits_idle_peer = false;
        }
    }

    /// Whether we have said goodbye, the peer has detached, and nothing is left to send.
    pub(crate) fn is_close_over(&self, peer: PeerIndex, cx: &mut Cx) -> bool {
        // A peer that closed first still takes what we had sent.
        let has_backlog = cx.links[peer]
            .tcp()
            .is_some_and(|link| link.has_backlog() && link.hang_up() == Some(HangUp::Goodbye));
        self.close_stage(peer) == Some(CloseStage::SaidGoodbye) && self.is_peer_detached(peer) && !has_backlog
    }

    /// Forgets a connection that every other module has forgotten, and frees its index. `Event::LinkFreed` follows.
    pub(crate) fn remove(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.heartbeats.remove_peer(peer);
        self.socket_checks.remove_peer(peer);
        self.pidfds.remove(&peer);
        let closes = self.closes.remove(peer).map(|close| close.requests).unwrap_or_default();
        closes.iter().for_each(|&request| cx.requests.set_kind(request, Kind::Other));
        let link = &cx.links[peer];
        let (id, freeing_thread) = (link.id, link.freeing_thread());
        let reason = link.closing().filter(|_| link.has_link()).cloned();
        cx.links.remove(peer, &mut cx.events);
        // `Left` does not wait for the link to be freed: an application whose request has just failed looks for it at once.
        if reason.is_some() {
            self.report((id, reason), cx);
        }
        self.freeing.insert(id, closes);
        match freeing_thread {
            Some(thread) => cx.events.push_after_queued_calls(thread, Event::LinkFreed(id)),
            None => cx.events.push(Event::LinkFreed(id)),
        }
    }

    pub(crate) fn handle_link_freed(&mut self, id: PeerId, cx: &mut Cx) {
        for close in self.freeing.remove(&id).unwrap_or_default() {
            cx.requests.finish(close, Ok(Report::EMPTY));
        }
    }
}

fn warn_of_close(peer: PeerIndex, reason: &Error, cx: &Cx) {
    log!(WARN, "closing a connection: {}", cx.links.name_peer_in(reason.clone(), cx.links[peer].id));
}
