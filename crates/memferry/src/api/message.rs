//! Choosing messages, and holding one that has not been received yet.

use std::fmt;
use std::sync::Arc;

use super::{inspect, stream};
use crate::memory::read_only;
use crate::messaging::{Arrival, Payload};
use crate::protocol::matching::Pattern;
use crate::runtime::Runtime;
use crate::{Buffer, CudaStream, Endpoint, Error, ErrorKind, Path, Received, Request};

/// Which messages a receive or a probe accepts. A bare `u64` is a filter for that tag, from any peer.
#[derive(Clone, Copy, Debug)]
pub struct Filter<'a> {
    tag: u64,
    mask: u64,
    pub(crate) peer: Option<&'a Endpoint>,
    pub(crate) after: Option<CudaStream>,
}

impl<'a> Filter<'a> {
    /// Messages with this tag.
    pub fn tag(tag: u64) -> Self {
        Self { tag, mask: u64::MAX, peer: None, after: None }
    }

    /// Messages with any tag.
    pub fn any() -> Self {
        Self::tag(0).mask(0)
    }

    /// Compares only the bits of the tag that are set in `mask`.
    #[must_use]
    pub fn mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// Accepts only this sender. Such a receive fails when the connection ends, whereas a receive from any peer keeps
    /// waiting.
    #[must_use]
    pub fn peer(self, peer: &'a Endpoint) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// Makes a receive write its buffer only after the work that is queued on the stream when the receive is posted.
    /// The order of matching does not change.
    #[must_use]
    pub fn after(self, stream: CudaStream) -> Self {
        Self { after: Some(stream), ..self }
    }

    #[inline]
    pub(crate) fn pattern(&self) -> Pattern {
        Pattern { tag: self.tag, mask: self.mask, sender: self.peer.map_or(0, |peer| peer.id().0) }
    }
}

impl From<u64> for Filter<'_> {
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// What is known of a message before it is received.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender.
    pub peer: Endpoint,
    /// The message's tag, or the id of an active message.
    pub tag: u64,
    /// The length of the payload in bytes.
    pub length: u64,
}

impl Envelope {
    pub(crate) fn of(runtime: &Arc<Runtime>, arrival: &Arrival) -> Self {
        Self {
            peer: Endpoint::new(runtime.clone(), arrival.peer),
            tag: arrival.tag,
            length: arrival.payload.length(),
        }
    }
}

/// A [claimed](crate::Worker::claim) or active message, which no other receive can take.
/// Dropping it discards the payload.
pub struct Message {
    envelope: Envelope,
    header: Vec<u8>,
    payload: Payload,
    after: Option<CudaStream>,
}

impl Message {
    pub(crate) fn new(runtime: &Arc<Runtime>, arrival: Arrival) -> Self {
        let envelope = Envelope::of(runtime, &arrival);
        Self { envelope, header: arrival.header, payload: arrival.payload, after: None }
    }

    /// The message's sender, tag and length.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// The header of an active message. It is empty for a tagged one.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The payload, if it came inline. Small payloads from host memory do, within the `receive_budget`.
    pub fn payload(&self) -> Option<&[u8]> {
        match &self.payload {
            Payload::Inline(bytes, _) => Some(bytes),
            _ => None,
        }
    }

    /// Makes [`recv`](Self::recv) write its buffer only after the work that is queued on the stream when it is called.
    #[must_use]
    pub fn after(mut self, stream: CudaStream) -> Self {
        self.after = Some(stream);
        self
    }

    /// Receives the payload.
    pub fn recv<B: Buffer>(mut self, mut buffer: B) -> Request<Received<B>> {
        let started = buffer.memory_mut().ok_or_else(read_only).and_then(inspect).and_then(|local| {
            let after = stream::event_after(self.after)?;
            let (peer, tag) = (self.envelope.peer.id(), self.envelope.tag);
            let arrival =
                Arrival { peer, tag, header: Vec::new(), payload: self.take_payload(), awaits_supply: false };
            self.envelope.peer.runtime().lock()?.receive_claimed(arrival, local, after)
        });
        Request::on(&self.envelope.peer, started, buffer)
    }

    /// Discards the payload. Unless that came inline, the send fails with `AccessDenied` and a text that contains `reason`.
    /// It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn refuse(mut self, reason: &str) {
        if let Payload::Offered { offer, .. } = self.take_payload() {
            let error = Error::new(ErrorKind::AccessDenied, reason);
            self.envelope.peer.runtime().clean_up(|guard| {
                let engine = &mut **guard;
                engine.messaging.refuse(self.envelope.peer.id(), offer, &error, &mut engine.cx)
            });
        }
    }

    fn take_payload(&mut self) -> Payload {
        std::mem::replace(&mut self.payload, Payload::Inline(Vec::new(), Path::Inline))
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Payload::Offered { offer, .. } = self.payload {
            self.envelope.peer.runtime().clean_up(|guard| {
                let engine = &mut **guard;
                engine.messaging.decline(self.envelope.peer.id(), offer, &mut engine.cx)
            });
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.envelope).finish()
    }
}
