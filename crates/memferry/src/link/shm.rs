//! The link between two workers on one host: a ring, claim words, access words, tallies and a staging area each way, in
//! one sealed memfd, and a socket for wake-ups and descriptors.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;

use super::access::AccessWords;
use super::claims::{CLAIMS_SIZE, ClaimWords};
use super::descriptor_window::DescriptorWindow;
use super::record::Record;
use super::ring::{RING_SIZE, Reader, Ring, Wake, Writer};
use super::shared_tallies::SharedTallies;
use crate::error::{Error, Result};
use crate::memory::Mapped;
use crate::protocol::signal::{MAX_SIGNAL, Signal};
use crate::sys::blocking::MayBlock;
use crate::sys::memfd::{self, Mapping};
use crate::sys::socket::{Reading, Socket};

/// A staging area is divided into this many slots.
pub(crate) const SLOTS: u8 = 32;
pub(crate) const SLOT_SIZE: u64 = 512 << 10;
const AREA_SIZE: u64 = SLOTS as u64 * SLOT_SIZE;

const CLAIMS_OFFSET: u64 = 2 * RING_SIZE;
const ACCESS_OFFSET: u64 = CLAIMS_OFFSET + CLAIMS_SIZE;
const DESCRIPTOR_WINDOW_OFFSET: u64 = ACCESS_OFFSET + 256;
const TALLIES_OFFSET: u64 = ACCESS_OFFSET + 1024;
/// The staging areas are mapped separately, so they start at a multiple of every page size.
const AREAS_OFFSET: u64 = CLAIMS_OFFSET + (64 << 10);
const SIZE: u64 = AREAS_OFFSET + 2 * AREA_SIZE;

/// Two staging areas in one mapping. Their pages are allocated when first used.
#[derive(Clone)]
pub(crate) struct StagingAreas {
    pub(crate) memory: Arc<Mapped>,
    /// The offset of the area that we pack into.
    pub(crate) outgoing: u64,
    /// The offset of the area that we unpack from.
    pub(crate) incoming: u64,
}

pub(crate) struct ShmLink {
    writer: Writer,
    reader: Reader,
    pub(crate) claims: ClaimWords,
    pub(super) access: AccessWords,
    pub(super) tallies: SharedTallies,
    descriptor_window: DescriptorWindow,
    pub(crate) staging: StagingAreas,
    pub(crate) socket: Socket,
    /// A worker's link to itself sends on the other end of its own socket.
    loopback_socket: Option<Socket>,
    /// The peer has sent `Goodbye`, so the end of its socket means a close, not a death.
    heard_goodbye: bool,
}

/// Our mappings of a link's memfd.
pub(crate) struct LinkMemory {
    /// All that comes before the staging areas.
    rings: Arc<Mapped>,
    areas: Mapped,
}

impl LinkMemory {
    /// The memory of a new link, and the descriptor to pass to the peer.
    pub(crate) fn create(may_block: &MayBlock) -> Result<(Self, OwnedFd)> {
        let file = memfd::create("memferry-link", SIZE)?;
        Ok((Self::map(&file, may_block)?, file))
    }

    pub(crate) fn map(file: &OwnedFd, may_block: &MayBlock) -> Result<Self> {
        if memfd::sealed_size(file)? != SIZE {
            return Err(Error::protocol("the link's memory has the wrong size"));
        }
        let map = |offset, length| {
            Mapping::new(file, offset, length, may_block).map(|mapping| Mapped::new(mapping.not_inherited()))
        };
        Ok(Self { rings: Arc::new(map(0, AREAS_OFFSET)?), areas: map(AREAS_OFFSET, 2 * AREA_SIZE)? })
    }
}

impl ShmLink {
    /// One end of a link. The side that accepted writes the first ring, and the side that connected writes the second.
    pub(crate) fn new(memory: LinkMemory, socket: Socket, is_connector: bool) -> Self {
        Self::with_halves(memory, [is_connector.into(), (!is_connector).into()], socket, None)
    }

