//! The link layer's state for one connection: the peer's identity, the link once it is made, and its outbox.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::access::AccessWords;
use super::outbox::{Outbox, Outgoing};
use super::poll_set::Polling;
use super::stream::{Link, Medium};
use super::{HangUp, ShmLink, TcpLink};
use crate::counters::TransferCounts;
use crate::error::Error;
use crate::events::{Event, Events};
use crate::path::Path;
use crate::peer_id::PeerId;
use crate::peer_info::PeerInfo;
use crate::protocol::frame::Frame;
use crate::protocol::handshake::WorkerInfo;
use crate::protocol::placement::{Distance, Placement};
use crate::protocol::sealed::WorkerId;
use crate::protocol::signal::Signal;
use crate::requests::{Report, RequestKey};
use crate::sys::blocking::{BlockingThread, HOST_THREAD, MAPPING_THREAD};
use crate::sys::process::OtherProcess;

pub(crate) struct PeerLink {
    pub(crate) id: PeerId,
    /// `None` while we are connecting to a listener, and do not know yet which worker is behind it.
    pub(crate) worker: Option<WorkerId>,
    /// What the peer said about itself in the handshake. `None` until the link is made.
    pub(crate) info: Option<WorkerInfo>,
    /// The peer's process, if it is another one on this host that we can see.
    pub(crate) process: Option<OtherProcess>,
    pub(crate) placement: Placement,
    /// On a shared-memory link, gets, puts and atomics are counted in its tallies instead. See `counts`.
    pub(crate) counted: TransferCounts,
    /// A record has been read since the last liveness check.
    pub(crate) was_heard: bool,
    /// Messaging has messages queued for room in the link, so nothing may overtake them and the link must not rest.
    pub(crate) has_queued_messages: bool,

    pub(super) link: Option<Link>,
    pub(super) outbox: Outbox,
    pub(super) polling: Polling,
    /// RDMA is being set up. Until that is over, only the set-up steps are sent.
    pub(super) is_paused: bool,
    /// How many jobs are running with this peer.
    pub(super) jobs: u32,
    /// Why the connection is closing, or `None` while it is open.
    pub(super) closing: Option<Error>,
    /// The peer's last message has been read, though the peer may still hold memory of ours.
    pub(super) has_input_ended: bool,
}

impl PeerLink {
    pub(super) fn new(id: PeerId, worker: Option<WorkerId>) -> Self {
        Self {
            id,
            worker,
            info: None,
            process: None,
            placement: Placement::default(),
            counted: TransferCounts::default(),
            was_heard: false,
            has_queued_messages: false,
            link: None,
            outbox: Outbox::default(),
            polling: Polling::Never,
            is_paused: false,
            jobs: 0,
            closing: None,
            has_input_ended: false,
        }
    }

    /// The incarnation of the peer's process, which names its GPU memory in the import cache.
    pub(crate) fn incarnation(&self) -> u64 {
        self.info.map_or(0, |info| info.process.incarnation)
    }

    pub(crate) fn peer_info(&self) -> Option<PeerInfo> {
        self.info.as_ref().map(PeerInfo::of)
    }

    /// Counts gets, puts or atomics of ours that have landed.
    #[inline(always)]
    pub(crate) fn count_access(&mut self, path: Path, is_put: bool, transfers: u64, bytes: u64) {
        match self.shm() {
            Some(link) => link.tallies.add(path, is_put, transfers, bytes),
            None => self.counted.own.add(path, is_put, transfers, bytes),
        }
    }

    /// Counts gets, puts or atomics of the peer's, unless the peer counts them for us in shared memory.
    pub(crate) fn count_served(&mut self, path: Path, is_put: bool, transfers: u64, bytes: u64) {
        if self.shm().is_none() {
            self.counted.served.add(path, !is_put, transfers, bytes);
        }
    }

    /// All that has been counted, here and in the link's shared memory.
    pub(crate) fn counts(&self) -> TransferCounts {
        let mut counts = self.counted.clone();
        if let Some(Medium::Shm(link)) = self.link.as_ref().map(|link| &link.medium) {
            link.tallies.read_ours(&mut counts.own);
            // A worker's copies within itself are counted once, as its own.
            if self.placement.distance != Distance::Itself {
                link.tallies.read_theirs(&mut counts.served);
            }
        }
        counts
    }

    /// Why the connection is closing, if it is.
    #[inline]
    pub(crate) fn closing(&self) -> Option<&Error> {
        self.closing.as_ref()
    }

    /// Whether the peer has said that it is closing, as opposed to having died.
    pub(crate) fn heard_goodbye(&self) -> bool {
        match self.link.as_ref().map(|link| &link.medium) {
            Some(Medium::Shm(link)) => link.heard_goodbye(),
            Some(Medium::Tcp(link)) => link.hang_up() == Some(HangUp::Goodbye),
            None => false,
        }
    }

