//! The handshake that starts every socket, Unix or TCP: four messages of fixed size.
//!
//! Each side sends a *greeting*, which holds the wire version and a nonce. If either asks for encryption, all that follows
//! is in TLS. Then the caller sends its request in a *signed message*, and gets the answer in another. A signed message
//! ends in a proof, the HMAC-SHA-256 of the [`Transcript`] and its body, and the body is decoded only if the proof is right.
//! The caller authenticates first, so that an unauthenticated client learns nothing about the secret.

use arrayvec::ArrayString;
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
pub(crate) const SIGNED_MESSAGE_SIZE: usize = 448;
const PROOF_SIZE: usize = 32;

/// Linux allows a host name 64 bytes.
pub(crate) type HostName = ArrayString<64>;
pub(crate) type WorkerName = ArrayString<128>;

pub(crate) type Nonce = [u8; 16];

/// A value that only the two ends of one TLS session know.
pub(crate) type Binding = [u8; 32];

/// The bit in a nonce's first byte by which its writer asks for encryption. Proofs cover the nonces, so the
/// bit cannot be changed unnoticed.
const ASKS_FOR_ENCRYPTION: u8 = 0x80;

pub(crate) fn nonce(mut random: Nonce, encrypts: bool) -> Nonce {
    random[0] = random[0] & !ASKS_FOR_ENCRYPTION | if encrypts { ASKS_FOR_ENCRYPTION } else { 0 };
    random
}

/// What ties a proof to one socket, so that it is of no use on any other.
#[derive(Clone, Copy)]
pub(crate) struct Transcript {
    /// The caller's nonce, then the listener's.
    pub(crate) nonces: [Nonce; 2],
    pub(crate) binding: Option<Binding>,
}

