//! Rounds of progress, and what the service thread does when it wakes.

use std::time::Instant;

use super::Engine;
use crate::error::Result;
use crate::events::{SWEEP_INTERVAL, Token, Wakeup};
use crate::link::Wake;
use crate::messaging::{RECORDS_PER_TURN, Read};
use crate::peer_id::PeerIndex;
use crate::protocol::budget::check_unread_answers;

/// `catch_up` stops after this many rounds, which empties any ring, even if peers keep sending.
const CATCH_UP_ROUNDS: usize = 4096;
/// More records than a ring holds.
const RECORDS_PER_DRAIN: usize = 1 << 16;

/// Whether a round serves the movers' sockets and queue pairs too, or leaves them for a later one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Everything,
    LinksOnly,
}

impl Engine {
    /// One bounded round of work by an application thread. It returns whether there was any.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        self.activity.polls += 1;
        self.progress()
    }

    /// Like `poll`, for the service thread.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        let busy = self.poll_links(Scope::Everything);
        if self.has_work_besides_links | !self.cx.events.is_empty() {
            self.advance_work() | busy
        } else {
            busy
        }
    }

    /// Takes in everything that peers had sent before the call.
    pub(crate) fn catch_up(&mut self) {
        self.cx.links.check_sockets_next_round();
        self.poll();
        for _ in 0..CATCH_UP_ROUNDS {
            if !self.poll_links(Scope::LinksOnly) {
                break;
            }
        }
    }

    /// Asks peers to ring their doorbells, and polls once more. Returns true if that found work. The caller must not
    /// sleep then, since more may have come before the doorbells were armed.
    pub(crate) fn arm(&mut self, level: Wake) -> bool {
        let mut place = 0;
        while let Some(peer) = self.cx.links.polled(place) {
            if self.cx.links[peer].placement.over_tcp {
                self.transfers.movers().iter_mut().for_each(|mover| mover.arm(peer));
            }
            place += 1;
        }
        self.cx.links.arm(level, &mut self.cx.events);
        self.progress()
    }

    /// Whether something would stall unless somebody keeps polling, or the service thread wakes.
    #[inline]
    pub(crate) fn has_own_work(&self) -> bool {
        self.has_background_work | self.cx.events.is_any_requested()
    }

    /// Whether there are copies, streams or deadlines on a GPU, which only polling sees finish.
    pub(crate) fn has_gpu_work(&self) -> bool {
        !self.cx.copy_queues.is_idle() || !self.cx.dependencies.is_empty() || self.transfers.has_deadlines()
    }

    /// Whether a GPU is at work for us, on this side or the peer's.
    pub(crate) fn waits_for_a_gpu(&self) -> bool {
        self.has_gpu_work() || self.transfers.awaits_peers_gpu()
    }

    #[inline(never)]
    fn advance_work(&mut self) -> bool {
        self.dispatch_events();
        let Self { cx, transfers, .. } = self;
        let mut busy = cx.events.has_blocking_calls() && cx.events.collect_blocking_calls();
        busy |= !cx.dependencies.is_empty() && cx.dependencies.poll(&mut cx.events);
        busy |= transfers.has_deadlines() && transfers.poll_deadlines(cx);
        if busy {
            // What these start on a GPU is launched by the poll that follows.
            self.dispatch_events();
        }
        while !self.cx.copy_queues.is_idle() && self.cx.copy_queues.poll(&mut self.cx.events) {
            self.dispatch_events();
            busy = true;
        }
        busy |= self.cx.copy_queues.has_batch_to_submit();
        if let Some((peer, request)) = self.transfers.claim_shared_copy(&mut self.cx) {
            self.serve_copy(peer, request)
                .unwrap_or_else(|violation| self.peers.abort(peer, violation, &mut self.cx));
            busy = true;
        }
        if !self.cx.copy_threads.is_idle() {
            // A task is over sooner than a sleeping thread would wake, so waiting for one counts as work.
            self.cx.copy_threads.poll(&mut self.cx.events);
            busy = true;
        }
        if self.transfers.movers().has_work() {
            self.transfers.movers().poll(&mut self.cx);
            busy = true;
        }
        self.dispatch_events();
        busy | (self.peers.has_due_closes() && self.advance_closes())
    }
}

/// Reading links.
impl Engine {
    #[inline]
    fn poll_links(&mut self, scope: Scope) -> bool {
        self.cx.links.begin_round(&mut self.cx.events);
        let (mut any_busy, mut place) = (false, 0);
        while let Some(peer) = self.cx.links.polled(place) {
            let mut busy = false;
            for _ in 0..RECORDS_PER_TURN {
                let read = self.read_link(peer);
                busy |= read != Read::Nothing;
                if matches!(read, Read::Nothing | Read::NoReceiveLeft) {
                    break;
                }
            }
            let link = &mut self.cx.links[peer];
            link.was_heard |= busy;
            if link.needs_full_turn() {
                busy = self.finish_turn(peer, busy, scope);
            }
            any_busy |= busy;
            place += 1;
        }
        if scope == Scope::Everything {
            self.cx.links.end_round();
        }
        any_busy
    }

    /// Does what a connection needs beyond having its records read.
    #[inline(never)]
    fn finish_turn(&mut self, peer: PeerIndex, was_read: bool, scope: Scope) -> bool {
        let mut busy = was_read;
        if self.cx.links[peer].placement.over_tcp {
            busy = self.serve_network(peer, was_read, scope);
        }
        if self.cx.links[peer].has_output() {
            busy |= self.messaging.send_queued(peer, &mut self.cx);
        }
        if busy {
            self.cx.links.activate(peer, &mut self.cx.events);
            self.dispatch_events();
        }
        busy
    }

