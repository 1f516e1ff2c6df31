//! What the engine keeps for each peer.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::Pid;

use super::descriptors::Questions;
use super::dial::Dial;
use super::grants::{Grant, Parts};
use super::heartbeats::Pulse;
use super::loans::Loans;
use super::outbox::Outgoing;
use super::piping::Piping;
use super::rdma::Rdma;
use super::resting::Polling;
use super::sends::Offer;
use super::sweep::Watched;
use super::throttle::Throttle;
use super::{Engine, RequestKey};
use crate::counters::Ledger;
use crate::error::Result;
use crate::link::{Link, Medium, ShmLink, TcpLink};
use crate::mover::staged::Staging;
use crate::protocol::budget::{Account, Holdings};
use crate::protocol::order::Order;
use crate::protocol::placement::Placement;
use crate::protocol::sealed::{RegionId, WorkerId};
use crate::{Counters, Error, ErrorKind};

/// A connection's index. It is reused, but only after every request, transfer and job on it has finished.
pub(crate) type Peer = usize;

/// Names a connection for good, in the whole process: a serial number above its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerId(pub(crate) u64);

impl PeerId {
    pub(super) const NOBODY: Self = Self(0);
    /// A connection takes at least two descriptors, so Linux runs out long before these bits do.
    const INDEX_BITS: u32 = 24;

    pub(super) fn new(peer: Peer) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        Self(SERIALS.fetch_add(1, Ordering::Relaxed) << Self::INDEX_BITS | peer as u64)
    }

    pub(crate) fn serial(self) -> u64 {
        self.0 >> Self::INDEX_BITS
    }

    #[inline]
    pub(super) fn index(self) -> Peer {
        self.0 as usize % (1 << Self::INDEX_BITS)
    }
}

#[derive(Default)]
pub(super) struct PeerProcess {
    pub(super) incarnation: u64,
    pub(super) pid: Option<Pid>,
    /// Readable once it has exited, even if a child of it still holds its socket.
    pub(super) pidfd: Option<OwnedFd>,
}

/// A connection ends when neither side can touch the other's memory any more.
pub(super) struct Ending {
    pub(super) error: Error,
    pub(super) we_let_go: bool,
    pub(super) peer_let_go: bool,
    /// Its socket has closed, but its kernels may still be running.
    pub(super) dying_since: Option<Instant>,
    pub(super) closes: Vec<RequestKey>,
}

pub(super) struct Connection {
    pub(super) id: PeerId,
    /// `None` while a listener is being called.
    pub(super) worker: Option<WorkerId>,
    /// One of these two is set, unless the dial failed.
    pub(super) dial: Option<Box<Dial>>,
    pub(super) link: Option<Link>,
    pub(super) polling: Polling,
    pub(super) pulse: Pulse,
    /// Beside a TCP link.
    pub(super) piping: Option<Box<Piping>>,
    /// Beside that, unless it cannot be had.
    pub(super) rdma: Option<Box<Rdma>>,
    /// These three are known once there is a link.
    pub(super) placement: Placement,
    pub(super) rendezvous_threshold: u64,
    pub(super) process: PeerProcess,
    pub(super) ending: Option<Ending>,
    pub(super) said_goodbye: bool,
    /// The end of its TCP stream has been acted on.
    pub(super) has_hung_up: bool,
    /// Its last message has been read, though it may still hold memory of ours.
    pub(super) is_unheard: bool,
    /// It was given a handle to GPU memory of ours.
    pub(super) may_use_our_gpu: bool,

    pub(super) outbox: VecDeque<Outgoing>,
    pub(super) throttle: Throttle,
    pub(super) holdings: Holdings,
    /// Those that wait for `Flushed`, oldest first.
    pub(super) flushes: VecDeque<RequestKey>,
    /// Our sends whose payload it may read.
    pub(super) offers: FxHashMap<u64, Offer>,
    pub(super) loans: Loans,
    pub(super) questions: Questions,
    /// By their names.
    pub(super) watched: FxHashMap<u64, Watched>,
    /// Its regions that we opened.
    pub(super) grants: FxHashMap<RegionId, Grant>,
    /// Its regions that we have had leases on, by their serials. They stay mapped until they are revoked.
    pub(super) leased: FxHashMap<u64, Parts>,
    pub(super) order: Order<RequestKey>,
    /// `advance_order` is on the stack.
    pub(super) advancing: bool,
    /// Our jobs that it asked for, by its numbers for them.
    pub(super) assists: FxHashMap<u64, u64>,
    /// When no way of mapping its GPU memory last worked, and why.
    pub(super) gpu_refusal: Option<(Instant, Option<String>)>,
    /// How many of its messages the GPU is copying without a job.
    pub(super) short_fetches: u32,
    /// When it last settled a message of ours by CUDA IPC.
    pub(super) copied_on_gpu: Option<Instant>,
    pub(super) explained: FxHashSet<String>,
    pub(super) ledger: Ledger,
}

