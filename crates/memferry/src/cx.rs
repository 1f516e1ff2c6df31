//! The context that the engine passes to every module from `peers` to `movers`: the clock, the settings, the event
//! queue, and the modules that they all use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cpu_work::CopyThreads;
use crate::error::{Error, Result};
use crate::events::{Events, Token};
use crate::gpu_work::{CopyQueues, StreamDependencies};
use crate::link::Links;
use crate::mappings::Mappings;
use crate::memory::{Local, Remote};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{BufferInfo, Frame};
use crate::protocol::sealed::WorkerId;
use crate::requests::{Report, RequestKey, Requests};
use crate::settings::Settings;
use crate::sys::poll::{Flag, Poller};

pub(crate) struct Cx {
    pub(crate) worker: WorkerId,
    pub(crate) settings: Arc<Settings>,
    /// The service thread sleeps on this.
    pub(crate) poller: Arc<Poller>,
    /// Wakes the service thread.
    pub(crate) alarm: Arc<Flag>,
    pub(crate) events: Events,
    pub(crate) requests: Requests,
    pub(crate) links: Links,
    pub(crate) mappings: Mappings,
    pub(crate) copy_queues: CopyQueues,
    pub(crate) copy_threads: CopyThreads,
    pub(crate) dependencies: StreamDependencies,
    last_id: u64,
    /// How far a test has moved the clock on.
    skew: Duration,
}

impl Cx {
    pub(crate) fn new(worker: WorkerId, settings: Settings) -> Result<Self> {
        let poller = Arc::new(Poller::new()?);
        let alarm = Arc::new(Flag::new()?);
        poller.watch(&alarm, Token::Alarm.into())?;
        Ok(Self {
            worker,
            events: Events::new(alarm.clone()),
            requests: Requests::default(),
            links: Links::new(poller.clone())?,
            mappings: Mappings::new(alarm.clone()),
            copy_queues: CopyQueues::new(settings.gpu_share, settings.copy_engine_threshold),
            copy_threads: CopyThreads::new(settings.copy_threads),
            dependencies: StreamDependencies::default(),
            settings: Arc::new(settings),
            poller,
            alarm,
            last_id: 0,
            skew: Duration::ZERO,
        })
    }

    pub(crate) fn now(&self) -> Instant {
        if cfg!(test) { Instant::now() + self.skew } else { Instant::now() }
    }

    #[cfg(test)]
    pub(crate) fn advance_clock(&mut self, by: Duration) {
        self.skew += by;
    }

    /// Numbers offers, operations, transfers and jobs. The numbers only grow, and are never 0.
    #[inline]
    pub(crate) fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Removes a request that has finished. Its error names the peer.
    #[inline(always)]
    pub(crate) fn take_result(&mut self, request: RequestKey) -> Result<Report> {
        match self.requests.take(request) {
            Ok(report) => Ok(report),
            Err(error) => Err(self.name_peer_of(request, error)),
        }
    }

    #[cold]
    fn name_peer_of(&self, request: RequestKey, error: Error) -> Error {
        self.links.name_peer_in(error, self.requests.peer(request))
    }

    /// Sends a frame, now or when the link has room. A connection that is closing drops it.
    pub(crate) fn post(&mut self, peer: PeerIndex, frame: &Frame) {
        self.links.post(peer, frame, &mut self.events);
    }

    /// See [`Mappings::describe`].
    pub(crate) fn describe(&mut self, peer: PeerIndex, buffer: &Local) -> BufferInfo {
        self.mappings.describe(peer, buffer, &mut self.links, &mut self.events)
    }

    /// See [`Mappings::describe_or_reference`].
    pub(crate) fn describe_or_reference(&mut self, peer: PeerIndex, buffer: &Local) -> BufferInfo {
        self.mappings.describe_or_reference(peer, buffer, &mut self.links, &mut self.events)
    }

    /// See [`Mappings::resolve`].
    pub(crate) fn resolve(&mut self, peer: PeerIndex, info: BufferInfo) -> Result<Remote> {
        self.mappings.resolve(peer, info, &mut self.links, &mut self.events)
    }

    /// See [`Mappings::watch_for_free`].
    pub(crate) fn watch_for_free(&mut self, peer: PeerIndex, buffer: &Local) {
        if buffer.is_exported() {
            self.mappings.watch_for_free(peer, buffer, self.now(), &mut self.events);
        }
    }
}

#[cfg(test)]
pub(crate) mod fixture;
