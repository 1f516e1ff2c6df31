//! What waits for a connection to be made, for room in its link, or for the end of a burst. It leaves in the order it came.

use std::collections::VecDeque;

use super::sends::Unsent;
use super::{Engine, Peer, Report, RequestKey};
use crate::Error;
use crate::link::Link;
use crate::protocol::budget::Account;
use crate::protocol::frame::Frame;

/// In a burst, this many may wait to share a system call. Their requests stay pending, so waiting for one sends it.
const MAX_COALESCED: usize = 256;
/// For encoding frames. A larger one is rare, and long enough to allocate for.
const KEPT_ROOM: usize = 1 << 20;

pub(super) enum Outgoing {
    Frame {
        bytes: Vec<u8>,
        sent: usize,
        urgent: bool,
        then: Option<(RequestKey, Report)>,
    },
    /// These two become frames at the front of the queue, so they can be cancelled until then.
    Message(Unsent),
    Notification(Vec<u8>, RequestKey, Report),
    Flush(RequestKey),
}

impl Outgoing {
    /// `then` finishes when the frame is in the link.
    pub(super) fn frame(frame: &Frame, then: Option<(RequestKey, Report)>) -> Self {
        Self::Frame { bytes: frame.encode(), sent: 0, urgent: frame.is_urgent(), then }
    }

    pub(super) fn request(&self) -> Option<RequestKey> {
        match self {
            Self::Frame { then, .. } => then.as_ref().map(|(request, _)| *request),
            Self::Message(message) => Some(message.request),
            Self::Notification(_, request, _) | Self::Flush(request) => Some(*request),
        }
    }

    /// Which it has yet to be charged to.
    pub(super) fn account(&self) -> Option<Account> {
        match self {
            Self::Message(message) => Some(message.account()),
            Self::Notification(..) => Some(Account::Notifications),
            Self::Frame { .. } | Self::Flush(_) => None,
        }
    }
}

impl Engine {
    pub(super) fn post(&mut self, peer: Peer, frame: &Frame) {
        self.rouse(peer);
        let (mut bytes, urgent) = (frame.encode_in(std::mem::take(&mut self.encoded)), frame.is_urgent());
        let sent = self.connections[peer].clear_ring().map_or(0, |link| link.send_frame(&bytes, urgent));
        if sent < bytes.len() {
            self.enqueue(peer, Outgoing::Frame { bytes, sent, urgent, then: None });
        } else if bytes.capacity() <= KEPT_ROOM {
            bytes.clear();
            self.encoded = bytes;
        }
    }

    pub(super) fn enqueue(&mut self, peer: Peer, outgoing: Outgoing) {
        self.rouse(peer);
        let connection = &mut self.connections[peer];
        connection.outbox.push_back(outgoing);
        match connection.ending.as_ref().map(|ending| ending.error.clone()) {
            Some(error) => self.discard_outbox(peer, &error),
            None if connection.outbox.len() < MAX_COALESCED
                && connection.link.as_ref().is_some_and(Link::is_in_a_burst) =>
            {
                self.attention.left_over = true
            }
            None => drop(self.flush_outbox(peer)),
        }
    }

    /// Says whether anything left.
    pub(super) fn flush_outbox(&mut self, peer: Peer) -> bool {
        self.fill_link(peer) | self.connections[peer].link.as_mut().is_some_and(Link::push)
    }

    fn fill_link(&mut self, peer: Peer) -> bool {
        let mut moved = false;
        if self.connections[peer].is_setting_up() {
            return false;
        }
        loop {
            if !self.connections[peer].loans.unsent.is_empty() && !self.flush_descriptors(peer) {
                return moved;
            }
            let connection = &mut self.connections[peer];
            if !matches!(connection.outbox.front(), Some(Outgoing::Frame { .. }))
                && let Some(released) = connection.throttle.release()
            {
                self.take_turn(peer, released);
                continue;
            }
            let inline_limit = connection.inline_limit(Account::Tagged);
            let (Some(link), Some(front)) = (&mut connection.link, connection.outbox.front_mut()) else {
                return moved;
            };
            match front {
                Outgoing::Frame { bytes, sent, urgent, .. } => {
                    let now = link.send_frame(&bytes[*sent..], *urgent);
                    *sent += now;
                    if *sent < bytes.len() {
                        return moved || now > 0;
                    }
                }
                Outgoing::Message(message) if message.is_tagged_inline(inline_limit) => {
                    let (payload, length) =
                        (message.local.address as *const u8, message.local.length as usize);
                    // SAFETY: the pending request holds the buffer.
                    if !unsafe { link.send_tagged(message.tag, payload, length) } {
                        return moved;
                    }
                }
                _ => {}
            }
            moved = true;
            match connection.outbox.pop_front().and_then(|next| connection.throttle.pass_or_hold(next)) {
                Some(next) => self.take_turn(peer, next),
                None => self.note_stall(peer),
            }
        }
    }

    /// Finishes what is in the link, and puts a frame at the front of the queue for the rest.
    fn take_turn(&mut self, peer: Peer, outgoing: Outgoing) {
        let connection = &mut self.connections[peer];
        let frame = match outgoing {
            Outgoing::Frame { then, .. } => {
                return then.map_or((), |(request, report)| self.requests.finish(request, Ok(report)));
            }
            Outgoing::Message(message) => self.release_message(peer, message),
            Outgoing::Notification(bytes, request, report) => {
                self.spend(peer, Account::Notifications, bytes.len() as u64);
                Some(Outgoing::frame(&Frame::Notify(bytes.into()), Some((request, report))))
            }
            Outgoing::Flush(request) if connection.placement.over_tcp => {
                connection.flushes.push_back(request);
                Some(Outgoing::frame(&Frame::Flush, None))
            }
            Outgoing::Flush(request) => return self.requests.finish(request, Ok(Report::EMPTY)),
        };
        frame.into_iter().for_each(|frame| self.connections[peer].outbox.push_front(frame));
    }

    /// Takes a message or notification back, unless it has begun to leave.
    pub(super) fn cancel_unsent(&mut self, peer: Peer, request: RequestKey) {
        let connection = &mut self.connections[peer];
        let is_it = |outgoing: &Outgoing| outgoing.account().is_some() && outgoing.request() == Some(request);
        // From both ends, since many are cancelled oldest first or newest first.
        let remove = |queue: &mut VecDeque<_>| {
            let mut indices = (0..queue.len().div_ceil(2)).flat_map(|index| [index, queue.len() - 1 - index]);
            queue.remove(indices.find(|&index| is_it(&queue[index]))?)
        };
        if connection.throttle.held.iter_mut().chain([&mut connection.outbox]).find_map(remove).is_some() {
            self.requests.finish(request, Err(Error::cancelled()));
            self.flush_outbox(peer);
        }
    }

    pub(super) fn on_flushed(&mut self, peer: Peer) {
        if let Some(request) = self.connections[peer].flushes.pop_front() {
            self.requests.finish(request, Ok(Report::EMPTY));
        }
    }

    pub(super) fn discard_outbox(&mut self, peer: Peer, error: &Error) {
        let connection = &mut self.connections[peer];
        connection.loans.unsent.clear();
        let discarded = connection.throttle.release_all().chain(std::mem::take(&mut connection.outbox));
        for request in discarded.filter_map(|outgoing| outgoing.request()) {
            self.requests.finish(request, Err(error.clone()));
        }
    }
}
