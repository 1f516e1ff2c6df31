//! Calling another worker: trying each of its sockets, the best first, until one works or time is up.
//!
//! Unix sockets come first, then TCP. On TCP, the first socket to be accepted decides the port and becomes the link's
//! first lane, and the hello follows on a second. Calls to TCP ports that are slow to answer overlap, so a route that drops
//! packets costs only a moment.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};

use super::acceptor::MIN_PENDING_TIME;
use super::handshake::{Call, Sockets};
use super::identity::{Identity, link_too_slow};
use super::lanes::LaneOpener;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Token, Wakeup};
use crate::link::TcpChannel;
use crate::peer_id::PeerIndex;
use crate::protocol::handshake::{Answer, Nonce, Request, Secret, WorkerInfo};
use crate::protocol::sealed::{Address, WorkerId, WorkerLocation};
use crate::settings::Settings;
use crate::sys::poll::is_readable;
use crate::sys::random_bytes;
use crate::sys::socket::{Socket, abstract_name};
use crate::sys::socket_file::name_in;
use crate::topology;

/// A TCP port has this long to answer before the next one is called too.
const HEAD_START: Duration = Duration::from_millis(150);
/// A worker that is busy is called again this many times after `QUICK_RETRY_DELAY`, and then at each sweep.
const QUICK_RETRIES: u32 = 50;
const QUICK_RETRY_DELAY: Duration = Duration::from_micros(500);

/// A socket at which the other worker may be listening.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Candidate {
    Abstract,
    Directory,
    Tcp(SocketAddr),
}

impl Candidate {
    /// The candidates of a worker, best first. `ports` must be in the order to try them.
    fn list(
        worker: WorkerLocation,
        ports: &[SocketAddr],
        own: &WorkerInfo,
        settings: &Settings,
    ) -> VecDeque<Self> {
        let (site, mut candidates) = (own.location.site, VecDeque::new());
        if own.switches.shm && worker.offers_shm && site.shares_host(worker.site) != Some(false) {
            // In another network namespace, anybody could have taken the abstract name.
            if site.shares_network(worker.site) != Some(false) {
                candidates.push_back(Self::Abstract);
            }
            if settings.socket_dir.is_some() {
                candidates.push_back(Self::Directory);
            }
        }
        if own.switches.uses_network() {
            candidates.extend(ports.iter().copied().map(Self::Tcp));
        }
        candidates
    }

    /// The first candidate of the worker at this address.
    fn best(address: &Address, own: &Identity, settings: &Settings) -> Option<Self> {
        Self::list(address.location, &own.routes_to(address), &own.info, settings).pop_front()
    }

    /// Connects to the socket. Returns `None` if the listener's queue is full for now.
    fn dial(self, worker: WorkerId, settings: &Settings) -> Result<Option<Socket>, Errno> {
        match self {
            Self::Abstract => Socket::dial(&abstract_name(worker)?),
            Self::Directory => {
                Socket::dial(&name_in(settings.socket_dir.as_deref().unwrap_or_default(), worker)?)
            }
            Self::Tcp(address) => Socket::dial_tcp(address).map(Some),
        }
    }

    fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp(_))
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract => f.write_str("its abstract socket"),
            Self::Directory => f.write_str("its socket in socket_dir"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// Why a call could not be begun.
enum CallError {
    ThisCandidate(String),
    /// No other candidate would do better.
    Final(Error),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// The sockets and memory of a call that the other worker has accepted.
pub(super) enum Welcome {
    Shm { socket: Socket, memory: OwnedFd },
    Tcp(Box<Sockets>),
}

/// A call to one candidate.
struct Attempt {
    candidate: Candidate,
    call: Call,
    began: Instant,
    /// The id of the link, should this socket become its first lane. Two ports may lead to one worker, so each has its own.
    link_id: Nonce,
}

pub(super) struct Connector {
    peer: PeerIndex,
    began: Instant,
    /// The `host:port`, if the application named a listener.
    listener: Option<String>,
    /// The listener's name is being looked up.
    is_resolving: bool,
    /// `None` until a listener has said where its worker is.
    worker: Option<WorkerLocation>,
    secret: Secret,
    untried: VecDeque<Candidate>,
    /// The worker's TCP addresses, as far as they are known.
    ports: Vec<SocketAddr>,
    calls: Vec<Attempt>,
    next_call: Instant,
    retries: u32,
    /// The socket that the other worker keeps for our hello, and the id by which the hello names it.
    first_lane: Option<(Nonce, TcpChannel)>,
    failures: Vec<(Candidate, Error)>,
    /// The process behind a Unix socket. After its death, a forked child can keep the socket open and never answer.
    pidfd: Option<OwnedFd>,
    /// Keeps a descriptor free for the link's memory while a call waits on a Unix socket. The kernel drops a passed
    /// descriptor that the process has no room for, and by then the other worker has made its end of the link.
    spare: Option<OwnedFd>,
    /// The `connect_timeout` does not end a call that the other side's kernel has accepted, and a lack of descriptors
    /// ends none before that timeout.
    pub(super) allows_long_connect: bool,
}

impl Connector {
    pub(super) fn new(peer: PeerIndex, listener: Option<String>, secret: Secret, now: Instant) -> Self {
        Self {
            peer,
            began: now,
            is_resolving: listener.is_some(),
            listener,
            worker: None,
            secret,
            untried: VecDeque::new(),
            ports: Vec::new(),
            calls: Vec::new(),
            next_call: now,
            retries: 0,
            first_lane: None,
            failures: Vec::new(),
            pidfd: None,
            spare: None,
            allows_long_connect: false,
        }
    }

    /// Takes the result of looking the listener's name up.
    pub(super) fn set_addresses(&mut self, addresses: Vec<SocketAddr>) {
        self.is_resolving = false;
        self.untried = addresses.into_iter().map(Candidate::Tcp).collect();
    }

    /// Lists the candidates of a worker. `ports` must be in the order to try them.
    pub(super) fn set_target(
        &mut self,
        worker: WorkerLocation,
        ports: &[SocketAddr],
        own: &WorkerInfo,
        settings: &Settings,
    ) {
        self.untried = Candidate::list(worker, ports, own, settings);
        self.worker = Some(worker);
        self.ports = ports.to_vec();
        self.calls.clear();
        self.failures.clear();
    }

    /// Whether the other worker may already be making a link for us.
    pub(super) fn has_said_hello(&self) -> bool {
        let is_hello = |candidate: Candidate| !candidate.is_tcp() || self.first_lane.is_some();
        self.calls.iter().any(|attempt| attempt.call.has_asked() && is_hello(attempt.candidate))
    }

    /// Goes as far as it can without waiting. It returns the sockets once the other worker has welcomed us.
    pub(super) fn advance(&mut self, own: &Identity, cx: &mut Cx) -> Result<Option<(Welcome, WorkerInfo)>> {
        self.spare = None;
        loop {
            // The exit is looked at first, so that an answer sent just before it is not missed.
            let is_gone = self.pidfd.as_ref().is_some_and(|pidfd| is_readable(pidfd, Some(Duration::ZERO)));
            if let Some(welcome) = self.read_answers(&own.info, cx)? {
                return Ok(Some(welcome));
            } else if is_gone {
                return Err(has_exited());
            }
            self.check_candidates_and_timeout(&own.info, cx)?;
            let may_call = self.may_call(cx.now());
            let Some(candidate) = self.untried.pop_front_if(|_| may_call) else { break };
            match self.call(candidate, own, cx) {
                Ok(Some(call)) => {
                    self.calls.push(Attempt { candidate, call, began: cx.now(), link_id: random_bytes()? });
                    self.next_call = cx.now() + HEAD_START;
                }
                Ok(None) => self.retry_later(candidate, cx.now()),
                Err(CallError::Final(error)) => return Err(error),
                Err(CallError::ThisCandidate(cause)) => {
                    self.failures.push((candidate, Error::new(ErrorKind::Unreachable, cause)))
                }
            }
        }
        if self.calls.iter().any(|attempt| !attempt.candidate.is_tcp()) {
            self.spare = spare_descriptor().ok();
        }
        if self.calls.is_empty() && (1..QUICK_RETRIES).contains(&self.retries) {
            cx.events.request(Wakeup::Retry);
        }
        cx.events.request(Wakeup::Sweep);
        Ok(None)
    }

    fn may_call(&self, now: Instant) -> bool {
        match self.calls[..] {
            [] => self.retries == 0 || self.next_call <= now,
            [Attempt { candidate: Candidate::Tcp(_), .. }, ..] => self.next_call <= now,
            _ => false,
        }
    }

    fn retry_later(&mut self, candidate: Candidate, now: Instant) {
        self.untried.push_front(candidate);
        self.retries += 1;
        self.next_call = now + if self.retries < QUICK_RETRIES { QUICK_RETRY_DELAY } else { HEAD_START };
    }

    /// `None` if the listener's queue is full for now.
    fn call(&mut self, candidate: Candidate, own: &Identity, cx: &Cx) -> Result<Option<Call>, CallError> {
        let worker = self.worker.map_or(0, |worker| worker.worker);
        let token = Token::Peer(self.peer).into();
        // A call on a Unix socket begins only if it leaves a descriptor over, to become the spare.
        let spare = (!candidate.is_tcp()).then(spare_descriptor).transpose();
        let dialled =
            spare.as_ref().map_err(|&cause| cause).and_then(|_| candidate.dial(worker, &cx.settings));
        let shares_network =
            self.worker.and_then(|worker| own.info.location.site.shares_network(worker.site));
        let socket = match dialled {
            Ok(Some(socket)) => socket,
            Ok(None) => return Ok(None),
            Err(Errno::CONNREFUSED) if candidate == Candidate::Abstract && shares_network == Some(true) => {
                return Err(has_exited().into());
            }
            Err(Errno::MFILE) if self.allows_long_connect => {
                warn_once!("a connection waits for a descriptor to come free; see `ulimit -n`");
                return Ok(None);
            }
            Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                let action = "open a socket, which each connection over TCP takes two of (see `ulimit -n`)";
                return Err(Error::system(action, cause).into());
            }
            Err(cause) => return Err(CallError::ThisCandidate(std::io::Error::from(cause).to_string())),
        };
        if candidate.is_tcp() {
            self.check_route(&socket, own, &cx.settings)?;
        } else {
            self.pidfd = match socket.peer_pid().map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
                Some(Err(Errno::SRCH)) => return Err(has_exited().into()),
                Some(Ok(pidfd)) => cx.poller.watch(&pidfd, token).ok().map(|()| pidfd),
                _ => None,
            };
        }
        cx.poller.watch_both_ways(&socket, token)?;
        Ok(Some(Call::new(socket, candidate.is_tcp() && cx.settings.encrypt)?))
    }

    /// Refuses the kernel's route if `net_devices` excludes its interface. A `host:port` that the user named is exempt.
    fn check_route(&self, socket: &Socket, own: &Identity, settings: &Settings) -> Result<(), CallError> {
        let (Some(setting), None, Ok(source)) =
            (settings.quote("net_devices"), &self.listener, socket.local_address())
        else {
            return Ok(());
        };
        let usable = topology::usable(&own.interfaces, settings);
        match own.interfaces.iter().find(|interface| interface.has(source.ip())) {
            Some(exit) if !usable.iter().any(|usable| usable.name == exit.name) => {
                Err(CallError::ThisCandidate(format!(
                    "the route leaves by {}, which {setting} excludes",
                    exit.name
                )))
            }
            _ => Ok(()),
        }
    }

    fn request(&self, attempt: &Attempt, own: &WorkerInfo) -> Request {
        let link_id = self.first_lane.as_ref().map_or(attempt.link_id, |(link_id, _)| *link_id);
        match attempt.candidate {
            _ if self.worker.is_none() => Request::Address,
            Candidate::Tcp(_) if self.first_lane.is_none() => Request::Lane { link_id },
            _ => Request::Hello { info: Box::new(*own), link_id, separate: self.listener.is_some() },
        }
    }

    /// The first call to be answered wins, and the others are dropped.
    fn read_answers(&mut self, own: &WorkerInfo, cx: &Cx) -> Result<Option<(Welcome, WorkerInfo)>> {
        for mut attempt in std::mem::take(&mut self.calls) {
            let request = self.request(&attempt, own);
            match attempt.call.advance(&self.secret, &request) {
                Ok(None) => self.calls.push(attempt),
                Ok(Some(answer)) => {
                    self.calls.clear();
                    return self.handle_answer(attempt.candidate, attempt.call, (request, answer), own, cx);
                }
                // A worker with too many callers hangs up on the slowest. Giving up would fail a healthy connection, or
                // move it from shared memory to TCP. If the worker has exited instead, the next call is refused.
                Err(error)
                    if error.kind() == ErrorKind::Unreachable
                        && cx.now() - attempt.began >= MIN_PENDING_TIME =>
                {
                    self.retry_later(attempt.candidate, cx.now())
                }
                Err(error) => self.failures.push((attempt.candidate, error)),
            }
        }
        Ok(None)
    }

    fn handle_answer(
        &mut self,
        candidate: Candidate,
        call: Call,
        exchange: (Request, Answer),
        own: &WorkerInfo,
        cx: &Cx,
    ) -> Result<Option<(Welcome, WorkerInfo)>> {
        let (channel, memory) = call.finish();
        match (exchange, candidate) {
            ((Request::Address, Answer::Address { location, salt }), Candidate::Tcp(port)) => {
                self.secret = self.secret.for_listener_address(&salt);
                self.set_target(location, &[port], own, &cx.settings);
            }
            ((Request::Lane { link_id }, Answer::LaneKept), _) => {
                (self.untried, self.retries) = ([candidate].into(), 0);
                self.first_lane = Some((link_id, channel));
                // A peer that was stopped may have used up the timeout, and the handshake has another step.
                if self.allows_long_connect {
                    self.began = cx.now();
                }
            }
            ((_, Answer::Busy), _) => self.retry_later(candidate, cx.now()),
            ((Request::Hello { .. }, Answer::LaneLost), _) => {
                self.first_lane = None;
                self.retry_later(candidate, cx.now());
            }
            ((Request::Hello { .. }, Answer::Welcome(info)), Candidate::Tcp(port))
                if let Some((link_id, first_lane)) = self.first_lane.take() =>
            {
                let ports = self.listener.is_none().then(|| std::mem::take(&mut self.ports));
                let opener = LaneOpener::we_call(link_id, self.secret.clone(), port, ports);
                let sockets = Box::new(Sockets::Tcp { channel, first_lane, opener });
                return Ok(Some((Welcome::Tcp(sockets), *info)));
            }
            ((Request::Hello { .. }, Answer::Welcome(info)), _) => {
                let memory =
                    memory.ok_or_else(|| Error::system("receive the link's memory", Errno::MFILE))?;
                return Ok(Some((Welcome::Shm { socket: channel.socket, memory }, *info)));
            }
            ((_, Answer::TcpIsOff), _) => {
                let message = format!(
                    "only TCP reaches the worker at {}{}, and one side's transports setting switches that off",
                    self.target(),
                    if channel.tls.is_some() { " with encrypt set" } else { "" },
                );
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
            ((_, Answer::TooSlow), _) => return Err(link_too_slow()),
            _ => return Err(Error::protocol("it answers what was not asked")),
        }
        Ok(None)
    }
}

/// Giving up.
impl Connector {
    /// Fails once no candidate is left, or no time.
    fn check_candidates_and_timeout(&mut self, own: &WorkerInfo, cx: &Cx) -> Result<()> {
        let timeout = cx.settings.connect_timeout;
        if cx.now() - self.began > timeout && self.allows_long_connect && self.watch_accepted_call(cx) {
            warn_once!(
                "a worker has not answered our call for {timeout:?}; we wait until it resumes or dies"
            );
            self.began = cx.now();
        }
        let target = self.target();
        if self.calls.is_empty() && self.untried.is_empty() && !self.is_resolving {
            let has_tried_tcp = self.failures.iter().any(|(candidate, _)| candidate.is_tcp());
            let hint = if has_tried_tcp { String::new() } else { why_no_tcp(own, &cx.settings) };
            Err(self.failure(format!("no worker answers at {target}{hint}")))
        } else if cx.now() - self.began > timeout {
            let stage = if self.is_resolving { "; its name was still being looked up" } else { "" };
            Err(self.failure(format!(
                "no connection to {target} within the connect_timeout of {timeout:?}{stage}"
            )))
        } else {
            Ok(())
        }
    }

    /// Whether a call has been accepted. On TCP it gets keep-alives, so that it fails if the other host goes.
    fn watch_accepted_call(&self, cx: &Cx) -> bool {
        self.calls.iter().any(|Attempt { call, .. }| {
            let keep_alive = |timeout| call.socket().keep_alive(timeout).is_ok();
            let is_on_tcp = call.socket().peer_address().is_some();
            call.socket().is_connected()
                && (!is_on_tcp || cx.settings.keepalive_timeout.is_none_or(keep_alive))
        })
    }

    fn target(&self) -> &str {
        self.listener.as_deref().unwrap_or("this address")
    }

    /// A listener's refusal, if there was one. Otherwise `summary`, followed by what became of each call.
    fn failure(&self, summary: String) -> Error {
        let is_at_listener = self.worker.is_none();
        let mut errors = self.failures.iter().map(|(_, error)| error).filter(|_| is_at_listener);
        match errors
            .find(|error| matches!(error.kind(), ErrorKind::AccessDenied | ErrorKind::VersionMismatch))
        {
            Some(error) if error.kind() == ErrorKind::AccessDenied => Error::new(
                ErrorKind::AccessDenied,
                format!(
                    "the listener at {} refused us: its token is not ours, or only one side has one",
                    self.target()
                ),
            ),
            Some(error) => error.clone(),
            None => {
                let hint = if is_at_listener {
                    ", as from a server that is not memferry's, such as real UCX"
                } else {
                    ""
                };
                let failed = self.failures.iter().map(|(candidate, error)| format!("; {candidate}: {error}"));
                let silent =
                    self.calls.iter().map(|attempt| format!("; {}: no answer{hint}", attempt.candidate));
                Error::new(ErrorKind::Unreachable, summary + &failed.chain(silent).collect::<String>())
            }
        }
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if self.has_said_hello() {
            self.calls.iter_mut().for_each(|attempt| attempt.call.say_goodbye(attempt.candidate.is_tcp()));
        }
    }
}

/// Fails if a worker has no candidate, and otherwise says whether the best one is a Unix socket.
pub(super) fn check_address(address: &Address, own: &Identity, settings: &Settings) -> Result<bool> {
    let best = Candidate::best(address, own, settings);
    best.map(|best| !best.is_tcp()).ok_or_else(|| {
        let message = format!("no worker answers at this address{}", why_no_tcp(&own.info, settings));
        Error::new(ErrorKind::Unreachable, message)
    })
}

/// Dials a worker's best candidate. `None` if that has failed in a way that proves nothing.
pub(super) fn check_liveness(
    address: &Address,
    own: &Identity,
    settings: &Settings,
) -> Result<Option<Socket>> {
    let best = Candidate::best(address, own, settings);
    let shares_network = own.info.location.site.shares_network(address.location.site) == Some(true);
    match best.map(|best| best.dial(address.location.worker, settings)) {
        Some(Err(Errno::CONNREFUSED)) if best == Some(Candidate::Abstract) && shares_network => {
            Err(has_exited())
        }
        dialled => Ok(dialled.and_then(Result::ok).flatten()),
    }
}

fn why_no_tcp(own: &WorkerInfo, settings: &Settings) -> String {
    match settings.quote("transports") {
        Some(setting) if !own.switches.uses_network() => {
            format!(" without TCP, which {setting} switches off")
        }
        _ => ", and it has no TCP port that can be reached from here: see its transports and net_devices"
            .to_owned(),
    }
}

fn spare_descriptor() -> Result<OwnedFd, Errno> {
    eventfd(0, EventfdFlags::CLOEXEC)
}

fn has_exited() -> Error {
    Error::new(ErrorKind::Unreachable, "no worker answers at this address: it has exited")
}
