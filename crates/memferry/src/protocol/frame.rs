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
use super::select::{GpuClass, PathKind};
use super::shape::{Direction, Shape};
use super::update::Update;
use super::{decode, encode};
use crate::error::Result;
use crate::{Error, ErrorKind};

/// The longest notification or active-message header.
pub(crate) const MAX_ATTACHMENT: usize = 1 << 20;
pub(crate) const MAX_FRAME: usize = 1 << 30;

/// A variant's position is its code on the wire, so a new one goes last.
#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// What the sender can do to the receiver's heap. It is the first frame, and is repeated on a change.
    VmRights(VmRights),

    /// A tagged message or, with a header, an active one.
    Message {
        tag: u64,
        header: Option<ByteBuf>,
        body: Body,
    },
    /// A write to the connection's byte stream.
    Bytes(Body),
    /// The stream that a late offer waited for has filled it, or has failed. It never comes before that offer.
    Ready {
        offer: u64,
        outcome: Result<(), WireError>,
    },
    /// Asks for an offer back. If it has not matched yet, `Settle` answers.
    Withdraw {
        offer: u64,
    },
    /// The receiver has finished with an offer, and says by which path it fetched the payload, if it did.
    Settle {
        offer: u64,
        outcome: Result<Option<PathKind>, WireError>,
    },
    Notify(ByteBuf),
    /// Asks for `Flushed`. Over TCP, nothing else shows that earlier frames have arrived.
    Flush,
    Flushed,
    /// The sender's application has taken this much of what the receiver sent.
    Credit {
        account: Account,
        amount: u64,
    },
    /// A sign of life, for a receiver that has an `answer_timeout`.
    Heartbeat,

    /// Asks for the parts of a region or lease.
    Open(RegionId),
    /// Answers `Open`, with `None` if the key is stale.
    Opened {
        region: RegionId,
        info: Option<RegionInfo>,
    },
    /// Tells the receiver to stop using a region or lease, to unmap these extents, and to answer with `Released`.
    Revoke {
        region: RegionId,
        /// For a region, its serial, under which the receiver may have kept its parts for leases.
        serial: Option<u64>,
        extents: Vec<u64>,
    },
    /// Asks whether a lease outlasted a get. Any `Revoke` from before then arrives ahead of `Confirmed`.
    Confirm {
        operation: u64,
    },
    Confirmed {
        operation: u64,
    },
    Released(RegionId),
    /// Asks the owner of a word to update it.
    Atomic {
        operation: u64,
        place: Place,
        offset: u64,
        update: Update,
    },
    /// Answers `Atomic` with what the word was.
    Fetched {
        operation: u64,
        outcome: Result<u64, WireError>,
    },
    /// No later frame names this exported segment, so the receiver may unmap it.
    ForgetSegment {
        export: u64,
    },

    /// Asks for the descriptor of a chunk, or of an allocation's pool.
    AskDescriptor {
        question: u64,
        extent: Extent,
    },
    /// Answers `AskDescriptor`. Unless there is a refusal, the descriptor is already on the socket.
    DescriptorSent {
        question: u64,
        refusal: Option<String>,
    },
    /// These extents were freed, or have not been used for long.
    Unmap {
        extents: Vec<u64>,
    },

    /// Asks the receiver to make a copy that the sender cannot, or its half of a staged one.
    Copy(CopyRequest),
    /// Offers the receiver a copy that the sender can make too. If the receiver wins the claim word, this is a `Copy`.
    Share {
        claim: u8,
        /// The copy is long enough to be worth waking a thread for.
        urgent: bool,
        request: CopyRequest,
    },
    /// Asks the receiver to stop a copy. `Copied` still follows.
    Abort {
        job: u64,
    },
    /// The one answer to a `Copy`. From here on its sender touches nothing of that job.
    Copied {
        job: u64,
        outcome: Result<(), JobError<WireError>>,
    },
    /// A staging slot on the host holds a job's next bytes.
    SlotFilled {
        label: JobLabel,
        slot: u8,
        length: u64,
    },
    SlotFree {
        slot: u8,
    },
    /// Some ranges of the sender's staging pool on the GPU hold a job's next bytes.
    GpuSlotFilled {
        label: JobLabel,
        slot: u64,
        ranges: Vec<BufferInfo>,
    },
    GpuSlotFree {
        slot: u64,
    },

    /// A step in setting RDMA up. These come before any other frame.
    Rdma(Step),
    OpenWindows(WindowRequest),
    /// Answers `OpenWindows`. Each window lasts until its region's revocation is answered, or its offer is settled.
    Windows {
        job: u64,
        outcome: Result<Vec<Window>, JobError<WireError>>,
    },
    /// Where to write the slots that `SlotFilled` announces over RDMA.
    Slots {
        address: u64,
        key: u32,
    },
}

