//! Making connections.
//!
//! One side dials and says hello, with the secret from the address. The other creates the link and passes it
//! in its welcome. When two workers dial each other at once, the dial of the lower id wins.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::connection::{Connection, PeerProcess};
use super::service::Token;
use super::{Engine, Peer, PeerId};
use crate::error::Result;
use crate::link::ShmLink;
use crate::protocol::frame::Frame;
use crate::protocol::sealed::{Address, WorkerId};
use crate::protocol::signal::{Hello, MAX_SIGNAL, ProcessCard, Signal};
use crate::sys::poll::is_readable;
use crate::sys::process;
use crate::sys::socket::{Reading, Socket};
use crate::{Error, ErrorKind};

/// Past this many sockets that have not said hello, the oldest is closed.
const MAX_STRANGERS: usize = 256;

pub(super) struct Door {
    listener: Option<Socket>,
    strangers: VecDeque<Socket>,
}

impl Door {
    pub(super) fn new(listener: Socket) -> Self {
        Self { listener: Some(listener), strangers: VecDeque::new() }
    }

    pub(super) fn close(&mut self) {
        self.listener = None;
        self.strangers.clear();
    }
}

pub(super) struct Dial {
    address: Address,
    /// `None` between attempts.
    socket: Option<Socket>,
    /// Of the listener. A forked child can keep its socket open, and never answer, after it has died.
    pidfd: Option<OwnedFd>,
}

fn nobody_answers() -> Error {
    let message = "no worker answers at this address: it has exited, or is on another host or in another network namespace";
    Error::new(ErrorKind::Unreachable, message)
}

impl Engine {
    pub(crate) fn connect(&mut self, address: Address) -> Result<PeerId> {
        if let Some(&peer) = self.by_worker.get(&address.worker) {
            return Ok(self.connections[peer].id);
        }
        let peer = self.add_connection(address.worker);
        let endpoint = self.connections[peer].id;
        let begun = if address.worker == self.address.worker {
            ShmLink::loopback().and_then(|link| self.establish(peer, link, self.process, None))
        } else {
            self.dial(peer, address)
        };
        begun.inspect_err(|error| self.end(peer, error.clone())).map(|()| endpoint)
    }

    fn add_connection(&mut self, worker: WorkerId) -> Peer {
        let peer = self.connections.vacant_key();
        self.connections.insert(Connection::new(PeerId::new(peer), worker));
        self.by_worker.insert(worker, peer);
        peer
    }

    fn dial(&mut self, peer: Peer, address: Address) -> Result<()> {
        let hello =
            Hello { secret: address.secret, worker: self.address.worker, process: self.process }.seal();
        let socket = Socket::dial(address.worker)
            .and_then(|socket| socket.map(|socket| socket.send(&hello, None).map(|()| socket)).transpose())
            .map_err(|cause| match cause {
                Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => nobody_answers(),
                _ => Error::system("connect", cause),
            })?;
        match &socket {
            Some(socket) => self.poller.watch(socket, Token::Connection(peer).into())?,
            None => self.has_timers = true,
        }
        let pidfd = match socket
            .as_ref()
            .and_then(Socket::peer_pid)
            .map(|pid| pidfd_open(pid, PidfdFlags::empty()))
        {
            Some(Err(Errno::SRCH)) => return Err(nobody_answers()),
            Some(Ok(pidfd)) => self.poller.watch(&pidfd, Token::Connection(peer).into()).ok().map(|()| pidfd),
            _ => None,
        };
        self.connections[peer].dial = Some(Dial { address, socket, pidfd });
        Ok(())
    }

    pub(super) fn redial(&mut self) {
        let between_attempts = |(peer, connection): (Peer, &Connection)| {
            connection.dial.as_ref().filter(|dial| dial.socket.is_none()).map(|dial| (peer, dial.address))
        };
        for (peer, address) in self.connections.iter().filter_map(between_attempts).collect::<Vec<_>>() {
            if let Err(error) = self.dial(peer, address) {
                self.end(peer, error);
            }
        }
    }

