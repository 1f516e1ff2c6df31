//! The engine holds the modules that own a worker's state, and only routes between them: the application's calls here,
//! frames and events in `dispatch`, rounds of progress in `polling`, the stages of a close in `closing`, and snapshots
//! in `metrics`.
//!
//! Every method that can leave events queued, or start background work, calls `dispatch_events` before it returns.

mod closing;
mod dispatch;
mod metrics;
mod polling;
#[cfg(any(test, fuzzing))]
mod test_driver;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use crate::cx::Cx;
use crate::device::StreamEvent;
use crate::error::{Error, Result};
use crate::link::ShmLink;
use crate::memory::Local;
use crate::messaging::{Arrival, Messaging, NewMessage};
use crate::path::Path;
use crate::peer_id::{ByteStreamId, PeerId};
use crate::peers::{Loopback, Peers};
use crate::protocol::frame::Rights;
use crate::protocol::matching::Pattern;
use crate::protocol::sealed::{Address, Key, RegionId};
use crate::protocol::select::PathKind;
use crate::protocol::shape::Direction;
use crate::requests::{Kind, Report, RequestKey};
use crate::rma::{NewOperation, Plan, Position, Rma};
use crate::settings::Settings;
use crate::sys;
use crate::topology::Interface;
use crate::transfers::Transfers;

/// Counts from which the service thread tells whether it is needed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    /// Rounds of progress by the application, and messages that it took as fast as they came.
    pub(crate) polls: u64,
    /// Frames and network traffic that a peer may have been waiting on, whoever handled them.
    pub(crate) urgent: u64,
    /// Calls by the application that left copies on a GPU.
    pub(crate) gpu_submissions: u64,
}

pub(crate) struct Engine {
    pub(crate) cx: Cx,
    pub(crate) peers: Peers,
    pub(crate) messaging: Messaging,
    pub(crate) rma: Rma,
    transfers: Transfers,

    pub(crate) activity: Activity,
    /// A copy, a stream or a deadline would stall unless somebody keeps polling. As of the last `dispatch_events`.
    has_background_work: bool,
    /// A round of progress has more to do than to read the links. As of the last `dispatch_events`.
    has_work_besides_links: bool,
    next_sweep: Option<Instant>,
    /// Why the worker is shutting down, once it is.
    shutdown: Option<Error>,
}

impl Engine {
    pub(crate) fn new(settings: Settings, interfaces: Vec<Interface>) -> Result<Self> {
        let cx = Cx::new(sys::random()?, settings)?;
        Ok(Self {
            peers: Peers::new(interfaces, &cx)?,
            cx,
            messaging: Messaging::new(),
            rma: Rma::default(),
            transfers: Transfers::new(),
            activity: Activity::default(),
            has_background_work: false,
            has_work_besides_links: false,
            next_sweep: None,
            shutdown: None,
        })
    }

    /// Makes a call on the modules, and then handles the events that it caused.
    #[inline(always)]
    fn call<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        let result = call(self);
        self.dispatch_events();
        result
    }

    fn check_running(&self) -> Result<()> {
        self.shutdown.clone().map_or(Ok(()), Err)
    }
}

/// Connections.
impl Engine {
    pub(crate) fn connect(&mut self, address: Address) -> Result<PeerId> {
        self.check_running()?;
        self.call(|engine| engine.peers.connect(address, &mut engine.cx))
    }

    pub(crate) fn release_hold(&mut self, endpoint: PeerId) -> Result<RequestKey> {
        let peer = self.cx.links.live(endpoint)?;
        self.call(|engine| engine.send_before_closing(peer));
        Ok(self.call(|engine| engine.peers.release_hold(peer, &mut engine.cx)))
    }

    pub(crate) fn find_loopback(&mut self, kind: Loopback) -> Result<Option<PeerId>> {
        self.check_running()?;
        Ok(self.peers.find_loopback(kind, &self.cx))
    }

    pub(crate) fn add_loopback(&mut self, kind: Loopback, link: ShmLink) -> Result<PeerId> {
        self.check_running()?;
        self.call(|engine| engine.peers.add_loopback(kind, link, &mut engine.cx))
    }

    pub(crate) fn connect_to_listener(&mut self, name: &str) -> Result<PeerId> {
        self.check_running()?;
        Ok(self.peers.connect_to_listener(name, &mut self.cx))
    }

    pub(crate) fn handle_resolved(&mut self, id: PeerId, addresses: Result<Vec<SocketAddr>>) -> Result<()> {
        self.call(|engine| engine.peers.handle_resolved(id, addresses, &mut engine.cx))
    }

    pub(crate) fn listen(&mut self, name: &str, addresses: &[SocketAddr]) -> Result<(u64, SocketAddr)> {
        self.check_running()?;
        self.peers.listen(name, addresses, &mut self.cx)
    }
}

