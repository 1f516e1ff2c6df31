//! The link between two workers on one host: a ring and a staging area each way, in one sealed memfd,
//! and a socket for wake-ups and descriptors.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::record::Record;
use super::ring::{RING_SIZE, Reader, Ring, Wake, Writer};
use crate::Error;
use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::mover::staged::{AREA_SIZE, Staging};
use crate::protocol::signal::Signal;
use crate::sys::memfd::{self, Mapping};
use crate::sys::socket::Socket;

const SIZE: u64 = 2 * RING_SIZE + 2 * AREA_SIZE;

pub(crate) struct ShmLink {
    writer: Writer,
    reader: Reader,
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
        let rings = Arc::new(Mapping::new(memory, 0, 2 * RING_SIZE)?.not_inherited());
        let areas = Mapped::new(Mapping::new(memory, 2 * RING_SIZE, 2 * AREA_SIZE)?.not_inherited());
        Ok(Self {
            writer: Writer::new(Ring::new(rings.clone(), out)),
            reader: Reader::new(Ring::new(rings, into)),
            staging: Staging::new(areas, out, into),
            socket,
            own_far_end,
        })
    }

    /// # Safety
    ///
    /// As for `Writer::write`.
    #[inline]
    pub(super) unsafe fn write(&mut self, kind: u8, tag: u64, payload: *const u8, length: usize) -> bool {
        // SAFETY: the caller vouches for the payload.
        unsafe { self.writer.write(kind, tag, payload, length) }
    }

    #[inline]
    pub(super) fn wake_peer(&self, urgent: bool) {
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

    pub(super) fn say_goodbye(&self) {
        let _ = self.signal(&Signal::Goodbye, None);
        self.sending_socket().stop_sending();
    }

    fn sending_socket(&self) -> &Socket {
        self.own_far_end.as_ref().unwrap_or(&self.socket)
    }

    #[inline]
    pub(super) fn peek(&self) -> Result<Option<Record<'_>>> {
        self.reader.peek()
    }

    #[inline]
    pub(super) fn advance(&mut self, length: usize) {
        if self.reader.advance(length) {
            self.wake_peer(true);
        }
    }

    /// Says whether the next record will ring the doorbell.
    pub(crate) fn may_rest(&self) -> bool {
        self.arm(Wake::Always);
        matches!(self.peek(), Ok(None))
    }

    /// Asks to be woken. The caller must look at the link once more before it sleeps.
    pub(crate) fn arm(&self, level: Wake) {
        self.reader.arm(level);
    }
}
