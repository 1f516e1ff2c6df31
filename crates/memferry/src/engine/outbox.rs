//! What waits for a connection to be made, for room in its link, or for the end of a burst. It leaves in the order it came.

use super::sends::Unsent;
use super::{Engine, Peer, Report, RequestKey};
use crate::Error;
use crate::link::Link;
use crate::protocol::frame::Frame;

/// In a burst, this many may wait to share a system call. Their requests stay pending, so waiting for one sends it.
const MAX_COALESCED: usize = 256;

pub(super) enum Outgoing {
    Frame {
        bytes: Vec<u8>,
        sent: usize,
        urgent: bool,
        then: Option<(RequestKey, Report)>,
    },
    /// It becomes a frame at the front of the queue, so it can be cancelled until then.
    Message(Unsent),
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
            Self::Flush(request) => Some(*request),
        }
    }
}

impl Engine {
    pub(super) fn post(&mut self, peer: Peer, frame: &Frame) {
        self.enqueue(peer, Outgoing::frame(frame, None));
    }

    pub(super) fn enqueue(&mut self, peer: Peer, outgoing: Outgoing) {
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
                Outgoing::Message(message) if message.is_tagged_inline(connection.rendezvous_threshold) => {
                    // SAFETY: the pending request holds the buffer.
                    if !unsafe {
                        link.send_tagged(
                            message.tag,
                            message.local.address as _,
                            message.local.length as usize,
                        )
                    } {
                        return moved;
                    }
                }
                Outgoing::Message(_) | Outgoing::Flush(_) => {}
            }
            moved = true;
            match connection.outbox.pop_front() {
                Some(Outgoing::Frame { then: Some((request, report)), .. }) => {
                    self.requests.finish(request, Ok(report))
                }
                Some(Outgoing::Message(message)) => {
                    if let Some(frame) = self.release_message(peer, message) {
                        self.connections[peer].outbox.push_front(frame);
                    }
                }
                Some(Outgoing::Flush(request)) if connection.placement.over_tcp => {
                    connection.flushes.push_back(request);
                    connection.outbox.push_front(Outgoing::frame(&Frame::Flush, None));
                }
                Some(Outgoing::Flush(request)) => self.requests.finish(request, Ok(Report::EMPTY)),
                _ => {}
            }
        }
    }

    pub(super) fn on_flushed(&mut self, peer: Peer) {
        if let Some(request) = self.connections[peer].flushes.pop_front() {
            self.requests.finish(request, Ok(Report::EMPTY));
        }
    }

    pub(super) fn discard_outbox(&mut self, peer: Peer, error: &Error) {
        self.connections[peer].loans.unsent.clear();
        for request in std::mem::take(&mut self.connections[peer].outbox).iter().filter_map(Outgoing::request)
        {
            self.requests.finish(request, Err(error.clone()));
        }
    }
}