impl Connection {
    pub(super) fn new(id: PeerId, worker: Option<WorkerId>) -> Self {
        Self {
            id,
            worker,
            dial: None,
            link: None,
            polling: Polling::Never,
            pulse: Pulse::default(),
            piping: None,
            rdma: None,
            placement: Placement::default(),
            rendezvous_threshold: 0,
            process: PeerProcess::default(),
            ending: None,
            said_goodbye: false,
            has_hung_up: false,
            is_unheard: false,
            may_use_our_gpu: false,
            outbox: VecDeque::new(),
            throttle: Throttle::default(),
            holdings: Holdings::default(),
            flushes: VecDeque::new(),
            offers: FxHashMap::default(),
            loans: Loans::default(),
            questions: Questions::default(),
            watched: FxHashMap::default(),
            grants: FxHashMap::default(),
            leased: FxHashMap::default(),
            order: Order::new(),
            advancing: false,
            assists: FxHashMap::default(),
            gpu_refusal: None,
            short_fetches: 0,
            copied_on_gpu: None,
            explained: FxHashSet::default(),
            ledger: Ledger::default(),
        }
    }

    /// Payloads from this size on stay with us until they are received.
    #[inline]
    pub(super) fn inline_limit(&self, account: Account) -> u64 {
        if self.throttle.allowance.has_room(account) { self.rendezvous_threshold } else { 0 }
    }

    /// Its link, if that is shared memory and nothing waits to go first.
    pub(super) fn clear_ring(&mut self) -> Option<&mut Link> {
        let is_clear = self.outbox.is_empty() && self.loans.unsent.is_empty() && self.ending.is_none();
        self.link.as_mut().filter(|link| is_clear && matches!(link.medium, Medium::Shm(_)))
    }

    pub(super) fn shm(&mut self) -> Option<&mut ShmLink> {
        if let Medium::Shm(link) = &mut self.link.as_mut()?.medium { Some(link) } else { None }
    }

    #[inline]
    pub(super) fn is_setting_up(&self) -> bool {
        self.rdma.as_ref().is_some_and(|rdma| rdma.setup.is_some())
    }

    pub(super) fn staging(&mut self) -> Option<&mut Staging> {
        match &mut self.link.as_mut()?.medium {
            Medium::Shm(link) => Some(&mut link.staging),
            Medium::Tcp(_) => Some(&mut self.rdma.as_mut()?.slots.as_mut()?.staging),
        }
    }

    pub(super) fn tcp(&mut self) -> Option<&mut TcpLink> {
        if let Medium::Tcp(link) = &mut self.link.as_mut()?.medium { Some(link) } else { None }
    }
}

impl Engine {
    /// The connection, until it has ended.
    #[inline]
    pub(super) fn find(&self, id: PeerId) -> Option<&Connection> {
        self.connections.get(id.index()).filter(|connection| connection.id == id)
    }

    /// The connection, until it begins to end, and from then on the reason.
    #[inline]
    pub(crate) fn live(&self, id: PeerId) -> Result<Peer> {
        match self.find(id) {
            Some(Connection { ending: None, .. }) => Ok(id.index()),
            _ => Err(self.why_ended(id)),
        }
    }

    /// A connection that is still ending may have its last messages in its ring.
    #[inline]
    pub(super) fn expect_more_from(&self, id: PeerId) -> Result<()> {
        self.find(id).filter(|connection| !connection.is_unheard).map(drop).ok_or_else(|| self.why_ended(id))
    }

    #[cold]
    fn why_ended(&self, id: PeerId) -> Error {
        let forgotten = || Error::new(ErrorKind::Closed, "the connection ended long ago");
        self.ended.get(&id).map_or_else(forgotten, |(error, _)| error.clone())
    }

    pub(crate) fn counters(&self, id: PeerId) -> Vec<Counters> {
        let last = || self.ended.get(&id).map(|(_, counters)| counters.clone()).unwrap_or_default();
        self.find(id).map_or_else(last, |connection| connection.ledger.counters())
    }
}
