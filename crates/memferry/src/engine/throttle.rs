//! Slowing down for a peer whose application does not take what we send, and letting peers know when ours has.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::outbox::Outgoing;
use super::{Engine, Peer, PeerId, RequestKey};
use crate::protocol::budget::{Account, Allowance};
use crate::protocol::frame::Frame;

/// Slowing a sender is routine. One that gets no credit for this long is told why it waits.
const STALL: Duration = Duration::from_secs(2);
const HELD_ACCOUNTS: [Account; 2] = [Account::Active, Account::Notifications];

/// The sender's side of a connection's budget.
#[derive(Default)]
pub(super) struct Throttle {
    pub(super) allowance: Allowance,
    /// What waits for credit on each of `HELD_ACCOUNTS`, and the flushes behind that.
    pub(super) held: [VecDeque<Outgoing>; 2],
    /// The flushes that are in both.
    doubled: FxHashSet<RequestKey>,
    stalled_since: Option<Instant>,
    has_warned: bool,
}

impl Throttle {
    /// Gives back what may go now.
    pub(super) fn pass_or_hold(&mut self, outgoing: Outgoing) -> Option<Outgoing> {
        if let Outgoing::Flush(request) = outgoing
            && self.held.iter().all(|queue| !queue.is_empty())
        {
            self.doubled.insert(request);
            self.held.iter_mut().for_each(|queue| queue.push_back(Outgoing::Flush(request)));
            return None;
        }
        let must_wait = |(account, queue): &(Account, &mut VecDeque<_>)| match outgoing {
            Outgoing::Flush(_) => !queue.is_empty(),
            _ => {
                outgoing.account() == Some(*account)
                    && !(queue.is_empty() && self.allowance.has_room(*account))
            }
        };
        let Some((_, queue)) = HELD_ACCOUNTS.into_iter().zip(&mut self.held).find(must_wait) else {
            return Some(outgoing);
        };
        queue.push_back(outgoing);
        None
    }

    /// The next that need wait no longer.
    #[inline]
    pub(super) fn release(&mut self) -> Option<Outgoing> {
        let may_go =
            |next: &mut Outgoing| next.account().is_none_or(|account| self.allowance.has_room(account));
        loop {
            let next = self.held.iter_mut().find_map(|queue| queue.pop_front_if(may_go))?;
            if !is_first_of_two(&mut self.doubled, &next) {
                return Some(next);
            }
        }
    }

    pub(super) fn release_all(&mut self) -> impl Iterator<Item = Outgoing> {
        self.held.iter_mut().flat_map(std::mem::take).filter(|next| !is_first_of_two(&mut self.doubled, next))
    }
}

fn is_first_of_two(doubled: &mut FxHashSet<RequestKey>, outgoing: &Outgoing) -> bool {
    matches!(outgoing, Outgoing::Flush(request) if doubled.remove(request))
}

impl Engine {
    /// Credit may have come that nobody has looked at. Going without would make a small send wait for its receive.
    pub(super) fn look_for_credit(&mut self, peer: Peer, account: Account) {
        if !self.connections[peer].throttle.allowance.has_room(account) {
            self.read_link_now(peer);
        }
    }

    pub(super) fn spend(&mut self, peer: Peer, account: Account, bytes: u64) {
        self.connections[peer].throttle.allowance.spend(account, bytes);
    }

    pub(super) fn note_stall(&mut self, peer: Peer) {
        let throttle = &mut self.connections[peer].throttle;
        if throttle.stalled_since.is_none() && !throttle.has_warned {
            throttle.stalled_since = Some(Instant::now());
            self.schedule_sweep();
        }
    }

    pub(super) fn on_credit(&mut self, peer: Peer, account: Account, amount: u64) {
        let throttle = &mut self.connections[peer].throttle;
        throttle.allowance.credit(account, amount);
        if Account::ALL.iter().all(|&account| throttle.allowance.has_room(account)) {
            throttle.stalled_since = None;
        }
        self.flush_outbox(peer);
    }

    /// Says whether any may yet need a warning.
    pub(super) fn sweep_stalls(&mut self) -> bool {
        let mut any_left = false;
        for (_, connection) in &mut self.connections {
            let throttle = &mut connection.throttle;
            if throttle.stalled_since.take_if(|since| since.elapsed() >= STALL).is_some()
                && (!connection.offers.is_empty() || throttle.held.iter().any(|queue| !queue.is_empty()))
                && let Some(account) = Account::ALL.into_iter().find(|&it| !throttle.allowance.has_room(it))
            {
                throttle.has_warned = true;
                log!(
                    WARN,
                    "Endpoint({}) holds its whole receive_budget of our {}, so further ones stay pending until its \
                     application takes them",
                    connection.id.serial(),
                    account.name(),
                );
            }
            any_left |= throttle.stalled_since.is_some();
        }
        any_left
    }

    /// Our application has taken this from the sender.
    #[inline]
    pub(super) fn release_budget(&mut self, sender: PeerId, account: Account, bytes: u64) {
        if let Some(connection) = self.connections.get_mut(sender.index()).filter(|it| it.id == sender)
            && let Some(amount) = connection.holdings.release(account, bytes)
        {
            self.post_credit(sender.index(), account, amount);
        }
    }

    #[cold]
    pub(super) fn post_credit(&mut self, peer: Peer, account: Account, amount: u64) {
        self.post(peer, &Frame::Credit { account, amount });
    }
}
