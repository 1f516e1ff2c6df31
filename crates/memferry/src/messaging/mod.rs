//! Tagged messages, active messages, byte streams and notifications, within each peer's budget.
//!
//! A small payload from host memory travels inline. Any other stays with the sender as an *offer*, which the receiver
//! fetches like a get once it has a buffer, and then *settles*.

mod active;
mod arrival;
mod budgets;
mod byte_stream;
mod byte_streams;
mod delivery;
mod demands;
mod gpu_offers;
mod incoming;
mod lifecycle;
mod offers;
mod sender;
mod tagged;
mod throttle;

use std::sync::Arc;

use self::active::ActiveQueues;
pub(crate) use self::arrival::{Arrival, Notification, Payload};
use self::budgets::Budgets;
use self::byte_stream::ByteStream;
use self::byte_streams::ByteStreams;
use self::delivery::{Deliveries, Posted};
use self::demands::Demands;
use self::offers::Offers;
pub(crate) use self::sender::{MessageKind, NewMessage};
use self::sender::{Queued, Sender};
use self::tagged::Tagged;
pub(crate) use self::tagged::{RECORDS_PER_TURN, Read};
use crate::cx::Cx;
use crate::device::StreamEvent;
use crate::error::{Error, Result};
use crate::memory::Local;
use crate::path::Path;
use crate::peer_id::{ByteStreamId, PeerId, PeerIndex};
use crate::protocol::budget::Account;
use crate::protocol::frame::{Frame, WireError};
use crate::protocol::matching::{Messages, Pattern};
use crate::protocol::select::PathKind;
use crate::requests::{Kind, Report, RequestKey};
use crate::transfers::Transfers;

/// Tells the sender of an offer that we have finished with it, unless the sender has left.
fn settle(sender: PeerId, offer: Option<u64>, outcome: Result<Option<PathKind>, &Error>, cx: &mut Cx) {
    if let (Some(offer), Ok(peer)) = (offer, cx.links.live(sender)) {
        cx.post(peer, &Frame::Settle { offer, outcome: outcome.map_err(WireError::from) });
    }
}

pub(crate) struct Messaging {
    sender: Sender,
    offers: Offers,
    budgets: Budgets,
    tagged: Tagged,
    demands: Demands,
    deliveries: Deliveries,
    active: ActiveQueues,
    byte_streams: ByteStreams,
    notifications: Messages<Notification>,
}

/// Sending.
impl Messaging {
    pub(crate) fn new() -> Self {
        let (sender, offers, budgets, deliveries, active, byte_streams, notifications) = Default::default();
        Self {
            sender,
            offers,
            budgets,
            tagged: Tagged::new(),
            demands: Demands::default(),
            deliveries,
            active,
            byte_streams,
            notifications,
        }
    }

    /// Sends a small tagged message from host memory at once, if nothing is in its way.
    ///
    /// # Safety
    ///
    /// `length` bytes at `address` must be readable, and be no more than `MAX_TAGGED`.
    #[inline(always)]
    pub(crate) unsafe fn try_send(
        &mut self,
        to: PeerId,
        tag: u64,
        address: u64,
        length: u64,
        cx: &mut Cx,
    ) -> Option<Path> {
        // SAFETY: the caller vouches for the payload.
        unsafe { self.sender.try_send(to, tag, address, length, cx) }
    }

    /// Whether the peer has run out of room for this kind of message, as far as we have heard.
    pub(crate) fn lacks_credit(&self, peer: PeerIndex, kind: &MessageKind) -> bool {
        self.sender.lacks_credit(peer, kind)
    }

    pub(crate) fn send(&mut self, peer: PeerIndex, message: NewMessage, cx: &mut Cx) -> RequestKey {
        self.sender.send(peer, message, &mut self.offers, cx)
    }

    /// `request` finishes with `report` once the notification is in the link.
    pub(crate) fn notify(
        &mut self,
        peer: PeerIndex,
        bytes: Vec<u8>,
        request: RequestKey,
        report: Report,
        cx: &mut Cx,
    ) {
        let number = cx.fresh_id();
        cx.requests.set_kind(request, Kind::Send { peer, number });
        self.sender.enqueue(
            peer,
            number,
            Queued::Notification { bytes, request, report },
            &mut self.offers,
            cx,
        );
    }

