//! A connection's life: calling and accepting, the signs of life, and closing.

mod acceptor;
mod closes;
mod closing;
mod connector;
mod handshake;
mod heartbeats;
mod holds;
mod identity;
mod kept_lanes;
mod lanes;
mod preparations;
mod socket_checks;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use self::acceptor::{Acceptor, Asked, Caller, Hello};
pub(crate) use self::closes::CloseStage;
use self::closes::Closes;
use self::connector::{Connector, Welcome};
use self::handshake::Sockets;
use self::heartbeats::Heartbeats;
use self::holds::Holds;
use self::identity::{Identity, link_too_slow, slow_link};
use self::lanes::{LaneOpener, LaneOpeners};
use self::preparations::{NewMemory, Preparations, WaitingCallers};
use self::socket_checks::SocketChecks;
use crate::cx::Cx;
use crate::device::cuda::fabric;
use crate::error::{Error, Result};
use crate::events::{Event, Token, Wakeup};
use crate::link::{LaneNumber, Medium, ShmLink, TcpLink};
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::frame::Frame;
use crate::protocol::handshake::{Answer, Features, Secret, WorkerInfo};
use crate::protocol::obstacle::Obstacle;
use crate::protocol::sealed::{Address, WorkerId};
use crate::requests::RequestKey;
use crate::sys::process::{self, OtherProcess};
use crate::sys::socket::Socket;
use crate::topology::Interface;

/// How many changes are kept for an application that does not take them.
const MAX_CHANGES: usize = 1 << 16;

/// A peer has joined or, with the reason, left.
pub(crate) type Change = (PeerId, Option<Error>);

/// A worker's connections to itself.
#[derive(Clone, Copy)]
pub(crate) enum Loopback {
    /// The one that its own address leads to.
    Public,
    /// The one on which it copies between its own regions.
    Private,
}

pub(crate) struct Peers {
    /// See [`Connector::allows_long_connect`]. It applies to calls by address.
    pub(crate) allows_long_connect: bool,
    identity: Identity,
    acceptor: Acceptor,
    connectors: FxHashMap<PeerIndex, Connector>,
    /// The connections that an address led to, until they begin to close.
    by_worker: FxHashMap<WorkerId, PeerIndex>,
    waiting_callers: WaitingCallers,
    preparations: Preparations,
    /// Each becomes readable when its peer's process exits, even if a child of that still holds the socket.
    pidfds: FxHashMap<PeerIndex, OwnedFd>,
    /// The worker's own connection to itself, of which the application hears nothing.
    private_loopback: Option<PeerId>,
    lanes: LaneOpeners,
    socket_checks: SocketChecks,
    heartbeats: Heartbeats,
    holds: Holds,
    closes: Closes,
    /// The removed connections whose links are still being freed, each with the requests to close it.
    freeing: FxHashMap<PeerId, Vec<RequestKey>>,
    changes: VecDeque<Change>,
}

impl Peers {
    pub(crate) fn new(interfaces: Vec<Interface>, cx: &Cx) -> Result<Self> {
        Ok(Self {
            allows_long_connect: false,
            acceptor: Acceptor::open(&interfaces, cx)?,
            identity: Identity::new(cx.worker, &cx.settings, interfaces)?,
            connectors: FxHashMap::default(),
            by_worker: FxHashMap::default(),
            waiting_callers: WaitingCallers::default(),
            preparations: Preparations::default(),
            pidfds: FxHashMap::default(),
            private_loopback: None,
            lanes: LaneOpeners::default(),
            socket_checks: SocketChecks::default(),
            heartbeats: Heartbeats::default(),
            holds: Holds::default(),
            closes: Closes::default(),
            freeing: FxHashMap::default(),
            changes: VecDeque::new(),
        })
    }

    pub(crate) fn address(&self) -> Address {
        self.acceptor.address(self.identity.info.location)
    }

    /// Whether the settings allow RDMA, and the host has a NIC for it.
    pub(crate) fn may_use_rdma(&self) -> bool {
        self.identity.info.switches.rdma
    }

