//! Sending tagged and active messages.
//!
//! A small payload from host memory travels inline. Any other stays with the sender as an *offer*, which
//! the receiver fetches like a get once it has a buffer, and then settles.

use std::sync::Arc;

use memferry_cuda::Mark;
use serde_bytes::ByteBuf;

use super::connection::Connection;
use super::gates::Gated;
use super::outbox::Outgoing;
use super::requests::Cancel;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::error::Result;
use crate::memory::Local;
use crate::protocol::frame::{Body, Fault, Frame};
use crate::protocol::select::Mover;
use crate::{Error, Path};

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
    /// A stream has yet to fill it.
    late: bool,
}

impl Unsent {
    fn fits_inline(&self) -> bool {
        self.local.length <= INLINE_LIMIT && !self.local.is_on_gpu() && !self.late
    }

    pub(super) fn is_tagged_inline(&self) -> bool {
        matches!(self.heading, Heading::Plain) && self.fits_inline()
    }
}

pub(super) struct Offer {
    pub(super) request: RequestKey,
    pub(super) local: Arc<Local>,
    /// Our jobs that read it on the receiver's behalf.
    pub(super) assists: u32,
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
        mark: Option<Mark>,
    ) -> Result<RequestKey> {
        let peer = self.live(endpoint)?;
        let offer = self.fresh_id();
        let request = self.requests.insert(Cancel::Send { peer, offer });
        self.enqueue(
            peer,
            Outgoing::Message(Unsent { request, local, tag, heading, offer, late: mark.is_some() }),
        );
        if let Some(mark) = mark {
            self.gate(mark, Gated::Send { to: endpoint, offer });
        }
        Ok(request)
    }

    /// A message's turn has come. Unless it has just gone as a tagged record, this is its frame.
    pub(super) fn release_message(&mut self, peer: Peer, message: Unsent) -> Option<Outgoing> {
        let (has_gone, fits_inline) = (message.is_tagged_inline(), message.fits_inline());
        let Unsent { request, local, tag, heading, offer, late } = message;
        let sent = Report::moved(local.length, Path::Inline);
        if has_gone {
            self.requests.finish(request, Ok(sent));
            return None;
        }
        let header = if let Heading::Active(header) = heading { Some(ByteBuf::from(header)) } else { None };
        if header.is_some() && fits_inline {
            // SAFETY: the pending request holds this host memory.
            let bytes =
                unsafe { std::slice::from_raw_parts(local.address as *const u8, local.length as usize) };
            let frame = Frame::Message { tag, header, body: Body::Inline(ByteBuf::from(bytes)) };
            return Some(Outgoing::frame(&frame, Some((request, sent))));
        }
        let local = local.into_shared();
        let body = Body::Offer { offer, memory: self.expose(peer, &local), late };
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
        if self.retain_arrivals(|arrival| arrival.peer != sender || arrival.offer() != Some(offer)) {
            self.post(peer, &Frame::Settle { offer, outcome: Err(Fault::from(&Error::cancelled())) });
        }
    }

    pub(super) fn on_settle(&mut self, peer: Peer, offer: u64, outcome: Result<Option<Mover>, Fault>) {
        let offers = &mut self.connections[peer].offers;
        // A receiver settles only after our jobs have answered. If one breaks that rule, the buffer stays held.
        if offers.get(&offer).is_some_and(|offer| offer.assists == 0)
            && let Some(Offer { request, local, .. }) = offers.remove(&offer)
        {
            self.watch_for_free(peer, &local);
            self.requests.finish(
                request,
                outcome.map(|mover| Report::moved(local.length, Path::by(mover))).map_err(Error::from),
            );
        }
    }
}
