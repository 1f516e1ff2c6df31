//! The link between two workers on one host: a ring, tickets and a staging area each way, in one sealed memfd,
//! and a socket for wake-ups and descriptors.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::record::Record;
use super::ring::{RING_SIZE, Reader, Ring, Wake, Writer};
use super::tickets::{TICKETS_SIZE, Tickets};
use crate::Error;
use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::mover::staged::{AREA_SIZE, Staging};
use crate::protocol::signal::Signal;
use crate::sys::memfd::{self, Mapping};
use crate::sys::socket::Socket;

const AREAS_OFFSET: u64 = 2 * RING_SIZE + TICKETS_SIZE;
const SIZE: u64 = AREAS_OFFSET + 2 * AREA_SIZE;

pub(crate) struct ShmLink {
    writer: Writer,
    reader: Reader,
    pub(crate) tickets: Tickets,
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
        let rings = Arc::new(Mapping::new(memory, 0, AREAS_OFFSET)?.not_inherited());
        let areas = Mapped::new(Mapping::new(memory, AREAS_OFFSET, 2 * AREA_SIZE)?.not_inherited());
        Ok(Self {
            writer: Writer::new(Ring::new(rings.clone(), out)),
            reader: Reader::new(Ring::new(rings.clone(), into)),
            tickets: Tickets::new(rings, 2 * RING_SIZE, [out, into]),
            staging: Staging::new(areas, out, into),
            socket,
            own_far_end,
        })
    }

    /// # Safety
    ///
    /// As for `Writer::write`.
    #[inline(always)]
    pub(super) unsafe fn write(&mut self, kind: u8, tag: u64, payload: *const u8, length: usize) -> bool {
        // SAFETY: the caller vouches for the payload.
        unsafe { self.writer.write(kind, tag, payload, length) }
    }

    #[inline(always)]
    pub(super) fn wake_peer(&self, urgent: bool) {
        if self.writer.must_wake(if urgent { Wake::Urgent } else { Wake::Always }) {
            self.ring_doorbell();
        }
    }

    /// If the socket is full the peer has cause to wake anyway, and if it is closed, nobody is there.
    #[cold]
    fn ring_doorbell(&self) {
        let _ = self.signal(&Signal::Doorbell, None);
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

    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Option<Record<'_>>> {
        self.reader.peek()
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self, length: usize) {
        if self.reader.advance(length) {
            self.wake_peer(true);
        }
    }

    #[inline(always)]
    pub(super) fn expect_to_send(&self) {
        self.writer.fetch_head();
    }

    /// Whether the peer has been reading, so that what is sent without need takes no room from anything else.
    pub(crate) fn is_roomy(&mut self) -> bool {
        self.writer.is_half_empty()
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
