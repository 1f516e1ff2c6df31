//! The link over a network: records on one byte stream, which carries no bulk data.
//!
//! The stream is a TCP socket until an RDMA channel takes over. The socket then stays silent, so anything on it means
//! that the channel has ended, and it carries only the final `GOODBYE` or `BROKEN` record.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::channel::ByteChannel;
use super::lane::{LaneCount, NewLane};
use super::rdma::RdmaChannel;
use super::record::{BROKEN, GOODBYE, MAX_PAYLOAD, Record};
use super::{ALTERED, TcpChannel};
use crate::error::Result;
use crate::sys::blocking::HOST_THREAD;
use crate::sys::poll::is_readable;
use crate::{Error, ErrorKind};

/// A record's header: a 32-bit word with the kind in its top byte and the length below, then the 64-bit tag.
const HEADER: usize = 12;
/// The inbox starts at this size and grows only once it has been filled, so that a little-used endpoint stays small.
const FIRST_INBOX_SIZE: usize = 4 << 10;
const INBOX_SIZE: usize = 128 << 10;
/// Once this many bytes wait for the socket, the link accepts no more records.
const MAX_BACKLOG: usize = 64 << 10;

/// A burst is this many writes, each within `BURST_GAP` of the last, with nothing read between them. A single message
/// or a ping-pong is never a burst.
const BURST: u32 = 4;
const BURST_GAP: Duration = Duration::from_micros(20);

/// How the incoming stream ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HangUp {
    Goodbye,
    /// The peer's host closed or reset the socket.
    Closed,
    /// As `Closed`, but before the caller had sent anything on a link that we accepted. It may have died or given up: a
    /// caller that closes without reading our answer resets its socket, which can discard its goodbye.
    CallAbandoned,
    /// The peer's host stopped answering. That does not prove that the peer has stopped running.
    Silence(Errno),
}

pub(crate) struct TcpLink {
    pub(crate) channel: TcpChannel,
    /// The sockets for bulk data whose handshake is over, until their mover takes them.
    pub(crate) new_lanes: Vec<NewLane>,
    pub(crate) lane_count: LaneCount,
    /// The bits of the lanes that the poller has reported ready since the TCP mover last checked.
    pub(crate) ready_lanes: u32,
    pub(crate) rdma: Option<Box<RdmaChannel>>,
    /// The link has switched to RDMA. This stays true after the channel has ended.
    pub(crate) has_switched: bool,
    /// We have accepted this link, and its caller has sent nothing on it yet.
    pub(crate) awaits_caller: bool,
    inbox: Vec<u8>,
    /// `start..end` is the part of the inbox that has not been taken.
    start: usize,
    end: usize,
    backlog: Vec<u8>,
    /// `may_read` and `may_write` are false from when the socket returns `AGAIN` until the poller reports it ready.
    may_read: bool,
    may_write: bool,
    /// The poller has reported the end of the stream, and will not do so again, so keep reading until it is reached.
    is_ending: bool,
    hang_up: Option<HangUp>,
    /// Why a write failed. Nothing more can be sent.
    write_error: Option<Errno>,
    /// Why incoming records are being dropped unread, if they are.
    discard_reason: Option<String>,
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

/// The error that ends a connection on which a read has failed with `ALTERED`.
pub(crate) fn altered() -> Error {
    let message = "encrypted data failed its integrity check: something between the two hosts has altered it";
    Error::new(ErrorKind::Protocol, message)
}

impl TcpLink {
    /// The encoded `GOODBYE` record, which ends a connection in order.
    pub(crate) fn goodbye_record() -> Vec<u8> {
        header(GOODBYE, 0, 0).into()
    }

    pub(crate) fn new(
        channel: TcpChannel,
        first_lane: TcpChannel,
        keepalive_timeout: Option<Duration>,
    ) -> Result<Self> {
        if let Some(timeout) = keepalive_timeout {
            let set = channel.socket.keep_alive(timeout);
            set.map_err(|cause| Error::system("turn keep-alives on", cause))?;
        }
        let lane_count = LaneCount::default();
        Ok(Self {
            channel,
            new_lanes: vec![NewLane { number: 0, channel: first_lane, permit: lane_count.add_first() }],
            lane_count,
            ready_lanes: 0,
            rdma: None,
            has_switched: false,
            awaits_caller: false,
            inbox: vec![0; FIRST_INBOX_SIZE],
            start: 0,
            end: 0,
            backlog: Vec::new(),
            may_read: true,
            may_write: true,
            is_ending: false,
            hang_up: None,
            write_error: None,
            discard_reason: None,
            said_goodbye: false,
            burst: 0,
            last_write: Instant::now(),
        })
    }

