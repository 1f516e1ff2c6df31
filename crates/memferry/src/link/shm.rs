//! The link between two workers on one host: a ring and a staging area each way, in one sealed memfd,
//! and a socket for wake-ups and descriptors.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::ring::{MAX_PAYLOAD, RING_SIZE, Reader, Record, Ring, Wake, Writer};
use crate::Error;
use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::mover::staged::{AREA_SIZE, Staging};
use crate::protocol::frame::{Frame, MAX_FRAME};
use crate::protocol::signal::Signal;
use crate::sys::memfd::{self, Mapping};
use crate::sys::socket::Socket;

const SIZE: u64 = 2 * RING_SIZE + 2 * AREA_SIZE;

/// Enough for a batch of 100,000 blocks. Growing the buffer anew would cost more than decoding it.
const KEPT_FRAME_CAPACITY: usize = 1 << 20;

/// The kinds of record.
const TAGGED: u8 = 1;
const FRAME_END: u8 = 2;
const FRAME_PART: u8 = 3;

pub(crate) enum Incoming<'a> {
    /// A small tagged message. `advance` past it once it is copied.
    Tagged(Record<'a>),
    /// Some or all of a frame, for `read_frame`.
    Frame,
}

pub(crate) struct ShmLink {
    writer: Writer,
    reader: Reader,
    partial_frame: Vec<u8>,
    pub(crate) staging: Staging,
    pub(crate) socket: Socket,
    /// A worker's link to itself sends on the other end of its own socket.
    own_far_end: Option<Socket>,
}

impl ShmLink {
    pub(crate) fn create_memory() -> Result<OwnedFd> {
        memfd::create("memferry-link", SIZE)
    }

    /// One end of a link. The side that accepted writes the first ring, and the side that dialled the second.
    pub(crate) fn new(memory: &OwnedFd, socket: Socket, dialled: bool) -> Result<Self> {
        Self::with_halves(memory, [dialled.into(), (!dialled).into()], socket, None)
    }

    /// A link that reads what it writes.
    pub(crate) fn loopback() -> Result<Self> {
        let (socket, far_end) = Socket::pair().map_err(|cause| Error::system("create a socket", cause))?;
        Self::with_halves(&Self::create_memory()?, [0, 0], socket, Some(far_end))
    }

    fn with_halves(
        memory: &OwnedFd,
        [out, into]: [u64; 2],
        socket: Socket,
        own_far_end: Option<Socket>,
    ) -> Result<Self> {
        if memfd::sealed_size(memory)? != SIZE {
            return Err(Error::protocol("the link's memory has the wrong size"));
        }
        let rings = Arc::new(Mapping::new(memory, 0, 2 * RING_SIZE)?);
        let areas = Mapped::new(Mapping::new(memory, 2 * RING_SIZE, 2 * AREA_SIZE)?);
        Ok(Self {
            writer: Writer::new(Ring::new(rings.clone(), out)),
            reader: Reader::new(Ring::new(rings, into)),
            partial_frame: Vec::new(),
            staging: Staging::new(areas, out, into),
            socket,
            own_far_end,
        })
    }

    /// Sends a small tagged message, unless the ring is full.
    ///
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable.
    #[inline]
    pub(crate) unsafe fn send_tagged(&mut self, tag: u64, payload: *const u8, length: usize) -> bool {
        assert!(length <= MAX_PAYLOAD);
        // SAFETY: the caller vouches for the payload.
        let written = unsafe { self.writer.write(TAGGED, tag, payload, length) };
        // A full ring is urgent: what waits behind it may be.
        self.wake_peer(!written);
        written
    }

    /// Sends what fits of the rest of an encoded frame, and returns how many bytes that was.
    pub(crate) fn send_frame(&mut self, rest: &[u8], urgent: bool) -> usize {
        let mut sent = 0;
        for part in rest.chunks(MAX_PAYLOAD) {
            let kind = if sent + part.len() == rest.len() { FRAME_END } else { FRAME_PART };
            // SAFETY: the part is a slice, and no longer than the limit.
            if !unsafe { self.writer.write(kind, 0, part.as_ptr(), part.len()) } {
                break;
            }
            sent += part.len();
        }
        self.wake_peer(urgent || sent < rest.len());
        sent
    }

    #[inline]
    fn wake_peer(&self, urgent: bool) {
        if self.writer.must_wake(if urgent { Wake::Urgent } else { Wake::Always }) {
            // If the socket is full the peer has cause to wake anyway, and if it is closed, nobody is there.
            let _ = self.signal(&Signal::Doorbell, None);
        }
    }

    pub(crate) fn signal(
        &self,
        signal: &Signal,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> rustix::io::Result<()> {
        self.sending_socket().send(&signal.encode(), descriptor)
    }

    /// Tells the peer that we will never touch its memory again.
    pub(crate) fn say_goodbye(&self) {
        let _ = self.signal(&Signal::Goodbye, None);
        self.sending_socket().stop_sending();
    }

    fn sending_socket(&self) -> &Socket {
        self.own_far_end.as_ref().unwrap_or(&self.socket)
    }

    #[inline]
    pub(crate) fn peek(&self) -> Result<Option<Incoming<'_>>> {
        Ok(self
            .reader
            .peek()?
            .map(|record| if record.kind == TAGGED { Incoming::Tagged(record) } else { Incoming::Frame }))
    }

    #[inline]
    pub(crate) fn advance(&mut self, length: usize) {
        if self.reader.advance(length) {
            self.wake_peer(true);
        }
    }

    /// Takes the next part of a frame, and returns the frame if that was its last.
    pub(crate) fn read_frame(&mut self) -> Result<Option<Frame>> {
        let Some(record) = self.reader.peek()? else { return Ok(None) };
        let (kind, length) = (record.kind, record.length);
        if !matches!(kind, FRAME_END | FRAME_PART) || self.partial_frame.len() + length > MAX_FRAME {
            return Err(Error::protocol("a frame is malformed or too long"));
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

    /// Asks to be woken. The caller must look at the link once more before it sleeps.
    pub(crate) fn arm(&self, level: Wake) {
        self.reader.arm(level);
    }
}
