//! What travels on a link, apart from small tagged messages, which have a record of their own.
//!
//! A frame that decodes is only well formed. Its receiver checks every id, offset and length in it.

use std::net::SocketAddr;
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
    /// Which `process_vm_*` calls the sender can make on the receiver. Sent as the first frame, and again on a change.
    VmRights(VmRights),

    /// A tagged message or, with a header, an active one.
    Message {
        tag: u64,
        header: Option<ByteBuf>,
        body: Body,
    },
    /// A write to one of the connection's byte streams.
    Bytes {
        stream: u32,
        body: Body,
    },
    /// The CUDA stream that a late offer waited for has filled the buffer, or has failed. Never sent before that offer.
    Ready {
        offer: u64,
        outcome: Result<(), WireError>,
    },
    /// Cancels an offer. If the offer has not matched yet, the receiver answers with `Settle`.
    Withdraw {
        offer: u64,
    },
    /// The receiver has finished with an offer. If it fetched the payload, `outcome` has the path that it used.
    Settle {
        offer: u64,
        outcome: Result<Option<PathKind>, WireError>,
    },
    Notify(ByteBuf),
    /// Asks for `Flushed`. Over TCP, nothing else shows that earlier frames have arrived.
    Flush,
    Flushed,
    /// Returns `amount` bytes of budget, because the sender's application has taken what the receiver sent.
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
        /// For a region, its serial number, under which the receiver may have cached its parts for leases.
        serial: Option<u64>,
        extents: Vec<u64>,
    },
    /// Asks whether a lease was still valid when a get ended. If it was not, its `Revoke` arrives ahead of `Confirmed`.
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
    /// Answers `Atomic` with the word's previous value.
    Fetched {
        operation: u64,
        outcome: Result<u64, WireError>,
    },
    /// No later frame names this exported segment, so the receiver may unmap it.
    ForgetSegment {
        export: u64,
    },

    /// Asks for the file descriptor of a VMM chunk, or of an allocation's pool. The answer repeats `question`.
    AskDescriptor {
        question: u64,
        extent: Extent,
    },
    /// Answers `AskDescriptor`. Unless there is a refusal, the descriptor is already on the socket.
    DescriptorSent {
        question: u64,
        refusal: Option<String>,
    },
    /// Tells the receiver to unmap these extents, which were freed or have been unused for a long time.
    Unmap {
        extents: Vec<u64>,
    },

    /// Asks the receiver to make a copy that the sender cannot, or its half of a staged one.
    Copy(CopyRequest),
    /// Offers the receiver a copy that the sender can make too. If the receiver wins the claim word, it treats this as
    /// a `Copy`.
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
    /// The only answer to a `Copy`. From here on, the sender of this frame touches none of that job's memory.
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
    /// These ranges of the sender's staging pool on the GPU hold a job's next bytes.
    GpuSlotFilled {
        label: JobLabel,
        slot: u64,
        ranges: Vec<BufferInfo>,
    },
    GpuSlotFree {
        slot: u64,
    },

    /// A step in setting up RDMA, which comes before any other frame, or in opening a further queue pair.
    Rdma(Step),
    OpenWindows(WindowRequest),
    /// Answers `OpenWindows`. Each window lasts until its region's revocation is answered, or its offer is settled.
    Windows {
        job: u64,
        outcome: Result<Vec<Window>, JobError<WireError>>,
    },
    /// The address and RDMA key of the sender's staging slots, which the receiver writes before each `SlotFilled`.
    Slots {
        address: u64,
        key: u32,
    },

    /// Asks whether the receiver is running, before a transfer comes to depend on that.
    Ping,
    Pong,

    /// The sender writes no more on this lane, to which it has written `sent` bytes. Unless this is an answer, the
    /// receiver answers in kind.
    LaneClosed {
        lane: u32,
        sent: u64,
        is_answer: bool,
    },
    /// Tells a caller that came by a listener where the sender's worker accepts lanes, and at which address it was
    /// reached.
    Ports {
        reached_at: SocketAddr,
        ports: Vec<SocketAddr>,
    },
    /// The caller of this extra lane has had its answer, so the receiver may use the lane.
    LaneOpened {
        lane: u32,
    },

    /// The sender has no more use for the connection. The receiver closes it if it has none either, or answers `Kept`.
    Unneeded,
    Kept,

    /// Asks for `Signalled` once a signal of a region or lease is set.
    AwaitSignal {
        operation: u64,
        region: RegionId,
        signal: u64,
    },
    /// Asks the owner to set a signal, and to answer with `Signalled`.
    SetSignal {
        operation: u64,
        region: RegionId,
        signal: u64,
    },
    Signalled {
        operation: u64,
        outcome: Result<(), WireError>,
    },
    /// Asks for the checksum of each block and span on the receiver's side of these shapes.
    Sum {
        operation: u64,
        items: Vec<(Place, Shape)>,
    },
    /// Answers `Sum`, with 8 little-endian bytes for each checksum.
    Summed {
        operation: u64,
        outcome: Result<ByteBuf, WireError>,
    },
    /// The sender no longer needs the answer to its `AwaitSignal` or `Sum`.
    Abandon {
        operation: u64,
    },

    /// Counts the gets or puts that the sender has made, without the receiver's help, since its last such frame.
    Accessed {
        kind: PathKind,
        direction: Direction,
        transfers: u64,
        bytes: u64,
    },

    /// Asks for the payload of an eager offer, which no receive has matched.
    Demand {
        offer: u64,
    },
    /// Answers `Demand`, and is charged like an inline message. Unless the offer has matched since, `Settle` follows.
    Supply {
        offer: u64,
        /// `None` says that a payload on a GPU comes later or not at all.
        bytes: Option<ByteBuf>,
    },
}

