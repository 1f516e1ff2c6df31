//! A worker's state, and everything that changes it.
//!
//! One lock guards it all (`core`). Nothing in here blocks or runs the application's code. Each file adds
//! the methods of one concern to [`Engine`]:
//!
//! - `connect`, `dial`, `door`, `heartbeats`, `hang_ups`, `teardown`: a connection's beginning and end
//! - `outbox`, `throttle`, `dispatch`, `network`, `resting`: frames going out and coming in
//! - `sends`, `receives`: tagged and active messages; `bytes`: byte streams
//! - `regions`, `revocation`, `grants`, `loans`: our regions, peers' regions, and the shared buffers under them
//! - `one_sided`, `atomics`: gets, puts and atomics, which like rendezvous are `transfers`, split by route into `jobs`
//! - `shortcuts`: messages that need less than that
//! - `assist`, `sharing`, `descriptors`, `staging`, `parcels`, `piping`, `gpu`: what serves a job
//! - `rdma`, `rdma_setup`, `rdma_jobs`, `rdma_staging`: network cards
//! - `routing`: telling the user of a route
//! - `gates`: order against the application's CUDA streams
//! - `sweep`: getting memory back
//! - `puppet`: what the simulation and the fuzzers do in place of the service thread

mod assist;
mod atomics;
mod bytes;
mod connect;
mod connection;
mod core;
mod descriptors;
mod dial;
mod dispatch;
mod door;
mod gates;
mod gpu;
mod grants;
mod hang_ups;
mod heartbeats;
mod jobs;
mod loans;
mod network;
mod one_sided;
mod outbox;
mod parcels;
mod piping;
#[cfg(any(test, fuzzing))]
mod puppet;
mod rdma;
mod rdma_jobs;
mod rdma_setup;
mod rdma_staging;
mod receives;
mod regions;
mod replays;
mod requests;
mod resting;
mod revocation;
mod routing;
mod sends;
mod service;
mod sharing;
mod shortcuts;
mod staging;
mod sweep;
mod teardown;
mod throttle;
mod transfers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use memferry_cuda::CopyQueue;
use rustc_hash::FxHashMap;
use slab::Slab;

pub(crate) use self::connection::{Peer, PeerId};
pub(crate) use self::core::Core;
pub(crate) use self::one_sided::Extra;
pub(crate) use self::receives::{Arrival, Payload};
use self::requests::Cancel;
pub(crate) use self::requests::{Report, RequestKey, Started};
pub(crate) use self::sends::Heading;
use crate::error::Result;
use crate::link::Wake;
use crate::memory::shared::Recalls;
use crate::protocol::budget::Account;
use crate::protocol::frame::Frame;
use crate::protocol::handshake::Card;
use crate::protocol::matching::{Messages, Receives};
use crate::protocol::sealed::{RegionId, Whereabouts, WorkerId};
use crate::settings::{self, Settings};
use crate::sys::poll::{Flag, Poller};
use crate::sys::{self, process};
use crate::topology::{self, Interface};
use crate::{Counters, Error};

/// `catch_up` stops after this many rounds, which empties any ring, even if peers keep sending.
const CATCH_UP_ROUNDS: usize = 4096;
/// How many events are kept, and as many reasons for connections' ends.
const MAX_HISTORY: usize = 1 << 16;

pub(crate) struct Engine {
    settings: Settings,
    card: Card,
    interfaces: Vec<Interface>,
    /// The service thread's.
    poller: Arc<Poller>,
    network: network::Network,
    cards: rdma::Cards,
    recalls: Arc<Recalls>,
    door: door::Door,
    shut_down: bool,

    connections: Slab<connection::Connection>,
    roster: resting::Roster,
    /// Those that an address led to, and that have not begun to end.
    by_worker: FxHashMap<WorkerId, Peer>,
    ending: Vec<Peer>,
    /// Why the latest connections ended, and what they had moved.
    ended: BTreeMap<PeerId, (Error, Vec<Counters>)>,
    /// Whether something is to be tried again in a moment: a dial, an accept, a send, or a look at a death.
    has_timers: bool,
    /// Empty between frames, and kept for its room.
    encoded: Vec<u8>,
    next_sweep: Option<Instant>,
    after_unmapping: Vec<(PeerId, Frame)>,

    pub(crate) requests: requests::Requests,
    receives: Receives<receives::Posted>,
    messages: Messages<Arrival>,
    streak: receives::Streak,
    active: receives::ActiveQueues,
    /// They outlast their connections, until they have been read.
    byte_streams: FxHashMap<PeerId, bytes::ByteStream>,
    notifications: Vec<(PeerId, Vec<u8>)>,
    /// A peer joined or, with the reason, left.
    pub(crate) events: VecDeque<(PeerId, Option<Error>)>,

    regions: FxHashMap<RegionId, regions::OwnedRegion>,
    transfers: FxHashMap<u64, transfers::Transfer>,
    jobs: FxHashMap<u64, jobs::Job>,
    runnable: jobs::Runnable,
    sharing: sharing::Sharing,
    /// Where a host copy stops over, if going straight would crawl.
    stopover: Vec<u8>,
    gpu_queues: Vec<CopyQueue<gpu::Launch>>,
    /// A new context is a good time to drop the queues of those that have gone.
    has_new_queue: bool,
    parcels: parcels::Parcels,
    gates: gates::Gates,
    /// Launches, marks and deadlines, which only polling sees finish.
    on_gpu: usize,
    last_id: u64,

    attention: self::core::Attention,
}

