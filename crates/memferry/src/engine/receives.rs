//! Receiving tagged and active messages: matching them, keeping those that came early, and delivering them.

use std::collections::VecDeque;
use std::sync::Arc;

use memferry_cuda::Mark;
use rustc_hash::FxHashSet;
use serde_bytes::ByteBuf;

use super::gpu::Uploaded;
use super::requests::Cancel;
use super::resting::Polling;
use super::teardown::worker_dropped;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::error::Result;
use crate::link::{Link, Medium};
use crate::memory::{Local, Remote};
use crate::protocol::budget::Account;
use crate::protocol::frame::{Body, Frame};
use crate::protocol::matching::{Label, Named, Pattern};
use crate::{Error, Path};

pub(super) struct Posted {
    pub(super) request: RequestKey,
    pub(super) local: Local,
    /// 0, unless it was posted after a stream.
    pub(super) gate: u64,
}

pub(crate) enum Payload {
    Inline(Vec<u8>, Path),
    Offered {
        offer: u64,
        memory: Arc<Remote>,
    },
    /// An offer whose sender has left. It keeps its place, or a later message would be taken for it.
    Lost {
        length: u64,
        error: Error,
    },
}

/// A message that has not been received.
pub(crate) struct Arrival {
    pub(crate) peer: PeerId,
    pub(crate) tag: u64,
    pub(crate) header: Vec<u8>,
    pub(crate) payload: Payload,
}

impl Payload {
    pub(super) fn length(&self) -> u64 {
        match self {
            Self::Inline(bytes, _) => bytes.len() as u64,
            Self::Offered { memory, .. } => memory.length,
            Self::Lost { length, .. } => *length,
        }
    }

    /// The bytes that are here, if it came with any.
    pub(super) fn inline_length(&self) -> Option<u64> {
        if let Self::Inline(bytes, _) = self { Some(bytes.len() as u64) } else { None }
    }

    pub(super) fn offer(&self) -> Option<u64> {
        if let Self::Offered { offer, .. } = self { Some(*offer) } else { None }
    }
}

impl Arrival {
    pub(crate) fn length(&self) -> u64 {
        self.payload.length()
    }

    pub(super) fn offer(&self) -> Option<u64> {
        self.payload.offer()
    }

    /// What an active message takes of the budget.
    fn active_size(&self) -> u64 {
        self.header.len() as u64 + self.payload.inline_length().unwrap_or(0)
    }
}

impl Named for Posted {
    fn name(&self) -> Option<(u64, u64)> {
        Some((0, self.request as u64))
    }
}

impl Named for Arrival {
    fn name(&self) -> Option<(u64, u64)> {
        Some((self.peer.0, self.offer()?))
    }
}

#[derive(Default)]
pub(super) struct ActiveQueues {
    with_handler: FxHashSet<u64>,
    ready: VecDeque<Arrival>,
    unhandled: VecDeque<Arrival>,
}

/// Whose ring a receive from any peer looks into first, and for how many more messages if there are other peers.
#[derive(Default)]
pub(super) struct Streak {
    pub(super) peer: Peer,
    pub(super) left: usize,
}

impl Engine {
    /// Takes a small message straight from the head of its ring, if nothing older waits on either side.
    ///
    /// # Safety
    ///
    /// `room` bytes at `address` must be writable by the processor.
    #[inline(always)]
    pub(crate) unsafe fn try_receive(
        &mut self,
        pattern: &Pattern,
        address: u64,
        room: u64,
    ) -> Option<Report> {
        if !self.receives.is_empty() || !self.messages.is_empty() {
            return None;
        }
        let peer = match PeerId(pattern.sender) {
            PeerId::NOBODY => {
                self.streak.left = self.streak.left.checked_sub(usize::from(self.connections.len() > 1))?;
                self.streak.peer
            }
            sender => sender.index(),
        };
        let connection = self.connections.get_mut(peer).filter(|it| it.polling == Polling::Active)?;
        let (sender, Some(Link { medium: Medium::Shm(link), .. })) = (connection.id, &mut connection.link)
        else {
            return None;
        };
        // A violation is found again when the link is next read.
        let record = link.peek().ok()??;
        let (tag, length) = (record.tag, record.length as u64);
        if !record.is_tagged() || length > room || !pattern.accepts(Label { tag, sender: sender.0 }) {
            return None;
        }
        connection.holdings.admit(Account::Tagged, length).ok()?;
        // SAFETY: it fits the room that the caller vouches for.
        unsafe { record.copy_to(address as *mut u8) };
        link.advance(length as usize);
        connection.ledger.count(Path::Inline, false, length);
        connection.pulse.was_heard = true;
        // The application is keeping up, so the service thread must not set more of the ring aside.
        self.attention.polls += 1;
        if let Some(amount) = connection.holdings.release(Account::Tagged, length) {
            self.post_credit(peer, Account::Tagged, amount);
        }
        Some(Report { length, path: Path::Inline, sender, tag })
    }

