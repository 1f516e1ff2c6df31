//! Finding out which TCP sockets, network cards and resting links are ready.
//!
//! They have a poller of their own, which whoever drives the worker asks. The service thread hears of it only while
//! the links are armed, so a message to an application that is polling wakes nobody.

use std::sync::Arc;

use memferry_verbs::Device;

use super::resting::Roster;
use super::service::Token;
use super::{Engine, Peer};
use crate::error::Result;
use crate::sys::poll::Poller;
use crate::sys::socket::Socket;

/// Asking is a system call, which would slow the rings down. A network that has been quiet for this many looks is
/// asked only now and then.
const QUIET_LOOKS: u32 = 256;
const SKIPS: u32 = 15;
/// The same, while every link that it would announce is resting.
const SKIPS_AT_REST: u32 = 1023;
/// The token of every card.
const CARD: u64 = u64::MAX;

/// What a socket is to its connection. Its token is the connection's index, above this.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Link,
    Lane,
    Sentinel,
}

impl Role {
    fn token(self, peer: Peer) -> u64 {
        (peer as u64) << 2 | self as u64
    }

    fn of(token: u64) -> (Peer, Self) {
        (token as Peer >> 2, [Self::Link, Self::Lane, Self::Sentinel][token as usize % 4])
    }
}

pub(super) struct Network {
    poller: Arc<Poller>,
    /// The connections whose link is TCP.
    pub(super) peers: Vec<Peer>,
    pub(super) is_armed: bool,
    quiet_looks: u32,
    skips: u32,
}

impl Network {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            poller: Arc::new(Poller::new()?),
            peers: Vec::new(),
            is_armed: false,
            quiet_looks: 0,
            skips: 0,
        })
    }

    pub(super) fn watch(&self, peer: Peer, socket: &Socket, role: Role) -> Result<()> {
        self.poller.watch_both_ways(socket, role.token(peer))
    }

    /// Of a shared-memory link, while it rests.
    pub(super) fn watch_doorbell(&self, peer: Peer, socket: &Socket) -> Result<()> {
        self.poller.watch(socket, Role::Link.token(peer))
    }

    pub(super) fn unwatch(&self, socket: &Socket) {
        self.poller.unwatch(socket);
    }

    pub(super) fn watch_card(&self, card: &Device) -> Result<()> {
        self.poller.watch(card, CARD)
    }

    /// For a round of progress that must miss nothing.
    #[inline]
    pub(super) fn look_next_time(&mut self) {
        self.skips = 0;
    }
}

impl Engine {
    pub(super) fn undelivered(&mut self) -> usize {
        self.network.peers.iter().filter_map(|&peer| Some(self.connections[peer].tcp()?.undelivered())).sum()
    }

    pub(super) fn arm_network(&mut self) {
        let network = &mut self.network;
        network.look_next_time();
        for &peer in if self.cards.devices.is_empty() { &[][..] } else { &self.roster.polled } {
            let connection = &mut self.connections[peer];
            connection.rdma.iter_mut().for_each(|rdma| rdma.arm());
            connection
                .tcp()
                .and_then(|link| link.channel.as_mut())
                .into_iter()
                .for_each(|channel| channel.arm());
        }
        if !network.peers.is_empty() && !network.is_armed {
            network.is_armed = self.poller.watch_once(&network.poller, Token::Network.into()).is_ok();
            self.has_timers |= !network.is_armed;
        }
    }

    #[inline(never)]
    pub(super) fn look_at_network(&mut self) {
        let Self { network, connections, roster: Roster { polled, .. }, .. } = self;
        // Trying the only socket saves the second system call that a message would take.
        let only = polled.first().filter(|_| polled.len() == 1).copied();
        if network.skips > 0 && (self.jobs.is_empty() || network.skips > SKIPS) {
            network.skips -= 1;
            let link = only.and_then(|peer| connections[peer].tcp());
            return link.filter(|link| link.channel.is_none()).map_or((), |link| link.try_reading());
        }
        network.quiet_looks = network.quiet_looks.saturating_add(1);
        let poller = network.poller.clone();
        while poller.for_each_ready(|token, is_ending| self.on_network_news(token, is_ending)) {}
        self.network.skips =
            match self.roster.polled.iter().any(|&peer| self.connections[peer].placement.over_tcp) {
                false => SKIPS_AT_REST,
                true if only.is_some() || self.network.quiet_looks > QUIET_LOOKS => SKIPS,
                true => 0,
            };
    }

    fn on_network_news(&mut self, token: u64, is_ending: bool) {
        (self.network.quiet_looks, self.attention.left_over) = (0, true);
        if token == CARD {
            // SAFETY: queue pairs are dropped only under the engine's lock, which we hold.
            self.cards.devices.values().for_each(|card| unsafe { card.take_events() });
            return self.rouse_rdma_links();
        }
        let (peer, role) = Role::of(token);
        let Some(connection) = self.connections.get_mut(peer) else { return };
        match role {
            Role::Link => connection.tcp().map_or((), |link| link.on_ready(is_ending)),
            Role::Lane => connection.piping.iter_mut().for_each(|piping| piping.pipe.on_ready()),
            Role::Sentinel => connection.tcp().map_or((), |link| link.check_sentinel()),
        }
        self.rouse(peer);
    }

    /// What a TCP connection needs beyond its records being read. It says whether there was any.
    #[inline(never)]
    pub(super) fn serve_network(&mut self, peer: Peer, was_read: bool, with_bulk: bool) -> bool {
        let busy =
            was_read | (with_bulk && self.pump(peer) | self.serve_rdma(peer)) | self.notice_hang_up(peer);
        let busy = busy | self.connections[peer].tcp().is_some_and(|link| link.push() || link.has_unread());
        // What was found may have more behind it, which the poller will not announce again.
        self.attention.left_over |= busy;
        self.attention.urgent += u64::from(busy);
        busy
    }
}
