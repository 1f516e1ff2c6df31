//! The link over a network: records on one TCP stream, which carries no bulk data.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::record::{GOODBYE, MAX_PAYLOAD, Record};
use crate::Error;
use crate::error::Result;
use crate::sys::socket::Socket;

/// A word with the kind above the length, and the tag.
const HEADER: usize = 12;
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
    inbox: Box<[u8]>,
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
    distrusted: bool,
    said_goodbye: bool,
    burst: u32,
    last_write: Instant,
}

#[inline]
pub(super) fn header(kind: u8, tag: u64, length: usize) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    header[..4].copy_from_slice(&(u32::from(kind) << 24 | length as u32).to_le_bytes());
    header[4..].copy_from_slice(&tag.to_le_bytes());
    header
}

impl TcpLink {
    pub(crate) fn new(socket: Socket) -> Result<Self> {
        socket.keep_alive().map_err(|cause| Error::system("turn keep-alives on", cause))?;
        Ok(Self {
            socket,
            inbox: vec![0; INBOX_SIZE].into(),
            start: 0,
            end: 0,
            backlog: Vec::new(),
            may_read: true,
            may_write: true,
            is_ending: false,
            hang_up: None,
            write_error: None,
            distrusted: false,
            said_goodbye: false,
            burst: 0,
            last_write: Instant::now(),
        })
    }

    pub(crate) fn on_ready(&mut self, is_ending: bool) {
        (self.may_read, self.may_write) = (true, true);
        self.is_ending |= is_ending;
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
        !self.backlog.is_empty() && self.may_write && self.write_backlog()
    }

    fn write_backlog(&mut self) -> bool {
        self.burst = if self.last_write.elapsed() < BURST_GAP { self.burst.saturating_add(1) } else { 1 };
        match self.socket.write(&self.backlog) {
            Ok(written) => drop(self.backlog.drain(..written)),
            Err(Errno::AGAIN) => self.may_write = false,
            // Reading reports it, after what had arrived.
            Err(cause) => {
                (self.write_error, self.backlog, self.may_read, self.is_ending) =
                    (Some(cause), Vec::new(), true, true)
            }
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
        !self.backlog.is_empty()
    }

    /// The bytes that have yet to reach the peer's host, while they still can.
    pub(crate) fn undelivered(&self) -> usize {
        if self.write_error.is_some() { 0 } else { self.backlog.len() + self.socket.unacknowledged() }
    }

    pub(super) fn say_goodbye(&mut self) {
        self.said_goodbye = true;
        if self.write_error.is_none() {
            self.append(GOODBYE, 0, &[]);
            self.push();
        }
    }

    /// From now on, what comes is dropped unread until the stream ends.
    pub(crate) fn distrust(&mut self) {
        (self.distrusted, self.start) = (true, self.end);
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
                } else if length <= payload.len() {
                    // SAFETY: the inbox has those bytes, and stays borrowed.
                    return Ok(Some(unsafe {
                        Record::new(kind, u64::from_le_bytes(*tag), payload.as_ptr(), length)
                    }));
                }
            }
            if self.hang_up.is_some() || !self.may_read || !self.fill_inbox() {
                break;
            }
        }
        Ok(None)
    }

    /// Says whether anything came.
    fn fill_inbox(&mut self) -> bool {
        if self.start > 0 {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let cause = match self.socket.read(&mut self.inbox[self.end..]) {
            Ok(length @ 1..) => {
                (self.end, self.burst) = (self.end + length, 0);
                self.may_read = self.end == INBOX_SIZE || self.is_ending;
                self.start = if self.distrusted { self.end } else { 0 };
                return !self.distrusted;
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
        self.may_read && self.hang_up.is_none()
    }

    pub(super) fn advance(&mut self, length: usize) {
        self.start += HEADER + length;
    }
}
