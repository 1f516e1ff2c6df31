//! Where others call this worker, and who is let in.
//!
//! A worker listens on an abstract Unix socket, in the socket directory, on a TCP port of its own, and wherever the
//! application opens a listener. A listener only tells a caller that has the token how to come in, which it then does
//! as if it had been given an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::connect::{SIDE_SOCKETS, Sockets, link_too_slow};
use super::service::Token;
use super::teardown::worker_dropped;
use super::{Engine, Peer};
use crate::error::Result;
use crate::link::ShmLink;
use crate::link::handshake::{Hearing, Stranger};
use crate::protocol::handshake::{Answer, Card, Nonce, Request, Secret};
use crate::protocol::sealed::WorkerId;
use crate::settings::Settings;
use crate::sys::poll::{Poller, is_readable};
use crate::sys::random_bytes;
use crate::sys::socket::{Socket, abstract_name};
use crate::sys::socket_file::SocketFile;
use crate::topology::{self, Interface};
use crate::{Error, ErrorKind};

/// While this many have proved nothing, other callers wait in the kernel's queue.
const MAX_STRANGERS: usize = 256;
/// Then the oldest makes way, once it has had this long.
const STRANGERS_TURN: Duration = Duration::from_secs(1);
/// They keep an address short.
const MAX_PORTS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Entrance {
    Unix,
    Tcp,
    Listener(u64),
}

pub(super) struct Door {
    entrances: Vec<(Entrance, Socket)>,
    file: Option<SocketFile>,
    /// Where our own TCP entrances are.
    pub(super) ports: Vec<SocketAddr>,
    pub(super) address_secret: [u8; 16],
    pub(super) token: Secret,
    salt: Nonce,
    /// Oldest first.
    strangers: Vec<(Entrance, Stranger, Instant)>,
    lanes: Vec<(Nonce, Socket, Instant)>,
    refusals: u64,
}

impl Door {
    pub(super) fn open(
        worker: WorkerId,
        settings: &Settings,
        interfaces: &[Interface],
        poller: &Poller,
    ) -> Result<Self> {
        let mut door = Self {
            entrances: Vec::new(),
            file: None,
            ports: Vec::new(),
            address_secret: random_bytes()?,
            token: Secret::new(settings.token.as_deref().unwrap_or_default().as_bytes()),
            salt: random_bytes()?,
            strangers: Vec::new(),
            lanes: Vec::new(),
            refusals: 0,
        };
        if settings.switches().shm {
            door.open_unix(worker, settings)?;
        }
        if settings.switches().uses_network() {
            door.open_tcp(settings, interfaces);
        }
        door.entrances.iter().try_for_each(|(_, socket)| poller.watch(socket, Token::Door.into()))?;
        Ok(door)
    }

    fn open_unix(&mut self, worker: WorkerId, settings: &Settings) -> Result<()> {
        let socket = abstract_name(worker).and_then(|name| Socket::listen(&name));
        self.entrances
            .push((Entrance::Unix, socket.map_err(|cause| Error::system("listen on a Unix socket", cause))?));
        if let Some(directory) = &settings.socket_dir {
            let (socket, file) = SocketFile::listen(directory, worker).map_err(|cause| {
                let too_long = cause.raw_os_error() == Some(Errno::NAMETOOLONG.raw_os_error());
                let hint = if too_long { ", whose path may have 64 bytes" } else { "" };
                Error::system(&format!("listen in the socket_dir {directory}{hint}"), cause)
            })?;
            self.entrances.push((Entrance::Unix, socket));
            self.file = Some(file);
        }
        Ok(())
    }

    /// A worker that gets no port can still be reached on its host, and can call others.
    fn open_tcp(&mut self, settings: &Settings, interfaces: &[Interface]) {
        let usable = topology::usable(interfaces, settings);
        let ips = usable.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip).take(MAX_PORTS);
        let mut listen = |ip: IpAddr| {
            let socket = Socket::listen_tcp((ip, 0).into())?;
            let port = socket.local_address()?.port();
            self.entrances.push((Entrance::Tcp, socket));
            Ok::<_, Errno>(port)
        };
        let shared = (settings.net_devices.allows_all())
            .then(|| listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into())));
        for ip in ips {
            match shared.unwrap_or_else(|| listen(ip)) {
                Ok(port) => self.ports.push((ip, port).into()),
                Err(cause) => log!(INFO, "no TCP port at {ip}: {cause}"),
            }
        }
    }

    pub(super) fn close(&mut self) {
        self.entrances.drain(..).for_each(|(_, socket)| socket.stop_listening());
        self.file = None;
        self.strangers.clear();
        self.lanes.clear();
    }

    /// A port scan must not fill the log.
    fn note_refusal(&mut self, caller: Option<IpAddr>, error: &Error) {
        self.refusals += 1;
        let (count, caller) = (self.refusals, caller.map_or("this host".to_owned(), |ip| ip.to_string()));
        match count <= 8 || count.is_power_of_two() {
            true => log!(WARN, "refused a caller from {caller} ({count} so far): {error}"),
            false => log!(DEBUG, "refused a caller from {caller}: {error}"),
        }
    }
}