    /// A worker's link to itself, which reads what it writes.
    pub(crate) fn loopback(may_block: &MayBlock) -> Result<Self> {
        let (socket, other_end) = Socket::pair().map_err(|cause| Error::system("create a socket", cause))?;
        let (memory, _) = LinkMemory::create(may_block)?;
        Ok(Self::with_halves(memory, [0, 0], socket, Some(other_end)))
    }

    fn with_halves(
        LinkMemory { rings, areas }: LinkMemory,
        [out, into]: [u64; 2],
        socket: Socket,
        loopback_socket: Option<Socket>,
    ) -> Self {
        Self {
            writer: Writer::new(Ring::new(rings.clone(), out)),
            reader: Reader::new(Ring::new(rings.clone(), into)),
            claims: ClaimWords::new(rings.clone(), CLAIMS_OFFSET, [out, into]),
            access: AccessWords::new(rings.clone(), ACCESS_OFFSET, [out, into]),
            tallies: SharedTallies::new(rings.clone(), TALLIES_OFFSET, [out, into]),
            descriptor_window: DescriptorWindow::new(rings, DESCRIPTOR_WINDOW_OFFSET, [out, into]),
            staging: StagingAreas {
                memory: Arc::new(areas),
                outgoing: out * AREA_SIZE,
                incoming: into * AREA_SIZE,
            },
            socket,
            loopback_socket,
            heard_goodbye: false,
        }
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

    /// Errors can be ignored: if the socket is full the peer will wake anyway, and if it is closed the peer has gone.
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

    /// Sends a descriptor. Returns false if the peer must first take earlier ones, after which it rings the doorbell.
    pub(super) fn pass_descriptor(&self, signal: &Signal, descriptor: BorrowedFd<'_>) -> Result<bool, Errno> {
        if !self.descriptor_window.try_reserve() {
            return Ok(false);
        }
        self.signal(signal, Some(descriptor)).inspect_err(|_| self.descriptor_window.unreserve())?;
        Ok(true)
    }

    /// Handles every signal on the socket, and returns true if the socket has reached its end. Call
    /// [`make_room_for_descriptor`](Self::make_room_for_descriptor) once for each signal that `handle` is given.
    pub(crate) fn read_signals(&mut self, mut handle: impl FnMut(Signal, Option<OwnedFd>)) -> bool {
        loop {
            match self.socket.receive(&mut [0; MAX_SIGNAL]) {
                Reading::Nothing => return false,
                Reading::End => return true,
                Reading::Message(bytes, descriptor) => match Signal::decode(bytes) {
                    Some(Signal::Goodbye) => self.heard_goodbye = true,
                    Some(signal @ (Signal::Segment { .. } | Signal::Descriptor(_))) => {
                        handle(signal, descriptor)
                    }
                    Some(Signal::Doorbell) | None => {}
                },
            }
        }
    }

    /// Lets the peer send another descriptor, in place of one that we have taken.
    pub(crate) fn make_room_for_descriptor(&self) {
        if self.descriptor_window.count_taken() {
            self.ring_doorbell();
        }
    }

    pub(crate) fn heard_goodbye(&self) -> bool {
        self.heard_goodbye
    }

    pub(super) fn say_goodbye(&self) {
        let _ = self.signal(&Signal::Goodbye, None);
        self.sending_socket().stop_sending();
    }

    fn sending_socket(&self) -> &Socket {
        self.loopback_socket.as_ref().unwrap_or(&self.socket)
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

    /// True if the outgoing ring is at least half empty, so that an optional frame takes no room from a necessary one.
    pub(crate) fn is_half_empty(&mut self) -> bool {
        self.writer.is_half_empty()
    }

    /// Arms the link, and returns true if its ring is empty, so that the next record will ring the doorbell.
    pub(crate) fn may_rest(&self) -> bool {
        self.arm(Wake::Always);
        matches!(self.peek(), Ok(None))
    }

    /// Asks to be woken. The caller must check the link once more before it sleeps.
    pub(crate) fn arm(&self, level: Wake) {
        self.reader.arm(level);
    }
}