    /// Connects to another worker.
    pub(crate) fn connect(&mut self, address: Address, cx: &mut Cx) -> Result<PeerId> {
        let worker = address.location.worker;
        if let Some(&peer) = self.by_worker.get(&worker) {
            self.holds.hold(peer);
            return Ok(cx.links[peer].id);
        }
        let peer = self.add(Some(worker), cx);
        self.holds.hold(peer);
        let mut connector = Connector::new(peer, None, Secret::new(&address.secret), cx.now());
        connector.allows_long_connect = self.allows_long_connect;
        let ports = self.identity.routes_to(&address);
        connector.set_target(address.location, &ports, &self.identity.info, &cx.settings);
        self.connectors.insert(peer, connector);
        self.advance_connector(peer, cx)?;
        Ok(cx.links[peer].id)
    }

    /// Fails if our settings and the address leave no way to its worker, and otherwise says whether shared memory may be one.
    pub(crate) fn check_address(&self, address: &Address, cx: &Cx) -> Result<bool> {
        match connector::check_address(address, &self.identity, &cx.settings) {
            _ if address.location.worker == cx.worker => Ok(true),
            // The worker has called us.
            Err(_) if self.by_worker.contains_key(&address.location.worker) => Ok(false),
            checked => checked,
        }
    }

    /// Dials the best socket of another worker, with no handshake to follow. It fails if the worker has exited.
    pub(crate) fn check_liveness(&self, address: &Address, cx: &Cx) -> Result<Option<Socket>> {
        match address.location.worker == cx.worker {
            true => Ok(None),
            false => connector::check_liveness(address, &self.identity, &cx.settings),
        }
    }

    /// Takes a hold on a connection of the worker to itself, if that is open.
    pub(crate) fn find_loopback(&mut self, kind: Loopback, cx: &Cx) -> Option<PeerId> {
        let peer = match kind {
            Loopback::Public => *self.by_worker.get(&cx.worker)?,
            Loopback::Private => cx.links.live(self.private_loopback?).ok()?,
        };
        self.holds.hold(peer);
        Some(cx.links[peer].id)
    }

    /// Connects the worker to itself by this link, unless another thread has just done so.
    pub(crate) fn add_loopback(&mut self, kind: Loopback, link: ShmLink, cx: &mut Cx) -> Result<PeerId> {
        if let Some(id) = self.find_loopback(kind, cx) {
            return Ok(id);
        }
        let is_private = matches!(kind, Loopback::Private);
        let peer = self.add((!is_private).then_some(cx.worker), cx);
        let id = cx.links[peer].id;
        if is_private {
            self.private_loopback = Some(id);
        }
        self.holds.hold(peer);
        self.attach(peer, Sockets::Shm(link), self.identity.info, cx)
            .inspect_err(|error| self.begin_close(peer, error.clone(), cx))?;
        // The `transports` setting is about the application's connections, and the private one is none of them.
        cx.links[peer].placement.switches.to_itself |= is_private;
        Ok(id)
    }

    pub(crate) fn is_private_loopback(&self, id: PeerId) -> bool {
        self.private_loopback == Some(id)
    }

    /// Begins a connection to a `host:port`. The caller looks the name up, and passes it to `handle_resolved`.
    pub(crate) fn connect_to_listener(&mut self, name: &str, cx: &mut Cx) -> PeerId {
        let peer = self.add(None, cx);
        self.connectors
            .insert(peer, Connector::new(peer, Some(name.to_owned()), self.acceptor.token(), cx.now()));
        cx.events.request(Wakeup::Sweep);
        cx.links[peer].id
    }

    pub(crate) fn handle_resolved(
        &mut self,
        id: PeerId,
        addresses: Result<Vec<SocketAddr>>,
        cx: &mut Cx,
    ) -> Result<()> {
        let peer = cx.links.live(id)?;
        let addresses = addresses.inspect_err(|error| self.begin_close(peer, error.clone(), cx))?;
        if let Some(address) = addresses.iter().find(|address| !address.ip().to_canonical().is_loopback())
            && cx.settings.encrypt
            && cx.settings.token.is_none()
        {
            log!(
                WARN,
                "there is no token, so encrypt cannot tell {address} from somebody in between; set MEMFERRY_TOKEN"
            );
        }
        if let Some(connector) = self.connectors.get_mut(&peer) {
            connector.set_addresses(addresses);
        }
        self.advance_connector(peer, cx)
    }