impl Engine {
    /// Listens at the first of these addresses that can be bound.
    pub(crate) fn listen(&mut self, name: &str, addresses: &[SocketAddr]) -> Result<(u64, SocketAddr)> {
        let is_guarded = self.settings.token.is_some() || self.settings.listen_without_token;
        if self.shut_down {
            return Err(worker_dropped());
        } else if !is_guarded && addresses.iter().any(|address| !address.ip().to_canonical().is_loopback()) {
            return Err(Error::invalid(format!(
                "{name} is not a loopback address, and there is no token, so anybody could connect; set MEMFERRY_TOKEN \
                 on both sides, or allow that with MEMFERRY_LISTEN_WITHOUT_TOKEN=yes"
            )));
        }
        let mut socket = Err(Errno::ADDRNOTAVAIL);
        for &address in addresses {
            socket = socket.or_else(|_| Socket::listen_tcp(address));
        }
        let (address, socket) = socket
            .and_then(|socket| Ok((socket.local_address()?, socket)))
            .map_err(|cause| Error::system(&format!("listen at {name}"), cause))?;
        self.poller.watch(&socket, Token::Door.into())?;
        let id = self.fresh_id();
        self.door.entrances.push((Entrance::Listener(id), socket));
        Ok((id, address))
    }

    pub(crate) fn stop_listening(&mut self, listener: u64) {
        let Door { entrances, strangers, .. } = &mut self.door;
        let closed = entrances.extract_if(.., |(entrance, _)| *entrance == Entrance::Listener(listener));
        closed.for_each(|(_, socket)| socket.stop_listening());
        strangers.retain(|(entrance, ..)| *entrance != Entrance::Listener(listener));
    }

    pub(super) fn answer_door(&mut self) {
        for (entrance, stranger, since) in std::mem::take(&mut self.door.strangers) {
            self.hear(entrance, stranger, since);
        }
        for index in 0..self.door.entrances.len() {
            // So that a flood of callers leaves time for peers.
            self.has_timers |= (0..MAX_STRANGERS).all(|_| self.accept(index));
        }
        if !self.door.strangers.is_empty() || !self.door.lanes.is_empty() {
            self.schedule_sweep();
        }
    }

    /// Says whether there was a caller.
    fn accept(&mut self, index: usize) -> bool {
        let door = &mut self.door;
        if door.strangers.len() >= MAX_STRANGERS {
            if !is_readable(&door.entrances[index].1, Some(Duration::ZERO)) {
                return false;
            } else if door.strangers[0].2.elapsed() < STRANGERS_TURN {
                self.has_timers = true;
                return false;
            }
            let caller = door.strangers.remove(0).1.socket().peer_ip();
            let cause = format!(
                "it is the oldest of {MAX_STRANGERS} that have proved no secret, and more are waiting"
            );
            door.note_refusal(caller, &Error::new(ErrorKind::AccessDenied, cause));
        }
        let (entrance, listener) = &door.entrances[index];
        let (entrance, accepted) = (*entrance, listener.accept());
        // Out of descriptors, most likely. The caller stays queued.
        self.has_timers |= accepted.is_err();
        let Ok(Some(socket)) = accepted else { return false };
        if let Ok(stranger) =
            self.poller.watch(&socket, Token::Door.into()).and_then(|()| Stranger::new(socket))
        {
            self.hear(entrance, stranger, Instant::now());
        }
        true
    }

    /// Says whether anybody still waits.
    pub(super) fn sweep_door(&mut self) -> bool {
        let (Door { strangers, lanes, .. }, patience) = (&mut self.door, self.settings.connect_timeout);
        strangers.retain(|(.., since)| since.elapsed() < patience);
        lanes.retain(|(_, lane, since)| {
            since.elapsed() < patience && !is_readable(lane, Some(Duration::ZERO))
        });
        !strangers.is_empty() || !lanes.is_empty()
    }

