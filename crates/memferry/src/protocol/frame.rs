//! What travels on a link, apart from small tagged messages, which have a record of their own.
//!
//! A frame that decodes is only well formed. Its receiver checks every id, offset and length in it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::budget::Account;
use super::export::{Exported, Extent};
use super::placement::VmRights;
use super::rails::{Cost, Step, Window};
use super::sealed::RegionId;
use super::select::{GpuClass, Mover};
use super::shape::{Direction, Shape};
use super::update::Update;
use super::{decode, encode};
use crate::error::Result;
use crate::{Error, ErrorKind};

/// The longest notification or active-message header.
pub(crate) const MAX_ATTACHMENT: usize = 1 << 20;
pub(crate) const MAX_FRAME: usize = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// What the sender can do to the receiver's heap. It is the first frame, and is repeated on a change.
    Abilities(VmRights),

    /// A tagged message or, with a header, an active one.
    Message {
        tag: u64,
        header: Option<ByteBuf>,
        body: Body,
    },
    /// A write to the connection's byte stream.
    Bytes(Body),
    /// The stream that a late offer waited for has filled it, or has failed.
    Ready {
        offer: u64,
        outcome: Result<(), Fault>,
    },
    /// Asks for an offer back. If it has not matched yet, `Settle` answers.
    Withdraw {
        offer: u64,
    },
    /// The receiver has finished with an offer.
    Settle {
        offer: u64,
        outcome: Result<Option<Mover>, Fault>,
    },
    Notify(ByteBuf),
    /// Asks for `Flushed`. Over TCP, nothing else shows that earlier frames have arrived.
    Flush,
    Flushed,
    /// The sender's application has taken this much.
    Credit {
        account: Account,
        amount: u64,
    },
    /// For a receiver that has an `answer_timeout`.
    Heartbeat,

    Open(RegionId),
    Opened {
        region: RegionId,
        grant: Option<Terms>,
    },
    /// Stop using the region or lease, unmap these extents, and answer with `Released`.
    Revoke {
        region: RegionId,
        /// The serial of a region whose leases have all been revoked.
        leased: Option<u64>,
        extents: Vec<u64>,
    },
    /// A get through a lease has its bytes. Any `Revoke` from before then arrives ahead of the answer.
    Confirm {
        transfer: u64,
    },
    Confirmed {
        transfer: u64,
    },
    Released(RegionId),
    /// Asks the owner of a word to update it.
    Atomic {
        transfer: u64,
        place: Place,
        offset: u64,
        update: Update,
    },
    /// What the word was.
    Fetched {
        transfer: u64,
        outcome: Result<u64, Fault>,
    },
    /// No later frame names this loan.
    Forget {
        loan: u64,
    },

    /// Asks for the descriptor of a chunk, or of an allocation's pool.
    Describe {
        question: u64,
        extent: Extent,
    },
    /// Unless there is a refusal, the descriptor is already on the socket.
    Described {
        question: u64,
        refusal: Option<String>,
    },
    /// These extents were freed, or have not been used for long.
    Unmap {
        extents: Vec<u64>,
    },

    /// Asks the receiver to make a copy that the sender cannot, or its half of a staged one.
    Assist(Assist),
    /// Invites the receiver to make a copy that the sender can make too. If it claims the ticket, this is an `Assist`.
    Share {
        ticket: u8,
        /// It is long enough to be worth waking a thread for.
        urgent: bool,
        assist: Assist,
    },
    Abort {
        job: u64,
    },
    /// The one answer to an `Assist`. From here on its sender touches nothing of that job.
    Assisted {
        job: u64,
        outcome: Result<(), Setback<Fault>>,
    },
    /// A staging slot holds a job's next bytes. The job has the number that its `Assist` gave it.
    Chunk {
        job: u64,
        from_initiator: bool,
        slot: u8,
        length: u64,
    },
    SlotFree {
        slot: u8,
    },
    /// Like `Chunk`, for bytes in the sender's staging pool on the GPU.
    Parcel {
        job: u64,
        from_initiator: bool,
        parcel: u64,
        memory: Vec<Exposure>,
    },
    ParcelFree {
        parcel: u64,
    },

    /// Setting RDMA up. These come before any other frame.
    Rdma(Step),
    /// Asks the receiver to register buffers on the rails that suit them and a buffer with these costs.
    Expose {
        job: u64,
        direction: Direction,
        targets: Vec<Target>,
        costs: Vec<Cost>,
        stripes: bool,
    },
    /// A window for each. It lasts until its region's revocation is answered, or its offer is settled.
    Exposed {
        job: u64,
        outcome: Result<Vec<Window>, Setback<Fault>>,
    },
    /// Where to write the slots that `Chunk` announces over RDMA.
    Slots {
        address: u64,
        key: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Assist {
    pub(crate) job: u64,
    pub(crate) direction: Direction,
    pub(crate) mover: Mover,
    pub(crate) pieces: Vec<Errand>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Body {
    Inline(ByteBuf),
    /// The payload stays with the sender until `Settle`. A late one must not be read before `Ready`.
    Offer {
        offer: u64,
        memory: Exposure,
        late: bool,
        /// It would have come inline, but for the receiver's budget.
        throttled: bool,
    },
}

impl Body {
    pub(crate) fn is_late(&self) -> bool {
        matches!(self, Self::Offer { late: true, .. })
    }
}

/// What a key opens.
#[derive(Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) rights: Rights,
    /// For a lease, the serial of its region. Only the first lease on a region lists the parts.
    pub(crate) leased: Option<u64>,
    pub(crate) parts: Vec<Exposure>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rights {
    pub(crate) read: bool,
    pub(crate) write: bool,
}

impl Rights {
    /// Whether a peer may do this.
    pub(crate) fn check(self, direction: Direction) -> Result<()> {
        let refusal = match direction {
            Direction::Get if !self.read => "the remote region is write-only",
            Direction::Put if !self.write => "the remote region is read-only",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::AccessDenied, refusal))
    }
}

/// One buffer of a region.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) region: RegionId,
    pub(crate) part: u64,
}

