//! Running the handshake on a socket, from either end, as far as it goes without blocking.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;

use crate::error::Result;
use crate::link::{LANES, ShmLink, TcpLink};
use crate::protocol::handshake::{
    Answer, GREETING_SIZE, Nonce, Request, SIGNED_MESSAGE_SIZE, Secret, Writer, greeting, read_greeting,
};
use crate::protocol::signal::Signal;
use crate::sys::random_bytes;
use crate::sys::socket::{Reading, Socket};
use crate::{Error, ErrorKind};

/// The sockets beside a TCP link: the lanes for bulk data, and then the keep-alive socket.
pub(super) const SIDE_SOCKETS: usize = LANES + 1;

/// What a handshake leaves for the link.
pub(super) enum Sockets {
    Shm(ShmLink),
    Tcp { socket: Socket, side_sockets: Vec<Socket> },
}

/// A socket whose handshake is not over. Nothing is read beyond the end of a message, and every message is short
/// enough for an empty socket to take it whole.
struct Exchange {
    socket: Socket,
    /// The caller's nonce, and then the listener's.
    nonces: [Nonce; 2],
    greeted: bool,
    received: Vec<u8>,
    descriptor: Option<OwnedFd>,
}

/// The other side has hung up.
struct Gone;

impl Exchange {
    fn new(socket: Socket) -> Result<Self> {
        Ok(Self {
            socket,
            nonces: [random_bytes()?; 2],
            greeted: false,
            received: Vec::new(),
            descriptor: None,
        })
    }

    /// Returns whether the next message has come whole.
    fn receive(&mut self) -> Result<bool, Gone> {
        let size = if self.greeted { SIGNED_MESSAGE_SIZE } else { GREETING_SIZE };
        while self.received.len() < size {
            match self.socket.receive(&mut [0; SIGNED_MESSAGE_SIZE][self.received.len()..size]) {
                Reading::Message(bytes, descriptor) => {
                    self.received.extend(bytes);
                    self.descriptor = descriptor;
                }
                Reading::Nothing => return Ok(false),
                Reading::End => return Err(Gone),
            }
        }
        Ok(true)
    }

    /// Takes the other side's greeting, if it is all there.
    fn take_greeting(&mut self, from: Writer) -> Result<bool> {
        if let Some(nonce) = read_greeting(&self.received)? {
            (self.nonces[from as usize], self.greeted) = (nonce, true);
            self.received.clear();
        }
        Ok(self.greeted)
    }
}

/// The end that dialled.
pub(super) struct Call {
    exchange: Exchange,
    has_sent_greeting: bool,
}

impl Call {
    pub(super) fn new(socket: Socket) -> Result<Self> {
        Ok(Self { exchange: Exchange::new(socket)?, has_sent_greeting: false })
    }

    pub(super) fn nonce(&self) -> Nonce {
        self.exchange.nonces[0]
    }

    /// Whether the request is out, so that the other side may be acting on it.
    pub(super) fn has_asked(&self) -> bool {
        self.exchange.greeted
    }

    /// The answer, once it has come. A secret that the other side does not share is `AccessDenied`.
    pub(super) fn advance(&mut self, secret: &Secret, request: &Request) -> Result<Option<Answer>> {
        let unreachable =
            |cause: Errno| Error::new(ErrorKind::Unreachable, std::io::Error::from(cause).to_string());
        let hung_up = |Gone| {
            Error::new(
                ErrorKind::Unreachable,
                "it hung up: it is exiting, is out of descriptors, or has too many callers",
            )
        };
        let exchange = &mut self.exchange;
        if !self.has_sent_greeting {
            match exchange.socket.send(&greeting(&exchange.nonces[0]), None) {
                Err(Errno::AGAIN) => return Ok(None),
                sent => sent.map_err(unreachable)?,
            }
            self.has_sent_greeting = true;
        }
        if !exchange.greeted {
            let received = exchange.receive();
            if !exchange.take_greeting(Writer::Listener)? {
                return received.map(|_| None).map_err(hung_up);
            }
            let message = secret.write(Writer::Caller, &exchange.nonces, request);
            exchange.socket.send(&message, None).map_err(unreachable)?;
        }
        if !exchange.receive().map_err(hung_up)? {
            return Ok(None);
        }
        let answer = secret.read(Writer::Listener, &exchange.nonces, &exchange.received);
        answer.map(Some).ok_or_else(|| Error::new(ErrorKind::AccessDenied, "it has another secret"))
    }

    /// After a hello, the other side may have a link already, whose end it would take for our death.
    pub(super) fn say_goodbye(&self, over_tcp: bool) {
        let goodbye = if over_tcp { TcpLink::goodbye_record() } else { Signal::Goodbye.encode() };
        let _ = self.exchange.socket.send(&goodbye, None);
    }

    /// The socket, and the descriptor that came with the answer.
    pub(super) fn finish(self) -> (Socket, Option<OwnedFd>) {
        (self.exchange.socket, self.exchange.descriptor)
    }
}

/// The end that accepted.
pub(super) struct PendingPeer(Exchange);

/// How far a caller has come in proving that it knows a secret.
pub(super) enum Proof {
    Incomplete,
    /// It hung up without having said anything wrong.
    HungUp,
    /// `secret` is the index of the one that it knows.
    Given {
        secret: usize,
        request: Request,
    },
}

impl PendingPeer {
    pub(super) fn new(socket: Socket) -> Result<Self> {
        Exchange::new(socket).map(Self)
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.0.socket
    }

    /// An error is why the caller is refused.
    pub(super) fn read_proof(&mut self, secrets: &[Secret]) -> Result<Proof> {
        let exchange = &mut self.0;
        let mut received = exchange.receive();
        if !exchange.greeted {
            let greeted = exchange.take_greeting(Writer::Caller);
            // Another release needs our greeting too, to name both versions.
            if greeted
                .as_ref()
                .map_or_else(|error| error.kind() == ErrorKind::VersionMismatch, |greeted| *greeted)
            {
                let _ = exchange.socket.send(&greeting(&exchange.nonces[1]), None);
            }
            if greeted? {
                received = exchange.receive();
            }
        }
        match received {
            Err(Gone) => return Ok(Proof::HungUp),
            Ok(false) => return Ok(Proof::Incomplete),
            Ok(true) => {}
        }
        let read = |(index, secret): (usize, &Secret)| {
            let request = secret.read(Writer::Caller, &exchange.nonces, &exchange.received)?;
            Some(Proof::Given { secret: index, request })
        };
        secrets.iter().enumerate().find_map(read).ok_or_else(|| {
            // A message with an invalid proof, so that the caller can tell a refusal from a crash.
            let _ = exchange.socket.send(&[0; SIGNED_MESSAGE_SIZE], None);
            Error::new(ErrorKind::AccessDenied, "it has the wrong token or secret")
        })
    }

    /// Gives the socket back, unless the caller has gone.
    pub(super) fn answer(
        self,
        secret: &Secret,
        answer: &Answer,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Option<Socket> {
        let Exchange { socket, nonces, .. } = self.0;
        socket.send(&secret.write(Writer::Listener, &nonces, answer), descriptor).ok().map(|()| socket)
    }
}