    fn serve_network(&mut self, peer: PeerIndex, was_read: bool, scope: Scope) -> bool {
        let mut busy = was_read;
        if scope == Scope::Everything {
            busy |= self.transfers.movers().poll_peer(peer, &mut self.cx);
            // The frames that these events post must be in the link before it is pushed.
            if !self.cx.events.is_empty() {
                self.dispatch_events();
            }
        }
        busy |= self.peers.check_tcp_hang_up(peer, &mut self.cx);
        busy |= self.cx.links[peer].tcp().is_some_and(|link| link.push() || link.has_unread());
        if busy {
            // More input may follow what was just handled, and the edge-triggered poller will not report it again.
            self.cx.events.request(Wakeup::Poll);
            self.activity.urgent += 1;
        }
        // A close may be waiting for the link's last bytes to be taken.
        if self.peers.is_peer_detached(peer) {
            self.peers.mark_close_due(peer);
            self.has_work_besides_links = true;
        }
        busy
    }

    /// Reads all that is in a link.
    pub(super) fn drain_link(&mut self, peer: PeerIndex) {
        self.cx.links.activate(peer, &mut self.cx.events);
        for _ in 0..RECORDS_PER_DRAIN {
            if !self.cx.links[peer].is_read() || self.read_link(peer) == Read::Nothing {
                break;
            }
            self.cx.links[peer].was_heard = true;
        }
    }

    /// Like `drain_link`, without waiting to be told that the link's socket is ready.
    pub(super) fn read_link_now(&mut self, peer: PeerIndex) {
        if let Some(link) = self.cx.links[peer].tcp() {
            link.try_reading();
        }
        self.drain_link(peer);
        if self.cx.links[peer].tcp().is_some_and(|link| link.hang_up().is_some()) {
            self.cx.events.request(Wakeup::Poll);
        }
    }

    #[inline(always)]
    fn read_link(&mut self, peer: PeerIndex) -> Read {
        match self.messaging.read_matched_record(peer, &mut self.cx) {
            Ok(read @ (Read::Nothing | Read::Delivered | Read::NoReceiveLeft)) => read,
            other => self.read_link_slowly(peer, other),
        }
    }

    /// Deals with whatever else was found at the head of a link.
    #[inline(never)]
    fn read_link_slowly(&mut self, peer: PeerIndex, found: Result<Read>) -> Read {
        let read = found.and_then(|found| match found {
            Read::Frame => self.read_frame(peer).map(|()| Read::Frame),
            _ => self.messaging.read_unmatched_record(peer, &mut self.transfers, &mut self.cx),
        });
        let read = read.unwrap_or_else(|violation| {
            self.peers.abort(peer, violation, &mut self.cx);
            Read::Nothing
        });
        self.dispatch_events();
        read
    }

    fn read_frame(&mut self, peer: PeerIndex) -> Result<()> {
        let Some(link) = self.cx.links[peer].link() else { return Ok(()) };
        let Some(frame) = link.read_frame()? else { return Ok(()) };
        self.activity.urgent += u64::from(frame.is_urgent());
        check_unread_answers(self.cx.links[peer].unread_answer_bytes(), self.cx.settings.receive_budget)?;
        self.dispatch_frame(peer, frame)
    }
}

/// The service thread's part.
impl Engine {
    /// Deals with the descriptors that are ready, and with whatever is due.
    pub(crate) fn handle_wakeup(&mut self, tokens: Vec<u64>) {
        let must_retry = self.cx.events.take_request(Wakeup::Retry);
        for token in tokens {
            let cx = &mut self.cx;
            match token.into() {
                Token::Alarm => {
                    cx.alarm.clear();
                    cx.mappings.withdraw_freed_segments(&mut cx.links, &mut cx.events);
                    cx.events.collect_blocking_calls();
                }
                Token::Acceptor => self.peers.accept(cx),
                Token::Network => cx.links.handle_network_wakeup(),
                Token::Peer(peer) => self.peers.handle_wakeup(peer, cx),
            }
            self.dispatch_events();
        }
        if must_retry {
            self.cx.mappings.retry(&mut self.cx.links, &mut self.cx.events);
            self.call(|engine| engine.peers.retry(&mut engine.cx));
        }
        if self.next_sweep.take_if(|due| *due <= self.cx.now()).is_some() {
            self.sweep();
        }
        self.peers.check_sockets_if_due(&mut self.cx);
        self.cx.links.check_sockets_next_round();
    }

    /// When the service thread must wake by itself: for a sweep that some module has asked for, or to check on sockets.
    pub(crate) fn schedule_sweep(&mut self) -> Option<Instant> {
        if self.cx.events.take_request(Wakeup::Sweep) {
            self.next_sweep.get_or_insert(self.cx.now() + SWEEP_INTERVAL);
            self.cx.events.set_sweep_scheduled(true);
        }
        self.next_sweep.into_iter().chain(self.peers.next_socket_check()).min()
    }

    /// Has every module check its deadlines, and release the resources that are idle or that their owners have freed.
    fn sweep(&mut self) {
        let Self { cx, peers, messaging, rma, transfers, .. } = self;
        cx.events.set_sweep_scheduled(false);
        let now = cx.now();
        let mut needs_another =
            cx.mappings.sweep(now, &mut cx.links, &mut cx.events) | cx.copy_queues.sweep(now);
        needs_another |= transfers.sweep(cx) | rma.sweep(cx) | messaging.sweep(cx) | peers.sweep(cx);
        self.dispatch_events();
        for peer in self.peers.closes_awaiting_idle_peers() {
            needs_another |= !self.try_quiesce(peer);
        }
        if needs_another {
            self.cx.events.request(Wakeup::Sweep);
        }
    }
}
