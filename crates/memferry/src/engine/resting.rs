//! Leaving idle links out of the polling, so that a thousand of them cost an active one nothing.
//!
//! A link that rests is armed. Its next record makes a descriptor ready, which brings it back.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::{Engine, Peer};
use crate::link::{Link, Medium};

/// Polling this many costs less than the system calls with which one is brought back.
const FEW: usize = 8;
/// A link rests after one or two such periods with no traffic.
const PERIOD: Duration = Duration::from_millis(50);
const VISITS_PER_CLOCK_READING: usize = 1 << 12;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Polling {
    /// It has no link, or one that cannot be trusted.
    #[default]
    Never,
    Active,
    /// Still polled, but nothing has happened in this period.
    Idle,
    Resting,
}

pub(super) struct Roster {
    /// The links that are active or idle.
    pub(super) polled: Vec<Peer>,
    pub(super) resting: usize,
    visits: usize,
    period_began: Instant,
}

impl Roster {
    pub(super) fn new() -> Self {
        Self { polled: Vec::new(), resting: 0, visits: 0, period_began: Instant::now() }
    }
}

impl Engine {
    /// Those whose link is read, sooner or later.
    pub(super) fn linked(&self) -> Vec<Peer> {
        self.connections.iter().filter(|(_, it)| it.polling != Polling::Never).map(|(peer, _)| peer).collect()
    }

    pub(super) fn start_polling(&mut self, peer: Peer) {
        self.connections[peer].polling = Polling::Active;
        self.roster.polled.push(peer);
        self.network.look_next_time();
        // The link is not armed, so nobody would ring for what arrives on it.
        self.attention.left_over = true;
    }

    pub(super) fn stop_polling(&mut self, peer: Peer) {
        self.rouse(peer);
        self.connections[peer].polling = Polling::Never;
        self.roster.polled.retain(|&polled| polled != peer);
    }

    /// Something is happening on this connection.
    #[inline]
    pub(super) fn rouse(&mut self, peer: Peer) {
        let connection = &mut self.connections[peer];
        match connection.polling {
            Polling::Never | Polling::Active => {}
            Polling::Idle => connection.polling = Polling::Active,
            Polling::Resting => {
                connection.shm().into_iter().for_each(|link| self.network.unwatch(&link.socket));
                self.roster.resting -= 1;
                self.start_polling(peer);
            }
        }
    }

    /// A card does not say which of its queues has news.
    pub(super) fn rouse_rdma_links(&mut self) {
        for index in 0..if self.roster.resting > 0 { self.network.peers.len() } else { 0 } {
            let peer = self.network.peers[index];
            let connection = &mut self.connections[peer];
            if connection.polling == Polling::Resting && connection.tcp().is_some_and(|link| !link.may_rest())
            {
                self.rouse(peer);
            }
        }
    }

    /// After a whole round of polling.
    #[inline]
    pub(super) fn rest_idle_links(&mut self) {
        let roster = &mut self.roster;
        if roster.polled.len() + roster.resting > FEW {
            roster.visits += roster.polled.len();
            if roster.visits > VISITS_PER_CLOCK_READING {
                self.end_period_if_due();
            }
        }
    }

    #[cold]
    fn end_period_if_due(&mut self) {
        self.roster.visits = 0;
        if self.roster.period_began.elapsed() < PERIOD {
            return;
        }
        let working: FxHashSet<_> = self.jobs.values().map(|job| job.peer).collect();
        for peer in std::mem::take(&mut self.roster.polled) {
            let is_idle = self.connections[peer].polling == Polling::Idle && !working.contains(&peer);
            if is_idle && self.prepare_to_rest(peer) {
                self.connections[peer].polling = Polling::Resting;
                self.roster.resting += 1;
            } else {
                self.connections[peer].polling = Polling::Idle;
                self.roster.polled.push(peer);
            }
        }
        self.roster.period_began = Instant::now();
    }

    /// Says whether whatever happens next on the link will be announced.
    fn prepare_to_rest(&mut self, peer: Peer) -> bool {
        let connection = &mut self.connections[peer];
        if connection.ending.is_some() || !connection.outbox.is_empty() || connection.is_setting_up() {
            return false;
        }
        match &mut connection.link {
            // The service thread hears the doorbell too, but a thread that catches up cannot wait for that.
            Some(Link { medium: Medium::Shm(link), .. }) => {
                link.may_rest() && self.network.watch_doorbell(peer, &link.socket).is_ok()
            }
            Some(Link { medium: Medium::Tcp(link), .. }) => link.may_rest(),
            None => false,
        }
    }
}
