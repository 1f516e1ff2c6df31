//! What travels on the socket beside a shared-memory link: wake-ups, descriptors and the farewell.

use serde::{Deserialize, Serialize};

use super::{decode, encode};

/// No signal is longer.
pub(crate) const MAX_SIGNAL: usize = 16;

#[derive(Serialize, Deserialize)]
pub(crate) enum Signal {
    /// Look at the ring.
    Doorbell,
    /// Carries the descriptor of a shared buffer, which frames then name by this number.
    Segment(u64),
    /// Carries the descriptor that a `AskDescriptor` with this number asked for.
    Descriptor(u64),
    /// The end of the stream that follows is a close, not a death.
    Goodbye,
}

impl Signal {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(self, Vec::new())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        decode(bytes)
    }
}