impl Transcript {
    pub(crate) fn needs_encryption(&self) -> bool {
        self.nonces.iter().any(|nonce| nonce[0] & ASKS_FOR_ENCRYPTION != 0)
    }
}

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

    fn proof(&self, writer: Writer, transcript: &Transcript, body: &[u8]) -> Hmac<Sha256> {
        let mut proof = self.0.clone();
        proof.update(&[writer as u8]);
        proof.update(transcript.nonces.as_flattened());
        proof.update(transcript.binding.as_slice().as_flattened());
        proof.chain_update(body)
    }

    /// Encodes and signs a message.
    pub(crate) fn write(&self, writer: Writer, transcript: &Transcript, content: &impl Serialize) -> Vec<u8> {
        let mut message = encode(content, Vec::new());
        debug_assert!(message.len() <= SIGNED_MESSAGE_SIZE - PROOF_SIZE);
        message.resize(SIGNED_MESSAGE_SIZE - PROOF_SIZE, 0);
        message.extend(self.proof(writer, transcript, &message).finalize().into_bytes());
        message
    }

    /// Verifies and decodes a signed message. Returns `None` unless its writer has this secret.
    pub(crate) fn read<T: DeserializeOwned>(
        &self,
        writer: Writer,
        transcript: &Transcript,
        message: &[u8],
    ) -> Option<T> {
        let (body, proof) = message.split_last_chunk::<PROOF_SIZE>()?;
        self.proof(writer, transcript, body).verify_slice(proof).ok()?;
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

/// The optional parts of the protocol that a worker understands, one bit for each. A worker uses a part only with a peer
/// that has its bit, and ignores the bits that it does not know. So a release that only adds parts needs no new version.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Features(pub(crate) u64);

impl Features {
    /// Lanes beyond a link's first: `Request::ExtraLane` and `Frame::Ports`.
    pub(crate) const EXTRA_LANES: Self = Self(1);
    pub(crate) const OURS: Self = Self::EXTRA_LANES;

    pub(crate) fn has(self, feature: Self) -> bool {
        self.0 & feature.0 == feature.0
    }
}

/// What a worker tells a new peer about itself.
///
/// This comes last in its zero-padded message. So a later release may add fields at the end: an older release
/// ignores them, and a newer one reads them as zeros from an older one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct WorkerInfo {
    pub(crate) location: WorkerLocation,
    pub(crate) process: ProcessInfo,
    pub(crate) switches: Switches,
    pub(crate) receive_budget: u64,
    /// The worker expects to hear from each peer at least once in this many milliseconds.
    pub(crate) answer_timeout: Option<u32>,
    /// The most threads that the worker has for lanes.
    pub(crate) io_threads: u8,
    pub(crate) features: Features,
    /// `host`, `pid` and `name` are only shown to people. `name` is empty if the worker has none.
    pub(crate) host: HostName,
    pub(crate) pid: u32,
    pub(crate) name: WorkerName,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Asks a listener for the location of its worker.
    Address,
    /// Asks to keep this socket for bulk data. It joins the link whose `Hello` has the same `link_id`.
    Lane { link_id: Nonce },
    /// Asks to make this socket a link. A link that began at a listener is `separate` from any other between the two
    /// workers.
    Hello { link_id: Nonce, separate: bool, info: Box<WorkerInfo> },
    /// Asks to add this socket to the lanes of a link that has been made.
    ExtraLane { link_id: Nonce, number: u32 },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Address {
        location: WorkerLocation,
        salt: Nonce,
    },
    LaneKept,
    /// Accepts a `Hello`. On a Unix socket, the descriptor of the link's shared memory comes with it.
    Welcome(Box<WorkerInfo>),
    /// The caller should try again later. For a `Hello`, the two workers may already have another connection, or be making
    /// one. Otherwise descriptors are scarce.
    Busy,
    TcpIsOff,
    /// One side is strict, and this link would be a slow one.
    TooSlow,
    /// The lane of this `Hello` is no longer kept, so the caller should start again.
    LaneLost,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::placement::Site;

    const TRANSCRIPT: Transcript = Transcript { nonces: [[1; 16], [2; 16]], binding: Some([3; 32]) };

    #[test]
    fn a_proof_is_void_in_another_tls_session_or_with_another_wish_to_encrypt() {
        let secret = Secret::new(b"secret");
        let message = secret.write(Writer::Caller, &TRANSCRIPT, &Request::Address);
        let is_accepted =
            |transcript| secret.read::<Request>(Writer::Caller, &transcript, &message).is_some();
        assert!(is_accepted(TRANSCRIPT));
        assert!(!is_accepted(Transcript { binding: Some([4; 32]), ..TRANSCRIPT }));
        assert!(!is_accepted(Transcript { binding: None, ..TRANSCRIPT }));
        assert!(!is_accepted(Transcript { nonces: [nonce([1; 16], true), [2; 16]], ..TRANSCRIPT }));
    }

    #[test]
    fn this_release_and_one_with_more_features_and_fields_read_each_other() {
        let mut info = WorkerInfo {
            location: WorkerLocation { worker: u128::MAX, site: Site::new(None, None), offers_shm: true },
            process: ProcessInfo { incarnation: u64::MAX, probe_address: u64::MAX },
            switches: Switches::default(),
            receive_budget: u64::MAX,
            answer_timeout: Some(u32::MAX),
            io_threads: 8,
            features: Features(u64::MAX),
            host: HostName::zero_filled(),
            pid: u32::MAX,
            name: WorkerName::zero_filled(),
        };
        let (secret, side) = (Secret::new(b"secret"), Writer::Listener);
        let from_later = secret.write(side, &TRANSCRIPT, &(Answer::Welcome(info.into()), 12345u32));
        let Some(Answer::Welcome(read)) = secret.read(side, &TRANSCRIPT, &from_later) else { panic!() };
        assert!(read.features.has(Features::OURS) && read.io_threads == 8);

        info.features = Features::OURS;
        let from_ours = secret.write(side, &TRANSCRIPT, &Answer::Welcome(info.into()));
        let Some((Answer::Welcome(read), 0u32)) = secret.read(side, &TRANSCRIPT, &from_ours) else {
            panic!()
        };
        assert!(!read.features.has(Features(1 << 63)));
    }
}
