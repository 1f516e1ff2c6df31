//! The link over a network: records on one stream of bytes, which carries no bulk data.
//!
//! The stream is a TCP socket's, until an RDMA channel takes over. The socket then stays silent, so anything on it means
//! that the channel is over, and it carries the connection's last words.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::channel::ByteChannel;
use super::rdma::RdmaChannel;
use super::record::{BROKEN, GOODBYE, MAX_PAYLOAD, Record};
use crate::error::Result;
use crate::sys::poll::is_readable;
use crate::sys::socket::Socket;
use crate::{Error, ErrorKind};

/// The number of sockets for bulk data beside each link.
pub(crate) const LANES: usize = 4;
/// A word with the kind above the length, and the tag.
const HEADER: usize = 12;
/// An inbox grows to its full size once it has been filled, so that an endpoint which is hardly used is small.
const FIRST_INBOX_SIZE: usize = 4 << 10;
const INBOX_SIZE: usize = 128 << 10;
/// Once this much waits for the socket, the link takes no more.
const MAX_BACKLOG: usize = 64 << 10;

/// A burst is this many writes, each so soon after the last, with nothing read between them. A lone message and an
/// exchange of them never make one.
const BURST: u32 = 4;
const BURST_GAP: Duration = Duration::from_micros(20);

/// How the incoming stream ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HangUp {
    Goodbye,
    /// The peer's host closed it.
    Closed,
    /// Nothing came back. That does not prove that the peer has stopped.
    Silence(Errno),
}

pub(crate) struct TcpLink {
    pub(crate) socket: Socket,
    /// It carries nothing. The kernel sends keep-alives only on such a socket, and the peer's kernel answers them
    /// however busy or full the others are.
    pub(super) keepalive_socket: Socket,
    /// The sockets for bulk data, until their mover takes them.
    pub(crate) lanes: Vec<Socket>,
    /// The poller has had news of a lane since their mover last looked.
    pub(crate) are_lanes_ready: bool,
    pub(crate) rdma: Option<Box<RdmaChannel>>,
    /// It has had a channel.
    pub(crate) has_switched: bool,
    inbox: Vec<u8>,
    /// The bytes of the inbox that have not been taken.
    start: usize,
    end: usize,
    backlog: Vec<u8>,
    /// False from when the socket had nothing, or no room, until the poller says otherwise.
    may_read: bool,
    may_write: bool,
    /// The end of the stream is among what there is to read, and will not be announced again.
    is_ending: bool,
    hang_up: Option<HangUp>,
    /// Why a write failed. Nothing more can be sent.
    write_error: Option<Errno>,
    /// Why nothing more is read.
    distrust: Option<String>,
    said_goodbye: bool,
    burst: u32,
    last_write: Instant,
}

#[inline]
fn header(kind: u8, tag: u64, length: usize) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    header[..4].copy_from_slice(&(u32::from(kind) << 24 | length as u32).to_le_bytes());
    header[4..].copy_from_slice(&tag.to_le_bytes());
    header
}

fn broken(cause: &str) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the peer's process exited, or RDMA to it broke: {cause}"))
}

impl TcpLink {
    /// The last record of a connection that is closed.
    pub(crate) fn goodbye_record() -> Vec<u8> {
        header(GOODBYE, 0, 0).into()
    }

    pub(crate) fn new(
        socket: Socket,
        keepalive_socket: Socket,
        lanes: Vec<Socket>,
        keepalive_timeout: Option<Duration>,
    ) -> Result<Self> {
        // The link has them too, for a host that vanishes between closing the one and the other.
        let set = keepalive_timeout
            .map(|timeout| keepalive_socket.keep_alive(timeout).and(socket.keep_alive(timeout)));
        set.transpose().map_err(|cause| Error::system("turn keep-alives on", cause))?;
        Ok(Self {
            socket,
            keepalive_socket,
            lanes,
            are_lanes_ready: false,
            rdma: None,
            has_switched: false,
            inbox: vec![0; FIRST_INBOX_SIZE],
            start: 0,
            end: 0,
            backlog: Vec::new(),
            may_read: true,
            may_write: true,
            is_ending: false,
            hang_up: None,
            write_error: None,
            distrust: None,
            said_goodbye: false,
            burst: 0,
            last_write: Instant::now(),
        })
    }

    /// Both sides have sent their last record on the socket.
    pub(crate) fn switch_to(&mut self, channel: RdmaChannel) {
        (self.rdma, self.has_switched) = (Some(Box::new(channel)), true);
    }

    /// Records that were on their way through the channel are lost, so only the last words may follow.
    fn leave_channel(&mut self) {
        if self.rdma.take().is_some() {
            (self.start, self.backlog, self.may_read) = (self.end, Vec::new(), true);
            if self.said_goodbye {
                self.say_goodbye();
            }
        }
    }