    /// The thread that frees the link's memory or queue pair when the link is dropped, if it has either.
    pub(crate) fn freeing_thread(&self) -> Option<&'static BlockingThread> {
        match &self.link.as_ref()?.medium {
            Medium::Shm(_) => Some(&MAPPING_THREAD),
            Medium::Tcp(link) => link.has_switched.then_some(&HOST_THREAD),
        }
    }

    pub(crate) fn has_jobs(&self) -> bool {
        self.jobs > 0
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// True if the link is polled, or is resting and will be polled again when something arrives.
    pub(crate) fn is_read(&self) -> bool {
        self.polling != Polling::Never
    }

    #[inline(always)]
    pub(crate) fn link(&mut self) -> Option<&mut Link> {
        self.link.as_mut()
    }

    pub(crate) fn has_link(&self) -> bool {
        self.link.is_some()
    }

    #[inline(always)]
    pub(crate) fn shm(&mut self) -> Option<&mut ShmLink> {
        if let Medium::Shm(link) = &mut self.link.as_mut()?.medium { Some(link) } else { None }
    }

    /// The shared-memory link, if it is being polled, so that a receive can read from its ring directly.
    #[inline(always)]
    pub(crate) fn active_ring(&mut self) -> Option<&mut ShmLink> {
        if self.polling == Polling::Active { self.shm() } else { None }
    }

    pub(crate) fn tcp(&mut self) -> Option<&mut TcpLink> {
        if let Medium::Tcp(link) = &mut self.link.as_mut()?.medium { Some(link) } else { None }
    }

    /// The link's access words. `None` over a network, where the two sides share no memory.
    pub(crate) fn access(&mut self) -> Option<&mut AccessWords> {
        self.shm().map(|link| &mut link.access)
    }

    /// The path that a payload takes if it travels inside the link's records.
    #[inline(always)]
    pub(crate) fn inline_path(&self) -> Path {
        self.link.as_ref().map_or(Path::Inline, Link::inline_path)
    }

    /// True if a record could enter the link now without overtaking anything in the outbox.
    #[inline(always)]
    pub(crate) fn is_writable(&self) -> bool {
        self.link.is_some() && self.outbox.is_empty() && !self.is_paused && self.closing.is_none()
    }

    /// Whether the link has a frame or a message that is waiting for room.
    #[inline(always)]
    pub(crate) fn has_output(&self) -> bool {
        !self.outbox.is_empty() | self.has_queued_messages
    }

    /// The memory of the answers to the peer's frames that wait for it to read its link.
    pub(crate) fn unread_answer_bytes(&self) -> u64 {
        self.outbox.answer_bytes() as u64
    }

    /// True if polling this link involves more than reading its records.
    #[inline(always)]
    pub(crate) fn needs_full_turn(&self) -> bool {
        self.placement.over_tcp | self.has_output() | (self.polling != Polling::Active)
    }

    /// True if more records are likely to follow at once, so that this one should wait to share their system call.
    #[inline(always)]
    pub(crate) fn is_in_a_burst(&self) -> bool {
        self.link.as_ref().is_some_and(Link::is_in_a_burst)
    }

    /// Sends a small tagged message at once. Returns `None` if the link is not ready or is full, or if earlier output
    /// is waiting.
    ///
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable.
    #[inline(always)]
    pub(crate) unsafe fn try_send_tagged(
        &mut self,
        tag: u64,
        payload: *const u8,
        length: usize,
    ) -> Option<Path> {
        // `has_output` also covers a paused link, whose first frame is in the outbox. A resting link needs `activate`,
        // so it takes the general path.
        if self.has_output() || self.closing.is_some() || self.polling == Polling::Resting {
            return None;
        }
        // SAFETY: the caller vouches for the payload.
        let path = unsafe { self.link.as_mut()?.send_tagged_now(tag, payload, length) }?;
        self.polling = Polling::Active;
        self.counted.own.count(path, true, length as u64);
        Some(path)
    }

    /// Writes a small tagged message, unless the link is full. The caller must have checked `is_writable`, and must
    /// `flush`.
    ///
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable.
    pub(crate) unsafe fn write_tagged(
        &mut self,
        tag: u64,
        payload: *const u8,
        length: usize,
    ) -> Option<Path> {
        let link = self.link.as_mut()?;
        // SAFETY: the caller vouches for the payload.
        let path = unsafe { link.send_tagged(tag, payload, length) }.then(|| link.inline_path())?;
        self.counted.own.count(path, true, length as u64);
        Some(path)
    }

    /// Writes the `bytes` that encode a frame, and queues what does not fit. Returns the buffer for reuse.
    pub(super) fn write(
        &mut self,
        frame: &Frame,
        bytes: Vec<u8>,
        then: Option<(RequestKey, Report)>,
        events: &mut Events,
    ) -> Vec<u8> {
        let (is_writable, urgent) = (self.is_writable(), frame.is_urgent());
        let sent =
            self.link.as_mut().filter(|_| is_writable).map_or(0, |link| link.send_frame(&bytes, urgent));
        if sent < bytes.len() && self.closing.is_none() {
            // The buffer may have room for the longest frame so far, which a queued frame must not keep.
            let (rest, is_answer) = (bytes[sent..].to_vec(), frame.is_answer());
            self.outbox.push_back(Outgoing::Frame { bytes: rest, sent: 0, urgent, is_answer, then });
        } else if let Some((request, report)) = then {
            events.push(Event::Sent(request, self.closing.clone().map_or(Ok(report), Err)));
        }
        bytes
    }

    /// Sends a step of the RDMA set-up, ahead of the paused outbox. The steps are small enough to fit any socket
    /// buffer.
    pub(crate) fn send_while_paused(&mut self, frame: &Frame) {
        if let Some(link) = &mut self.link {
            link.send_frame(&frame.encode(), true);
            link.push();
        }
    }

    /// Sends a descriptor, which is on the socket before any later frame is in the ring.
    pub(crate) fn pass_descriptor(&mut self, signal: Signal, descriptor: Arc<OwnedFd>, events: &mut Events) {
        if self.closing.is_none() {
            self.outbox.push_back(Outgoing::Descriptor(signal, descriptor));
            self.flush(events);
        }
    }

    /// Sends as much of the waiting output as fits, and returns true if anything was sent.
    pub(crate) fn flush(&mut self, events: &mut Events) -> bool {
        let Some(link) = &mut self.link else { return false };
        (!self.is_paused && self.outbox.flush(link, events)) | link.push()
    }

    /// Lets the outbox drain again, once the RDMA set-up is over.
    pub(crate) fn resume(&mut self) {
        self.is_paused = false;
    }
}
