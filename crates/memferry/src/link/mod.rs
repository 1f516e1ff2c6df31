//! Links carry small ordered records, wake-ups and signs of life. Bulk data goes through a mover.
//!
//! [`Links`] has an entry for every connection, from the start of connecting until its removal, and assigns its index.

mod access;
mod channel;
mod claims;
mod descriptor_window;
mod history;
mod lane;
mod outbox;
mod peer_link;
mod poll_set;
mod rdma;
mod record;
mod ring;
mod shared_tallies;
mod shm;
mod silence;
mod stream;
mod tcp;
mod tcp_channel;
mod tls;

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

pub(crate) use self::channel::ByteChannel;
pub(crate) use self::descriptor_window::DESCRIPTORS_IN_FLIGHT;
use self::history::History;
pub(crate) use self::lane::{LaneNumber, LanePermit, NewLane};
use self::outbox::Outgoing;
pub(crate) use self::peer_link::PeerLink;
use self::poll_set::PollSet;
pub(crate) use self::poll_set::lane_bit;
pub(crate) use self::rdma::{QUEUE_DEPTH, RDMA_SLOTS, RdmaChannel};
pub(crate) use self::ring::{MAX_IN_ONE_LINE, Wake};
pub(crate) use self::shm::{LinkMemory, SLOT_SIZE, SLOTS, ShmLink, StagingAreas};
use self::stream::Link;
pub(crate) use self::stream::{Incoming, MAX_TAGGED, Medium};
pub(crate) use self::tcp::{HangUp, TcpLink, altered};
pub(crate) use self::tcp_channel::TcpChannel;
pub(crate) use self::tls::{ALTERED, Tls};
use crate::counters::TransferCounts;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Events, Wakeup};
use crate::metrics::Metrics;
use crate::nic::Nic;
use crate::peer_id::{PeerId, PeerIndex};
use crate::peer_info::PeerInfo;
use crate::protocol::frame::Frame;
use crate::protocol::placement::Distance;
use crate::protocol::sealed::WorkerId;
use crate::requests::{Report, RequestKey};
use crate::sys::poll::Poller;
use crate::sys::socket::Socket;

/// The buffer for encoding frames is reused up to this size. A larger frame is rare, and its allocation costs little
/// beside its encoding.
const KEPT_CAPACITY: usize = 1 << 20;

pub(crate) struct Links {
    entries: Slab<PeerLink>,
    poll_set: PollSet,
    history: History,
    /// The jobs that are running, with all peers together.
    jobs: usize,
    /// The buffer for encoding frames. It is empty between frames, and kept for its capacity.
    encoded: Vec<u8>,
}

impl Links {
    /// `service` is the poller that the service thread sleeps on.
    pub(crate) fn new(service: Arc<Poller>) -> Result<Self> {
        let poll_set = PollSet::new(service)?;
        Ok(Self { entries: Slab::new(), poll_set, history: History::default(), jobs: 0, encoded: Vec::new() })
    }

    /// Adds a connection that has no link yet.
    pub(crate) fn add(&mut self, worker: Option<WorkerId>) -> PeerIndex {
        let peer = self.entries.vacant_key();
        self.entries.insert(PeerLink::new(PeerId::new(peer), worker))
    }

    /// Gives a connection its link. Its placement must have been set.
    pub(crate) fn attach(&mut self, peer: PeerIndex, medium: Medium, events: &mut Events) -> Result<()> {
        if let Medium::Tcp(link) = &medium {
            self.poll_set.watch_tcp(peer, link)?;
        }
        let entry = &mut self.entries[peer];
        entry.link = Some(Link::new(medium));
        entry.is_paused = entry.placement.over_tcp && entry.placement.switches.rdma;
        let first = Frame::VmRights(entry.placement.own_vm);
        let (bytes, urgent) = (first.encode(), first.is_urgent());
        entry.outbox.push_front(Outgoing::Frame { bytes, sent: 0, urgent, is_answer: false, then: None });
        entry.flush(events);
        self.poll_set.start_polling(entry, events);
        Ok(())
    }

    /// Sends what still fits in the link, drops the rest of the outbox, and keeps the peer from beginning another
    /// access to our memory.
    pub(crate) fn begin_closing(&mut self, peer: PeerIndex, reason: Error, events: &mut Events) {
        self.activate(peer, events);
        let reason = self.name_peer_in(reason, self.entries[peer].id);
        let entry = &mut self.entries[peer];
        entry.flush(events);
        entry.outbox.discard(&reason, events);
        entry.is_paused = false;
        if let Some(access) = entry.access() {
            access.revoke_all();
        }
        entry.closing = Some(reason.clone());
        self.history.note_closing(entry, reason);
    }

