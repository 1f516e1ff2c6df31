//! Tagged and active messages.
//!
//! A small payload from host memory travels inline. Any other stays with the sender as an *offer*, which
//! the receiver fetches like a get once it has a buffer, and then settles.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde_bytes::ByteBuf;

use super::connection::Connection;
use super::outbox::Outgoing;
use super::requests::Cancel;
use super::teardown::worker_dropped;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::error::Result;
use crate::memory::{Local, Remote};
use crate::protocol::frame::{Body, Fault, Frame};
use crate::protocol::matching::{Label, Pattern};
use crate::protocol::select::Mover;
use crate::{Error, ErrorKind, Path};

/// Up to here, two copies through the ring are quicker than a round trip and a system call.
pub(crate) const INLINE_LIMIT: u64 = 32 << 10;

pub(crate) enum Heading {
    Plain,
    /// Always an offer, since settling one is what tells the sender of the match.
    Synchronous,
    Active(Vec<u8>),
}

pub(super) struct Unsent {
    pub(super) request: RequestKey,
    pub(super) local: Local,
    pub(super) tag: u64,
    heading: Heading,
    offer: u64,
}

#[inline]
fn fits_inline(local: &Local) -> bool {
    local.length <= INLINE_LIMIT && local.gpu().is_none()
}

impl Unsent {
    pub(super) fn is_tagged_inline(&self) -> bool {
        matches!(self.heading, Heading::Plain) && fits_inline(&self.local)
    }
}

pub(super) struct Offer {
    pub(super) request: RequestKey,
    pub(super) local: Arc<Local>,
    /// Our jobs that read it on the receiver's behalf.
    pub(super) assists: u32,
}

pub(super) struct Posted {
    pub(super) request: RequestKey,
    pub(super) local: Local,
}

pub(crate) enum Payload {
    Inline(Vec<u8>),
    Offered { offer: u64, memory: Arc<Remote> },
}

/// A message that has not been received.
pub(crate) struct Arrival {
    pub(crate) peer: PeerId,
    pub(crate) tag: u64,
    pub(crate) header: Vec<u8>,
    pub(crate) payload: Payload,
}

impl Arrival {
    pub(crate) fn length(&self) -> u64 {
        match &self.payload {
            Payload::Inline(bytes) => bytes.len() as u64,
            Payload::Offered { memory, .. } => memory.length,
        }
    }
}

#[derive(Default)]
pub(super) struct ActiveQueues {
    with_handler: FxHashSet<u64>,
    ready: VecDeque<Arrival>,
    unhandled: VecDeque<Arrival>,
}

impl Engine {
    /// Sends a small tagged message from host memory at once, if nothing is in its way.
    ///
    /// # Safety
    ///
    /// `length` bytes at `address` must be readable.
    #[inline]
    pub(crate) unsafe fn try_send(&mut self, endpoint: PeerId, tag: u64, address: u64, length: u64) -> bool {
        match self.connections.get_mut(endpoint.index()) {
            Some(Connection { id, link: Some(link), ending: None, outbox, .. })
                if *id == endpoint && outbox.is_empty() =>
            {
                // SAFETY: the caller vouches for the payload.
                length <= INLINE_LIMIT
                    && unsafe { link.send_tagged(tag, address as *const u8, length as usize) }
            }
            _ => false,
        }
    }

    pub(crate) fn send(
        &mut self,
        endpoint: PeerId,
        local: Local,
        tag: u64,
        heading: Heading,
    ) -> Result<RequestKey> {
        let peer = self.live(endpoint)?;
        let offer = self.fresh_id();
        let request = self.requests.insert(Cancel::Send { peer, offer });
        self.enqueue(peer, Outgoing::Message(Unsent { request, local, tag, heading, offer }));
        Ok(request)
    }

    /// A message's turn has come. Unless it has just gone as a tagged record, this is its frame.
    pub(super) fn release_message(&mut self, peer: Peer, message: Unsent) -> Option<Outgoing> {
        let (has_gone, Unsent { request, local, tag, heading, offer }) =
            (message.is_tagged_inline(), message);
        let sent = Report::moved(local.length, Path::Inline);
        if has_gone {
            self.requests.finish(request, Ok(sent));
            return None;
        }
        let header = if let Heading::Active(header) = heading { Some(ByteBuf::from(header)) } else { None };
        if header.is_some() && fits_inline(&local) {
            // SAFETY: the pending request holds this host memory.
            let bytes =
                unsafe { std::slice::from_raw_parts(local.address as *const u8, local.length as usize) };
            let frame = Frame::Message { tag, header, body: Body::Inline(ByteBuf::from(bytes)) };
            return Some(Outgoing::frame(&frame, Some((request, sent))));
        }
        let local = local.into_shared();
        let body = Body::Offer { offer, memory: self.expose(peer, &local) };
        self.connections[peer].offers.insert(offer, Offer { request, local, assists: 0 });
        Some(Outgoing::frame(&Frame::Message { tag, header, body }, None))
    }

    pub(super) fn cancel_send(&mut self, request: RequestKey, peer: Peer, offer: u64) {
        let connection = &mut self.connections[peer];
        let is_ours = |outgoing: &Outgoing| matches!(outgoing, Outgoing::Message(message) if message.request == request);
        if connection.offers.contains_key(&offer) {
            self.post(peer, &Frame::Withdraw { offer });
        } else if let Some(index) = connection.outbox.iter().position(is_ours) {
            connection.outbox.remove(index);
            self.requests.finish(request, Err(Error::cancelled()));
            self.flush_outbox(peer);
        }
    }