/// Messages.
impl Engine {
    pub(crate) fn send(&mut self, to: PeerId, message: NewMessage) -> Result<RequestKey> {
        let peer = self.cx.links.live(to)?;
        // The link may hold a `Credit` frame that nobody has read. Going without it would make a small send wait for
        // its receive.
        if self.messaging.lacks_credit(peer, &message.kind) {
            self.read_link_now(peer);
        }
        Ok(self.call(|engine| engine.messaging.send(peer, message, &mut engine.cx)))
    }

    /// See [`Messaging::try_receive`].
    ///
    /// # Safety
    ///
    /// `room` bytes at `address` must be writable by the processor.
    #[inline(always)]
    pub(crate) unsafe fn try_receive(
        &mut self,
        pattern: &Pattern,
        address: u64,
        room: u64,
    ) -> Option<Report> {
        // SAFETY: the caller vouches for the buffer.
        let report = unsafe { self.messaging.try_receive(pattern, address, room, &mut self.cx) }?;
        // The application is keeping up, so the service thread must not copy more of the ring aside.
        self.activity.polls += 1;
        Some(report)
    }

    /// `receive`, compiled for plain host memory and no stream.
    #[inline(never)]
    pub(crate) fn receive_on_host(
        &mut self,
        address: u64,
        length: u64,
        pattern: &Pattern,
    ) -> Result<RequestKey> {
        let local = move || Local::on_host(address, length);
        if self.messaging.has_waiting_messages() | self.shutdown.is_some() {
            return self.receive(local(), *pattern, None);
        }
        self.messaging.post_receive(local, *pattern, None, &mut self.cx)
    }

    pub(crate) fn lend_credit(&mut self) {
        self.call(|engine| engine.messaging.lend_credit(&mut engine.transfers, &mut engine.cx));
    }

    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        local: Local,
        pattern: Pattern,
        after: Option<StreamEvent>,
    ) -> Result<RequestKey> {
        if self.messaging.has_waiting_messages()
            && let Some(arrival) = self.messaging.claim(pattern, &mut self.cx)
        {
            self.activity.polls += 1;
            return self.receive_claimed(arrival, local, after);
        }
        self.check_running()?;
        let follows_a_stream = after.is_some();
        let request = self.messaging.post_receive(|| local, pattern, after, &mut self.cx);
        if follows_a_stream {
            self.dispatch_events();
        }
        request
    }

    #[inline(never)]
    pub(crate) fn receive_claimed(
        &mut self,
        arrival: Arrival,
        local: Local,
        after: Option<StreamEvent>,
    ) -> Result<RequestKey> {
        self.check_running()?;
        let request = self.messaging.receive(arrival, local, after, &mut self.transfers, &mut self.cx);
        self.finish_submitting();
        Ok(request)
    }

    /// Reads whole items of `item_size` bytes from a peer's byte stream.
    pub(crate) fn read(
        &mut self,
        from: ByteStreamId,
        local: Local,
        item_size: u64,
        after: Option<StreamEvent>,
    ) -> Result<RequestKey> {
        self.check_running()?;
        Ok(self.call(|engine| {
            engine.messaging.read(from, (local, item_size), after, &mut engine.transfers, &mut engine.cx)
        }))
    }
}

/// Regions, and operations on them.
impl Engine {
    pub(crate) fn register(
        &mut self,
        id: RegionId,
        parts: Arc<[Arc<Local>]>,
        rights: Rights,
        writable: bool,
    ) {
        if self.peers.may_use_rdma() {
            self.transfers.movers().of_kind(PathKind::Rdma).add_region(&parts, rights, writable);
        }
        self.rma.register(id, parts, rights, writable);
    }

    pub(crate) fn lease(&mut self, parent: RegionId, id: RegionId, rights: Rights) {
        self.rma.lease(parent, id, rights);
    }

    pub(crate) fn revoke(&mut self, id: RegionId) -> RequestKey {
        let request = self.cx.requests.insert(Kind::Other);
        self.call(|engine| engine.rma.revoke(id, Some(request), &mut engine.transfers, &mut engine.cx));
        request
    }

    /// Like `revoke`, for a caller that does not want to know when it is over.
    pub(crate) fn revoke_unawaited(&mut self, id: RegionId) {
        self.call(|engine| engine.rma.revoke(id, None, &mut engine.transfers, &mut engine.cx));
    }

    pub(crate) fn open_region(&mut self, endpoint: PeerId, key: &Key) -> Result<()> {
        self.call(|engine| engine.rma.open(endpoint, key, &mut engine.cx))
    }