    /// Lets the sender of an offer go, with nothing read. An inline send would have succeeded too.
    pub(crate) fn decline(&mut self, sender: PeerId, offer: u64) {
        if let Ok(peer) = self.live(sender) {
            self.post(peer, &Frame::Settle { offer, outcome: Ok(None) });
        }
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        local: Local,
        pattern: Pattern,
        mark: Option<Mark>,
    ) -> Result<RequestKey> {
        if !self.messages.is_empty()
            && let Some(arrival) = self.claim(pattern)
        {
            // The application is keeping up, so the service thread must not set more of the ring aside.
            self.attention.polls += 1;
            return self.receive_claimed(arrival, local, mark);
        }
        if PeerId(pattern.sender) != PeerId::NOBODY {
            self.expect_more_from(PeerId(pattern.sender))?;
        }
        let (request, gate) = (self.requests.insert(Cancel::Receive), self.gate_receive(mark));
        self.receives.push(pattern, Posted { request, local, gate });
        Ok(request)
    }

    #[inline(never)]
    pub(crate) fn receive_claimed(
        &mut self,
        arrival: Arrival,
        local: Local,
        mark: Option<Mark>,
    ) -> Result<RequestKey> {
        if self.shut_down {
            return Err(worker_dropped());
        }
        let (request, gate) = (self.requests.insert(Cancel::Never), self.gate_receive(mark));
        self.deliver(arrival, Posted { request, local, gate });
        self.start_held_copies();
        Ok(request)
    }

    pub(super) fn cancel_receive(&mut self, request: RequestKey) {
        if self.receives.remove((0, request as u64)).is_some() {
            self.requests.finish(request, Err(Error::cancelled()));
        }
    }

    pub(crate) fn probe(&mut self, pattern: Pattern) -> Option<&Arrival> {
        self.messages.peek(pattern)
    }

    pub(crate) fn claim(&mut self, pattern: Pattern) -> Option<Arrival> {
        self.messages.take(pattern).inspect(|arrival| self.release_tagged(arrival))
    }

    fn release_tagged(&mut self, arrival: &Arrival) {
        if let Some(length) = arrival.payload.inline_length() {
            self.release_budget(arrival.peer, Account::Tagged, length);
        }
    }

    fn release_active(&mut self, arrival: &Arrival) {
        self.release_budget(arrival.peer, Account::Active, arrival.active_size());
    }

    pub(super) fn payload_of(&mut self, peer: Peer, body: Body) -> Result<Payload> {
        let connection = &mut self.connections[peer];
        Ok(match (body, &connection.ending) {
            (Body::Inline(bytes), _) => {
                let path = connection.link.as_ref().map_or(Path::Inline, Link::inline_path);
                connection.ledger.count(path, false, bytes.len() as u64);
                Payload::Inline(bytes.into_vec(), path)
            }
            (Body::Offer { memory, .. }, Some(ending)) => {
                Payload::Lost { length: memory.length, error: ending.error.clone() }
            }
            (Body::Offer { offer, mut memory, throttled, .. }, None) => {
                connection.loans.heard.note(&mut memory.reach);
                let mut memory = self.resolve(peer, memory)?;
                memory.is_throttled = throttled;
                Payload::Offered { offer, memory: Arc::new(memory) }
            }
        })
    }

    pub(super) fn on_message(
        &mut self,
        peer: Peer,
        tag: u64,
        header: Option<ByteBuf>,
        body: Body,
    ) -> Result<()> {
        let (is_late, payload) = (body.is_late(), self.payload_of(peer, body)?);
        if let Some(offer) = payload.offer().filter(|_| is_late) {
            self.expect_ready(peer, offer);
        }
        let mut arrival = Arrival { peer: self.connections[peer].id, tag, header: Vec::new(), payload };
        if let Some(header) = header {
            arrival.header = header.into_vec();
            self.connections[peer].holdings.admit(Account::Active, arrival.active_size())?;
            let ActiveQueues { with_handler, ready, unhandled } = &mut self.active;
            if with_handler.contains(&tag) { ready } else { unhandled }.push_back(arrival);
            self.requests.news += 1;
        } else {
            if let Some(length) = arrival.payload.inline_length() {
                self.connections[peer].holdings.admit(Account::Tagged, length)?;
            }
            let label = Label { tag, sender: arrival.peer.0 };
            match self.receives.take(label) {
                Some(posted) => {
                    self.release_tagged(&arrival);
                    self.deliver(arrival, posted)
                }
                None => {
                    self.messages.push(label, arrival);
                    self.requests.news += 1;
                }
            }
        }
        Ok(())
    }

