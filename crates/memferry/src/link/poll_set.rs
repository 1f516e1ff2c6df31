//! Decides which links are polled, and finds out which sockets and NICs are ready.
//!
//! Idle links *rest*: they are left out of the polling, so that a thousand of them cost an active link nothing. A
//! resting link is armed, so its next record makes a descriptor ready, and it is then polled again.
//!
//! TCP sockets, NICs and resting links share one poller, which the thread that drives the worker checks. That poller
//! wakes the service thread only while the links are armed, so a message to an application that is polling wakes
//! nobody.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use slab::Slab;

use super::peer_link::PeerLink;
use super::stream::Medium;
use super::{LaneNumber, TcpLink, Wake};
use crate::error::Result;
use crate::events::{Events, Token, Wakeup};
use crate::nic::Nic;
use crate::peer_id::PeerIndex;
use crate::sys::poll::Poller;
use crate::sys::socket::Socket;

/// No link rests while there are at most this many: polling them costs less than the system calls that wake one.
const ALWAYS_POLLED: usize = 8;
/// A link rests after one to two of these periods without traffic.
const PERIOD: Duration = Duration::from_millis(50);
const VISITS_PER_CLOCK_READING: usize = 1 << 12;

/// Checking the poller is a system call, which would slow the rings down. So once this many checks in a row have found
/// nothing, it is checked only after every `SKIPS` rounds.
const QUIET_CHECKS: u32 = 256;
const SKIPS: u32 = 15;
/// The rounds to skip between checks while every link in the poller is resting.
const SKIPS_AT_REST: u32 = 1023;
/// The poller's token for every NIC.
const NIC_TOKEN: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Polling {
    /// There is no link, or one that cannot be trusted.
    Never,
    Active,
    /// Still polled, but nothing has happened on the link in this period.
    Idle,
    Resting,
}

/// A lane's bit in `TcpLink::ready_lanes`. Lanes that share a bit only cost each other a futile system call.
pub(crate) fn lane_bit(number: LaneNumber) -> u32 {
    1 << (number % u32::BITS)
}

/// The poller's token for a socket of a connection: for a lane with its bit, and for the link's own with 0.
fn token_of(peer: PeerIndex, lane_bit: u32) -> u64 {
    (peer as u64) << u32::BITS | u64::from(lane_bit)
}

pub(super) struct PollSet {
    /// The links that are active or idle.
    pub(super) polled: Vec<PeerIndex>,
    resting: usize,
    /// Links polled since the clock was last read.
    visits: usize,
    period_began: Instant,

    /// The connections whose link is TCP.
    pub(super) tcp_peers: FxHashSet<PeerIndex>,
    nics: Vec<Arc<dyn Nic>>,
    network: Arc<Poller>,
    service: Arc<Poller>,
    /// The service thread will be woken when a descriptor in `network` is ready.
    is_armed: bool,
    quiet_checks: u32,
    skips: u32,
}

impl PollSet {
    pub(super) fn new(service: Arc<Poller>) -> Result<Self> {
        Ok(Self {
            polled: Vec::new(),
            resting: 0,
            visits: 0,
            period_began: Instant::now(),
            tcp_peers: FxHashSet::default(),
            nics: Vec::new(),
            network: Arc::new(Poller::new()?),
            service,
            is_armed: false,
            quiet_checks: 0,
            skips: 0,
        })
    }

    /// Moves a link's socket from the service thread's poller, where the handshake had it, to the network's.
    pub(super) fn watch_tcp(&mut self, peer: PeerIndex, link: &TcpLink) -> Result<()> {
        self.service.unwatch(&link.channel.socket);
        self.network.watch_both_ways(&link.channel.socket, token_of(peer, 0))?;
        self.tcp_peers.insert(peer);
        Ok(())
    }

    pub(super) fn watch_lane(&self, peer: PeerIndex, number: LaneNumber, socket: &Socket) -> Result<()> {
        self.network.watch_both_ways(socket, token_of(peer, lane_bit(number)))
    }

    pub(super) fn watch_nic(&mut self, nic: Arc<dyn Nic>) -> Result<()> {
        if !self.nics.iter().any(|known| Arc::ptr_eq(known, &nic)) {
            self.network.watch(&*nic, NIC_TOKEN)?;
            self.nics.push(nic);
        }
        Ok(())
    }

    pub(super) fn forget_nics(&mut self) -> Vec<Arc<dyn Nic>> {
        std::mem::take(&mut self.nics)
    }

    pub(super) fn start_polling(&mut self, link: &mut PeerLink, events: &mut Events) {
        link.polling = Polling::Active;
        self.polled.push(link.id.index());
        self.check_sockets_next_round();
        // The link is not armed, so what arrives on it would wake nobody.
        events.request(Wakeup::Poll);
    }

    pub(super) fn stop_polling(&mut self, link: &mut PeerLink, events: &mut Events) {
        self.activate(link, events);
        link.polling = Polling::Never;
        self.polled.retain(|&polled| polled != link.id.index());
    }

    #[inline]
    pub(super) fn activate(&mut self, link: &mut PeerLink, events: &mut Events) {
        match link.polling {
            Polling::Never | Polling::Active => {}
            Polling::Idle => link.polling = Polling::Active,
            Polling::Resting => {
                if let Some(shm) = link.shm() {
                    self.network.unwatch(&shm.socket);
                }
                self.resting -= 1;
                self.start_polling(link, events);
            }
        }
    }

