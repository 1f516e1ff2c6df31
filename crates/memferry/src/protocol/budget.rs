//! How much a worker holds for one peer of what its application has not taken.
//!
//! The sender spends an allowance, and the receiver credits it back as its application takes things. Each kind of
//! traffic has an account of its own, so that a flood of one kind holds up no other.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::Result;

/// What holding anything costs, beside its bytes.
pub(crate) const OVERHEAD: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Account {
    /// Past the budget, these two leave their payloads with the sender.
    Tagged,
    Bytes,
    /// These two wait there whole.
    Active,
    Notifications,
}

impl Account {
    pub(crate) const ALL: [Self; 4] = [Self::Tagged, Self::Bytes, Self::Active, Self::Notifications];

    pub(crate) fn name(self) -> &'static str {
        ["messages", "writes", "active messages", "notifications"][self as usize]
    }
}

/// What the sender may still spend. The last thing may overdraw it, so that nothing is too large ever to go.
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

/// The receiver's side.
#[derive(Default)]
pub(crate) struct Holdings {
    /// The sender's, once it has had every credit.
    allowance: Allowance,
    uncredited: [u64; 4],
    worth_crediting: u64,
    budget: i64,
}

impl Holdings {
    pub(crate) fn new(budget: u64) -> Self {
        let allowance = Allowance::new(budget);
        Self { budget: allowance.0[0], allowance, uncredited: [0; 4], worth_crediting: budget / 4 }
    }

    #[inline]
    pub(crate) fn admit(&mut self, account: Account, bytes: u64) -> Result<()> {
        if !self.allowance.has_room(account) {
            return Err(Error::protocol("it sends more than the receive_budget allows"));
        }
        self.allowance.spend(account, bytes);
        Ok(())
    }

    /// What has been admitted and not released, on all accounts together.
    pub(crate) fn held(&self) -> u64 {
        let spent = |account: usize| self.budget.saturating_sub(self.allowance.0[account]).unsigned_abs();
        (0..Account::ALL.len()).map(|account| spent(account).saturating_sub(self.uncredited[account])).sum()
    }

    /// The application has taken something that was admitted. This gives the credit to send, if one is due.
    #[inline]
    pub(crate) fn release(&mut self, account: Account, bytes: u64) -> Option<u64> {
        let uncredited = &mut self.uncredited[account as usize];
        *uncredited += bytes + OVERHEAD;
        let amount = (*uncredited >= self.worth_crediting).then(|| std::mem::take(uncredited))?;
        self.allowance.credit(account, amount);
        Some(amount)
    }
}
