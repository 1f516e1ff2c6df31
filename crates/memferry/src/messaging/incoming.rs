//! Handling what arrives: records, frames, finished transfers, and CUDA streams that have passed.

use super::gpu_offers::Downloaded;
use super::{Arrival, Messaging, Notification, Payload, Read, settle};
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::events::{Dependent, Event, TransferOwner};
use crate::path::Path;
use crate::peer_id::{ByteStreamId, PeerId, PeerIndex};
use crate::protocol::budget::Account;
use crate::protocol::frame::{Body, Frame};
use crate::protocol::matching::Label;
use crate::protocol::select::PathKind;
use crate::requests::Report;
use crate::transfers::Transfers;

/// An unexpected message longer than this costs more to copy aside than to leave in its ring for a receive.
const LONG_MESSAGE: usize = 1024;

impl Messaging {
    /// Delivers the message at the head of a link if its receive can take it at once, and otherwise says what is there.
    #[inline(always)]
    pub(crate) fn read_matched_record(&mut self, peer: PeerIndex, cx: &mut Cx) -> Result<Read> {
        self.tagged.read_record(peer, &mut self.budgets, cx)
    }

    /// Takes the message that `read_matched_record` left in the link.
    pub(crate) fn read_unmatched_record(
        &mut self,
        peer: PeerIndex,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> Result<Read> {
        let Some((tag, bytes)) = cx.links[peer].link().map(|link| link.take_tagged()).transpose()?.flatten()
        else {
            return Ok(Read::Nothing);
        };
        let is_long = bytes.len() > LONG_MESSAGE;
        self.handle_message(peer, tag, None, Body::Inline(bytes.into()), transfers, cx)?;
        Ok(if is_long && !self.tagged.has_receives() { Read::NoReceiveLeft } else { Read::Unmatched })
    }

    pub(crate) fn handle_frame(
        &mut self,
        peer: PeerIndex,
        frame: Frame,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> Result<()> {
        let sender = cx.links[peer].id;
        match frame {
            Frame::Message { tag, header, body } => {
                self.handle_message(peer, tag, header.map(|header| header.into_vec()), body, transfers, cx)?
            }
            Frame::Bytes { stream, body } => {
                let from = ByteStreamId { sender, number: stream };
                self.byte_streams.admit(from)?;
                let is_late = body.is_late();
                let payload = Payload::new(peer, body, cx)?;
                self.with_byte_stream(from, transfers, cx, |stream, budgets, cx| {
                    stream.add_write(payload, is_late, budgets, cx)
                })?;
            }
            Frame::Notify(bytes) => {
                self.budgets.admit(peer, Account::Notifications, bytes.len() as u64)?;
                let notification = Notification { sender, bytes: bytes.into_vec() };
                self.notifications.push(Label { tag: 0, sender: sender.0 }, notification);
                cx.requests.add_news();
            }
            Frame::Ready { offer, outcome } => {
                let outcome = outcome.map_err(Error::from);
                if !self.deliveries.handle_ready(sender, offer, &outcome, transfers, cx) {
                    self.with_byte_streams_of(sender, transfers, cx, |stream, budgets, cx| {
                        stream.handle_ready(offer, outcome.clone(), budgets, cx)
                    });
                }
            }
            Frame::Withdraw { offer } => self.handle_withdraw(sender, offer, cx),
            Frame::Demand { offer } => self.sender.handle_demand(peer, offer, &mut self.offers, cx),
            Frame::Supply { offer, bytes: None } => {
                self.tagged.stop_awaiting_supply(sender, offer);
                cx.requests.add_news();
            }
            Frame::Supply { offer, bytes: Some(bytes) } => {
                self.handle_supply(peer, offer, Body::Inline(bytes), cx)?
            }
            Frame::Settle { offer, outcome } => {
                self.handle_settle(peer, offer, outcome.map_err(Error::from), transfers, cx)
            }
            Frame::Credit { account, amount } => {
                self.sender.handle_credit(peer, account, amount);
                self.send_queued(peer, cx);
            }
            Frame::Flush => cx.post(peer, &Frame::Flushed),
            Frame::Flushed => self.sender.handle_flushed(peer, cx),
            _ => debug_assert!(false, "the frame is not for Messaging"),
        }
        Ok(())
    }

    fn handle_settle(
        &mut self,
        peer: PeerIndex,
        offer: u64,
        outcome: Result<Option<PathKind>>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        if let Some(account) = self.offers.handle_settle(peer, offer, outcome, transfers, cx) {
            self.sender.handle_settled(peer, offer, account, &mut self.offers, cx);
        }
    }

    pub(crate) fn handle_offer_downloaded(
        &mut self,
        peer: PeerIndex,
        offer: u64,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let is_closing = cx.links[peer].closing().is_some();
        match self.offers.eager_on_gpu[peer].finish_download(offer) {
            Some(Downloaded::Settle(outcome)) => self.handle_settle(peer, offer, outcome, transfers, cx),
            Some(Downloaded::Supply(bytes)) if !is_closing => {
                self.sender.supply_downloaded(peer, offer, bytes, &mut self.offers, cx)
            }
            _ => {}
        }
        if is_closing {
            cx.events.push(Event::CloseMayAdvance(peer));
        }
    }

    /// Cancels an offer, unless it has matched.
    fn handle_withdraw(&mut self, sender: PeerId, offer: u64, cx: &mut Cx) {
        if let Some(arrival) = self.tagged.remove_offer(sender, offer) {
            self.budgets.release_tagged(&arrival, cx);
        } else if let Some(arrival) = self.active.remove_offer(sender, offer) {
            self.budgets.release_active(&arrival, cx);
        } else {
            return;
        }
        self.refuse(sender, offer, &Error::cancelled(), cx);
    }

    /// Turns an offer into an inline message in the same place, unless it has been received since it was demanded.
    fn handle_supply(&mut self, peer: PeerIndex, offer: u64, body: Body, cx: &mut Cx) -> Result<()> {
        let (sender, payload) = (cx.links[peer].id, Payload::new(peer, body, cx)?);
        let length = payload.length();
        self.budgets.admit(peer, Account::Tagged, length)?;
        match self.tagged.replace_offer(sender, offer, payload) {
            Some(offered) if offered.length() != length => {
                return Err(Error::protocol("it supplied another length than it had offered"));
            }
            Some(_) => {
                self.budgets.release_envelope(sender, Account::Tagged, cx);
                self.decline(sender, offer, cx);
            }
            None => self.budgets.release(sender, Account::Tagged, length, cx),
        }
        cx.requests.add_news();
        Ok(())
    }

    fn handle_message(
        &mut self,
        peer: PeerIndex,
        tag: u64,
        header: Option<Vec<u8>>,
        body: Body,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> Result<()> {
        let sender = cx.links[peer].id;
        let (is_late, eager_offer) = (body.is_late(), body.eager_offer());
        let payload = Payload::new(peer, body, cx)?;
        if let Some(offer) = payload.offer().filter(|_| is_late) {
            self.deliveries.expect_ready(sender, offer);
        }
        if let Some(header) = header {
            let arrival = Arrival { peer: sender, tag, header, payload, awaits_supply: false };
            self.budgets.admit(peer, Account::Active, arrival.active_size())?;
            self.active.push(arrival);
            cx.requests.add_news();
            return Ok(());
        }
        self.budgets.admit_tagged(peer, &payload)?;
        let awaits_supply = eager_offer.is_some() && payload.is_on_gpu();
        let arrival = Arrival { peer: sender, tag, header: Vec::new(), payload, awaits_supply };
        let label = arrival.label();
        match self.tagged.take_receive(label) {
            Some(posted) => {
                self.budgets.release_tagged(&arrival, cx);
                self.deliveries.deliver(arrival, posted, transfers, cx);
            }
            None => {
                self.tagged.keep_message(label, arrival);
                cx.requests.add_news();
                if let Some(offer) = eager_offer {
                    self.demands.add(sender, offer, cx);
                    if awaits_supply || self.tagged.has_receives() || !self.offers.is_empty() {
                        self.demands.send(&mut self.tagged, cx);
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn handle_transfer_done(
        &mut self,
        owner: TransferOwner,
        result: Result<Option<PathKind>>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        match owner {
            TransferOwner::Receive { request, report, offer } => {
                settle(report.sender, offer, result.as_ref().copied(), cx);
                let path_of = |kind| if offer.is_some() { Path::by(kind) } else { report.path };
                cx.requests.finish(request, result.map(|kind| Report { path: path_of(kind), ..report }));
            }
            TransferOwner::ByteStream { from, number, is_aside } => {
                self.with_byte_stream(from, transfers, cx, |stream, budgets, cx| match is_aside {
                    true => stream.handle_set_aside(number, result, budgets, cx),
                    false => stream.handle_moved(number, result),
                })
            }
            TransferOwner::Operation(_) => debug_assert!(false, "the transfer is not Messaging's"),
        }
    }

    pub(crate) fn handle_stream_passed(
        &mut self,
        dependent: Dependent,
        result: Result<()>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        match dependent {
            Dependent::Send { to, offer } => {
                if let Ok(peer) = cx.links.live(to) {
                    self.sender.handle_stream_passed(peer, offer, result, &mut self.offers, cx);
                }
            }
            Dependent::Receive { request, dependency } => {
                let remove =
                    |error| self.tagged.remove_dependent_receive(request, dependency).zip(Some(error));
                let unmatched = result.as_ref().err().and_then(remove);
                match unmatched {
                    Some((posted, error)) => {
                        self.deliveries.handle_our_stream(dependency, Ok(()), transfers, cx);
                        cx.requests.finish(posted.request, Err(error.clone()));
                    }
                    None => self.deliveries.handle_our_stream(dependency, result, transfers, cx),
                }
            }
            Dependent::Read { from, number } => {
                self.with_byte_stream(from, transfers, cx, |stream, _, cx| {
                    stream.handle_stream_passed(number, result, cx)
                })
            }
            Dependent::Operation(_) | Dependent::Signal(_) => {
                debug_assert!(false, "the dependent is not Messaging's")
            }
        }
    }
}
