//! Beginning a connection, and making it one once its sockets are there. `dial` and `door` lie between.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::connection::{Connection, PeerProcess};
use super::dial::Dial;
use super::network::Role;
use super::outbox::Outgoing;
use super::piping::Piping;
use super::service::Token;
use super::{Engine, Peer, PeerId};
use crate::error::Result;
use crate::link::{Link, Medium, ShmLink, TcpLink};
use crate::mover::pipe::LANES;
use crate::protocol::budget::{Allowance, Holdings};
use crate::protocol::frame::Frame;
use crate::protocol::handshake::{Card, Secret};
use crate::protocol::obstacle::Obstacle;
use crate::protocol::placement::{Distance, Placement};
use crate::protocol::sealed::{Address, WorkerId};
use crate::sys::process;
use crate::sys::socket::Socket;
use crate::{Error, topology};

pub(super) enum Sockets {
    Shm(ShmLink),
    /// That of the link, and the `SIDE_SOCKETS`.
    Tcp(Socket, Vec<Socket>),
}

/// The lanes, and then the sentinel. The handshake calls them all lanes.
pub(super) const SIDE_SOCKETS: usize = LANES + 1;

fn slow_link() -> String {
    format!("host memory and messages go by the network, not by shared memory: {}", Obstacle::NoSharedSocket)
}

pub(super) fn link_too_slow() -> Error {
    Error::slow_path(&slow_link())
}

impl Engine {
    pub(crate) fn address(&self) -> Address {
        Address {
            whereabouts: self.card.whereabouts,
            ports: self.door.ports.clone(),
            secret: self.door.address_secret,
        }
    }

    pub(crate) fn connect(&mut self, Address { whereabouts, mut ports, secret }: Address) -> Result<PeerId> {
        if let Some(&peer) = self.by_worker.get(&whereabouts.worker) {
            return Ok(self.connections[peer].id);
        }
        let (peer, own) = (self.add_connection(Some(whereabouts.worker)), self.card);
        let endpoint = self.connections[peer].id;
        if whereabouts.worker == own.whereabouts.worker {
            let linked = ShmLink::loopback().and_then(|link| self.establish(peer, Sockets::Shm(link), &own));
            return linked.inspect_err(|error| self.end(peer, error.clone())).map(|()| endpoint);
        }
        let may_share_network = own.whereabouts.site.shares_network(whereabouts.site) != Some(false);
        topology::order_routes(&mut ports, &self.interfaces, may_share_network);
        let mut dial = Dial::new(None, Secret::new(&secret));
        dial.aim(&own, self.settings.socket_dir.is_some(), whereabouts, &ports);
        self.connections[peer].dial = Some(Box::new(dial));
        self.advance_dial(peer).map(|()| endpoint)
    }

    /// `on_resolved` follows.
    pub(crate) fn connect_to_listener(&mut self, name: &str) -> PeerId {
        let peer = self.add_connection(None);
        self.connections[peer].dial =
            Some(Box::new(Dial::new(Some(name.to_owned()), self.door.token.clone())));
        self.schedule_sweep();
        self.connections[peer].id
    }

    pub(crate) fn on_resolved(&mut self, endpoint: PeerId, addresses: Result<Vec<SocketAddr>>) -> Result<()> {
        let peer = self.live(endpoint)?;
        let addresses = addresses.inspect_err(|error| self.end(peer, error.clone()))?;
        if let Some(dial) = &mut self.connections[peer].dial {
            dial.resolved(addresses);
        }
        self.advance_dial(peer)
    }

    /// With a worker, it is the one connection that their addresses lead to.
    pub(super) fn add_connection(&mut self, worker: Option<WorkerId>) -> Peer {
        let peer = self.connections.vacant_key();
        self.connections.insert(Connection::new(PeerId::new(peer), worker));
        self.by_worker.extend(worker.map(|worker| (worker, peer)));
        peer
    }

    /// `pid` is the kernel's word for the other end of a Unix socket.
    pub(super) fn placement_of(&self, card: &Card, over_tcp: bool, pid: Option<Pid>) -> Placement {
        let (own, theirs) = (self.card.whereabouts, card.whereabouts);
        let distance = if over_tcp && own.site.shares_host(theirs.site) != Some(true) {
            Distance::Network
        } else if card.process.incarnation != self.card.process.incarnation
            || !(over_tcp || pid == Some(getpid()))
        {
            Distance::Host
        } else if own.worker == theirs.worker {
            Distance::Itself
        } else {
            Distance::Process
        };
        Placement {
            distance,
            over_tcp,
            switches: self.card.switches.with(card.switches),
            ..Placement::default()
        }
    }

    pub(super) fn establish(&mut self, peer: Peer, sockets: Sockets, card: &Card) -> Result<()> {
        let mut process = PeerProcess { incarnation: card.process.incarnation, ..PeerProcess::default() };
        let (medium, placement) = match sockets {
            Sockets::Shm(link) => {
                let token = Token::Connection(peer).into();
                self.poller.watch(&link.socket, token)?;
                let pid = link.socket.peer_pid();
                let mut placement = self.placement_of(card, false, pid);
                process.pid = pid.filter(|&pid| pid != getpid());
                process.pidfd = (process.pid)
                    .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok())
                    .filter(|pidfd| self.poller.watch(pidfd, token).is_ok());
                if let Some(pid) = process.pid.filter(|_| self.card.switches.process_vm) {
                    placement.own_vm = process::probe(pid, card.process);
                }
                (Medium::Shm(link), placement)
            }
            Sockets::Tcp(socket, mut lanes) => {
                let sentinel =
                    lanes.pop().ok_or_else(|| Error::protocol("it came without its other sockets"))?;
                let others = [(&socket, Role::Link), (&sentinel, Role::Sentinel)];
                for (socket, role) in lanes.iter().map(|lane| (lane, Role::Lane)).chain(others) {
                    self.poller.unwatch(socket);
                    self.network.watch(peer, socket, role)?;
                }
                let link = TcpLink::new(socket, sentinel, self.settings.keepalive_timeout)?;
                self.connections[peer].piping = Some(Box::new(Piping::new(lanes)));
                self.network.peers.push(peer);
                (Medium::Tcp(link), self.placement_of(card, true, None))
            }
        };
        let connection = &mut self.connections[peer];
        (connection.dial, connection.link) = (None, Some(Link::new(medium)));
        (connection.worker, connection.process, connection.placement) =
            (Some(card.whereabouts.worker), process, placement);
        connection.rendezvous_threshold = self.settings.rendezvous_threshold(placement.is_on_one_host());
        connection.throttle.allowance = Allowance::new(card.receive_budget);
        connection.holdings = Holdings::new(self.card.receive_budget);
        connection.pulse.owed_within =
            card.answer_timeout.map(|timeout| Duration::from_millis(timeout.into()));
        // Ahead of all that was queued meanwhile. While RDMA is set up, it also keeps messages from bypassing the outbox.
        connection.outbox.push_front(Outgoing::frame(&Frame::Abilities(placement.own_vm), None));
        let endpoint = connection.id;
        self.start_polling(peer);
        if card.answer_timeout.or(self.card.answer_timeout).is_some() {
            self.schedule_sweep();
        }
        if placement.over_tcp && placement.switches.rdma {
            self.begin_rdma(peer);
        }
        self.flush_outbox(peer);
        log!(DEBUG, "Endpoint({}) is connected: {placement:?}", endpoint.serial());
        if placement.has_slow_link() {
            warn_once!("slow path: {}", slow_link());
        }
        self.report(endpoint, None);
        Ok(())
    }
}