    /// `request` finishes once all earlier messages have reached the peer's worker.
    pub(crate) fn flush(&mut self, peer: PeerIndex, request: RequestKey, cx: &mut Cx) {
        self.sender.enqueue(peer, cx.fresh_id(), Queued::Flush(request), &mut self.offers, cx);
    }

    /// Moves what waits for room into the link, and returns whether anything was sent.
    pub(crate) fn send_queued(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        self.sender.send_queued(peer, &mut self.offers, cx)
    }

    /// Cancels a queued message or notification. If the message has gone as an offer, this asks the peer to withdraw
    /// it.
    pub(crate) fn cancel_send(&mut self, peer: PeerIndex, number: u64, cx: &mut Cx) {
        if self.offers.contains(peer, number) {
            cx.post(peer, &Frame::Withdraw { offer: number });
        } else {
            self.sender.fail_queued(peer, number, Error::cancelled(), &mut self.offers, cx);
        }
    }

    /// The buffer of a message that we offered to the peer.
    pub(crate) fn offered(&self, peer: PeerIndex, offer: u64) -> Option<Arc<Local>> {
        self.offers.buffer(peer, offer)
    }

    /// Keeps an offer from being settled, while we copy it for the peer.
    pub(crate) fn hold_offer(&mut self, peer: PeerIndex, offer: u64) {
        self.offers.hold(peer, offer);
    }

    pub(crate) fn release_offer(&mut self, peer: PeerIndex, offer: u64) {
        self.offers.release(peer, offer);
    }

    pub(crate) fn handle_deregistered(&mut self, peer: PeerId, offer: u64, cx: &mut Cx) {
        self.offers.handle_deregistered(peer, offer, cx);
    }

    /// Demands the payloads of eager offers, and warns of peers that leave us without credit. Returns whether any peer
    /// may yet need that warning.
    pub(crate) fn sweep(&mut self, cx: &mut Cx) -> bool {
        self.demands.send(&mut self.tagged, cx);
        self.sender.sweep(&self.offers, cx)
    }
}

