//! The receives that wait for a message, the messages that wait for a receive, and the fast path from a link into a
//! receive.
//!
//! A small message that finds its receive is copied once, from the link to the buffer, with no event, job or allocation.

use super::budgets::{Budgets, post_credit};
use super::delivery::Posted;
use super::{Arrival, Payload};
use crate::cx::Cx;
use crate::error::Result;
use crate::link::Incoming;
use crate::path::Path;
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::budget::Account;
use crate::protocol::matching::{Label, Messages, Pattern, Receives};
use crate::requests::{Report, RequestKey};

/// One busy peer gets this many records read before the next has its turn.
pub(crate) const RECORDS_PER_TURN: usize = 32;

/// What was at the head of a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Read {
    Nothing,
    /// A message, which is now in its receive's buffer.
    Delivered,
    /// A message that no waiting receive can take straight from the link, so that it is copied aside first.
    Unmatched,
    /// A message, after which no receive is left. What follows is better left in the ring than copied aside.
    NoReceiveLeft,
    /// Some or all of a frame, which is still there.
    Frame,
}

pub(super) struct Tagged {
    receives: Receives<Posted>,
    messages: Messages<Arrival>,
    /// The peer whose ring a receive from any peer looks into first.
    last_sender: PeerIndex,
    /// For how many more messages `last_sender` goes first, if there are other peers.
    turn_left: usize,
}

impl Tagged {
    pub(super) fn new() -> Self {
        Self { receives: Receives::new(), messages: Messages::default(), last_sender: 0, turn_left: 0 }
    }

    /// # Safety
    ///
    /// `room` bytes at `address` must be writable by the processor.
    #[inline(always)]
    pub(super) unsafe fn try_receive(
        &mut self,
        pattern: &Pattern,
        address: u64,
        room: u64,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) -> Option<Report> {
        if !self.receives.is_empty() || !self.messages.is_empty() {
            return None;
        }
        let peer = match PeerId(pattern.sender) {
            PeerId::NOBODY => {
                self.turn_left = self.turn_left.checked_sub(usize::from(cx.links.len() > 1))?;
                self.last_sender
            }
            sender => sender.index(),
        };
        let entry = cx.links.get_mut(peer)?;
        let (sender, link) = (entry.id, entry.active_ring()?);
        // A protocol error can be ignored here, because it is found again when the link is next read.
        let record = link.peek().ok()??;
        let (tag, length) = (record.tag, record.length as u64);
        if !record.is_tagged() || length > room || !pattern.accepts(Label { tag, sender: sender.0 }) {
            return None;
        }
        let holdings = budgets.of(peer)?;
        holdings.admit(Account::Tagged, length).ok()?;
        // SAFETY: it fits the room that the caller vouches for.
        unsafe { record.copy_to(address as *mut u8) };
        link.advance(length as usize);
        entry.counted.own.count(Path::Inline, false, length);
        entry.was_heard = true;
        if let Some(amount) = holdings.release(Account::Tagged, length) {
            post_credit(peer, Account::Tagged, amount, cx);
        }
        Some(Report::received(length, Path::Inline, sender, tag))
    }

