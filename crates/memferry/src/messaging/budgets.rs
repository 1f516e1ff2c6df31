//! Counting what we hold for each sender, and giving it credit as the application takes that.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::{Arrival, Payload};
use crate::cx::Cx;
use crate::error::Result;
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::budget::{Account, Holdings, OVERHEAD};
use crate::protocol::frame::Frame;

/// We keep up to this many times the `receive_budget` for all departed peers together. That is as much as for one
/// connected peer, which has a budget for each account.
const DEPARTED_BUDGETS: u64 = Account::ALL.len() as u64;
/// The limit for departed peers is at least this, however small the `receive_budget` is.
const MIN_DEPARTED_LIMIT: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Budgets {
    connected: PeerTable<Holdings>,
    /// What we still hold for each peer that has left, and for them all.
    departed: BTreeMap<PeerId, u64>,
    departed_total: u64,
    /// Set by `lend_credit`. The messages of departed peers are then never dropped.
    keeps_everything: bool,
}

impl Budgets {
    pub(super) fn add_peer(&mut self, peer: PeerIndex, budget: u64) {
        self.connected[peer] = Holdings::new(budget);
    }

    #[inline(always)]
    pub(super) fn of(&mut self, peer: PeerIndex) -> Option<&mut Holdings> {
        self.connected.get_mut(peer)
    }

    /// Fails if the peer sends more than it was allowed to.
    pub(super) fn admit(&mut self, peer: PeerIndex, account: Account, bytes: u64) -> Result<()> {
        self.connected[peer].admit(account, bytes)
    }

    /// The application has taken something that was admitted.
    #[inline]
    pub(super) fn release(&mut self, sender: PeerId, account: Account, bytes: u64, cx: &mut Cx) {
        if !self.departed.is_empty() && self.release_departed(sender, bytes) {
            return;
        }
        if let Some(peer) = cx.links.find(sender)
            && let Some(amount) = self.connected[peer].release(account, bytes)
        {
            post_credit(peer, account, amount, cx);
        }
    }

    /// Lets every peer go on sending tagged messages and writes, however many of them we hold.
    pub(super) fn lend_credit(&mut self, cx: &mut Cx) {
        self.keeps_everything = true;
        for (peer, holdings) in self.connected.iter_mut() {
            for account in [Account::Tagged, Account::Bytes] {
                if let Some(amount) = holdings.lend_credit(account) {
                    post_credit(peer, account, amount, cx);
                }
            }
        }
    }

    /// Counts the envelope of an offer, which is a message without its payload. Fails if the peer has too many open.
    pub(super) fn admit_envelope(&mut self, peer: PeerIndex, account: Account) -> Result<()> {
        self.connected[peer].admit_envelope(account)
    }

    pub(super) fn release_envelope(&mut self, sender: PeerId, account: Account, cx: &Cx) {
        if let Some(peer) = cx.links.find(sender) {
            self.connected[peer].release_envelope(account);
        }
    }

    pub(super) fn admit_tagged(&mut self, peer: PeerIndex, payload: &Payload) -> Result<()> {
        match payload.inline_length() {
            Some(length) => self.admit(peer, Account::Tagged, length),
            None => self.admit_envelope(peer, Account::Tagged),
        }
    }

    pub(super) fn release_tagged(&mut self, arrival: &Arrival, cx: &mut Cx) {
        match arrival.payload.inline_length() {
            Some(length) => self.release(arrival.peer, Account::Tagged, length, cx),
            None if arrival.is_lost() && self.release_departed(arrival.peer, 0) => {}
            None => self.release_envelope(arrival.peer, Account::Tagged, cx),
        }
    }

    pub(super) fn release_active(&mut self, arrival: &Arrival, cx: &mut Cx) {
        self.release(arrival.peer, Account::Active, arrival.active_size(), cx);
    }

    /// Returns whether the sender is among the departed.
    fn release_departed(&mut self, sender: PeerId, bytes: u64) -> bool {
        let Entry::Occupied(mut held) = self.departed.entry(sender) else { return false };
        let amount = (bytes + OVERHEAD).min(*held.get());
        self.departed_total -= amount;
        *held.get_mut() -= amount;
        if *held.get() == 0 {
            held.remove();
        }
        true
    }

    /// Moves a peer to the departed, if we still hold anything for it. `extra` is what we hold outside its budget.
    pub(super) fn remove_peer(&mut self, sender: PeerId, extra: u64) {
        let held = self.connected.remove(sender.index()).held() + extra;
        if held > 0 {
            self.departed.insert(sender, held);
            self.departed_total += held;
        }
    }

    /// If we keep too much for departed peers, returns the one that connected first and the bytes kept for it, which
    /// the caller must drop. The `latest` to leave is spared, so that a peer's leaving never drops its own unread
    /// messages.
    pub(super) fn evict_departed(&mut self, latest: PeerId, budget: u64) -> Option<(PeerId, u64)> {
        if self.keeps_everything
            || self.departed_total <= budget.saturating_mul(DEPARTED_BUDGETS).max(MIN_DEPARTED_LIMIT)
        {
            return None;
        }
        let oldest = *self.departed.keys().find(|&&sender| sender != latest)?;
        let held = self.departed.remove(&oldest)?;
        self.departed_total -= held;
        Some((oldest, held))
    }
}

#[cold]
pub(super) fn post_credit(peer: PeerIndex, account: Account, amount: u64, cx: &mut Cx) {
    cx.post(peer, &Frame::Credit { account, amount });
}
