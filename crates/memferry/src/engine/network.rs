//! Finding out which TCP sockets and network cards are ready.
//!
//! They have a poller of their own, which whoever drives the worker asks. The service thread hears of it only while
//! the links are armed, so a message to an application that is polling wakes nobody.

use memferry_verbs::Device;

use super::service::Token;
use super::{Engine, Peer};
use crate::error::Result;
use crate::sys::poll::Poller;
use crate::sys::socket::Socket;

/// Asking is a system call, which would slow the rings down. A network that has been quiet for this many looks is
/// asked only now and then.
const QUIET_LOOKS: u32 = 256;
const SKIPS: u32 = 15;
/// The token of every card.
const CARD: u64 = u64::MAX;

pub(super) struct Network {
    poller: Poller,
    /// The connections whose link is TCP.
    pub(super) peers: Vec<Peer>,
    pub(super) is_armed: bool,
    quiet_looks: u32,
    skips: u32,
}

impl Network {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { poller: Poller::new()?, peers: Vec::new(), is_armed: false, quiet_looks: 0, skips: 0 })
    }

    pub(super) fn watch(&self, peer: Peer, socket: &Socket, is_lane: bool) -> Result<()> {
        self.poller.watch_both_ways(socket, 2 * peer as u64 + u64::from(is_lane))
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
        for &peer in if self.cards.devices.is_empty() { &[][..] } else { &network.peers } {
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
        let Self { network, connections, cards, .. } = self;
        // Trying the only socket saves the second system call that a message would take.
        let only = self.linked.first().filter(|_| self.linked.len() == 1);
        if network.skips > 0 && self.jobs.is_empty() {
            network.skips -= 1;
            let link = only.and_then(|&peer| connections[peer].tcp());
            return link.filter(|link| link.channel.is_none()).map_or((), |link| link.try_reading());
        }
        network.quiet_looks = network.quiet_looks.saturating_add(1);
        let mut note = |token: u64, is_ending| {
            (network.quiet_looks, self.attention.left_over) = (0, true);
            if token == CARD {
                // SAFETY: queue pairs are dropped only under the engine's lock, which we hold.
                return cards.devices.values().for_each(|card| unsafe { card.take_events() });
            }
            match (connections.get_mut(token as Peer / 2), token % 2) {
                (Some(connection), 0) => connection.tcp().map_or((), |link| link.on_ready(is_ending)),
                (Some(connection), _) => {
                    connection.piping.iter_mut().for_each(|piping| piping.pipe.on_ready())
                }
                (None, _) => {}
            }
        };
        while network.poller.for_each_ready(&mut note) {}
        network.skips = if only.is_some() || network.quiet_looks > QUIET_LOOKS { SKIPS } else { 0 };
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
