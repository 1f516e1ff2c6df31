//! Credit-based flow control, which bounds what a worker buffers from one peer until its application takes it.
//!
//! The sender spends an allowance, and the receiver credits it back as its application takes messages. Each kind of
//! traffic has its own account, so that a flood of one kind blocks no other.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::Result;

/// The bytes charged for each buffered item, on top of its payload.
pub(crate) const OVERHEAD: u64 = 256;

/// A sender may always have this many unsettled offers of each kind, however small the budget is.
const MIN_OFFERS: u64 = 1 << 17;
/// The limit on unread answers is at least this, which is more than a peer's offers and operations can cause.
const MIN_UNREAD_ANSWERS: u64 = 128 << 20;

/// The most unsettled offers that a sender may have on each account. The receiver holds an envelope for each.
pub(crate) fn max_offers(budget: u64) -> u64 {
    (budget / OVERHEAD).max(MIN_OFFERS)
}

/// Fails if a peer goes on sending while we hold this many bytes of answers that it has not read.
pub(crate) fn check_unread_answers(bytes: u64, budget: u64) -> Result<()> {
    if bytes <= budget.saturating_mul(2).max(MIN_UNREAD_ANSWERS) {
        return Ok(());
    }
    Err(Error::protocol(&format!(
        "it keeps asking while {bytes} bytes of answers wait for it to read them; the limit is twice the receive_budget"
    )))
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Account {
    /// Over budget, tagged messages and byte-stream writes are still announced, up to `max_offers`, but their payloads
    /// stay with the sender.
    Tagged,
    Bytes,
    /// Over budget, active messages and notifications are not sent at all until credit returns.
    Active,
    Notifications,
}

impl Account {
    pub(crate) const ALL: [Self; 4] = [Self::Tagged, Self::Bytes, Self::Active, Self::Notifications];

    pub(crate) fn name(self) -> &'static str {
        ["messages", "writes", "active messages", "notifications"][self as usize]
    }
}

/// The bytes that the sender may still spend on each account. The last item may overdraw, so that no item is too large
/// ever to be sent.
#[derive(Default)]
pub(crate) struct Allowance([i64; 4]);

impl Allowance {
    pub(crate) fn new(budget: u64) -> Self {
        Self([budget.try_into().unwrap_or(i64::MAX); 4])
    }

    #[inline]
    pub(crate) fn has_room(&self, account: Account) -> bool {
        self.0[account as usize] > 0
    }

    pub(crate) fn exceeds(&self, account: Account, bytes: u64) -> bool {
        u64::try_from(self.0[account as usize]).is_ok_and(|left| left > bytes)
    }

    #[inline]
    pub(crate) fn spend(&mut self, account: Account, bytes: u64) {
        self.0[account as usize] -= (bytes + OVERHEAD) as i64;
    }

    pub(crate) fn credit(&mut self, account: Account, amount: u64) {
        self.0[account as usize] = self.0[account as usize].saturating_add_unsigned(amount);
    }
}

/// The receiver's record of what it buffers from one peer, and of the credit that it owes.
#[derive(Default)]
pub(crate) struct Holdings {
    /// What the sender's allowance will be once every credit that we sent has reached it.
    allowance: Allowance,
    uncredited: [u64; 4],
    /// The credit that was given beyond the budget. The first bytes to be released pay it back.
    lent: [u64; 4],
    credit_threshold: u64,
    budget: i64,
    /// The offers that wait for the application.
    envelopes: [u64; 4],
}

impl Holdings {
    pub(crate) fn new(budget: u64) -> Self {
        let allowance = Allowance::new(budget);
        Self {
            budget: allowance.0[0],
            allowance,
            uncredited: [0; 4],
            lent: [0; 4],
            credit_threshold: budget / 4,
            envelopes: [0; 4],
        }
    }

    #[inline]
    pub(crate) fn admit(&mut self, account: Account, bytes: u64) -> Result<()> {
        if !self.allowance.has_room(account) {
            return Err(Error::protocol("it sends more than the receive_budget allows"));
        }
        self.allowance.spend(account, bytes);
        Ok(())
    }

    pub(crate) fn admit_envelope(&mut self, account: Account) -> Result<()> {
        if self.envelopes[account as usize] == max_offers(self.budget.unsigned_abs()) {
            return Err(Error::protocol("it offers more messages than the receive_budget allows"));
        }
        self.envelopes[account as usize] += 1;
        Ok(())
    }

    pub(crate) fn release_envelope(&mut self, account: Account) {
        self.envelopes[account as usize] = self.envelopes[account as usize].saturating_sub(1);
    }

    /// The bytes admitted and not yet released, summed over all accounts.
    pub(crate) fn held(&self) -> u64 {
        let spent = |account: usize| self.budget.saturating_sub(self.allowance.0[account]).unsigned_abs();
        let held = |account| (spent(account) + self.lent[account]).saturating_sub(self.uncredited[account]);
        (0..Account::ALL.len()).map(held).sum()
    }

    /// Restores the sender's whole allowance if it has spent half, whatever we still hold. Returns the credit to send.
    pub(crate) fn lend_credit(&mut self, account: Account) -> Option<u64> {
        let allowance = self.allowance.0[account as usize];
        let amount = (allowance < self.budget && allowance <= self.budget / 2)
            .then(|| self.budget.abs_diff(allowance))?;
        self.lent[account as usize] += amount;
        self.allowance.credit(account, amount);
        Some(amount)
    }

    /// Records that the application has taken an admitted item. Returns the credit to send, once enough has built up.
    #[inline]
    pub(crate) fn release(&mut self, account: Account, bytes: u64) -> Option<u64> {
        let uncredited = &mut self.uncredited[account as usize];
        *uncredited += bytes + OVERHEAD;
        let released = (*uncredited >= self.credit_threshold).then(|| std::mem::take(uncredited))?;
        let repaid = released.min(self.lent[account as usize]);
        self.lent[account as usize] -= repaid;
        self.allowance.credit(account, released - repaid);
        (released > repaid).then_some(released - repaid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_that_was_lent_is_paid_back_before_any_other_is_given() {
        const ITEM: u64 = 1024;
        let mut holdings = Holdings::new(4 * ITEM);
        let admit = |holdings: &mut Holdings| holdings.admit(Account::Tagged, ITEM - OVERHEAD).unwrap();
        admit(&mut holdings);
        assert_eq!(holdings.lend_credit(Account::Tagged), None, "less than half is spent");
        (0..2).for_each(|_| admit(&mut holdings));
        assert_eq!(holdings.lend_credit(Account::Tagged), Some(3 * ITEM));
        (0..2).for_each(|_| admit(&mut holdings));
        assert_eq!(holdings.held(), 5 * ITEM);

        let credits = [(); 5].map(|()| holdings.release(Account::Tagged, ITEM - OVERHEAD));
        assert_eq!(credits, [None, None, None, Some(ITEM), Some(ITEM)]);
        assert_eq!(holdings.held(), 0);
    }
}