    /// Delivers the message at the head of a link, if its receive is waiting and can take it at once. After `Unmatched`
    /// the message is still in the link.
    #[inline(always)]
    pub(super) fn read_record(
        &mut self,
        peer: PeerIndex,
        budgets: &mut Budgets,
        cx: &mut Cx,
    ) -> Result<Read> {
        let entry = &mut cx.links[peer];
        let (sender, Some(link)) = (entry.id, entry.link()) else { return Ok(Read::Nothing) };
        let record = match link.peek()? {
            None => return Ok(Read::Nothing),
            Some(Incoming::Frame) => return Ok(Read::Frame),
            Some(Incoming::Tagged(record)) => record,
        };
        let (tag, length) = (record.tag, record.length as u64);
        let can_take_it = |(_, posted): &(_, &Posted)| {
            posted.local.is_bare_host_range() && posted.dependency == 0 && length <= posted.local.length
        };
        let found = self.receives.find(Label { tag, sender: sender.0 }).filter(can_take_it);
        let (Some((spot, posted)), Some(holdings)) = (found, budgets.of(peer)) else {
            return Ok(Read::Unmatched);
        };
        holdings.admit(Account::Tagged, length)?;
        // SAFETY: the pending receive holds host memory of at least that length.
        unsafe { record.copy_to(posted.local.address as *mut u8) };
        link.expect_to_send();
        link.advance(length as usize);
        let path = link.inline_path();
        entry.counted.own.count(path, false, length);
        cx.requests.finish(posted.request, Ok(Report::received(length, path, sender, tag)));
        self.receives.remove_without_drop(spot);
        (self.last_sender, self.turn_left) = (peer, RECORDS_PER_TURN);
        if let Some(amount) = holdings.release(Account::Tagged, length) {
            post_credit(peer, Account::Tagged, amount, cx);
        }
        Ok(if self.receives.is_empty() { Read::NoReceiveLeft } else { Read::Delivered })
    }

    #[inline(always)]
    pub(super) fn post(&mut self, pattern: Pattern, posted: impl FnOnce() -> Posted) {
        self.receives.push_with(pattern, posted);
    }

    pub(super) fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    pub(super) fn take_receive(&mut self, label: Label) -> Option<Posted> {
        self.receives.take(label)
    }

    pub(super) fn remove_receive(&mut self, request: RequestKey) -> Option<Posted> {
        self.receives.remove_if(Posted::name_of(request), |_| true)
    }

    /// Removes a receive that follows a stream, unless it has matched. Its request's key may have been reused since.
    pub(super) fn remove_dependent_receive(
        &mut self,
        request: RequestKey,
        dependency: u64,
    ) -> Option<Posted> {
        self.receives.remove_if(Posted::name_of(request), |posted| posted.dependency == dependency)
    }

    pub(super) fn remove_receives_from(&mut self, sender: PeerId) -> Vec<Posted> {
        self.receives.remove_from(sender.0)
    }

    pub(super) fn remove_all_receives(&mut self) -> Vec<Posted> {
        self.receives.remove_all()
    }

    pub(super) fn keep_message(&mut self, label: Label, arrival: Arrival) {
        self.messages.push(label, arrival);
    }

    #[inline]
    pub(super) fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }

    pub(super) fn peek_message(&mut self, pattern: Pattern) -> Option<&Arrival> {
        self.messages.peek(pattern)
    }

    pub(super) fn take_message(&mut self, pattern: Pattern) -> Option<Arrival> {
        self.messages.take(pattern)
    }

    pub(super) fn has_offer(&mut self, sender: PeerId, offer: u64) -> bool {
        self.messages.update((sender.0, offer), |_| ()).is_some()
    }

    /// Gives a waiting message another payload in place of its offer, which is returned.
    pub(super) fn replace_offer(&mut self, sender: PeerId, offer: u64, payload: Payload) -> Option<Payload> {
        self.messages.update((sender.0, offer), |arrival| std::mem::replace(&mut arrival.payload, payload))
    }

    pub(super) fn stop_awaiting_supply(&mut self, sender: PeerId, offer: u64) {
        self.messages.update((sender.0, offer), |arrival| arrival.awaits_supply = false);
    }

    pub(super) fn remove_offer(&mut self, sender: PeerId, offer: u64) -> Option<Arrival> {
        self.messages.remove((sender.0, offer))
    }

    pub(super) fn retain_messages_from(&mut self, sender: PeerId, keep: impl FnMut(&mut Arrival) -> bool) {
        self.messages.retain_from(sender.0, keep);
    }

    pub(super) fn clear_messages(&mut self) {
        self.messages = Messages::default();
    }
}
