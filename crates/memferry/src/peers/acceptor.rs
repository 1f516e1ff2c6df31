//! The sockets on which this worker listens, and checking the secrets of those who call it.
//!
//! A worker listens on an abstract Unix socket, in the socket directory, on a TCP port of its own, and wherever the
//! application opens a listener. A listener only tells a caller that has the token where the worker is. That caller,
//! a *guest*, then connects as if it had been given an address, with a secret derived from the token.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::handshake::{PendingPeer, Proof};
use super::kept_lanes::KeptLanes;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Token, Wakeup};
use crate::link::{LaneNumber, TcpChannel};
use crate::protocol::handshake::{Answer, Nonce, Request, Secret, WorkerInfo};
use crate::protocol::sealed::{Address, WorkerId, WorkerLocation};
use crate::settings::Settings;
use crate::sys::poll::is_readable;
use crate::sys::random_bytes;
use crate::sys::socket::{Socket, abstract_name};
use crate::sys::socket_file::SocketFile;
use crate::topology::{self, Interface};

/// While this many callers have proved nothing, further ones wait in the kernel's queue.
const MAX_PENDING: usize = 256;
/// At that limit, or without descriptors, the oldest caller is dropped to make room, once it has had this long.
pub(super) const MIN_PENDING_TIME: Duration = Duration::from_secs(1);
/// The most TCP ports in an address, which keeps it short.
pub(super) const MAX_PORTS: usize = 32;

/// The kind of listening socket that a caller came by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Unix,
    Tcp,
    /// A listener that the application opened, with its number.
    Listener(u64),
}

struct Pending {
    caller: PendingPeer,
    origin: Origin,
    since: Instant,
}

/// A caller that has proved its secret, and waits for the answer.
pub(super) struct Caller {
    pub(super) socket: PendingPeer,
    secret: Secret,
}

impl Caller {
    /// Returns the socket, unless the caller has gone.
    pub(super) fn answer(self, answer: &Answer, descriptor: Option<BorrowedFd<'_>>) -> Option<TcpChannel> {
        self.socket.answer(&self.secret, answer, descriptor)
    }
}

/// The requests that the acceptor cannot answer by itself.
pub(super) enum Asked {
    Connection(Hello),
    ExtraLane { link_id: Nonce, number: LaneNumber },
}

pub(super) struct Hello {
    pub(super) info: Box<WorkerInfo>,
    pub(super) over_tcp: bool,
    /// Names the lane that the caller has opened.
    pub(super) link_id: Nonce,
    /// The caller wants a connection apart from the one that our addresses lead to.
    pub(super) is_separate: bool,
}

pub(super) struct Acceptor {
    listening: Vec<(Origin, Socket)>,
    file: Option<SocketFile>,
    /// Where the worker's own TCP sockets listen.
    pub(super) ports: Vec<SocketAddr>,
    address_secret: [u8; 16],
    token: Secret,
    /// Mixed with the token to make the guests' secret.
    salt: Nonce,
    /// Oldest first.
    pending: VecDeque<Pending>,
    pub(super) kept_lanes: KeptLanes,
    refusals: u64,
}

impl Acceptor {
    pub(super) fn open(interfaces: &[Interface], cx: &Cx) -> Result<Self> {
        let settings = &*cx.settings;
        let mut acceptor = Self {
            listening: Vec::new(),
            file: None,
            ports: Vec::new(),
            address_secret: random_bytes()?,
            token: Secret::new(settings.token.as_deref().unwrap_or_default().as_bytes()),
            salt: random_bytes()?,
            pending: VecDeque::new(),
            kept_lanes: KeptLanes::default(),
            refusals: 0,
        };
        if settings.switches().shm {
            acceptor.open_unix(cx.worker, settings)?;
        }
        if settings.switches().uses_network() {
            acceptor.open_tcp(settings, interfaces)?;
        }
        acceptor
            .listening
            .iter()
            .try_for_each(|(_, socket)| cx.poller.watch(socket, Token::Acceptor.into()))?;
        Ok(acceptor)
    }

