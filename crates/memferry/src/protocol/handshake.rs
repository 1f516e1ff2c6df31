//! How every socket begins, Unix or TCP: four messages of fixed size.
//!
//! Each side sends a *greeting*, which holds the wire version and a nonce. Then the caller sends a *letter* with its
//! request, and gets one with the answer. A letter's proof is an HMAC-SHA-256 over both nonces and its body, and the
//! body is decoded only if that is right. The caller proves itself first, so a stranger learns nothing about the key.

use hmac::{Hmac, KeyInit, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::placement::Switches;
use super::sealed::{WorkerLocation, version_mismatch};
use super::{WIRE_VERSION, encode};
use crate::error::Result;
use crate::{Error, ErrorKind};

/// The layout of a greeting never changes, so that any two releases can name each other's version.
const MAGIC: &[u8; 4] = b"MFhi";
pub(crate) const GREETING_SIZE: usize = MAGIC.len() + size_of::<u16>() + size_of::<Nonce>();
pub(crate) const LETTER_SIZE: usize = 192;
const PROOF_SIZE: usize = 32;

pub(crate) type Nonce = [u8; 16];

pub(crate) fn greeting(nonce: &Nonce) -> Vec<u8> {
    [&MAGIC[..], &WIRE_VERSION.to_le_bytes(), nonce].concat()
}

/// Takes as much of a greeting as has come. It gives the nonce once that is all of it.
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

/// What a caller must know: the secret of an address, or a token.
#[derive(Clone)]
pub(crate) struct Secret(Hmac<Sha256>);

/// Who writes a letter. It is part of the proof, so that none can be sent back to its writer.
#[derive(Clone, Copy)]
pub(crate) enum Writer {
    Caller,
    Listener,
}

impl Secret {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    /// The secret of the address that a listener gives out. Only who has the token can work it out.
    pub(crate) fn for_guests(&self, salt: &Nonce) -> Self {
        Self::new(&self.0.clone().chain_update(b"guest").chain_update(salt).finalize().into_bytes())
    }

    fn proof(&self, writer: Writer, nonces: &[Nonce; 2], body: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update([writer as u8]).chain_update(nonces.as_flattened()).chain_update(body)
    }

    /// `nonces` are the caller's and the listener's.
    pub(crate) fn write(&self, writer: Writer, nonces: &[Nonce; 2], content: &impl Serialize) -> Vec<u8> {
        let mut letter = encode(content, Vec::new());
        debug_assert!(letter.len() <= LETTER_SIZE - PROOF_SIZE);
        letter.resize(LETTER_SIZE - PROOF_SIZE, 0);
        letter.extend(self.proof(writer, nonces, &letter).finalize().into_bytes());
        letter
    }

    /// `None` unless its writer has this secret.
    pub(crate) fn read<T: DeserializeOwned>(
        &self,
        writer: Writer,
        nonces: &[Nonce; 2],
        letter: &[u8],
    ) -> Option<T> {
        let (body, proof) = letter.split_last_chunk::<PROOF_SIZE>()?;
        self.proof(writer, nonces, body).verify_slice(proof).ok()?;
        postcard::from_bytes(body).ok()
    }
}

/// Identifies a process, and lets a peer find out whether `process_vm_*` reaches it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessInfo {
    /// Random, unlike a pid, which is reused and differs between namespaces.
    pub(crate) incarnation: u64,
    /// Of a word that holds the incarnation, followed by one that may be overwritten.
    pub(crate) probe_address: u64,
}

/// How a worker introduces itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct WorkerInfo {
    pub(crate) location: WorkerLocation,
    pub(crate) process: ProcessInfo,
    pub(crate) switches: Switches,
    pub(crate) receive_budget: u64,
    /// It wants to hear from its peers within this many milliseconds.
    pub(crate) answer_timeout: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Of a listener: who is there?
    Address,
    /// Keep this socket for bulk data, until a hello comes with the same ticket.
    Lane { ticket: Nonce },
    /// Make this socket a link. One that began at a listener is `separate` from any other between the two workers.
    Hello { info: WorkerInfo, ticket: Nonce, separate: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Address {
        location: WorkerLocation,
        salt: Nonce,
    },
    LaneKept,
    /// On a Unix socket, it carries the descriptor of the link's memory.
    Welcome(WorkerInfo),
    /// These two workers have another connection, or are making one.
    Busy,
    TcpIsOff,
    /// One side is strict, and this link would be a slow one.
    TooSlow,
}