    fn hear(&mut self, entrance: Entrance, mut stranger: Stranger, since: Instant) {
        // Indices into `secrets`.
        const GUEST: usize = 1;
        const TOKEN: usize = 2;
        let door = &mut self.door;
        let has_guests = door.entrances.iter().any(|(entrance, _)| matches!(entrance, Entrance::Listener(_)));
        let secrets =
            [&Secret::new(&door.address_secret), &door.token.for_guests(&door.salt), &door.token.clone()];
        let known = 1 + usize::from(has_guests) + usize::from(matches!(entrance, Entrance::Listener(_)));
        let caller = stranger.socket().peer_ip();
        let admitted = match stranger.hear(&secrets[..known]) {
            Ok(Hearing::Pending) => return door.strangers.push((entrance, stranger, since)),
            Ok(Hearing::Gone) => return,
            // Or a guest could take the place of a worker whose address it does not have.
            Ok(Hearing::Proved(GUEST, Request::Hello { separate: false, .. })) => {
                Err(Error::protocol("it came by a listener, and asks for the connection of an address"))
            }
            Ok(Hearing::Proved(index, request))
                if (index == TOKEN) == matches!(request, Request::Address) =>
            {
                self.grant(request, entrance != Entrance::Unix, stranger, secrets[index])
            }
            Ok(Hearing::Proved(..)) => Err(Error::protocol("its request does not go with its secret")),
            Err(error) => Err(error),
        };
        if let Err(error) = admitted {
            self.door.note_refusal(caller, &error);
        }
    }

    fn grant(&mut self, request: Request, over_tcp: bool, stranger: Stranger, secret: &Secret) -> Result<()> {
        let answer = match request {
            Request::Address => Answer::Address { whereabouts: self.card.whereabouts, salt: self.door.salt },
            _ if over_tcp && !self.card.switches.uses_network() => Answer::TcpIsOff,
            Request::Lane { ticket } => {
                let lane = stranger.answer(secret, &Answer::LaneKept, None).filter(|_| over_tcp);
                self.door.lanes.extend(lane.map(|lane| (ticket, lane, Instant::now())));
                return Ok(());
            }
            Request::Hello { card, ticket, separate } => {
                let (worker, placement) = (card.whereabouts.worker, self.placement_of(&card, over_tcp, None));
                let existing = self.by_worker.get(&worker).copied().filter(|_| !separate);
                if over_tcp && !placement.switches.uses_network() {
                    stranger.answer(secret, &Answer::TcpIsOff, None);
                    return Ok(());
                } else if placement.switches.strict && placement.has_slow_link() {
                    stranger.answer(secret, &Answer::TooSlow, None);
                    return Err(link_too_slow());
                } else if !existing.is_some_and(|peer| self.outranks_call(peer, worker)) {
                    let lanes = over_tcp.then(|| self.take_lanes(ticket)).transpose()?;
                    return self.admit(existing, (&card, separate), lanes, stranger, secret);
                }
                Answer::Busy
            }
        };
        stranger.answer(secret, &answer, None);
        Ok(())
    }

    /// When two workers have said hello to each other at once, that of the lower id wins.
    fn outranks_call(&self, peer: Peer, caller: WorkerId) -> bool {
        let connection = &self.connections[peer];
        let has_said_hello = connection.dial.as_ref().is_some_and(|dial| dial.has_said_hello());
        connection.link.is_some() || (has_said_hello && self.card.whereabouts.worker < caller)
    }

    fn take_lanes(&mut self, ticket: Nonce) -> Result<Vec<Socket>> {
        let lanes: Vec<_> =
            self.door.lanes.extract_if(.., |lane| lane.0 == ticket).map(|(_, lane, _)| lane).collect();
        match lanes.len() {
            SIDE_SOCKETS => Ok(lanes),
            _ => Err(Error::new(ErrorKind::Unreachable, "not all of its sockets arrived in time")),
        }
    }

    fn admit(
        &mut self,
        existing: Option<Peer>,
        (card, separate): (&Card, bool),
        lanes: Option<Vec<Socket>>,
        stranger: Stranger,
        secret: &Secret,
    ) -> Result<()> {
        let memory = lanes.is_none().then(ShmLink::create_memory).transpose()?;
        // The caller may have given up, or have taken our own call instead.
        let Some(socket) =
            stranger.answer(secret, &Answer::Welcome(self.card), memory.as_ref().map(AsFd::as_fd))
        else {
            return Ok(());
        };
        let peer = existing
            .unwrap_or_else(|| self.add_connection(Some(card.whereabouts.worker).filter(|_| !separate)));
        let sockets = match memory {
            Some(memory) => ShmLink::new(&memory, socket, false).map(Sockets::Shm),
            None => Ok(Sockets::Tcp(socket, lanes.unwrap_or_default())),
        };
        sockets
            .and_then(|sockets| self.establish(peer, sockets, card))
            .inspect_err(|error| self.end(peer, error.clone()))
    }
}
