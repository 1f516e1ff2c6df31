//! Sending messages, writes, notifications and flushes, in order.
//!
//! Each becomes a frame only when the link has room for it. Until then it can be cancelled, and whether it goes inline
//! is still open.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde_bytes::ByteBuf;

use super::offers::{Offer, Offers};
use super::throttle::Throttle;
use crate::cx::Cx;
use crate::device::StreamEvent;
use crate::error::{Error, Result};
use crate::events::{Dependent, Wakeup};
use crate::link::MAX_TAGGED;
use crate::memory::Local;
use crate::path::Path;
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::budget::Account;
use crate::protocol::frame::{Body, Frame, WireError};
use crate::protocol::numbered_queue::NumberedQueue;
use crate::requests::{Kind, Report, RequestKey};
use crate::settings::Settings;

/// In a burst, this many messages may wait to share a system call. Their requests stay pending, so waiting for one
/// sends it.
const MAX_COALESCED: usize = 256;

pub(crate) enum MessageKind {
    Plain,
    /// Like `Plain`, but a message from host memory needs no receive if it is shorter than `limit` or the rendezvous
    /// threshold. From GPU memory, neither kind needs one within the `gpu_eager_limit`.
    Eager {
        limit: u64,
    },
    /// Always an offer, since settling one is what tells the sender of the match.
    Synchronous,
    Active {
        header: Vec<u8>,
        is_synchronous: bool,
    },
    /// A write to the byte stream whose number is the message's tag.
    Bytes,
}

impl MessageKind {
    pub(crate) fn is_synchronous(&self) -> bool {
        matches!(self, Self::Synchronous | Self::Active { is_synchronous: true, .. })
    }

    /// Whether a message of this kind that goes as an offer must finish without a receive.
    fn is_eager_offer(&self, payload: &Local, is_throttled: bool, settings: &Settings) -> bool {
        match self {
            Self::Plain | Self::Eager { .. } if payload.is_on_gpu() => {
                payload.length < settings.gpu_rendezvous_threshold()
            }
            Self::Eager { limit } => is_throttled || payload.length < *limit,
            _ => false,
        }
    }

    fn account(&self) -> Account {
        match self {
            Self::Plain | Self::Eager { .. } | Self::Synchronous => Account::Tagged,
            Self::Active { .. } => Account::Active,
            Self::Bytes => Account::Bytes,
        }
    }
}

pub(crate) struct NewMessage {
    pub(crate) local: Local,
    pub(crate) tag: u64,
    pub(crate) kind: MessageKind,
    /// The application's work that fills the buffer.
    pub(crate) after: Option<StreamEvent>,
    pub(crate) priority: i8,
}

pub(super) struct Message {
    request: RequestKey,
    local: Local,
    tag: u64,
    kind: MessageKind,
    priority: i8,
    /// The message's number in the queue. If it goes as an offer, that has the same number.
    offer: u64,
}

impl Message {
    /// Whether it can go inline, given that payloads from `limit` on cannot and that no stream is still filling it.
    fn fits_inline(&self, limit: u64) -> bool {
        self.local.length < limit && !self.local.is_on_gpu() && !self.kind.is_synchronous()
    }
}

pub(super) enum Queued {
    Message(Message),
    Notification { bytes: Vec<u8>, request: RequestKey, report: Report },
    Flush(RequestKey),
}

impl Queued {
    fn request(&self) -> RequestKey {
        match self {
            Self::Message(Message { request, .. })
            | Self::Notification { request, .. }
            | Self::Flush(request) => *request,
        }
    }

    /// The account that it will be charged to.
    pub(super) fn account(&self) -> Option<Account> {
        match self {
            Self::Message(message) => Some(message.kind.account()),
            Self::Notification { .. } => Some(Account::Notifications),
            Self::Flush(_) => None,
        }
    }
}

/// The state of the CUDA stream that fills a queued message's buffer.
enum Filling {
    /// The stream has not finished. Should it fail, the message is dropped, unless it is a write to the byte stream,
    /// where that would leave a gap.
    Running { is_write: bool },
    /// The stream has failed, and the receiver must learn that in the message's place.
    Failed(Error),
}

