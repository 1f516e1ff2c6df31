//! Credit-based flow control, which bounds what a worker buffers from one peer until its application takes it.
//!
//! The sender spends an allowance, and the receiver credits it back as its application takes messages. Each kind of
//! traffic has its own account, so that a flood of one kind blocks no other.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::Result;

/// The bytes charged for each buffered item, on top of its payload.
pub(crate) const OVERHEAD: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Account {
    /// Over budget, tagged messages and byte-stream writes are still announced, but their payloads stay with the
    /// sender.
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
    credit_threshold: u64,
    budget: i64,
}

impl Holdings {
    pub(crate) fn new(budget: u64) -> Self {
        let allowance = Allowance::new(budget);
        Self { budget: allowance.0[0], allowance, uncredited: [0; 4], credit_threshold: budget / 4 }
    }

    #[inline]
    pub(crate) fn admit(&mut self, account: Account, bytes: u64) -> Result<()> {
        if !self.allowance.has_room(account) {
            return Err(Error::protocol("it sends more than the receive_budget allows"));
        }
        self.allowance.spend(account, bytes);
        Ok(())
    }

    /// The bytes admitted and not yet released, summed over all accounts.
    pub(crate) fn held(&self) -> u64 {
        let spent = |account: usize| self.budget.saturating_sub(self.allowance.0[account]).unsigned_abs();
        (0..Account::ALL.len()).map(|account| spent(account).saturating_sub(self.uncredited[account])).sum()
    }

    /// Records that the application has taken an admitted item. Returns the credit to send, once enough has built up.
    #[inline]
    pub(crate) fn release(&mut self, account: Account, bytes: u64) -> Option<u64> {
        let uncredited = &mut self.uncredited[account as usize];
        *uncredited += bytes + OVERHEAD;
        let amount = (*uncredited >= self.credit_threshold).then(|| std::mem::take(uncredited))?;
        self.allowance.credit(account, amount);
        Some(amount)
    }
}