/// How the sender of a frame or segment names a job in which both sides have a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobLabel {
    /// The number that the job has in its `CopyRequest`.
    pub(crate) number: u64,
    /// The sender is the side that made that request.
    pub(crate) from_initiator: bool,
}

impl JobLabel {
    /// The label that the other side uses for the same job.
    pub(crate) fn reversed(self) -> Self {
        Self { from_initiator: !self.from_initiator, ..self }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CopyRequest {
    pub(crate) job: u64,
    pub(crate) direction: Direction,
    pub(crate) kind: PathKind,
    pub(crate) items: Vec<CopyItem>,
}

/// Asks the receiver to register buffers with its NICs, so that the sender can read or write them by RDMA.
#[derive(Serialize, Deserialize)]
pub(crate) struct WindowRequest {
    pub(crate) job: u64,
    pub(crate) direction: Direction,
    pub(crate) targets: Vec<Target>,
    /// How far each rail is from the sender's buffer, so that the receiver can choose those nearest to both.
    pub(crate) costs: Vec<Cost>,
    /// The transfer is long enough to be striped over several rails.
    pub(crate) stripes: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Body {
    Inline(ByteBuf),
    /// The payload stays with the sender until `Settle`. A late one must not be read before `Ready`.
    Offer {
        offer: u64,
        memory: BufferInfo,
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
pub(crate) struct RegionInfo {
    pub(crate) rights: Rights,
    /// For a lease, the serial of its region. Only the first lease on a region lists the parts.
    pub(crate) parent_serial: Option<u64>,
    pub(crate) parts: Vec<BufferInfo>,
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

/// The part of a `CopyRequest` between one of the receiver's buffers and one of the sender's.
#[derive(Serialize, Deserialize)]
pub(crate) struct CopyItem {
    pub(crate) target: Target,
    pub(crate) memory: BufferInfo,
    pub(crate) shape: Shape,
}

/// A buffer of the sender, and how the receiver can reach it.
#[derive(Serialize, Deserialize)]
pub(crate) struct BufferInfo {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) backing: Backing,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Backing {
    Heap,
    Shared {
        /// The number under which the segment's descriptor was sent.
        export: u64,
        offset: u64,
    },
    Gpu(Arc<GpuBacking>),
    /// Like the latest message from the one extent of this name.
    GpuAgain(#[serde(with = "postcard::fixint::le")] u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuBacking {
    pub(crate) class: GpuClass,
    pub(crate) export: Option<Exported>,
}

/// Why a job did not finish.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum JobError<E = Error> {
    Failed(E),
    /// This route does not work, but another may. The text, if any, is worth a warning.
    Refused(Option<String>),
}

impl<E> JobError<E> {
    pub(crate) fn refused(cause: impl ToString) -> Self {
        Self::Refused(Some(cause.to_string()))
    }

    /// For the way to the wire, or from it.
    pub(crate) fn map<F>(self, convert: impl FnOnce(E) -> F) -> JobError<F> {
        match self {
            Self::Failed(error) => JobError::Failed(convert(error)),
            Self::Refused(cause) => JobError::Refused(cause),
        }
    }
}

/// An [`Error`] on the wire.
#[derive(Serialize, Deserialize)]
pub(crate) struct WireError(u8, String);

/// A kind's code is its index here. Those that a peer has no cause to report come back as `Protocol`.
const ERROR_KINDS: [ErrorKind; 9] = {
    use ErrorKind::*;
    [Protocol, OutOfBounds, AccessDenied, Revoked, Cancelled, BadPointer, Cuda, System, SlowPath]
};

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        Self(ERROR_KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0) as u8, error.to_string())
    }
}

impl From<WireError> for Error {
    fn from(WireError(code, message): WireError) -> Self {
        match ERROR_KINDS.get(usize::from(code)).copied().unwrap_or(ErrorKind::Protocol) {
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
            Self::Copy(request) | Self::Share { request, .. } => request
                .items
                .iter()
                .filter_map(|item| item.shape.as_runs().err())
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
                | Self::VmRights(_)
                | Self::Credit { account: Account::Tagged | Account::Bytes, .. }
                | Self::Heartbeat
        )
    }
}