    pub(crate) fn close_region(&mut self, endpoint: PeerId, region: RegionId) {
        self.call(|engine| engine.rma.close(endpoint, region, &mut engine.cx));
    }

    pub(crate) fn submit(&mut self, operation: NewOperation) -> Result<RequestKey> {
        let request = self.rma.submit(operation, &mut self.transfers, &mut self.cx);
        self.finish_submitting();
        request
    }

    /// Stops the batch that this operation prepared.
    pub(crate) fn close_prepared(&mut self, operation: u64) -> RequestKey {
        let request = self.cx.requests.insert(Kind::Other);
        self.call(|engine| {
            engine.rma.close_prepared(operation, request, &mut engine.transfers, &mut engine.cx)
        });
        request
    }

    pub(crate) fn set_signal(
        &mut self,
        region: RegionId,
        signal: u64,
        after: Option<StreamEvent>,
    ) -> Result<RequestKey> {
        self.check_running()?;
        Ok(self.call(|engine| engine.rma.set_signal(region, signal, after, &mut engine.cx)))
    }

    pub(crate) fn await_signal(&mut self, region: RegionId, signal: u64) -> Result<RequestKey> {
        self.check_running()?;
        self.call(|engine| engine.rma.await_signal(region, signal, &mut engine.cx))
    }

    /// See [`Rma::gather_put`].
    pub(crate) fn gather_put(
        &mut self,
        bytes: &[u8],
        at: Position<'_>,
        earlier: Option<RequestKey>,
    ) -> Result<Option<RequestKey>> {
        self.call(|engine| engine.rma.gather_put(bytes, at, earlier, &mut engine.transfers, &mut engine.cx))
    }

    pub(crate) fn preview(
        &self,
        endpoint: PeerId,
        plan: &Plan,
        direction: Direction,
    ) -> Result<Option<Vec<Path>>> {
        self.rma.preview(endpoint, plan, direction, &self.cx)
    }

    pub(crate) fn fence(&mut self, endpoint: PeerId) {
        if let Ok(peer) = self.cx.links.live(endpoint) {
            self.call(|engine| engine.rma.fence(peer, &mut engine.transfers, &mut engine.cx));
        }
    }

    pub(crate) fn flush(&mut self, endpoint: PeerId) -> Result<RequestKey> {
        let peer = self.cx.links.live(endpoint)?;
        let request = self.cx.requests.insert_for(endpoint, Kind::Other);
        self.call(|engine| engine.rma.flush(peer, request, &mut engine.transfers, &mut engine.cx));
        Ok(request)
    }

    /// Ends a call that may have queued copies on a GPU. It launches them now, and not in the next round of progress.
    fn finish_submitting(&mut self) {
        self.dispatch_events();
        if !self.cx.copy_queues.is_idle() {
            self.activity.gpu_submissions += 1;
            self.call(|engine| engine.cx.copy_queues.start_held_copies(&mut engine.cx.events));
        }
    }
}

/// Pending requests.
impl Engine {
    pub(crate) fn cancel(&mut self, request: RequestKey) {
        let Self { cx, messaging, rma, transfers, .. } = self;
        match cx.requests.kind(request) {
            Kind::Other | Kind::Close(_) => {}
            Kind::Receive => messaging.cancel_receive(request, cx),
            Kind::Read { from, number } => messaging.cancel_read(from, number, transfers, cx),
            Kind::Send { peer, number } => messaging.cancel_send(peer, number, cx),
            Kind::Operation(id) => rma.stop(id, Error::cancelled(), transfers, cx),
        }
        self.dispatch_events();
    }

    /// The request's handle was dropped, so its buffer is ours to keep until it has finished.
    pub(crate) fn abandon(&mut self, request: RequestKey, buffer: Box<dyn Send>) {
        if let Kind::Receive | Kind::Read { .. } = self.cx.requests.kind(request) {
            self.cancel(request);
        }
        self.cx.requests.abandon(request, buffer);
    }

    /// The peers that a revocation waits for.
    pub(crate) fn holders_of(&self, request: RequestKey) -> Vec<PeerId> {
        let holders = self.rma.holders_of(request).into_iter().map(|peer| self.cx.links[peer].id);
        holders.filter(|&id| !self.peers.is_private_loopback(id)).collect()
    }

    /// Whether the request has finished, or is a revocation or a close whose memory nobody can touch any more. For a
    /// close this calls `try_quiesce`, which may fail other requests.
    pub(crate) fn try_quiesce_request(&mut self, request: RequestKey) -> bool {
        match self.cx.requests.kind(request) {
            Kind::Close(peer) => self.try_quiesce(peer),
            _ => {
                self.cx.requests.is_finished(request)
                    || self.rma.is_quiesced(request, &self.transfers, &mut self.cx)
            }
        }
    }
}