/// How the sender of a frame or segment names a job in which both sides have a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobLabel {
    /// The job's number in its `CopyRequest`.
    pub(crate) number: u64,
    /// True if the sender of the label is the side that made the `CopyRequest`.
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
    pub(crate) priority: i8,
    pub(crate) items: Vec<CopyItem>,
}

/// Asks the receiver to register buffers with its NICs, so that the sender can read or write them by RDMA.
#[derive(Serialize, Deserialize)]
pub(crate) struct WindowRequest {
    pub(crate) job: u64,
    pub(crate) direction: Direction,
    pub(crate) targets: Vec<Target>,
    /// How well each of the sender's ports suits its buffer, so that the receiver can choose the rails
    /// nearest to both buffers.
    pub(crate) costs: Vec<Cost>,
    /// The transfer is long enough to be striped over several rails.
    pub(crate) stripes: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Body {
    Inline(ByteBuf),
    /// The payload stays with the sender until `Settle`. If `late`, a CUDA stream is still filling it, and it must not
    /// be read before `Ready`.
    Offer {
        offer: u64,
        memory: BufferInfo,
        late: bool,
        /// The payload is small enough to go inline, but the receiver's budget was full.
        throttled: bool,
        /// The send must finish without a receive, so the receiver sends `Demand` if it has none.
        eager: bool,
        priority: i8,
    },
}

impl Body {
    pub(crate) fn is_late(&self) -> bool {
        matches!(self, Self::Offer { late: true, .. })
    }

    pub(crate) fn eager_offer(&self) -> Option<u64> {
        if let Self::Offer { offer, eager: true, .. } = self { Some(*offer) } else { None }
    }
}

/// The region or lease behind a key, as its owner describes it in `Opened`.
#[derive(Serialize, Deserialize)]
pub(crate) struct RegionInfo {
    pub(crate) rights: Rights,
    /// For a lease, the serial number of its region. Only the first lease on a region lists the parts.
    pub(crate) parent_serial: Option<u64>,
    pub(crate) parts: Vec<BufferInfo>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rights {
    pub(crate) read: bool,
    pub(crate) write: bool,
}

impl Rights {
    /// Fails unless these rights allow a transfer in this direction.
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
    /// Stands for the latest `Gpu` backing that had only the extent of this name. See `RecentExports`.
    GpuAgain(#[serde(with = "postcard::fixint::le")] u64),
    /// Page-locked host memory, which the sender's GPU reaches from the context with this id.
    Pinned {
        context: u64,
    },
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
    /// This route does not work, but another may. The text, if any, is a cause to warn the user about.
    Refused(Option<String>),
}

impl<E> JobError<E> {
    pub(crate) fn refused(cause: impl ToString) -> Self {
        Self::Refused(Some(cause.to_string()))
    }

    /// Converts the error, to or from its wire form.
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

/// A kind's wire code is its index here. Kinds that a peer has no reason to report are sent as `Protocol`.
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
            kind => Self::reported_by_peer(kind, &message),
        }
    }
}

impl Frame {
    pub(crate) fn encode(&self) -> Vec<u8> {
        self.encode_in(Vec::new())
    }

    /// Appends the encoded frame to `bytes`.
    pub(crate) fn encode_in(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let ids = match self {
            Self::Copy(request) | Self::Share { request, .. } => request
                .items
                .iter()
                .filter_map(|item| item.shape.as_blocks())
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

    /// True if the frame answers one that its receiver sent.
    pub(crate) fn is_answer(&self) -> bool {
        matches!(
            self,
            Self::Settle { .. }
                | Self::Flushed
                | Self::Opened { .. }
                | Self::Confirmed { .. }
                | Self::Released(_)
                | Self::Fetched { .. }
                | Self::DescriptorSent { .. }
                | Self::Copied { .. }
                | Self::SlotFree { .. }
                | Self::GpuSlotFree { .. }
                | Self::Windows { .. }
                | Self::Pong
                | Self::Signalled { .. }
                | Self::Summed { .. }
        )
    }

    /// True if the sender may be waiting for an answer, so that the frame must be handled without waiting for the
    /// receiver's application to call the library.
    pub(crate) fn is_urgent(&self) -> bool {
        !matches!(
            self,
            Self::Message { body: Body::Inline(_), .. }
                | Self::Bytes { body: Body::Inline(_), .. }
                | Self::Settle { .. }
                | Self::Share { urgent: false, .. }
                | Self::Notify(_)
                | Self::VmRights(_)
                | Self::Credit { account: Account::Tagged | Account::Bytes, .. }
                | Self::Heartbeat
                | Self::Accessed { .. }
        )
    }
}