    pub(super) fn read_answer(&mut self, peer: Peer) {
        let Some(dial) = &mut self.connections[peer].dial else { return };
        let Some(socket) = dial.socket.take() else { return };
        let mut buffer = [0; MAX_SIGNAL];
        let has_exited = dial.pidfd.as_ref().is_some_and(|pidfd| is_readable(pidfd, Some(Duration::ZERO)));
        let (answer, memory) = match socket.receive(&mut buffer) {
            Reading::Nothing if has_exited => return self.end(peer, nobody_answers()),
            Reading::Nothing => return dial.socket = Some(socket),
            Reading::Message(bytes, memory) => (Signal::decode(bytes), memory),
            Reading::End => (None, None),
        };
        let linked = match (answer, memory) {
            (Some(Signal::Busy), _) => return self.has_timers = true,
            (Some(Signal::Welcome(card)), Some(memory)) => {
                let pid = socket.peer_pid();
                ShmLink::new(&memory, socket, true).and_then(|link| self.establish(peer, link, card, pid))
            }
            (Some(Signal::Welcome(_)), None) => Err(Error::system("receive the link's memory", Errno::MFILE)),
            _ => Err(Error::new(
                ErrorKind::Unreachable,
                "the worker hung up: it is exiting, is out of descriptors, or does not know this address's secret",
            )),
        };
        if let Err(error) = linked {
            self.end(peer, error);
        }
    }

    pub(super) fn answer_door(&mut self) {
        for stranger in std::mem::take(&mut self.door.strangers) {
            self.hear(stranger);
        }
        while let Some(listener) = &self.door.listener {
            match listener.accept() {
                Ok(Some(stranger)) => self.hear(stranger),
                Ok(None) => break,
                // Out of descriptors, most likely. The caller stays queued.
                Err(_) => return self.has_timers = true,
            }
        }
    }

    fn hear(&mut self, stranger: Socket) {
        match stranger.receive(&mut [0; MAX_SIGNAL]) {
            Reading::Message(bytes, _) => {
                if let Err(error) = Hello::unseal(bytes).and_then(|hello| self.admit(stranger, &hello)) {
                    tracing::warn!(%error, "a connection was refused");
                }
            }
            Reading::Nothing if self.poller.watch(&stranger, Token::Door.into()).is_ok() => {
                if self.door.strangers.len() == MAX_STRANGERS {
                    self.door.strangers.pop_front();
                }
                self.door.strangers.push_back(stranger);
            }
            Reading::Nothing | Reading::End => {}
        }
    }

    fn admit(&mut self, socket: Socket, hello: &Hello) -> Result<()> {
        if hello.secret != self.address.secret {
            return Err(Error::new(
                ErrorKind::InvalidAddress,
                "the caller does not know this worker's secret",
            ));
        }
        let existing = self.by_worker.get(&hello.worker).copied();
        if let Some(connection) = existing.map(|peer| &self.connections[peer]) {
            let we_are_dialling = connection.dial.as_ref().is_some_and(|dial| dial.socket.is_some());
            if connection.link.is_some() || (we_are_dialling && self.address.worker < hello.worker) {
                let _ = socket.send(&Signal::Busy.encode(), None);
                return Ok(());
            }
        }
        let (memory, pid): (OwnedFd, _) = (ShmLink::create_memory()?, socket.peer_pid());
        let link = ShmLink::new(&memory, socket, false)?;
        if link.signal(&Signal::Welcome(self.process), Some(memory.as_fd())).is_err() {
            // The caller has given up, or has taken our own dial instead.
            return Ok(());
        }
        let peer = existing.unwrap_or_else(|| self.add_connection(hello.worker));
        self.establish(peer, link, hello.process, pid).inspect_err(|error| self.end(peer, error.clone()))
    }

    fn establish(&mut self, peer: Peer, link: ShmLink, card: ProcessCard, pid: Option<Pid>) -> Result<()> {
        let token = Token::Connection(peer).into();
        self.poller.watch(&link.socket, token)?;
        let pid = pid.filter(|_| card.incarnation != self.process.incarnation);
        let pidfd = pid
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok())
            .filter(|pidfd| self.poller.watch(pidfd, token).is_ok());
        let own_vm =
            pid.filter(|_| self.settings.process_vm).map(|pid| process::probe(pid, card)).unwrap_or_default();

        let connection = &mut self.connections[peer];
        connection.process =
            PeerProcess { incarnation: card.incarnation, pid, pidfd, own_vm, ..PeerProcess::default() };
        (connection.dial, connection.link) = (None, Some(link));
        let endpoint = connection.id;
        self.linked.push(peer);
        self.post_first(peer, &Frame::Abilities(own_vm));
        // The link is not armed yet, so nobody would ring for what arrives on it.
        self.attention.left_over = true;
        tracing::debug!(endpoint = endpoint.serial(), ?own_vm, "connected");
        self.report(endpoint, None);
        Ok(())
    }
}