impl Engine {
    fn new(settings: Settings) -> Result<Self> {
        let interfaces = topology::interfaces();
        settings.apply_to_process()?;
        settings::warn_of(settings.notes(&interfaces));
        let (worker, switches, poller) = (sys::random()?, settings.switches(), Arc::new(Poller::new()?));
        let whereabouts =
            Whereabouts { worker, site: topology::own_site(&settings), offers_shm: switches.shm };
        let recalls = Arc::new(Recalls { segments: Default::default(), alarm: Flag::new()? });
        poller.watch(&recalls.alarm, service::Token::Alarm.into())?;
        Ok(Self {
            door: door::Door::open(worker, &settings, &interfaces, &poller)?,
            card: Card {
                whereabouts,
                process: process::own_card()?,
                switches,
                receive_budget: settings.receive_budget,
                answer_timeout: settings
                    .answer_timeout
                    .map(|timeout| timeout.as_millis().try_into().unwrap_or(u32::MAX)),
            },
            settings,
            interfaces,
            poller,
            network: network::Network::new()?,
            cards: rdma::Cards::default(),
            recalls,
            shut_down: false,
            connections: Slab::new(),
            roster: resting::Roster::new(),
            by_worker: FxHashMap::default(),
            ending: Vec::new(),
            ended: BTreeMap::new(),
            has_timers: false,
            encoded: Vec::new(),
            next_sweep: None,
            after_unmapping: Vec::new(),
            requests: requests::Requests::default(),
            receives: Receives::new(),
            messages: Messages::new(),
            streak: receives::Streak::default(),
            active: receives::ActiveQueues::default(),
            byte_streams: FxHashMap::default(),
            notifications: Vec::new(),
            events: VecDeque::new(),
            regions: FxHashMap::default(),
            transfers: FxHashMap::default(),
            jobs: FxHashMap::default(),
            runnable: jobs::Runnable::default(),
            sharing: sharing::Sharing::default(),
            stopover: Vec::new(),
            gpu_queues: Vec::new(),
            has_new_queue: false,
            parcels: parcels::Parcels::default(),
            gates: gates::Gates::default(),
            on_gpu: 0,
            last_id: 0,
            attention: self::core::Attention::default(),
        })
    }

    /// One bounded round of work, by an application thread. It says whether there was any.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        self.attention.polls += 1;
        self.progress()
    }

    #[inline]
    fn progress(&mut self) -> bool {
        let busy = self.poll_links(true);
        let has_more = (self.on_gpu > 0)
            | !self.runnable.is_empty()
            | !self.sharing.invitations.is_empty()
            | !self.ending.is_empty();
        if has_more { self.advance_work() | busy } else { busy }
    }

    #[inline(never)]
    fn advance_work(&mut self) -> bool {
        let mut busy = self.on_gpu > 0 && (self.poll_gates() | self.poll_invitations() | self.poll_gpus());
        busy |= self.runnable.is_empty() && self.accept_an_invitation();
        busy |= self.step_jobs();
        busy | (!self.ending.is_empty() && self.advance_endings())
    }

    /// Takes in everything that peers had sent before the call.
    pub(crate) fn catch_up(&mut self) {
        self.network.look_next_time();
        self.poll();
        for _ in 0..CATCH_UP_ROUNDS {
            if !self.poll_links(false) {
                break;
            }
        }
    }

    /// Whether something here would stall unless somebody keeps calling `progress`.
    #[inline]
    fn has_own_work(&self) -> bool {
        (self.on_gpu > 0) | !self.runnable.is_empty() | self.has_timers | self.attention.left_over
    }

    /// Asks peers to ring, and looks once more. If that finds work, there may be more that nobody will ring for.
    fn arm_links(&mut self, level: Wake) -> bool {
        for &peer in &self.roster.polled {
            if let Some(link) = self.connections[peer].shm() {
                link.arm(level);
            }
        }
        self.arm_network();
        self.progress()
    }

    pub(crate) fn cancel(&mut self, request: RequestKey) {
        match self.requests.how_to_cancel(request) {
            Cancel::Never => {}
            Cancel::Receive => self.cancel_receive(request),
            Cancel::Read(sender) => self.cancel_read(sender, request),
            Cancel::Send { peer, offer } => self.cancel_send(request, peer, offer),
            Cancel::Notification(peer) => self.cancel_unsent(peer, request),
            Cancel::Transfer(transfer) => self.stop_transfer(transfer, Error::cancelled()),
        }
    }

    /// The request's handle was dropped, so its buffer is ours to keep until it has finished.
    pub(crate) fn abandon(&mut self, request: RequestKey, buffer: Box<dyn Send>) {
        if let Cancel::Receive | Cancel::Read(_) = self.requests.how_to_cancel(request) {
            self.cancel(request);
        }
        self.requests.abandon(request, buffer);
    }

    pub(crate) fn take_notifications(&mut self) -> Vec<(PeerId, Vec<u8>)> {
        let arrived = std::mem::take(&mut self.notifications);
        for (sender, bytes) in &arrived {
            self.release_budget(*sender, Account::Notifications, bytes.len() as u64);
        }
        arrived
    }

    /// Numbers offers, loans, transfers and jobs. They only grow, and are never 0.
    #[inline]
    fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn report(&mut self, peer: PeerId, left: Option<Error>) {
        if self.events.len() == MAX_HISTORY {
            self.events.pop_front();
        }
        self.events.push_back((peer, left));
        self.requests.news += 1;
    }
}
