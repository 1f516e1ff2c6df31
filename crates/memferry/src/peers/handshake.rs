//! Running the handshake on a socket, from either end, as far as it goes without blocking.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;

use super::lanes::LaneOpener;
use crate::error::Result;
use crate::link::{ALTERED, ByteChannel, ShmLink, TcpChannel, TcpLink, Tls};
use crate::protocol::handshake::{
    Answer, GREETING_SIZE, Request, SIGNED_MESSAGE_SIZE, Secret, Transcript, Writer, greeting, nonce,
    read_greeting,
};
use crate::protocol::signal::Signal;
use crate::sys::random_bytes;
use crate::sys::socket::{Reading, Socket};
use crate::{Error, ErrorKind};

/// What a handshake leaves for the link.
pub(super) enum Sockets {
    Shm(ShmLink),
    Tcp { channel: TcpChannel, first_lane: TcpChannel, opener: LaneOpener },
}

/// A socket whose handshake is not over. Nothing is read beyond the end of a message, and every message is short
/// enough for an empty socket to take it whole.
struct Exchange {
    /// A Unix socket is carried in this too, and never gets a TLS session.
    channel: TcpChannel,
    side: Writer,
    transcript: Transcript,
    greeted: bool,
    received: Vec<u8>,
    descriptor: Option<OwnedFd>,
}

