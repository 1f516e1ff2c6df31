//! Calling another worker: trying each way to it, the best first, until one works or time is up.
//!
//! Unix sockets come first, then TCP. There the first socket to be accepted settles the route, the other lanes follow
//! it, and the hello comes last. TCP routes that are slow to answer overlap, so one that drops packets costs a moment.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};

use super::connect::{SIDE_SOCKETS, Sockets, link_too_slow};
use super::service::Token;
use super::{Engine, Peer};
use crate::error::Result;
use crate::link::ShmLink;
use crate::link::handshake::Call;
use crate::protocol::handshake::{Answer, Card, Nonce, Request, Secret};
use crate::protocol::sealed::Whereabouts;
use crate::sys::poll::is_readable;
use crate::sys::socket::{Socket, abstract_name};
use crate::sys::socket_file::name_in;
use crate::{Error, ErrorKind, topology};

/// A TCP route has this long to itself.
const HEAD_START: Duration = Duration::from_millis(150);
/// A worker that is busy is called again after a tick this many times, and then at each sweep.
const QUICK_RETRIES: u32 = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Abstract,
    Directory,
    Tcp(SocketAddr),
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract => f.write_str("its abstract socket"),
            Self::Directory => f.write_str("its socket in socket_dir"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// Why a call could not be begun.
enum Miss {
    ThisWay(String),
    /// No other way would do better.
    Final(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(super) struct Dial {
    began: Instant,
    /// The `host:port`, if it began at a listener.
    listener: Option<String>,
    pub(super) is_resolving: bool,
    /// `None` until a listener has said who it is.
    worker: Option<Whereabouts>,
    secret: Secret,
    untried: VecDeque<Way>,
    calls: Vec<(Way, Call)>,
    next_call: Instant,
    retries: u32,
    lanes: Vec<Socket>,
    ticket: Option<Nonce>,
    failures: Vec<(Way, Error)>,
    /// Of a Unix listener. A forked child can keep its socket open, and never answer, after it has died.
    pidfd: Option<OwnedFd>,
}

impl Dial {
    pub(super) fn new(listener: Option<String>, secret: Secret) -> Self {
        let (untried, calls, lanes, failures) = Default::default();
        Self {
            began: Instant::now(),
            is_resolving: listener.is_some(),
            listener,
            worker: None,
            secret,
            untried,
            calls,
            next_call: Instant::now(),
            retries: 0,
            lanes,
            ticket: None,
            failures,
            pidfd: None,
        }
    }

    pub(super) fn resolved(&mut self, addresses: Vec<SocketAddr>) {
        (self.is_resolving, self.untried) = (false, addresses.into_iter().map(Way::Tcp).collect());
    }

    /// `ports` must be in the order to try them.
    pub(super) fn aim(&mut self, own: &Card, has_directory: bool, worker: Whereabouts, ports: &[SocketAddr]) {
        let may_share = own.switches.shm
            && worker.offers_shm
            && own.whereabouts.site.shares_host(worker.site) != Some(false);
        // In another network namespace, anybody could have taken the name.
        let may_share_network = own.whereabouts.site.shares_network(worker.site) != Some(false);
        let unix =
            [(Way::Abstract, may_share && may_share_network), (Way::Directory, may_share && has_directory)];
        let tcp = ports.iter().map(|&port| (Way::Tcp(port), own.switches.uses_network()));
        self.untried =
            unix.into_iter().chain(tcp).filter(|(_, is_open)| *is_open).map(|(way, _)| way).collect();
        self.worker = Some(worker);
        self.calls.clear();
        self.failures.clear();
    }

    fn request(&self, way: Way, call: &Call, card: Card) -> Request {
        let ticket = self.ticket.unwrap_or(call.nonce());
        match way {
            _ if self.worker.is_none() => Request::Address,
            Way::Tcp(_) if self.lanes.len() < SIDE_SOCKETS => Request::Lane { ticket },
            _ => Request::Hello { card, ticket, separate: self.listener.is_some() },
        }
    }

    pub(super) fn has_said_hello(&self) -> bool {
        self.calls.iter().any(|(way, call)| {
            call.has_asked() && (self.lanes.len() == SIDE_SOCKETS || !matches!(way, Way::Tcp(_)))
        })
    }

    fn may_call(&self) -> bool {
        match self.calls[..] {
            [] => self.retries == 0 || self.next_call <= Instant::now(),
            [(Way::Tcp(_), _), ..] => self.next_call <= Instant::now(),
            _ => false,
        }
    }

    fn retry_later(&mut self, way: Way) {
        self.untried.push_front(way);
        self.retries += 1;
        self.next_call = Instant::now()
            + if self.retries < QUICK_RETRIES { Duration::from_micros(500) } else { HEAD_START };
    }

    fn target(&self) -> &str {
        self.listener.as_deref().unwrap_or("this address")
    }

    fn give_up(&self, lead: String) -> Error {
        let is_verdict =
            |error: &&Error| matches!(error.kind(), ErrorKind::AccessDenied | ErrorKind::VersionMismatch);
        let verdict =
            self.failures.iter().map(|(_, error)| error).find(is_verdict).filter(|_| self.worker.is_none());
        match verdict {
            Some(error) if error.kind() == ErrorKind::AccessDenied => Error::new(
                error.kind(),
                format!(
                    "the listener at {} refused us: its token is not ours, or only one side has one",
                    self.target()
                ),
            ),
            Some(error) => error.clone(),
            None => {
                let failed = self.failures.iter().map(|(way, error)| format!("; {way}: {error}"));
                let is_stranger = self.listener.is_some() && self.worker.is_none();
                let hint = if is_stranger {
                    ", as from a server that is not memferry's, such as real UCX"
                } else {
                    ""
                };
                let silent = self.calls.iter().map(|(way, _)| format!("; {way}: no answer{hint}"));
                Error::new(ErrorKind::Unreachable, lead + &failed.chain(silent).collect::<String>())
            }
        }
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        if self.has_said_hello() {
            self.calls.iter().for_each(|(way, call)| call.say_goodbye(matches!(way, Way::Tcp(_))));
        }
    }
}

fn has_exited() -> Error {
    Error::new(ErrorKind::Unreachable, "no worker answers at this address: it has exited")
}

impl Engine {
    /// Ends the connection if it fails, and says why.
    pub(super) fn advance_dial(&mut self, peer: Peer) -> Result<()> {
        let Some(mut dial) = self.connections[peer].dial.take() else { return Ok(()) };
        let outcome = self.try_ways(peer, &mut dial).and_then(|linked| match linked {
            Some((sockets, card)) => self.establish(peer, sockets, &card),
            None => {
                self.has_timers |= dial.calls.is_empty() && (1..QUICK_RETRIES).contains(&dial.retries);
                self.connections[peer].dial = Some(dial);
                self.schedule_sweep();
                Ok(())
            }
        });
        outcome.inspect_err(|error| self.end(peer, error.clone()))
    }

    /// Says whether any is left.
    pub(super) fn advance_dials(&mut self) -> bool {
        let dialling = self.connections.iter().filter(|(_, connection)| connection.dial.is_some());
        let peers: Vec<_> = dialling.map(|(peer, _)| peer).collect();
        peers.iter().for_each(|&peer| drop(self.advance_dial(peer)));
        !peers.is_empty()
    }

    fn try_ways(&mut self, peer: Peer, dial: &mut Dial) -> Result<Option<(Sockets, Card)>> {
        loop {
            // Asked first, so that an answer sent just before the exit is not missed.
            let is_gone = dial.pidfd.as_ref().is_some_and(|pidfd| is_readable(pidfd, Some(Duration::ZERO)));
            if let Some(linked) = self.hear_answers(dial)? {
                return Ok(Some(linked));
            } else if is_gone {
                return Err(has_exited());
            }
            let (target, patience) = (dial.target(), self.settings.connect_timeout);
            if dial.calls.is_empty() && dial.untried.is_empty() && !dial.is_resolving {
                return Err(dial.give_up(format!("no worker answers at {target}{}", self.why_no_tcp(dial))));
            } else if dial.began.elapsed() > patience {
                let stage = if dial.is_resolving { "; its name was still being looked up" } else { "" };
                return Err(dial.give_up(format!(
                    "no connection to {target} within the connect_timeout of {patience:?}{stage}"
                )));
            }
            let may_call = dial.may_call();
            let Some(way) = dial.untried.pop_front_if(|_| may_call) else { return Ok(None) };
            match self.call(peer, dial, way) {
                Ok(Some(call)) => {
                    dial.calls.push((way, call));
                    dial.next_call = Instant::now() + HEAD_START;
                }
                Ok(None) => dial.retry_later(way),
                Err(Miss::Final(error)) => return Err(error),
                Err(Miss::ThisWay(cause)) => {
                    dial.failures.push((way, Error::new(ErrorKind::Unreachable, cause)))
                }
            }
        }
    }

    fn why_no_tcp(&self, dial: &Dial) -> String {
        let tried_tcp = dial.failures.iter().any(|(way, _)| matches!(way, Way::Tcp(_)));
        match self.settings.quote("transports") {
            _ if tried_tcp => String::new(),
            Some(setting) if !self.card.switches.uses_network() => {
                format!(" without TCP, which {setting} switches off")
            }
            _ => ", and it has no TCP port that can be reached from here: see its transports and net_devices"
                .to_owned(),
        }
    }

    /// `None` if the listener's queue is full for now.
    fn call(&mut self, peer: Peer, dial: &mut Dial, way: Way) -> Result<Option<Call>, Miss> {
        let (worker, token) = (dial.worker.map_or(0, |worker| worker.worker), Token::Connection(peer).into());
        let dialled = match way {
            Way::Abstract => abstract_name(worker).and_then(|name| Socket::dial(&name)),
            Way::Directory => name_in(self.settings.socket_dir.as_deref().unwrap_or_default(), worker)
                .and_then(|name| Socket::dial(&name)),
            Way::Tcp(address) => Socket::dial_tcp(address).map(Some),
        };
        let shares_network =
            dial.worker.and_then(|worker| self.card.whereabouts.site.shares_network(worker.site));
        let socket = match dialled {
            Ok(Some(socket)) => socket,
            Ok(None) => return Ok(None),
            Err(Errno::CONNREFUSED) if way == Way::Abstract && shares_network == Some(true) => {
                return Err(has_exited().into());
            }
            Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                return Err(Error::system(
                    "open a socket, which each connection over TCP takes six of (see `ulimit -n`)",
                    cause,
                )
                .into());
            }
            Err(cause) => {
                return Err(Miss::ThisWay(std::io::Error::from(cause).to_string()));
            }
        };
        if let Way::Tcp(_) = way {
            self.check_route(dial, &socket)?;
        } else {
            dial.pidfd = match socket.peer_pid().map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
                Some(Err(Errno::SRCH)) => return Err(has_exited().into()),
                Some(Ok(pidfd)) => self.poller.watch(&pidfd, token).ok().map(|()| pidfd),
                _ => None,
            };
        }
        self.poller.watch_both_ways(&socket, token)?;
        Ok(Some(Call::new(socket)?))
    }

    /// The kernel chose the route. A `host:port` that the user named goes wherever that leads.
    fn check_route(&self, dial: &Dial, socket: &Socket) -> Result<(), Miss> {
        let (Some(setting), None, Ok(source)) =
            (self.settings.quote("net_devices"), &dial.listener, socket.local_address())
        else {
            return Ok(());
        };
        let usable = topology::usable(&self.interfaces, &self.settings);
        match self.interfaces.iter().find(|interface| interface.has(source.ip())) {
            Some(exit) if !usable.iter().any(|usable| usable.name == exit.name) => {
                Err(Miss::ThisWay(format!("the route leaves by {}, which {setting} excludes", exit.name)))
            }
            _ => Ok(()),
        }
    }

    fn hear_answers(&mut self, dial: &mut Dial) -> Result<Option<(Sockets, Card)>> {
        for (way, mut call) in std::mem::take(&mut dial.calls) {
            let request = dial.request(way, &call, self.card);
            match call.advance(&dial.secret, &request) {
                Ok(None) => dial.calls.push((way, call)),
                Ok(Some(answer)) => {
                    dial.calls.clear();
                    return self.on_answer(dial, way, call, (request, answer));
                }
                Err(error) => dial.failures.push((way, error)),
            }
        }
        Ok(None)
    }

    fn on_answer(
        &self,
        dial: &mut Dial,
        way: Way,
        call: Call,
        exchange: (Request, Answer),
    ) -> Result<Option<(Sockets, Card)>> {
        let (socket, memory) = call.finish();
        match (exchange, way) {
            ((Request::Address, Answer::Address { whereabouts, salt }), Way::Tcp(port)) => {
                dial.secret = dial.secret.for_guests(&salt);
                dial.aim(&self.card, self.settings.socket_dir.is_some(), whereabouts, &[port]);
            }
            ((Request::Lane { ticket }, Answer::LaneKept), _) => {
                (dial.ticket, dial.untried, dial.retries) = (Some(ticket), [way].into(), 0);
                dial.lanes.push(socket);
            }
            ((Request::Hello { .. }, Answer::Busy), _) => dial.retry_later(way),
            ((Request::Hello { .. }, Answer::Welcome(card)), Way::Tcp(_)) => {
                return Ok(Some((Sockets::Tcp(socket, std::mem::take(&mut dial.lanes)), card)));
            }
            ((Request::Hello { .. }, Answer::Welcome(card)), _) => {
                let memory =
                    memory.ok_or_else(|| Error::system("receive the link's memory", Errno::MFILE))?;
                return Ok(Some((Sockets::Shm(ShmLink::new(&memory, socket, true)?), card)));
            }
            ((_, Answer::TcpIsOff), _) => {
                let message = format!(
                    "only TCP reaches the worker at {}, and one side's transports setting switches that off",
                    dial.target()
                );
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
            ((_, Answer::TooSlow), _) => return Err(link_too_slow()),
            _ => return Err(Error::protocol("it answers what was not asked")),
        }
        Ok(None)
    }
}