/// Receiving.
impl Messaging {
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
        cx: &mut Cx,
    ) -> Option<Report> {
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.tagged.try_receive(pattern, address, room, &mut self.budgets, cx) }
    }

    /// Posts a receive that no waiting message matches.
    #[inline(always)]
    pub(crate) fn post_receive(
        &mut self,
        local: impl FnOnce() -> Local,
        pattern: Pattern,
        after: Option<StreamEvent>,
        cx: &mut Cx,
    ) -> Result<RequestKey> {
        if PeerId(pattern.sender) != PeerId::NOBODY {
            cx.links.expect_more_from(PeerId(pattern.sender))?;
        }
        let request = cx.requests.insert(Kind::Receive);
        let dependency = self.deliveries.add_dependency(request, after, cx);
        self.tagged.post(pattern, || Posted { request, local: local(), dependency });
        Ok(request)
    }

    /// Receives a message that was claimed, or given to a handler.
    pub(crate) fn receive(
        &mut self,
        arrival: Arrival,
        local: Local,
        after: Option<StreamEvent>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> RequestKey {
        let request = cx.requests.insert(Kind::Other);
        let dependency = self.deliveries.add_dependency(request, after, cx);
        self.deliveries.deliver(arrival, Posted { request, local, dependency }, transfers, cx);
        request
    }

    pub(crate) fn cancel_receive(&mut self, request: RequestKey, cx: &mut Cx) {
        if self.tagged.remove_receive(request).is_some() {
            cx.requests.finish(request, Err(Error::cancelled()));
        }
    }

    pub(crate) fn probe(&mut self, pattern: Pattern, cx: &mut Cx) -> Option<&Arrival> {
        if self.tagged.peek_message(pattern).is_none() {
            self.demands.send(&mut self.tagged, cx);
        }
        self.tagged.peek_message(pattern).filter(|arrival| !arrival.is_hidden())
    }

    /// Takes the message that `probe` finds.
    pub(crate) fn claim_probed(&mut self, pattern: Pattern, cx: &mut Cx) -> Option<Arrival> {
        self.probe(pattern, cx)?;
        self.claim(pattern, cx)
    }

    #[inline]
    pub(crate) fn has_waiting_messages(&self) -> bool {
        self.tagged.has_messages()
    }

    /// Takes the oldest waiting message that the pattern accepts.
    pub(crate) fn claim(&mut self, pattern: Pattern, cx: &mut Cx) -> Option<Arrival> {
        let found = self.tagged.take_message(pattern);
        match &found {
            Some(arrival) => self.budgets.release_tagged(arrival, cx),
            None => self.demands.send(&mut self.tagged, cx),
        }
        found
    }

    /// See `Worker::lend_credit`.
    pub(crate) fn lend_credit(&mut self, transfers: &mut Transfers, cx: &mut Cx) {
        self.budgets.lend_credit(cx);
        for from in self.byte_streams.with_offers() {
            self.with_byte_stream(from, transfers, cx, |stream, _, _| stream.lift_limit());
        }
    }

    /// Settles an offer without reading it. The send succeeds, as an inline one would have.
    pub(crate) fn decline(&mut self, sender: PeerId, offer: u64, cx: &mut Cx) {
        self.deliveries.forget_offer(sender, offer);
        settle(sender, Some(offer), Ok(None), cx);
    }

    /// Settles an offer without reading it, and fails its send.
    pub(crate) fn refuse(&mut self, sender: PeerId, offer: u64, error: &Error, cx: &mut Cx) {
        self.deliveries.forget_offer(sender, offer);
        settle(sender, Some(offer), Err(error), cx);
    }

    /// From now on, the active messages with this id, or with `None` all of them, are ready for their handler.
    pub(crate) fn accept_active(&mut self, id: Option<u64>, cx: &mut Cx) {
        if self.active.accept(id) {
            cx.requests.add_news();
        }
    }

    #[inline]
    pub(crate) fn active_count(&self) -> usize {
        self.active.ready_count()
    }

    pub(crate) fn next_active(&mut self, cx: &mut Cx) -> Option<Arrival> {
        self.active.next_ready().inspect(|arrival| self.budgets.release_active(arrival, cx))
    }

    pub(crate) fn take_notifications(&mut self, cx: &mut Cx) -> Vec<Notification> {
        let arrived: Vec<_> = std::iter::from_fn(|| self.notifications.take(Pattern::ANY)).collect();
        for Notification { sender, bytes } in &arrived {
            self.budgets.release(*sender, Account::Notifications, bytes.len() as u64, cx);
        }
        arrived
    }

    /// Posts a read of whole units from a byte stream.
    pub(crate) fn read(
        &mut self,
        from: ByteStreamId,
        (local, unit): (Local, u64),
        after: Option<StreamEvent>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> RequestKey {
        self.with_byte_stream(from, transfers, cx, |stream, _, cx| stream.add_read(local, unit, after, cx))
    }

    pub(crate) fn readable(&self, from: ByteStreamId) -> u64 {
        self.byte_streams.get(from).map_or(0, ByteStream::readable)
    }

    pub(crate) fn has_unread_bytes(&self, sender: PeerId) -> bool {
        self.byte_streams.of(sender).into_iter().any(|from| self.readable(from) > 0)
    }

    pub(crate) fn cancel_read(
        &mut self,
        from: ByteStreamId,
        number: u64,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        self.with_byte_stream(from, transfers, cx, |stream, _, cx| stream.cancel_read(number, cx));
    }

    /// Drops the unread bytes of a peer's streams, and fails their reads.
    pub(crate) fn discard_bytes(
        &mut self,
        sender: PeerId,
        error: Error,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        self.with_byte_streams_of(sender, transfers, cx, |stream, budgets, cx| {
            stream.discard(error.clone(), budgets, cx)
        });
    }

    /// Changes a byte stream, and then moves whatever bytes can move.
    fn with_byte_stream<T>(
        &mut self,
        from: ByteStreamId,
        transfers: &mut Transfers,
        cx: &mut Cx,
        change: impl FnOnce(&mut ByteStream, &mut Budgets, &mut Cx) -> T,
    ) -> T {
        let result = self.byte_streams.change(from, |stream| {
            let result = change(stream, &mut self.budgets, cx);
            stream.advance(&mut self.budgets, transfers, cx);
            result
        });
        self.byte_streams.prune(from, || cx.links.expect_more_from(from.sender).is_err());
        result
    }

    fn with_byte_streams_of(
        &mut self,
        sender: PeerId,
        transfers: &mut Transfers,
        cx: &mut Cx,
        mut change: impl FnMut(&mut ByteStream, &mut Budgets, &mut Cx),
    ) {
        for from in self.byte_streams.of(sender) {
            self.with_byte_stream(from, transfers, cx, &mut change);
        }
    }
}

#[cfg(test)]
mod tests;