#[derive(Default)]
struct Outbound {
    /// Payloads from this size on stay with us until they are received. It is 0 until there is a link.
    rendezvous_threshold: u64,
    throttle: Throttle,
    queue: NumberedQueue<Queued>,
    /// The queued messages that a stream has not filled, by their offers.
    unfilled: FxHashMap<u64, Filling>,
    /// The flushes that wait for `Flushed`, oldest first.
    flushes: VecDeque<RequestKey>,
    /// The peer's demands that wait for credit, by offer. A GPU payload is stored here, already copied to the host.
    unmet_demands: BTreeMap<u64, Option<Vec<u8>>>,
}

impl Outbound {
    /// The size from which payloads go as offers. It is 0 while the account has no credit.
    #[inline(always)]
    fn inline_limit(&self, account: Account) -> u64 {
        if self.throttle.allowance.has_room(account) { self.rendezvous_threshold } else { 0 }
    }

    /// Supplies the oldest payload that the peer has demanded, and returns whether it could. Payloads may be long, so they
    /// take only half of the peer's budget, and leave the rest to small messages.
    fn meet_next_demand(&mut self, peer: PeerIndex, offers: &Offers, cx: &mut Cx) -> bool {
        let Some(demand) = self.unmet_demands.first_entry() else { return false };
        let budget = cx.links[peer].info.map_or(0, |info| info.receive_budget);
        if !self.throttle.allowance.exceeds(Account::Tagged, budget / 2) {
            self.note_stall(cx);
            return false;
        }
        let (offer, downloaded) = demand.remove_entry();
        let copy_from_host = |local: Arc<Local>| {
            // SAFETY: the pending request holds this memory, which is on the host since it was not downloaded.
            unsafe { std::slice::from_raw_parts(local.address as *const u8, local.length as usize) }.to_vec()
        };
        if let Some(bytes) = downloaded.or_else(|| offers.buffer(peer, offer).map(copy_from_host)) {
            self.supply(peer, offer, bytes, cx);
        }
        true
    }

    fn supply(&mut self, peer: PeerIndex, offer: u64, bytes: Vec<u8>, cx: &mut Cx) {
        let (link, length) = (&mut cx.links[peer], bytes.len() as u64);
        self.throttle.allowance.spend(Account::Tagged, length);
        link.counted.own.count(link.inline_path(), true, length);
        cx.post(peer, &Frame::Supply { offer, bytes: Some(bytes.into()) });
    }

    /// The message at the front of the queue, if it can have a record of its own.
    fn next_record(&self) -> Option<&Message> {
        let (
            _,
            Queued::Message(message @ Message { kind: MessageKind::Plain | MessageKind::Eager { .. }, .. }),
        ) = self.queue.front()?
        else {
            return None;
        };
        let fits =
            message.local.length <= MAX_TAGGED && message.fits_inline(self.inline_limit(Account::Tagged));
        let is_clear = !self.throttle.holds(Account::Tagged) && !self.unfilled.contains_key(&message.offer);
        (fits && is_clear).then_some(message)
    }

    /// Moves the next item that may be sent into the link, which must be writable. Returns false if there is none, or
    /// no room.
    fn send_next(&mut self, peer: PeerIndex, offers: &mut Offers, cx: &mut Cx) -> bool {
        if let Some(released) = self.throttle.release() {
            self.write(peer, released, offers, cx);
        } else if let Some(&Message { request, ref local, tag, .. }) = self.next_record() {
            let payload = local.address as *const u8;
            let length = local.length;
            // SAFETY: the pending request holds the buffer, which is in host memory.
            let Some(path) = (unsafe { cx.links[peer].write_tagged(tag, payload, length as usize) }) else {
                return false;
            };
            self.throttle.allowance.spend(Account::Tagged, length);
            self.queue.pop();
            cx.requests.finish(request, Ok(Report::moved(length, path)));
        } else {
            let Some((number, next)) = self.queue.pop() else { return false };
            match self.throttle.pass_or_hold(number, next) {
                Some(next) => self.write(peer, next, offers, cx),
                None => self.note_stall(cx),
            }
        }
        true
    }