/// A buffer at the side that did not start a transfer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Target {
    Region(Place),
    Offer(u64),
}

/// The part of an `Assist` between one of the receiver's buffers and one of the sender's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Errand {
    pub(crate) target: Target,
    pub(crate) memory: Exposure,
    pub(crate) shape: Shape,
}

/// A buffer of the sender, and how the receiver can reach it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Exposure {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) reach: Reach,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reach {
    Heap,
    Shared {
        loan: u64,
        offset: u64,
    },
    Gpu(Arc<GpuReach>),
    /// Like the latest message from the one extent of this name.
    GpuAgain(#[serde(with = "postcard::fixint::le")] u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuReach {
    pub(crate) class: GpuClass,
    pub(crate) export: Option<Exported>,
}

/// Why a job did not finish.
#[derive(Serialize, Deserialize)]
pub(crate) enum Setback<E = Error> {
    Failed(E),
    /// This route does not work, but another may. The text, if any, is worth a warning.
    Refused(Option<String>),
}

impl<E> Setback<E> {
    /// For the way to the wire, or from it.
    pub(crate) fn map<F>(self, convert: impl FnOnce(E) -> F) -> Setback<F> {
        match self {
            Self::Failed(error) => Setback::Failed(convert(error)),
            Self::Refused(cause) => Setback::Refused(cause),
        }
    }
}

/// An [`Error`] on the wire.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fault(u8, String);

/// A kind's code is its index here. Those that a peer has no cause to report come back as `Protocol`.
const FAULT_KINDS: [ErrorKind; 9] = {
    use ErrorKind::*;
    [Protocol, OutOfBounds, AccessDenied, Revoked, Cancelled, BadPointer, Cuda, System, SlowPath]
};

impl From<&Error> for Fault {
    fn from(error: &Error) -> Self {
        Self(FAULT_KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0) as u8, error.to_string())
    }
}

impl From<Fault> for Error {
    fn from(Fault(code, message): Fault) -> Self {
        match FAULT_KINDS.get(usize::from(code)).copied().unwrap_or(ErrorKind::Protocol) {
            ErrorKind::Cancelled => Self::cancelled(),
            kind => Self::new(kind, format!("the peer reports: {message}")),
        }
    }
}

impl Frame {
    pub(crate) fn encode(&self) -> Vec<u8> {
        self.encode_in(Vec::new())
    }

    /// Appends to `bytes`.
    pub(crate) fn encode_in(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let ids = match self {
            Self::Assist(assist) | Self::Share { assist, .. } => assist
                .pieces
                .iter()
                .filter_map(|piece| piece.shape.as_runs().err())
                .map(|blocks| 2 * blocks.layouts[0].ids.len())
                .sum(),
            _ => 0,
        };
        bytes.reserve(256 + ids * size_of::<u32>());
        encode(self, bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes).ok_or_else(|| Error::protocol("a frame does not decode"))
    }

    /// Whether the sender may be waiting for an answer, so that the frame must not wait until the
    /// receiver's application next calls the library.
    pub(crate) fn is_urgent(&self) -> bool {
        !matches!(
            self,
            Self::Message { body: Body::Inline(_), .. }
                | Self::Bytes(Body::Inline(_))
                | Self::Settle { .. }
                | Self::Share { urgent: false, .. }
                | Self::Notify(_)
                | Self::Abilities(_)
                | Self::Credit { account: Account::Tagged | Account::Bytes, .. }
                | Self::Heartbeat
        )
    }
}