    pub(super) fn on_withdraw(&mut self, peer: Peer, offer: u64) {
        let sender = self.connections[peer].id;
        let is_it = |arrival: &Arrival| {
            arrival.peer == sender
                && matches!(arrival.payload, Payload::Offered { offer: id, .. } if id == offer)
        };
        if self.discard_arrivals(is_it) {
            self.post(peer, &Frame::Settle { offer, outcome: Err(Fault::from(&Error::cancelled())) });
        }
    }

    pub(super) fn on_settle(&mut self, peer: Peer, offer: u64, outcome: Result<Option<Mover>, Fault>) {
        let offers = &mut self.connections[peer].offers;
        // A receiver settles only after our jobs have answered. If one breaks that rule, the buffer stays held.
        if offers.get(&offer).is_some_and(|offer| offer.assists == 0)
            && let Some(Offer { request, local, .. }) = offers.remove(&offer)
        {
            self.requests.finish(
                request,
                outcome.map(|mover| Report::moved(local.length, Path::by(mover))).map_err(Error::from),
            );
        }
    }

    /// Lets the sender of an offer go, with nothing read. An inline send would have succeeded too.
    pub(crate) fn decline(&mut self, sender: PeerId, offer: u64) {
        if let Ok(peer) = self.live(sender) {
            self.post(peer, &Frame::Settle { offer, outcome: Ok(None) });
        }
    }

    #[inline]
    pub(crate) fn receive(&mut self, local: Local, pattern: Pattern) -> Result<RequestKey> {
        if self.matcher.has_messages()
            && let Some(arrival) = self.matcher.take_message(pattern)
        {
            // The application is keeping up, so the service thread must not set more of the ring aside.
            self.attention.polls += 1;
            return self.receive_claimed(arrival, local);
        }
        // A connection that is still ending may have its last messages in its ring.
        let sender = PeerId(pattern.sender);
        if sender != PeerId::NOBODY && self.find(sender).is_none() {
            self.live(sender)?;
        }
        let request = self.requests.insert(Cancel::Receive);
        self.matcher.push_receive(pattern, Posted { request, local });
        Ok(request)
    }

    #[inline(never)]
    pub(crate) fn receive_claimed(&mut self, arrival: Arrival, local: Local) -> Result<RequestKey> {
        if self.shut_down {
            return Err(worker_dropped());
        }
        let request = self.requests.insert(Cancel::Never);
        self.deliver(arrival, Posted { request, local });
        Ok(request)
    }

    pub(super) fn cancel_receive(&mut self, request: RequestKey) {
        if self.matcher.remove_receive(|posted| posted.request == request).is_some() {
            self.requests.finish(request, Err(Error::cancelled()));
        }
    }

    pub(crate) fn probe(&self, pattern: Pattern) -> Option<&Arrival> {
        self.matcher.peek_message(pattern)
    }

    pub(crate) fn claim(&mut self, pattern: Pattern) -> Option<Arrival> {
        self.matcher.take_message(pattern)
    }

    pub(super) fn on_message(
        &mut self,
        peer: Peer,
        tag: u64,
        header: Option<ByteBuf>,
        body: Body,
    ) -> Result<()> {
        let payload = match body {
            Body::Inline(bytes) => Payload::Inline(bytes.into_vec()),
            Body::Offer { offer, memory } => Payload::Offered { offer, memory: self.resolve(peer, memory)? },
        };
        let mut arrival = Arrival { peer: self.connections[peer].id, tag, header: Vec::new(), payload };
        if let Some(header) = header {
            arrival.header = header.into_vec();
            let ActiveQueues { with_handler, ready, unhandled } = &mut self.active;
            if with_handler.contains(&tag) { ready } else { unhandled }.push_back(arrival);
            self.requests.news += 1;
        } else {
            let label = Label { tag, sender: arrival.peer.0 };
            match self.matcher.take_receive(label) {
                Some(posted) => self.deliver(arrival, posted),
                None => {
                    self.matcher.push_message(label, arrival);
                    self.requests.news += 1;
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, arrival: Arrival, Posted { request, local }: Posted) {
        let (length, Arrival { peer, tag, payload, .. }) = (arrival.length(), arrival);
        if length > local.length {
            if let Payload::Offered { offer, .. } = payload {
                self.decline(peer, offer);
            }
            let message = format!(
                "the message with tag {tag} has {length} bytes, but the receive buffer only {}",
                local.length
            );
            return self.requests.finish(request, Err(Error::new(ErrorKind::Truncated, message)));
        }
        let bytes = match payload {
            Payload::Offered { offer, memory } => {
                return self.fetch(request, (peer, tag), offer, memory, local);
            }
            Payload::Inline(bytes) => bytes,
        };
        let report = Report { length, path: Path::Inline, sender: peer, tag };
        match local.context().filter(|_| length > 0) {
            Some(context) => self.upload(context, bytes, local.address, (request, report)),
            None => {
                // SAFETY: the pending receive holds at least that much, in host memory unless it is nothing.
                unsafe { bytes.as_ptr().copy_to_nonoverlapping(local.address as *mut u8, bytes.len()) };
                self.requests.finish(request, Ok(report));
            }
        }
    }

    /// Says whether there were any.
    pub(super) fn discard_arrivals(&mut self, chosen: impl Fn(&Arrival) -> bool) -> bool {
        let mut found = false;
        let mut keep = |arrival: &Arrival| {
            let is_chosen = chosen(arrival);
            found |= is_chosen;
            !is_chosen
        };
        self.matcher.retain_messages(&mut keep);
        self.active.ready.retain(&mut keep);
        self.active.unhandled.retain(&mut keep);
        found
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
        self.active.ready.pop_front()
    }
}