    fn write(&mut self, peer: PeerIndex, queued: Queued, offers: &mut Offers, cx: &mut Cx) {
        match queued {
            Queued::Message(message) => self.write_message(peer, message, offers, cx),
            Queued::Notification { bytes, request, report } => {
                self.throttle.allowance.spend(Account::Notifications, bytes.len() as u64);
                cx.links.write(peer, &Frame::Notify(bytes.into()), Some((request, report)), &mut cx.events);
            }
            Queued::Flush(request) if cx.links[peer].placement.over_tcp => {
                self.flushes.push_back(request);
                cx.links.write(peer, &Frame::Flush, None, &mut cx.events);
            }
            // What is in a ring has reached the peer's worker, but the payload of an eager offer from a GPU has not.
            Queued::Flush(request) => offers.eager_on_gpu[peer].flush(request, cx),
        }
    }

    fn write_message(&mut self, peer: PeerIndex, message: Message, offers: &mut Offers, cx: &mut Cx) {
        let account = message.kind.account();
        let filling = self.unfilled.remove(&message.offer);
        let is_inline = filling.is_none() && message.fits_inline(self.inline_limit(account));
        let throttled = filling.is_none() && !is_inline && message.fits_inline(self.rendezvous_threshold);
        let Message { request, local, tag, kind, priority, offer } = message;
        match (&kind, is_inline.then_some(local.length)) {
            (MessageKind::Active { header, .. }, inline) => {
                self.throttle.allowance.spend(account, header.len() as u64 + inline.unwrap_or(0))
            }
            (_, Some(inline)) => self.throttle.allowance.spend(account, inline),
            _ if throttled => self.note_stall(cx),
            _ => {}
        }
        let (body, then) = if is_inline {
            let link = &mut cx.links[peer];
            let report = Report::moved(local.length, link.inline_path());
            link.counted.own.count(report.path, true, local.length);
            // SAFETY: the pending request holds this host memory.
            let bytes =
                unsafe { std::slice::from_raw_parts(local.address as *const u8, local.length as usize) };
            (Body::Inline(ByteBuf::from(bytes)), Some((request, report)))
        } else {
            cx.requests.start_clock(request, "send", local.length);
            let local = local.into_shared();
            let memory = cx.describe_or_reference(peer, &local);
            let late = filling.is_some();
            let eager = !late && kind.is_eager_offer(&local, throttled, &cx.settings);
            offers.insert(
                peer,
                offer,
                Offer { request, local, account, is_throttled: throttled, is_eager: eager, uses: 0 },
            );
            self.throttle.open_offer(account);
            (Body::Offer { offer, memory, late, throttled, eager, priority }, None)
        };
        let frame = match kind {
            MessageKind::Plain | MessageKind::Eager { .. } | MessageKind::Synchronous => {
                Frame::Message { tag, header: None, body }
            }
            MessageKind::Active { header, .. } => Frame::Message { tag, header: Some(header.into()), body },
            MessageKind::Bytes => Frame::Bytes { stream: tag as u32, body },
        };
        cx.links.write(peer, &frame, then, &mut cx.events);
        if let Some(Filling::Failed(error)) = filling {
            cx.links.write(
                peer,
                &Frame::Ready { offer, outcome: Err(WireError::from(&error)) },
                None,
                &mut cx.events,
            );
        }
    }

    fn note_stall(&mut self, cx: &mut Cx) {
        if self.throttle.note_stall(|| cx.now()) {
            cx.events.request(Wakeup::Sweep);
        }
    }
}

#[derive(Default)]
pub(super) struct Sender(PeerTable<Outbound>);

impl Sender {
    pub(super) fn add_peer(&mut self, peer: PeerIndex, cx: &Cx) {
        let (outbound, link) = (&mut self.0[peer], &cx.links[peer]);
        outbound.rendezvous_threshold = cx.settings.rendezvous_threshold(link.placement.is_on_one_host());
        outbound.throttle = Throttle::new(link.info.map_or(0, |info| info.receive_budget));
    }

    /// # Safety
    ///
    /// `length` bytes at `address` must be readable, and be no more than `MAX_TAGGED`.
    #[inline(always)]
    pub(super) unsafe fn try_send(
        &mut self,
        to: PeerId,
        tag: u64,
        address: u64,
        length: u64,
        cx: &mut Cx,
    ) -> Option<Path> {
        let outbound =
            self.0.get_mut(to.index()).filter(|outbound| length < outbound.inline_limit(Account::Tagged))?;
        let link = cx.links.get_mut(to.index()).filter(|link| link.id == to)?;
        // SAFETY: the caller vouches for the payload.
        let path = unsafe { link.try_send_tagged(tag, address as *const u8, length as usize) }?;
        outbound.throttle.allowance.spend(Account::Tagged, length);
        Some(path)
    }