    /// Listens at the first of these addresses that can be bound. It returns the listener's number and address.
    pub(crate) fn listen(
        &mut self,
        name: &str,
        addresses: &[SocketAddr],
        cx: &mut Cx,
    ) -> Result<(u64, SocketAddr)> {
        self.acceptor.listen(name, addresses, cx)
    }

    pub(crate) fn stop_listening(&mut self, listener: u64) {
        self.acceptor.stop_listening(listener);
    }

    #[inline]
    pub(crate) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub(crate) fn take_changes(&mut self) -> VecDeque<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Takes the callers that are waiting, as far as their handshakes have come.
    pub(crate) fn accept(&mut self, cx: &mut Cx) {
        for (caller, asked) in self.acceptor.poll(&self.identity.info, cx) {
            let ip = caller.socket.socket().peer_ip();
            let outcome = match asked {
                Asked::Connection(hello) if hello.over_tcp => self.answer(caller, hello, None, cx),
                Asked::Connection(hello) => {
                    self.waiting_callers.push(caller, hello, cx);
                    continue;
                }
                Asked::ExtraLane { link_id, number } => {
                    let is_short = self.acceptor.kept_lanes.is_short_of_descriptors(cx.now());
                    self.lanes.accept(caller, link_id, number, is_short, cx)
                }
            };
            if let Err(error) = outcome {
                self.acceptor.log_refusal(ip, &error);
            }
        }
    }

    pub(crate) fn handle_link_memory_created(&mut self, cx: &mut Cx) {
        if let Some((caller, hello, memory)) = self.waiting_callers.pop()
            && let Err(error) = self.answer(caller, hello, Some(memory), cx)
        {
            self.acceptor.log_refusal(None, &error);
        }
        self.waiting_callers.create_next_memory(cx);
    }

    /// Opens lanes until the connection has this many, if we are the side that called.
    pub(crate) fn open_lanes(&mut self, peer: PeerIndex, count: usize, cx: &mut Cx) {
        self.lanes.open(peer, count, &self.identity, cx);
    }

    /// Takes a `Frame::LaneOpened`.
    pub(crate) fn handle_lane_opened(&mut self, peer: PeerIndex, number: LaneNumber, cx: &mut Cx) {
        self.lanes.handle_opened(peer, number, cx);
    }

    /// Takes a `Frame::Ports`.
    pub(crate) fn handle_ports(
        &mut self,
        peer: PeerIndex,
        reached_at: SocketAddr,
        ports: Vec<SocketAddr>,
        cx: &Cx,
    ) {
        self.lanes.handle_ports(peer, reached_at, ports, &self.identity, cx);
    }

    /// When `check_sockets_if_due` next has something to do.
    pub(crate) fn next_socket_check(&self) -> Option<Instant> {
        self.socket_checks.due()
    }

    pub(crate) fn check_sockets_if_due(&mut self, cx: &mut Cx) {
        self.socket_checks.run_if_due(cx);
    }

    pub(crate) fn handle_link_prepared(&mut self, id: PeerId, cx: &mut Cx) {
        if let Some(peer) = cx.links.find(id)
            && let Err(error) = self.end_preparation(peer, cx)
        {
            self.begin_close(peer, error, cx);
        }
    }

    fn end_preparation(&mut self, peer: PeerIndex, cx: &mut Cx) -> Result<()> {
        self.preparations.take(peer)?.map_or(Ok(()), |(sockets, info)| self.attach(peer, sockets, info, cx))
    }

    /// Tries again what asked for `Wakeup::Retry`.
    pub(crate) fn retry(&mut self, cx: &mut Cx) {
        self.accept(cx);
        self.advance_connectors(cx);
        self.check_dying_peers(cx);
    }

    /// Looks at deadlines, and returns whether it needs another sweep.
    pub(crate) fn sweep(&mut self, cx: &mut Cx) -> bool {
        self.advance_connectors(cx);
        for peer in self.heartbeats.sweep(cx) {
            self.handle_silence(peer, cx);
        }
        self.acceptor.sweep(cx)
            | self.lanes.sweep(&self.identity, cx)
            | !self.connectors.is_empty()
            | !self.heartbeats.is_empty()
    }

