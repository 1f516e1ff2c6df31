//! Slowing down for a peer whose application does not take what we send.
//!
//! Past the budget, tagged messages and writes leave their payloads with us, and so still go. Active messages and
//! notifications wait here whole.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::sender::Queued;
use crate::protocol::budget::{Account, Allowance};
use crate::requests::RequestKey;

/// Slowing a sender is routine. One that gets no credit for this long is told why it waits.
const STALL: Duration = Duration::from_secs(2);
const HELD_ACCOUNTS: [Account; 2] = [Account::Active, Account::Notifications];

/// The sender's side of a connection's budget.
#[derive(Default)]
pub(super) struct Throttle {
    pub(super) allowance: Allowance,
    /// What waits for credit on each of `HELD_ACCOUNTS`, and the flushes behind that.
    held: [VecDeque<Queued>; 2],
    /// The flushes that are in both queues.
    doubled: FxHashSet<RequestKey>,
    stalled_since: Option<Instant>,
    has_warned: bool,
}

impl Throttle {
    /// Gives back what may go now, and keeps what may not.
    pub(super) fn pass_or_hold(&mut self, queued: Queued) -> Option<Queued> {
        if let Queued::Flush(request) = queued
            && self.held.iter().all(|queue| !queue.is_empty())
        {
            self.doubled.insert(request);
            self.held.iter_mut().for_each(|queue| queue.push_back(Queued::Flush(request)));
            return None;
        }
        let must_wait = |(account, queue): &(Account, &mut VecDeque<_>)| match queued.account() {
            None => !queue.is_empty(),
            Some(own) => own == *account && !(queue.is_empty() && self.allowance.has_room(own)),
        };
        let Some((_, queue)) = HELD_ACCOUNTS.into_iter().zip(&mut self.held).find(must_wait) else {
            return Some(queued);
        };
        queue.push_back(queued);
        None
    }

    /// Takes the next held item that has its credit.
    #[inline]
    pub(super) fn release(&mut self) -> Option<Queued> {
        let may_go =
            |next: &mut Queued| next.account().is_none_or(|account| self.allowance.has_room(account));
        loop {
            let next = self.held.iter_mut().find_map(|queue| queue.pop_front_if(may_go))?;
            if !is_first_of_two(&mut self.doubled, &next) {
                return Some(next);
            }
        }
    }

    pub(super) fn release_all(&mut self) -> impl Iterator<Item = Queued> {
        self.held.iter_mut().flat_map(std::mem::take).filter(|next| !is_first_of_two(&mut self.doubled, next))
    }

    pub(super) fn holds_any(&self) -> bool {
        self.held.iter().any(|queue| !queue.is_empty())
    }

    pub(super) fn queues(&mut self) -> impl Iterator<Item = &mut VecDeque<Queued>> {
        self.held.iter_mut()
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
        Account::ALL.into_iter().find(|&account| !self.allowance.has_room(account))
    }
}

/// A flush that is in both queues goes only when the second of them lets it.
fn is_first_of_two(doubled: &mut FxHashSet<RequestKey>, queued: &Queued) -> bool {
    matches!(queued, Queued::Flush(request) if doubled.remove(request))
}