    pub(super) fn lacks_credit(&self, peer: PeerIndex, kind: &MessageKind) -> bool {
        !self.0[peer].throttle.allowance.has_room(kind.account())
    }

    pub(super) fn send(
        &mut self,
        peer: PeerIndex,
        message: NewMessage,
        offers: &mut Offers,
        cx: &mut Cx,
    ) -> RequestKey {
        let (NewMessage { local, tag, kind, after, priority }, offer) = (message, cx.fresh_id());
        // A write cannot be cancelled, since the reader would get the later writes without noticing the gap.
        let is_write = matches!(kind, MessageKind::Bytes);
        let request_kind = if is_write { Kind::Other } else { Kind::Send { peer, number: offer } };
        let request = cx.requests.insert_for(cx.links[peer].id, request_kind);
        if let Some(event) = after {
            self.0[peer].unfilled.insert(offer, Filling::Running { is_write });
            cx.dependencies.add(event, Dependent::Send { to: cx.links[peer].id, offer });
        }
        let message = Message { request, local, tag, kind, priority, offer };
        self.enqueue(peer, offer, Queued::Message(message), offers, cx);
        request
    }

    /// `number` must be a fresh id.
    pub(super) fn enqueue(
        &mut self,
        peer: PeerIndex,
        number: u64,
        queued: Queued,
        offers: &mut Offers,
        cx: &mut Cx,
    ) {
        if let Some(error) = cx.links[peer].closing() {
            return cx.requests.finish(queued.request(), Err(error.clone()));
        }
        cx.links.activate(peer, &mut cx.events);
        let queue = &mut self.0[peer].queue;
        let link = &mut cx.links[peer];
        queue.push(number, queued);
        if queue.len() < MAX_COALESCED && link.is_in_a_burst() {
            link.has_queued_messages = true;
            cx.events.request(Wakeup::Poll);
        } else {
            self.send_queued(peer, offers, cx);
        }
    }

    /// Moves what fits into the link, and returns whether anything was sent.
    pub(super) fn send_queued(&mut self, peer: PeerIndex, offers: &mut Offers, cx: &mut Cx) -> bool {
        let (outbound, link) = (&mut self.0[peer], &mut cx.links[peer]);
        let mut moved = !link.is_writable() && link.flush(&mut cx.events);
        while cx.links[peer].is_writable()
            && (outbound.meet_next_demand(peer, offers, cx) || outbound.send_next(peer, offers, cx))
        {
            moved = true;
        }
        let link = &mut cx.links[peer];
        // No small send may overtake a held tagged message. While the link is full, any held item or demand may already have its
        // credit and lack only room, so it counts too.
        let Outbound { queue, throttle, unmet_demands, .. } = outbound;
        link.has_queued_messages = !queue.is_empty()
            || throttle.holds(Account::Tagged)
            || (!link.is_writable() && (throttle.holds_any() || !unmet_demands.is_empty()));
        moved | link.flush(&mut cx.events)
    }

    /// Fails a message or notification, unless it has begun to leave.
    pub(super) fn fail_queued(
        &mut self,
        peer: PeerIndex,
        number: u64,
        error: Error,
        offers: &mut Offers,
        cx: &mut Cx,
    ) {
        let Outbound { throttle, queue, unfilled, .. } = &mut self.0[peer];
        let Some(removed) = queue.remove(number).or_else(|| throttle.remove(number)) else { return };
        unfilled.remove(&number);
        cx.requests.finish(removed.request(), Err(error));
        self.send_queued(peer, offers, cx);
    }

    /// The stream that fills a message has finished, or failed. The receiver gets `Ready` only if the message has
    /// already gone as an offer.
    pub(super) fn handle_stream_passed(
        &mut self,
        peer: PeerIndex,
        offer: u64,
        result: Result<()>,
        offers: &mut Offers,
        cx: &mut Cx,
    ) {
        let unfilled = &mut self.0[peer].unfilled;
        match (unfilled.remove(&offer), result) {
            (None, result) if offers.contains(peer, offer) => cx.post(
                peer,
                &Frame::Ready { offer, outcome: result.map_err(|error| WireError::from(&error)) },
            ),
            (Some(Filling::Running { is_write: false }), Err(error)) => {
                self.fail_queued(peer, offer, error, offers, cx)
            }
            (Some(_), Err(error)) => drop(unfilled.insert(offer, Filling::Failed(error))),
            // The message was cancelled, or else it now goes like any other.
            _ => {}
        }
    }