    pub(super) fn deliver(&mut self, arrival: Arrival, posted: Posted) {
        let length = arrival.length();
        if length > posted.local.length {
            arrival.offer().into_iter().for_each(|offer| self.decline(arrival.peer, offer));
            let error = Error::truncation(arrival.tag, length, posted.local.length);
            return self.requests.finish(posted.request, Err(error));
        }
        let Some((Arrival { peer, tag, payload, .. }, Posted { request, local, .. })) =
            self.pass_gates(arrival, posted)
        else {
            return;
        };
        let (bytes, path) = match payload {
            Payload::Offered { offer, memory } => {
                return self.fetch(request, (peer, tag), offer, memory, local);
            }
            Payload::Lost { error, .. } => return self.requests.finish(request, Err(error)),
            Payload::Inline(bytes, path) => (bytes, path),
        };
        let report = Report { length, path, sender: peer, tag };
        match local.context().filter(|_| length > 0) {
            Some(context) => self.upload(context, bytes, local.address, Uploaded::Message(request, report)),
            None => {
                // SAFETY: the pending receive holds at least that much, in host memory unless it is nothing.
                unsafe { bytes.as_ptr().copy_to_nonoverlapping(local.address as *mut u8, bytes.len()) };
                self.requests.finish(request, Ok(report));
            }
        }
    }

    /// Says whether it was still there.
    pub(super) fn remove_offer(&mut self, sender: PeerId, offer: u64) -> bool {
        let (name, ActiveQueues { ready, unhandled, .. }) = ((sender.0, offer), &mut self.active);
        let remove = |queue: &mut VecDeque<Arrival>| {
            queue.remove(queue.iter().position(|arrival| arrival.name() == Some(name))?)
        };
        self.messages.remove(name).is_some()
            || remove(ready)
                .or_else(|| remove(unhandled))
                .inspect(|active| self.release_active(active))
                .is_some()
    }

    pub(super) fn retain_arrivals(&mut self, mut keep: impl FnMut(&mut Arrival) -> bool) {
        self.messages.retain(&mut keep);
        self.active.ready.retain_mut(&mut keep);
        self.active.unhandled.retain_mut(&mut keep);
    }

    /// The payloads that are still with this sender will never come.
    pub(super) fn lose_offers_of(&mut self, sender: PeerId, error: &Error) {
        self.retain_arrivals(|arrival| {
            if arrival.peer == sender && arrival.offer().is_some() {
                arrival.payload = Payload::Lost { length: arrival.length(), error: error.clone() };
            }
            true
        });
        self.fail_gated_deliveries(sender, error);
    }

    /// A lost message with nothing of its sender's behind it leaves no gap, and need not fail a receive.
    pub(super) fn forget_last_losses(&mut self, sender: PeerId) {
        let (is_lost, mut whole) = (|arrival: &Arrival| matches!(arrival.payload, Payload::Lost { .. }), 0);
        self.retain_arrivals(|arrival| {
            whole += usize::from(arrival.peer == sender && !is_lost(arrival));
            true
        });
        self.retain_arrivals(|arrival| {
            whole -= usize::from(arrival.peer == sender && !is_lost(arrival));
            arrival.peer != sender || !is_lost(arrival) || whole > 0
        });
    }

    pub(crate) fn accept_active(&mut self, id: u64) {
        let ActiveQueues { with_handler, ready, unhandled } = &mut self.active;
        with_handler.insert(id);
        let (now_handled, rest): (VecDeque<_>, _) =
            unhandled.drain(..).partition(|arrival| arrival.tag == id);
        *unhandled = rest;
        self.requests.news += now_handled.len() as u64;
        ready.extend(now_handled);
    }

    #[inline]
    pub(crate) fn active_count(&self) -> usize {
        self.active.ready.len()
    }

    pub(crate) fn next_active(&mut self) -> Option<Arrival> {
        self.active.ready.pop_front().inspect(|arrival| self.release_active(arrival))
    }
}
