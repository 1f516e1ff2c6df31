//! The FIFO queue of frames and descriptors that wait for a connection to be made, or for room in its link.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;

use super::stream::{Link, Medium};
use crate::error::Error;
use crate::events::{Event, Events, Wakeup};
use crate::protocol::signal::Signal;
use crate::requests::{Report, RequestKey};

pub(super) enum Outgoing {
    Frame {
        bytes: Vec<u8>,
        /// How many of the bytes are in the link already.
        sent: usize,
        urgent: bool,
        /// A request that finishes when the whole frame is in the link.
        then: Option<(RequestKey, Report)>,
    },
    /// A descriptor for the socket beside the ring. It is queued with the frames because those behind it may name it.
    Descriptor(Signal, Arc<OwnedFd>),
}

#[derive(Default)]
pub(super) struct Outbox(VecDeque<Outgoing>);

impl Outbox {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push_back(&mut self, outgoing: Outgoing) {
        self.0.push_back(outgoing);
    }

    pub(super) fn push_front(&mut self, outgoing: Outgoing) {
        self.0.push_front(outgoing);
    }

    /// Moves what fits into the link, and returns true if anything moved.
    pub(super) fn flush(&mut self, link: &mut Link, events: &mut Events) -> bool {
        let mut moved = false;
        while let Some(next) = self.0.front_mut() {
            match next {
                Outgoing::Frame { bytes, sent, urgent, then } => {
                    let now = link.send_frame(&bytes[*sent..], *urgent);
                    *sent += now;
                    if *sent < bytes.len() {
                        return moved || now > 0;
                    }
                    if let Some((request, report)) = *then {
                        events.push(Event::Sent(request, Ok(report)));
                    }
                }
                Outgoing::Descriptor(signal, descriptor) => {
                    // These errors are temporary. Any other means that the peer died, which its socket reports.
                    if let Medium::Shm(shm) = &link.medium
                        && let Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) =
                            shm.signal(signal, Some(descriptor.as_fd()))
                    {
                        events.request(Wakeup::Retry);
                        return moved;
                    }
                }
            }
            self.0.pop_front();
            moved = true;
        }
        moved
    }

    pub(super) fn discard(&mut self, error: &Error, events: &mut Events) {
        for outgoing in std::mem::take(&mut self.0) {
            if let Outgoing::Frame { then: Some((request, _)), .. } = outgoing {
                events.push(Event::Sent(request, Err(error.clone())));
            }
        }
    }
}