    /// Makes the next round check the poller, so that it misses nothing.
    #[inline]
    pub(super) fn check_sockets_next_round(&mut self) {
        self.skips = 0;
    }

    #[inline]
    pub(super) fn has_descriptors(&self) -> bool {
        !self.tcp_peers.is_empty() || self.resting > 0
    }

    /// Checks the poller and tells the links which of their descriptors are ready, unless this round skips the check.
    #[inline(never)]
    pub(super) fn look(&mut self, links: &mut Slab<PeerLink>, has_jobs: bool, events: &mut Events) {
        let only = self.polled.first().filter(|_| self.polled.len() == 1).copied();
        if self.skips > 0 && (!has_jobs || self.skips > SKIPS) {
            self.skips -= 1;
            // With a single socket, try reading it directly. A message then takes one system call, not two.
            if let Some(link) = only.and_then(|peer| links[peer].tcp()).filter(|link| link.rdma.is_none()) {
                link.try_reading();
            }
            return;
        }
        self.quiet_checks = self.quiet_checks.saturating_add(1);
        let network = self.network.clone();
        while network.for_each_ready(|token, has_ended| self.handle_ready(token, has_ended, links, events)) {}
        self.skips = match self.polled.iter().any(|&peer| links[peer].placement.over_tcp) {
            false => SKIPS_AT_REST,
            true if only.is_some() || self.quiet_checks > QUIET_CHECKS => SKIPS,
            true => 0,
        };
    }

    fn handle_ready(&mut self, token: u64, has_ended: bool, links: &mut Slab<PeerLink>, events: &mut Events) {
        self.quiet_checks = 0;
        events.request(Wakeup::Poll);
        if token == NIC_TOKEN {
            return self.handle_nic_events(links, events);
        }
        let Some(link) = links.get_mut((token >> u32::BITS) as PeerIndex) else { return };
        match (link.tcp(), token as u32) {
            (Some(tcp), 0) => tcp.on_ready(has_ended),
            (Some(tcp), lane_bit) => tcp.ready_lanes |= lane_bit,
            (None, _) => {}
        }
        self.activate(link, events);
    }

    /// A NIC does not say which of its queues has a completion, so every resting network link is checked.
    fn handle_nic_events(&mut self, links: &mut Slab<PeerLink>, events: &mut Events) {
        self.nics.iter().for_each(|nic| nic.take_events());
        if self.resting == 0 {
            return;
        }
        for peer in Vec::from_iter(self.tcp_peers.iter().copied()) {
            let link = &mut links[peer];
            if link.polling == Polling::Resting && link.tcp().is_some_and(|tcp| !tcp.may_rest()) {
                self.activate(link, events);
            }
        }
    }

    /// Asks peers, sockets and NICs to wake the service thread.
    pub(super) fn arm(&mut self, level: Wake, links: &mut Slab<PeerLink>, events: &mut Events) {
        self.check_sockets_next_round();
        for &peer in &self.polled {
            match links[peer].link.as_mut().map(|link| &mut link.medium) {
                Some(Medium::Shm(link)) => link.arm(level),
                Some(Medium::Tcp(TcpLink { rdma: Some(channel), .. })) => channel.arm(),
                _ => {}
            }
        }
        if !self.tcp_peers.is_empty() && !self.is_armed {
            self.is_armed = self.service.watch_once(&self.network, Token::Network.into()).is_ok();
            if !self.is_armed {
                events.request(Wakeup::Retry);
            }
        }
    }

    /// Records that `network` has woken the service thread, which it does only once for each `arm`.
    pub(super) fn disarm(&mut self) {
        self.is_armed = false;
    }

    /// Lets idle links rest. Call at the end of a whole round of polling.
    #[inline]
    pub(super) fn rest_idle_links(&mut self, links: &mut Slab<PeerLink>) {
        if self.polled.len() + self.resting > ALWAYS_POLLED {
            self.visits += self.polled.len();
            if self.visits > VISITS_PER_CLOCK_READING {
                self.end_period_if_due(links);
            }
        }
    }

    #[cold]
    fn end_period_if_due(&mut self, links: &mut Slab<PeerLink>) {
        self.visits = 0;
        if self.period_began.elapsed() < PERIOD {
            return;
        }
        for peer in std::mem::take(&mut self.polled) {
            let link = &mut links[peer];
            if link.polling == Polling::Idle && self.prepare_to_rest(link) {
                link.polling = Polling::Resting;
                self.resting += 1;
            } else {
                link.polling = Polling::Idle;
                self.polled.push(peer);
            }
        }
        self.period_began = Instant::now();
    }

    /// Arms an idle link. Returns true if it may rest, because a descriptor will announce whatever happens on it next.
    fn prepare_to_rest(&self, link: &mut PeerLink) -> bool {
        // The jobs of a closing connection only wait for its end, which a descriptor announces.
        let has_work = link.has_output() || link.is_paused || (link.jobs > 0 && link.closing.is_none());
        let token = token_of(link.id.index(), 0);
        match link.link.as_mut().map(|link| &mut link.medium).filter(|_| !has_work) {
            // The doorbell also wakes the service thread, but a thread that is catching up cannot wait for that, so the
            // network's poller watches the socket too.
            Some(Medium::Shm(shm)) => shm.may_rest() && self.network.watch(&shm.socket, token).is_ok(),
            Some(Medium::Tcp(tcp)) => tcp.may_rest(),
            None => false,
        }
    }
}