    /// RDMA has failed. This tells the peer why, and gives the error that ends the connection.
    pub(crate) fn abort(&mut self, cause: &str) -> Error {
        self.leave_channel();
        self.append(BROKEN, 0, cause.as_bytes());
        self.push();
        broken(cause)
    }

    pub(crate) fn on_ready(&mut self, is_ending: bool) {
        (self.may_read, self.may_write) = (true, true);
        self.is_ending |= is_ending;
    }

    pub(crate) fn check_keepalive_socket(&mut self) {
        // `PIPE` is the reset that follows a close, and the link may still be bringing what was sent before that.
        match self.keepalive_socket.read(&mut [0]) {
            Ok(_) | Err(Errno::AGAIN | Errno::PIPE) => {}
            Err(cause) => {
                self.leave_channel();
                self.give_up(cause);
            }
        }
    }

    /// Reading reports it, after what had arrived.
    fn give_up(&mut self, cause: Errno) {
        (self.write_error, self.backlog, self.may_read, self.is_ending) =
            (Some(cause), Vec::new(), true, true);
    }

    /// Says whether nothing is left to do before the poller next announces it.
    pub(crate) fn may_rest(&mut self) -> bool {
        if let Some(channel) = &mut self.rdma {
            channel.arm();
            channel.poll();
        }
        !self.has_unread() && !self.has_backlog() && self.start == self.end && self.hang_up.is_none()
    }

    /// Reads the socket at the next `peek`, whatever the poller has said.
    pub(crate) fn try_reading(&mut self) {
        self.may_read = true;
    }

    /// Adds a record to what the next `push` sends, unless too much waits already.
    pub(super) fn write(&mut self, kind: u8, tag: u64, payload: &[u8]) -> bool {
        if self.backlog.len() >= MAX_BACKLOG {
            self.push();
        }
        let has_room = self.backlog.len() < MAX_BACKLOG && self.write_error.is_none();
        if has_room {
            self.append(kind, tag, payload);
        }
        has_room
    }

    fn append(&mut self, kind: u8, tag: u64, payload: &[u8]) {
        self.backlog.extend(header(kind, tag, payload.len()));
        self.backlog.extend_from_slice(payload);
    }

    /// Gives the socket what it takes, and says whether that was anything.
    #[inline]
    pub(crate) fn push(&mut self) -> bool {
        if self.hang_up.is_some() {
            self.see_the_last_off();
        }
        !self.backlog.is_empty() && self.may_write && self.write_backlog()
    }

    /// Nothing is read any more, but our own sends have yet to be acknowledged.
    #[cold]
    fn see_the_last_off(&mut self) {
        let Some(channel) = &mut self.rdma else { return };
        channel.poll();
        if channel.failure.is_some() || self.is_ending {
            self.leave_channel();
        }
    }

    fn write_backlog(&mut self) -> bool {
        self.burst = if self.last_write.elapsed() < BURST_GAP { self.burst.saturating_add(1) } else { 1 };
        if let Some(channel) = &mut self.rdma {
            let written = channel.write(&self.backlog).unwrap_or(0);
            self.backlog.drain(..written);
            self.last_write = if written > 0 { Instant::now() } else { self.last_write };
            return written > 0;
        }
        match ByteChannel::write(&mut self.socket, &self.backlog) {
            Ok(written) => drop(self.backlog.drain(..written)),
            Err(Errno::AGAIN) => self.may_write = false,
            Err(cause) => self.give_up(cause),
        }
        self.last_write = Instant::now();
        if self.said_goodbye && self.backlog.is_empty() {
            self.socket.stop_sending();
        }
        self.may_write
    }

    /// Whether more is likely to follow at once, so that a record had better wait to share its system call.
    pub(crate) fn is_in_a_burst(&self) -> bool {
        self.burst >= BURST && self.last_write.elapsed() < BURST_GAP
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.rdma.as_ref().is_some_and(|channel| channel.undelivered() > 0)
    }

    /// The bytes that have yet to reach the peer's host, while they still can.
    pub(crate) fn undelivered(&self) -> usize {
        let on_the_way =
            self.rdma.as_ref().map_or_else(|| self.socket.undelivered(), |channel| channel.undelivered());
        if self.write_error.is_some() { 0 } else { self.backlog.len() + on_the_way }
    }

    pub(super) fn say_goodbye(&mut self) {
        self.said_goodbye = true;
        if self.write_error.is_none() {
            // A goodbye would promise that we read on until theirs.
            match self.distrust.clone() {
                Some(cause) => self.append(BROKEN, 0, &cause.as_bytes()[..cause.len().min(MAX_PAYLOAD)]),
                None => self.append(GOODBYE, 0, &[]),
            }
            self.push();
        }
    }