    /// Moves the stream to an RDMA channel. Both sides must have sent their last record on the socket.
    pub(crate) fn switch_to(&mut self, channel: RdmaChannel) {
        self.rdma = Some(Box::new(channel));
        self.has_switched = true;
    }

    /// Falls back to the socket. Records in flight on the channel are lost, so only `GOODBYE` or `BROKEN` may follow.
    fn leave_channel(&mut self) {
        if self.free_channel() {
            self.start = self.end;
            self.backlog = Vec::new();
            self.may_read = true;
            if self.said_goodbye {
                self.say_goodbye();
            }
        }
    }

    /// Has the host thread destroy the RDMA channel, and returns whether there was one.
    fn free_channel(&mut self) -> bool {
        self.rdma.take().map(|channel| HOST_THREAD.run(|_| drop(channel))).is_some()
    }

    /// Tells the peer why RDMA has failed, and returns the error that ends the connection.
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

    /// Fails the link if its socket is dead. It returns whether the peer's host owes an answer, so that the link should
    /// be looked at again soon.
    pub(crate) fn check_silence(&mut self, timeout: Duration, now: Instant) -> Result<bool, Errno> {
        if self.write_error.is_some() {
            return Ok(false);
        }
        self.channel.check_silence(timeout, now).inspect_err(|&cause| self.fail(cause))
    }

    /// A lane has had no answer for the timeout. If the link has heard nothing either, the peer's host is gone, and the
    /// link need not wait for its own next retransmission to show that.
    pub(crate) fn handle_silent_lane(&mut self, timeout: Duration) {
        if self.channel.socket.health().is_ok_and(|health| health.silence >= timeout) {
            self.fail(Errno::TIMEDOUT);
        }
    }

    fn fail(&mut self, cause: Errno) {
        self.leave_channel();
        self.give_up(cause);
    }

    /// Stops sending after a socket error. `peek` reports the error, after the records that had arrived.
    fn give_up(&mut self, cause: Errno) {
        self.write_error = Some(cause);
        self.backlog = Vec::new();
        self.may_read = true;
        self.is_ending = true;
    }

    /// Arms the RDMA channel, if any, and returns true if the link has nothing to do until the poller reports it.
    pub(crate) fn may_rest(&mut self) -> bool {
        if let Some(channel) = &mut self.rdma {
            channel.arm();
            channel.poll();
        }
        !self.has_unread() && !self.has_backlog() && self.start == self.end && self.hang_up.is_none()
    }

    /// Makes the next `peek` read the socket, even if the poller has not reported it ready.
    pub(crate) fn try_reading(&mut self) {
        self.may_read = true;
    }

    /// Buffers a record for the next `push`, or returns false if the backlog is full.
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

    /// Sends as much of the backlog as the stream accepts, and returns true if that was anything.
    #[inline]
    pub(crate) fn push(&mut self) -> bool {
        if self.hang_up.is_some() {
            self.poll_final_sends();
        }
        !self.backlog.is_empty() && self.may_write && self.write_backlog()
    }

    /// Polls the RDMA channel after the input has ended, since our own last sends have yet to be acknowledged.
    #[cold]
    fn poll_final_sends(&mut self) {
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
            if written > 0 {
                self.last_write = Instant::now();
            }
            return written > 0;
        }
        match self.channel.write(&self.backlog) {
            Ok(written) => drop(self.backlog.drain(..written)),
            Err(Errno::AGAIN) => self.may_write = false,
            Err(cause) => self.give_up(cause),
        }
        self.last_write = Instant::now();
        if self.said_goodbye && self.backlog.is_empty() {
            self.channel.socket.stop_sending();
        }
        self.may_write
    }

