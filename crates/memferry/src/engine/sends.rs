//! Sending tagged and active messages, and writes to a byte stream.
//!
//! A small payload from host memory travels inline. Any other stays with the sender as an *offer*, which
//! the receiver fetches like a get once it has a buffer, and then settles.

use std::sync::Arc;
use std::time::Instant;

use memferry_cuda::Mark;
use serde_bytes::ByteBuf;

use super::connection::Connection;
use super::gates::Gated;
use super::outbox::Outgoing;
use super::requests::Cancel;
use super::resting::Polling;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::error::Result;
use crate::link::{Link, MAX_TAGGED};
use crate::memory::Local;
use crate::protocol::budget::Account;
use crate::protocol::frame::{Body, Fault, Frame};
use crate::protocol::select::Mover;
use crate::{Error, Path};

pub(crate) enum Heading {
    Plain,
    /// Always an offer, since settling one is what tells the sender of the match.
    Synchronous,
    Active(Vec<u8>),
    Bytes,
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

impl Heading {
    fn account(&self) -> Account {
        match self {
            Self::Plain | Self::Synchronous => Account::Tagged,
            Self::Active(_) => Account::Active,
            Self::Bytes => Account::Bytes,
        }
    }
}

impl Unsent {
    pub(super) fn account(&self) -> Account {
        self.heading.account()
    }

    fn fits_inline(&self, threshold: u64) -> bool {
        let is_waited_for = self.late || matches!(self.heading, Heading::Synchronous);
        self.local.length < threshold && !self.local.is_on_gpu() && !is_waited_for
    }

    pub(super) fn is_tagged_inline(&self, threshold: u64) -> bool {
        matches!(self.heading, Heading::Plain)
            && self.local.length <= MAX_TAGGED
            && self.fits_inline(threshold)
    }
}

pub(super) struct Offer {
    pub(super) request: RequestKey,
    pub(super) local: Arc<Local>,
    /// Our jobs that read it on the receiver's behalf.
    pub(super) assists: u32,
    pub(super) throttled: bool,
}

impl Engine {
    /// Sends a small tagged message from host memory at once, if nothing is in its way.
    ///
    /// # Safety
    ///
    /// `length` bytes at `address` must be readable, and be no more than `MAX_TAGGED`.
    #[inline(always)]
    pub(crate) unsafe fn try_send(
        &mut self,
        endpoint: PeerId,
        tag: u64,
        address: u64,
        length: u64,
    ) -> Option<Path> {
        let connection = self.connections.get_mut(endpoint.index())?;
        let is_small = length < connection.inline_limit(Account::Tagged);
        let Connection { id, link: Some(link), ending: None, outbox, polling, throttle, ledger, .. } =
            connection
        else {
            return None;
        };
        let is_clear = *id == endpoint
            && is_small
            && outbox.is_empty()
            && *polling != Polling::Resting
            && !link.is_in_a_burst();
        // SAFETY: the caller vouches for the payload.
        if !is_clear || !unsafe { link.send_tagged(tag, address as *const u8, length as usize) } {
            return None;
        }
        link.push();
        *polling = Polling::Active;
        throttle.allowance.spend(Account::Tagged, length);
        ledger.count(link.inline_path(), true, length);
        Some(link.inline_path())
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
        self.look_for_credit(peer, heading.account());
        let offer = self.fresh_id();
        // Later writes would close up over the gap.
        let cancel = if let Heading::Bytes = heading { Cancel::Never } else { Cancel::Send { peer, offer } };
        let request = self.requests.insert(cancel);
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
        let (account, connection) = (message.account(), &mut self.connections[peer]);
        let limit = connection.inline_limit(account);
        let (has_gone, fits_inline) = (message.is_tagged_inline(limit), message.fits_inline(limit));
        let throttled = !fits_inline && message.fits_inline(connection.rendezvous_threshold);
        let Unsent { request, local, tag, heading, offer, late } = message;
        let sent =
            Report::moved(local.length, connection.link.as_ref().map_or(Path::Inline, Link::inline_path));
        if fits_inline {
            connection.ledger.count(sent.path, true, sent.length);
        }
        match (&heading, fits_inline.then_some(sent.length)) {
            (Heading::Active(header), inline) => {
                self.spend(peer, account, header.len() as u64 + inline.unwrap_or(0))
            }
            (_, Some(inline)) => self.spend(peer, account, inline),
            _ if throttled => self.note_stall(peer),
            _ => {}
        }
        if has_gone {
            self.requests.finish(request, Ok(sent));
            return None;
        }
        let frame = |body| match heading {
            Heading::Plain | Heading::Synchronous => Frame::Message { tag, header: None, body },
            Heading::Active(header) => Frame::Message { tag, header: Some(header.into()), body },
            Heading::Bytes => Frame::Bytes(body),
        };
        if fits_inline {
            // SAFETY: the pending request holds this host memory.
            let bytes =
                unsafe { std::slice::from_raw_parts(local.address as *const u8, local.length as usize) };
            return Some(Outgoing::frame(&frame(Body::Inline(ByteBuf::from(bytes))), Some((request, sent))));
        }
        let local = local.into_shared();
        let body = Body::Offer { offer, memory: self.expose_briefly(peer, &local), late, throttled };
        self.connections[peer].offers.insert(offer, Offer { request, local, assists: 0, throttled });
        Some(Outgoing::frame(&frame(body), None))
    }

    pub(super) fn cancel_send(&mut self, request: RequestKey, peer: Peer, offer: u64) {
        if self.connections[peer].offers.contains_key(&offer) {
            self.post(peer, &Frame::Withdraw { offer });
        } else {
            self.cancel_unsent(peer, request);
        }
    }

    pub(super) fn on_withdraw(&mut self, peer: Peer, offer: u64) {
        if self.remove_offer(self.connections[peer].id, offer) {
            self.post(peer, &Frame::Settle { offer, outcome: Err(Fault::from(&Error::cancelled())) });
        }
    }

    pub(super) fn on_settle(&mut self, peer: Peer, offer: u64, outcome: Result<Option<Mover>, Fault>) {
        let offers = &mut self.connections[peer].offers;
        // A receiver settles only after our jobs have answered. If one breaks that rule, the buffer stays held.
        if offers.get(&offer).is_some_and(|offer| offer.assists == 0)
            && let Some(Offer { request, local, .. }) = offers.remove(&offer)
        {
            self.connections[peer].rdma.iter_mut().for_each(|rdma| rdma.pins.unpin(&local));
            self.watch_for_free(peer, &local);
            if let Ok(Some(mover)) = outcome {
                let connection = &mut self.connections[peer];
                connection.ledger.count(Path::by(Some(mover)), true, local.length);
                if mover == Mover::CudaIpc {
                    connection.copied_on_gpu = Some(Instant::now());
                }
            }
            self.requests.finish(
                request,
                outcome.map(|mover| Report::moved(local.length, Path::by(mover))).map_err(Error::from),
            );
        }
    }
}