    pub(crate) fn end_input(&mut self, peer: PeerIndex) {
        self.entries[peer].has_input_ended = true;
    }

    /// Replaces the error with which requests on a removed connection fail.
    pub(crate) fn amend_reason(&mut self, id: PeerId, reason: Error) {
        self.history.amend_reason(id, self.name_peer_in(reason, id));
    }

    pub(crate) fn remove(&mut self, peer: PeerIndex, events: &mut Events) {
        self.stop_reading(peer, events);
        self.poll_set.tcp_peers.remove(&peer);
        self.history.note_removed(&self.entries.remove(peer));
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn indices(&self) -> Vec<PeerIndex> {
        self.entries.iter().map(|(peer, _)| peer).collect()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut PeerLink> {
        self.entries.get_mut(peer)
    }

    /// The connection's index, or `None` once it has been removed.
    #[inline]
    pub(crate) fn find(&self, id: PeerId) -> Option<PeerIndex> {
        self.entries.get(id.index()).filter(|entry| entry.id == id).map(|_| id.index())
    }

    /// The connection's index, or once it has begun to close, the reason why.
    #[inline]
    pub(crate) fn live(&self, id: PeerId) -> Result<PeerIndex> {
        self.find(id).filter(|&peer| self.entries[peer].closing.is_none()).ok_or_else(|| self.reason(id))
    }

    /// Fails once nothing more can come from the peer. A closing connection may still have messages in its link.
    #[inline]
    pub(crate) fn expect_more_from(&self, id: PeerId) -> Result<()> {
        self.find(id)
            .filter(|&peer| !self.entries[peer].has_input_ended)
            .map(drop)
            .ok_or_else(|| self.reason(id))
    }

    /// Why a connection closed.
    #[cold]
    pub(crate) fn reason(&self, id: PeerId) -> Error {
        let forgotten = || Error::new(ErrorKind::Closed, "the connection ended long ago");
        self.history.get(id).map_or_else(forgotten, |closed| closed.reason.clone())
    }

    /// What the peer said about itself, or `None` if the connection has not been made.
    pub(crate) fn peer_info(&self, id: PeerId) -> Option<PeerInfo> {
        match self.find(id) {
            Some(peer) => self.entries[peer].peer_info(),
            None => self.history.get(id)?.peer.clone(),
        }
    }

    /// What logs call a connection: its endpoint, and who the peer is.
    pub(crate) fn label(&self, id: PeerId) -> String {
        let peer = self.peer_info(id).map(|peer| format!(" [{peer}]")).unwrap_or_default();
        format!("Endpoint({}){peer}", id.serial())
    }

    /// Adds who the peer is to the message of an error, unless the peer is this worker or had no part in the error.
    #[cold]
    pub(crate) fn name_peer_in(&self, error: Error, id: PeerId) -> Error {
        let is_itself =
            self.find(id).is_some_and(|peer| self.entries[peer].placement.distance == Distance::Itself);
        match self.peer_info(id) {
            Some(peer) if error.concerns_peer() && !is_itself => error.naming_peer(peer),
            _ => error,
        }
    }

    /// The metrics of one connection's transfers. The other fields are left empty.
    pub(crate) fn metrics_of(&self, id: PeerId) -> Metrics {
        match (self.find(id), self.history.get(id)) {
            (Some(peer), _) => metrics(&self.entries[peer].counts()),
            (None, Some(closed)) => Metrics {
                counters: closed.counters.clone(),
                served: closed.served.clone(),
                ..Metrics::default()
            },
            (None, None) => Metrics::default(),
        }
    }

    /// Like `metrics_of`, for all the connections that there have ever been.
    pub(crate) fn metrics(&self) -> Metrics {
        let mut counts = self.history.counts().clone();
        self.entries.iter().for_each(|(_, link)| counts.merge(&link.counts()));
        metrics(&counts)
    }

    /// Whether the connection is on shared memory. It is false until the link is made, and once it has been removed.
    pub(crate) fn is_on_shared_memory(&mut self, id: PeerId) -> bool {
        self.find(id).is_some_and(|peer| self.entries[peer].shm().is_some())
    }

    /// Sends a frame, now or when the link has room. A connection that is closing drops it.
    pub(crate) fn post(&mut self, peer: PeerIndex, frame: &Frame, events: &mut Events) {
        self.write(peer, frame, None, events);
        let entry = &mut self.entries[peer];
        if entry.is_in_a_burst() {
            // The frame shares a system call with those that follow it before the next round of progress.
            events.request(Wakeup::Poll);
        } else if entry.placement.over_tcp || !entry.outbox.is_empty() {
            entry.flush(events);
        }
    }

    /// Like `post`, but the caller must [flush](PeerLink::flush). The request in `then` finishes when the whole frame
    /// is in the link.
    pub(crate) fn write(
        &mut self,
        peer: PeerIndex,
        frame: &Frame,
        then: Option<(RequestKey, Report)>,
        events: &mut Events,
    ) {
        self.activate(peer, events);
        let bytes = frame.encode_in(std::mem::take(&mut self.encoded));
        let mut spent = self.entries[peer].write(frame, bytes, then, events);
        if spent.capacity() <= KEPT_CAPACITY {
            spent.clear();
            self.encoded = spent;
        }
    }

    /// Notes activity on the connection, which keeps its link polled, or makes a resting link polled again.
    #[inline]
    pub(crate) fn activate(&mut self, peer: PeerIndex, events: &mut Events) {
        self.poll_set.activate(&mut self.entries[peer], events);
    }

    /// Stops polling a link whose contents can no longer be trusted.
    pub(crate) fn stop_reading(&mut self, peer: PeerIndex, events: &mut Events) {
        self.poll_set.stop_polling(&mut self.entries[peer], events);
    }

    /// Counts a job with this peer. A link does not rest while it has jobs, and sockets are then checked in every
    /// round.
    pub(crate) fn count_started_job(&mut self, peer: PeerIndex, events: &mut Events) {
        self.activate(peer, events);
        self.entries[peer].jobs += 1;
        self.jobs += 1;
    }

    pub(crate) fn count_ended_job(&mut self, peer: PeerIndex) {
        self.entries[peer].jobs -= 1;
        self.jobs -= 1;
    }

    /// The link at this position in a round of polling.
    #[inline]
    pub(crate) fn polled(&self, place: usize) -> Option<PeerIndex> {
        self.poll_set.polled.get(place).copied()
    }

    #[inline]
    pub(crate) fn begin_round(&mut self, events: &mut Events) {
        if self.poll_set.has_descriptors() {
            self.poll_set.look(&mut self.entries, self.jobs > 0, events);
        }
    }

    #[inline]
    pub(crate) fn end_round(&mut self) {
        self.poll_set.rest_idle_links(&mut self.entries);
    }

    /// Makes the next round check which sockets are ready, so that it misses nothing.
    #[inline]
    pub(crate) fn check_sockets_next_round(&mut self) {
        self.poll_set.check_sockets_next_round();
    }

    /// Asks peers, sockets and NICs to wake the service thread. The caller must poll once more before it sleeps.
    pub(crate) fn arm(&mut self, level: Wake, events: &mut Events) {
        self.poll_set.arm(level, &mut self.entries, events);
    }

    /// Call when `Token::Network` has woken the service thread.
    pub(crate) fn handle_network_wakeup(&mut self) {
        self.poll_set.disarm();
    }

    /// Has the thread that drives the worker told when this lane is ready, by its bit in `TcpLink::ready_lanes`.
    pub(crate) fn watch_lane(&self, peer: PeerIndex, number: LaneNumber, socket: &Socket) -> Result<()> {
        self.poll_set.watch_lane(peer, number, socket)
    }

    /// Adds the NIC to the network's poller, so that its completions are noticed like socket events.
    pub(crate) fn watch_nic(&mut self, nic: Arc<dyn Nic>) -> Result<()> {
        self.poll_set.watch_nic(nic)
    }

    pub(crate) fn forget_nics(&mut self) -> Vec<Arc<dyn Nic>> {
        self.poll_set.forget_nics()
    }

    /// The bytes that we sent over a network, and that have yet to reach their hosts.
    pub(crate) fn undelivered(&mut self) -> usize {
        self.poll_set.tcp_peers.iter().filter_map(|&peer| Some(self.entries[peer].tcp()?.undelivered())).sum()
    }
}

fn metrics(TransferCounts { own, served, slow }: &TransferCounts) -> Metrics {
    Metrics {
        counters: own.counters(),
        served: served.counters(),
        slow_transfers: *slow,
        ..Metrics::default()
    }
}

impl Index<PeerIndex> for Links {
    type Output = PeerLink;

    #[inline]
    fn index(&self, peer: PeerIndex) -> &PeerLink {
        &self.entries[peer]
    }
}

impl IndexMut<PeerIndex> for Links {
    #[inline]
    fn index_mut(&mut self, peer: PeerIndex) -> &mut PeerLink {
        &mut self.entries[peer]
    }
}

#[cfg(test)]
pub(crate) mod fixture;