    /// Makes peers treat this worker as another process, though one that `process_vm_*` does not reach.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn pose_as_process(&mut self, incarnation: u64) {
        self.identity.info.process.incarnation = incarnation;
    }

    /// Adds a connection. With a `worker`, it becomes the one connection that the worker's address leads to.
    fn add(&mut self, worker: Option<WorkerId>, cx: &mut Cx) -> PeerIndex {
        let peer = cx.links.add(worker);
        self.by_worker.extend(worker.map(|worker| (worker, peer)));
        peer
    }

    fn advance_connectors(&mut self, cx: &mut Cx) {
        for peer in self.connectors.keys().copied().collect::<Vec<_>>() {
            // If connecting fails, the endpoint's requests report that.
            let _ = self.advance_connector(peer, cx);
        }
    }

    /// Goes on with connecting, as far as that needs no waiting. If this fails, the connection has begun to close.
    fn advance_connector(&mut self, peer: PeerIndex, cx: &mut Cx) -> Result<()> {
        let Some(connector) = self.connectors.get_mut(&peer) else { return Ok(()) };
        let outcome = connector.advance(&self.identity, cx).and_then(|welcome| match welcome {
            Some((Welcome::Tcp(sockets), info)) => self.establish(peer, *sockets, info, cx),
            Some((Welcome::Shm { socket, memory }, info)) => {
                self.connectors.remove(&peer);
                self.preparations.map_link(peer, socket, memory, info, cx);
                Ok(())
            }
            None => Ok(()),
        });
        outcome.inspect_err(|error| self.begin_close(peer, error.clone(), cx))
    }

    /// Lets in a worker that has proved its secret, unless there is a connection to it. An error is why it was refused.
    /// `memory` is `None` for a TCP caller.
    fn answer(&mut self, caller: Caller, hello: Hello, memory: Option<NewMemory>, cx: &mut Cx) -> Result<()> {
        let Hello { info, over_tcp, link_id, is_separate } = hello;
        let placement = self.identity.placement_of(&info, over_tcp, None);
        let worker = (!is_separate).then_some(info.location.worker);
        let existing = worker.and_then(|worker| self.by_worker.get(&worker).copied());
        if over_tcp && !placement.switches.uses_network() {
            caller.answer(&Answer::TcpIsOff, None);
            return Ok(());
        } else if placement.switches.strict && placement.has_slow_link() {
            caller.answer(&Answer::TooSlow, None);
            return Err(link_too_slow());
        } else if existing.is_some_and(|peer| self.outranks_caller(peer, info.location.worker, cx)) {
            caller.answer(&Answer::Busy, None);
            return Ok(());
        }

        let first_lane = self.acceptor.kept_lanes.take(link_id).filter(|_| over_tcp);
        if over_tcp && first_lane.is_none() {
            caller.answer(&Answer::LaneLost, None);
            return Ok(());
        } else if let Some(lane) = &first_lane
            && [lane.tls.is_some(), caller.socket.is_encrypted()] != [placement.switches.encrypt; 2]
        {
            return Err(Error::protocol("its sockets are not encrypted as its settings say"));
        }
        let memory = match memory.transpose() {
            Ok(memory) => memory,
            Err(error) => {
                // Most likely other callers hold every descriptor for now.
                caller.answer(&Answer::Busy, None);
                return Err(error);
            }
        };
        let welcome = Answer::Welcome(Box::new(self.identity.info));
        // The caller may have given up, or have taken our own call instead.
        let Some(channel) = caller.answer(&welcome, memory.as_ref().map(|(_, file)| file.as_fd())) else {
            return Ok(());
        };
        let peer = existing.unwrap_or_else(|| self.add(worker, cx));
        let sockets = match (memory, first_lane) {
            (Some((memory, _)), _) => Sockets::Shm(ShmLink::new(memory, channel.socket, false)),
            (None, Some(first_lane)) => {
                // A caller that came by a listener knows no other port, and the listener may close.
                if is_separate
                    && info.features.has(Features::EXTRA_LANES)
                    && let Ok(reached_at) = channel.socket.local_address()
                {
                    cx.post(peer, &Frame::Ports { reached_at, ports: self.acceptor.ports.clone() });
                }
                Sockets::Tcp { channel, first_lane, opener: LaneOpener::PeerCalls(link_id) }
            }
            (None, None) => unreachable!("a caller has shared memory or a lane"),
        };
        self.establish(peer, sockets, *info, cx)
            .inspect_err(|error| self.begin_close(peer, error.clone(), cx))
    }

    /// Whether our connection to a worker takes precedence over that worker's call. When two workers have said hello to
    /// each other at once, the call of the lower id wins.
    fn outranks_caller(&self, peer: PeerIndex, caller: WorkerId, cx: &Cx) -> bool {
        self.connectors.get(&peer).is_none_or(|connector| connector.has_said_hello() && cx.worker < caller)
    }

    /// Makes the link of a connection whose handshake is over.
    fn establish(&mut self, peer: PeerIndex, sockets: Sockets, info: WorkerInfo, cx: &mut Cx) -> Result<()> {
        self.connectors.remove(&peer);
        if let Sockets::Tcp { channel, first_lane, .. } = &sockets
            && self.identity.placement_of(&info, true, None).may_use_fabric()
            && fabric::start_examining()
        {
            // Nobody reads the sockets meanwhile, so they must not wake the service thread.
            [channel, first_lane].iter().for_each(|channel| cx.poller.unwatch(&channel.socket));
            self.preparations.examine_fabric(peer, sockets, info, cx);
            return Ok(());
        }
        self.attach(peer, sockets, info, cx)
    }

    fn attach(&mut self, peer: PeerIndex, sockets: Sockets, info: WorkerInfo, cx: &mut Cx) -> Result<()> {
        let (medium, placement) = match sockets {
            Sockets::Shm(link) => {
                cx.poller.watch(&link.socket, Token::Peer(peer).into())?;
                let pid = link.socket.peer_pid();
                let mut placement = self.identity.placement_of(&info, false, pid);
                if let Some(pid) = pid.filter(|&pid| pid != getpid()) {
                    let process = OtherProcess { pid, info: info.process };
                    self.watch_for_exit(peer, process, cx);
                    if self.identity.info.switches.process_vm {
                        placement.own_vm = process::probe(process);
                    }
                }
                (Medium::Shm(link), placement)
            }
            Sockets::Tcp { channel, first_lane, opener } => {
                cx.poller.unwatch(&first_lane.socket);
                let mut link = TcpLink::new(channel, first_lane, cx.settings.keepalive_timeout)?;
                link.awaits_caller = matches!(opener, LaneOpener::PeerCalls(_));
                if info.features.has(Features::EXTRA_LANES) {
                    self.lanes.add_peer(peer, opener);
                }
                self.socket_checks.add_peer(peer, cx);
                if link.channel.tls.is_some() && self.identity.info.switches.rdma && info.switches.rdma {
                    log!(
                        INFO,
                        "Endpoint({}) goes without RDMA: {}",
                        cx.links[peer].id.serial(),
                        Obstacle::Encrypted
                    );
                }
                (Medium::Tcp(link), self.identity.placement_of(&info, true, None))
            }
        };
        let link = &mut cx.links[peer];
        (link.worker, link.info, link.placement) = (Some(info.location.worker), Some(info), placement);
        let id = link.id;
        cx.links.attach(peer, medium, &mut cx.events)?;
        self.heartbeats.add_peer(
            peer,
            info.answer_timeout.map(|timeout| Duration::from_millis(timeout.into())),
            cx,
        );
        log!(DEBUG, "{} is connected: {placement:?}", cx.links.label(id));
        if placement.has_slow_link() {
            warn_once!("slow path: {}. This first happened with {}", slow_link(), cx.links.label(id));
        }
        cx.events.push(Event::Connected(peer));
        self.report((id, None), cx);
        Ok(())
    }

    fn watch_for_exit(&mut self, peer: PeerIndex, process: OtherProcess, cx: &mut Cx) {
        cx.links[peer].process = Some(process);
        if let Ok(pidfd) = pidfd_open(process.pid, PidfdFlags::empty())
            && cx.poller.watch(&pidfd, Token::Peer(peer).into()).is_ok()
        {
            self.pidfds.insert(peer, pidfd);
        }
    }

    fn report(&mut self, change: Change, cx: &mut Cx) {
        if self.is_private_loopback(change.0) {
            return;
        }
        if self.changes.len() == MAX_CHANGES {
            self.changes.pop_front();
        }
        self.changes.push_back(change);
        cx.requests.add_news();
    }
}

#[cfg(test)]
mod tests;