    /// True if more records are likely to follow at once, so that this one should wait to share their system call.
    pub(crate) fn is_in_a_burst(&self) -> bool {
        self.burst >= BURST && self.last_write.elapsed() < BURST_GAP
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.rdma.as_ref().is_some_and(|channel| channel.undelivered() > 0)
    }

    /// The bytes that have yet to reach the peer's host. After a write error they never will, and this is 0.
    pub(crate) fn undelivered(&self) -> usize {
        let on_the_way =
            self.rdma.as_ref().map_or_else(|| self.channel.undelivered(), |channel| channel.undelivered());
        if self.write_error.is_some() { 0 } else { self.backlog.len() + on_the_way }
    }

    pub(super) fn say_goodbye(&mut self) {
        self.said_goodbye = true;
        if self.write_error.is_none() {
            // A `GOODBYE` promises that we read on until the peer's, so a link that drops its input sends `BROKEN`.
            match self.discard_reason.clone() {
                Some(cause) => self.append(BROKEN, 0, &cause.as_bytes()[..cause.len().min(MAX_PAYLOAD)]),
                None => self.append(GOODBYE, 0, &[]),
            }
            self.push();
        }
    }

    /// Drops all further input unread, until the stream ends.
    pub(crate) fn discard_input(&mut self, cause: String) {
        self.discard_reason = Some(cause);
        self.start = self.end;
    }

    /// How the incoming stream ended. `None` until every whole record before its end has been taken.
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
                None => self.may_read && self.fill_inbox()?,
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

    /// Reads from the RDMA channel into the inbox, and returns true if `peek` should try again.
    fn fill_from_channel(&mut self) -> Result<bool> {
        self.make_room();
        let Some(channel) = &mut self.rdma else { return Ok(false) };
        // Check the socket before reading the channel, so that no record that arrived before the socket's data is
        // missed.
        let failure = channel.failure.clone();
        self.may_read =
            (self.may_read || failure.is_some()) && is_readable(&self.channel.socket, Some(Duration::ZERO));
        match (channel.read(&mut self.inbox[self.end..]).unwrap_or(0), failure) {
            (0, _) if self.may_read => self.leave_channel(),
            (0, Some(cause)) => return Err(self.abort(&cause)),
            (0, None) => return Ok(false),
            (length, _) => {
                self.end += length;
                self.burst = 0;
                self.start = if self.discard_reason.is_some() { self.end } else { 0 };
            }
        }
        Ok(self.discard_reason.is_none())
    }

    /// Reads from the socket into the inbox, and returns true if there are new bytes to parse.
    fn fill_inbox(&mut self) -> Result<bool> {
        self.make_room();
        let read = match self.discard_reason {
            // Input that is dropped need not be decrypted, and may no longer decrypt.
            Some(_) => self.channel.socket.read(&mut self.inbox[self.end..]),
            None => self.channel.read(&mut self.inbox[self.end..]),
        };
        let cause = match read {
            Ok(length @ 1..) => {
                self.awaits_caller = false;
                self.end += length;
                self.burst = 0;
                self.may_read = self.end == self.inbox.len() || self.is_ending;
                self.start = if self.discard_reason.is_some() { self.end } else { 0 };
                return Ok(self.discard_reason.is_none());
            }
            Err(ALTERED) if self.discard_reason.is_none() => return Err(altered()),
            Err(Errno::AGAIN) if self.write_error.is_none() => {
                self.may_read = false;
                return Ok(false);
            }
            // A socket reports its error once, to whichever call comes first.
            ended => self.write_error.or(ended.err()),
        };
        self.hang_up = Some(match cause {
            None | Some(Errno::CONNRESET | Errno::PIPE) if self.awaits_caller => HangUp::CallAbandoned,
            None | Some(Errno::CONNRESET | Errno::PIPE) => HangUp::Closed,
            Some(cause) => HangUp::Silence(cause),
        });
        Ok(false)
    }

    /// True if reading the link could find something that the poller will not report.
    pub(crate) fn has_unread(&self) -> bool {
        (self.may_read || self.rdma.as_ref().is_some_and(|channel| channel.has_unread()))
            && self.hang_up.is_none()
    }

    pub(super) fn advance(&mut self, length: usize) {
        self.start += HEADER + length;
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.free_channel();
    }
}
