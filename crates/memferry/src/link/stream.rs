//! One link, as an ordered stream of records each way, whatever carries it.

use rustix::io::Errno;

use super::record::{FRAME_END, FRAME_PART, MAX_PAYLOAD, Record, TAGGED};
use super::{ShmLink, TcpLink};
use crate::error::Result;
use crate::protocol::frame::{Frame, MAX_FRAME};
use crate::{Error, Path};

/// The frame buffer keeps this capacity, enough for a batch of 100,000 blocks. Growing it again would cost more than
/// decoding them.
const KEPT_FRAME_CAPACITY: usize = 1 << 20;
/// The longest message that can have a record of its own.
pub(crate) const MAX_TAGGED: u64 = MAX_PAYLOAD as u64;

pub(crate) enum Incoming<'a> {
    /// A small tagged message. Call `advance` once it has been copied.
    Tagged(Record<'a>),
    /// Some or all of a frame. Call `read_frame`.
    Frame,
}

/// What carries a link. `repr(u8)` gives it an explicit tag, which is quicker to test than a niche.
#[repr(u8)]
pub(crate) enum Medium {
    Shm(ShmLink),
    Tcp(TcpLink),
}

pub(crate) struct Link {
    pub(super) medium: Medium,
    partial_frame: Vec<u8>,
}

impl Medium {
    /// Writes one record, or returns false if there is no room.
    ///
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable, and be no more than `MAX_PAYLOAD`.
    #[inline(always)]
    unsafe fn write(&mut self, kind: u8, tag: u64, payload: *const u8, length: usize) -> bool {
        // SAFETY: the caller vouches for the payload.
        unsafe {
            match self {
                Self::Shm(link) => link.write(kind, tag, payload, length),
                Self::Tcp(link) => link.write(kind, tag, std::slice::from_raw_parts(payload, length)),
            }
        }
    }

    #[inline(always)]
    fn wake_peer(&self, urgent: bool) {
        if let Self::Shm(link) = self {
            link.wake_peer(urgent);
        }
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Record<'_>>> {
        match self {
            Self::Shm(link) => link.peek(),
            Self::Tcp(link) => link.peek(),
        }
    }
}

impl Link {
    pub(super) fn new(medium: Medium) -> Self {
        Self { medium, partial_frame: Vec::new() }
    }

    #[inline(always)]
    pub(crate) fn inline_path(&self) -> Path {
        match &self.medium {
            Medium::Shm(_) => Path::Inline,
            Medium::Tcp(link) if link.has_switched => Path::RdmaInline,
            Medium::Tcp(_) => Path::TcpInline,
        }
    }

    /// Sends a small tagged message, unless the link is full. Over TCP, a `push` must follow.
    ///
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable.
    #[inline(always)]
    pub(crate) unsafe fn send_tagged(&mut self, tag: u64, payload: *const u8, length: usize) -> bool {
        assert!(length <= MAX_PAYLOAD);
        // SAFETY: the caller vouches for the payload.
        let written = unsafe { self.medium.write(TAGGED, tag, payload, length) };
        // A full ring counts as urgent, because what waits behind this message may be urgent.
        self.medium.wake_peer(!written);
        written
    }

    /// Like `send_tagged` with its `push`. It returns the path, or `None` if the link is full or in a burst.
    ///
    /// # Safety
    ///
    /// As for `send_tagged`.
    #[inline(always)]
    pub(super) unsafe fn send_tagged_now(
        &mut self,
        tag: u64,
        payload: *const u8,
        length: usize,
    ) -> Option<Path> {
        // The medium is tested once, because the compiler cannot assume that writing a record leaves it unchanged.
        let Medium::Shm(link) = &mut self.medium else {
            // SAFETY: the caller vouches for the payload.
            return unsafe { self.send_tagged_to_network(tag, payload, length) };
        };
        assert!(length <= MAX_PAYLOAD);
        // SAFETY: the caller vouches for the payload.
        let written = unsafe { link.write(TAGGED, tag, payload, length) };
        link.wake_peer(!written);
        written.then_some(Path::Inline)
    }

