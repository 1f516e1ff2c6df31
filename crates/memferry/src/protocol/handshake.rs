//! The handshake that starts every socket, Unix or TCP: four messages of fixed size.
//!
//! Each side sends a *greeting*, which holds the wire version and a nonce. Then the caller sends its request in a
//! *signed message*, and gets the answer in another. A signed message ends in a proof, the HMAC-SHA-256 of both nonces
//! and its body, and the body is decoded only if the proof is right. The caller authenticates first, so that an
//! unauthenticated client learns nothing about the secret.

use hmac::{Hmac, KeyInit, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::placement::Switches;
use super::sealed::{WorkerLocation, version_mismatch};
use super::{WIRE_VERSION, encode};
use crate::error::Result;
use crate::{Error, ErrorKind};

/// Starts a greeting, whose layout never changes, so that any two releases can report each other's version.
const MAGIC: &[u8; 4] = b"MFhi";
pub(crate) const GREETING_SIZE: usize = MAGIC.len() + size_of::<u16>() + size_of::<Nonce>();
pub(crate) const SIGNED_MESSAGE_SIZE: usize = 192;
const PROOF_SIZE: usize = 32;

pub(crate) type Nonce = [u8; 16];

pub(crate) fn greeting(nonce: &Nonce) -> Vec<u8> {
    [&MAGIC[..], &WIRE_VERSION.to_le_bytes(), nonce].concat()
}

/// Checks the bytes of a greeting that have arrived so far. Returns the nonce once the greeting is complete.
pub(crate) fn read_greeting(bytes: &[u8]) -> Result<Option<Nonce>> {
    if !bytes.iter().zip(MAGIC).all(|(byte, magic)| byte == magic) {
        return Err(Error::new(ErrorKind::Protocol, "it does not speak memferry's protocol"));
    }
    let Some((version, nonce)) = bytes.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk) else {
        return Ok(None);
    };
    match u16::from_le_bytes(*version) {
        WIRE_VERSION => Ok(nonce.try_into().ok()),
        other => Err(version_mismatch("peer", other)),
    }
}

/// The HMAC key that a caller must know: the secret in a worker's address, or a token.
#[derive(Clone)]
pub(crate) struct Secret(Hmac<Sha256>);

/// The side that wrote a signed message. The proof covers this, so that a message cannot be reflected to its writer.
#[derive(Clone, Copy)]
pub(crate) enum Writer {
    Caller,
    Listener,
}

impl Secret {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    /// Derives, from a token, the secret of the address that a listener gives out. It cannot be computed without the
    /// token.
    pub(crate) fn for_listener_address(&self, salt: &Nonce) -> Self {
        Self::new(&self.0.clone().chain_update(b"guest").chain_update(salt).finalize().into_bytes())
    }

    fn proof(&self, writer: Writer, nonces: &[Nonce; 2], body: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update([writer as u8]).chain_update(nonces.as_flattened()).chain_update(body)
    }

    /// Encodes and signs a message. `nonces` holds the caller's nonce, then the listener's.
    pub(crate) fn write(&self, writer: Writer, nonces: &[Nonce; 2], content: &impl Serialize) -> Vec<u8> {
        let mut message = encode(content, Vec::new());
        debug_assert!(message.len() <= SIGNED_MESSAGE_SIZE - PROOF_SIZE);
        message.resize(SIGNED_MESSAGE_SIZE - PROOF_SIZE, 0);
        message.extend(self.proof(writer, nonces, &message).finalize().into_bytes());
        message
    }

    /// Verifies and decodes a signed message. Returns `None` unless its writer has this secret.
    pub(crate) fn read<T: DeserializeOwned>(
        &self,
        writer: Writer,
        nonces: &[Nonce; 2],
        message: &[u8],
    ) -> Option<T> {
        let (body, proof) = message.split_last_chunk::<PROOF_SIZE>()?;
        self.proof(writer, nonces, body).verify_slice(proof).ok()?;
        postcard::from_bytes(body).ok()
    }
}

/// Identifies a process, and lets a peer find out whether `process_vm_*` reaches it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessInfo {
    /// A random id of the process. A pid would not do, since it is reused and differs between namespaces.
    pub(crate) incarnation: u64,
    /// The address of a word that holds the incarnation. The next word is scratch, for testing writes.
    pub(crate) probe_address: u64,
}

/// What a worker tells a new peer about itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct WorkerInfo {
    pub(crate) location: WorkerLocation,
    pub(crate) process: ProcessInfo,
    pub(crate) switches: Switches,
    pub(crate) receive_budget: u64,
    /// The worker expects to hear from each peer at least once in this many milliseconds.
    pub(crate) answer_timeout: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Asks a listener for the location of its worker.
    Address,
    /// Asks to keep this socket for bulk data. It joins the link whose `Hello` has the same `link_id`.
    Lane { link_id: Nonce },
    /// Asks to make this socket a link. A link that began at a listener is `separate` from any other between the two
    /// workers.
    Hello { info: WorkerInfo, link_id: Nonce, separate: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Address {
        location: WorkerLocation,
        salt: Nonce,
    },
    LaneKept,
    /// Accepts a `Hello`. On a Unix socket, the descriptor of the link's shared memory comes with it.
    Welcome(WorkerInfo),
    /// The two workers already have another connection, or are making one.
    Busy,
    TcpIsOff,
    /// One side is strict, and this link would be a slow one.
    TooSlow,
}