/// Why an exchange cannot go on.
enum Failure {
    HungUp,
    Refused(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Failure {
    /// Turns the error of a TLS session into a failure, unless it only means that more has to arrive.
    fn unless_again(cause: Errno) -> Result<bool, Self> {
        match cause {
            Errno::AGAIN => Ok(false),
            ALTERED => {
                let message = "TLS failed: something between the two hosts alters the traffic";
                Err(Error::new(ErrorKind::Protocol, message).into())
            }
            _ => Err(Self::HungUp),
        }
    }
}

impl Exchange {
    fn new(socket: Socket, side: Writer, encrypts: bool) -> Result<Self> {
        Ok(Self {
            channel: TcpChannel::new(socket),
            side,
            transcript: Transcript { nonces: [nonce(random_bytes()?, encrypts); 2], binding: None },
            greeted: false,
            received: Vec::new(),
            descriptor: None,
        })
    }

    fn send(&mut self, message: &[u8], descriptor: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        match self.channel.tls {
            Some(_) => self.channel.write(message).map(drop),
            None => self.channel.socket.send(message, descriptor),
        }
    }

    fn send_greeting(&mut self) -> Result<(), Errno> {
        self.send(&greeting(&self.transcript.nonces[self.side as usize]), None)
    }

    /// Returns whether the next message has come whole.
    fn receive(&mut self) -> Result<bool, Failure> {
        let size = if self.greeted { SIGNED_MESSAGE_SIZE } else { GREETING_SIZE };
        while self.received.len() < size {
            let buffer = &mut [0; SIGNED_MESSAGE_SIZE][self.received.len()..size];
            let reading = match self.channel.tls.is_some().then(|| self.channel.read(buffer)) {
                None => self.channel.socket.receive(buffer),
                Some(Ok(0)) => Reading::End,
                Some(Ok(length)) => Reading::Message(&buffer[..length], None),
                Some(Err(cause)) => return Failure::unless_again(cause),
            };
            match reading {
                Reading::Message(bytes, descriptor) => {
                    self.received.extend(bytes);
                    self.descriptor = descriptor;
                }
                Reading::Nothing => return Ok(false),
                Reading::End => return Err(Failure::HungUp),
            }
        }
        Ok(true)
    }

    /// Takes the other side's greeting, and returns whether it is all there.
    fn receive_greeting(&mut self) -> Result<bool, Failure> {
        // What came before a hang-up may name another version or protocol.
        let received = self.receive();
        let Some(nonce) = read_greeting(&self.received)? else { return received };
        self.transcript.nonces[1 - self.side as usize] = nonce;
        self.greeted = true;
        self.received.clear();
        Ok(true)
    }

    /// Makes a TLS session if either greeting asks for one, and returns whether signed messages may follow.
    fn secure(&mut self) -> Result<bool, Failure> {
        if !self.transcript.needs_encryption() || self.transcript.binding.is_some() {
            return Ok(true);
        }
        let tls = match &mut self.channel.tls {
            Some(tls) => tls,
            none => none.insert(Box::new(Tls::new(self.side)?)),
        };
        let binding = tls.binding(&self.channel.socket);
        self.transcript.binding = binding.ok();
        binding.map(|_| true).or_else(Failure::unless_again)
    }
}

/// The end that dialled.
pub(super) struct Call {
    exchange: Exchange,
    has_sent_greeting: bool,
    has_asked: bool,
}

impl Call {
    pub(super) fn new(socket: Socket, encrypts: bool) -> Result<Self> {
        let exchange = Exchange::new(socket, Writer::Caller, encrypts)?;
        Ok(Self { exchange, has_sent_greeting: false, has_asked: false })
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.exchange.channel.socket
    }

    /// Whether the request is out, so that the other side may be acting on it.
    pub(super) fn has_asked(&self) -> bool {
        self.has_asked
    }

    /// The answer, once it has come. A secret that the other side does not share is `AccessDenied`.
    pub(super) fn advance(&mut self, secret: &Secret, request: &Request) -> Result<Option<Answer>> {
        match self.exchange_messages(secret, request) {
            Ok(false) => Ok(None),
            Ok(true) => {
                let answer =
                    secret.read(Writer::Listener, &self.exchange.transcript, &self.exchange.received);
                answer.map(Some).ok_or_else(|| Error::new(ErrorKind::AccessDenied, "it has another secret"))
            }
            Err(Failure::Refused(error)) => Err(error),
            Err(Failure::HungUp) => Err(Error::new(
                ErrorKind::Unreachable,
                "it hung up: it is exiting, is out of descriptors, or has too many callers",
            )),
        }
    }

    /// Returns whether the answer has come whole.
    fn exchange_messages(&mut self, secret: &Secret, request: &Request) -> Result<bool, Failure> {
        let unreachable =
            |cause: Errno| Error::new(ErrorKind::Unreachable, std::io::Error::from(cause).to_string());
        let exchange = &mut self.exchange;
        if !self.has_sent_greeting {
            match exchange.send_greeting() {
                Err(Errno::AGAIN) => return Ok(false),
                sent => sent.map_err(unreachable)?,
            }
            self.has_sent_greeting = true;
        }
        if !(exchange.greeted || exchange.receive_greeting()?) || !exchange.secure()? {
            return Ok(false);
        }
        if !self.has_asked {
            let message = secret.write(Writer::Caller, &exchange.transcript, request);
            exchange.send(&message, None).map_err(unreachable)?;
            self.has_asked = true;
        }
        exchange.receive()
    }

    /// Says goodbye if the request is out. The other side may have made its link already, and would take a bare hang-up
    /// for our death.
    pub(super) fn say_goodbye(&mut self, over_tcp: bool) {
        if self.has_asked {
            let goodbye = if over_tcp { TcpLink::goodbye_record() } else { Signal::Goodbye.encode() };
            let _ = self.exchange.send(&goodbye, None);
        }
    }

    /// The socket, and the descriptor that came with the answer.
    pub(super) fn finish(self) -> (TcpChannel, Option<OwnedFd>) {
        (self.exchange.channel, self.exchange.descriptor)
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
    pub(super) fn new(socket: Socket, encrypts: bool) -> Result<Self> {
        Exchange::new(socket, Writer::Listener, encrypts).map(Self)
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.0.channel.socket
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.0.channel.tls.is_some()
    }

    /// An error is why the caller is refused.
    pub(super) fn read_proof(&mut self, secrets: &[Secret]) -> Result<Proof> {
        match self.receive_request() {
            Ok(true) => {}
            Ok(false) => return Ok(Proof::Incomplete),
            Err(Failure::HungUp) => return Ok(Proof::HungUp),
            Err(Failure::Refused(error)) => return Err(error),
        }
        let exchange = &mut self.0;
        let read = |(index, secret): (usize, &Secret)| {
            let request = secret.read(Writer::Caller, &exchange.transcript, &exchange.received)?;
            Some(Proof::Given { secret: index, request })
        };
        secrets.iter().enumerate().find_map(read).ok_or_else(|| {
            // A message with an invalid proof, so that the caller can tell a refusal from a crash.
            let _ = exchange.send(&[0; SIGNED_MESSAGE_SIZE], None);
            Error::new(ErrorKind::AccessDenied, "it has the wrong token or secret")
        })
    }

    /// Returns whether the caller's signed message has come whole.
    fn receive_request(&mut self) -> Result<bool, Failure> {
        let exchange = &mut self.0;
        if !exchange.greeted {
            let greeted = exchange.receive_greeting();
            // Another release needs our greeting too, to name both versions.
            let is_other_release = matches!(&greeted, Err(Failure::Refused(error)) if error.kind() == ErrorKind::VersionMismatch);
            if exchange.greeted || is_other_release {
                let _ = exchange.send_greeting();
            }
            if !greeted? {
                return Ok(false);
            }
        }
        Ok(exchange.secure()? && exchange.receive()?)
    }

    /// Gives the socket back, unless the caller has gone.
    pub(super) fn answer(
        mut self,
        secret: &Secret,
        answer: &Answer,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Option<TcpChannel> {
        let message = secret.write(Writer::Listener, &self.0.transcript, answer);
        self.0.send(&message, descriptor).ok().map(|()| self.0.channel)
    }
}