    /// Sends the payload of an eager offer inline. A payload on a GPU is first copied to the host in the background.
    pub(super) fn handle_demand(&mut self, peer: PeerIndex, offer: u64, offers: &mut Offers, cx: &mut Cx) {
        let Some(local) = offers.take_eager(peer, offer) else { return };
        if local.is_on_gpu() {
            return offers.eager_on_gpu[peer].start_download(peer, offer, local, cx);
        }
        self.0[peer].unmet_demands.insert(offer, None);
        self.send_queued(peer, offers, cx);
    }

    /// Sends a payload that has been copied from a GPU. If that failed or the peer's budget is full, it says so with a
    /// `Supply` without a payload, and the offer waits for its receive or for credit.
    pub(super) fn supply_downloaded(
        &mut self,
        peer: PeerIndex,
        offer: u64,
        bytes: Result<Vec<u8>>,
        offers: &mut Offers,
        cx: &mut Cx,
    ) {
        match bytes {
            Ok(bytes) if self.0[peer].throttle.allowance.has_room(Account::Tagged) => {
                return self.0[peer].supply(peer, offer, bytes, cx);
            }
            Ok(bytes) => {
                self.0[peer].unmet_demands.insert(offer, Some(bytes));
                self.0[peer].note_stall(cx);
            }
            Err(error) => {
                log!(WARN, "an eager send must wait for its receive, because it cannot be read: {error}")
            }
        }
        cx.post(peer, &Frame::Supply { offer, bytes: None });
        offers.eager_on_gpu[peer].remove(offer, cx);
    }

    pub(super) fn handle_credit(&mut self, peer: PeerIndex, account: Account, amount: u64) {
        self.0[peer].throttle.credit(account, amount);
    }

    /// The peer has settled an offer, which may make room for a message that is held back.
    pub(super) fn handle_settled(
        &mut self,
        peer: PeerIndex,
        offer: u64,
        account: Account,
        offers: &mut Offers,
        cx: &mut Cx,
    ) {
        self.0[peer].unmet_demands.remove(&offer);
        self.0[peer].throttle.settle_offer(account);
        if self.0[peer].throttle.holds(account) {
            self.send_queued(peer, offers, cx);
        }
    }

    pub(super) fn handle_flushed(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if let Some(request) = self.0[peer].flushes.pop_front() {
            cx.requests.finish(request, Ok(Report::EMPTY));
        }
    }

    /// Finishes the pending flushes of a peer that will answer no more of them.
    pub(super) fn finish_flushes(&mut self, peer: PeerIndex, result: Result<()>, cx: &mut Cx) {
        for request in self.0[peer].flushes.drain(..) {
            cx.requests.finish(request, result.clone().map(|()| Report::EMPTY));
        }
    }

    pub(super) fn close_peer(&mut self, peer: PeerIndex, error: &Error, cx: &mut Cx) {
        let Outbound { throttle, queue, .. } = &mut self.0[peer];
        for queued in throttle.release_all().chain(std::iter::from_fn(|| Some(queue.pop()?.1))) {
            cx.requests.finish(queued.request(), Err(error.clone()));
        }
        cx.links[peer].has_queued_messages = false;
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.0.remove(peer);
    }

    /// Returns whether any connection may yet need a warning.
    pub(super) fn sweep(&mut self, offers: &Offers, cx: &Cx) -> bool {
        let mut any_left = false;
        for (peer, Outbound { throttle, .. }) in self.0.iter_mut().filter(|(_, it)| it.throttle.is_stalled())
        {
            if let Some(account) = throttle.take_warning(cx.now(), offers.has_any(peer)) {
                log!(
                    WARN,
                    "{} holds its whole receive_budget of our {}, so further ones stay pending until its \
                     application takes them",
                    cx.links.label(cx.links[peer].id),
                    account.name(),
                );
            }
            any_left |= throttle.is_stalled();
        }
        any_left
    }
}
