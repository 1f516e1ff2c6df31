//! Movers carry bulk data. They copy what they are told to: the engine has checked it.

pub(crate) mod direct;
pub(crate) mod pipe;
pub(crate) mod pool;
pub(crate) mod rails;
pub(crate) mod slots;
pub(crate) mod staged;
pub(crate) mod word;

use std::sync::Arc;

use memferry_cuda::Context;

use crate::memory::{Local, Remote};
use crate::protocol::frame::Target;
use crate::protocol::shape::{Direction, Shape, Side, Stretch};

/// The copies between one of our buffers and one of a peer's. The shape has bytes, and fits both.
#[derive(Clone)]
pub(crate) struct Piece {
    pub(crate) near: Arc<Local>,
    pub(crate) far: Arc<Remote>,
    /// How the side that did not start the transfer knows its buffer.
    pub(crate) target: Target,
    pub(crate) shape: Shape,
    pub(crate) bytes: u64,
}

/// Pieces that take one route. Their near buffers are all on the host, or all in one CUDA context.
pub(crate) struct Leg {
    /// Which side we are.
    pub(crate) side: Side,
    pub(crate) direction: Direction,
    pub(crate) pieces: Vec<Piece>,
}

impl Leg {
    pub(crate) fn context(&self) -> Option<&'static Context> {
        self.pieces.first()?.near.context()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.pieces.iter().fold(0, |bytes, piece| bytes.saturating_add(piece.bytes))
    }

    /// Whether our side is the source.
    pub(crate) fn is_outgoing(&self) -> bool {
        self.direction.source() == self.side
    }

    /// Keeps no more than `wanted` of its bytes, and returns the rest, unless either part would have none.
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

    fn stretch(&self, piece: &Piece, far: u64) -> Stretch {
        let near = piece.near.address;
        Stretch {
            bases: if self.side == Side::Initiator { [near, far] } else { [far, near] },
            shape: piece.shape.clone(),
        }
    }
}
