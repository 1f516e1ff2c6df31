//! A message that has arrived and has not been received.

use std::sync::Arc;

use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::memory::Remote;
use crate::path::Path;
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::frame::Body;
use crate::protocol::matching::{Label, Named};
use crate::protocol::select::Class;

pub(crate) enum Payload {
    Inline(Vec<u8>, Path),
    Offered {
        offer: u64,
        memory: Arc<Remote>,
    },
    /// The bytes will never come. The message keeps its place in the queue, or its receive would match a later one.
    Lost {
        length: u64,
        error: Error,
    },
}

impl Payload {
    pub(super) fn new(peer: PeerIndex, body: Body, cx: &mut Cx) -> Result<Self> {
        let link = &mut cx.links[peer];
        Ok(match (body, link.closing()) {
            (Body::Inline(bytes), _) => {
                let path = link.inline_path();
                link.counted.own.count(path, false, bytes.len() as u64);
                Self::Inline(bytes.into_vec(), path)
            }
            (Body::Offer { memory, .. }, Some(error)) => {
                Self::Lost { length: memory.length, error: error.clone() }
            }
            (Body::Offer { offer, mut memory, throttled, priority, .. }, None) => {
                cx.mappings.expand(peer, &mut memory);
                let mut memory = cx.resolve(peer, memory)?;
                memory.is_throttled = throttled;
                memory.priority = priority;
                Self::Offered { offer, memory: Arc::new(memory) }
            }
        })
    }

    pub(crate) fn length(&self) -> u64 {
        match self {
            Self::Inline(bytes, _) => bytes.len() as u64,
            Self::Offered { memory, .. } => memory.length,
            Self::Lost { length, .. } => *length,
        }
    }

    /// The length, if the bytes are here.
    pub(super) fn inline_length(&self) -> Option<u64> {
        if let Self::Inline(bytes, _) = self { Some(bytes.len() as u64) } else { None }
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        matches!(self, Self::Offered { memory, .. } if matches!(memory.class(), Class::Gpu(_)))
    }

    pub(super) fn offer(&self) -> Option<u64> {
        if let Self::Offered { offer, .. } = self { Some(*offer) } else { None }
    }
}

pub(crate) struct Arrival {
    pub(crate) peer: PeerId,
    pub(crate) tag: u64,
    /// Empty unless it is an active message.
    pub(crate) header: Vec<u8>,
    pub(crate) payload: Payload,
    /// The message came as an eager offer from a GPU. We have demanded its payload, and the sender has not refused.
    pub(crate) awaits_supply: bool,
}

impl Arrival {
    pub(super) fn label(&self) -> Label {
        Label { tag: self.tag, sender: self.peer.0 }
    }

    /// Probes do not see a message whose payload is about to be supplied. Were one to remove it, its sender would have to
    /// wait for the receive.
    pub(super) fn is_hidden(&self) -> bool {
        self.awaits_supply && self.payload.offer().is_some()
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.payload, Payload::Lost { .. })
    }

    /// The bytes that an active message counts against its sender's budget.
    pub(super) fn active_size(&self) -> u64 {
        self.header.len() as u64 + self.payload.inline_length().unwrap_or(0)
    }

    pub(super) fn lose(&mut self, error: &Error) {
        self.payload = Payload::Lost { length: self.payload.length(), error: error.clone() };
    }
}

impl Named for Arrival {
    fn name(&self) -> Option<(u64, u64)> {
        Some((self.peer.0, self.payload.offer()?))
    }
}

pub(crate) struct Notification {
    pub(crate) sender: PeerId,
    pub(crate) bytes: Vec<u8>,
}

impl Named for Notification {
    fn name(&self) -> Option<(u64, u64)> {
        None
    }
}