    /// # Safety
    ///
    /// As for `send_tagged`.
    #[inline(never)]
    unsafe fn send_tagged_to_network(&mut self, tag: u64, payload: *const u8, length: usize) -> Option<Path> {
        // SAFETY: the caller vouches for the payload.
        if self.is_in_a_burst() || !unsafe { self.send_tagged(tag, payload, length) } {
            return None;
        }
        self.push();
        Some(self.inline_path())
    }

    /// Sends what fits of the rest of an encoded frame, and returns how many bytes that was.
    pub(crate) fn send_frame(&mut self, rest: &[u8], urgent: bool) -> usize {
        let mut sent = 0;
        for part in rest.chunks(MAX_PAYLOAD) {
            let kind = if sent + part.len() == rest.len() { FRAME_END } else { FRAME_PART };
            // SAFETY: the part is a slice, and no longer than the limit.
            if !unsafe { self.medium.write(kind, 0, part.as_ptr(), part.len()) } {
                break;
            }
            sent += part.len();
        }
        self.medium.wake_peer(urgent || sent < rest.len());
        sent
    }

    /// Hands a TCP link's buffered records to the network, and returns true if any bytes were sent.
    #[inline(always)]
    pub(crate) fn push(&mut self) -> bool {
        if let Medium::Tcp(link) = &mut self.medium { link.push() } else { false }
    }

    #[inline(always)]
    pub(crate) fn is_in_a_burst(&self) -> bool {
        matches!(&self.medium, Medium::Tcp(link) if link.is_in_a_burst())
    }

    /// Tells the peer that we will never touch its memory again.
    pub(crate) fn say_goodbye(&mut self) {
        match &mut self.medium {
            Medium::Shm(link) => link.say_goodbye(),
            Medium::Tcp(link) => link.say_goodbye(),
        }
    }

    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Result<Option<Incoming<'_>>> {
        let record = self.medium.peek()?;
        Ok(record.map(|record| if record.is_tagged() { Incoming::Tagged(record) } else { Incoming::Frame }))
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self, length: usize) {
        match &mut self.medium {
            Medium::Shm(link) => link.advance(length),
            Medium::Tcp(link) => link.advance(length),
        }
    }

    /// Prefetches for a send. Call when a small message has arrived, since an answer may follow.
    #[inline(always)]
    pub(crate) fn expect_to_send(&self) {
        if let Medium::Shm(link) = &self.medium {
            link.expect_to_send();
        }
    }

    /// Takes the small tagged message at the head of the link, and returns its tag and a copy of its payload.
    pub(crate) fn take_tagged(&mut self) -> Result<Option<(u64, Vec<u8>)>> {
        let Some(Incoming::Tagged(record)) = self.peek()? else { return Ok(None) };
        let (tag, mut bytes) = (record.tag, Vec::new());
        record.append_to(&mut bytes);
        self.advance(bytes.len());
        Ok(Some((tag, bytes)))
    }

    /// Takes the next part of a frame, and returns the frame if that was its last part.
    pub(crate) fn read_frame(&mut self) -> Result<Option<Frame>> {
        let Some(record) = self.medium.peek()? else { return Ok(None) };
        let (kind, length) = (record.kind, record.length);
        if !matches!(kind, FRAME_END | FRAME_PART) || self.partial_frame.len() + length > MAX_FRAME {
            return Err(Error::protocol("a frame is malformed or too long"));
        }
        if self.partial_frame.try_reserve(length).is_err() {
            let size = std::mem::take(&mut self.partial_frame).len() + length;
            return Err(Error::system(&format!("hold {size} bytes of a peer's frame"), Errno::NOMEM));
        }
        record.append_to(&mut self.partial_frame);
        self.advance(length);
        if kind == FRAME_PART {
            return Ok(None);
        }
        let frame = Frame::decode(&self.partial_frame);
        self.partial_frame.clear();
        self.partial_frame.shrink_to(KEPT_FRAME_CAPACITY);
        frame.map(Some)
    }
}
