//! Slowing down for a peer whose application does not take what we send.
//!
//! Past the budget, tagged messages and writes still go, but as offers, until the peer has as many open offers as it
//! allows. Active messages and notifications are held here until there is credit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::sender::Queued;
use crate::protocol::budget::{Account, Allowance, max_offers};
use crate::protocol::numbered_queue::NumberedQueue;

/// Throttling is routine, so a warning is logged only once no credit has come for this long.
const STALL: Duration = Duration::from_secs(2);

/// The sender's side of a connection's budget.
#[derive(Default)]
pub(super) struct Throttle {
    pub(super) allowance: Allowance,
    /// How many more offers may be open on each account.
    offers_left: [u64; 4],
    /// What waits for room on each account.
    held: [NumberedQueue<Queued>; 4],
    /// The flushes that wait for something in `held`, with their numbers.
    flushes: VecDeque<(u64, Queued)>,
    stalled_since: Option<Instant>,
    has_warned: bool,
}

impl Throttle {
    pub(super) fn new(budget: u64) -> Self {
        Self { allowance: Allowance::new(budget), offers_left: [max_offers(budget); 4], ..Self::default() }
    }

    fn may_send(&self, account: Account) -> bool {
        let can_be_announced = matches!(account, Account::Tagged | Account::Bytes);
        self.offers_left[account as usize] > 0 && (can_be_announced || self.allowance.has_room(account))
    }

    /// Returns the item if it may be sent now, and otherwise holds it.
    pub(super) fn pass_or_hold(&mut self, number: u64, queued: Queued) -> Option<Queued> {
        match queued.account() {
            Some(account) if self.holds(account) || !self.may_send(account) => {
                self.held[account as usize].push(number, queued)
            }
            None if self.holds_any() => self.flushes.push_back((number, queued)),
            _ => return Some(queued),
        }
        None
    }

    /// Takes the next held item that may go.
    #[inline]
    pub(super) fn release(&mut self) -> Option<Queued> {
        let is_due = |(number, _): &mut (u64, Queued)| {
            self.held.iter().filter_map(NumberedQueue::front).all(|(held, _)| held > *number)
        };
        let (_, next) = self.flushes.pop_front_if(is_due).or_else(|| {
            let account = Account::ALL.into_iter().find(|&it| self.holds(it) && self.may_send(it))?;
            self.held[account as usize].pop()
        })?;
        Some(next)
    }

    pub(super) fn release_all(&mut self) -> impl Iterator<Item = Queued> {
        let held = self.held.iter_mut().flat_map(|queue| std::iter::from_fn(|| queue.pop()));
        held.chain(self.flushes.drain(..)).map(|(_, queued)| queued)
    }

    /// Takes back the held message or notification with this number.
    pub(super) fn remove(&mut self, number: u64) -> Option<Queued> {
        self.held.iter_mut().find_map(|queue| queue.remove(number))
    }

    #[inline]
    pub(super) fn holds(&self, account: Account) -> bool {
        !self.held[account as usize].is_empty()
    }

    pub(super) fn holds_any(&self) -> bool {
        !self.flushes.is_empty() || Account::ALL.into_iter().any(|account| self.holds(account))
    }

    pub(super) fn open_offer(&mut self, account: Account) {
        self.offers_left[account as usize] -= 1;
    }

    pub(super) fn settle_offer(&mut self, account: Account) {
        self.offers_left[account as usize] += 1;
    }

    pub(super) fn credit(&mut self, account: Account, amount: u64) {
        self.allowance.credit(account, amount);
        if self.exhausted().is_none() {
            self.stalled_since = None;
        }
    }

    /// Something waits for credit. Returns whether that is the start of a stall, which may need a warning.
    pub(super) fn note_stall(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let is_new = self.stalled_since.is_none() && !self.has_warned;
        if is_new {
            self.stalled_since = Some(now());
        }
        is_new
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.stalled_since.is_some()
    }

    /// The account to warn of, once in the life of the connection. `has_offers` says whether any send is pending.
    pub(super) fn take_warning(&mut self, now: Instant, has_offers: bool) -> Option<Account> {
        self.stalled_since.take_if(|since| now - *since >= STALL)?;
        let account = self.exhausted().filter(|_| has_offers || self.holds_any());
        self.has_warned = account.is_some();
        account
    }

    fn exhausted(&self) -> Option<Account> {
        Account::ALL.into_iter().find(|&account| !self.allowance.has_room(account) || !self.may_send(account))
    }
}
