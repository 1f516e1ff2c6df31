//! What a job copies.

use std::sync::Arc;

use crate::device::Gpu;
use crate::memory::{Local, Remote};
use crate::protocol::frame::Target;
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
    pub(crate) pieces: Vec<Piece>,
}

impl Leg {
    /// The GPU that our buffers are on, if they are on one.
    pub(crate) fn gpu(&self) -> Option<Gpu> {
        self.pieces.first()?.local.gpu()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.pieces.iter().fold(0, |bytes, piece| bytes.saturating_add(piece.bytes))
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
        let local = piece.local.address;
        PlacedShape {
            bases: if self.side == Side::Initiator { [local, remote] } else { [remote, local] },
            shape: piece.shape.clone(),
        }
    }
}
