//! What waits for a connection to be made, or for room in its ring. It leaves in the order it came.

use super::sends::Unsent;
use super::{Engine, Peer, Report, RequestKey};
use crate::Error;
use crate::protocol::frame::Frame;

pub(super) enum Outgoing {
    /// With no bytes, this only marks a place in the queue.
    Frame { bytes: Vec<u8>, sent: usize, urgent: bool, then: Option<(RequestKey, Report)> },
    /// It becomes a frame at the front of the queue, so it can be cancelled until then.
    Message(Unsent),
}

impl Outgoing {
    /// `then` finishes when the frame is in the ring.
    pub(super) fn frame(frame: &Frame, then: Option<(RequestKey, Report)>) -> Self {
        Self::Frame { bytes: frame.encode(), sent: 0, urgent: frame.is_urgent(), then }
    }

    pub(super) fn marker(request: RequestKey) -> Self {
        Self::Frame { bytes: Vec::new(), sent: 0, urgent: false, then: Some((request, Report::EMPTY)) }
    }

    pub(super) fn request(&self) -> Option<RequestKey> {
        match self {
            Self::Frame { then, .. } => then.as_ref().map(|(request, _)| *request),
            Self::Message(message) => Some(message.request),
        }
    }
}

impl Engine {
    pub(super) fn post(&mut self, peer: Peer, frame: &Frame) {
        self.enqueue(peer, Outgoing::frame(frame, None));
    }

    /// Ahead of all that was queued while the connection was being made.
    pub(super) fn post_first(&mut self, peer: Peer, frame: &Frame) {
        self.connections[peer].outbox.push_front(Outgoing::frame(frame, None));
        self.flush_outbox(peer);
    }

    pub(super) fn enqueue(&mut self, peer: Peer, outgoing: Outgoing) {
        let connection = &mut self.connections[peer];
        connection.outbox.push_back(outgoing);
        match connection.ending.as_ref().map(|ending| ending.error.clone()) {
            Some(error) => self.discard_outbox(peer, &error),
            None => drop(self.flush_outbox(peer)),
        }
    }

    /// Says whether anything left.
    pub(super) fn flush_outbox(&mut self, peer: Peer) -> bool {
        let mut moved = false;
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
                Outgoing::Message(message) if message.is_tagged_inline() => {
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
                Outgoing::Message(_) => {}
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
                _ => {}
            }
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