    /// From now on, what comes is dropped unread until the stream ends.
    pub(crate) fn distrust(&mut self, cause: String) {
        (self.distrust, self.start) = (Some(cause), self.end);
    }

    /// Set once every whole record before the end has been taken.
    pub(crate) fn hang_up(&self) -> Option<HangUp> {
        self.hang_up
    }

    pub(super) fn peek(&mut self) -> Result<Option<Record<'_>>> {
        while self.hang_up.is_none() {
            let unread = &self.inbox[self.start..self.end];
            if let Some((word, rest)) = unread.split_first_chunk()
                && let Some((tag, payload)) = rest.split_first_chunk()
            {
                let word = u32::from_le_bytes(*word);
                let (kind, length) = ((word >> 24) as u8, word as usize & 0xff_ffff);
                if length > MAX_PAYLOAD {
                    return Err(Error::protocol("a record is longer than the link allows"));
                } else if kind == GOODBYE {
                    self.hang_up = Some(HangUp::Goodbye);
                } else if length <= payload.len() && self.has_switched && self.rdma.is_none() {
                    return Err(match kind {
                        BROKEN => broken(&format!(
                            "the peer reports: {}",
                            String::from_utf8_lossy(&payload[..length])
                        )),
                        _ => Error::protocol("it went back from RDMA to TCP"),
                    });
                } else if length <= payload.len() && kind == BROKEN {
                    let cause = String::from_utf8_lossy(&payload[..length]);
                    return Err(Error::new(
                        ErrorKind::PeerLost,
                        format!("the peer gave up on us; it reports: {cause}"),
                    ));
                } else if length <= payload.len() {
                    // SAFETY: the inbox has those bytes, and stays borrowed.
                    return Ok(Some(unsafe {
                        Record::new(kind, u64::from_le_bytes(*tag), payload.as_ptr(), length)
                    }));
                }
            }
            let has_more = match self.rdma {
                _ if self.hang_up.is_some() => false,
                Some(_) => self.fill_from_channel()?,
                None => self.may_read && self.fill_inbox(),
            };
            if !has_more {
                break;
            }
        }
        Ok(None)
    }

    fn make_room(&mut self) {
        if self.end == self.inbox.len() {
            self.inbox.resize(INBOX_SIZE, 0);
        }
        if self.start > 0 {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
    }

    /// Says whether to look again.
    fn fill_from_channel(&mut self) -> Result<bool> {
        self.make_room();
        let Some(channel) = &mut self.rdma else { return Ok(false) };
        // The socket is asked first, so that nothing is missed which arrived before its news.
        let failure = channel.failure.clone();
        self.may_read =
            (self.may_read || failure.is_some()) && is_readable(&self.socket, Some(Duration::ZERO));
        match (channel.read(&mut self.inbox[self.end..]).unwrap_or(0), failure) {
            (0, _) if self.may_read => self.leave_channel(),
            (0, Some(cause)) => return Err(self.abort(&cause)),
            (0, None) => return Ok(false),
            (length, _) => {
                (self.end, self.burst) = (self.end + length, 0);
                self.start = if self.distrust.is_some() { self.end } else { 0 };
            }
        }
        Ok(self.distrust.is_none())
    }

    /// Says whether anything came.
    fn fill_inbox(&mut self) -> bool {
        self.make_room();
        let cause = match ByteChannel::read(&mut self.socket, &mut self.inbox[self.end..]) {
            Ok(length @ 1..) => {
                (self.end, self.burst) = (self.end + length, 0);
                self.may_read = self.end == self.inbox.len() || self.is_ending;
                self.start = if self.distrust.is_some() { self.end } else { 0 };
                return self.distrust.is_none();
            }
            Err(Errno::AGAIN) if self.write_error.is_none() => {
                self.may_read = false;
                return false;
            }
            // A socket reports its error once, to whichever call comes first.
            ended => self.write_error.or(ended.err()),
        };
        self.hang_up = Some(match cause {
            None | Some(Errno::CONNRESET | Errno::PIPE) => HangUp::Closed,
            Some(cause) => HangUp::Silence(cause),
        });
        false
    }

    /// Whether a look at the link could find something that the poller will not announce.
    pub(crate) fn has_unread(&self) -> bool {
        (self.may_read || self.rdma.as_ref().is_some_and(|channel| channel.has_unread()))
            && self.hang_up.is_none()
    }

    pub(super) fn advance(&mut self, length: usize) {
        self.start += HEADER + length;
    }
}