    fn open_unix(&mut self, worker: WorkerId, settings: &Settings) -> Result<()> {
        let socket = abstract_name(worker).and_then(|name| Socket::listen(&name));
        self.listening
            .push((Origin::Unix, socket.map_err(|cause| Error::system("listen on a Unix socket", cause))?));
        if let Some(directory) = &settings.socket_dir {
            let (socket, file) = SocketFile::listen(directory, worker).map_err(|cause| {
                let too_long = cause.raw_os_error() == Some(Errno::NAMETOOLONG.raw_os_error());
                let hint = if too_long { ", whose path may have 64 bytes" } else { "" };
                Error::system(&format!("listen in the socket_dir {directory}{hint}"), cause)
            })?;
            self.listening.push((Origin::Unix, socket));
            self.file = Some(file);
        }
        Ok(())
    }

    /// Listens on TCP. A worker that gets no port can still be reached on its host, and can call others. But one whose
    /// `tcp_port_range` is used up fails, since the user has asked for it to be reachable there.
    fn open_tcp(&mut self, settings: &Settings, interfaces: &[Interface]) -> Result<()> {
        let usable = topology::usable(interfaces, settings);
        let ips = usable.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip).take(MAX_PORTS);
        let mut listen = |ip: IpAddr| {
            let socket = listen_at((ip, 0).into(), settings)?;
            let port = socket.local_address()?.port();
            self.listening.push((Origin::Tcp, socket));
            Ok::<_, Errno>(port)
        };
        let wildcard_port = (settings.net_devices.allows_all())
            .then(|| listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into())));
        for ip in ips {
            match wildcard_port.unwrap_or_else(|| listen(ip)) {
                Ok(port) => self.ports.push((ip, port).into()),
                Err(cause @ (Errno::ADDRINUSE | Errno::ACCESS)) if settings.tcp_port_range.is_some() => {
                    return Err(cannot_listen(&ip.to_string(), 0, cause, settings));
                }
                Err(cause) => log!(INFO, "no TCP port at {ip}: {cause}"),
            }
        }
        Ok(())
    }

    pub(super) fn address(&self, location: WorkerLocation) -> Address {
        Address { location, ports: self.ports.clone(), secret: self.address_secret }
    }

    pub(super) fn token(&self) -> Secret {
        self.token.clone()
    }

    pub(super) fn listen(
        &mut self,
        name: &str,
        addresses: &[SocketAddr],
        cx: &mut Cx,
    ) -> Result<(u64, SocketAddr)> {
        let is_guarded = cx.settings.token.is_some() || cx.settings.listen_without_token;
        let is_public = addresses.iter().any(|address| !address.ip().to_canonical().is_loopback());
        if !is_guarded && is_public {
            return Err(Error::invalid(format!(
                "{name} is not a loopback address, and there is no token, so anybody could connect; set MEMFERRY_TOKEN \
                 on both sides, or allow that with MEMFERRY_LISTEN_WITHOUT_TOKEN=yes"
            )));
        }
        if is_public && cx.settings.encrypt && cx.settings.token.is_none() {
            log!(
                WARN,
                "{name} has no token, so encrypt cannot tell a caller from somebody in between; set MEMFERRY_TOKEN"
            );
        }
        let mut socket = Err(Errno::ADDRNOTAVAIL);
        for &address in addresses {
            socket = socket.or_else(|_| listen_at(address, &cx.settings));
        }
        let port = addresses.first().map_or(0, SocketAddr::port);
        let (address, socket) = socket
            .and_then(|socket| Ok((socket.local_address()?, socket)))
            .map_err(|cause| cannot_listen(name, port, cause, &cx.settings))?;
        cx.poller.watch(&socket, Token::Acceptor.into())?;
        let listener = cx.fresh_id();
        self.listening.push((Origin::Listener(listener), socket));
        Ok((listener, address))
    }

    pub(super) fn stop_listening(&mut self, listener: u64) {
        let closed = self.listening.extract_if(.., |(origin, _)| *origin == Origin::Listener(listener));
        closed.for_each(|(_, socket)| socket.stop_listening());
        self.pending.retain(|pending| pending.origin != Origin::Listener(listener));
    }

    pub(super) fn close(&mut self) {
        self.listening.drain(..).for_each(|(_, socket)| socket.stop_listening());
        self.file = None;
        self.pending.clear();
        self.kept_lanes = KeptLanes::default();
    }

    /// Accepts callers and advances their handshakes. It returns the requests that it has not answered itself.
    pub(super) fn poll(&mut self, own: &WorkerInfo, cx: &mut Cx) -> Vec<(Caller, Asked)> {
        let mut requests = Vec::new();
        for pending in std::mem::take(&mut self.pending) {
            requests.extend(self.advance(pending, own, cx));
        }
        for index in 0..self.listening.len() {
            let mut accepted = 0;
            while let Some(pending) = self.accept(index, cx) {
                requests.extend(self.advance(pending, own, cx));
                accepted += 1;
                // A flood of callers must leave time for the peers.
                if accepted == MAX_PENDING {
                    cx.events.request(Wakeup::Retry);
                    break;
                }
            }
        }
        if !self.pending.is_empty() || !self.kept_lanes.is_empty() {
            cx.events.request(Wakeup::Sweep);
        }
        requests
    }

    /// Drops the callers that have run out of time or hung up, and returns whether any is left.
    pub(super) fn sweep(&mut self, cx: &Cx) -> bool {
        let has_time = |since: Instant| cx.now() - since < cx.settings.connect_timeout;
        self.pending.retain(|pending| has_time(pending.since));
        self.kept_lanes.sweep(has_time);
        !self.pending.is_empty() || !self.kept_lanes.is_empty()
    }

    /// Logs a refusal. After the eighth, it is a warning only when the count is a power of two, so that a port scan
    /// cannot fill the log.
    pub(super) fn log_refusal(&mut self, caller: Option<IpAddr>, error: &Error) {
        self.refusals += 1;
        let count = self.refusals;
        let caller = caller.map_or("this host".to_owned(), |ip| ip.to_string());
        match count <= 8 || count.is_power_of_two() {
            true => log!(WARN, "refused a caller from {caller} ({count} so far): {error}"),
            false => log!(DEBUG, "refused a caller from {caller}: {error}"),
        }
    }

    /// Takes the next caller from the queue of one listening socket.
    fn accept(&mut self, index: usize, cx: &mut Cx) -> Option<Pending> {
        let has_callers = |this: &Self| is_readable(&this.listening[index].1, Some(Duration::ZERO));
        if self.pending.len() >= MAX_PENDING && !(has_callers(self) && self.drop_oldest_pending(cx)) {
            return None;
        }
        let (origin, listener) = &self.listening[index];
        let encrypts = *origin != Origin::Unix && cx.settings.encrypt;
        let watched = |socket| {
            cx.poller.watch(&socket, Token::Acceptor.into()).and_then(|()| PendingPeer::new(socket, encrypts))
        };
        match listener.accept().map(|socket| socket.map(watched)) {
            Ok(None) => None,
            Ok(Some(Ok(caller))) => Some(Pending { caller, origin: *origin, since: cx.now() }),
            // The process is most likely out of descriptors. The callers in the queue get another chance.
            Ok(Some(Err(_))) | Err(_) => {
                if has_callers(self) {
                    self.kept_lanes.handle_shortage(self.pending.len(), cx.now());
                    self.drop_oldest_pending(cx);
                }
                None
            }
        }
    }

    /// Makes room for a waiting caller, if the oldest has had its time, and returns whether it did.
    fn drop_oldest_pending(&mut self, cx: &mut Cx) -> bool {
        cx.events.request(Wakeup::Retry);
        let count = self.pending.len();
        let Some(oldest) = self.pending.pop_front_if(|oldest| cx.now() - oldest.since >= MIN_PENDING_TIME)
        else {
            return false;
        };
        let cause = format!("it is the oldest of {count} that have proved no secret, and more are waiting");
        self.log_refusal(oldest.caller.socket().peer_ip(), &Error::new(ErrorKind::AccessDenied, cause));
        true
    }

    fn advance(&mut self, pending: Pending, own: &WorkerInfo, cx: &Cx) -> Option<(Caller, Asked)> {
        let caller = pending.caller.socket().peer_ip();
        self.try_advance(pending, own, cx).unwrap_or_else(|error| {
            self.log_refusal(caller, &error);
            None
        })
    }

    /// An error is why the caller is refused.
    fn try_advance(
        &mut self,
        mut pending: Pending,
        own: &WorkerInfo,
        cx: &Cx,
    ) -> Result<Option<(Caller, Asked)>> {
        // Indices into `secrets`.
        const GUEST: usize = 1;
        const TOKEN: usize = 2;
        let secrets = [
            Secret::new(&self.address_secret),
            self.token.for_listener_address(&self.salt),
            self.token.clone(),
        ];
        let allowed = 2 + usize::from(matches!(pending.origin, Origin::Listener(_)));
        let (proved, request) = match pending.caller.read_proof(&secrets[..allowed])? {
            Proof::Incomplete => {
                self.pending.push_back(pending);
                return Ok(None);
            }
            Proof::HungUp => return Ok(None),
            Proof::Given { secret, request } => (secret, request),
        };
        let has_listener = self.listening.iter().any(|(origin, _)| matches!(origin, Origin::Listener(_)));
        if proved == GUEST && !has_listener && !matches!(request, Request::ExtraLane { .. }) {
            return Err(Error::new(ErrorKind::AccessDenied, "it came by a listener, and there is none now"));
        }
        // A guest could otherwise take the place of a worker whose address it does not have.
        if proved == GUEST && matches!(request, Request::Hello { separate: false, .. }) {
            return Err(Error::protocol("it came by a listener, and asks for the connection of an address"));
        } else if (proved == TOKEN) != matches!(request, Request::Address) {
            return Err(Error::protocol("its request does not go with its secret"));
        }

        let caller = Caller { socket: pending.caller, secret: secrets[proved].clone() };
        let over_tcp = pending.origin != Origin::Unix;
        match request {
            Request::Address => {
                caller.answer(&Answer::Address { location: own.location, salt: self.salt }, None);
            }
            _ if over_tcp && !own.switches.uses_network() => {
                caller.answer(&Answer::TcpIsOff, None);
            }
            Request::Hello { info, link_id, separate } => {
                let hello = Hello { info, over_tcp, link_id, is_separate: separate };
                return Ok(Some((caller, Asked::Connection(hello))));
            }
            _ if !over_tcp => return Err(Error::protocol("it offers a Unix socket as a lane")),
            Request::Lane { link_id } if self.kept_lanes.has_room(cx.now()) => {
                if let Some(channel) = caller.answer(&Answer::LaneKept, None) {
                    self.kept_lanes.keep(link_id, channel, cx.now());
                }
            }
            Request::Lane { .. } => {
                caller.answer(&Answer::Busy, None);
            }
            Request::ExtraLane { link_id, number } => {
                return Ok(Some((caller, Asked::ExtraLane { link_id, number })));
            }
        }
        Ok(None)
    }
}

/// Listens at an address. For port 0 it takes one from the `tcp_port_range`, if there is one.
fn listen_at(address: SocketAddr, settings: &Settings) -> Result<Socket, Errno> {
    match &settings.tcp_port_range {
        Some(ports) if address.port() == 0 => Socket::listen_tcp_within(address.ip(), ports.clone()),
        _ => Socket::listen_tcp(address),
    }
}

fn cannot_listen(place: &str, port: u16, cause: Errno, settings: &Settings) -> Error {
    let range = settings.quote("tcp_port_range").filter(|_| port == 0 && settings.tcp_port_range.is_some());
    let within = range.map_or_else(String::new, |range| format!(" on any port of {range}"));
    Error::system(&format!("listen at {place}{within}"), cause)
}
