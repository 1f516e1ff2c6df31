//! What a job copies.

use std::sync::Arc;

use crate::device::{BusDirection, Gpu};
use crate::memory::{Local, Remote};
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::Flow;
use crate::protocol::frame::Target;
use crate::protocol::select::{PathKind, Route};
use crate::protocol::shape::{Direction, PlacedShape, Shape, Side};

/// The copies between one of our buffers and one of a peer's. The shape is not empty, and fits both buffers.
#[derive(Clone)]
pub(crate) struct Piece {
    pub(crate) local: Arc<Local>,
    pub(crate) remote: Arc<Remote>,
    /// How frames name the buffer at the side that did not start the transfer.
    pub(crate) target: Target,
    pub(crate) shape: Shape,
    pub(crate) bytes: u64,
}

/// The pieces of a transfer that take one route. Our buffers in them are all on the host, or all in one CUDA context.
#[derive(Clone)]
pub(crate) struct Leg {
    /// Our side of the transfer.
    pub(crate) side: Side,
    pub(crate) direction: Direction,
    /// The priority that the application gave the get, put or send.
    pub(crate) priority: i8,
    pub(crate) pieces: Vec<Piece>,
}

impl Leg {
    /// The GPU that our buffers are on, if they are on one.
    pub(crate) fn gpu(&self) -> Option<Gpu> {
        self.pieces.first()?.local.gpu()
    }

    /// The context of ours that copies the leg on this kind of path, unless the CPU does.
    pub(crate) fn copying_gpu(&self, kind: PathKind) -> Option<Gpu> {
        let Piece { local, remote, .. } = self.pieces.first()?;
        local.gpu().or_else(|| match kind {
            PathKind::CudaIpc => local.pinned_by(),
            PathKind::InProcess => Gpu::with_id(remote.class().context()?),
            _ => None,
        })
    }

    /// Whether a launch in one of our contexts makes the copy on this route. The kernel is all that can read ids on a GPU.
    pub(crate) fn is_our_launch(&self, route: Route) -> bool {
        let Route::Own(kind @ (PathKind::InProcess | PathKind::Mapped | PathKind::CudaIpc)) = route else {
            return false;
        };
        self.copying_gpu(kind).is_some()
    }

    /// Those of our buffers that a peer cannot map until their handles have been fetched.
    pub(crate) fn buffers_lacking_handles(&self) -> Vec<Arc<Local>> {
        self.pieces.iter().map(|piece| &piece.local).filter(|local| local.lacks_handles()).cloned().collect()
    }

    pub(crate) fn has_ids_on_gpu(&self) -> bool {
        self.pieces.iter().any(|piece| piece.shape.has_ids_on_gpu())
    }

    /// Which way the bytes cross the bus, if one side is on a GPU and the other on the host.
    pub(super) fn bus_direction(&self) -> Option<BusDirection> {
        let Piece { local, remote, .. } = self.pieces.first()?;
        let leaves_gpu = local.is_on_gpu() == self.is_outgoing();
        let crosses = local.is_on_gpu() != remote.class().context().is_some();
        crosses.then_some(if leaves_gpu { BusDirection::ToHost } else { BusDirection::ToGpu })
    }

    /// Whether any piece casts or transposes.
    pub(super) fn has_matrices(&self) -> bool {
        self.pieces.iter().any(|piece| piece.shape.as_matrices().is_some())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.pieces.iter().fold(0, |bytes, piece| bytes.saturating_add(piece.bytes))
    }

    pub(crate) fn flow(&self, peer: PeerIndex) -> Flow {
        Flow { peer, priority: self.priority, bytes: self.bytes() }
    }

    /// Whether it fetches the payload of a message or of a write, and so is no get or put.
    pub(crate) fn is_message(&self) -> bool {
        self.pieces.first().is_some_and(|piece| matches!(piece.target, Target::Offer(_)))
    }

    /// Whether our side is the source.
    pub(crate) fn is_outgoing(&self) -> bool {
        self.direction.source() == self.side
    }

    /// Keeps at most `wanted` bytes, and returns the rest as a new leg. Returns `None` if either part would be empty.
    pub(crate) fn split_off(&mut self, mut wanted: u64) -> Option<Self> {
        let index = self
            .pieces
            .iter()
            .position(|piece| wanted.checked_sub(piece.bytes).map(|left| wanted = left).is_none())?;
        let middle = &mut self.pieces[index];
        let rest = match middle.shape.split(wanted) {
            Some((bytes, [front, back])) => {
                let back = Piece { shape: back, bytes: middle.bytes - bytes, ..middle.clone() };
                (middle.shape, middle.bytes) = (front, bytes);
                std::iter::once(back).chain(self.pieces.drain(index + 1..)).collect()
            }
            None if index > 0 => self.pieces.split_off(index),
            None => return None,
        };
        Some(Self { pieces: rest, ..*self })
    }

    /// A piece's shape, with our buffer at its own address and the peer's at `remote`.
    pub(super) fn place(&self, piece: &Piece, remote: u64) -> PlacedShape {
        self.place_at(piece, piece.local.address, remote)
    }

    /// A piece's shape, with its buffers at these addresses.
    pub(super) fn place_at(&self, piece: &Piece, local: u64, remote: u64) -> PlacedShape {
        PlacedShape {
            bases: if self.side == Side::Initiator { [local, remote] } else { [remote, local] },
            shape: piece.shape.clone(),
        }
    }
}
