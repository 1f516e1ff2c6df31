//! What travels on a connection's socket: the handshake, wake-ups, descriptors and the farewell.

use serde::{Deserialize, Serialize};

use super::sealed::{Seal, WorkerId};
use super::{decode, encode};
use crate::ErrorKind;
use crate::error::Result;

/// No signal is longer.
pub(crate) const MAX_SIGNAL: usize = 128;

/// Identifies a process, and lets a peer find out whether `process_vm_*` reaches it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessCard {
    /// Random, unlike a pid, which is reused and differs between namespaces.
    pub(crate) incarnation: u64,
    /// Of a word that holds the incarnation, followed by one that may be overwritten.
    pub(crate) probe_address: u64,
}

/// The first message, from the side that dialled.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    /// From the address that was dialled.
    pub(crate) secret: u128,
    pub(crate) worker: WorkerId,
    pub(crate) process: ProcessCard,
}

const HELLO: Seal = Seal { magic: *b"MFhi", name: "greeting", invalid: ErrorKind::Protocol };

impl Hello {
    pub(crate) fn seal(&self) -> Vec<u8> {
        HELLO.apply(self)
    }

    pub(crate) fn unseal(bytes: &[u8]) -> Result<Self> {
        HELLO.open(bytes)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Signal {
    /// Look at the ring.
    Doorbell,
    /// Accepts a hello. It carries the descriptor of the link's memory.
    Welcome(ProcessCard),
    /// Declines a hello, because these two workers have another connection, or are making one.
    Busy,
    /// Carries the descriptor of a shared buffer, which frames then name by this number.
    Loan(u64),
    /// Carries the descriptor that a `Describe` with this number asked for.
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
